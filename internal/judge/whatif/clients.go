package whatif

import (
	"net/netip"
	"slices"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/trace"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/routing"
)

// questionsAbout returns those that cover every client of some targets that fare alike.
func (c *comparison) questionsAbout(group []Target) (questions []question) {
	t := &group[0]
	origins := []service.Origin{service.FromOutside, service.FromPod, service.FromNode}
	switch {
	case t.Addr.IsLoopback():
		origins = origins[2:]
	case t.Use == ToHealthCheck:
		origins = origins[:1]
	}
	for _, from := range origins {
		calls := Calls{Targets: group, From: from}
		if from == service.FromNode {
			questions = append(questions, question{Calls: calls})
			continue
		}
		for _, among := range divide(c.clientsOf(from), t, from) {
			questions = append(questions, question{calls, among})
			if a := c.routedInOne(from, among, t); a.IsValid() {
				questions = append(questions, question{Calls: Calls{Targets: group, From: from, Client: a}})
			}
		}
		if from == service.FromPod {
			for _, calls.Client = range c.ownEndpoints(t) {
				questions = append(questions, question{Calls: calls})
			}
		}
	}
	return questions
}

// routedInOne returns a typical outside client that only one of the states has a route to, or zero. A question about
// many takes the way back to them for granted.
func (c *comparison) routedInOne(from service.Origin, among *netipx.IPSet, t *Target) netip.Addr {
	for i, s := range c.sides {
		other := c.sides[1-i].Host.Of(s.Site.Family).Routes()
		if from != service.FromOutside || other == nil {
			continue
		}
		if a := s.tracer.Typical(from, among, t.Addr); s.tracer.IsClient(from, a) && netfilter.WayFromNode(other, a).Kind != routing.Unicast {
			return a
		}
	}
	return netip.Addr{}
}

// clientsOf returns the addresses that an origin's clients can have in both states, or nil if they have none.
func (c *comparison) clientsOf(from service.Origin) *netipx.IPSet {
	if c.clients[from] != nil {
		return c.clients[from]
	}
	before, after := c.sides[0].tracer.Clients(from), c.sides[1].tracer.Clients(from)
	if before == nil || after == nil {
		return nil
	}
	var both netipx.IPSetBuilder
	both.AddSet(before)
	both.Intersect(after)
	if set, _ := both.IPSet(); len(set.Ranges()) > 0 {
		c.clients[from] = set
	}
	return c.clients[from]
}

func (c *comparison) isClient(from service.Origin, a netip.Addr) bool {
	return c.sides[0].tracer.IsClient(from, a) && c.sides[1].tracer.IsClient(from, a)
}

// divide cuts some clients into those that kube-proxy treats apart at a target, as for a load balancer's source ranges.
func divide(clients *netipx.IPSet, t *Target, from service.Origin) []*netipx.IPSet {
	if clients == nil {
		return nil
	}
	starts := []netip.Addr{clients.Ranges()[0].From()}
	for _, route := range t.routes {
		if route == nil {
			continue
		}
		for _, w := range route.Wants {
			for i := 0; w.Firewall != nil && i < len(w.Firewall.Allowed); i++ {
				starts = append(starts, w.Firewall.Allowed[i].Addr(), netipx.PrefixLastIP(w.Firewall.Allowed[i]).Next())
			}
		}
		for i := 0; route.Actual != nil && i < len(route.Actual.Spans(from)); i++ {
			starts = append(starts, route.Actual.Spans(from)[i].From)
		}
	}

	type treatment struct {
		meant, masqueraded bool
		verdicts           service.Verdicts
		endpoints          uint64
	}
	var order [][2]treatment
	parts := map[[2]treatment]*netipx.IPSetBuilder{}
	for _, r := range cutAt(clients, starts) {
		var key [2]treatment
		for i, route := range t.routes {
			if key[i].meant = t.isMeantToWork(i, from, r.From()); route != nil && route.Actual != nil {
				o := route.Actual.For(from, r.From())
				key[i] = treatment{key[i].meant, o.Masqueraded, o.Verdicts, o.Sum}
			}
		}
		if parts[key] == nil {
			order, parts[key] = append(order, key), &netipx.IPSetBuilder{}
		}
		parts[key].AddRange(r)
	}
	if len(order) == 1 {
		return []*netipx.IPSet{clients}
	}
	sets := make([]*netipx.IPSet, len(order))
	for i, key := range order {
		sets[i], _ = parts[key].IPSet()
	}
	return sets
}

// cutAt returns a set's ranges, with a new one starting at each of some addresses.
func cutAt(set *netipx.IPSet, starts []netip.Addr) (ranges []netipx.IPRange) {
	slices.SortFunc(starts, netip.Addr.Compare)
	for _, r := range set.Ranges() {
		for ; len(starts) > 0 && starts[0].Compare(r.To()) <= 0; starts = starts[1:] {
			if r.From().Less(starts[0]) {
				ranges, r = append(ranges, netipx.IPRangeFrom(r.From(), starts[0].Prev())), netipx.IPRangeFrom(starts[0], r.To())
			}
		}
		ranges = append(ranges, r)
	}
	return ranges
}

// ownEndpoints returns a few of a target's endpoints that are pods on this node. kube-proxy treats their own calls apart.
func (c *comparison) ownEndpoints(t *Target) (pods []netip.Addr) {
	const few = 2
	if t.routes[0] == nil || t.routes[1] == nil || len(t.routes[0].Wants) == 0 || len(t.routes[1].Wants) == 0 {
		return nil
	}
	for _, e := range t.routes[0].Wants[0].Local {
		if len(pods) < few && slices.Contains(t.routes[1].Wants[0].Local, e) && c.isClient(service.FromPod, e.Addr()) {
			pods = append(pods, e.Addr())
		}
	}
	return pods
}

// kindsOfClient returns one of each kind of a question's clients that some rule, set or route tells apart.
// The typical one comes first.
func (c *comparison) kindsOfClient(q question) []netip.Addr {
	before, after := c.sides[0].allClasses(), c.sides[1].allClasses()
	candidates := []netip.Addr{c.sides[0].tracer.Typical(q.From, q.among, q.Targets[0].Addr)}
	for _, r := range cutAt(q.among, slices.AppendSeq(slices.Collect(before.Addresses()), after.Addresses())) {
		candidates = append(candidates, trace.MiddleOf(r))
	}
	seen := map[[2]uint64]bool{}
	kinds := slices.DeleteFunc(slices.Clone(candidates), func(a netip.Addr) bool {
		client := netip.AddrPortFrom(a, 0)
		kind := [2]uint64{before.Of(client).Address, after.Of(client).Address}
		if seen[kind] || !c.isClient(q.From, a) {
			return true
		}
		seen[kind] = true
		return false
	})
	if len(kinds) == 0 {
		return candidates[:1]
	}
	return kinds
}
