package trace

import (
	"cmp"
	"slices"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/ruleset"
)

// IPVS takes a packet after the input hook's filters, and one that the node sends just after DNAT.
// See ip_vs_ops4 in https://github.com/torvalds/linux/blob/v6.1/net/netfilter/ipvs/ip_vs_core.c.
const (
	ipvsInputPriority  = ruleset.SNATPriority - 1
	ipvsOutputPriority = ruleset.DNATPriority + 2
)

// job is what a base chain can do to a packet.
type job uint8

const (
	filters job = iota
	translates
	masquerades
)

// stage is a base chain that a packet meets at a hook. It is comparable.
type stage struct {
	table ruleset.TableID
	chain string
	base  ruleset.Base
	job   job
	// shared is set for a chain of a table that the traced backend keeps chains in, and own if it is itself one.
	shared, own bool
	// competingDNAT is set for another program's DNAT chain that has the priority of kube-proxy's.
	competingDNAT bool
	// stopsReplies is set when a rule of kube-proxy's in a filter chain may stop a reply, which none should.
	stopsReplies bool
	// powers is what other programs' rules in a filter chain can do.
	powers
}

// slot is the priority at which the kernel runs the stage.
func (s stage) slot() int32 {
	switch {
	case s.job == filters || s.table.Engine == ruleset.IPVS:
		return s.base.Priority
	case s.job == translates:
		return ruleset.DNATPriority
	}
	return ruleset.SNATPriority
}

// entry is a stage in the current tables.
type entry struct {
	stage
	frame frame
	dep   dep
}

func (t *Tracer) resolve(s stage) entry {
	table := t.tables[s.table]
	f := frame{table: table, chain: table.Chains.Get(s.chain), own: s.own, job: s.job, hook: s.base.Hook}
	if s.shared || s.job != filters {
		f.index = t.indexOf(s.table, f.chain, forProxy)
	}
	return entry{s, f, nameDep(s.table, s.chain)}
}

// stageOf returns false for a base chain that is no business of this trace.
func (t *Tracer) stageOf(table *ruleset.Table, c *ruleset.Chain) (stage, bool) {
	role := dataplane.RoleOf(table.ID, c.Name)
	s := stage{
		table: table.ID, chain: c.Name, base: *c.Base,
		shared: t.ownership.Uses(table.ID), own: t.ownership.Owns(table.ID, c.Name, role),
	}
	switch {
	case table.Dormant || role != dataplane.Foreign && !s.own: // another backend's chains have a trace of their own
		return s, false
	case table.ID.Engine == ruleset.IPVS && s.base.Hook == ruleset.Output:
		s.job, s.base.Priority = translates, ipvsOutputPriority
	case table.ID.Engine == ruleset.IPVS:
		s.job, s.base.Hook, s.base.Priority = translates, ruleset.Input, ipvsInputPriority
	case s.base.Redirects():
		s.job = translates
	case s.base.NAT:
		s.job = masquerades
		return s, s.base.Hook == ruleset.Postrouting
	default:
		s.stopsReplies = s.own && s.base.Drops || s.shared && t.stopsReplies(table, c, s.own, map[string]bool{})
		if !s.own {
			s.powers = t.powersOf(table, c)
		}
		return s, s.shared || s.powers != powers{}
	}
	return s, true
}

// stopsReplies reports whether a reply can reach a rule of kube-proxy's that does more than let it go on.
func (t *Tracer) stopsReplies(table *ruleset.Table, c *ruleset.Chain, own bool, seen map[string]bool) bool {
	if c == nil || seen[c.Name] {
		return false
	}
	seen[c.Name] = true
	excludesReplies := func(term ruleset.Term) bool {
		s, ok := term.(ruleset.StateIn)
		return ok && (s.Not && s.Established || !s.Not && !s.Established && !s.DNAT && !s.SNAT)
	}
	for i := range c.Rules {
		r := &c.Rules[i]
		name, jumps := ruleset.Target(r.Action)
		switch {
		case slices.ContainsFunc(r.Terms, excludesReplies):
		case jumps:
			intoOwn := own || t.ownership.Owns(table.ID, name, dataplane.RoleOf(table.ID, name))
			if intoOwn && t.stopsReplies(table, table.Chains.Get(name), true, seen) {
				return true
			}
		case own && acts(r.Action):
			return true
		}
	}
	return false
}

// findStages returns each hook's base chains in the kernel's order.
func (t *Tracer) findStages() (hooks [ruleset.HookCount][]stage) {
	for id, table := range t.tables {
		for _, name := range t.bases[id] {
			if s, ok := t.stageOf(table, table.Chains.Get(name)); ok && s.base.Hook < ruleset.HookCount {
				hooks[s.base.Hook] = append(hooks[s.base.Hook], s)
			}
		}
	}
	// The kernel doesn't say which of two equal priorities runs first, so the other program is not blamed.
	rank := func(s stage) int {
		if s.shared {
			return 0
		}
		return 1
	}
	for _, stages := range hooks {
		slices.SortFunc(stages, func(a, b stage) int {
			return cmp.Or(
				cmp.Compare(a.slot(), b.slot()), cmp.Compare(a.base.Priority, b.base.Priority), rank(a)-rank(b),
				cmp.Compare(a.table.Engine, b.table.Engine), cmp.Compare(a.table.Name, b.table.Name),
				cmp.Compare(a.chain, b.chain), cmp.Compare(a.job, b.job))
		})
		for i, s := range stages {
			foreignDNAT := s.job == translates && !s.shared
			stages[i].competingDNAT = foreignDNAT && slices.ContainsFunc(stages, func(o stage) bool {
				return o.job == translates && o.shared && o.base.Priority == s.base.Priority
			})
		}
	}
	return hooks
}

// afterTranslation reports whether a mode has translated its packets by the time that they reach a filter.
func afterTranslation(mode service.Mode, s *stage) bool {
	switch s.base.Hook {
	case ruleset.Prerouting, ruleset.Output:
		return s.base.Priority > ipvsOutputPriority && (mode != service.ModeIPVS || s.base.Hook == ruleset.Output)
	case ruleset.Input:
		return mode != service.ModeIPVS
	default:
		return true
	}
}
