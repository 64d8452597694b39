package netfilter

import (
	"cmp"
	"net/netip"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/routing"
)

// A packet that is routed into a tunnel goes on as an outer packet, which the node itself sends to the other end.
// The two share their mark. What comes out of a tunnel has first arrived as an outer packet for the node.

// nextHop returns the host on the link that the packet is handed to.
func (f *flow) nextHop() netip.Addr { return cmp.Or(f.way.Hop.Gateway, f.Dst.Addr) }

// hopTo returns the host on a link by which an address is reached. That host sends what comes from the address,
// whatever the routing rules say of the way back.
func (w *walk) hopTo(addr netip.Addr, link *routing.Link) netip.Addr {
	if way := w.usualWay(addr); way.Hop.Link == link.Index {
		return cmp.Or(way.Hop.Gateway, addr)
	}
	for i := range w.state.Routes {
		route := &w.state.Routes[i]
		if len(route.Hops) == 1 && route.Hops[0].Link == link.Index && route.To.Contains(addr) {
			return cmp.Or(route.Hops[0].Gateway, addr)
		}
	}
	return addr
}

// usualWay tells where an address lies: by the main table, or else as the node would send to it.
func (w *walk) usualWay(addr netip.Addr) Way {
	route := w.state.Find(routing.MainTable, netip.Addr{}, addr, 0)
	if route == nil || route.Kind != routing.Unicast || route.To.Bits() == 0 {
		if way := WayFromNode(w.state, addr); route == nil || !way.Refuses() {
			return way
		}
	}
	return oneWay(addRoute(nil, nil, route))
}

// outer returns the packet that a tunnel sends for a next hop, without its source unless the tunnel fixes that.
// It returns nil, and ends the fork, if that can't be followed.
func (w *walk) outer(f *flow, link *routing.Link, hop netip.Addr) *flow {
	tunnel := link.Tunnel
	remote := cmp.Or(tunnel.Remote, hop)
	if tunnel.Protocol == inet.UDP {
		neighbour, _ := w.state.Neighbour(link.Index, hop)
		remote = cmp.Or(neighbour.Remote, tunnel.Remote)
	}
	if f.Tunnel != nil || !w.family.Has(remote) || remote.IsMulticast() {
		w.giveUp(f, "the other end of the tunnel "+link.Name)
		return nil
	}
	outer := w.flows.copy(f)
	outer.inner = f
	outer.Packet = Packet{
		Tuple:    Tuple{Dst: End{Addr: remote}, Src: End{Addr: tunnel.Local}},
		Protocol: tunnel.Protocol, Role: f.Role, Tunnel: link, labels: f.lasting(),
	}
	outer.Mark = f.Mark
	if tunnel.Protocol == inet.UDP {
		outer.Dst.Ports, outer.Src.Ports = Ports{tunnel.Port, tunnel.Port}, ephemeral()
		outer.Src.repicked = f.Role == Reply // the port is a hash of the inner packet's addresses
	}
	return outer
}

// wrap sends a packet through a tunnel.
func (w *walk) wrap(f *flow, link *routing.Link) {
	if outer := w.outer(f, link, f.nextHop()); outer != nil {
		w.originate(outer)
	}
}

// arriveWrapped starts a packet that comes out of a tunnel.
// Its outer packet arrives by the link that leads to its sender.
func (w *walk) arriveWrapped(f *flow, link *routing.Link) {
	hop := w.hopTo(f.Src.Addr, link)
	if f.Role == Reply {
		hop = cmp.Or(f.serverWay.Hop.Gateway, hop)
	}
	f.In = Interface{Link: link}
	outer := w.outer(f, link, hop)
	if outer == nil {
		return
	}
	remote := outer.Dst.Addr
	way := w.usualWay(remote)
	if w.stops(outer, Is(way.Refuses()), NoRoute, nil, "") {
		return
	}
	outer.Dst.Addr, outer.Src.Addr = cmp.Or(link.Tunnel.Local, way.SourceFor(w.state, remote)), remote
	w.arrive(outer, w.exit(way))
}

// unwrap goes on with the inner packet, once the outer one has left the node or been delivered to it.
func (w *walk) unwrap(outer *flow, local bool) {
	f := w.flows.copy(outer.inner)
	f.path, f.entries, f.lists, f.split = outer.path, outer.entries, outer.lists, outer.split
	switch arriving := f.In.Link == outer.Tunnel; {
	case local != arriving || outer.Entry.Original.Dst != outer.Entry.Reply.Src && !outer.Returns:
		w.giveUp(outer, "where the tunnel's own packet is sent")
	case arriving:
		f.Mark = outer.Mark
		w.ingress(f, f.In)
	default:
		w.arrived(f, false)
	}
}
