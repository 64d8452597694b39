// Package source holds what every background reader has in common. A source is one outside interface, such as nf_tables
// or the API.
//
// A verdict is only as good as its evidence, so a reader publishes a [Status] beside its data:
//
//	start := time.Now()
//	data, err := read()
//	status = status.Record(start, err)
//
// That tells apart a read that worked, one that failed, and an interface that the kernel lacks ([ErrAbsent]). After a
// failure the status keeps the time of the last answer, so old data shows its age. The rest of the package hands
// results between goroutines, and paces reads.
package source

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"syscall"
	"time"
)

// Name is a value of the source label.
type Name string

// The sources.
const (
	NFTables  Name = "nftables"
	Legacy    Name = "iptables-legacy"
	IPVS      Name = "ipvs"
	Host      Name = "host"
	API       Name = "api"
	KubeProxy Name = "kube-proxy"
	NFAcct    Name = "nfacct"
	Conntrack Name = "conntrack"
)

// ErrAbsent marks an interface that this kernel lacks. Unlike a failed read it
// is an answer: there is nothing there.
var ErrAbsent = errors.New("not present in this kernel")

// SetupError is a mistake in how the exporter is run, and its remedy. Unlike other
// errors it holds no text from the kernel or the cluster, so anyone may be shown it.
type SetupError string

func (e SetupError) Error() string { return string(e) }

// Status is how a source's reads have gone.
type Status struct {
	// Tried is false until the first read has ended.
	Tried bool
	// Err is why the latest read failed, or nil.
	Err error
	// Errors counts failed reads, not those that gave ErrAbsent.
	Errors uint64
	// Took is how long the latest complete read lasted.
	Took time.Duration
	// AsOf is a moment that the source's data is known to be no older than.
	// It is zero before the first answer.
	AsOf time.Time
}

// Up reports whether the latest read worked.
func (s Status) Up() bool { return s.Tried && s.Err == nil }

// Absent reports whether the kernel lacks the source.
func (s Status) Absent() bool { return errors.Is(s.Err, ErrAbsent) }

// Failing reports whether the latest read failed. Finding the source absent is no failure.
func (s Status) Failing() bool { return s.Err != nil && !s.Absent() }

// Record returns the status after a read that began at start and has just ended.
func (s Status) Record(start time.Time, err error) Status {
	s.Tried, s.Err = true, explain(err)
	switch {
	case err == nil:
		s.AsOf, s.Took = start, time.Since(start)
	case s.Absent():
		s.AsOf = start
	default:
		s.Errors++
	}
	return s
}

func explain(err error) error {
	if errors.Is(err, syscall.EPERM) {
		return fmt.Errorf("%w: %w", err, SetupError("missing CAP_NET_ADMIN; add NET_ADMIN (and NET_RAW for legacy iptables) "+
			"to the container's securityContext.capabilities, or run as root"))
	}
	return err
}

// Latest hands a reader's newest result to any number of goroutines. What is
// stored must not be changed afterwards. The zero value is ready to use.
type Latest[T any] struct {
	mu    sync.Mutex
	value T
}

// Store replaces the value.
func (l *Latest[T]) Store(v T) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.value = v
}

// Load returns the value.
func (l *Latest[T]) Load() T {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.value
}

// Sleep waits for d, and reports whether ctx is still live.
func Sleep(ctx context.Context, d time.Duration) bool {
	t := time.NewTimer(d)
	defer t.Stop()
	select {
	case <-ctx.Done():
		return false
	case <-t.C:
		return true
	}
}

// Bell wakes one listener. Rings that it has not yet heard count as one.
type Bell chan struct{}

// NewBell returns a silent Bell.
func NewBell() Bell { return make(Bell, 1) }

// Ring never blocks.
func (b Bell) Ring() {
	select {
	case b <- struct{}{}:
	default:
	}
}

// NextBeat returns the wait until the clock next shows a whole multiple of
// period. Pollers that keep this beat share one wake-up, which at rest costs more than their work.
func NextBeat(period time.Duration) time.Duration {
	return period - time.Duration(time.Now().UnixNano())%period
}

// Jitter returns a random duration between d and 1.5 times d.
func Jitter(d time.Duration) time.Duration { return d + rand.N(d/2+1) }
