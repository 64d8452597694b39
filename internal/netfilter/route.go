package netfilter

import (
	"net/netip"
	"slices"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/routing"
)

// Way is the outcome of a routing decision.
type Way struct {
	Kind routing.Kind
	// Hop has no link unless a Unicast packet leaves by a known one.
	Hop routing.Hop
	// Rule chose Route, or refused the packet itself. Both are nil where there is no route, or nothing is known.
	Rule  *routing.Rule
	Route *routing.Route
}

// Refuses reports whether the packet goes nowhere.
func (w Way) Refuses() bool {
	return w.Kind == routing.Blackhole || w.Kind == routing.Unreachable || w.Kind == routing.Prohibit
}

// WayFromNode returns the route of an unmarked packet that the node sends. It is
// Unicast, by no known link, if that depends on more than the address.
func WayFromNode(state *routing.State, to netip.Addr) Way {
	r := newRouter(inet.FamilyOf(to), state, &Plain{})
	t := tester{router: &r}
	return oneWay(t.ways(&lookup{Tuple: Tuple{Dst: End{Addr: to, Ports: Ports{1, 65535}}}, in: r.loopback()}, nil))
}

// NodeReaches reports whether the node has a route to an address, and an address to send from, as far as is known.
func NodeReaches(state *routing.State, to netip.Addr) bool {
	way := WayFromNode(state, to)
	return !way.Refuses() && (way.Hop.Link == 0 || state.SettingsUnknown || way.SourceFor(state, to).IsValid())
}

// oneWay returns what several ways have in common.
func oneWay(ways []Way) Way {
	differs := func(w Way) bool { return w.Refuses() != ways[0].Refuses() || w.Hop.Link != ways[0].Hop.Link }
	if slices.ContainsFunc(ways, differs) {
		return Way{Kind: routing.Unicast}
	}
	return ways[0]
}

// router holds what routing decisions are made from.
type router struct {
	family inet.Family
	state  *routing.State
	locals Source
	// rules is the state's, or those of a kernel without policy routing.
	rules []routing.Rule
	lo    *routing.Link
	// recent is nil unless [router.rememberWays] has made it.
	recent *[32]recentWay
}

func newRouter(family inet.Family, state *routing.State, source Source) router {
	if state == nil {
		state = &routing.State{SettingsUnknown: true}
	}
	r := router{family: family, state: state, locals: source, rules: state.Rules, lo: state.Link(routing.Loopback)}
	if len(r.rules) == 0 {
		r.rules = []routing.Rule{{Table: routing.LocalTable}, {Table: routing.MainTable}}
	}
	if r.lo == nil {
		r.lo = &routing.Link{Index: routing.Loopback, Name: "lo"}
	}
	return r
}

func (r *router) loopback() Interface { return Interface{Link: r.lo} }

// exit returns the interface that a way leaves by.
func (r *router) exit(w Way) Interface {
	if w.Kind == routing.Local {
		return r.loopback()
	}
	return InterfaceOf(r.state.Link(w.Hop.Link))
}

// noProtocol is reserved, so it stands for none in a lookup.
const noProtocol inet.Protocol = 255

// lookup is what routing rules can test.
type lookup struct {
	// Tuple has no ports where the kernel leaves them out, and no source where that is yet to be chosen.
	Tuple
	// protocol is zero where it may or may not be given.
	protocol inet.Protocol
	// in is loopback for what the node sends. by is as for [routing.State.Find].
	in   Interface
	by   routing.LinkIndex
	mark Bits
	// fromSocket is set when some user's process sends the packet. Otherwise root is taken to.
	fromSocket bool
	// mayEndEarly is set for IPv6's fib expression. Older kernels go on to the next rule from a throw or a suppressed
	// route. Those that have nft_fib6_lookup don't:
	// https://github.com/torvalds/linux/blob/master/net/ipv6/netfilter/nft_fib_ipv6.c.
	mayEndEarly bool
}

func (p *Packet) lookup(in Interface) lookup {
	return lookup{Tuple: p.Tuple, protocol: p.Protocol, in: in, mark: p.Mark, fromSocket: p.FromSocket}
}

