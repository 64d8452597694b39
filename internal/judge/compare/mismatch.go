package compare

import (
	"cmp"
	"time"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
)

// Mismatch is a frontend that is wrong. It is replaced, never changed.
//
// Its age must tell a kernel that is one step behind a busy Service from one that
// is stuck, so only progress by the kernel resets it: a write that brings the
// frontend to a later state that the API did call for. When instead the API comes
// back to what the kernel holds, as with a flapping endpoint, the two agree for a
// while, and only the length of that agreement is taken off the age.
type Mismatch struct {
	Frontend service.Frontend
	service.Owner
	service.Diff
	// Since is the time from which the age is counted.
	Since time.Time
	// Inherited is set when it was already wrong when first seen, so it may be older.
	Inherited bool
	// Intermittent is set once an agreement has interrupted the mismatch, and AgreesSince while one lasts.
	Intermittent bool
	AgreesSince  time.Time
	// Behind is set when the kernel holds a state that the API did call for earlier.
	Behind bool

	// Leftover is the backend of the second ruleset, for the reason shadowed.
	Leftover dataplane.Backend
	// HealthCode is, for a healthCheckNodePort that the rules admit, its wrong answer.
	HealthCode int
	// ChangedBy is the edit of the rules that caused the mismatch, or nil.
	ChangedBy *Change
	// APIChanged is when the API made a change that the kernel lacks, or zero if none is known.
	// OneChange is set when that is the only such change.
	APIChanged time.Time
	OneChange  bool
	causes     cause

	// began is when the last agreement, or progress, ended. earliest is the most that Since could be too late by.
	began, earliest time.Time
	// edited is set when the kernel has moved to a state that the API is not known to have called for.
	edited bool
	// missed is set once the kernel has been seen to let a change wait for half of stale-after.
	missed bool
}

// Agrees reports whether the frontend is right for the moment, through no doing of the kernel's.
func (m *Mismatch) Agrees() bool { return !m.AgreesSince.IsZero() }

// Age returns the age at a time.
func (m *Mismatch) Age(at time.Time) time.Duration {
	if m.Agrees() {
		at = earlier(at, m.AgreesSince)
	}
	return max(at.Sub(m.Since), 0)
}

// hopelessFactor is how many stale-afters of very short disagreements prove a stuck kernel by themselves.
const hopelessFactor = 4

// Overdue reports whether the rules, as read at a time, prove that the mismatch is older than a limit.
//
// A working kube-proxy skips a state that is gone again by its next sync, and could
// do so several times running. So an intermittent mismatch needs more than its age.
func (m *Mismatch) Overdue(read time.Time, limit time.Duration) bool {
	age := m.Age(read)
	proven := !m.Intermittent || m.missed || !m.Agrees() && read.Sub(m.began) > limit/2 || age > hopelessFactor*limit
	return age > limit && proven
}

// MayBeOverdue reports whether late reads, or short disagreements, could be hiding an overdue mismatch.
// It leaves half of the limit for the usual delay of the reads.
func (m *Mismatch) MayBeOverdue(now time.Time, limit time.Duration) bool {
	return m.Intermittent && m.Age(now) > limit || m.Age(now)+m.Since.Sub(m.earliest) > limit+limit/2
}

// unlessOver returns m, which may be nil, unless an agreement has lasted long enough to end it.
// Only time in which the API was heard counts.
func (m *Mismatch) unlessOver(p *pass) *Mismatch {
	heardUntil := cmp.Or(p.API.BehindSince, p.At)
	if m != nil && m.Agrees() && heardUntil.Sub(m.AgreesSince) > min(m.Age(p.At), p.StaleAfter/2) {
		return nil
	}
	return m
}

// finding is what one pass has learnt of a frontend in one ruleset.
type finding struct {
	*frontend
	question service.Question
	diff     service.Diff
	// old is the mismatch so far, or nil.
	old      *Mismatch
	leftover dataplane.Backend
	// rewritten is set when the kernel's row differs from the last pass's, and first when there was none.
	rewritten, first bool
	// held is when the API last called for what the kernel has, as far as that was looked for.
	held period
	// forgotten is the end of the latest state that had to be dropped early, to save memory.
	forgotten time.Time
}

// period is a span of time. The zero value is none.
type period struct{ from, until time.Time }

func (p period) known() bool { return !p.until.IsZero() }

