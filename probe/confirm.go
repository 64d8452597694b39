package probe

import (
	"context"
	"slices"
	"time"

	"proxyhealth_exporter/internal/compare"
	"proxyhealth_exporter/internal/monitor"
	"proxyhealth_exporter/internal/report"
	"proxyhealth_exporter/internal/service"
)

// confirmation asks the API whether the exporter's view of a Service is
// current, before the kernel is blamed for differing from it.
type confirmation struct {
	// asking is the question in flight, or nil. Its answer comes on results.
	asking  *question
	results chan error
	// answered is a question that the API has just vouched for.
	answered *question

	// vouched is the last mismatch that was confirmed.
	vouched *compare.Mismatch
	// failure is why the last confirmation of a mismatch failed, while any is overdue.
	failure error
	// No question is asked before next, and while the family is stale none about a mismatch before again.
	next, again time.Time
}

// question is about a mismatch or about a suspect.
type question struct {
	service  service.Name
	mismatch *compare.Mismatch
	suspect  *compare.Suspect
	err      error
}

// confirmed reports whether a mismatch that is still overdue has been confirmed.
func (c *confirmation) confirmed(overdue []*compare.Mismatch) bool {
	return c.vouched != nil && slices.ContainsFunc(overdue, func(m *compare.Mismatch) bool {
		return m.Frontend == c.vouched.Frontend && m.Since.Equal(c.vouched.Since)
	})
}

// collect picks up the answer, if one has come.
func (c *confirmation) collect() {
	select {
	case err := <-c.results:
		c.answered, c.asking = c.asking, nil
		c.answered.err = err
	default:
	}
}

// settle applies an answer, now that the comparison has everything that it vouches for.
func (f *family) settle(o observation) {
	if q := f.answered; q != nil {
		f.answered = nil
		switch {
		case q.mismatch != nil && q.err == nil:
			f.vouched, f.failure, f.again = q.mismatch, nil, o.now.Add(o.staleAfter)
		case q.mismatch != nil:
			f.failure = q.err
		case q.err == nil:
			f.comparison.Convict(q.suspect, q.service)
		}
		if q.err != nil {
			f.next = o.now.Add(o.staleAfter / 4)
		}
	}
	if len(f.Overdue(o.staleAfter)) == 0 {
		f.vouched, f.failure = nil, nil
	}
}

// wantsConfirming picks the next question, and reports whether there is one.
func (f *family) wantsConfirming(o observation) bool {
	suspect, name := f.comparison.NextSuspect(o.now)
	if f.asking != nil || o.view != compare.Listed || o.behind() || o.now.Before(f.next) {
		return false
	}
	overdue := f.Overdue(o.staleAfter)
	switch {
	case len(overdue) > 0 && !f.confirmed(overdue) && (f.State != report.Stale || o.now.After(f.again)):
		f.asking = &question{service: overdue[0].Service, mismatch: overdue[0]}
	case suspect != nil && o.api.BehindSince.IsZero():
		f.asking = &question{service: name, suspect: suspect}
	}
	return f.asking != nil
}

// ask returns the work of asking the question in flight, for another goroutine.
func (c *confirmation) ask(ctx context.Context, o monitor.Options) func() {
	name, results := c.asking.service, c.results
	return func() {
		results <- o.Cluster.Confirm(ctx, name)
		o.Wake.Ring()
	}
}
