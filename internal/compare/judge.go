package compare

import (
	"slices"
	"time"

	"proxyhealth_exporter/internal/ruleset"
	"proxyhealth_exporter/internal/service"
	"proxyhealth_exporter/internal/trace"
)

// front is one frontend in both tables.
type front struct {
	service.Frontend
	// owner is the last known, so that a deleted Service keeps its name.
	owner service.Owner
	wants []*service.Want
	// history holds earlier wants, oldest first. The last unjudged of them were superseded since the last pass.
	history  []past
	unjudged int
	causes   cause

	// actual is the row as last judged, and written is when it came to be.
	actual  *service.Actual
	written time.Time
	// caughtUp is when the kernel last showed, by a write, that it had the frontend's latest state.
	caughtUp time.Time
	// mismatch is the primary ruleset's, and shadow a leftover's.
	mismatch, shadow *Mismatch
	contribution
}

// past is what was wanted until some time.
type past struct {
	wants []*service.Want
	until time.Time
}

// Mismatch is a frontend that is wrong. It is replaced, never changed.
type Mismatch struct {
	Frontend service.Frontend
	service.Owner
	service.Diff
	// Since is when the frontend went wrong, or when the wanted state that the
	// kernel has most lately reached was superseded.
	Since time.Time
	// Inherited is set when it was already wrong when first seen, so it may be older.
	Inherited bool
	// Leftover is the backend of the second ruleset, for the reason shadowed.
	Leftover ruleset.Backend
	// APIChanged is when the API last changed the frontend, as far as that is known.
	APIChanged time.Time
	// OneChange is set when that one change is all that the kernel lacks.
	OneChange bool
	causes    cause
}

func (f *Family) judge(fr *front, p *pass) {
	primary := f.installs[f.primary]
	row := primary.tracer.Row(fr.Frontend)
	rewritten := fr.actual == nil || !fr.actual.Equal(row.Actual)
	if fr.actual = row.Actual; rewritten {
		fr.written = p.Changed[f.primary]
	}
	switch {
	case len(fr.wants) > 0:
		fr.owner = fr.wants[0].Owner
	case row.Declared && (!row.Owner.Service.IsZero() && row.Owner.Service != fr.owner.Service || fr.owner.Service.IsZero()):
		fr.owner = row.Owner
	}

	q := service.Question{Wants: fr.wants, Actual: row.Actual, Declared: row.Declared, Unhooked: primary.fault.Reason == service.Unhooked}
	diff, was := f.diff(fr, row, q), fr.mismatch
	var explained bool
	fr.mismatch, explained = f.age(fr, was, diff, q, p)
	switch {
	case explained:
		f.acquit(fr)
	case fr.mismatch == nil && (rewritten || was != nil && was.causes == 0):
		fr.caughtUp = p.Now
	case was == nil && fr.mismatch != nil && rewritten && !p.blameless && !f.inFlight(fr, p):
		f.accuse(fr, p)
	}
	f.judgeLeftovers(fr, p)

	if fr.mismatch == nil {
		fr.causes = 0
	}
	fr.unjudged = 0
	wrong := fr.mismatch != nil || fr.shadow != nil
	f.resort = f.resort || wrong || f.wrong[fr]
	if delete(f.wrong, fr); wrong {
		f.wrong[fr] = true
	}
	f.contribute(fr, f.contributionOf(fr, diff))
	f.release(fr)
}

// exempt reports whether a frontend is not to be judged.
func (f *Family) exempt(fr *front) bool {
	return slices.Contains(f.ignored, fr.owner.Service) || len(fr.wants) == 0 && f.site.Excludes(fr.Addr)
}

func (f *Family) diff(fr *front, row *trace.Row, q service.Question) service.Diff {
	switch {
	case f.exempt(fr) || row.Actual.Obstacle != "":
	case len(fr.wants) == 0 && row.Actual.Redundant && f.wantedIPs[fr.Addr] > 0:
		// nftables mode rejects every other port of a ClusterIP anyway.
	case f.view == Listed:
		return service.Compare(q, f.site)
	case f.view == NoAPI && row.Declared:
		return service.Inspect(row.Actual, row.Owner.Kind)
	}
	return service.Diff{}
}

// age returns the mismatch that follows old, or nil, and whether the kernel holds a state that was once wanted.
func (f *Family) age(fr *front, old *Mismatch, diff service.Diff, q service.Question, p *pass) (_ *Mismatch, explained bool) {
	if diff.Reason == "" {
		return nil, false
	}
	m := &Mismatch{Frontend: fr.Frontend, Owner: fr.owner, Diff: diff, Since: p.Now, Inherited: p.inherited, causes: fr.causes}
	switch {
	case old != nil:
		m.Since, m.Inherited = old.Since, old.Inherited
	case fr.unjudged > 0:
		m.Since = fr.history[len(fr.history)-fr.unjudged].until
	}
	m.OneChange = old == nil && fr.unjudged == 1 || old != nil && old.OneChange && fr.unjudged == 0
	m.APIChanged = f.apiChanged(fr, old, p)
	for _, earlier := range slices.Backward(fr.history) {
		if q.Wants = earlier.wants; !service.Satisfied(q, f.site) {
			continue
		}
		if earlier.until.After(m.Since) {
			m.Since, m.Inherited = earlier.until, p.inherited
		}
		return m, true
	}
	return m, false
}

func (f *Family) apiChanged(fr *front, old *Mismatch, p *pass) (at time.Time) {
	switch s := f.services[fr.owner.Service]; {
	case fr.causes != 0 && len(fr.history) > 0:
		return fr.history[len(fr.history)-1].until
	case old != nil:
		return old.APIChanged
	case s != nil && p.inherited:
		for _, slice := range s.slices {
			if slice.Triggered.After(at) {
				at = slice.Triggered
			}
		}
	}
	return at
}

// judgeLeftovers finds a second ruleset that would take the frontend's traffic elsewhere.
func (f *Family) judgeLeftovers(fr *front, p *pass) {
	old := fr.shadow
	fr.shadow = nil
	if len(f.installs) == 1 || f.view == Listing || f.exempt(fr) {
		return
	}
	for _, b := range ruleset.Backends() {
		in := f.installs[b]
		if in == nil || b == f.primary {
			continue
		}
		row := in.tracer.Peek(fr.Frontend)
		if row == nil || !row.Declared {
			continue
		}
		q := service.Question{Wants: fr.wants, Actual: row.Actual, Leftover: true}
		if f.view == NoAPI {
			q.Wants = service.Imitate(fr.actual)
		}
		diff := service.Compare(q, f.site)
		if diff.Reason == "" {
			continue
		}
		if diff.Reason = service.Shadowed; fr.owner.Service.IsZero() {
			fr.owner = row.Owner
		}
		fr.shadow, _ = f.age(fr, old, diff, q, p)
		fr.shadow.Leftover, fr.shadow.causes = b, 0
		return
	}
}
