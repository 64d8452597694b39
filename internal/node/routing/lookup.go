package routing

import (
	"cmp"
	"net/netip"
	"slices"
	"sort"
)

// Link returns the interface with an index, or nil.
func (s *State) Link(index LinkIndex) *Link {
	at, found := slices.BinarySearchFunc(s.Links, index, func(l Link, index LinkIndex) int {
		return cmp.Compare(l.Index, index)
	})
	if !found {
		return nil
	}
	return &s.Links[at]
}

// LinkNamed returns the interface with a name, or nil.
func (s *State) LinkNamed(name string) *Link {
	at := slices.IndexFunc(s.Links, func(l Link) bool { return l.Name == name })
	if at < 0 {
		return nil
	}
	return &s.Links[at]
}

// SortRoutes orders routes so that, within a table, the first that holds an address is the one that the kernel takes.
// Routes that tie keep the kernel's order, but an address that is both the node's own and a subnet's
// anycast address, as flannel's in IPv6, counts as its own.
func SortRoutes(routes []Route) {
	last := map[Kind]int{Anycast: 1}
	slices.SortStableFunc(routes, func(a, b Route) int {
		if order := a.compare(b.Table, b.To); order != 0 {
			return order
		}
		return cmp.Or(cmp.Compare(b.From.Bits(), a.From.Bits()), cmp.Compare(a.Metric, b.Metric),
			last[a.Kind]-last[b.Kind])
	})
}

func (r *Route) compare(table uint32, to netip.Prefix) int {
	return cmp.Or(cmp.Compare(r.Table, table), cmp.Compare(to.Bits(), r.To.Bits()), r.To.Addr().Compare(to.Addr()))
}

// Find returns the route that a table has for a packet, or nil. If by is not zero, it passes over
// the unicast routes that don't use that link, as IPv6 does when it is told an interface.
func (s *State) Find(table uint32, src, dst netip.Addr, by LinkIndex) *Route {
	routes := s.Routes
	// Each turn searches for one length of prefix, and then goes on to the next shorter one that the table has.
	for bits := dst.BitLen(); bits >= 0; {
		to, _ := dst.Prefix(bits)
		routes = routes[sort.Search(len(routes), func(i int) bool { return routes[i].compare(table, to) >= 0 }):]
		// A route for some sources hides its prefix's routes for all sources, unless those are default routes.
		// See fib6_node_lookup_1 in https://github.com/torvalds/linux/blob/master/net/ipv6/ip6_fib.c.
		hidden := bits > 0 && len(routes) > 0 && routes[0].From.IsValid()
		for ; len(routes) > 0 && routes[0].compare(table, to) == 0; routes = routes[1:] {
			if from := routes[0].From; (from.Contains(src) || !from.IsValid() && !hidden) && routes[0].suits(by) {
				return &routes[0]
			}
		}
		if len(routes) == 0 || routes[0].Table != table {
			break
		}
		bits = min(bits-1, routes[0].To.Bits())
	}
	return nil
}

func (r *Route) suits(by LinkIndex) bool {
	return by == 0 || r.Kind != Unicast || slices.ContainsFunc(r.Hops, func(h Hop) bool { return h.Link == by })
}

// SortNeighbours orders neighbours by link and address.
func SortNeighbours(neighbours []Neighbour) { slices.SortFunc(neighbours, Neighbour.compare) }

func (n Neighbour) compare(other Neighbour) int {
	return cmp.Or(cmp.Compare(n.Link, other.Link), n.Addr.Compare(other.Addr))
}

// Neighbour returns an address's entry on a link, if it has one that never expires.
func (s *State) Neighbour(link LinkIndex, addr netip.Addr) (Neighbour, bool) {
	at, found := slices.BinarySearchFunc(s.Neighbours, Neighbour{Link: link, Addr: addr}, Neighbour.compare)
	if !found {
		return Neighbour{}, false
	}
	return s.Neighbours[at], true
}
