package routing

import (
	"cmp"
	"iter"
	"net/netip"
	"reflect"
	"slices"
)

// SameRules reports whether two states choose among their tables alike.
func (s *State) SameRules(other *State) bool {
	return s.TooManyRoutes == other.TooManyRoutes && reflect.DeepEqual(s.Rules, other.Rules)
}

// ChangedRoutes yields each route that only one of two states has, and each
// whose link or neighbour differs. A bridge counts as changed with its ports' programs.
func (s *State) ChangedRoutes(old *State) iter.Seq[*Route] {
	return func(yield func(*Route) bool) {
		links, neighbours := map[LinkIndex]bool{}, map[LinkIndex][]netip.Addr{}
		byIndex := func(a, b *Link) int { return cmp.Compare(a.Index, b.Index) }
		sameLink := func(a, b *Link) bool { return *a == *b || reflect.DeepEqual(a, b) }
		for l := range differing(old.Links, s.Links, byIndex, sameLink) {
			links[l.Index] = true
			links[l.Master] = links[l.Master] || l.Programs
		}
		byAddress := func(a, b *Neighbour) int { return a.compare(*b) }
		for n := range differing(old.Neighbours, s.Neighbours, byAddress, func(a, b *Neighbour) bool { return *a == *b }) {
			neighbours[n.Link] = append(neighbours[n.Link], n.Addr)
		}
		byPrefix := func(a, b *Route) int { return a.compare(b.Table, b.To) }
		for r := range differing(old.Routes, s.Routes, byPrefix, (*Route).Equal) {
			if !yield(r) {
				return
			}
		}
		for i := range s.Routes {
			r := &s.Routes[i]
			changed := func(h Hop) bool {
				if h.Gateway.IsValid() {
					_, found := slices.BinarySearchFunc(neighbours[h.Link], h.Gateway, netip.Addr.Compare)
					return found || links[h.Link]
				}
				return links[h.Link] || slices.ContainsFunc(neighbours[h.Link], r.To.Contains)
			}
			if slices.ContainsFunc(r.Hops, changed) && !yield(r) {
				return
			}
		}
	}
}

// Equal is many times faster than reflect.DeepEqual, which shows with 10,000 routes.
func (r *Route) Equal(other *Route) bool {
	return r.Table == other.Table && r.To == other.To && r.From == other.From && r.Metric == other.Metric &&
		r.Kind == other.Kind && r.Scope == other.Scope && r.Source == other.Source && slices.Equal(r.Hops, other.Hops)
}

// differing yields the items that are not the same in two lists which are in one order.
func differing[T any](a, b []T, order func(x, y *T) int, same func(x, y *T) bool) iter.Seq[*T] {
	return func(yield func(*T) bool) {
		for len(a) > 0 || len(b) > 0 {
			var item *T
			switch {
			case len(b) == 0 || len(a) > 0 && order(&a[0], &b[0]) < 0:
				item, a = &a[0], a[1:]
			case len(a) == 0 || order(&a[0], &b[0]) > 0 || !same(&a[0], &b[0]):
				item, b = &b[0], b[1:]
			default:
				a, b = a[1:], b[1:]
				continue
			}
			if !yield(item) {
				return
			}
		}
	}
}
