// Package poll is the one loop for sources that send no events.
//
// It gives each of them the same three properties: reads are spaced by what they
// cost, a read that hangs shows as a failure at its deadline, and others can
// see at any time whether the source is up and how old its data is.
package poll

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"proxyhealth_exporter/internal/read/source"
)

// ErrSkipped is what a Read returns when it chose not to read. The last result stands, and keeps ageing.
var ErrSkipped = errors.New("no read was due")

// Result is a source's latest data, and how its reads have gone.
type Result[T any] struct {
	// Value is from the latest read that worked or found the source absent.
	Value  T
	Status source.Status
}

// Round describes a read that has just ended.
type Round struct {
	// CPU is the processor time of the reading thread, and Took the time on the clock.
	// Spacing reads by CPU keeps a busy node from making them rare.
	CPU, Took time.Duration
	Err       error
}

// Options describes a source. Read, Deadline and Rest are required.
type Options[T any] struct {
	// Read returns the source's data, given the last. Calls never overlap, and what it returns must not change later.
	Read func(ctx context.Context, last T) (T, error)
	// Deadline bounds a read. It cancels Read's context, and marks the source down even if Read ignores that.
	Deadline time.Duration
	// Rest returns the wait before the next read.
	Rest func(Round) time.Duration
	// Wake, if not nil, cuts a rest short.
	Wake <-chan struct{}

	// Notify is called after the first read, when the source goes up or down, and when Changed holds.
	// It must not block.
	Notify  func()
	Changed func(before, after T) bool

	// Logger gets a line when the source, called Name, goes down or comes back.
	Logger *slog.Logger
	Name   string
}

// Loop polls one source.
type Loop[T any] struct {
	o      Options[T]
	mu     sync.Mutex
	latest Result[T]
}

// New returns a Loop that reads nothing until Run.
func New[T any](o Options[T]) *Loop[T] { return &Loop[T]{o: o} }

// Latest returns the latest result. Any goroutine may call it.
func (l *Loop[T]) Latest() Result[T] {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.latest
}

// Run polls until ctx ends.
func (l *Loop[T]) Run(ctx context.Context) {
	for ctx.Err() == nil {
		rest := time.NewTimer(l.o.Rest(l.Once(ctx)))
		select {
		case <-ctx.Done():
		case <-rest.C:
		case <-l.o.Wake:
		}
		rest.Stop()
	}
}

// Once makes one read. It must not be called while Run is running.
func (l *Loop[T]) Once(ctx context.Context) Round {
	start, last := time.Now(), l.Latest().Value
	readCtx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	reported := make(chan struct{})
	deadline := time.AfterFunc(l.o.Deadline, func() {
		defer close(reported)
		err := fmt.Errorf("no answer within %v", l.o.Deadline)
		l.record(start, last, err)
		cancel(err)
	})

	var (
		value T
		round Round
	)
	round.CPU = source.CPUTime(func() { value, round.Err = l.o.Read(readCtx, last) })
	round.Took = time.Since(start)
	if !deadline.Stop() {
		<-reported
		if round.Err != nil {
			round.Err = context.Cause(readCtx) // and it has been counted
			return round
		}
	}
	if ctx.Err() == nil && !errors.Is(round.Err, ErrSkipped) {
		l.record(start, value, round.Err)
	}
	return round
}

func (l *Loop[T]) record(start time.Time, value T, err error) {
	l.mu.Lock()
	before := l.latest
	l.latest.Status = before.Status.Record(start, err)
	if !l.latest.Status.Failing() {
		l.latest.Value = value
	}
	after := l.latest
	l.mu.Unlock()

	switch {
	case l.o.Logger == nil:
	case after.Status.Failing() && !before.Status.Failing():
		l.o.Logger.Warn("Can't read "+l.o.Name, "err", after.Status.Err)
	case after.Status.Up() && before.Status.Failing():
		l.o.Logger.Info("Reading " + l.o.Name + " again")
	}
	if l.o.Notify == nil {
		return
	}
	if !before.Status.Tried || before.Status.Up() != after.Status.Up() ||
		l.o.Changed != nil && l.o.Changed(before.Value, after.Value) {
		l.o.Notify()
	}
}

// ByCost returns the rest that holds a source to 1/factor of a core, within bounds.
func ByCost(cost time.Duration, factor int, least, most time.Duration) time.Duration {
	return max(min(time.Duration(factor)*cost, most), least)
}
