package dataplane

import (
	"iter"
	"slices"

	"proxyhealth_exporter/internal/node/ruleset"
)

// maxZones tells a firewall with a few zones from a policy engine with a chain for each pod.
const maxZones = 16

// Followed yields the rules of a filter chain whose chains and sets the running exporter keeps. It leaves out
// those that pick single pods or clients, which spares it a policy engine's 100,000 rules. What a chain that
// wasn't kept does with a packet is a maybe, so it can hide a block, but can't cause a false one.
func Followed(id ruleset.TableID, c *ruleset.Chain) iter.Seq[*ruleset.Rule] {
	return followed(id, c, false)
}

// FollowedInNAT is [Followed] for a table that translates destinations, where a rule for one address counts.
func FollowedInNAT(id ruleset.TableID, c *ruleset.Chain) iter.Seq[*ruleset.Rule] {
	return followed(id, c, true)
}

func followed(id ruleset.TableID, c *ruleset.Chain, translates bool) iter.Seq[*ruleset.Rule] {
	return func(yield func(*ruleset.Rule) bool) {
		// kube-proxy's chains may have names that are not known, so all of its NAT table is followed.
		all := RoleOf(id, c.Name) != Foreign || translates && BackendOf(id) != BackendNone
		perPod := !all && zones(c) > maxZones
		for i := range c.Rules {
			if r := &c.Rules[i]; (all || !picksFew(r, translates, perPod)) && !yield(r) {
				return
			}
		}
	}
}

// zones counts the chains that a chain picks by an interface or an address.
func zones(c *ruleset.Chain) (n int) {
	targets := map[string]bool{}
	for i := 0; i < len(c.Rules) && n+len(targets) <= maxZones; i++ {
		r := &c.Rules[i]
		if d, ok := r.Action.(*ruleset.Dispatch); ok && d.ByInterface() && d.Set.Inline != nil {
			n += len(d.Set.Inline.List)
		}
		switch name, jumps := ruleset.Target(r.Action); {
		case jumps && slices.ContainsFunc(r.Terms, picksInterface):
			n++
		case jumps && slices.ContainsFunc(r.Terms, picksAddress): // a list of bans may all lead to one chain
			targets[name] = true
		}
	}
	return n + len(targets)
}

func picksInterface(term ruleset.Term) bool {
	switch t := term.(type) {
	case ruleset.OnInterface:
		return !t.Not
	case *ruleset.InSet:
		return !t.Not && t.ByInterface()
	}
	return false
}

func picksAddress(term ruleset.Term) bool {
	switch t := term.(type) {
	case ruleset.AddrIn:
		return !t.Not
	case ruleset.AddrBetween:
		return !t.Not
	case *ruleset.InSet:
		return !t.Not && t.ByAddress()
	}
	return false
}

// picksFew reports whether a rule may be for single pods or clients. perPod is set in a chain with many zones.
func picksFew(r *ruleset.Rule, translates, perPod bool) bool {
	isList := func(l ruleset.Lookup) bool { return !translates && l.ByAddress() && l.Set.Inline == nil }
	if d, ok := r.Action.(*ruleset.Dispatch); ok {
		if !translates && d.ByAddress() || d.ByInterface() && (perPod || d.Set.Inline == nil) {
			return true
		}
	}
	return slices.ContainsFunc(r.Terms, func(term ruleset.Term) bool {
		switch t := term.(type) {
		case ruleset.Never, ruleset.InIPSet, ruleset.OnBridgePort, ruleset.ViaIPVS:
			return true
		case ruleset.OnInterface:
			return !t.Not && (t.Prefix || perPod) // a wildcard such as cali+ leads to each pod's policy
		case ruleset.AddrIn:
			return !translates && !t.Not && (perPod || t.Prefix().IsSingleIP())
		case ruleset.AddrBetween:
			return !translates && !t.Not && perPod
		case *ruleset.InSet:
			return isList(t.Lookup) || perPod && (picksInterface(t) || !translates && picksAddress(t))
		}
		return false
	})
}
