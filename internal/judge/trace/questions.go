package trace

import (
	"iter"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/netfilter"
)

// originQuestion asks at once about all of an origin's clients that kube-proxy's rules send to the same endpoints.
type originQuestion struct {
	netfilter.Question
	// routed is set when the route back to the example of the clients is known to be that to all of them.
	routed bool
	// outcome is what kube-proxy's rules do with that example.
	outcome *service.Outcome
}

// questions returns those that cover the origin's clients which kube-proxy's rules forward. They last until the next
// call. There are several only where Services share an address, and each gets some of the clients.
func (c *checker) questions(rules *service.Actual) []originQuestion {
	from := c.origin
	if rules.Untraceable != nil || !c.hasClients(from) || from == service.FromNode && !forwards(rules.Node) {
		return nil
	}
	q := originQuestion{outcome: rules.Node, Question: netfilter.Question{
		Protocol: c.to.Protocol, To: netip.AddrPortFrom(c.to.Addr, c.to.Port),
		Arrival: c.arrival(from, c.to.Addr), Assume: c.assumeOwn,
	}}
	c.asked = c.asked[:0]
	if from == service.FromNode {
		if q.routed = c.stack.Routes() != nil; !q.routed {
			q.From = c.nodeSource(c.to.Addr)
		}
		c.asked = append(c.asked, q)
		return c.asked
	}
	for q.Clients = range byEndpoints(c.origins.clients[from], rules.Spans(from)) {
		if q.From, q.routed = c.exampleOn(from, q.Arrival); !q.Clients.Contains(q.From) {
			q.From, q.routed = MiddleOf(q.Clients.Ranges()[0]), false
		}
		q.outcome = rules.For(from, q.From)
		c.asked = append(c.asked, q)
	}
	return c.asked
}

// byEndpoints divides those of some clients that the spans forward by where they are sent.
// It yields the very set that it is given if all are sent alike.
func byEndpoints(clients *netipx.IPSet, spans []service.Span) iter.Seq[*netipx.IPSet] {
	sources := func(i int) netipx.IPRange {
		if i+1 < len(spans) {
			return netipx.IPRangeFrom(spans[i].From, spans[i+1].From.Prev())
		}
		return netipx.IPRangeFrom(spans[i].From, netipx.PrefixLastIP(netip.PrefixFrom(spans[i].From, 0)))
	}
	return func(yield func(*netipx.IPSet) bool) {
		sums, all := make([]uint64, 0, 2), true
		for i, span := range spans {
			switch {
			case !clients.OverlapsRange(sources(i)):
			case !forwards(span.Outcome):
				all = false
			case !slices.Contains(sums, span.Sum):
				sums = append(sums, span.Sum)
			}
		}
		if all && len(sums) == 1 {
			yield(clients)
			return
		}
		for _, sum := range sums {
			var group netipx.IPSetBuilder
			for i, span := range spans {
				if forwards(span.Outcome) && span.Sum == sum {
					group.AddRange(sources(i))
				}
			}
			group.Intersect(clients)
			if set, _ := group.IPSet(); !yield(set) {
				return
			}
		}
	}
}

// MiddleOf returns an address of a range that is not its network's or that one's gateway, if it has another.
func MiddleOf(r netipx.IPRange) netip.Addr {
	if third := r.From().Next().Next(); r.Contains(third) {
		return third
	}
	return r.To()
}

// assumeOwn takes the clients to be ones that kube-proxy's rules treat as they do the example, and that aren't an endpoint.
func (v *view) assumeOwn(u *netfilter.Uncertainty) netfilter.Answer {
	switch {
	case u.Position == 0 || !owner(u.Label).isProxy():
		return netfilter.Maybe
	case v.isHairpinTest(u, &u.Chain.Rules[u.Position-1]):
		return netfilter.No
	}
	return v.decideOwn(u)
}
