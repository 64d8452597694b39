package preflight

import (
	"slices"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/node/ruleset"
)

// jump is another program's rule that leads to one of the old mode's chains.
type jump struct {
	rule   ruleset.RuleRef
	target string
	// emptied is set if the chain loses its rules at once. Otherwise it stays as it is, until the node boots.
	emptied bool
}

// cleanUp takes out of the later state what kube-proxy would remove. Chains that nothing leads to can stay.
func (m *move) cleanUp() {
	after := m.After
	after.Tables = slices.DeleteFunc(slices.Clone(after.Tables), func(t *ruleset.Table) bool {
		b := dataplane.BackendOf(t.ID)
		return b == dataplane.BackendIPVS || b == dataplane.BackendNFTables || !t.ID.Dual && t.ID.Family != m.family
	})
	for i, table := range after.Tables {
		if slices.Contains(m.old.Tables, table) {
			after.Tables[i] = m.emptyUsedChains(m.unhook(table))
		}
	}
	after.Host = after.Host.WithRouting(m.family, removeIPVSDevice)
}

// unhook deletes kube-proxy's jumps from the built-in chains. Each has no test but that of the connection's state.
func (m *move) unhook(table *ruleset.Table) *ruleset.Table {
	hasOtherTest := func(term ruleset.Term) bool {
		_, isState := term.(ruleset.StateIn)
		return !isState
	}
	for _, name := range dataplane.BuiltInChains() {
		chain, deleted := table.Chains.Get(name), map[string]bool{}
		for i := 0; chain != nil && i < len(chain.Rules); i++ {
			target, _ := ruleset.Target(chain.Rules[i].Action)
			if dataplane.IsUnhooked(table.ID, target) && !deleted[target] && !slices.ContainsFunc(chain.Rules[i].Terms, hasOtherTest) {
				chain, deleted[target] = chain.Splice(i, i+1), true
				table = table.With(chain)
				i--
			}
		}
	}
	return table
}

// emptyUsedChains notes the jumps that are left, and empties those of their chains that kube-proxy would.
func (m *move) emptyUsedChains(table *ruleset.Table) *ruleset.Table {
	hasIPVS, known := m.Details.KernelOptions[dataplane.IPVSOption]
	hasIPVS = hasIPVS || !known || m.Before.Site.Mode == service.ModeIPVS
	edited := table
	for name, chain := range table.Chains.All() {
		if dataplane.RoleOf(table.ID, name) != dataplane.Foreign {
			continue
		}
		for i := range chain.Rules {
			if target, _ := ruleset.Target(chain.Rules[i].Action); dataplane.IsLeftBehind(table.ID, target) {
				j := jump{chain.Ref(table.ID, i+1), target, dataplane.IsEmptied(table.ID, target, m.Report.KubeProxy.Proxy.Version, hasIPVS)}
				if m.jumps = append(m.jumps, j); j.emptied {
					edited = edited.With(&ruleset.Chain{Name: target})
				}
			}
		}
	}
	return edited
}

func removeIPVSDevice(state *routing.State) {
	link := state.LinkNamed(dataplane.IPVSDevice)
	if link == nil {
		return
	}
	device := link.Index
	state.Links = slices.DeleteFunc(state.Links, func(l routing.Link) bool { return l.Index == device })
	state.Addresses = slices.DeleteFunc(state.Addresses, func(a routing.Address) bool { return a.Link == device })
	state.Routes = slices.DeleteFunc(state.Routes, func(r routing.Route) bool {
		return len(r.Hops) == 1 && r.Hops[0].Link == device
	})
}
