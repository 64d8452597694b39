package remedy

import (
	"fmt"
	"slices"
	"strings"

	"proxyhealth_exporter/internal/judge/whatif"
	"proxyhealth_exporter/internal/node/network"
	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/iptsave"
	"proxyhealth_exporter/internal/show/ruletext"
	"proxyhealth_exporter/internal/show/shell"
)

// Edit is one change to a node. It can be made to a copy, and it can be written as commands.
type Edit interface {
	// apply changes a state that shares its tables and its host with others. It replaces those, and doesn't change them.
	apply(*whatif.State)
	// commands returns none if the edit can't be written so that it is safe.
	commands(*Writer) []string
}

// Apply returns a copy of a state with some edits made.
func Apply(s *whatif.State, edits []Edit) *whatif.State {
	edited := *s
	edited.Tables = slices.Clone(s.Tables)
	for _, e := range edits {
		e.apply(&edited)
	}
	return &edited
}

// editTable has a function change a copy of a table, if that exists.
func editTable(s *whatif.State, id ruleset.TableID, edit func(*ruleset.Table)) {
	if at := slices.IndexFunc(s.Tables, func(t *ruleset.Table) bool { return t.ID == id }); at >= 0 {
		s.Tables[at] = new(*s.Tables[at])
		edit(s.Tables[at])
	}
}

// splice replaces some rules of a chain, from the one that a reference names or else from the chain's end.
func splice(s *whatif.State, at ruleset.RuleRef, remove int, add ...ruleset.Rule) {
	editTable(s, at.Table, func(t *ruleset.Table) {
		chain := t.Chains.Get(at.Chain)
		if chain == nil {
			return
		}
		// As in the commands, the rule is the first with the same words.
		from := slices.IndexFunc(chain.Rules, func(r ruleset.Rule) bool { return r.Sum == at.Sum })
		if at.Position == 0 {
			from = len(chain.Rules)
		}
		if from >= 0 {
			*t = *t.With(chain.Splice(from, from+remove, add...))
		}
	})
}

// deleteRule deletes another program's rule.
type deleteRule struct{ rule ruleset.RuleRef }

func (e deleteRule) apply(s *whatif.State) { splice(s, e.rule, 1) }

func (e deleteRule) commands(w *Writer) []string {
	text, ok := w.textOf(e.rule)
	if !ok {
		return nil
	}
	if spec, isIPTables := strings.CutPrefix(text, "-A "); isIPTables {
		words, err := iptsave.Words(spec)
		if err != nil {
			return nil
		}
		return []string{w.iptables(e.rule.Table) + " -D " + shell.Command(words...)}
	}
	chain, ok := w.nftChain(e.rule)
	if !ok {
		return nil
	}
	return []string{fmt.Sprintf("%s && nft delete rule %s handle %d", nftHasRule(chain, text, e.rule), chain, e.rule.Handle)}
}

// flushChain empties an iptables chain of kube-proxy's.
type flushChain struct {
	table ruleset.TableID
	chain string
}

func (e flushChain) apply(s *whatif.State) {
	editTable(s, e.table, func(t *ruleset.Table) { *t = *t.With(&ruleset.Chain{Name: e.chain}) })
}

func (e flushChain) commands(w *Writer) []string {
	return []string{w.iptables(e.table) + " -F " + e.chain}
}

// deleteTable deletes kube-proxy's nftables table.
type deleteTable struct{ table ruleset.TableID }

func (e deleteTable) apply(s *whatif.State) {
	s.Tables = slices.DeleteFunc(s.Tables, func(t *ruleset.Table) bool { return t.ID == e.table })
}

func (e deleteTable) commands(*Writer) []string {
	return []string{"nft delete table " + ruletext.NFTTable(e.table)}
}

// wakeTable attaches kube-proxy's dormant table to its hooks again.
type wakeTable struct{ table ruleset.TableID }

func (e wakeTable) apply(s *whatif.State) {
	editTable(s, e.table, func(t *ruleset.Table) { t.Dormant = false })
}

func (e wakeTable) commands(*Writer) []string {
	// Adding a table that exists gives it the flags that are named, which are none.
	return []string{"nft add table " + ruletext.NFTTable(e.table)}
}

// turnOn sets a sysctl to 1: IPv4 forwarding for all interfaces or for one, or bridge netfilter.
type turnOn struct{ setting string }

func (e turnOn) apply(s *whatif.State) {
	family := s.Site.Family
	s.Host = s.Host.WithRouting(family, func(state *routing.State) {
		for i := range state.Links {
			switch link := &state.Links[i]; e.setting {
			case network.BridgeSetting(family):
				link.CallsNetfilter = link.Kind == "bridge"
			case network.ForwardingIPv4, network.InterfaceSetting(link.Name, "forwarding"):
				link.Forwards = true
			}
		}
	})
}

func (e turnOn) commands(w *Writer) []string {
	set := shell.Command("sysctl", "-w", e.setting+"=1")
	if e.setting != network.BridgeSetting(w.Family) {
		return []string{set}
	}
	// The setting exists only while its module is loaded, and that starts with it on for both families.
	const load = "test -d /proc/sys/net/bridge || { modprobe br_netfilter && sysctl -w %s=0; }"
	return []string{fmt.Sprintf(load, network.BridgeSetting(w.Family.Other())), set}
}

// accept adds a rule that accepts some packets, just ahead of the rule or the policy that stops them.
type accept struct {
	stop ruleset.RuleRef
	match
}

func (e accept) apply(s *whatif.State) { splice(s, e.stop, 0, e.rule(s.Site.Family)) }

// commands finds the place by the words of the rule that stops the packets, so it adds nothing once that has gone.
// The comment on the new rule keeps it from being added twice.
func (e accept) commands(w *Writer) []string {
	table := w.table(e.stop.Table)
	text, ok := w.textOf(e.stop)
	if table == nil || table.Owned || !ok && e.stop.Position > 0 {
		return nil
	}
	label := e.label(w.Family, e.stop)
	if w.isIPTables(table.ID) {
		iptables, chain := w.iptables(table.ID), shell.Command(e.stop.Chain)
		list := iptables + " -S " + chain
		rule := shell.Command(append(e.iptables(), "-m", "comment", "--comment", label, "-j", "ACCEPT")...)
		add := fmt.Sprintf("%s -A %s %s", iptables, chain, rule)
		if e.stop.Position > 0 {
			add = fmt.Sprintf(`{ n=$(%s | grep '^-A ' | grep -m1 -nxF -e %s) && %s -I %s "${n%%%%:*}" %s; }`,
				list, shell.Command(text), iptables, chain, rule)
		}
		return []string{fmt.Sprintf("%s | grep -q %s || %s", list, label, add)}
	}

	chain, ok := w.nftChain(e.stop)
	if !ok {
		return nil
	}
	rule := shell.Command(fmt.Sprintf("%s accept comment %q", e.nft(table.ID, w.Family), label))
	add := fmt.Sprintf("nft add rule %s %s", chain, rule)
	if e.stop.Position > 0 {
		add = fmt.Sprintf("{ %s && nft insert rule %s handle %d %s; }", nftHasRule(chain, text, e.stop), chain, e.stop.Handle, rule)
	}
	return []string{fmt.Sprintf("nft list chain %s | grep -q %s || %s", chain, label, add)}
}
