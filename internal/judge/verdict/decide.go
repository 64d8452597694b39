package verdict

import (
	"slices"
	"time"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/snapshot"
	"proxyhealth_exporter/internal/read/source"
)

// facts is all that one family's verdict is drawn from. The time is the snapshot's.
type facts struct {
	*snapshot.Snapshot
	*compare.Summary
	family     inet.Family
	staleAfter time.Duration
	// maxReadAge is how old a read may be, and still count as evidence.
	maxReadAge time.Duration
	// answer is that to the confirmation in flight, if it has just come.
	answer *Answer
}

func (f facts) view() compare.View { return compare.ViewOf(f.API) }

// age returns how long the kernel has been seen to hold something that began at since.
func (f facts) age(since time.Time) time.Duration { return max(f.AsOf.Sub(since), 0) }

func (f facts) apiBehind() bool {
	return !f.API.BehindSince.IsZero() && f.At.Sub(f.API.BehindSince) > f.staleAfter
}

// memory is what one family's verdict carries from each decision to the next. It does not hold the state.
type memory struct {
	confirmation confirmation
	signals      signals
	synced       time.Time
	// These are set when the last decision lacked the rules, or the API.
	rulesFailed, viewFailed bool
	// hadKubeProxy is set once kube-proxy, or a rule of its, has been seen.
	hadKubeProxy bool
}

// decide returns the verdict, what to remember, and a confirmation to carry out, or nil.
func decide(m memory, f facts) (Verdict, memory, *Request) {
	overdue := overdueOf(f)
	m.hadKubeProxy = m.hadKubeProxy || f.Backend != dataplane.BackendNone || !f.KubeProxy.Status.AsOf.IsZero()
	m.confirmation = m.confirmation.next(f, overdue)
	m.signals = m.signals.next(f)

	badRead, unread := readProblem(f)
	badView, viewless := viewProblem(f)
	var v Verdict
	switch {
	case unread:
		v = badRead
	case !m.hadKubeProxy && f.Host != nil && f.Host.Replacement != "":
		v = because(Replaced)
	case f.Saved != nil && !viewless:
		v = decideSaved(f, overdue)
	case f.Fault != nil && (f.Saved != nil || f.age(f.Fault.Since) > f.staleAfter):
		// Wiped or unhooked rules are wrong whatever the API says, and they may be why it can't be reached.
		if v = stale(overdue, f.Fault); viewless {
			v = stale(nil, f.Fault)
			v.Provisional = badView.Provisional
		}
	case viewless:
		v = badView
		v.Provisional = v.Provisional || f.Fault != nil
	case len(overdue) > 0:
		v = m.confirmation.verdictOn(overdue, f)
	default:
		v = withoutOverdue(m.signals, f)
	}
	if v.State() == Stale && !viewless && f.Saved == nil {
		// The sources answer at different times, so what was wrong from the start does not fall overdue all at once.
		v.Provisional = slices.ContainsFunc(f.Mismatches, func(m *compare.Mismatch) bool {
			return m.Inherited && !m.Overdue(f.AsOf, f.staleAfter)
		})
	}
	m.rulesFailed, m.viewFailed = unread, viewless || v.Ground == ViewUnconfirmed

	if !unread {
		m.synced = syncedUntil(m.synced, f)
	}
	v.Overdue, v.Lag, v.Evidence = overdue, max(v.Lag, lagOf(f)), evidenceOf(m.signals, f, !unread)
	v.Synced = m.synced

	var request *Request
	m.confirmation, request = m.confirmation.request(f, overdue)
	return v, m, request
}

// overdueOf returns every mismatch in files, since nothing there can catch up.
func overdueOf(f facts) (overdue []*compare.Mismatch) {
	if f.Saved != nil {
		return f.Mismatches
	}
	for _, m := range f.Mismatches {
		if m.Overdue(f.AsOf, f.staleAfter) {
			overdue = append(overdue, m)
		}
	}
	return overdue
}

