package dataplane

import (
	"iter"
	"strings"

	"proxyhealth_exporter/internal/node/ruleset"
)

// RawChain is an iptables chain whose rules are not decoded yet, in text or in the kernel's own form.
type RawChain interface {
	// Name returns a string that holds on to no other memory.
	Name() string
	// Policy is "ACCEPT" or "DROP" for a built-in chain, and otherwise empty.
	Policy() string
	Len() int
	// Sum and Decode take a rule's position, from zero.
	Sum(i int) uint64
	Decode(i int, sum uint64) ruleset.Rule
}

// RawChains is a table's chains, by name.
type RawChains[C RawChain] struct {
	All  iter.Seq2[string, C]
	Find func(name string) (C, bool)
}

// Assemble decodes the chains of an iptables table that can bear on a verdict. The rest may be a
// policy engine's 100,000 rules. Whatever is unchanged from previous, which may be nil, is shared
// with it; if that is everything, the result is previous itself.
func Assemble[C RawChain](id ruleset.TableID, raw RawChains[C], previous *ruleset.Table) *ruleset.Table {
	if previous == nil {
		previous = &ruleset.Table{ID: id}
	}
	chains, changed := previous.Chains.Edit(), false
	update := func(name string, from RawChain) *ruleset.Chain {
		c := previous.Chains.Get(name)
		if base := baseOf(id, name, from.Policy()); c == nil || !sameChain(from, base, c) {
			c = &ruleset.Chain{Name: from.Name(), Base: base, Rules: decodeRules(from, c)}
			chains.Put(c)
			changed = true
		}
		return c
	}

	all, kept := id.Name == NATTable, map[string]bool{}
	var pending []string
	for name, from := range raw.All {
		if all {
			update(name, from)
		} else if from.Policy() != "" || RoleOf(id, name) != Foreign {
			kept[name], pending = true, append(pending, name)
		}
	}
	for i := 0; i < len(pending); i++ {
		from, _ := raw.Find(pending[i])
		for rule := range Followed(id, update(pending[i], from)) {
			target, _ := ruleset.Target(rule.Action)
			if _, exists := raw.Find(target); exists && !kept[target] {
				kept[target], pending = true, append(pending, target)
			}
		}
	}
	for name := range previous.Chains.All() {
		if _, exists := raw.Find(name); !exists || !all && !kept[name] {
			chains.Delete(name)
			changed = true
		}
	}
	if !changed {
		return previous
	}
	return &ruleset.Table{ID: id, Chains: chains.Freeze()}
}

func sameChain(raw RawChain, base *ruleset.Base, old *ruleset.Chain) bool {
	if len(old.Rules) != raw.Len() || (base == nil) != (old.Base == nil) || base != nil && *base != *old.Base {
		return false
	}
	for i := range old.Rules {
		if old.Rules[i].Sum != raw.Sum(i) {
			return false
		}
	}
	return true
}

// decodeRules reuses the rules of old, which may be nil.
func decodeRules(raw RawChain, old *ruleset.Chain) []ruleset.Rule {
	var known map[uint64]*ruleset.Rule
	if old != nil {
		known = make(map[uint64]*ruleset.Rule, len(old.Rules))
		for i := range old.Rules {
			known[old.Rules[i].Sum] = &old.Rules[i]
		}
	}
	rules := make([]ruleset.Rule, raw.Len())
	for i := range rules {
		if sum := raw.Sum(i); known[sum] != nil {
			rules[i] = *known[sum]
		} else {
			rules[i] = raw.Decode(i, sum)
		}
	}
	return rules
}

func baseOf(id ruleset.TableID, chain, policy string) *ruleset.Base {
	table := id.Name
	for hook := range ruleset.HookCount {
		if policy == "" || chain != strings.ToUpper(hook.String()) {
			continue
		}
		b := &ruleset.Base{Hook: hook, NAT: table == NATTable, Drops: policy == "DROP"}
		// https://github.com/torvalds/linux/blob/v6.1/include/uapi/linux/netfilter_ipv4.h
		switch {
		case b.Redirects():
			b.Priority = ruleset.DNATPriority
		case b.NAT:
			b.Priority = ruleset.SNATPriority
		case table == "raw":
			b.Priority = -300
		case table == "mangle":
			b.Priority = -150
			b.Reroutes = hook == ruleset.Output
		case table == "security" && id.Engine == ruleset.NFTables: // iptables-nft chooses its own
			b.Priority = 150
		case table == "security":
			b.Priority = 50
		}
		return b
	}
	return nil
}
