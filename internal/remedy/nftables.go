package remedy

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"proxyhealth_exporter/internal/compare"
	"proxyhealth_exporter/internal/dataplane"
	"proxyhealth_exporter/internal/ruleset"
)

// maxChains is how many chains are removed one by one. Beyond it the command would be too long to copy.
const maxChains = 12

// mendNFTables handles damage that outlasts a restart in nftables mode, and reports whether it found any.
//
// From 1.33 kube-proxy leaves an endpoint's chain alone if it exists. Such a chain must be removed
// first. Removing the whole table does that too, but cuts off every Service until the first sync
// ends, so it is kept for when most of them are cut off already.
func (p *planner) mendNFTables(wrong []*compare.Mismatch) bool {
	table := p.f.Table(p.f.Judged.Tables(p.f.IPFamily)[0])
	if table == nil {
		return false
	}
	deleteTable := "nft delete table " + nftTable(table.ID)
	if answer, broken := brokenTable(table); broken {
		p.add(Problem{Kind: BrokenTable, Restart: answer}, deleteTable)
		return true
	}
	minor := p.r.KubeProxy.Proxy.Version.Minor
	if minor != 0 && minor < 33 {
		return false
	}
	d := findDamage(table, wrong)
	if !d.shows {
		return false
	}
	answer := No
	if minor == 0 || minor > 35 { // not known, or not tried
		answer = CantTell
	}
	command := deleteTable
	if p.f.Fault == nil && len(d.endpoints)+len(d.referrers) <= maxChains {
		command = d.removal(table.ID)
	}
	p.add(Problem{Kind: KeptChains, Restart: answer}, command)
	return true
}

// brokenTable finds what kube-proxy never sets, and so never resets.
func brokenTable(table *ruleset.Table) (_ Answer, broken bool) {
	if table.Dormant {
		return No, true
	}
	for _, chain := range table.Chains.All() {
		if chain.Base != nil && chain.Base.Drops {
			return CantTell, true
		}
	}
	return Yes, false
}

// damage is the endpoint chains of the wrong Services that are not as kube-proxy writes them.
type damage struct {
	// referrers are those Services' chains that lead to endpoints. A chain can't be deleted while a rule refers to it.
	endpoints, referrers []string
	// shows is set unless they are all just emptied ones, which kube-proxy leaves for a while when an endpoint goes.
	shows bool
}

func findDamage(table *ruleset.Table, wrong []*compare.Mismatch) (d damage) {
	byService := map[string][]*compare.Mismatch{}
	for _, m := range wrong {
		byService[m.Service.String()] = append(byService[m.Service.String()], m)
	}
	damaged := map[string]bool{}
	for name, chain := range table.Chains.All() {
		c, _ := dataplane.ParseNFTChain(name)
		mismatches := byService[c.Service]
		if len(mismatches) == 0 || !c.Endpoint.IsValid() {
			continue
		}
		wanted := slices.ContainsFunc(mismatches, func(m *compare.Mismatch) bool { return slices.Contains(m.Want.Endpoints, c.Endpoint) })
		lacksAffinity := slices.ContainsFunc(mismatches, func(m *compare.Mismatch) bool { return m.WantAffinity }) && len(chain.Rules) < 3
		if !intact(chain, c.Endpoint) || lacksAffinity {
			d.endpoints, damaged[c.Service] = append(d.endpoints, name), true
			d.shows = d.shows || wanted || len(chain.Rules) > 0
		}
	}
	for name, chain := range table.Chains.All() {
		if c, _ := dataplane.ParseNFTChain(name); damaged[c.Service] && !c.Endpoint.IsValid() && choosesEndpoint(chain) {
			d.referrers = append(d.referrers, name)
		}
	}
	slices.Sort(d.endpoints)
	slices.Sort(d.referrers)
	return d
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

func choosesEndpoint(chain *ruleset.Chain) bool {
	return slices.ContainsFunc(chain.Rules, func(r ruleset.Rule) bool {
		_, picks := r.Action.(*ruleset.Pick)
		target, _ := ruleset.Target(r.Action)
		c, _ := dataplane.ParseNFTChain(target)
		return picks || c.Endpoint.IsValid()
	})
}

// removal is one transaction, so that it happens whole or not at all.
func (d damage) removal(id ruleset.TableID) string {
	var script []string
	for _, name := range d.referrers {
		script = append(script, fmt.Sprintf("flush chain %s %s", nftTable(id), nftName(name)))
	}
	for _, name := range d.endpoints {
		script = append(script, fmt.Sprintf("delete chain %s %s", nftTable(id), nftName(name)))
	}
	return "nft " + quote(strings.Join(script, "; "))
}
