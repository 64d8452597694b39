package netfilter

import (
	"cmp"
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/node/ruleset"
)

// This file is the way of one packet across the node:
//
//	arrive ─► ingress ─► prerouting ─► route ─┬─► input ─► deliver
//	                         ▲                └─► forward ─┐
//	                         └───── loopback ─────┐        ▼
//	originate ─► route ─► output ─► route again ──┴─ postrouting ─► egress ─► leave

// packetWork is about what crossing the node costs, beside the rules.
const packetWork = 48

// originate starts a packet that the node sends.
func (w *walk) originate(f *flow) {
	f.FromSocket = f.inner == nil || f.inner.FromSocket
	l := f.lookup(w.loopback())
	if f.Role == Ack && f.Tunnel == nil && w.family == inet.IPv6 { // the socket has kept the route that it began with
		l.Src.Addr = w.question.From
	}
	switch {
	case l.Src.Addr.IsValid() || f.Role == Ack && f.Tunnel == nil && w.family == inet.IPv4:
		w.route(f, l, (*walk).output)
	case w.family == inet.IPv6 && oneWay(w.chains.ways(&l, w.ways[:0])).Refuses():
		// IPv6 chooses a source even so, and tries again with that: see ip6_dst_lookup_tail in
		// https://github.com/torvalds/linux/blob/v6.1/net/ipv6/ip6_output.c.
		f.sendFrom(w.state.SourceFor(routing.Hop{}, f.Dst.Addr, routing.ScopeGlobal))
		w.route(f, f.lookup(w.loopback()), (*walk).output)
	default:
		w.route(f, l, (*walk).chooseSource)
	}
}

// chooseSource gives a packet the source that its route calls for. Only IPv4 then routes it again.
func (w *walk) chooseSource(f *flow) {
	f.sendFrom(f.way.SourceFor(w.state, f.Dst.Addr))
	switch {
	case w.stops(f, Is(!f.Src.Addr.IsValid() && f.way.Hop.Link != 0), NoRoute, nil, ""):
	case w.family == inet.IPv6:
		w.output(f)
	default:
		w.route(f, f.lookup(w.loopback()), (*walk).output)
	}
}

// sendFrom sets the source of a packet that has none.
func (f *flow) sendFrom(source netip.Addr) {
	f.Src.Addr = cmp.Or(f.Src.Addr, source)
	if f.Tunnel == nil {
		f.sent.Src = f.Src
	}
}

// output runs the output hook. Its chains all see the interface of the first route, even after a DNAT.
func (w *walk) output(f *flow) {
	f.Out = w.exit(f.way)
	if !w.stopsLocalNet(f, f.Out, f.Src) {
		w.hook(w.hooks.ip[ruleset.Output], f, (*walk).afterOutput)
	}
}

// routeAgain follows a change that the output hook has made to a packet, and pushes each fork that has a route.
// See ip_route_me_harder in https://github.com/torvalds/linux/blob/v6.1/net/ipv4/netfilter.c.
func (w *walk) routeAgain(f *flow) {
	if f.Role == Discovery {
		w.flows.push(f)
		return
	}
	w.route(f, w.ofPacket(f.lookup(w.loopback())), func(w *walk, f *flow) {
		if !w.stopsLocalNet(f, w.exit(f.way), f.Src) {
			w.flows.push(f)
		}
	})
}

func (w *walk) afterOutput(f *flow) {
	if f.skipsHook {
		w.sendByIPVS(f)
	} else {
		w.postroute(f)
	}
}

// route makes a routing decision, and takes each fork that has a route onward.
func (w *walk) route(f *flow, l lookup, next onward) {
	if !w.record.spend(packetWork) {
		w.giveUp(f, "too many rules to follow")
		return
	}
	w.ways = w.chains.ways(&l, w.ways[:0])
	if len(w.ways) == 1 || w.question.RulesOnly {
		w.take(f, oneWay(w.ways), 0, next)
		return
	}
	fork := w.record.newFork()
	for i, way := range slices.Clone(w.ways) {
		g := w.flows.copy(f)
		g.guesses += int32(min(i, 1))
		w.take(g, way, fork, next)
	}
}

