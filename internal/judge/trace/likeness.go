package trace

import (
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/inet"
)

// Once one connection has got through, those like it need no evaluation. Only that answer is shared, so a
// block is always found by an evaluation of its own.

// likeness is all that decides whether a connection gets through, once kube-proxy's rules have forwarded it.
type likeness struct {
	frontend, endpoint Class
	client             netip.Addr
	origin             service.Origin
	protocol           inet.Protocol
	masqueraded        bool
}

// rangesPerFrontend is about as many as can be sorted in the time that a frontend's evaluation takes.
const rangesPerFrontend = 32

func (t *Tracer) findClasses() *Classes {
	if t.site.Mode == service.ModeIPVS { // each frontend has entries of its own in kube-proxy's ipsets
		return &Classes{unknown: true}
	}
	return t.classify(&netfilter.Plain{}, rangesPerFrontend*len(t.rows))
}

// likenessOf returns false unless kube-proxy's rules plainly forward all of an origin's clients to an endpoint.
func (c *checker) likenessOf(q *originQuestion, endpoint netip.AddrPort) (likeness, bool) {
	o := q.outcome
	plain := o.Verdicts == service.Forward && o.TakenBy == nil && o.NATPreventedBy == nil && len(o.Unreachable) == 0 &&
		o.Masqueraded != o.Unmasqueraded && !o.MarkIgnored
	wholeOrigin := c.origin == service.FromNode || q.Clients == c.origins.clients[c.origin]
	if c.classes == nil || c.classes.unknown || !plain || !wholeOrigin || endpoint.Addr() == c.to.Addr {
		return likeness{}, false
	}
	return likeness{c.classes.Of(q.To), c.classes.Of(endpoint), q.From, c.origin, q.Protocol, o.Masqueraded}, true
}

// isLikeOneThatPasses reports whether a connection to one of a frontend's endpoints is known to get through.
// It is never so for one of several questions, since none of those is about a whole origin.
func (c *checker) isLikeOneThatPasses(q *originQuestion) bool {
	return slices.ContainsFunc(q.outcome.Endpoints, func(endpoint netip.AddrPort) bool {
		like, ok := c.likenessOf(q, endpoint)
		return ok && c.passes[like]
	})
}
