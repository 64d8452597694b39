package trace

import (
	"net/netip"
	"slices"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

// maxWork bounds the trace of one frontend, in the evaluator's units.
const maxWork = 5_000_000

// surveyor traces what kube-proxy's rules, and other programs' NAT, do with one frontend's traffic from every client.
type surveyor struct {
	view
	// traced holds, by port, the frontends whose rows others may share, and places what is known of their
	// addresses. Both are nil between updates.
	traced map[service.Frontend][]traced
	places map[netip.Addr]addressPlace

	// These are about the frontend in hand.
	work          int
	outcomes      []*service.Outcome
	obstacle      *service.Obstacle
	competingDNAT *ruleset.RuleRef

	// These only save allocations.
	assumption func(*netfilter.Uncertainty) netfilter.Answer
	arrivals   []arrival
	sticky     []stickyBranch
	endpoints  []netip.AddrPort
}

// survey returns a frontend's row, without blocks.
func (s *surveyor) survey(fe service.Frontend) *service.Actual {
	s.forget()
	s.work, s.outcomes, s.obstacle, s.competingDNAT = 0, s.outcomes[:0], nil, nil
	s.aim(fe)
	a := &service.Actual{Node: s.client(service.FromNode, s.nodeSource(fe.Addr))}
	if len(s.site.PodCIDRs) > 0 {
		a.Outside = s.sweep(service.FromOutside, netipx.RangeOfPrefix(s.site.PodCIDRs[0]))
		a.Pod = a.Outside
	} else {
		a.Outside = s.sweep(service.FromOutside, netipx.IPRange{})
		a.Pod = s.sweep(service.FromPod, netipx.IPRange{})
	}
	if a.Any(func(o *service.Outcome) bool { return o.Handled && o.Verdicts == service.Forward }) {
		a.CompetingDNAT = s.competingDNAT
	}
	if !a.Any(func(o *service.Outcome) bool { return o.Verdicts != service.Reject }) {
		s.aim(service.Frontend{Addr: fe.Addr, Protocol: fe.Protocol}) // at another port
		a.Redundant = s.client(service.FromNode, s.site.NodeAddr).Verdicts == service.Reject
	}
	if fe.Addr == s.site.LocalhostNodePortAddr {
		s.aim(service.Frontend{Addr: inet.Localhost(), Port: fe.Port, Protocol: fe.Protocol})
		a.Loopback = s.client(service.FromNode, s.to.Addr)
		if row := s.rows[s.to]; row != nil && row.Declared { // a load balancer has that address, and is judged there
			a.Loopback = nil
		}
	}
	a.Untraceable = s.obstacle
	return a
}

// questionFor starts the question about one client's connections. Unless it is the node, its address stands for all those
// that pass the same tests of kube-proxy's, and s.sourceRanges gains the ranges that it is tested against.
func (s *surveyor) questionFor(from service.Origin, source netip.Addr) netfilter.Question {
	q := netfilter.Question{
		Protocol: s.to.Protocol, To: netip.AddrPortFrom(s.to.Addr, s.to.Port), From: source,
		Returning: true, Marked: true, RulesOnly: true, RequestOnly: !s.hooked.stopsReplies, Assume: s.assumption,
	}
	s.origin, s.clients, s.nextOpened = from, nil, 0
	if from != service.FromNode {
		q.Arrival, q.Clients = netfilter.InterfaceOf(nil), s.everyone
		s.clients = s.origins.clients[from]
	}
	return q
}

// client returns what one client gets.
func (s *surveyor) client(from service.Origin, source netip.Addr) *service.Outcome {
	s.sourceRanges = s.sourceRanges[:0]
	o := s.outcome(s.questionFor(from, source), s.outcomes)
	if o.TakenBy != nil {
		s.alone = true
		q := s.questionFor(from, source)
		q.Until = func(_ *netfilter.Result, f *netfilter.Fate) bool {
			o.Displaced = verdictOf(f) == service.Forward
			return o.Displaced
		}
		for r := range s.evaluator.EvaluateInParts(q) {
			s.work += r.Work
		}
		s.alone = false
	}
	if i := slices.IndexFunc(s.outcomes, o.Identical); i >= 0 {
		return s.outcomes[i]
	}
	// Few outcomes differ, except where a load balancer has many source ranges.
	const mostShared = 8
	if len(s.outcomes) < mostShared {
		s.outcomes = append(s.outcomes, o)
	}
	return o
}

// sweep traces the frontend from every address, in as few evaluations as the rules allow. The addresses
// in pods, which may be an invalid range, are taken for pods' and the rest for the origin's.
func (s *surveyor) sweep(origin service.Origin, pods netipx.IPRange) (spans []service.Span) {
	// The first outcome, for the lowest address, holds for every address that passes the same tests.
	var first *service.Outcome
	var firstRanges []netipx.IPRange
	lowest := s.site.Family.First()
	for source := lowest; source.IsValid() && (s.work <= maxWork || source == lowest); {
		from, o := origin, first
		if pods.Contains(source) {
			from = service.FromPod
		}
		differs := func(r netipx.IPRange) bool { return r.Contains(source) != r.Contains(lowest) }
		if source == lowest || slices.ContainsFunc(firstRanges, differs) {
			o = s.client(from, source)
			s.noteSourceRange(pods)
		} else {
			s.sourceRanges = append(s.sourceRanges[:0], firstRanges...)
		}
		if source == lowest {
			first, firstRanges = o, slices.Clone(s.sourceRanges)
		}
		if len(spans) == 0 || !spans[len(spans)-1].Identical(o) {
			spans = append(spans, service.Span{From: source, Outcome: o})
		}
		source = nextEdge(s.sourceRanges, source)
	}
	if s.work > maxWork {
		s.giveUp(&netfilter.Step{Test: ruleset.Opaque{What: "too many rules to follow"}})
	}
	return slices.Clip(spans)
}

// nextEdge returns the first address after source for which some test gives another answer, or zero.
func nextEdge(ranges []netipx.IPRange, source netip.Addr) (next netip.Addr) {
	for _, r := range ranges {
		for _, edge := range [...]netip.Addr{r.From(), r.To().Next()} {
			if edge.IsValid() && source.Less(edge) && (!next.IsValid() || edge.Less(next)) {
				next = edge
			}
		}
	}
	return next
}

// LastRules returns the last rule of kube-proxy's that each branch of a frontend's traffic from an origin
// meets on the way to its translation, or the end of the Service's chain in which it is lost.
func (t *Tracer) LastRules(fe service.Frontend, from service.Origin) (rules []ruleset.RuleRef) {
	s := &t.surveyor
	if from == service.FromLoopback {
		from, fe.Addr = service.FromNode, inet.Localhost()
	}
	s.aim(fe)
	source := s.nodeSource(s.to.Addr)
	if from != service.FromNode {
		source = t.example(from)
	}
	r := s.evaluator.Evaluate(s.questionFor(from, source))
	add := func(step *netfilter.Step) {
		if ref := step.Ref(); !slices.Contains(rules, ref) {
			rules = append(rules, ref)
		}
	}
	for i := range r.Steps {
		if t.losesPacket(r, netfilter.StepIndex(i)) {
			add(&r.Steps[i])
		}
	}
	const enough = 64
	for i := 0; i < len(r.Fates) && len(rules) < enough; i++ {
		for at := r.Fates[i].Last; at != 0 && r.Fates[i].Guesses == 0; at = r.Steps[at].Before {
			step := &r.Steps[at]
			counts := step.Position > 0 && !step.Skipped || t.losesPacket(r, at)
			if counts && stepOwner(step).isProxy() && !step.Translated {
				add(step)
				break
			}
		}
	}
	return rules
}

// losesPacket reports whether a step is the end of a chain of kube-proxy's
// that should have translated the packet, and has taken none of its share.
func (t *Tracer) losesPacket(r *netfilter.Result, at netfilter.StepIndex) bool {
	s := &r.Steps[at]
	if s.Chain == nil || s.Position != 0 || s.Action != nil || s.Basis != netfilter.Known || s.Hook == ruleset.Postrouting {
		return false
	}
	sorts := stepOwner(s) == oneService || stepOwner(s) == allServices && s.Chain.Name == t.backend.DispatchChain()
	return sorts && s.NAT && s.Share > 0.999*r.Steps[s.Caller].Share
}