func (w *walk) take(f *flow, way Way, fork int32, next onward) {
	if !w.question.RulesOnly && (way.Rule != nil || way.Refuses() || fork != 0) {
		s := w.noteStep(f)
		if s.Way, s.fork = new(way), fork; fork != 0 {
			s.Basis, s.Test = Guess, ruleset.Opaque{What: "the choice of a route"}
		}
	}
	link := w.exit(way).Link
	switch {
	case w.stops(f, Is(way.Refuses() || link != nil && link.Down), NoRoute, link, ""):
		return
	case way.Kind == routing.Unicast || way.Kind == routing.Local || w.question.RulesOnly:
	default:
		w.giveUp(f, "a route of type "+string(way.Kind))
		return
	}
	f.way = way
	next(w, f)
}

// arrive starts a packet that comes in by an interface.
func (w *walk) arrive(f *flow, by Interface) {
	f.routed = false
	switch {
	case by.Link == nil || w.question.RulesOnly:
	case w.stops(f, Is(by.Link.Down), NoRoute, by.Link, ""):
		return
	case by.Link.Tunnel != nil:
		w.arriveWrapped(f, by.Link)
		return
	case f.Role == Request && !w.findsNeighbour(f, by.Link, w.hopTo(f.Src.Addr, by.Link), false):
		return
	}
	w.ingress(f, by)
}

// ingress takes a packet from the wire to the interface, by one of its ports if it has any.
func (w *walk) ingress(f *flow, by Interface) {
	f.In, f.Out = by, Interface{}
	if link := by.Link; link != nil && !w.question.RulesOnly {
		if master := w.state.Link(link.Master); master != nil && master.Kind == "vrf" {
			w.giveUp(f, "a VRF")
			return
		}
		if by.isBridge() && w.ofEveryPort(link, hasPrograms) != No && !w.state.SettingsUnknown {
			f.Mark = unknownBits()
		}
	}
	w.onDevice(w.hooks.ingress, f, by, true, func(w *walk, f *flow) {
		if f.In.isBridge() {
			w.enterBridge(f)
		} else {
			w.receive(f, (*walk).preroute)
		}
	})
}

func hasPrograms(port Interface) Answer { return Is(port.Link.Programs) }

// receive has the interface itself take a packet in.
func (w *walk) receive(f *flow, next onward) {
	if f.In.Link != nil && f.In.Link.Programs && !w.question.RulesOnly {
		f.Mark = unknownBits()
	}
	w.onDevice(w.hooks.ingress, f, f.In, false, next)
}

func (w *walk) preroute(f *flow) { w.hook(w.hooks.ip[ruleset.Prerouting], f, (*walk).routeArriving) }

func (w *walk) routeArriving(f *flow) {
	if f.routed {
		w.input(f)
	} else {
		w.routeIn(f, (*walk).admit)
	}
}

// routeIn makes the routing decision for a packet that has arrived.
func (w *walk) routeIn(f *flow, next onward) {
	if !w.stopsLocalNet(f, f.In, f.Dst) && !w.stopsLocalNet(f, f.In, f.Src) {
		w.route(f, w.ofPacket(f.lookup(f.In)), next)
	}
}

// admit goes on from that decision.
func (w *walk) admit(f *flow) {
	if !w.refusesArrival(f) {
		w.inputOrForward(f)
	}
}

func (w *walk) refusesArrival(f *flow) bool {
	in := f.In.Link
	stays := f.way.Kind == routing.Local
	return w.stops(f, Is(!stays && in != nil && !in.Forwards), ForwardingOff, in, "") || w.stopsSource(f)
}

func (w *walk) inputOrForward(f *flow) {
	if f.way.Kind == routing.Local {
		w.input(f)
		return
	}
	f.Out = w.exit(f.way)
	w.hook(w.hooks.ip[ruleset.Forward], f, (*walk).postroute)
}

func (w *walk) input(f *flow) {
	f.Out = Interface{}
	w.hook(w.hooks.ip[ruleset.Input], f, (*walk).deliver)
}

func (w *walk) deliver(f *flow) {
	if f.skipsHook {
		w.sendByIPVS(f)
		return
	}
	w.confirm(f)
	w.arrived(f, true)
}

func (w *walk) confirm(f *flow) {
	if !w.question.RequestOnly {
		f.keepEntry()
	} else if f.tracking == tracked {
		f.Entry.Status |= ruleset.StatusConfirmed
	}
}

func (w *walk) postroute(f *flow) {
	if f.Tunnel != nil && f.In == (Interface{}) { // this hook takes it to have come by its tunnel
		f.In = Interface{Link: f.Tunnel}
	}
	f.Out = w.exit(f.way)
	w.hook(w.hooks.ip[ruleset.Postrouting], f, (*walk).transmit)
}

func (w *walk) transmit(f *flow) {
	w.confirm(f)
	f.In = Interface{}
	if f.OutPort {
		w.leaveByPort(f)
	} else {
		w.onDevice(w.hooks.egress, f, f.Out, false, (*walk).downToPort)
	}
}

