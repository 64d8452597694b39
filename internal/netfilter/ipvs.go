package netfilter

import (
	"net/netip"

	"proxyhealth_exporter/internal/node/ruleset"
)

// IPVS is given as a table whose base chains lead to a map of virtual servers. It keeps its own record of a
// connection and, as kube-proxy sets it up, brings conntrack's entry into line with that:
// https://github.com/torvalds/linux/blob/v6.1/net/netfilter/ipvs/ip_vs_nfct.c.

// ipvs takes a fork through one of IPVS's stages, and pushes what comes out.
func (w *walk) ipvs(s *stage, f *flow) {
	switch known := f.virtual.Addr.IsValid(); {
	case f.ViaIPVS || f.Tunnel != nil || f.Role == Discovery:
		w.flows.push(f)
	case known && f.Role == Reply:
		if f.Src == f.served.Dst && (s.hook != ruleset.Output || !f.Returns || f.Entry.Status&ruleset.StatusSNAT == 0) {
			f.Src = f.virtual
		}
		w.flows.push(f)
	case s.hook == ruleset.Forward || f.Role == Reply:
		w.flows.push(f)
	case known:
		f.balanceTo(ruleset.DNAT(f.served.Dst.AddrPort()))
		w.flows.push(f)
	default:
		w.runChain(s, f)
	}
}

// balanceTo has IPVS send a packet to a real server. It does so as the node's own, so the packet leaves its hook.
func (f *flow) balanceTo(server ruleset.DNAT) {
	f.virtual, f.Dst = f.Dst, endAt(netip.AddrPort(server))
	f.ViaIPVS, f.translated, f.skipsHook = true, true, true
	if f.tracking == tracked && f.Role == Request {
		f.Entry.Reply.Src = f.Dst
	}
}

// sendByIPVS routes a packet that IPVS has taken. One for the node itself goes on from where it was.
func (w *walk) sendByIPVS(f *flow) {
	f.skipsHook = false
	w.route(f, lookup{Tuple: Tuple{Dst: End{Addr: f.Dst.Addr}}, in: w.loopback()}, func(w *walk, f *flow) {
		switch out := w.exit(f.way); {
		case !out.isLoopback():
			f.In, f.Out, f.InPort = Interface{}, out, false
			w.hook(w.hooks.ip[ruleset.Output], f, (*walk).afterOutput)
		case f.In != Interface{}:
			w.deliver(f)
		default:
			w.postroute(f)
		}
	})
}
