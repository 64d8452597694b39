package trace

import (
	"cmp"
	"slices"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/ruleset"
)

// hooked is the base chains of a family. Where two have one priority, kube-proxy's table comes first, so that the
// other program is not blamed for an order that the kernel doesn't tell.
type hooked struct {
	// all has every one, and proxy only those that bear on what kube-proxy's rules do.
	all, proxy []netfilter.BaseChain
	// stopsReplies is set when a rule of kube-proxy's may stop a reply, which none should.
	stopsReplies bool
}

func (t *Tracer) findHooked() (h hooked) {
	for id, table := range t.tables {
		for _, name := range t.bases[id] {
			if !table.Dormant {
				h.all = append(h.all, netfilter.BaseChain{Table: table, Chain: table.Chains.Get(name)})
			}
		}
	}
	rank := func(c netfilter.BaseChain) int { return map[bool]int{false: 1}[t.ownership.Uses(c.Table.ID)] }
	slices.SortFunc(h.all, func(a, b netfilter.BaseChain) int {
		x, y := a.Table.ID, b.Table.ID
		return cmp.Or(rank(a)-rank(b), cmp.Compare(x.Engine, y.Engine), cmp.Compare(x.Name, y.Name),
			cmp.Compare(x.Layer, y.Layer), cmp.Compare(a.Chain.Name, b.Chain.Name))
	})
	for _, c := range h.all {
		base, owner := c.Chain.Base, t.ownerOf(c.Table.ID, c.Chain.Name, otherProgram)
		switch {
		case owner == otherBackend || !c.Table.ID.Serves(t.site.Family):
		case base.NAT && base.Hook != ruleset.Input:
			h.proxy = append(h.proxy, c)
		case !base.NAT && (owner.isProxy() || t.ownership.Uses(c.Table.ID) && t.jumpsTo(c.Table, c.Chain, "")):
			h.proxy = append(h.proxy, c)
			h.stopsReplies = h.stopsReplies || owner.isProxy() && base.Drops ||
				t.stopsReplies(c.Table, c.Chain, owner, map[string]bool{})
		}
	}
	return h
}

// sameForProxy reports whether kube-proxy's rules are hooked alike.
func (h hooked) sameForProxy(other hooked) bool {
	same := func(a, b netfilter.BaseChain) bool {
		return a.Table.ID == b.Table.ID && a.Chain.Name == b.Chain.Name && *a.Chain.Base == *b.Chain.Base
	}
	return h.stopsReplies == other.stopsReplies && slices.EqualFunc(h.proxy, other.proxy, same)
}

// stopsReplies reports whether a reply can reach a rule of kube-proxy's that does more than let it go on.
// If none can, a trace of kube-proxy's rules can end with the first packet.
func (t *Tracer) stopsReplies(table *ruleset.Table, c *ruleset.Chain, o owner, seen map[string]bool) bool {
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
			next := t.ownerOf(table.ID, name, o)
			if next.isProxy() && t.stopsReplies(table, table.Chains.Get(name), next, seen) {
				return true
			}
		case o.isProxy() && acts(r.Action):
			return true
		}
	}
	return false
}

// afterTranslation reports whether a mode has translated its packets by the time that they reach a filter.
func afterTranslation(mode service.Mode, base *ruleset.Base) bool {
	switch base.Hook {
	case ruleset.Prerouting, ruleset.Output:
		return base.Priority > netfilter.IPVSOutputPriority && (mode != service.ModeIPVS || base.Hook == ruleset.Output)
	case ruleset.Input:
		return mode != service.ModeIPVS
	default:
		return true
	}
}
