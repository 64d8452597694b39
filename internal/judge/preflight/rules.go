package preflight

import (
	"cmp"
	"slices"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/whatif"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/node/ruleset"
)

// ruleFindings returns those for other programs' rules that lean on the old mode, one for each thing that they lean on.
func (m *move) ruleFindings() (findings []Finding) {
	add := func(kind Kind, effect Effect, rule ruleset.RuleRef, name string) {
		if !slices.ContainsFunc(findings, func(f Finding) bool { return f.Kind == kind && f.Names[0] == name }) {
			findings = append(findings, Finding{Kind: kind, Effect: effect, Family: &m.family, Rule: rule, Names: []string{name}})
		}
	}
	slices.SortFunc(m.jumps, func(a, b jump) int { return comparePlaces(a.rule, b.rule) })
	for _, j := range m.jumps {
		switch {
		case !j.emptied:
			add(FrozenChain, Changes, j.rule, j.target)
		case j.rule.Table.Name == dataplane.NATTable: // it is there to have some connections translated
			add(EmptiedChain, Breaks, j.rule, j.target)
		default: // what a firewall then stops is a finding of its own
			add(EmptiedChain, Changes, j.rule, j.target)
		}
	}
	for _, l := range m.leaningOnIPVS() {
		add(LeansOnIPVS, Changes, l.rule, l.target)
	}
	// kube-proxy lists every table's sets, and its nft can't read all of a newer one's:
	// https://github.com/kubernetes/kubernetes/issues/136786.
	v := m.Report.KubeProxy.Proxy.Version
	if v.Before(33, 11) || v.Minor == 34 && v.Before(34, 7) || v.Minor == 35 && v.Before(35, 4) {
		for _, table := range m.otherTables() {
			if table.Sets.Len() > 0 && (!table.ID.Dual || m.States[m.family.Other()] == nil || m.family == inet.IPv4) {
				add(NewerSets, Changes, ruleset.RuleRef{}, table.ID.Name)
			}
		}
	}
	return findings
}

func comparePlaces(a, b ruleset.RuleRef) int {
	return cmp.Or(cmp.Compare(a.Table.Name, b.Table.Name), cmp.Compare(a.Chain, b.Chain), cmp.Compare(a.Position, b.Position))
}

// otherTables returns those that outlast the move.
func (m *move) otherTables() []*ruleset.Table { return m.After.Tables[:len(m.After.Tables)-1] }

func (m *move) hasChain(name string) bool {
	return slices.ContainsFunc(m.otherTables(), func(t *ruleset.Table) bool { return t.Chains.Get(name) != nil })
}

// leaningOnIPVS returns, in order, other programs' rules that name one of IPVS mode's ipsets, its interface, or IPVS.
func (m *move) leaningOnIPVS() (found []jump) {
	ipvs := dataplane.Find(dataplane.BackendIPVS, m.family, m.Before.Tables).Tables[0]
	if ipvs == nil {
		return nil
	}
	nameIn := func(term ruleset.Term) string {
		switch t := term.(type) {
		case ruleset.InIPSet:
			if set := ipvs.Sets.Get(t.Set); set != nil {
				return cmp.Or(set.CopyOf, set.Name)
			}
		case ruleset.OnInterface:
			if t.Name == dataplane.IPVSDevice {
				return t.Name
			}
		case ruleset.ViaIPVS:
			return "IPVS"
		}
		return ""
	}
	for _, table := range m.otherTables() {
		for name, chain := range table.Chains.All() {
			for i := 0; i < len(chain.Rules) && dataplane.RoleOf(table.ID, name) == dataplane.Foreign; i++ {
				for _, term := range chain.Rules[i].Terms {
					if target := nameIn(term); target != "" {
						found = append(found, jump{rule: chain.Ref(table.ID, i+1), target: target})
					}
				}
			}
		}
	}
	slices.SortFunc(found, func(a, b jump) int { return comparePlaces(a.rule, b.rule) })
	return found
}

// arpFindings names the external addresses in the node's own subnets. The kernel answers ARP for them, on any
// interface, as long as they are on IPVS mode's: see arp_ignore in https://docs.kernel.org/networking/ip-sysctl.html.
func (m *move) arpFindings() []Finding {
	state := m.After.Host.Of(m.family).Routes()
	if state == nil || m.config.StrictARP {
		return nil
	}
	c := &whatif.Change{Calls: whatif.Calls{From: service.FromOutside}}
	var addrs []string
	for _, r := range m.Before.Frontends {
		a := r.Frontend.Addr
		inSubnet := func(own routing.Address) bool { return own.Prefix.Contains(a) && own.Prefix.Addr() != a }
		if r.Kind.External() && m.Before.Host.Of(m.family).IsBound(a) && slices.ContainsFunc(state.Addresses, inSubnet) {
			c.Targets, addrs = append(c.Targets, whatif.Target{Frontend: r.Frontend, Owner: r.Owner}), append(addrs, a.String())
		}
	}
	if len(addrs) == 0 {
		return nil
	}
	slices.Sort(addrs)
	c.Targets = whatif.Distinct(c.Targets)
	// Whether something else announces them can't be seen from here.
	return []Finding{{Kind: ARP, Effect: MayBreak, Family: &m.family, Change: c, Names: slices.Compact(addrs), Use: m.useOf(c.Targets)}}
}
