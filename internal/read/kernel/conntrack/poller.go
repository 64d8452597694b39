package conntrack

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/read/poll"
	"proxyhealth_exporter/internal/read/source"
)

const (
	// A pass visits every bucket, so even an empty table costs milliseconds. Few scrapes come more often than this.
	minInterval    = 15 * time.Second
	maxInterval    = 30 * time.Minute
	absentInterval = time.Minute
	// judgeInterval is how often to look for the first Judge.
	judgeInterval = 5 * time.Second
	// deadline is far above the slowest pass seen, of a million entries.
	deadline = 2 * time.Minute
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
	loop  *poll.Loop[inet.PerFamily[Counts]]
	flows func() Judge

	// These belong to Run.
	judged bool // whether any pass has had a Judge
	due    time.Time
}

// New returns a Poller that calls flows before each pass. Both flows and its result may be nil.
func New(flows func() Judge, logger *slog.Logger) *Poller {
	p := &Poller{flows: flows}
	p.loop = poll.New(poll.Options[inet.PerFamily[Counts]]{
		Read: p.read, Deadline: deadline, Rest: p.rest, Logger: logger, Name: "conntrack",
	})
	return p
}

// Reading returns the latest pass.
func (p *Poller) Reading() Reading {
	latest := p.loop.Latest()
	if !latest.Status.Up() {
		return Reading{Status: latest.Status}
	}
	return Reading{Status: latest.Status, Families: latest.Value}
}

// Run polls until ctx ends.
func (p *Poller) Run(ctx context.Context) { p.loop.Run(ctx) }

// read comes early for the first Judge, or a large table's stale flows would go unseen for minutes after start-up.
func (p *Poller) read(ctx context.Context, last inet.PerFamily[Counts]) (inet.PerFamily[Counts], error) {
	var judge Judge
	if p.flows != nil {
		judge = p.flows()
	}
	if judge == nil && time.Now().Before(p.due) {
		return last, poll.ErrSkipped
	}
	p.judged = p.judged || judge != nil
	return Read(ctx, judge)
}

func (p *Poller) rest(r poll.Round) time.Duration {
	switch {
	case errors.Is(r.Err, poll.ErrSkipped):
	case errors.Is(r.Err, source.ErrAbsent):
		p.due = time.Now().Add(absentInterval)
	default:
		p.due = time.Now().Add(poll.ByCost(r.CPU, restFactor, minInterval, maxInterval))
	}
	if p.flows != nil && !p.judged {
		return min(time.Until(p.due), judgeInterval)
	}
	return time.Until(p.due)
}
