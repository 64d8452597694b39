package remedy

import (
	"fmt"
	"slices"
	"strings"
	"unicode"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/show/report"
	"proxyhealth_exporter/internal/show/ruletext"
	"proxyhealth_exporter/internal/show/shell"
)

// Writer writes edits as commands for one family of a node.
type Writer struct {
	Report *report.Report
	Family inet.Family
	// Text returns a rule's line as [ruletext.Book.Text] does, or "".
	Text func(ruleset.RuleRef) string
}

// Commands returns those of all the edits, or none if some edit has none.
func (w *Writer) Commands(edits []Edit) (all []string) {
	for _, e := range edits {
		commands := e.commands(w)
		if len(commands) == 0 {
			return nil
		}
		all = append(all, commands...)
	}
	return all
}

func (w *Writer) table(id ruleset.TableID) *ruleset.Table {
	return w.Report.Families[w.Family].Table(id)
}

func (w *Writer) isIPTables(id ruleset.TableID) bool {
	return w.Report.Families[w.Family].Tool(id).IPTables()
}

// textOf returns false unless a rule's words are whole, and can be pasted. A terminal shows other characters escaped.
func (w *Writer) textOf(rule ruleset.RuleRef) (string, bool) {
	text := w.Text(rule)
	return text, ruletext.Whole(text) && !strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) })
}

// iptables returns the start of a command for one table.
func (w *Writer) iptables(id ruleset.TableID) string {
	program := inet.PerFamily[string]{"iptables", "ip6tables"}[id.Family]
	switch saved := w.Report.Saved; {
	case saved != nil && saved.IPTablesVariantUnknown:
	case id.Engine == ruleset.XTables:
		program += "-legacy"
	default:
		program += "-nft"
	}
	return shell.Command(program, "--wait", "-t", id.Name)
}

// nftChain returns a rule's chain as nft takes it. It returns false if nft can't spell that, or if the
// rule's handle is not the node's, as in saved rules.
func (w *Writer) nftChain(rule ruleset.RuleRef) (string, bool) {
	hasHandle := rule.Position == 0 || w.Report.Host != nil
	return ruletext.NFTTable(rule.Table) + " " + rule.Chain,
		hasHandle && ruletext.IsNFTName(rule.Table.Name) && ruletext.IsNFTName(rule.Chain)
}

// nftHasRule returns a command that fails unless a handle still has its words. A table
// that is loaded again gives the same handles to other rules.
func nftHasRule(chain, text string, rule ruleset.RuleRef) string {
	line := shell.Command(fmt.Sprintf("%s # handle %d", text, rule.Handle))
	return fmt.Sprintf("nft --stateless --handle list chain %s | grep -qwF -e %s", chain, line)
}

// Firewall is a program that keeps a node's firewall, and that would undo a command when it reloads.
type Firewall string

// The programs that are recognised. The zero value is any other.
const (
	UFW       Firewall = "ufw"
	Firewalld Firewall = "firewalld"
	Docker    Firewall = "Docker"
)

// FirewallOf names the program that a rule or a policy is from. It goes by names, so it only ever labels.
func FirewallOf(f *report.Family, rule ruleset.RuleRef) Firewall {
	table := f.Table(rule.Table)
	if table == nil {
		return ""
	}
	has := func(chains ...string) bool {
		return slices.ContainsFunc(chains, func(name string) bool { return table.Chains.Get(name) != nil })
	}
	builtIn, isPolicy := slices.Contains(dataplane.BuiltInChains(), rule.Chain), rule.Position == 0
	switch {
	case table.ID.Name == "firewalld", builtIn && has("INPUT_ZONES", "FORWARD_ZONES", "FORWARD_IN_ZONES"):
		return Firewalld
	case strings.HasPrefix(rule.Chain, "ufw"), isPolicy && has("ufw-before-input", "ufw6-before-input"):
		return UFW
	case isPolicy && rule.Chain == "FORWARD" && has("DOCKER-USER"):
		return Docker
	}
	return ""
}
