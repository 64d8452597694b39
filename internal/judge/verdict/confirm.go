package verdict

import (
	"slices"
	"time"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/read/source"
)

// Request asks for a confirmation: proof that the exporter's view of one Service is not behind the API's.
// Without it the kernel could be blamed for the exporter's own lag. Each family has at most one in flight.
type Request struct {
	Family inet.Family
	// Service is zero for one that the view has never heard of.
	Service service.Name
}

// Answer is the result of a [Request]. With no error, all that the API knew at the
// request must be among the changes of the snapshot that comes with the answer, or of an earlier one.
type Answer struct {
	Request
	Err error
}

// maxLead is the most by which a confirmation is asked for early, so as to be there when a mismatch falls overdue.
const maxLead = 10 * time.Second

// confirmation is what has been asked of the API, and learnt.
//
// It is about the family and a time, not about one mismatch: when kube-proxy runs late,
// each mismatch may be gone by the time of its answer, and the next has taken its place.
type confirmation struct {
	// asked is the question in flight, or nil.
	asked *question
	// lateAt is the last time at which the kernel was shown to be behind a current view.
	lateAt time.Time
	// holds is set while that covers the overdue mismatches. It lasts through a renewal,
	// but ends when one fails or nothing is overdue.
	holds bool
	// failure is why the last question about a mismatch failed, until one succeeds or nothing is late.
	failure error
	// notBefore keeps a failing API from being asked too often.
	notBefore time.Time
}

type question struct {
	service service.Name
	at      time.Time
	// mismatch is nil for a question about drift.
	mismatch *compare.Mismatch
}

// next takes in the answer, if one has come.
func (c confirmation) next(f facts, overdue []*compare.Mismatch) confirmation {
	if q := c.asked; q != nil && f.answer != nil {
		c.asked = nil
		if f.answer.Err != nil {
			c.notBefore = f.At.Add(f.staleAfter / 4)
		}
		if q.mismatch != nil {
			if c.failure = f.answer.Err; c.failure == nil && q.stands(f) {
				c.lateAt = q.at
			}
		}
	}
	if oldestLate(f, time.Time{}) == nil {
		c.failure = nil
	}
	c.holds = c.covers(overdue) || c.holds && len(overdue) > 0 && c.failure == nil
	return c
}

func (c confirmation) covers(overdue []*compare.Mismatch) bool {
	return len(overdue) > 0 && !c.lateAt.Before(overdue[0].Since)
}

// stands reports whether the mismatch was the kernel's doing. It was not if the
// kernel held something unheard of, which has since turned out to be wanted.
func (q *question) stands(f facts) bool {
	return q.mismatch.Behind || slices.ContainsFunc(f.Mismatches, func(m *compare.Mismatch) bool {
		return m.Frontend == q.mismatch.Frontend && !m.Since.After(q.at)
	})
}

// oldestLate returns, of the mismatches that began after a time, the oldest that is overdue or soon will be, or nil.
func oldestLate(f facts, after time.Time) *compare.Mismatch {
	for _, m := range f.Mismatches {
		switch late := m.Age(f.At) > f.staleAfter-min(f.staleAfter/3, maxLead); {
		case late && m.Since.After(after):
			return m
		case !late && !m.Agrees():
			return nil // the rest are younger
		}
	}
	return nil
}

// verdictOn judges overdue mismatches, of which there is at least one.
func (c confirmation) verdictOn(overdue []*compare.Mismatch, f facts) Verdict {
	switch {
	case f.view() == compare.NoAPI || c.holds:
		return stale(overdue, nil)
	case c.failure != nil:
		return failed(ViewUnconfirmed, source.API, c.failure)
	}
	return because(Confirming)
}

// request returns the next question for the API, if there is one.
func (c confirmation) request(f facts, overdue []*compare.Mismatch) (confirmation, *Request) {
	if c.asked != nil || f.Saved != nil || f.view() != compare.Listed || f.apiBehind() || f.At.Before(c.notBefore) {
		return c, nil
	}
	// A stuck kernel needs one confirmation. One that keeps moving, but late, needs another now and then.
	switch m := oldestLate(f, c.lateAt); {
	case m != nil && !c.covers(overdue):
		c.asked = &question{service: m.Service, at: f.At, mismatch: m}
	case f.UnconfirmedDrift != nil && f.API.BehindSince.IsZero():
		c.asked = &question{service: *f.UnconfirmedDrift, at: f.At}
	default:
		return c, nil
	}
	return c, &Request{Family: f.family, Service: c.asked.service}
}
