package netfilter

import (
	"math/bits"
	"net/netip"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/node/ruleset"
)

// This file has the tests that look at the routes: addrtype, rpfilter, and nftables' fib.

func (r *router) isLocal(a netip.Addr) Answer {
	return Is(r.addressType(a, Interface{}) == exactly(unix.RTN_LOCAL))
}

// routeType is addressType as rules see it. IPv6's fib looks the address up in earnest, so its route may refuse.
// See https://github.com/torvalds/linux/blob/v6.1/net/ipv6/netfilter/nft_fib_ipv6.c.
func (t *tester) routeType(f ruleset.Field, side ruleset.Side, on Interface) number {
	p := t.packet
	a := p.side(side).Addr
	kind := t.addressType(a, on)
	if t.family == inet.IPv4 || kind != exactly(unix.RTN_UNICAST) {
		return kind
	}
	ends := Tuple{Dst: End{Addr: a}, Src: End{Addr: p.side(ruleset.Src - side).Addr}}
	l := lookup{Tuple: ends, protocol: p.Protocol, in: t.loopback(), mayEndEarly: true}
	ways := t.ways(&l, make([]Way, 0, 2))
	if f == ruleset.FieldSrcTypeOnIn && t.hook == ruleset.Forward { // from Linux 5.19 on, as in leadsBack
		l.in = p.Out
		ways = t.ways(&l, ways)
	}
	var types uint32
	for _, way := range ways {
		types |= 1 << typeOf(way.Kind)
	}
	return number{low: uint32(bits.TrailingZeros32(types)), high: uint32(bits.Len32(types) - 1), only: types}
}

// isUnroutable looks up nothing but the address. See match_lookup_rt6 in
// https://github.com/torvalds/linux/blob/v6.1/net/netfilter/xt_addrtype.c.
func (t *tester) isUnroutable(a netip.Addr) Answer {
	l := lookup{Tuple: Tuple{Dst: End{Addr: a}}, in: t.loopback(), protocol: noProtocol}
	return ofEveryWay(t.ways(&l, nil), func(w Way) Answer { return Is(w.Refuses()) })
}

// typeOf returns the kernel's number for the way to an address that isn't the node's.
func typeOf(kind routing.Kind) uint8 {
	switch kind {
	case routing.Blackhole:
		return unix.RTN_BLACKHOLE
	case routing.Unreachable:
		return unix.RTN_UNREACHABLE
	case routing.Prohibit:
		return unix.RTN_PROHIBIT
	case routing.Throw:
		return unix.RTN_THROW
	default:
		return unix.RTN_UNICAST
	}
}

// addressType returns the kind of route that the local table has for an address, as the kernel numbers it.
// on is zero, or the interface that a local address must belong to.
func (r *router) addressType(a netip.Addr, on Interface) number {
	var by routing.LinkIndex
	if on.Link != nil && r.family == inet.IPv6 { // which, unlike IPv4, finds an address on each link that has it
		by = on.Link.Index
	}
	kind, link := r.localRoute(a, by)
	switch {
	case kind == routing.Multicast:
		return exactly(unix.RTN_MULTICAST)
	case kind == routing.Unicast, on.Link != nil && link != 0 && link != on.Link.Index:
		return exactly(unix.RTN_UNICAST)
	case on.Unknown, on.Link != nil && link == 0:
		return number{low: unix.RTN_UNICAST, high: unix.RTN_BROADCAST}
	case kind == routing.Broadcast:
		return exactly(unix.RTN_BROADCAST)
	case kind == routing.Anycast:
		return exactly(unix.RTN_ANYCAST)
	}
	return exactly(unix.RTN_LOCAL)
}

// localRoute returns what the local table says of an address, and of which link. That is zero if it isn't known.
func (r *router) localRoute(a netip.Addr, by routing.LinkIndex) (routing.Kind, routing.LinkIndex) {
	local := r.locals.Local(a)
	switch {
	case a.IsLoopback():
		return routing.Local, routing.Loopback
	case a.IsMulticast():
		return routing.Multicast, 0
	case local == No:
		return routing.Unicast, 0
	}
	if route := r.state.Find(routing.LocalTable, netip.Addr{}, a, by); route != nil && len(route.Hops) > 0 {
		return route.Kind, route.Hops[0].Link
	} else if route != nil {
		return route.Kind, 0
	}
	if local == Yes || !a.IsValid() || len(r.state.Routes) == 0 && r.owns(a) {
		return routing.Local, 0
	}
	return routing.Unicast, 0
}

// leadsBack tests whether the route to a packet's source is by the interface that it came by.
// See https://github.com/torvalds/linux/blob/v6.1/net/ipv4/netfilter/ipt_rpfilter.c and its IPv6 sibling.
func (t *tester) leadsBack(p *Packet, term ruleset.ReversePath) Answer {
	switch {
	case p.In.isLoopback() && t.hook == ruleset.Input: // only kernels that have nft_fib_can_skip let it pass there
		return Maybe
	case p.In.isLoopback(), p.Src.Addr.IsLinkLocalUnicast() && t.family == inet.IPv6:
		return Yes
	}
	l := lookup{Tuple: Tuple{Dst: End{Addr: p.Src.Addr}}, in: t.loopback(), protocol: p.Protocol}
	l.mayEndEarly = t.family == inet.IPv6 && term.FIB
	if t.hook == ruleset.Forward && !term.Loose { // it asks how a reply would be routed
		l.in = p.Out
	}
	if t.family == inet.IPv4 && !term.FIB {
		l.protocol = noProtocol
	}
	if !p.Dst.Addr.IsMulticast() {
		l.Src.Addr = p.Dst.Addr
	}
	if term.Mark {
		l.mark = p.Mark
	}
	if t.family == inet.IPv6 && !term.Loose && !term.FIB && p.In.Link != nil {
		l.by = p.In.Link.Index
	}
	return ofEveryWay(t.ways(&l, nil), func(w Way) Answer {
		switch {
		case w.Kind == routing.Local && term.AcceptLocal:
			return max(Maybe, Is(term.Loose || t.family == inet.IPv6))
		case w.Kind != routing.Unicast:
			return No
		case term.Loose:
			return Yes
		}
		return w.uses(p.In)
	})
}
