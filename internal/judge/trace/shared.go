package trace

import (
	"net/netip"
	"slices"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/node/ruleset"
)

// A Service with 50 external IPs is traced once for each port, not 50 times, unless some rule treats those addresses
// differently. For that, a trace notes each question that it asks about the frontend's address. Another frontend
// with the same port that gives the same answers has the same row.

// question is one look at the frontend's address. Exactly one of index, set and addresses is set.
type question struct {
	index     *index
	set       *ruleset.Set
	fields    []ruleset.Field
	addresses netipx.IPRange
}

func (q question) equal(r question) bool {
	return r.index == q.index && r.set == q.set && r.addresses == q.addresses && slices.Equal(r.fields, q.fields)
}

// traced is a frontend whose row later ones of the same update may share.
type traced struct {
	fe        service.Frontend
	actual    *service.Actual
	deps      []dep
	questions []question
}

const (
	// maxTraced is for each port: a ClusterIP, an external IP and a load balancer's address differ.
	maxTraced = 3
	// maxQuestions is far above what kube-proxy's rules ask.
	maxQuestions = 64
)

func portOf(fe service.Frontend) service.Frontend {
	return service.Frontend{Port: fe.Port, Protocol: fe.Protocol}
}

// offer remembers the trace just made. One that names a rule, or forwards nothing, is of no use to another,
// and in IPVS mode each address has its own virtual server.
func (s *surveyor) offer(fe service.Frontend, row *Row) {
	a := row.rules
	namesRule := func(o *service.Outcome) bool {
		return o.TakenBy != nil || o.StoppedBy != nil || o.NATPreventedBy != nil
	}
	if s.traced == nil || s.site.Mode == service.ModeIPVS || len(s.questions) > maxQuestions {
		return
	}
	if len(a.Node.Endpoints) == 0 || a.Untraceable != nil || a.CompetingDNAT != nil || a.Any(namesRule) {
		return
	}
	offers := s.traced[portOf(fe)]
	var room []question
	if len(offers) == maxTraced {
		room, offers = offers[0].questions[:0], slices.Delete(offers, 0, 1)
	}
	s.traced[portOf(fe)] = append(offers, traced{fe, a, row.deps, append(room, s.questions...)})
}

// share gives a frontend the row of one that the rules treat alike, and reports whether there is one.
func (s *surveyor) share(fe service.Frontend, row *Row) bool {
	for _, other := range s.traced[portOf(fe)] {
		s.forget()
		differs := func(q question) bool { return !s.sameAnswer(q, other.fe, fe) }
		if slices.ContainsFunc(other.questions, differs) || s.placeOf(other.fe.Addr) != s.placeOf(fe.Addr) {
			continue
		}
		s.deps = append(s.deps, other.deps...)
		row.rules, row.deps = other.actual, s.sortedDeps()
		return true
	}
	return false
}

// addressPlace is all that the node's network has to say about a frontend's address.
type addressPlace struct {
	route                                  *routing.Route
	loopback, local, primary, hasLocalhost bool
}

func (s *surveyor) placeOf(a netip.Addr) addressPlace {
	place, known := s.places[a]
	if !known {
		place = addressPlace{
			route:    netfilter.WayFromNode(s.stack.Routes(), a).Route,
			loopback: a.IsLoopback(), local: slices.Contains(s.site.Local, a),
			primary: a == s.site.NodeAddr, hasLocalhost: a == s.site.LocalhostNodePortAddr,
		}
		s.places[a] = place
	}
	return place
}

// startSharing begins an update, in which frontends may share rows. Call stop at its end.
func (s *surveyor) startSharing() (stop func()) {
	s.traced, s.places = map[service.Frontend][]traced{}, map[netip.Addr]addressPlace{}
	return func() { s.traced, s.places = nil, nil }
}

func (s *surveyor) sameAnswer(q question, a, b service.Frontend) bool {
	keyOf := func(fe service.Frontend) ruleset.Key {
		return ruleset.Key{Dst: fe.Addr, Protocol: fe.Protocol, Port: fe.Port}
	}
	keyedFor := func(fe service.Frontend) []keyedRule {
		return s.keyedFor(q.index, netip.AddrPortFrom(fe.Addr, fe.Port), fe.Protocol)
	}
	switch {
	case q.index != nil:
		rules := q.index.chain.Rules
		return slices.EqualFunc(keyedFor(a), keyedFor(b), func(x, y keyedRule) bool {
			return q.index.wildBefore(x) == q.index.wildBefore(y) && alike(&rules[x.at()], &rules[y.at()], a.Addr, b.Addr)
		})
	case q.set != nil:
		x := q.set.Find(q.fields, keyOf(a).Append(s.key[:0], q.fields))
		s.key = keyOf(b).Append(s.key[:0], q.fields)
		s.depend(elementDep(s.key))
		y := q.set.Find(q.fields, s.key)
		return x == y || x != nil && y != nil && x.Action == y.Action
	}
	return q.addresses.Contains(a.Addr) == q.addresses.Contains(b.Addr)
}

// namesAddress reports whether a term tests for one destination, which it returns.
func namesAddress(term ruleset.Term) (netip.Addr, bool) {
	t, ok := term.(ruleset.AddrIn)
	return t.Prefix().Addr(), ok && t.Side == ruleset.Dst && !t.Not && t.Prefix().IsSingleIP()
}

// alike reports whether one rule does for an address what another does for a second.
func alike(x, y *ruleset.Rule, a, b netip.Addr) bool {
	return x.Action == y.Action && slices.EqualFunc(x.Terms, y.Terms, func(s, t ruleset.Term) bool {
		if first, ok := namesAddress(s); ok {
			second, ok := namesAddress(t)
			return ok && first == a && second == b
		}
		return sameTerm(s, t)
	})
}
