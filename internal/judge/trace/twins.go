package trace

import (
	"net/netip"
	"slices"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/network"
	"proxyhealth_exporter/internal/node/ruleset"
)

// A Service's addresses lead to the same chains, so one with 50 external IPs would be traced 50 times over for each
// port. Instead a trace notes each question that it asks about the frontend's address. Another frontend with the
// same port is its twin if it gives the same answers, and then has the same row.

// question is one look at the untranslated destination. Exactly one of index, set and addresses is set.
type question struct {
	index     *index
	set       *ruleset.Set
	fields    []ruleset.Field
	addresses netipx.IPRange
}

// model is a traced frontend that later ones of the same update are compared with.
type model struct {
	fe        service.Frontend
	actual    *service.Actual
	deps      []dep
	questions []question
}

const (
	// maxModels is for each port: a ClusterIP, an external IP and a load balancer's address differ.
	maxModels = 3
	// maxQuestions is far above what kube-proxy's rules ask.
	maxQuestions = 64
)

// ask notes a question, if it is about the frontend's address.
func (w *walker) ask(p *packet, q question) {
	same := func(r question) bool {
		return r.index == q.index && r.set == q.set && r.addresses == q.addresses && slices.Equal(r.fields, q.fields)
	}
	if p.translated == untranslated && len(w.questions) <= maxQuestions && !slices.ContainsFunc(w.questions, same) {
		w.questions = append(w.questions, q)
	}
}

func portOf(fe service.Frontend) service.Frontend {
	return service.Frontend{Port: fe.Port, Protocol: fe.Protocol}
}

// keepModel remembers the trace just made. One that names a rule, or forwards nothing, is of no use to another,
// and in IPVS mode each address has its own virtual server.
func (w *walker) keepModel(fe service.Frontend, row *Row) {
	a := row.Actual
	namesRule := func(o *service.Outcome) bool {
		return o.TakenBy != nil || o.StoppedBy != nil || o.NATPreventedBy != nil
	}
	if w.models == nil || w.site.Mode == service.ModeIPVS || len(w.questions) > maxQuestions {
		return
	}
	if len(a.Node.Endpoints) == 0 || a.Untraceable != nil || a.CompetingDNAT != nil ||
		a.Blocks != nil || a.Any(namesRule) {
		return
	}
	models := w.models[portOf(fe)]
	var room []question
	if len(models) == maxModels {
		room, models = models[0].questions[:0], slices.Delete(models, 0, 1)
	}
	w.models[portOf(fe)] = append(models, model{fe, a, row.deps, append(room, w.questions...)})
}

// copyTwin gives a frontend the row of its twin, and reports whether it has one.
func (w *walker) copyTwin(fe service.Frontend, row *Row) bool {
	for _, m := range w.models[portOf(fe)] {
		w.deps = w.deps[:0]
		clear(w.seen[:])
		differs := func(q question) bool { return !w.sameAnswer(q, m.fe, fe) }
		if slices.ContainsFunc(m.questions, differs) || w.placeOf(m.fe.Addr) != w.placeOf(fe.Addr) {
			continue
		}
		w.deps = append(w.deps, m.deps...)
		slices.Sort(w.deps)
		row.Actual, row.deps = m.actual, slices.Clone(slices.Compact(w.deps))
		return true
	}
	return false
}

// addressPlace is all that the node's network has to say about a frontend's address.
type addressPlace struct {
	route                                  network.Route
	link                                   string
	loopback, local, primary, hasLocalhost bool
}

func (t *Tracer) placeOf(a netip.Addr) addressPlace {
	return addressPlace{
		route: t.stack.Route(network.Node, a), link: t.stack.InterfaceOf(a),
		loopback: a.IsLoopback(), local: slices.Contains(t.site.Local, a),
		primary: a == t.site.NodeAddr, hasLocalhost: a == t.site.LocalhostNodePortAddr,
	}
}

func (w *walker) sameAnswer(q question, a, b service.Frontend) bool {
	keyOf := func(fe service.Frontend) ruleset.Key {
		return ruleset.Key{Dst: fe.Addr, Protocol: fe.Protocol, Port: fe.Port}
	}
	switch {
	case q.index != nil:
		rules, forA, forB := q.index.chain.Rules, w.keyedFor(q.index, keyOf(a)), w.keyedFor(q.index, keyOf(b))
		return slices.EqualFunc(forA, forB, func(x, y keyedRule) bool {
			return x.wildBefore == y.wildBefore && alike(&rules[x.at], &rules[y.at], a.Addr, b.Addr)
		})
	case q.set != nil && !slices.Contains(q.fields, ruleset.FieldSrc):
		x := q.set.Find(q.fields, keyOf(a).Append(w.key[:0], q.fields))
		w.key = keyOf(b).Append(w.key[:0], q.fields)
		w.depend(elementDep(w.key))
		y := q.set.Find(q.fields, w.key)
		return x == y || x != nil && y != nil && x.Action == y.Action
	}
	return q.set == nil && q.addresses.Contains(a.Addr) == q.addresses.Contains(b.Addr)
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
		switch s.(type) {
		case ruleset.Comment:
			_, ok := t.(ruleset.Comment)
			return ok
		case ruleset.PortAmong: // it can't be compared
			return x == y
		}
		return s == t
	})
}
