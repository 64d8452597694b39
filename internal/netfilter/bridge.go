package netfilter

import (
	"net/netip"
	"slices"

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
		f.InPort, f.onBridge, f.addressed = bridge.CallsNetfilter, bridge.CallsNetfilter, End{}
		if w.sendsStraight(f, bridge) {
			f.addressed = f.Dst
		}
		straight := f.addressed.Addr.IsValid()
		switch {
		case straight && f.Role != Discovery && !w.findsEachOther(f, bridge):
		case bridge.CallsNetfilter:
			w.hook(w.hooks.ip[ruleset.Prerouting], f, (*walk).afterBridgePrerouting)
		case !straight:
			w.hook(w.hooks.ip[ruleset.Prerouting], f, (*walk).routeArriving)
		case f.Role == Reply && f.translated && w.stops(f, Yes, BridgeNetfilterOff, bridge, ""):
		default:
			if f.Role == Reply && f.translated { // which only a question about the rules alone gets to
				f.Tuple = f.sent.reversed()
			}
			f.way, f.Out, f.OutPort = onLink(bridge), f.In, true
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

func (w *walk) afterBridgePrerouting(f *flow) {
	if f.addressed.Addr != f.Dst.Addr || !f.Dst.Addr.IsValid() {
		f.OutPort = false
		w.routeArriving(f)
		return
	}
	f.way = onLink(f.In.Link)
	w.crossBridge(f)
}

// crossBridge takes a packet from one port of its bridge to another.
func (w *walk) crossBridge(f *flow) {
	bridge := f.In.Link
	if f.Src.Addr == f.Dst.Addr && !f.Src.Any && !f.Dst.Any && !bridge.Hairpin {
		off := w.ofEveryPort(bridge, func(port Interface) Answer { return is(!port.Link.Hairpin) })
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

// upFromBridge takes a packet from the bridge that it came by, if any, to the IP layer.
func (w *walk) upFromBridge(f *flow, next onward) {
	if f.In.isBridge() {
		w.bridgeHook(ruleset.Input, f, next)
	} else {
		next(w, f)
	}
}

// downToBridge takes a packet from the IP layer to a port of the bridge that it leaves by, if any.
func (w *walk) downToBridge(f *flow, next onward) {
	switch {
	case !f.Out.isBridge() || len(w.hooks.bridge[ruleset.Output])+len(w.hooks.bridge[ruleset.Postrouting]) == 0:
		next(w, f)
	case f.OutPort:
		w.bridgeHook(ruleset.Postrouting, f, next)
	default:
		w.bridgeHook(ruleset.Output, f, func(w *walk, f *flow) { w.bridgeHook(ruleset.Postrouting, f, next) })
	}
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
