package remedy

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/show/ruletext"
)

// Damage that outlasts a restart in nftables mode is mended without deleting the table or a chain. Run late or twice,
// a deletion would cut off Services that work, until kube-proxy's first sync ends.

// ownTable returns kube-proxy's table in nftables mode, or nil.
func (p *planner) ownTable() *ruleset.Table {
	if p.f.Judged != dataplane.BackendNFTables {
		return nil
	}
	return p.f.Table(p.f.Judged.Tables(p.f.IPFamily)[0])
}

// wakeTable handles a dormant table, and reports whether there is one.
func (p *planner) wakeTable() bool {
	table := p.ownTable()
	if table == nil || !table.Dormant {
		return false
	}
	p.add(Problem{Kind: DormantTable, Restart: No}, p.adoptForServices([]Edit{wakeTable{table.ID}})...)
	return true
}

// noteAddedChain reports whether a chain that isn't kube-proxy's has a policy of drop. A restart resets only its own.
func (p *planner) noteAddedChain() bool {
	table := p.ownTable()
	if table == nil {
		return false
	}
	for _, chain := range table.Chains.All() {
		if chain.Base != nil && chain.Base.Drops && !dataplane.IsNFTBaseChain(chain.Name) {
			p.add(Problem{Kind: AddedChain, Restart: CantTell})
			return true
		}
	}
	return false
}

// mendKeptChains handles damaged endpoint chains, and reports whether there are any.
//
// From 1.33 to 1.35, kube-proxy's first sync leaves an endpoint's chain alone if one of that name exists. So the chain
// is renamed, which changes no packet's fate. kube-proxy then writes a new one, and removes the old one as it does any
// that it doesn't need and that has a slash in its name.
func (p *planner) mendKeptChains(wrong []*compare.Mismatch) bool {
	table := p.ownTable()
	if table == nil {
		return false
	}
	answer := No
	switch minor := p.r.KubeProxy.Proxy.Version.Minor; {
	case minor == 0 && !dataplane.HasHairpinSet(table):
		answer = CantTell
	case minor < 33 || minor > 35:
		return false
	}
	damaged := damagedChains(table, wrong)
	if len(damaged) == 0 {
		return false
	}
	p.add(Problem{Kind: KeptChains, Restart: answer}, renames(table.ID, damaged)...)
	return true
}

// renames names a few chains, and otherwise has the shell find every endpoint's.
func renames(id ruleset.TableID, chains []*ruleset.Chain) (commands []string) {
	table := ruletext.NFTTable(id)
	if len(chains) > maxOfAKind {
		// The kernel's time for one transaction grows with the square of its renames.
		const script = `nft --handle list chains %s | awk '$2 ~ /^endpoint-/ { print "rename chain %s", $2, "old/" $NF ";" }'` +
			` | xargs -r -L 200 nft`
		return []string{fmt.Sprintf(script, ruletext.NFTFamily(id), table)}
	}
	for _, c := range chains {
		if ruletext.IsNFTName(c.Name) {
			commands = append(commands, fmt.Sprintf("nft rename chain %s %s old/%d", table, c.Name, c.Handles.Chain()))
		}
	}
	return commands
}

// damagedChains returns, by name, the endpoint chains of the wrong Services that are not as kube-proxy writes them.
func damagedChains(table *ruleset.Table, wrong []*compare.Mismatch) (damaged []*ruleset.Chain) {
	byService := map[string][]*compare.Mismatch{}
	for _, m := range wrong {
		byService[m.Service.String()] = append(byService[m.Service.String()], m)
	}
	// An empty chain alone shows nothing, since kube-proxy leaves one for a while when an endpoint goes.
	shows := false
	for name, chain := range table.Chains.All() {
		c, _ := dataplane.ParseNFTChain(name)
		mismatches := byService[c.Service]
		if len(mismatches) == 0 || !c.Endpoint.IsValid() {
			continue
		}
		wanted := slices.ContainsFunc(mismatches, func(m *compare.Mismatch) bool { return slices.Contains(m.Want.Endpoints, c.Endpoint) })
		lacksAffinity := slices.ContainsFunc(mismatches, func(m *compare.Mismatch) bool { return m.WantAffinity }) && len(chain.Rules) < 3
		if !intact(chain, c.Endpoint) || lacksAffinity {
			damaged = append(damaged, chain)
			shows = shows || wanted || len(chain.Rules) > 0
		}
	}
	if !shows {
		return nil
	}
	slices.SortFunc(damaged, func(a, b *ruleset.Chain) int { return strings.Compare(a.Name, b.Name) })
	return damaged
}

// intact reports whether an endpoint's chain marks its hairpin connections, perhaps remembers the client, and translates.
func intact(chain *ruleset.Chain, endpoint netip.AddrPort) bool {
	n := len(chain.Rules)
	if n < 2 || n > 3 || chain.Rules[n-1].Action != ruleset.DNAT(endpoint) || n == 3 && chain.Rules[1].Action != nil {
		return false
	}
	_, jumps := chain.Rules[0].Action.(ruleset.Jump)
	self := ruleset.NewAddrIn(netip.PrefixFrom(endpoint.Addr(), endpoint.Addr().BitLen()), ruleset.Src, false)
	return jumps && slices.Contains(chain.Rules[0].Terms, ruleset.Term(self))
}
