package trace

import (
	"cmp"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/ruleset"
)

// Connection is one client's attempt on a frontend, or straight on an endpoint.
type Connection struct {
	To   service.Frontend
	From service.Origin
	// Source is the client's address. If it is zero, one that is typical of the origin is used.
	Source netip.Addr
	// Clients, if not nil, asks about all of these at once in the place of Source. Only [Tracer.Fate] takes it.
	Clients *netipx.IPSet
	// ToNode is set when To is on an address of the node's, which the site need not list.
	// Direct is set when it is an endpoint, so that nothing should translate it.
	ToNode, Direct bool
	// Others has the chains and sets of other programs that the tables leave out. It may be nil.
	Others *netfilter.Plain
}

// everything is the [netfilter.Source] for one client. It runs every rule that can match,
// and reads on demand what that takes.
type everything struct {
	*netfilter.Plain
	view *view
}

func (e everything) Open(f, caller *netfilter.Frame, name string, p *netfilter.Packet) bool {
	from := otherProgram
	if caller != nil {
		from = owner(caller.Label)
	}
	f.Label = uint8(e.view.ownerOf(f.Table.ID, name, from))
	known := e.Plain.Open(f, caller, name, p)
	// A long chain would otherwise be run whole for each frontend, and for each of its endpoints.
	if known && owner(f.Label) != oneService && len(f.Chain.Rules) > fewRules {
		e.view.pick(f, e.view.indexOf(f.Table.ID, f.Chain, forBlocks), p)
	}
	return known
}

// IPSet prefers IPVS mode's copy of its sets, which is of one moment with its servers.
func (e everything) IPSet(name string) []*ruleset.Set {
	if sets := e.view.IPSet(name); sets != nil {
		return sets
	}
	return e.Plain.IPSet(name)
}

func (e everything) Local(a netip.Addr) netfilter.Answer { return e.view.Local(a) }

// Rules returns what kube-proxy's rules do with a connection's frontend, for every client.
func (t *Tracer) Rules(c Connection) *service.Actual {
	if row := t.rows[c.To]; row != nil && !c.ToNode {
		return row.Actual
	}
	t.surveyor.toNode = c.ToNode
	defer func() { t.surveyor.toNode = false }()
	return t.surveyor.survey(c.To)
}

// Follow evaluates one connection, with every rule of every program.
func (t *Tracer) Follow(c Connection) Path {
	rules := t.Rules(c)
	if c.From == service.FromPod && !c.Source.IsValid() && len(t.podRanges) == 0 && t.entrance(c.From) == nil {
		c.Source = t.podSourceInRules(rules)
	}
	v, result, source := t.evaluate(c)
	path := Path{Source: source, Obstacle: rules.Untraceable}
	if !path.Source.IsValid() {
		path.Source = t.nodeSourceTo(v, c.To.Addr)
	}
	path.Outcome = rules.For(c.From, path.Source)
	(&pathBuilder{view: v, Result: result, path: &path, direct: c.Direct}).build()
	return path
}

// evaluate runs every rule for a connection. The results last until the next call. source is zero if a route picks it.
func (t *Tracer) evaluate(c Connection) (_ *view, _ *netfilter.Result, source netip.Addr) {
	if t.single == nil {
		t.single = &view{Tracer: t, purpose: forBlocks, evaluator: netfilter.Evaluator{Done: t.checker.evaluator.Done}}
	}
	v := t.single
	v.forget()
	v.aim(c.To)
	v.origin, v.clients, v.toNode = c.From, c.Clients, c.ToNode
	v.evaluator.Use(netfilter.Node{
		Family: t.site.Family, Routing: t.stack.Routes(), Chains: t.hooked.all,
		Source: everything{cmp.Or(c.Others, &netfilter.Plain{}), v},
	})
	q := v.questionAbout(c)
	return v, v.evaluator.Evaluate(q), q.From
}

func (v *view) questionAbout(c Connection) netfilter.Question {
	state := v.stack.Routes()
	// Where the interfaces or the marks aren't known, kube-proxy's own tests are taken to work as it means them to.
	q := netfilter.Question{
		Protocol: c.To.Protocol, To: netip.AddrPortFrom(c.To.Addr, c.To.Port), From: c.Source, Clients: c.Clients,
		Arrival: v.arrival(c.From, c.To.Addr), Assume: v.assumeOwn,
	}
	if c.Clients != nil {
		q.From = v.Typical(c.From, c.Clients, c.To.Addr)
	}
	switch {
	case c.From == service.FromNode:
		if !q.From.IsValid() && state == nil {
			q.From = v.nodeSource(c.To.Addr)
		}
	case !q.From.IsValid():
		q.From, _ = v.exampleOn(c.From, q.Arrival)
	case c.Clients == nil || c.From == service.FromOutside:
		if link := netfilter.WayFromNode(state, q.From).Hop.Link; link != 0 {
			q.Arrival = netfilter.InterfaceOf(state.Link(link))
		}
	}
	return q
}

// nodeSourceTo returns the address from which the node sends to another.
func (t *Tracer) nodeSourceTo(v *view, to netip.Addr) netip.Addr {
	source, state := v.nodeSource(to), t.stack.Routes()
	if routed := netfilter.WayFromNode(state, to).SourceFor(state, to); source != to && routed.IsValid() {
		return routed
	}
	return source
}

// podSourceInRules returns an address in the range that kube-proxy's rules treat apart, which is
// the pods' if there is just one.
func (t *Tracer) podSourceInRules(rules *service.Actual) netip.Addr {
	const outsideAndPods = 3
	barred := func(s service.Span) bool { return s.Dispatched && s.Verdicts == service.Drop && s.From.IsUnspecified() }
	if t.site.Pods != service.PodsUnknown || len(rules.Pod) != outsideAndPods || slices.ContainsFunc(rules.Pod, barred) {
		return t.example(service.FromPod)
	}
	return rules.Pod[1].From.Next().Next()
}
