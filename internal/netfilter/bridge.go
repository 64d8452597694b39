package netfilter

import (
	"net/netip"
	"slices"
	"sort"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/node/ruleset"
)

// A host on a bridge sends straight to the others in its subnet, and everything else to the node. With br_netfilter
// the IP hooks see both kinds, and a packet whose new destination is on the same bridge stays there:
// https://github.com/torvalds/linux/blob/v6.1/net/bridge/br_netfilter_hooks.c.

// br_netfilter runs the IP hooks from among the bridge's own chains, at these priorities. In postrouting it is last.
const (
	bridgePreroutingPriority = 0
	bridgeForwardPriority    = -1
)

// enterBridge takes a packet that has arrived by a port.
func (w *walk) enterBridge(f *flow) {
	bridge := f.In.Link
	f.InPort, f.addressed = bridge.CallsNetfilter, f.Dst
	straight := w.sendsStraight(f, bridge)
	f.OutPort = false
	switch {
	case straight && f.Role != Discovery && !w.findsEachOther(f, bridge):
	case bridge.CallsNetfilter && straight:
		w.bothHooks(ruleset.Prerouting, bridgePreroutingPriority, f, (*walk).passOn)
	case bridge.CallsNetfilter:
		w.bothHooks(ruleset.Prerouting, bridgePreroutingPriority, f, (*walk).passUp)
	case straight:
		w.bridgeHook(w.hooks.bridge[ruleset.Prerouting], f, (*walk).crossUnseen)
	default:
		w.bridgeHook(w.hooks.bridge[ruleset.Prerouting], f, func(w *walk, f *flow) {
			w.upFromBridge(f, (*walk).preroute)
		})
	}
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
	if w.isLocal(f.Dst.Addr) == Yes || w.family == inet.IPv6 && w.owns(f.Dst.Addr) {
		return false
	}
	if w.state.SettingsUnknown { // the subnets are not known either
		return WayFromNode(w.state, f.Dst.Addr).Hop.Link == bridge.Index
	}
	return inSubnet(f.Dst.Addr) && inSubnet(f.Src.Addr)
}

// passOn goes on from prerouting with a packet that was sent to another host on the bridge.
func (w *walk) passOn(f *flow) {
	if !w.routesTranslated(f) {
		f.way = onLink(f.In.Link)
		w.crossBridge(f)
	}
}

// passUp goes on from prerouting with a packet that was sent to the node.
func (w *walk) passUp(f *flow) {
	if !w.routesTranslated(f) {
		w.upFromBridge(f, (*walk).routeArriving)
	}
}

// routesTranslated takes over a packet whose destination has changed, and reports whether it did.
// See br_nf_pre_routing_finish.
func (w *walk) routesTranslated(f *flow) bool {
	if f.addressed.Addr == f.Dst.Addr && f.Dst.Addr.IsValid() {
		return false
	}
	w.routeIn(f, func(w *walk, f *flow) {
		// IPv6 only looks at its forwarding setting later, so a packet that stays on the bridge doesn't need it.
		switch stays := w.exit(f.way) == f.In; {
		case (!stays || w.family == inet.IPv4) && w.refusesArrival(f):
		case stays && f.In.Link.Hairpin && !w.question.RulesOnly:
			w.crossPromiscuous(f)
		case stays:
			w.crossBridge(f)
		default:
			w.upFromBridge(f, (*walk).inputOrForward)
		}
	})
	return true
}

// crossPromiscuous is crossBridge for a translated packet on a promiscuous bridge, which also hands the node a copy
// to route. Kernels differ on whether that keeps its conntrack entry. It only counts where it could save a connection.
func (w *walk) crossPromiscuous(f *flow) {
	original, first := w.flows.copy(f), len(w.record.Fates)
	w.crossBridge(f)
	if fates := w.record.Fates[first:]; len(fates) == 0 || mayComplete(fates) {
		return
	}
	if original.Entry.Status&ruleset.StatusConfirmed != 0 { // conntrack has noted the packet, whatever became of it
		original.keepEntry()
	}
	fates := w.trial(func() {
		for _, tracking := range []tracking{original.tracking, invalid} {
			routed := w.flows.copy(original)
			routed.tracking = tracking
			w.upFromBridge(routed, (*walk).inputOrForward)
		}
	})
	if mayComplete(fates) {
		w.giveUp(original, "the copy that a promiscuous bridge hands the node")
	}
}