// next returns the mismatch that follows the old one, or nil.
func (f *finding) next(p *pass) *Mismatch {
	if f.diff.Reason == "" {
		return f.afterAgreement(p)
	}
	var m Mismatch
	switch old := f.old; {
	case old == nil:
		m = f.begin(p)
	case f.held.until.After(old.began) && (f.rewritten || old.edited): // progress
		m = Mismatch{Since: f.held.until, began: f.held.until, earliest: f.held.until, Inherited: p.inherited, Behind: true}
	case old.Agrees() || f.held.until.After(old.began):
		m = f.resume(p)
	default:
		m = *old
	}
	if f.rewritten && !f.first {
		m.Behind, m.edited = f.held.known(), !f.held.known()
		// The write may date from just after the last read, and has been wrong since the API last called for it.
		m.earliest = earlier(m.earliest, later(p.last.seenUntil, f.held.until))
	}
	if f.rewritten && !f.held.known() && f.forgotten.After(m.Since) {
		// The kernel may have moved on to a state that is no longer remembered.
		m = Mismatch{Since: f.forgotten, began: f.forgotten, earliest: f.forgotten, Inherited: true, edited: true}
	}
	m.Frontend, m.Owner, m.Diff, m.Leftover, m.causes = f.Frontend, f.owner, f.diff, f.leftover, f.causes
	if f.unjudged > 0 || f.rewritten {
		m.APIChanged, m.OneChange = time.Time{}, false
		if m.Behind {
			m.APIChanged, m.OneChange = f.changed, f.changed.Equal(m.began)
		}
	}
	return &m
}

// briefAgreement divides stale-after into the longest agreement that leaves a frontend wrong for nine tenths of two stale-afters.
const briefAgreement = 5

// begin returns the mismatch of a frontend that was right, or not known, until now.
func (f *finding) begin(p *pass) Mismatch {
	since := p.At
	if f.unjudged > 0 {
		since = later(f.firstUnjudged, f.held.until)
	}
	m := Mismatch{Since: since, began: since, earliest: since, Inherited: p.inherited, Behind: f.held.known()}
	// Rules that were first seen after a failure may be old, and have agreed for a moment only because an endpoint flaps.
	if !f.written.After(p.last.rulesFailedAt) && since.Sub(f.written) <= p.StaleAfter/briefAgreement {
		m.Inherited = true
	}
	// If only the API has changed, and was heard on time, the age of the last read hides nothing.
	heardAtOnce := f.unjudged > 0 && !f.rewritten && !p.last.apiBehind
	if !heardAtOnce && !p.last.seenUntil.IsZero() {
		m.earliest = earlier(since, p.last.seenUntil)
	}
	return m
}

// resume returns the old mismatch once an agreement has ended. Time in agreement
// does not count towards the age, and as much again is taken off it.
func (f *finding) resume(p *pass) Mismatch {
	m, agreement := *f.old, f.held
	if m.Agrees() {
		agreement.from = m.AgreesSince
	} else {
		m.missed = m.missed || earlier(p.last.rulesAsOf, agreement.from).Sub(m.began) > p.StaleAfter/2
	}
	if !agreement.until.After(agreement.from) {
		agreement.until = p.At
	}
	credit := 2 * agreement.until.Sub(agreement.from)
	if m.Since.Add(credit).After(agreement.until) {
		return f.begin(p)
	}
	m.Since, m.earliest = m.Since.Add(credit), m.earliest.Add(credit)
	m.Intermittent, m.AgreesSince, m.began = true, time.Time{}, agreement.until
	m.Behind = true
	return m
}

// afterAgreement returns what is left of the old mismatch of a frontend that is right.
func (f *finding) afterAgreement(p *pass) *Mismatch {
	viewFailed := p.last.apiBehind || p.ViewFailed
	switch old := f.old; {
	case old == nil || f.rewritten:
		return nil
	case old.Agrees():
		return old
	case f.unjudged == 0 || old.edited && (viewFailed || old.Age(f.changed) <= p.StaleAfter/2):
		return nil // the kernel was not behind: it was the exporter's view that had to catch up
	}
	m := *f.old
	m.Intermittent, m.AgreesSince = true, f.changed
	m.missed = m.missed || earlier(p.last.rulesAsOf, f.changed).Sub(m.began) > p.StaleAfter/2
	if viewFailed || m.edited {
		// The API may have changed long ago, unheard. So the age still raises doubt, but proves nothing.
		m.missed, m.Since = false, later(m.Since, f.changed.Add(-2*p.StaleAfter))
		m.earliest, m.edited = m.Since, false
	}
	return &m
}
