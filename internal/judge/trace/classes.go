package trace

import (
	"net/netip"
	"slices"
	"sort"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

// Most frontends differ only in addresses and ports that no route, and no rule of another program's, tells apart.
// Once one connection has got through, those like it need no evaluation. Only that answer is shared, so a
// block is always found by an evaluation of its own.

// classes cuts addresses and ports into ranges that routes and other programs' rules treat alike.
type classes struct {
	// addresses and ports hold where each range starts, in order.
	addresses []netip.Addr
	ports     []uint32
	// unknown is set when some rule tells them apart in a way that isn't a range, as by a set.
	unknown bool
}

// likeness is all that decides whether a connection gets through, once kube-proxy's rules have forwarded it.
type likeness struct {
	frontend, endpoint [2]int
	client             netip.Addr
	origin             service.Origin
	protocol           inet.Protocol
	masqueraded        bool
}

// rangesPerFrontend is about as many as can be sorted in the time that a frontend's evaluation takes.
const rangesPerFrontend = 32

func (t *Tracer) findClasses() *classes {
	// In IPVS mode each frontend has a route of its own, and entries in kube-proxy's ipsets.
	c := &classes{unknown: t.site.Mode == service.ModeIPVS}
	for id, table := range t.tables {
		for name, chain := range table.Chains.All() {
			if c.unknown || t.ownerOf(id, name, otherProgram).isProxy() {
				continue
			}
			for i := range chain.Rules {
				if c.addRule(&chain.Rules[i]); len(c.addresses) > rangesPerFrontend*len(t.rows) {
					return &classes{unknown: true}
				}
			}
		}
	}
	for _, a := range t.site.Local {
		c.addRange(netipx.IPRangeFrom(a, a))
	}
	c.addRoutes(t)
	slices.SortFunc(c.addresses, netip.Addr.Compare)
	slices.Sort(c.ports)
	c.addresses, c.ports = slices.Compact(c.addresses), slices.Compact(c.ports)
	return c
}

func (c *classes) addRoutes(t *Tracer) {
	state := t.stack.Routes()
	if state == nil {
		return
	}
	for i := range state.Routes {
		c.addPrefixes(state.Routes[i].To, state.Routes[i].From)
	}
	for _, n := range state.Neighbours {
		c.addRange(netipx.IPRangeFrom(n.Addr, n.Addr))
	}
	for _, r := range state.Rules {
		c.addPrefixes(r.To, r.From)
		c.unknown = c.unknown || r.SrcPorts != nil || r.DstPorts != nil
	}
}

func (c *classes) addRule(r *ruleset.Rule) {
	for _, term := range r.Terms {
		c.addTerm(term)
	}
	switch a := r.Action.(type) {
	case *ruleset.Dispatch:
		c.addFields(a.Fields...)
	case *ruleset.Pick:
		c.addFields(a.Fields...)
	}
}

func (c *classes) addTerm(term ruleset.Term) {
	switch t := term.(type) {
	case ruleset.AddrIn, ruleset.AddrBetween:
		r, _, _, _ := rangeOf(term)
		c.addRange(r)
	case ruleset.PortIn:
		c.ports = append(c.ports, uint32(t.From), uint32(t.To)+1)
	case ruleset.PortAmong:
		for _, r := range t.Ranges {
			c.addTerm(r)
		}
	case *ruleset.AnyOf:
		for _, test := range t.Tests {
			c.addTerm(test)
		}
	case ruleset.FieldIn:
		c.addFields(t.Field)
	case *ruleset.FieldBetween:
		c.addFields(t.Field)
	case ruleset.Assign:
		c.addFields(t.From)
	case *ruleset.InSet:
		c.addFields(t.Fields...)
	case *ruleset.AssignFromMap:
		c.addFields(t.Fields...)
	}
}

func (c *classes) addFields(fields ...ruleset.Field) {
	c.unknown = c.unknown || slices.ContainsFunc(fields, func(f ruleset.Field) bool {
		return f.IsAddress() || ruleset.FieldPort <= f && f <= ruleset.FieldReplySrcPort
	})
}

func (c *classes) addPrefixes(prefixes ...netip.Prefix) {
	for _, p := range prefixes {
		c.addRange(netipx.RangeOfPrefix(p))
	}
}

func (c *classes) addRange(r netipx.IPRange) {
	c.addresses = append(c.addresses, r.From(), r.To().Next())
}

// of returns the ranges that an address and a port are in.
func (c *classes) of(a netip.AddrPort) [2]int {
	return [2]int{
		sort.Search(len(c.addresses), func(i int) bool { return a.Addr().Less(c.addresses[i]) }),
		sort.Search(len(c.ports), func(i int) bool { return uint32(a.Port()) < c.ports[i] }),
	}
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
	return likeness{c.classes.of(q.To), c.classes.of(endpoint), q.From, c.origin, q.Protocol, o.Masqueraded}, true
}

// isLikeOneThatPasses reports whether a connection to one of a frontend's endpoints is known to get through.
func (c *checker) isLikeOneThatPasses(q *originQuestion) bool {
	return slices.ContainsFunc(q.outcome.Endpoints, func(endpoint netip.AddrPort) bool {
		like, ok := c.likenessOf(q, endpoint)
		return ok && c.passes[like]
	})
}
