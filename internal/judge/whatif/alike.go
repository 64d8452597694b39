package whatif

import (
	"cmp"
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/cespare/xxhash/v2"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/trace"
	"proxyhealth_exporter/internal/node/ruleset"
)

// Two targets fare alike when, in each state, the API calls for the same of them, kube-proxy's rules do the same with
// them, and their addresses and endpoints are in the same classes. A shape is all of that as bytes.
type shape struct {
	bytes []byte
	// endpoints holds each list that names one as a bit.
	endpoints []listed
	lists     int
}

type listed struct {
	endpoint netip.AddrPort
	lists    uint64
}

// sort puts targets that fare alike together, and keeps their order.
func (c *comparison) sort(targets []Target, classesOf func(*side) *trace.Classes) (groups [][]Target) {
	if len(targets) == 1 {
		return [][]Target{targets}
	}
	classes := [2]*trace.Classes{classesOf(c.sides[0]), classesOf(c.sides[1])}
	index := map[string]int{}
	var s shape
	for _, t := range targets {
		s = shape{bytes: s.bytes[:0], endpoints: s.endpoints[:0]}
		s.addTarget(&t, classes)
		at, seen := index[string(s.bytes)]
		if !seen {
			at, groups = len(groups), append(groups, nil)
			index[string(s.bytes)] = at
		}
		groups[at] = append(groups[at], t)
	}
	return groups
}

// shapeOfWants is equal for two frontends of which the API calls for the same, but for which endpoints they have.
func shapeOfWants(r *compare.Route) string {
	var s shape
	s.addWants(r.Wants)
	return string(s.bytes)
}

func (s *shape) add(numbers ...uint64) {
	for _, n := range numbers {
		s.bytes = binary.AppendUvarint(s.bytes, n)
	}
}

func (s *shape) addFlags(flags ...bool) {
	for _, on := range flags {
		if s.bytes = append(s.bytes, 0); on {
			s.bytes[len(s.bytes)-1] = 1
		}
	}
}

func (s *shape) addAddress(a netip.Addr) { s.bytes, _ = a.AppendBinary(s.bytes) }

func (s *shape) addRule(r *ruleset.RuleRef) {
	if s.addFlags(r != nil); r != nil {
		s.add(xxhash.Sum64String(r.Table.Name+r.Chain), r.Sum)
	}
}

func (s *shape) addEndpoints(endpoints []netip.AddrPort) {
	s.lists++
	for _, e := range endpoints {
		s.endpoints = append(s.endpoints, listed{e, 1 << (s.lists % 64)})
	}
}

func (s *shape) addTarget(t *Target, classes [2]*trace.Classes) {
	s.add(uint64(t.Use), uint64(t.Kind), uint64(t.Protocol))
	if s.addFlags(t.apiChanged); t.OnNode { // kube-proxy's rules tell the node's addresses apart
		s.addAddress(t.Addr)
	}
	for i, route := range t.routes {
		class := classes[i].Of(netip.AddrPortFrom(t.Addr, t.Port))
		s.add(class.Address, class.Port)
		if s.addFlags(route != nil); route != nil {
			s.addWants(route.Wants)
			s.addActual(route.Actual)
		}
	}

	slices.SortFunc(s.endpoints, func(a, b listed) int { return a.endpoint.Compare(b.endpoint) })
	var kinds [][5]uint64
	for i := 0; i < len(s.endpoints); {
		e, lists := s.endpoints[i].endpoint, uint64(0)
		for ; i < len(s.endpoints) && s.endpoints[i].endpoint == e; i++ {
			lists |= s.endpoints[i].lists
		}
		if e.Addr() == t.Addr {
			s.addAddress(t.Addr)
		}
		before, after := classes[0].Of(e), classes[1].Of(e)
		kinds = append(kinds, [...]uint64{lists, before.Address, before.Port, after.Address, after.Port})
	}
	slices.SortFunc(kinds, func(a, b [5]uint64) int { return slices.Compare(a[:], b[:]) })
	for _, kind := range slices.Compact(kinds) {
		s.add(kind[:]...)
	}
}

func (s *shape) addWants(wants []*service.Want) {
	s.add(uint64(len(wants)))
	for _, w := range wants {
		for _, policy := range [...]service.Policy{w.Inside, w.Outside} {
			s.add(uint64(len(policy)))
			for _, choice := range policy {
				s.add(uint64(choice.Verdict))
				s.addEndpoints(choice.Endpoints)
			}
		}
		s.addEndpoints(w.Local)
		for _, need := range w.Masquerade {
			s.add(uint64(need))
		}
		allowed := cmp.Or(w.Firewall, &service.Firewall{}).Allowed
		s.add(uint64(len(allowed)))
		for _, p := range allowed {
			s.addAddress(p.Addr())
			s.add(uint64(p.Bits()))
		}
	}
}

func (s *shape) addActual(a *service.Actual) {
	if s.addFlags(a != nil); a == nil {
		return
	}
	if s.addFlags(a.Untraceable != nil); a.Untraceable != nil {
		s.addRule(&a.Untraceable.Rule)
	}
	s.addOutcome(a.Node)
	s.addOutcome(cmp.Or(a.Loopback, a.Node))
	for _, spans := range [...][]service.Span{a.Outside, a.Pod} {
		s.add(uint64(len(spans)))
		for _, span := range spans {
			s.addAddress(span.From)
			s.addOutcome(span.Outcome)
		}
	}
}

func (s *shape) addOutcome(o *service.Outcome) {
	s.add(uint64(o.Verdicts))
	s.addFlags(o.Dispatched, o.Masqueraded, o.Unmasqueraded, o.MarkIgnored)
	for _, rule := range [...]*ruleset.RuleRef{o.TakenBy, o.StoppedBy, o.NATPreventedBy} {
		s.addRule(rule)
	}
	s.addEndpoints(o.Endpoints)
	s.addEndpoints(o.WithoutHairpin())
	var refused []netip.AddrPort
	for _, u := range o.Unreachable {
		refused = append(refused, u.Endpoint)
	}
	s.addEndpoints(refused)
}
