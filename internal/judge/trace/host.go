package trace

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/network"
	"proxyhealth_exporter/internal/node/ruleset"
)

// UseHost moves to a new reading of the node's network, and calls changed for each frontend whose row differs.
// A pod that comes or goes changes one route, so only the frontends that lead to its address are traced again.
func (t *Tracer) UseHost(host *network.Host, changed func(service.Frontend)) {
	stack := host.Of(t.site.Family)
	change := stack.Since(t.stack)
	t.stack = stack
	if ranges := t.findPodRanges(); !slices.Equal(ranges, t.podRanges) {
		t.podRanges, change.All = ranges, true
		clear(t.indexes)
		t.useStages(t.findStages())
	}
	if change.None() {
		return
	}
	touched := func(o *service.Outcome) bool {
		return o.StoppedBy != nil || slices.ContainsFunc(o.Endpoints, func(e netip.AddrPort) bool {
			return change.Touches(e.Addr())
		})
	}
	t.walker.models = map[service.Frontend][]model{}
	defer func() { t.walker.models = nil }()
	for fe, row := range t.rows {
		if old := row.Actual; change.Touches(fe.Addr) || old.Any(touched) {
			if t.retrace(fe, row); !old.Identical(row.Actual) {
				changed(fe)
			}
		}
	}
}

func routeOrigin(o service.Origin) network.Origin {
	switch o {
	case service.FromOutside:
		return network.Outside
	case service.FromPod:
		return network.Pod
	default:
		return network.Node
	}
}

// entrance returns where the client's packets arrive, or nil.
func (w *walker) entrance() *network.Entrance { return w.stack.Entrance(routeOrigin(w.origin)) }

// hasClients reports whether the origin exists, as far as is known. A node may have no pods.
func (w *walker) hasClients() bool {
	return w.origin != service.FromPod || w.stack == nil || w.entrance() != nil
}

// server returns the address that the client is connected to, as the rules now see it.
func (p *packet) server() netip.Addr {
	if p.reply {
		return p.Src
	}
	return p.Dst
}

// route returns the way to a packet's server. IPVS sends a packet on as if it were the node's own.
func (w *walker) route(p *packet) network.Route {
	if p.translated == byIPVS {
		return w.stack.Route(network.Node, p.server())
	}
	return w.stack.Route(routeOrigin(w.origin), p.server())
}

// isLocal reports whether a packet's server is the node itself.
func (w *walker) isLocal(p *packet) bool {
	a := p.server()
	switch {
	case a.IsLoopback() || slices.Contains(w.site.Local, a):
		return true
	case p.translated == untranslated:
		return w.toNode || w.isBound(a)
	}
	return w.stack.Route(network.Node, a).Kind == network.Local
}

// link is what is known of an interface.
type link struct {
	// name is empty for no interface at all.
	name  string
	known bool
	// perPod is set when name is only an example of the interfaces that each lead to one pod.
	perPod bool
	// index is zero if it is not known.
	index uint32
}

func (t *Tracer) linkNamed(name string, perPod bool) link {
	return link{name: name, known: name != "", perPod: perPod, index: t.stack.IndexOf(name)}
}

const loopback = "lo"

// link returns the interface by which a packet arrived, or with out, by which it leaves.
func (w *walker) link(f *frame, p *packet, out bool) link {
	switch {
	case out && (f.hook == ruleset.Prerouting || f.hook == ruleset.Input), !out && f.hook == ruleset.Output:
		return link{known: true}
	case !out && f.hook == ruleset.Postrouting: // it depends on the kernel's version
		return link{}
	case out == p.reply: // the client's side
		return w.clientLink()
	case w.isLocal(p):
		return link{name: loopback, known: true}
	}
	r := w.route(p)
	return w.linkNamed(r.Interface, r.PerPod)
}

func (w *walker) clientLink() link {
	e := w.entrance()
	switch {
	case w.origin == service.FromNode:
		return link{name: loopback, known: true}
	case e == nil:
		return link{}
	case w.origin == service.FromOutside:
		return w.linkNamed(cmp.Or(w.stack.InterfaceOf(w.to.Addr), e.Interface), false)
	}
	return w.linkNamed(e.Interface, e.PerPod)
}

