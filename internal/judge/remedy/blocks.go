package remedy

import (
	"slices"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/trace"
	"proxyhealth_exporter/internal/judge/whatif"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/network"
	"proxyhealth_exporter/internal/node/ruleset"
)

// unblock adds a problem for each block. A route gets no command: a blackhole or a missing default route may be what
// keeps a VPN from leaking.
func (p *planner) unblock() {
	// One remedy serves all the blocks that firewalls cause for one origin, or that one setting causes.
	// The firewalls come first, since a setting may bring them more traffic.
	// The outside follows the others, whose connections to an external address its accepts would let pass too.
	origins := map[service.Origin][]string{}
	for _, from := range []service.Origin{service.FromPod, service.FromNode, service.FromOutside} {
		if slices.ContainsFunc(p.f.Blocks, func(b compare.Block) bool { return isFirewallOf(b.Block, from) }) {
			origins[from] = p.openFirewalls(from)
		}
	}
	settings := map[string][]string{}
	for i, b := range p.f.Blocks {
		var commands []string
		switch {
		case b.Cause == service.CauseFirewall:
			commands = origins[b.Origin]
		case p.canTurnOn(b.Cause):
			if _, tried := settings[b.Setting]; !tried {
				settings[b.Setting] = p.turnOn(b.Block)
			}
			commands = settings[b.Setting]
		}
		p.add(Problem{Kind: Blocked, Restart: No, Block: &p.f.Blocks[i], Firewall: FirewallOf(p.f, b.Rule)}, commands...)
	}
}

func isFirewallOf(b service.Block, from service.Origin) bool {
	return b.Cause == service.CauseFirewall && b.Origin == from
}

// canTurnOn is false for IPv6's forwarding, with which an interface that has accept_ra=1 loses its default route:
// https://docs.kernel.org/networking/ip-sysctl.html#proc-sys-net-ipv6-variables.
func (p *planner) canTurnOn(cause service.Cause) bool {
	return cause == service.CauseBridgeNetfilterOff ||
		cause == service.CauseForwardingOff && p.f.IPFamily == inet.IPv4 && !ForwardsByInterface(p.r.Host.Of(inet.IPv4))
}

// openFirewalls returns the commands that let an origin's blocked connections pass, or none.
func (p *planner) openFirewalls(from service.Origin) []string {
	// From outside only an external address counts as blocked. The other doors may be closed on purpose.
	isBlocked := func(c *whatif.Change) bool {
		t := &c.Targets[0]
		return c.From == from && t.Use == whatif.ToService && (from != service.FromOutside || t.Kind.External())
	}
	// Pods that can't be forwarded to a Service are of no use until their other traffic is forwarded too.
	forwardsPods := false
	needy := func(r whatif.Result) []whatif.Change {
		forwardsPods = forwardsPods || slices.ContainsFunc(r.Stopped, func(c whatif.Change) bool {
			return isBlocked(&c) && isForwardingOfPods(&c, &c.After)
		})
		return slices.DeleteFunc(slices.Clone(r.Stopped), func(c whatif.Change) bool {
			return !isBlocked(&c) && (!forwardsPods || !isForwardingOfPods(&c, &c.After))
		})
	}
	return p.tryWithAccepts(nil, needy, func(b service.Block) bool { return isFirewallOf(b, from) },
		func(c *whatif.Change) bool {
			// Neighbour discovery is no way to close a port, so all that waited for it may pass.
			return c.Before.Cause == service.CauseFirewall &&
				(isBlocked(c) || c.Before.Discovery || forwardsPods && isForwardingOfPods(c, &c.Before))
		})
}

func isForwardingOfPods(c *whatif.Change, e *trace.Ending) bool {
	return c.From == service.FromPod && e.Cause == service.CauseFirewall && e.Hook == ruleset.Forward
}

// turnOn returns the commands that turn a block's setting on, or none. That can bring pods' traffic to a firewall
// which it didn't meet before, and the accepts for that are those of any remedy for pods.
func (p *planner) turnOn(b service.Block) []string {
	needy := func(r whatif.Result) (stopped []whatif.Change) {
		for _, c := range r.Stopped {
			if c.From == service.FromPod && c.Targets[0].Use == whatif.ToService {
				stopped = append(stopped, c)
			}
		}
		return append(stopped, slices.DeleteFunc(slices.Clone(r.Changes), func(c whatif.Change) bool {
			return !isForwardingOfPods(&c, &c.After)
		})...)
	}
	return p.tryWithAccepts([]Edit{turnOn{b.Setting}}, needy, func(other service.Block) bool { return other.Setting == b.Setting },
		func(c *whatif.Change) bool { return c.Before.Cause == b.Cause || isForwardingOfPods(c, &c.Before) })
}

// tryWithAccepts returns the commands of some edits, and of accepts for the connections that needy picks. It returns
// none unless that ends the reported blocks which isFor picks, and improves only what meant allows.
func (p *planner) tryWithAccepts(
	edits []Edit, needy func(whatif.Result) []whatif.Change, isFor func(service.Block) bool, meant func(*whatif.Change) bool,
) []string {
	var copied *whatif.State
	try := func(edits []Edit) whatif.Result {
		copied = Apply(p.state, edits)
		return p.compare(copied)
	}
	needs := func(r whatif.Result) (accepts []accept) {
		for _, c := range needy(r) {
			if isByFilter(&c.After) && isCatchAll(copied, &c.After) {
				accepts = append(accepts, acceptsAt(c.After.Rule, matchesFor(copied, &c)...)...)
			}
		}
		return accepts
	}
	edits, result, ok := admit(edits, try, needs)
	remains := func(b compare.Block) bool {
		return isFor(b.Block) && !slices.ContainsFunc(result.Changes, func(c whatif.Change) bool {
			return c.From == b.Origin && slices.ContainsFunc(c.Targets, func(t whatif.Target) bool { return t.Frontend == b.Example })
		})
	}
	if !ok || slices.ContainsFunc(p.f.Blocks, remains) {
		return nil
	}
	return p.adopt(edits, result, func(c *whatif.Change) bool { return c.After.Status < c.Before.Status && meant(c) })
}

// matchesFor returns what must be accepted for some stopped connections to pass.
func matchesFor(s *whatif.State, c *whatif.Change) []match {
	forwards := c.After.Hook == ruleset.Forward
	switch {
	case c.After.Discovery && forwards:
		return discovery(podsBridge(s))
	case c.After.Discovery:
		return discovery("")
	case c.From == service.FromOutside:
		return eachFrontend(c.Targets)
	case c.From == service.FromPod && !PodRange(s.Site).IsValid():
		return nil
	case c.From == service.FromPod && forwards:
		return forwardPods(s)
	}
	return []match{translated(s, c)}
}

// ForwardsByInterface reports whether someone has picked the interfaces that forward. The global setting would
// overwrite that choice.
func ForwardsByInterface(s *network.Stack) bool {
	return s != nil && s.GlobalForwardingOff &&
		slices.ContainsFunc(s.Own, func(a network.Address) bool {
			link := s.Routing.LinkNamed(a.Interface)
			return link != nil && link.Forwards
		})
}
