package remedy

import (
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/trace"
	"proxyhealth_exporter/internal/judge/whatif"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

// maxAccepts keeps a remedy short enough to read.
const maxAccepts = 16

// admit adds accepts to some edits until no connection needs another, since one firewall can stand behind the next.
// try makes edits to a copy and compares that. needs returns the accepts that its result calls for.
// The result is that of the edits which are returned. It returns false if there would be too many.
func admit(
	edits []Edit, try func([]Edit) whatif.Result, needs func(whatif.Result) []accept,
) (_ []Edit, _ whatif.Result, ok bool) {
	var accepts []Edit
	for {
		// The accepts come first, so that nothing is cut off while the commands are being run.
		all := slices.Concat(accepts, edits)
		result, before := try(all), len(accepts)
		for _, a := range needs(result) {
			same := func(e Edit) bool {
				b := e.(accept)
				return a.match == b.match && a.stop.Identity() == b.stop.Identity()
			}
			if !slices.ContainsFunc(accepts, same) {
				accepts = append(accepts, a)
			}
			if len(accepts) > maxAccepts {
				return nil, result, false
			}
		}
		if len(accepts) == before {
			return all, result, true
		}
	}
}

func acceptsAt(stop ruleset.RuleRef, matches ...match) (accepts []accept) {
	for _, m := range matches {
		accepts = append(accepts, accept{stop, m})
	}
	return accepts
}

// isByFilter reports whether another program's rule stops the connection's own packets, where an accept can be added.
// An overlay's port is not opened, since the node doesn't know whom for.
func isByFilter(e *trace.Ending) bool {
	filters := e.Hook == ruleset.Input || e.Hook == ruleset.Forward || e.Hook == ruleset.Output
	return e.Cause == service.CauseFirewall && filters && e.Tunnel == "" && e.Rule.Table.Layer == ruleset.LayerIP
}

// discovery returns the matches for IPv6 neighbour discovery. bridge may be empty.
func discovery(bridge string) []match {
	const solicitation, advertisement = 135, 136 // RFC 4861
	return []match{{icmpv6Type: solicitation, bridge: bridge}, {icmpv6Type: advertisement, bridge: bridge}}
}

// podsBridge returns the name of the bridge that the pods share, or "".
func podsBridge(s *whatif.State) string {
	if stack := s.Host.Of(s.Site.Family); stack != nil && stack.Pods != nil && stack.Pods.Bridge {
		return stack.Pods.Interface
	}
	return ""
}

// PodRange returns the range of all pods in the cluster. It is zero if that is not known.
func PodRange(site service.Site) netip.Prefix {
	if len(site.ClusterCIDRs) == 0 {
		return netip.Prefix{}
	}
	return site.ClusterCIDRs[0]
}

// forwardPods returns the matches for all that pods send, and for the replies to it.
func forwardPods(s *whatif.State) []match {
	pods := PodRange(s.Site)
	matches := []match{{from: pods}, {to: pods, established: true}}
	if bridge := podsBridge(s); bridge != "" && s.Site.Family == inet.IPv6 {
		matches = append(matches, discovery(bridge)...) // which is also sent from link-local addresses
	}
	return matches
}

// translated returns the match for an origin's translated connections, or for their later packets.
func translated(s *whatif.State, c *whatif.Change) match {
	m := match{translated: true, established: c.After.Packet != netfilter.Request}
	if c.From == service.FromPod && !m.established {
		m.from = PodRange(s.Site)
	}
	return m
}

// eachFrontend returns a match for the translated connections to each target.
func eachFrontend(targets []whatif.Target) (matches []match) {
	for _, t := range targets[:min(len(targets), maxAccepts+1)] {
		matches = append(matches, match{original: t.Frontend, translated: true})
	}
	return matches
}

// isCatchAll reports whether a stop is a firewall's last word on whatever it has no rule for. Any other rule was
// written for the traffic that it stops, or stands ahead of rules that an accept in its place would skip.
func isCatchAll(s *whatif.State, e *trace.Ending) bool {
	at := slices.IndexFunc(s.Tables, func(t *ruleset.Table) bool { return t.ID == e.Rule.Table })
	table := s.Tables[at]
	for _, ref := range append([]ruleset.RuleRef{e.Rule}, e.Via...) {
		if ref.Position == 0 {
			continue
		}
		rules := table.Chains.Get(ref.Chain).Rules
		stopsSome := func(r ruleset.Rule) bool { return mayStopSome(table, &r, false, map[string]bool{}) }
		if hasTests(&rules[ref.Position-1]) || slices.ContainsFunc(rules[ref.Position:], stopsSome) {
			return false
		}
	}
	return true
}

func hasTests(r *ruleset.Rule) bool {
	return slices.ContainsFunc(r.Terms, func(term ruleset.Term) bool {
		switch term.(type) {
		case ruleset.Comment, ruleset.Account, ruleset.FamilyIs:
			return false
		}
		return true
	})
}

// mayStopSome reports whether a rule, or a chain that it leads to, may stop some packets and not others.
// picked is set when only some packets get to the rule.
func mayStopSome(table *ruleset.Table, r *ruleset.Rule, picked bool, seen map[string]bool) bool {
	picked = picked || hasTests(r)
	name, jumps := ruleset.Target(r.Action)
	switch chain := table.Chains.Get(name); {
	case r.Action == nil, r.Action == ruleset.Accept, r.Action == ruleset.Return:
		return false
	case r.Action == ruleset.Drop, r.Action == ruleset.Reject:
		return picked
	case !jumps || chain == nil || dataplane.RoleOf(table.ID, name) != dataplane.Foreign:
		return true
	case seen[name]:
		return picked
	default:
		seen[name] = true
		return slices.ContainsFunc(chain.Rules, func(r ruleset.Rule) bool { return mayStopSome(table, &r, picked, seen) })
	}
}
