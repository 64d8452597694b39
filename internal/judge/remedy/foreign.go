package remedy

import (
	"fmt"
	"net/netip"
	"strings"
	"unicode"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/iptsave"
	"proxyhealth_exporter/internal/show/ruletext"
	"proxyhealth_exporter/internal/show/shell"
)

// deleteRule returns the command that deletes another program's rule, or none.
func (p *planner) deleteRule(m *compare.Mismatch) []string {
	ref, text := m.ForeignRule, p.r.RuleText[m.ForeignRule]
	// A terminal shows other characters escaped, so they would not be pasted as they are.
	printable := !strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) })
	if !p.takesOnlyFrontend(m) || !ruletext.Whole(text) || !printable {
		return nil
	}
	if spec, ok := strings.CutPrefix(text, "-A "); ok {
		words, err := iptsave.Words(spec)
		if err != nil {
			return nil
		}
		return []string{p.iptables(ref.Table) + " -D " + shell.Command(words...)}
	}
	handlesAreTheNodes := p.r.Host != nil
	if !handlesAreTheNodes || !ruletext.IsNFTName(ref.Table.Name) || !ruletext.IsNFTName(ref.Chain) {
		return nil
	}
	// A table that is loaded again gives the same handles to other rules, so the rule must still have its words.
	chain := ruletext.NFTTable(ref.Table) + " " + ref.Chain
	line := shell.Command(fmt.Sprintf("%s # handle %d", text, ref.Handle))
	return []string{fmt.Sprintf("nft --stateless --handle list chain %[1]s | grep -qwF -e %[2]s && nft delete rule %[1]s handle %[3]d",
		chain, line, ref.Handle)}
}

// takesOnlyFrontend reports whether a mismatch's foreign rule is for that frontend, or for its Service's own address.
// Deleting any wider rule would also change what becomes of traffic that is no Service's.
func (p *planner) takesOnlyFrontend(m *compare.Mismatch) bool {
	table := p.f.Table(m.ForeignRule.Table)
	if table == nil {
		return false
	}
	rule := table.Rule(m.ForeignRule)
	if rule == nil {
		return false
	}
	d, fe := rule.Destination(), m.Frontend
	return d.Prefix == netip.PrefixFrom(fe.Addr, fe.Addr.BitLen()) &&
		(m.Kind == service.ClusterIP || d.Protocol == fe.Protocol && d.Port == fe.Port)
}

// iptables returns the start of a command for one table.
func (p *planner) iptables(id ruleset.TableID) string {
	program := inet.PerFamily[string]{"iptables", "ip6tables"}[id.Family]
	switch {
	case p.r.Saved != nil && p.r.Saved.IPTablesVariantUnknown:
	case id.Engine == ruleset.XTables:
		program += "-legacy"
	default:
		program += "-nft"
	}
	return shell.Command(program, "--wait", "-t", id.Name)
}