func (w *walk) leave(f *flow) {
	out := f.Out.Link
	switch {
	case f.Out.isLoopback(): // it keeps its mark, its route and its entry
		f.routed, f.FromSocket = true, false
		w.ingress(f, f.Out)
	case f.Role == Discovery:
		w.arrived(f, false)
	case w.stops(f, Is(f.Src.Addr.IsLoopback()), LocalNet, nil, ""):
	case w.stops(f, Is(f.Src.Addr == f.Dst.Addr && !f.Src.Any && !f.Dst.Any), OwnSource, nil, ""):
	case out == nil || w.question.RulesOnly:
		w.arrived(f, false)
	case w.strays(f):
		w.giveUp(f, "a route that leads away from the pod that the packet is for")
	case out.Tunnel != nil:
		w.wrap(f, out)
	case f.Role != Request, f.OutPort && f.Dst.Addr == f.addressed.Addr, w.findsNeighbour(f, out, f.nextHop(), true):
		w.arrived(f, false)
	}
}

// strays reports whether a routing rule sends a packet for one of the node's own pods elsewhere.
// What lies beyond the node can't be taken to work then, since it would have to send the packet back.
func (w *walk) strays(f *flow) bool {
	if f.way.Route == nil || f.way.Route.Table == routing.MainTable {
		return false
	}
	route := w.state.Find(routing.MainTable, netip.Addr{}, f.Dst.Addr, 0)
	if route == nil || len(route.Hops) != 1 || route.Hops[0].Gateway.IsValid() || route.Hops[0].Link == f.way.Hop.Link {
		return false
	}
	link := w.state.Link(route.Hops[0].Link)
	isVeth := func(port Interface) Answer { return Is(port.Link.Kind == "veth") }
	return link != nil && (link.PerPod || w.ofEveryPort(link, isVeth) == Yes)
}

// stopsLocalNet reports whether a packet is stopped for having an address of 127.0.0.0/8 on another interface.
func (w *walk) stopsLocalNet(f *flow, on Interface, end End) bool {
	// What the node sends may have one by loopback. IPv6 doesn't mind until the packet is on the wire.
	sent := f.In == Interface{}
	if !end.Addr.IsLoopback() || w.family == inet.IPv4 && sent && on.isLoopback() ||
		w.family == inet.IPv6 && (sent || on.isLoopback()) {
		return false
	}
	stopped := Is(w.family == inet.IPv6 || on.Link != nil && !on.Link.RouteLocalnet)
	if w.family == inet.IPv4 && on.Link != nil && w.state.SettingsUnknown {
		stopped = Maybe
	}
	return w.stops(f, stopped, LocalNet, on.Link, "the setting route_localnet")
}

// stopsSource reports whether IPv4 refuses an arriving packet for its source. See
// fib_validate_source in https://github.com/torvalds/linux/blob/v6.1/net/ipv4/fib_frontend.c.
func (w *walk) stopsSource(f *flow) bool {
	in := f.In.Link
	if w.family != inet.IPv4 || in == nil || w.question.RulesOnly {
		return false
	}
	back := w.ofPacket(lookup{Tuple: f.reversed(), protocol: f.Protocol, in: w.exit(f.way)})
	if in.SrcValidMark {
		back.mark = f.Mark
	}
	w.ways = w.chains.ways(&back, w.ways[:0])
	own := ofEveryWay(w.ways, func(way Way) Answer { return Is(way.Kind == routing.Local && !in.AcceptLocal) })
	if w.state.SettingsUnknown {
		own = min(own, Maybe)
	}
	hasAddress := func(a routing.Address) bool { return a.Link == in.Index }
	filtered := ofEveryWay(w.ways, func(way Way) Answer {
		switch {
		case in.RPFilter == routing.RPFilterOff && !w.state.SettingsUnknown, way.Kind == routing.Local:
			return No
		case way.Refuses():
			return Yes
		case way.uses(f.In) != No:
			return No
		case w.state.SettingsUnknown:
			return Maybe
		}
		return Is(in.RPFilter == routing.RPFilterStrict || !slices.ContainsFunc(w.state.Addresses, hasAddress))
	})
	if w.state.SettingsUnknown {
		filtered = min(filtered, Maybe)
	}
	return w.stops(f, own, OwnSource, in, "the setting accept_local") ||
		w.stops(f, filtered, ReversePath, in, "the setting rp_filter, or the route back to the sender")
}
