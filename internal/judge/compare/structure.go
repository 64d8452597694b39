package compare

import (
	"time"

	"proxyhealth_exporter/internal/judge/trace"
)

// Fault is damage to the ruleset in use that shows without the API, such as a missing hook.
type Fault struct {
	trace.Fault
	Since time.Time
	// Inherited is set when it was there when first seen, so it may be older.
	Inherited bool
}

// structure follows whether the ruleset in use is whole.
type structure struct {
	damage trace.Fault
	// hadServices tells, without the API, a wiped family from one whose last Service was deleted.
	hadServices bool
	// fault is nil unless there is damage, and it matters.
	fault *Fault
}

// check runs after the frontends were judged.
func (s *structure) check(p *pass, primary *install, totals *totals) {
	if primary.moved || primary.changed || p.restarted {
		s.damage = primary.tracer.Fault(primary.Installation, totals.forwarded > 0)
		s.hadServices = totals.served > 0 || s.damage != trace.Fault{} && (s.hadServices || primary.HasServiceChains())
	}
	// Damage matters only in a family that is used, and when the API is known, only where it shows.
	matters := s.hadServices
	if p.view == Listed {
		matters = totals.wrong > 0
	}
	switch old := s.fault; {
	case s.damage == trace.Fault{} || !matters:
		s.fault = nil
		p.edits.structureRepaired = old != nil && !old.Inherited && primary.changed
	case old == nil:
		s.fault = &Fault{Fault: s.damage, Since: p.At, Inherited: p.inherited}
		p.edits.structureBroken = !p.restarted && primary.changed
	case old.Fault != s.damage:
		s.fault = &Fault{Fault: s.damage, Since: old.Since, Inherited: old.Inherited}
	}
}
