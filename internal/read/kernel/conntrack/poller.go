package conntrack

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"proxyhealth_exporter/internal/judge/traffic"
	"proxyhealth_exporter/internal/read/poll"
	"proxyhealth_exporter/internal/read/source"
)

const (
	// A pass visits every bucket, so even an empty table costs milliseconds. Few scrapes come more often than this.
	minInterval = 15 * time.Second
	// timelyInterval is the longest with which a silent peer shows within a minute, a window after its last answer.
	timelyInterval = 25 * time.Second
	maxInterval    = 30 * time.Minute
	absentInterval = time.Minute
	// questionInterval is how often to look for the first question.
	questionInterval = 5 * time.Second
	// deadline is far above the slowest pass seen, of a million entries.
	deadline = 2 * time.Minute
	// The passes take a thousandth of a core, or up to a hundredth to stay timely.
	restFactor, leastRestFactor = 1000, 100
)

// Reading is the latest pass, which is zero unless the status is up.
type Reading struct {
	Status source.Status
	Pass
}

// Poller reads the table at an interval that stretches with what a pass costs.
type Poller struct {
	loop     *poll.Loop[Pass]
	question func() *traffic.Question

	// These belong to Run.
	reader Reader
	asked  bool // whether any pass has had a question
	due    time.Time
}

// New returns a Poller that calls question before each pass. Its result may be nil. notify is called after each.
func New(question func() *traffic.Question, logger *slog.Logger, notify func()) *Poller {
	p := &Poller{question: question}
	p.loop = poll.New(poll.Options[Pass]{
		Read: p.read, Deadline: deadline, Rest: p.rest, Logger: logger, Name: "conntrack",
		Notify: notify, Changed: func(_, _ Pass) bool { return true },
	})
	return p
}

// Reading returns the latest pass.
func (p *Poller) Reading() Reading {
	latest := p.loop.Latest()
	if !latest.Status.Up() {
		return Reading{Status: latest.Status}
	}
	return Reading{Status: latest.Status, Pass: latest.Value}
}

// Run polls until ctx ends.
func (p *Poller) Run(ctx context.Context) { p.loop.Run(ctx) }

// read comes early for the first question, or a large table's flows would go unjudged for minutes after start-up.
func (p *Poller) read(ctx context.Context, last Pass) (Pass, error) {
	q := p.question()
	if q == nil && time.Now().Before(p.due) {
		return last, poll.ErrSkipped
	}
	p.asked = p.asked || q != nil
	return p.reader.Read(ctx, q)
}

func (p *Poller) rest(r poll.Round) time.Duration {
	switch {
	case errors.Is(r.Err, poll.ErrSkipped):
	case errors.Is(r.Err, source.ErrAbsent):
		p.due = time.Now().Add(absentInterval)
	default:
		longest := poll.ByCost(r.CPU, leastRestFactor, timelyInterval, maxInterval)
		p.due = time.Now().Add(poll.ByCost(r.CPU, restFactor, minInterval, longest))
	}
	if !p.asked {
		return min(time.Until(p.due), questionInterval)
	}
	return time.Until(p.due)
}