// is tests an interface.
func (l link) is(t ruleset.OnInterface) answer {
	// CNIs name pods' interfaces by a short stem, such as cali, eni or veth, and a hash.
	const shortestStem, longestStem = 3, 4
	matches := l.name == t.Name || t.Prefix && strings.HasPrefix(l.name, t.Name)
	switch {
	case t.Name == "" && t.Prefix:
		return is(true, t.Not)
	case t.Name == loopback && !t.Prefix:
		return is(matches, t.Not)
	case t.Index != 0 && l.index != 0 && !l.perPod:
		return is(t.Index == l.index, t.Not)
	case t.Name == "" && (!l.known || l.name != "" && l.name != loopback):
		return unjudged
	case t.Name == "":
		return is(false, t.Not)
	case !l.known:
		return unjudged
	case l.perPod && matches && t.Prefix && len(t.Name) <= longestStem:
		return is(true, t.Not)
	case l.perPod && strings.HasPrefix(t.Name, l.name[:min(len(l.name), shortestStem)]):
		return unjudged
	}
	return is(matches, t.Not)
}

func (w *walker) hostBlock(b *branch, cause service.Cause, setting string) {
	if b.block == nil && b.verdict == service.Forward && w.hasClients() {
		b.block = &block{Block: service.Block{Cause: cause, Setting: setting, Reply: b.reply}, verdict: service.Drop}
	}
}

// checkRoutes notes the lack of a way to a branch's endpoint. The node's own clients need a route to
// the frontend too, since the kernel looks that up before any rule runs.
func (w *walker) checkRoutes(b *branch) {
	if w.route(&b.packet).Unusable() && w.hasClients() {
		b.unreachable = service.HasNoRoute
	}
	switch {
	case b.block != nil:
	case w.origin == service.FromNode && w.stack.Route(network.Node, w.to.Addr).Unusable():
		b.block = &block{Block: service.Block{Cause: service.CauseNoRoute, ToFrontend: true}, verdict: service.Drop}
	case b.unreachable == service.HasNoRoute:
		w.hostBlock(b, service.CauseNoRoute, "")
	}
}

// sharesBridge reports whether the client and the endpoint are pods on one bridge.
func (w *walker) sharesBridge(p *packet) bool {
	e := w.entrance()
	return w.origin == service.FromPod && e != nil && e.Bridge && w.route(p).Interface == e.Interface
}

// checkForwarding notes a packet at the forward hook that the kernel won't forward. One that stays on its
// bridge needs no forwarding, even after a DNAT: see br_nf_pre_routing_finish in
// https://github.com/torvalds/linux/blob/v6.1/net/bridge/br_netfilter_hooks.c.
func (w *walker) checkForwarding(b *branch) {
	e := w.entrance()
	switch {
	case e == nil || w.sharesBridge(&b.packet) && e.BridgeNetfilterOff == "":
	case !b.reply && e.ForwardingOff != "":
		w.hostBlock(b, service.CauseForwardingOff, e.ForwardingOff)
	case b.reply && !w.stack.Forwards(w.route(&b.packet).Interface):
		setting := w.stack.ForwardingSetting(w.site.Family, w.route(&b.packet).Interface)
		w.hostBlock(b, service.CauseForwardingOff, setting)
	}
}

// checkBridge notes a reply that would cross the pods' bridge untranslated, which the client doesn't expect.
func (w *walker) checkBridge(b *branch) {
	if b.masquerade == nobody && w.sharesBridge(&b.packet) && w.entrance().BridgeNetfilterOff != "" {
		w.hostBlock(b, service.CauseBridgeNetfilterOff, w.entrance().BridgeNetfilterOff)
	}
}

// keepsSource reports whether masquerading would leave the source of the node's own packet as it is.
func (w *walker) keepsSource(p *packet) bool {
	if w.origin != service.FromNode {
		return false
	}
	source := w.stack.Route(network.Node, w.to.Addr).Source
	if p.Src == w.to.Addr {
		source = p.Src
	}
	return source.IsValid() && source == w.route(p).Source
}
