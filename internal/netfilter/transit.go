package netfilter

import (
	"slices"
	"strings"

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
const packetWork = 16

// originate starts a packet that the node sends.
func (w *walk) originate(f *flow) {
	f.FromSocket = f.inner == nil || f.inner.FromSocket
	f.reroute, f.looped, f.onBridge = false, false, false
	if f.Src.Addr.IsValid() || f.Role == Ack && f.Tunnel == nil {
		w.route(f, f.lookup(w.loopback()), (*walk).output)
		return
	}
	w.route(f, f.lookup(w.loopback()), func(w *walk, f *flow) {
		f.Src.Addr = f.way.SourceFor(w.state, f.Dst.Addr)
		if f.Tunnel == nil {
			f.sent.Src = f.Src
		}
		if !w.stops(f, is(!f.Src.Addr.IsValid() && f.way.Hop.Link != 0), NoRoute, nil, "") {
			w.route(f, f.lookup(w.loopback()), (*walk).output)
		}
	})
}

// output runs the output hook. Its chains all see the interface of the first route, even after a DNAT.
func (w *walk) output(f *flow) {
	f.Out = w.exit(f.way)
	if !w.stopsLocalNet(f, f.Out, f.Src) {
		w.hook(w.hooks.ip[ruleset.Output], f, (*walk).afterOutput)
	}
}

func (w *walk) afterOutput(f *flow) {
	switch {
	case f.skipsHook:
		w.sendByIPVS(f)
	case f.reroute:
		l := f.lookup(w.loopback())
		l.mark, f.reroute, f.rerouteMark = f.rerouteMark, false, Bits{}
		w.route(f, l, func(w *walk, f *flow) {
			if !w.stopsLocalNet(f, w.exit(f.way), f.Src) {
				w.postroute(f)
			}
		})
	default:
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
	case w.stops(f, is(way.Refuses() || link != nil && link.Down), NoRoute, link, ""):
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
	f.looped, f.reroute = false, false
	switch {
	case by.Link == nil || w.question.RulesOnly:
	case w.stops(f, is(by.Link.Down), NoRoute, by.Link, ""):
		return
	case by.Link.Tunnel != nil:
		w.arriveWrapped(f, by.Link)
		return
	case f.Role == Request && !w.findsNeighbour(f, by.Link, w.hopTo(f.Src.Addr, by.Link), false):
		return
	}
	w.ingress(f, by)
}

func (w *walk) ingress(f *flow, by Interface) {
	f.In, f.Out = by, Interface{}
	if link := by.Link; link != nil && !w.question.RulesOnly {
		if master := w.state.Link(link.Master); master != nil && master.Kind == "vrf" {
			w.giveUp(f, "a VRF")
			return
		}
		if link.Programs || by.isBridge() && w.ofEveryPort(link, hasPrograms) != No && !w.state.SettingsUnknown {
			f.Mark = unknownBits()
		}
	}
	w.onDevice(w.hooks.ingress, f, by, (*walk).receive)
}

func hasPrograms(port Interface) Answer { return is(port.Link.Programs) }

// onDevice runs the ingress or egress chains that are attached to an interface, or that may be: those of its ports.
func (w *walk) onDevice(stages []stage, f *flow, device Interface, next onward) {
	for i, s := range stages {
		attached := func(i Interface) (answer Answer) {
			for name := range strings.FieldsSeq(s.chain.Chain.Base.Devices) {
				name, prefix := strings.CutSuffix(name, "*")
				answer = max(answer, w.chains.hasName(i, name, prefix))
			}
			return answer
		}
		runs := attached(device)
		if runs == No && device.Link != nil && slices.ContainsFunc(w.state.Links, func(port routing.Link) bool {
			return port.Master == device.Link.Index && attached(Interface{Link: &port}) != No
		}) {
			runs = Maybe
		}
		if runs == No {
			continue
		}
		rest := func(w *walk, f *flow) { w.onDevice(stages[i+1:], f, device, next) }
		if runs == Maybe {
			const what = "the interface that the chain is attached to"
			fork, past := w.record.newFork(), w.flows.copy(f)
			w.guess(past, what, fork, false)
			rest(w, past)
			w.guess(f, what, fork, true)
		}
		w.hook(stages[i:i+1], f, rest)
		return
	}
	next(w, f)
}

func (w *walk) receive(f *flow) {
	if f.In.isBridge() {
		w.enterBridge(f)
		return
	}
	f.onBridge = false
	w.hook(w.hooks.ip[ruleset.Prerouting], f, (*walk).routeArriving)
}

func (w *walk) routeArriving(f *flow) {
	switch {
	case f.looped || f.Role == Discovery:
		w.input(f)
	case !w.stopsLocalNet(f, f.In, f.Dst):
		w.route(f, f.lookup(f.In), (*walk).admit)
	}
}

// admit goes on from the routing decision for a packet that has arrived.
func (w *walk) admit(f *flow) {
	in := f.In.Link
	switch {
	case f.way.Kind == routing.Local:
		if !w.stopsSource(f) {
			w.input(f)
		}
	case f.onBridge && w.exit(f.way).Link == in:
		// It needs no forwarding: see br_nf_pre_routing_finish in
		// https://github.com/torvalds/linux/blob/v6.1/net/bridge/br_netfilter_hooks.c.
		if !in.Forwards || !w.stopsSource(f) {
			w.crossBridge(f)
		}
	case w.stops(f, is(in != nil && !in.Forwards), ForwardingOff, in, ""), w.stopsSource(f):
	default:
		f.Out = w.exit(f.way)
		w.upFromBridge(f, func(w *walk, f *flow) { w.hook(w.hooks.ip[ruleset.Forward], f, (*walk).postroute) })
	}
}

func (w *walk) input(f *flow) {
	f.Out = Interface{}
	w.upFromBridge(f, func(w *walk, f *flow) { w.hook(w.hooks.ip[ruleset.Input], f, (*walk).deliver) })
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
	f.Out = w.exit(f.way)
	w.hook(w.hooks.ip[ruleset.Postrouting], f, (*walk).transmit)
}

func (w *walk) transmit(f *flow) {
	w.confirm(f)
	f.In = Interface{}
	w.downToBridge(f, func(w *walk, f *flow) { w.onDevice(w.hooks.egress, f, f.Out, (*walk).leave) })
}

func (w *walk) leave(f *flow) {
	out := f.Out.Link
	switch {
	case f.Out.isLoopback(): // it keeps its mark, its route and its entry
		f.looped, f.FromSocket = true, false
		w.ingress(f, f.Out)
	case f.Role == Discovery:
		w.arrived(f, false)
	case w.stops(f, is(f.Src.Addr.IsLoopback()), LocalNet, nil, ""):
	case w.stops(f, is(f.Src.Addr == f.Dst.Addr && !f.Src.Any && !f.Dst.Any), OwnSource, nil, ""):
	case out == nil || w.question.RulesOnly:
		w.arrived(f, false)
	case out.Tunnel != nil:
		w.wrap(f, out)
	case f.Role != Request || f.OutPort && f.Dst == f.addressed || w.findsNeighbour(f, out, f.nextHop(), true):
		w.arrived(f, false)
	}
}

// stopsLocalNet reports whether a packet is stopped for having an address of 127.0.0.0/8 on another interface.
func (w *walk) stopsLocalNet(f *flow, on Interface, end End) bool {
	if !end.Addr.IsLoopback() || on.isLoopback() {
		return false
	}
	stopped := is(w.family == inet.IPv6 || on.Link != nil && !on.Link.RouteLocalnet)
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
	back := lookup{Tuple: f.reversed(), protocol: f.Protocol, in: w.exit(f.way)}
	if in.SrcValidMark {
		back.mark = f.Mark
	}
	w.ways = w.chains.ways(&back, w.ways[:0])
	own := ofEveryWay(w.ways, func(way Way) Answer { return is(way.Kind == routing.Local && !in.AcceptLocal) })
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
		return is(in.RPFilter == routing.RPFilterStrict || !slices.ContainsFunc(w.state.Addresses, hasAddress))
	})
	if w.state.SettingsUnknown {
		filtered = min(filtered, Maybe)
	}
	return w.stops(f, own, OwnSource, in, "the setting accept_local") ||
		w.stops(f, filtered, ReversePath, in, "the setting rp_filter, or the route back to the sender")
}
