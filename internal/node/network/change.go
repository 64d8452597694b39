package network

import (
	"net/netip"
	"slices"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/routing"
)

// Change is how a [Stack] differs from an earlier one.
type Change struct {
	// All is set when any packet may be routed differently. AnyFate is also set when
	// packets go the same way, but any connection may end differently, as after a change of rp_filter.
	All, AnyFate bool
	// addresses holds those whose routes have changed, or is nil.
	addresses *netipx.IPSet
}

// None reports whether no connection's fate can differ.
func (c Change) None() bool { return !c.AnyFate && c.addresses == nil }

// Touches reports whether a packet for an address may be routed differently.
func (c Change) Touches(a netip.Addr) bool {
	return c.All || c.addresses != nil && c.addresses.Contains(a)
}

// Since compares s with an earlier stack. A pod or a node that comes or goes, or an address
// that IPVS mode binds, touches only its own addresses: each has a route of its own.
func (s *Stack) Since(old *Stack) Change {
	if s == old {
		return Change{}
	}
	s, old = s.known(), old.known()
	if s.Disabled != old.Disabled || !slices.Equal(s.Own, old.Own) ||
		!sameEntrance(s.Pods, old.Pods) || !sameEntrance(s.Outside, old.Outside) ||
		(s.Routing == nil) != (old.Routing == nil) {
		return Change{All: true, AnyFate: true}
	}
	if s.Routing == old.Routing {
		return Change{}
	}
	if !s.Routing.SameRules(old.Routing) || !slices.Equal(s.sources(), old.sources()) {
		return Change{All: true, AnyFate: true}
	}

	c := Change{AnyFate: s.Routing.StrictTCP != old.Routing.StrictTCP || s.GlobalForwardingOff != old.GlobalForwardingOff}
	var touched netipx.IPSetBuilder
	for route := range s.Routing.ChangedRoutes(old.Routing) {
		if a := route.To.Addr(); a.IsLinkLocalUnicast() && a.Is6() || a.IsMulticast() { // every new pod has these
			continue
		}
		touched.AddPrefix(route.To)
		c.AnyFate = c.AnyFate || s.bearsOnAll(route)
	}
	if addresses, _ := touched.IPSet(); len(addresses.Ranges()) > 0 {
		c.addresses, c.AnyFate = addresses, c.AnyFate || s.endsTunnel(addresses)
	}
	return c
}

// sources returns the addresses that the node can send from, with the flags that keep it from doing so.
func (s *Stack) sources() []routing.Address {
	return slices.DeleteFunc(slices.Clone(s.Routing.Addresses), func(a routing.Address) bool {
		link := s.Routing.Link(a.Link)
		return s.InterfaceOf(a.Prefix.Addr()) == "" || link == nil || link.PerPod
	})
}

// bearsOnAll reports whether a route may be the one back to a client.
func (s *Stack) bearsOnAll(route *routing.Route) bool {
	leadsTo := func(e *Entrance) bool { return e != nil && route.To.Contains(e.Client) }
	onLink := len(route.Hops) > 0 && !route.Hops[0].Gateway.IsValid()
	return route.To.Bits() == 0 || onLink && !route.To.IsSingleIP() || leadsTo(s.Pods) || leadsTo(s.Outside)
}

// endsTunnel reports whether some addresses hold the other end of a tunnel.
func (s *Stack) endsTunnel(addresses *netipx.IPSet) bool {
	state := s.Routing
	isRemote := func(l routing.Link) bool { return l.Tunnel != nil && addresses.Contains(l.Tunnel.Remote) }
	isPeer := func(n routing.Neighbour) bool { return addresses.Contains(n.Remote) }
	isGateway := func(h routing.Hop) bool {
		link := state.Link(h.Link)
		return link != nil && link.Tunnel != nil && link.Tunnel.Protocol != inet.UDP && addresses.Contains(h.Gateway)
	}
	return slices.ContainsFunc(state.Links, isRemote) || slices.ContainsFunc(state.Neighbours, isPeer) ||
		slices.ContainsFunc(state.Routes, func(r routing.Route) bool { return slices.ContainsFunc(r.Hops, isGateway) })
}

// sameEntrance lets one pod's interface stand for another's. Each plugin starts its names with three letters or more.
func sameEntrance(a, b *Entrance) bool {
	if a == nil || b == nil {
		return a == b
	}
	stem := func(e *Entrance) string { return e.Interface[:min(len(e.Interface), 3)] }
	return *a == *b || a.PerPod && b.PerPod && stem(a) == stem(b) && a.ForwardingOff == b.ForwardingOff
}