// ofPacket returns a lookup that the kernel makes for a packet, and not for a socket. That has a protocol and ports
// only if some rule for arriving packets tests them. See fib_rule_requires_fldissect in
// https://github.com/torvalds/linux/blob/v6.1/include/net/fib_rules.h.
func (r *router) ofPacket(l lookup) lookup {
	for i := range r.rules {
		rule := &r.rules[i]
		if rule.In != r.lo.Name && (rule.Protocol != 0 || rule.SrcPorts != nil || rule.DstPorts != nil) {
			return l
		}
	}
	l.protocol, l.Src.Ports, l.Dst.Ports = noProtocol, Ports{}, Ports{}
	return l
}

// ways appends every way that a packet may be routed. With more than one, some test has answered maybe.
func (t *tester) ways(l *lookup, ways []Way) []Way {
	local := t.locals.Local(l.Dst.Addr)
	switch {
	case local == Yes, !l.Dst.Addr.IsValid(): // only masquerading gives an address that isn't known
		return append(ways, Way{Kind: routing.Local})
	case len(t.state.Routes) == 0 && t.isLocal(l.Dst.Addr) == Yes:
		return append(ways, Way{Kind: routing.Local})
	case len(t.state.Routes) == 0:
		return append(ways, Way{Kind: routing.Unicast})
	}
	first := len(ways)
	ways = t.waysByRules(l, ways)
	for i := first; i < len(ways) && local == No; i++ {
		if ways[i].Kind == routing.Local {
			ways[i] = Way{Kind: routing.Unicast}
		}
	}
	return ways
}

// recentWay is the route of an address, on a node whose routing rules test nothing.
type recentWay struct {
	to  netip.Addr
	way Way
}

// waysByRules remembers some answers, since each of a frontend's clients is sent to the same endpoints.
func (t *tester) waysByRules(l *lookup, ways []Way) []Way {
	if t.recent == nil || l.by != 0 {
		return t.waysFrom(0, l, ways)
	}
	recent := &t.recent[l.Dst.Addr.As16()[15]%uint8(len(t.recent))]
	if recent.to == l.Dst.Addr {
		return append(ways, recent.way)
	}
	first := len(ways)
	if ways = t.waysFrom(0, l, ways); len(ways) == first+1 {
		*recent = recentWay{l.Dst.Addr, ways[first]}
	}
	return ways
}

// rememberWays turns that on, where nothing but its destination can decide a packet's route.
func (r *router) rememberWays() {
	tests := func(rule routing.Rule) bool {
		return rule != routing.Rule{Priority: rule.Priority, Table: rule.Table}
	}
	varies := func(route routing.Route) bool { return route.From.IsValid() || route.Kind == routing.Throw }
	if !slices.ContainsFunc(r.rules, tests) && !slices.ContainsFunc(r.state.Routes, varies) {
		r.recent = new([32]recentWay)
	}
}

// waysFrom runs the routing rules from one on. See fib_rules_lookup in
// https://github.com/torvalds/linux/blob/v6.1/net/core/fib_rules.c.
func (t *tester) waysFrom(first int, l *lookup, ways []Way) []Way {
	for i := first; i < len(t.rules); i++ {
		rule := &t.rules[i]
		answer := t.passesRule(rule, l)
		if answer == No {
			continue
		}
		switch rule.Kind {
		case routing.Nop:
			continue
		case routing.Goto:
			target := slices.IndexFunc(t.rules[i+1:], func(r routing.Rule) bool { return r.Priority == rule.Target })
			if target < 0 {
				continue
			}
			ways = t.waysFrom(i+1+target, l, ways)
		case "":
			route := t.state.Find(rule.Table, l.Src.Addr, l.Dst.Addr, l.by)
			if route == nil {
				continue
			}
			if route.Kind == routing.Throw || isSuppressed(route, rule) {
				if l.mayEndEarly {
					ways = addRoute(ways, rule, route)
				}
				continue
			}
			// flannel's IPv6 address is also its bridge's anycast address. It is delivered, but its type isn't local.
			if route.Kind == routing.Anycast && t.owns(l.Dst.Addr) {
				ways = addWay(ways, Way{Kind: routing.Local, Rule: rule, Route: route})
			} else {
				ways = addRoute(ways, rule, route)
			}
		default:
			ways = addWay(ways, Way{Kind: rule.Kind, Rule: rule})
		}
		if answer == Yes {
			return ways
		}
	}
	return addWay(ways, Way{Kind: routing.Unreachable})
}

func isSuppressed(route *routing.Route, rule *routing.Rule) bool {
	return rule.SuppressUpTo != nil && route.To.Bits() <= *rule.SuppressUpTo && !(Way{Kind: route.Kind}).Refuses()
}

