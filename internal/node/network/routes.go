package network

import (
	"net/netip"
	"slices"
	"sort"
)

// RouteKind is the outcome of a route lookup.
type RouteKind string

// The outcomes.
const (
	// Unknown is a route that wasn't read, or that depends on the packet's mark, port or particular client.
	Unknown RouteKind = ""
	// Unicast sends the packet out by an interface.
	Unicast RouteKind = "unicast"
	// Local delivers the packet to the node itself.
	Local RouteKind = "local"
	// Broadcast sends it to every host of one of the node's subnets.
	Broadcast RouteKind = "broadcast"
	// Unreachable is no route at all, or one of type unreachable or prohibit.
	Unreachable RouteKind = "unreachable"
	// Blackhole discards the packet.
	Blackhole RouteKind = "blackhole"
)

// Route is the kernel's answer for one destination.
type Route struct {
	Kind RouteKind `json:"kind,omitempty"`
	// Interface is where a Unicast route leaves. It is empty if several share the traffic.
	Interface string `json:"interface,omitempty"`
	// PerPod is set when Interface leads to a single pod, so that a rule that names it in full singles that pod out.
	PerPod bool `json:"per_pod,omitempty"`
	// Source is the address that the node sends from. Only the node's own routes have one.
	Source netip.Addr `json:"source,omitzero"`
}

// Unusable reports whether the packet certainly goes nowhere.
func (r Route) Unusable() bool { return r.Kind == Unreachable || r.Kind == Blackhole }

// Routes divides a family's addresses into spans, in order.
type Routes []Span

// Span is the route to every address from First up to the next span's.
type Span struct {
	First netip.Addr `json:"first"`
	Route
}

// To returns the route to an address.
func (r Routes) To(a netip.Addr) Route {
	after := sort.Search(len(r), func(i int) bool { return a.Less(r[i].First) })
	if after == 0 || r[after-1].First.BitLen() != a.BitLen() {
		return Route{}
	}
	return r[after-1].Route
}

// Change is how a [Stack] differs from an earlier one.
type Change struct {
	// All is set when the fate of any connection may differ.
	All bool
	// Otherwise, edges alternates between the first address of a changed range and the first after it.
	edges []netip.Addr
}

// None reports whether no connection's fate can differ.
func (c Change) None() bool { return !c.All && len(c.edges) == 0 }

// Touches reports whether the fate of a packet for an address may differ.
func (c Change) Touches(a netip.Addr) bool {
	return c.All || sort.Search(len(c.edges), func(i int) bool { return a.Less(c.edges[i]) })%2 == 1
}

// Since compares s with an earlier stack. A pod that comes or goes, or an address
// that IPVS mode binds, touches only its own address: each has a route of its own.
func (s *Stack) Since(old *Stack) Change {
	if s == old {
		return Change{}
	}
	s, old = s.known(), old.known()
	if s.Disabled != old.Disabled || s.GlobalForwardingOff != old.GlobalForwardingOff ||
		!slices.Equal(s.Own, old.Own) || !sameEntrance(s.Pods, old.Pods) || !sameEntrance(s.Outside, old.Outside) {
		return Change{All: true}
	}
	for name, index := range s.Indexes {
		if was := old.Indexes[name]; was != 0 && was != index { // it was made anew
			return Change{All: true}
		}
	}
	var cuts []netip.Addr
	for _, routes := range []Routes{
		s.FromNode, s.FromPods, s.FromOutside, old.FromNode, old.FromPods, old.FromOutside,
	} {
		for _, span := range routes {
			cuts = append(cuts, span.First)
		}
	}
	slices.SortFunc(cuts, netip.Addr.Compare)
	var c Change
	for _, a := range slices.Compact(cuts) {
		differs := slices.ContainsFunc([]Origin{Node, Pod, Outside}, func(from Origin) bool {
			r := s.Route(from, a)
			return r != old.Route(from, a) || s.Forwards(r.Interface) != old.Forwards(r.Interface)
		})
		if differs != (len(c.edges)%2 == 1) {
			c.edges = append(c.edges, a)
		}
	}
	return c
}

// sameEntrance lets one pod's interface stand for another's. Each plugin starts its names with three letters or more.
func sameEntrance(a, b *Entrance) bool {
	if a == nil || b == nil {
		return a == b
	}
	stem := func(e *Entrance) string { return e.Interface[:min(len(e.Interface), 3)] }
	return *a == *b || a.PerPod && b.PerPod && stem(a) == stem(b) && a.ForwardingOff == b.ForwardingOff
}
