package probe

import (
	"time"

	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/kubeproxy"
)

// signals follows kube-proxy's account of one family. Its timestamps are only
// compared with each other, so the wall clock has no say.
type signals struct {
	last kubeproxy.Signals
	// heard is when kube-proxy last gave signals for the family.
	heard time.Time
	// pendingSince is when a change was first seen waiting for the sync that has still not come, or zero.
	pendingSince time.Time
	// doubtful is set when that sync has failed, or was already awaited when first seen.
	doubtful bool

	// failures counts failed syncs that may be this family's, and failedLately
	// is set when it has risen since the rules were last in step.
	failures     float64
	failedLately bool
}

func (s *signals) fresh(o observation) bool {
	return !s.heard.IsZero() && (s.heard.Equal(o.proxy.Status.AsOf) && o.proxy.Status.Up() || o.now.Sub(s.heard) <= o.staleAfter)
}

func (s *signals) update(o observation, f inet.Family, inStep bool) {
	if !o.proxy.Status.Up() {
		return
	}
	var failures float64
	for _, c := range o.proxy.Failures {
		if c.Kind != kubeproxy.KindCleanup && c.Family != f.Other().String() {
			failures += c.Value
		}
	}
	rose := failures > s.failures
	s.failures, s.failedLately = failures, (s.failedLately || rose) && !inStep

	now := o.proxy.Families[f]
	if now == nil {
		return
	}
	first, synced := s.heard.IsZero(), !now.LastSynced.Equal(s.last.LastSynced)
	if synced {
		s.pendingSince, s.doubtful = time.Time{}, false
	}
	// At start-up kube-proxy can mark a change queued just after its first sync, with none to follow.
	wait := now.LastQueued.Sub(now.LastSynced)
	pending := wait > time.Second || wait > 0 && now.Failures > 0 || rose && !synced
	if pending && s.pendingSince.IsZero() {
		s.pendingSince = o.now
	}
	if s.pendingSince.IsZero() {
		s.failedLately = false
	} else if first || rose {
		s.doubtful = true
	}
	s.last, s.heard = *now, o.proxy.Status.AsOf
}
