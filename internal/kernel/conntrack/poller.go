package conntrack

import (
	"context"
	"log/slog"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/source"
)

const (
	minInterval    = 5 * time.Second
	maxInterval    = 30 * time.Minute
	absentInterval = time.Minute
	// restFactor holds the passes to a thousandth of a core.
	restFactor = 1000
)

// Reading is the latest pass. The counts are zero unless the status is up.
type Reading struct {
	Status   source.Status
	Families inet.PerFamily[Counts]
}

// Poller reads the table at an interval that stretches with what a pass costs.
type Poller struct {
	flows  func() Judge
	logger *slog.Logger
	latest source.Latest[Reading]
}

// New returns a Poller that calls flows before each pass. Both flows and its result may be nil.
func New(flows func() Judge, logger *slog.Logger) *Poller {
	return &Poller{flows: flows, logger: logger}
}

// Reading returns the latest pass.
func (p *Poller) Reading() Reading { return p.latest.Load() }

// Run polls until ctx ends.
func (p *Poller) Run(ctx context.Context) {
	for source.Sleep(ctx, p.poll(ctx)) {
	}
}

// poll makes one pass and returns the time to the next.
func (p *Poller) poll(ctx context.Context) time.Duration {
	var judge Judge
	if p.flows != nil {
		judge = p.flows()
	}
	var (
		counts inet.PerFamily[Counts]
		err    error
	)
	start := time.Now()
	cost := cpuTime(func() { counts, err = Read(ctx, judge) })
	if ctx.Err() != nil {
		return 0
	}
	before := p.latest.Load().Status
	status := before.Record(start, err)
	p.latest.Store(Reading{Status: status, Families: counts})
	switch {
	case status.Absent():
		return absentInterval
	case err != nil && (before.Err == nil || before.Absent()):
		p.logger.Warn("Can't read conntrack", "err", status.Err)
	case err == nil && before.Err != nil:
		p.logger.Info("Conntrack is readable again")
	}
	return interval(cost)
}

func interval(cost time.Duration) time.Duration {
	return min(max(cost*restFactor, minInterval), maxInterval)
}

// cpuTime returns the CPU time that fn took, which includes the kernel's walk
// of the table. The clock on the wall would also count waiting on a busy node.
func cpuTime(fn func()) time.Duration {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var before, after unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &before) // can't fail for this clock
	fn()
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &after)
	return time.Duration(after.Nano() - before.Nano())
}
