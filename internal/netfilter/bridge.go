package netfilter

import (
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/node/ruleset"
)

// A host on a bridge sends straight to the others in its subnet, and everything else to the node. With br_netfilter
// the IP hooks see both kinds, and a packet whose new destination is on the same bridge stays there:
// https://github.com/torvalds/linux/blob/v6.1/net/bridge/br_netfilter_hooks.c.

// enterBridge takes a packet that has arrived by a port.
func (w *walk) enterBridge(f *flow) {
	w.bridgeHook(ruleset.Prerouting, f, func(w *walk, f *flow) {
		bridge := f.In.Link
		f.InPort, f.addressed = bridge.CallsNetfilter, f.Dst
		f.OutPort = w.sendsStraight(f, bridge)
		switch {
		case f.OutPort && f.Role != Discovery && !w.findsEachOther(f, bridge):
		case bridge.CallsNetfilter:
			straight := f.OutPort
			f.OutPort = false
			w.hook(w.hooks.ip[ruleset.Prerouting], f, func(w *walk, f *flow) { w.afterBridgePrerouting(f, straight) })
		case !f.OutPort:
			w.upFromBridge(f, (*walk).preroute)
		case f.Role == Reply && f.translated && w.stops(f, Yes, BridgeNetfilterOff, bridge, ""):
		default:
			if f.Role == Reply && f.translated { // which only a question about the rules alone gets to
				f.Tuple = f.sent.reversed()
			}
			f.way, f.Out = onLink(bridge), f.In
			w.bridgeHook(ruleset.Forward, f, (*walk).transmit)
		}
	})
}

func onLink(link *routing.Link) Way {
	return Way{Kind: routing.Unicast, Hop: routing.Hop{Link: link.Index}}
}

// sendsStraight reports whether a packet is for another host on the bridge that it came by.
func (w *walk) sendsStraight(f *flow, bridge *routing.Link) bool {
	if f.Role == Discovery {
		return f.OutPort
	}
	inSubnet := func(addr netip.Addr) bool {
		return slices.ContainsFunc(w.state.Addresses, func(a routing.Address) bool {
			return a.Link == bridge.Index && a.Prefix.Contains(addr)
		})
	}
	if w.isLocal(f.Dst.Addr) == Yes {
		return false
	}
	if w.state.SettingsUnknown { // the subnets are not known either
		return WayFromNode(w.state, f.Dst.Addr).Hop.Link == bridge.Index
	}
	return inSubnet(f.Dst.Addr) && inSubnet(f.Src.Addr)
}

// afterBridgePrerouting routes at once a packet whose destination has changed: see br_nf_pre_routing_finish.
func (w *walk) afterBridgePrerouting(f *flow, straight bool) {
	switch {
	case f.addressed.Addr != f.Dst.Addr || !f.Dst.Addr.IsValid():
		w.routeIn(f, func(w *walk, f *flow) {
			// IPv6 only looks at its forwarding setting later, so a packet that stays on the bridge doesn't need it.
			switch stays := w.exit(f.way) == f.In; {
			case !(stays && w.family == inet.IPv6) && w.refusesArrival(f):
			case stays:
				w.crossBridge(f)
			default:
				w.upFromBridge(f, (*walk).inputOrForward)
			}
		})
	case straight:
		f.way = onLink(f.In.Link)
		w.crossBridge(f)
	default:
		w.upFromBridge(f, (*walk).routeArriving)
	}
}

// crossBridge takes a packet from one port of its bridge to another.
func (w *walk) crossBridge(f *flow) {
	bridge := f.In.Link
	if f.Src.Addr == f.Dst.Addr && !f.Src.Any && !f.Dst.Any {
		off := w.ofEveryPort(bridge, func(port Interface) Answer { return is(!port.Link.Hairpin) })
		if bridge.Hairpin { // it is promiscuous, so the node routes a copy, which only some kernels still translate
			off = min(off, Maybe)
		}
		if w.stops(f, off, HairpinOff, bridge, "the hairpin mode of the client's port") {
			return
		}
	}
	f.Out, f.OutPort = f.In, true
	w.bridgeHook(ruleset.Forward, f, func(w *walk, f *flow) {
		w.hook(w.hooks.ip[ruleset.Forward], f, func(w *walk, f *flow) {
			f.In = Interface{}
			w.postroute(f)
		})
	})
}

// upFromBridge takes a packet from the bridge that it came by to that bridge's own interface.
func (w *walk) upFromBridge(f *flow, next onward) {
	w.bridgeHook(ruleset.Input, f, func(w *walk, f *flow) { w.receive(f, next) })
}

// downToPort takes a packet from the interface that it leaves by to one of its ports, if it has any.
func (w *walk) downToPort(f *flow) {
	if f.Out.isBridge() {
		w.bridgeHook(ruleset.Output, f, (*walk).leaveByPort)
	} else {
		w.onDevice(w.hooks.egress, f, f.Out, true, (*walk).leave)
	}
}

func (w *walk) leaveByPort(f *flow) {
	w.bridgeHook(ruleset.Postrouting, f, func(w *walk, f *flow) {
		w.onDevice(w.hooks.egress, f, f.Out, true, (*walk).leave)
	})
}

// bridgeHook runs the chains of the bridge family. The interfaces that they see are ports, which aren't known.
func (w *walk) bridgeHook(hook ruleset.Hook, f *flow, next onward) {
	stages := w.hooks.bridge[hook]
	if len(stages) == 0 {
		next(w, f)
		return
	}
	in, out := f.In, f.Out
	f.In, f.Out = Interface{Unknown: true}, Interface{Unknown: true}
	w.hook(stages, f, func(w *walk, f *flow) {
		f.In, f.Out = in, out
		next(w, f)
	})
}
