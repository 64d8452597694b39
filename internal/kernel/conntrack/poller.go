package conntrack

import (
	"context"
	"log/slog"
	"time"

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
	judged bool // whether any pass has had a Judge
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
	for p.rest(ctx, p.poll(ctx)) {
	}
}

// rest waits for d, and reports whether ctx is still live. It ends early for the
// first Judge, or a large table's stale flows would go unseen for minutes after start-up.
func (p *Poller) rest(ctx context.Context, d time.Duration) bool {
	for ; !p.judged && p.flows != nil && d > minInterval; d -= minInterval {
		if live := source.Sleep(ctx, minInterval); !live || p.flows() != nil {
			return live
		}
	}
	return source.Sleep(ctx, d)
}

// poll makes one pass and returns the time to the next.
func (p *Poller) poll(ctx context.Context) time.Duration {
	var judge Judge
	if p.flows != nil {
		judge = p.flows()
		p.judged = p.judged || judge != nil
	}
	var (
		counts inet.PerFamily[Counts]
		err    error
	)
	start := time.Now()
	cost := source.CPUTime(func() { counts, err = Read(ctx, judge) })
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