// readProblem finds a reader whose evidence is missing or too old. Any of them can hide rules that take traffic.
func readProblem(f facts) (worst Verdict, found bool) {
	check := func(name source.Name, s source.Status) {
		var v Verdict
		switch tooOld := f.At.Sub(s.AsOf) > f.maxReadAge; {
		case s.Failing() && (tooOld || f.Saved != nil):
			v = failed(ReadFailed, name, s.Err)
		case f.Saved != nil || s.Absent():
			return
		case s.AsOf.IsZero():
			v = because(ReadingRules)
		case tooOld:
			v = failed(ReadTooOld, name, nil)
		default:
			return
		}
		if !found || worst.Provisional {
			worst, found = v, true
		}
	}
	for _, r := range f.Rules[f.family] {
		check(r.Source, r.Status)
	}
	check(source.Host, f.HostStatus)
	return worst, found
}

// viewProblem finds why the view of the API can't be used, if there is an API.
func viewProblem(f facts) (_ Verdict, found bool) {
	var ground Ground
	switch view := f.view(); {
	case view == compare.NoAPI || view == compare.Listed && !f.apiBehind():
		return Verdict{}, false
	case view == compare.Listed:
		ground = ViewBehind
	case f.API.Synced:
		ground = NoSuchNode
	case f.API.Status.Err != nil:
		ground = ListFailed
	default:
		ground = Listing
	}
	v := failed(ground, source.API, f.API.Status.Err)
	v.Provisional = v.Provisional || ground == ListFailed && !f.apiBehind()
	return v, true
}

// stale is the verdict on overdue mismatches and a fault, which may be nil.
func stale(wrong []*compare.Mismatch, fault *compare.Fault) Verdict {
	v := Verdict{Ground: Overdue, Wrong: wrong}
	reasons := map[service.Reason]bool{}
	if fault != nil {
		v.Ground, reasons[fault.Reason] = Damaged, true
	}
	for _, m := range wrong {
		reasons[m.Reason] = true
	}
	v.Reasons = slices.DeleteFunc(service.Reasons(), func(r service.Reason) bool { return !reasons[r] })
	return v
}

func withoutOverdue(s signals, f facts) Verdict {
	inherited := func(m *compare.Mismatch) bool { return m.Inherited }
	inDoubt := func(m *compare.Mismatch) bool { return m.MayBeOverdue(f.At, f.staleAfter) }
	switch {
	case f.Obstacle != nil:
		return because(Untraceable)
	case f.Fault != nil && f.Fault.Inherited || slices.ContainsFunc(f.Mismatches, inherited):
		return because(WrongWhenFirstSeen)
	case slices.ContainsFunc(f.Mismatches, inDoubt):
		return because(MaybeOverdue)
	case f.view() == compare.NoAPI:
		return s.verdict(f)
	case !f.Used:
		return because(NoServices)
	}
	return because(NoneOverdue)
}

func lagOf(f facts) (lag time.Duration) {
	for _, m := range f.Mismatches {
		if lag = max(lag, m.Age(f.AsOf)); !m.Agrees() {
			break // the rest are younger
		}
	}
	if f.Fault != nil {
		lag = max(lag, f.age(f.Fault.Since))
	}
	return lag
}

func evidenceOf(s signals, f facts, readable bool) (evidence []Evidence) {
	if f.Saved != nil && !f.Saved.Given[f.family] {
		return nil
	}
	if f.view() == compare.Listed && !f.apiBehind() {
		evidence = append(evidence, FromAPI)
	}
	if readable {
		evidence = append(evidence, FromStructure)
	}
	if f.view() == compare.NoAPI && f.Saved == nil && s.fresh(f) {
		evidence = append(evidence, FromKubeProxy)
	}
	return evidence
}

// syncedUntil moves up the time until which every queued change is known to be in the kernel.
func syncedUntil(last time.Time, f facts) time.Time {
	if f.view() != compare.Listed || !f.API.BehindSince.IsZero() || f.Obstacle != nil {
		return last
	}
	synced := []time.Time{last, f.AsOf, f.Queued}
	if len(f.Mismatches) > 0 {
		if f.Mismatches[0].Inherited {
			return last
		}
		synced = []time.Time{last, f.Mismatches[0].Since.Add(-time.Millisecond)}
	}
	return slices.MaxFunc(synced, time.Time.Compare)
}