// crossUnseen is crossBridge for a bridge that skips the IP hooks.
func (w *walk) crossUnseen(f *flow) {
	if f.Role == Reply && f.translated {
		if w.stops(f, Yes, BridgeNetfilterOff, f.In.Link, "") {
			return
		}
		f.Tuple = f.sent.reversed() // only a question about the rules alone gets here
	}
	f.way, f.Out, f.OutPort = onLink(f.In.Link), f.In, true
	w.bridgeHook(w.hooks.bridge[ruleset.Forward], f, func(w *walk, f *flow) {
		w.bridgeHook(w.hooks.bridge[ruleset.Postrouting], f, (*walk).transmit)
	})
}

// crossBridge takes a packet from one port of its bridge to another.
func (w *walk) crossBridge(f *flow) {
	bridge := f.In.Link
	if f.Src.Addr == f.Dst.Addr && !f.Src.Any && !f.Dst.Any {
		off := w.ofEveryPort(bridge, func(port Interface) Answer { return Is(!port.Link.Hairpin) })
		if bridge.Hairpin { // it is promiscuous, so the node routes a copy, which only some kernels still translate
			off = min(off, Maybe)
		}
		if w.stops(f, off, HairpinOff, bridge, "the hairpin mode of the client's port") {
			return
		}
	}
	f.Out, f.OutPort = f.In, true
	w.bothHooks(ruleset.Forward, bridgeForwardPriority, f, func(w *walk, f *flow) {
		f.In = Interface{}
		w.bridgeHook(w.hooks.bridge[ruleset.Postrouting], f, (*walk).postroute)
	})
}

// upFromBridge takes a packet from the bridge that it came by to that bridge's own interface.
func (w *walk) upFromBridge(f *flow, next onward) {
	w.bridgeHook(w.hooks.bridge[ruleset.Input], f, func(w *walk, f *flow) { w.receive(f, next) })
}

// downToPort takes a packet from the interface that it leaves by to one of its ports, if it has any.
func (w *walk) downToPort(f *flow) {
	if f.Out.isBridge() {
		w.bridgeHook(w.hooks.bridge[ruleset.Output], f, func(w *walk, f *flow) {
			w.bridgeHook(w.hooks.bridge[ruleset.Postrouting], f, (*walk).leaveByPort)
		})
	} else {
		w.leaveByPort(f)
	}
}

func (w *walk) leaveByPort(f *flow) { w.onDevice(w.hooks.egress, f, f.Out, true, (*walk).leave) }

// bothHooks runs the bridge's chains of a hook, and at a priority among them those of the IP layer.
func (w *walk) bothHooks(hook ruleset.Hook, priority int64, f *flow, next onward) {
	stages := w.hooks.bridge[hook]
	if len(stages) == 0 {
		w.hook(w.hooks.ip[hook], f, next)
		return
	}
	run := func(f *flow, before int) {
		w.bridgeHook(stages[:before], f, func(w *walk, f *flow) {
			w.hook(w.hooks.ip[hook], f, func(w *walk, f *flow) { w.bridgeHook(stages[before:], f, next) })
		})
	}
	earlier := sort.Search(len(stages), func(i int) bool { return stages[i].priority >= priority })
	tied := sort.Search(len(stages), func(i int) bool { return stages[i].priority > priority })
	if earlier != tied && !w.question.RulesOnly {
		const what = "the order of br_netfilter and a chain with its priority"
		fork, other := w.record.newFork(), w.flows.copy(f)
		w.guess(other, what, fork, true)
		run(other, earlier)
		w.guess(f, what, fork, false)
	}
	run(f, tied)
}

// bridgeHook runs chains of the bridge family. The interfaces that they see are ports, which aren't known.
func (w *walk) bridgeHook(stages []stage, f *flow, next onward) {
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
