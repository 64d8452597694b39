package verdict

import (
	"time"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/read/kubeproxy"
)

// signals follows kube-proxy's own account of one family, which is all that shows a frozen
// ruleset when there is no API. Its timestamps are only compared with each other, so the wall clock has no say.
type signals struct {
	last kubeproxy.Signals
	// heard is when kube-proxy last gave signals for the family.
	heard time.Time
	// pendingSince is when a change was first seen waiting for the sync that has still not come, or zero.
	pendingSince time.Time
	// inDoubt is set when that sync has failed, or was already awaited when first seen.
	inDoubt bool

	// failures counts failed syncs that may be this family's.
	failures float64
}

func (s signals) fresh(f facts) bool { return !s.heard.IsZero() && f.At.Sub(s.heard) <= f.maxReadAge }

func (s signals) next(f facts) signals {
	if !f.KubeProxy.Status.Up() {
		return s
	}
	var failures float64
	for _, c := range f.KubeProxy.Failures {
		if c.Kind != kubeproxy.KindCleanup && c.Family != f.family.Other().String() {
			failures += c.Value
		}
	}
	rose := failures > s.failures
	s.failures = failures

	now := f.KubeProxy.Families[f.family]
	if now == nil {
		return s
	}
	first, synced := s.heard.IsZero(), !now.LastSynced.Equal(s.last.LastSynced)
	if synced {
		s.pendingSince, s.inDoubt = time.Time{}, false
	}
	// At start-up kube-proxy can mark a change queued just after its first sync, with none to follow.
	wait := now.LastQueued.Sub(now.LastSynced)
	pending := wait > time.Second || wait > 0 && now.Failures > 0 || rose && !synced
	if pending && s.pendingSince.IsZero() {
		s.pendingSince = f.At
	}
	if !s.pendingSince.IsZero() && (first || rose) {
		s.inDoubt = true
	}
	s.last, s.heard = *now, f.KubeProxy.Status.AsOf
	return s
}

// verdict judges rules of sound structure, with no API.
func (s signals) verdict(f facts) Verdict {
	noRules := f.Backend == dataplane.BackendNone
	switch waited := f.At.Sub(s.pendingSince); {
	case !s.fresh(f) && f.KubeProxy.Families[f.family.Other()] != nil && noRules && !f.Used:
		return because(NotRun)
	case !s.fresh(f):
		return because(NoSignals)
	case s.pendingSince.IsZero():
	case !f.Used:
		return because(UnsyncedOrUnused)
	case waited > f.staleAfter:
		return Verdict{Ground: SyncOverdue, Reasons: []service.Reason{ReasonSyncOverdue}, Lag: waited}
	case s.inDoubt:
		return because(SyncInDoubt)
	}
	switch {
	case f.Used:
		return because(IntactAndSynced)
	case noRules:
		return because(NoRulesOrUnused)
	}
	return because(NothingServed)
}
