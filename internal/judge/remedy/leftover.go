package remedy

import (
	"fmt"
	"slices"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/verdict"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/show/ruletext"
)

// mendLeftover handles a second ruleset of kube-proxy's.
func (p *planner) mendLeftover(m *compare.Mismatch) {
	// When kube-proxy starts it removes the rules of the other modes, but of iptables
	// only the variant that its own image picks, which it doesn't name.
	problem := Problem{Kind: Leftover, Restart: CantTell, Mismatch: m}
	if m.Leftover.IPTables() && p.f.Judged.IPTables() {
		problem.Restart = No
	}
	if !p.canSpare(m.Leftover) {
		problem.Kind = TwoRulesets
		p.add(problem)
		return
	}
	var commands []string
	for _, removal := range p.adoptForServices(p.removals(m.Leftover)) {
		// If kube-proxy is switched back in the meantime, these are its live rules, and it has removed the others.
		commands = append(commands, fmt.Sprintf("%s >/dev/null && %s", p.showLiveRules(), removal))
	}
	p.add(problem, commands...)
}

// canSpare reports whether a ruleset is surely not needed: kube-proxy names another mode, or the other ruleset
// has all that the API calls for. Otherwise which is the leftover is only a guess.
func (p *planner) canSpare(leftover dataplane.Backend) bool {
	if mode := p.r.KubeProxy.Proxy.Mode; mode != "" && mode != p.f.Judged.Mode() {
		return false
	} else if mode != "" && mode != leftover.Mode() {
		return true
	}
	inUseIsWrong := func(m *compare.Mismatch) bool { return m.Reason != service.Shadowed }
	return slices.Contains(p.f.Evidence, verdict.FromAPI) && !slices.ContainsFunc(p.f.Wrong, inUseIsWrong)
}

// removals returns none for IPVS, where nothing tells kube-proxy's virtual servers from keepalived's or kube-vip's.
func (p *planner) removals(leftover dataplane.Backend) (edits []Edit) {
	ids := leftover.Tables(p.f.IPFamily)
	if leftover == dataplane.BackendNFTables {
		return []Edit{deleteTable{ids[0]}}
	}
	if !leftover.IPTables() {
		return nil
	}
	tables := slices.DeleteFunc([]*ruleset.Table{p.f.Table(ids[0]), p.f.Table(ids[1])},
		func(t *ruleset.Table) bool { return t == nil })
	// IPVS mode has chains of the same names.
	live := dataplane.OwnershipOf(p.f.Judged, p.f.IPFamily, tables)
	for _, table := range tables {
		for _, chain := range dataplane.SortingChains(table.ID) {
			if table.Chains.Get(chain) != nil && !live.Owns(table.ID, chain, dataplane.Fixed) {
				edits = append(edits, flushChain{table.ID, chain})
			}
		}
	}
	return edits
}

// showLiveRules returns a command that fails once the ruleset in use is gone.
func (p *planner) showLiveRules() string {
	inUse := p.f.Judged
	table := inUse.Tables(p.f.IPFamily)[0]
	switch inUse {
	case dataplane.BackendIPVS:
		return "ip link show " + dataplane.IPVSDevice
	case dataplane.BackendNFTables:
		return "nft list chain " + ruletext.NFTTable(table) + " " + inUse.DispatchChain()
	default:
		return p.writer.iptables(table) + " -S " + inUse.DispatchChain()
	}
}
