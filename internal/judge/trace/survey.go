package trace

import (
	"net/netip"
	"slices"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

// survey is a frontend's trace from every client.
type survey struct {
	*walker
	fe       service.Frontend
	outcomes []*service.Outcome
	// Each origin's blocks count unless some of its clients get through.
	blocks  []service.Block
	through [service.FromLoopback + 1]bool
}

func (s *survey) client(from service.Origin, src netip.Addr) result {
	r := s.try(s.fe, from, src, s.outcomes)
	// Few outcomes differ, except where a load balancer has many source ranges.
	const mostShared = 8
	if len(s.outcomes) < mostShared && !slices.Contains(s.outcomes, r.Outcome) {
		s.outcomes = append(s.outcomes, r.Outcome)
	}
	return r
}

func (s *survey) count(from service.Origin, r result) {
	s.through[from] = s.through[from] || r.Verdicts&service.Forward != 0 && len(r.blocks) == 0
	s.blocks = addBlocks(s.blocks, r.blocks...)
}

// sweep traces the frontend from every address, in as few walks as the rules allow. The addresses in pods,
// which may be an invalid range, are taken for pods' and the rest for the origin's.
func (s *survey) sweep(origin service.Origin, pods netipx.IPRange) (spans []service.Span) {
	// The first walk, from the lowest address, holds for every address that passes the same tests.
	var (
		first      result
		firstTests []sourceRange
		counted    bool
	)
	lowest := s.everyone.From()
	for src := lowest; src.IsValid() && s.steps <= maxSteps; {
		from, r := origin, first
		if pods.Contains(src) {
			from = service.FromPod
		}
		differs := func(t sourceRange) bool { return t.Contains(src) != t.Contains(lowest) }
		if src == lowest || slices.ContainsFunc(firstTests, differs) {
			if r = s.client(from, src); pods.IsValid() {
				s.noteRange(pods)
			}
			if src == lowest {
				first, firstTests = r, slices.Clone(s.tests)
			} else if s.count(from, r); r.Verdicts&service.Forward != 0 {
				counted = true
			}
		} else {
			s.tests = append(s.tests[:0], firstTests...)
		}
		if len(spans) == 0 || !spans[len(spans)-1].Identical(r.Outcome) {
			spans = append(spans, service.Span{From: src, Outcome: r.Outcome})
		}
		src = nextEdge(s.tests, src)
	}
	// An unknown range of pods doesn't hold the lowest address, if the rules show any range at all.
	if pods.Contains(lowest) {
		s.count(service.FromPod, first)
	} else if origin != service.FromPod || s.site.Pods != service.PodsUnknown || !counted {
		s.count(origin, first)
	}
	return slices.Clip(spans)
}

// nextEdge returns the first address after src for which some test gives another answer, or zero.
func nextEdge(tests []sourceRange, src netip.Addr) (next netip.Addr) {
	for _, t := range tests {
		for _, edge := range [...]netip.Addr{t.From(), t.To().Next()} {
			if edge.IsValid() && src.Less(edge) && (!next.IsValid() || edge.Less(next)) {
				next = edge
			}
		}
	}
	return next
}

// trace returns a frontend's row, and what it depends on.
func (w *walker) trace(fe service.Frontend) (*service.Actual, []dep) {
	w.deps, w.questions, w.obstacle, w.steps = w.deps[:0], w.questions[:0], nil, 0
	clear(w.seen[:])
	s, a := survey{walker: w, fe: fe}, &service.Actual{}
	node := s.client(service.FromNode, w.nodeSource(fe))
	s.count(service.FromNode, node)
	a.Node = node.Outcome
	w.steps = min(w.steps, maxSteps) // each sweep has a first span
	if len(w.site.PodCIDRs) > 0 {
		a.Outside = s.sweep(service.FromOutside, netipx.RangeOfPrefix(w.site.PodCIDRs[0]))
		a.Pod = a.Outside
	} else {
		a.Outside = s.sweep(service.FromOutside, netipx.IPRange{})
		w.steps = min(w.steps, maxSteps)
		a.Pod = s.sweep(service.FromPod, netipx.IPRange{})
	}
	blocks := slices.DeleteFunc(s.blocks, func(b service.Block) bool { return s.through[b.Origin] })
	if len(blocks) > 0 {
		a.Blocks = blocks
	}
	if !a.Any(func(o *service.Outcome) bool { return o.Verdicts != service.Reject }) {
		otherPort := service.Frontend{Addr: fe.Addr, Protocol: fe.Protocol}
		a.Redundant = w.try(otherPort, service.FromNode, w.site.NodeAddr, nil).Verdicts == service.Reject
	}
	if fe.Addr == w.site.LocalhostNodePortAddr {
		s.fe.Addr = inet.Localhost()
		a.Loopback = s.client(service.FromNode, s.fe.Addr).Outcome
		if row := w.rows[s.fe]; row != nil && row.Declared { // a load balancer has that address, and is judged there
			a.Loopback = nil
		}
	}
	if a.Any(func(o *service.Outcome) bool { return o.Handled && o.Verdicts == service.Forward }) {
		a.CompetingDNAT = w.competingDNAT(fe)
	}
	a.Untraceable = w.obstacle
	slices.Sort(w.deps)
	return a, slices.Clone(slices.Compact(w.deps))
}

// competingDNAT returns another program's rule that takes a frontend's traffic if its chain happens to run first.
func (w *walker) competingDNAT(fe service.Frontend) *ruleset.RuleRef {
	for _, from := range [...]service.Origin{service.FromOutside, service.FromPod, service.FromNode} {
		entries := w.entries[start(from == service.FromNode).hook]
		for i := range entries {
			if !entries[i].competingDNAT {
				continue
			}
			w.to, w.origin, w.exact, w.branches = fe, from, from == service.FromNode, w.branches[:0]
			f, p := entries[i].frame, packet{share: 1}
			p.Key = ruleset.Key{Dst: fe.Addr, Src: w.typicalSource(from, fe), Protocol: fe.Protocol, Port: fe.Port}
			w.depend(entries[i].dep)
			if w.run(&f, &p); len(w.branches) > 0 && w.branches[0].takenBy != nil {
				return w.branches[0].takenBy
			}
		}
	}
	return nil
}
