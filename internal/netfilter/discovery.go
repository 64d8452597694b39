package netfilter

import (
	"net/netip"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/routing"
)

// IPv6 finds a neighbour's hardware address with ICMPv6, which unlike ARP passes the IP hooks: RFC 4861. A firewall
// that drops it breaks nothing until the address is forgotten, which takes under a minute.

const icmpv6 inet.Protocol = 58

// The types of its two messages.
const solicitation, advertisement = 135, 136

// discovery is an exchange between a host on a link and the node, or with across another host on that bridge.
type discovery struct {
	link   routing.LinkIndex
	across bool
}

// message is one packet of an exchange.
type message struct {
	kind     uint8
	from, to netip.Addr
	fromNode bool
}

// exchange returns a question for an address, and its answer.
func exchange(asker, target netip.Addr, nodeAsks, nodeAnswers bool) [2]message {
	group := netip.MustParseAddr("ff02::1:ff00:0").As16()
	copy(group[13:], target.AsSlice()[13:])
	return [2]message{
		{solicitation, asker, netip.AddrFrom16(group), nodeAsks}, {advertisement, target, asker, nodeAnswers},
	}
}

// needsDiscovery is false for a neighbour whose address the node has fixed.
// That one is taken to have fixed the others'.
func (w *walk) needsDiscovery(link *routing.Link, neighbour netip.Addr) bool {
	if w.family != inet.IPv6 || w.question.RulesOnly || link.NoNeighbours || !neighbour.Is6() {
		return false
	}
	_, fixed := w.state.Neighbour(link.Index, neighbour)
	return !fixed
}

// findsNeighbour reports whether a fork goes on, given that the node and a host on a link must find each other.
// nodeAsks tells which of the two sends first.
func (w *walk) findsNeighbour(f *flow, link *routing.Link, neighbour netip.Addr, nodeAsks bool) bool {
	if !w.needsDiscovery(link, neighbour) {
		return true
	}
	own := w.state.SourceFor(routing.Hop{Link: link.Index}, neighbour, routing.ScopeGlobal)
	if !own.IsValid() {
		return true
	}
	needed, other := exchange(neighbour, own, false, true), exchange(own, neighbour, true, false)
	if nodeAsks {
		needed, other = other, needed
	}
	return w.discovers(f, discovery{link.Index, false}, needed, other)
}

// findsEachOther is findsNeighbour for the two hosts on a bridge that a packet goes between.
func (w *walk) findsEachOther(f *flow, bridge *routing.Link) bool {
	if !bridge.CallsNetfilter || !w.needsDiscovery(bridge, f.Src.Addr) {
		return true
	}
	return w.discovers(f, discovery{bridge.Index, true},
		exchange(f.Src.Addr, f.Dst.Addr, false, false), exchange(f.Dst.Addr, f.Src.Addr, false, false))
}

// discovers tries the exchange that a packet needs. If that is certainly stopped the fork ends there, unless the
// opposite one passes, which can teach both hosts enough. Then, or if fixed neighbours aren't known, it is a maybe.
func (w *walk) discovers(f *flow, d discovery, needed, other [2]message) bool {
	if w.discovered[d] {
		return true
	}
	stopped := w.stopped(f, d, needed)
	if stopped == nil {
		if w.discovered == nil {
			w.discovered = map[discovery]bool{}
		}
		w.discovered[d] = true
		return true
	}
	lost := w.flows.copy(f)
	goesOn := w.state.SettingsUnknown || w.stopped(f, d, other) == nil
	if goesOn {
		const what = "whether the neighbour's address is still known"
		fork := w.record.newFork()
		w.guess(lost, what, fork, true)
		w.guess(f, what, fork, false)
	}
	w.announce(lost, d, *stopped)
	return goesOn
}

// stopped returns the message of an exchange that no fork gets through, or nil. Hosts send these
// from a link-local address too, so a firewall that lets only such pass is no obstacle.
func (w *walk) stopped(f *flow, d discovery, messages [2]message) *message {
	passes := func(m message) bool {
		return mayComplete(w.trial(func() { w.announce(w.flows.copy(f), d, m) }))
	}
	for _, m := range messages {
		linkLocal := m
		linkLocal.from = netip.MustParseAddr("fe80::1")
		if !passes(m) && !passes(linkLocal) {
			return &m
		}
	}
	return nil
}

// announce sends one message in the place of a fork's packet.
func (w *walk) announce(f *flow, d discovery, m message) {
	link := w.state.Link(d.link)
	if f.inner == nil {
		f.inner = w.flows.copy(f)
	}
	f.Packet = Packet{
		Tuple: Tuple{Dst: End{Addr: m.to}, Src: End{Addr: m.from}}, Protocol: icmpv6, Role: Discovery, ICMPType: m.kind,
		OutPort: d.across,
	}
	f.way, f.routed = onLink(link), true
	if m.fromNode {
		w.output(f)
	} else {
		w.ingress(f, Interface{Link: link})
	}
}
