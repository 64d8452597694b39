package trace

import (
	"slices"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/ruleset"
)

// Fault is damage that shows without the API. The zero value is none.
type Fault struct {
	// Reason is unhooked when nothing leads from Hook to Chain, and otherwise missing_service.
	Reason service.Reason
	Hook   ruleset.Hook
	// Chain is the dispatch chain, or empty when that is gone.
	Chain string
}

// Fault checks that there is a dispatch chain, that packets from outside and from the node reach it, and
// that it leads to the Services' chains. forwards tells whether any frontend is forwarded.
func (t *Tracer) Fault(in dataplane.Installation, forwards bool) Fault {
	name := in.Backend.DispatchChain()
	if in.Dispatch() == nil {
		return Fault{Reason: service.MissingService}
	}
	for _, hook := range []ruleset.Hook{ruleset.Prerouting, ruleset.Output} {
		hooked := slices.ContainsFunc(t.hooked.proxy, func(c netfilter.BaseChain) bool {
			return c.Table.ID == in.Tables[0].ID && c.Chain.Base.NAT && c.Chain.Base.Hook == hook &&
				leadsTo(in.Tables[0], c.Chain.Name, name, map[string]bool{})
		})
		if !hooked && in.Backend != dataplane.BackendIPVS {
			return Fault{service.Unhooked, hook, name}
		}
	}
	if !forwards && in.HasServiceRules() {
		return Fault{Reason: service.MissingService, Chain: name}
	}
	return Fault{}
}

func leadsTo(table *ruleset.Table, from, to string, seen map[string]bool) bool {
	c := table.Chains.Get(from)
	if from == to || c == nil || seen[from] {
		return from == to
	}
	seen[from] = true
	jumpsThere := func(r ruleset.Rule) bool { target, _ := ruleset.Target(r.Action); return target == to }
	return slices.ContainsFunc(c.Rules, jumpsThere) || slices.ContainsFunc(c.Rules, func(r ruleset.Rule) bool {
		target, ok := ruleset.Target(r.Action)
		return ok && leadsTo(table, target, to, seen)
	})
}