// addRoute adds each hop of a route. The kernel picks one by a hash with a seed of its own.
func addRoute(ways []Way, rule *routing.Rule, route *routing.Route) []Way {
	way := Way{Kind: route.Kind, Rule: rule, Route: route}
	if len(route.Hops) == 0 {
		return addWay(ways, way)
	}
	for _, way.Hop = range route.Hops {
		ways = addWay(ways, way)
	}
	return ways
}

func addWay(ways []Way, way Way) []Way {
	alike := func(w Way) bool { return w.Kind == way.Kind && w.Hop == way.Hop && w.preferred() == way.preferred() }
	if slices.ContainsFunc(ways, alike) {
		return ways
	}
	return append(ways, way)
}

// preferred returns the source that the route names, or zero.
func (w Way) preferred() netip.Addr {
	if w.Route == nil {
		return netip.Addr{}
	}
	return w.Route.Source
}

// SourceFor returns the address that the node sends from by this way, or zero if it has none or that isn't known.
func (w Way) SourceFor(state *routing.State, to netip.Addr) netip.Addr {
	switch {
	case w.preferred().IsValid():
		return w.preferred()
	case w.Kind == routing.Local:
		return to
	case w.Hop.Link == 0:
		return netip.Addr{}
	}
	return state.SourceFor(w.Hop, to, w.Route.Scope)
}

func (t *tester) passesRule(rule *routing.Rule, l *lookup) Answer {
	answer := Is(rule.Out == "" && !rule.VRF)
	and := func(a Answer) { answer = min(answer, a) }
	inRange := func(n number, r *routing.Range) {
		if r != nil {
			and(t.within(n, ^uint32(0), r.From, r.To))
		}
	}
	if rule.From.Bits() > 0 && l.Src == (End{Ports: l.Src.Ports}) {
		and(Is(rule.From.Contains(t.family.First())))
	} else if rule.From.Bits() > 0 {
		and(t.inRange(&l.Src, netipx.RangeOfPrefix(rule.From)))
	}
	if rule.To.Bits() > 0 {
		and(t.inRange(&l.Dst, netipx.RangeOfPrefix(rule.To)))
	}
	if rule.In != "" {
		and(t.hasName(l.in, rule.In, false))
	}
	if rule.MarkMask != 0 {
		and(t.within(markNumber(l.mark), rule.MarkMask, rule.Mark&rule.MarkMask, rule.Mark&rule.MarkMask))
	}
	if rule.Protocol != 0 && l.protocol != 0 {
		and(Is(rule.Protocol == l.protocol))
	}
	if rule.Other != "" || rule.Protocol != 0 && l.protocol == 0 {
		and(Maybe)
	}
	inRange(portNumber(&l.Src), rule.SrcPorts)
	inRange(portNumber(&l.Dst), rule.DstPorts)
	if l.fromSocket {
		inRange(anyNumber(), rule.Users)
	} else {
		inRange(exactly(0), rule.Users)
	}
	return answer.unless(rule.Not)
}

// owns reports whether an interface has an address.
func (r *router) owns(a netip.Addr) bool {
	return slices.ContainsFunc(r.state.Addresses, func(own routing.Address) bool { return own.Prefix.Addr() == a })
}

// uses tests whether any hop of a way's route is by an interface.
func (w Way) uses(i Interface) Answer {
	if w.Hop.Link == 0 || i.Link == nil {
		return Maybe
	}
	return Is(slices.ContainsFunc(w.Route.Hops, func(h routing.Hop) bool { return h.Link == i.Link.Index }))
}

// ofEveryWay returns the answer that all ways give, or Maybe.
func ofEveryWay(ways []Way, test func(Way) Answer) Answer {
	answer := test(ways[0])
	for _, w := range ways[1:] {
		if test(w) != answer {
			return Maybe
		}
	}
	return answer
}

// ofEveryPort returns the answer that all ports of a bridge give, or Maybe.
func (r *router) ofEveryPort(bridge *routing.Link, test func(Interface) Answer) Answer {
	var seen [Yes + 1]bool
	for i := range r.state.Links {
		if port := &r.state.Links[i]; port.Master == bridge.Index {
			seen[test(Interface{Link: port})] = true
		}
	}
	if seen[Maybe] || seen[Yes] == seen[No] {
		return Maybe
	}
	return Is(seen[Yes])
}
