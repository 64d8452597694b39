package dataplane

import (
	"iter"
	"slices"

	"proxyhealth_exporter/internal/node/ruleset"
)

// maxInterfaceJumps tells a firewall with a few zones from a policy engine with a chain for each pod.
const maxInterfaceJumps = 16

// Followed yields the rules of a filter chain whose chains and sets a trace looks into. Readers keep
// no others, which spares them a policy engine's 100,000 rules. A packet that may take any other jump
// is assumed to be let through: the jump can't be judged, or it singles out some pod or client.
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
		perPod := !all && interfaceJumps(c) > maxInterfaceJumps
		for i := range c.Rules {
			if r := &c.Rules[i]; (all || judgeable(r, translates, perPod)) && !yield(r) {
				return
			}
		}
	}
}

func interfaceJumps(c *ruleset.Chain) (n int) {
	for i := range c.Rules {
		r := &c.Rules[i]
		if d, ok := r.Action.(*ruleset.Dispatch); ok && d.ByInterface() {
			n += len(d.Set.Inline.List)
		}
		if _, jumps := ruleset.Target(r.Action); jumps && slices.ContainsFunc(r.Terms, picksInterface) {
			n++
		}
	}
	return n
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

func judgeable(r *ruleset.Rule, translates, perPod bool) bool {
	if d, ok := r.Action.(*ruleset.Dispatch); ok && (!translates && d.ByAddress() || perPod && d.ByInterface()) {
		return false
	}
	return !slices.ContainsFunc(r.Terms, func(term ruleset.Term) bool {
		switch t := term.(type) {
		case ruleset.Opaque, ruleset.Never, ruleset.InIPSet, ruleset.Chance, ruleset.Recall,
			ruleset.FromBridge, ruleset.ViaIPVS:
			return true
		case ruleset.OnInterface:
			return !t.Not && (t.Prefix || perPod) // a wildcard such as cali+ leads to each pod's policy
		case ruleset.AddrIn:
			return !translates && !t.Not && t.Prefix().Bits() > 0
		case ruleset.AddrBetween:
			return !translates && !t.Not
		case *ruleset.InSet:
			return !translates && t.ByAddress() || perPod && picksInterface(t)
		}
		return false
	})
}
