package trace

import (
	"slices"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/ruleset"
)

// findings is what other programs' rules and the node's settings do to a frontend that kube-proxy's rules forward.
type findings struct {
	blocks  []service.Block
	blocked []service.BlockedEndpoint
	// faults holds, for each origin, damage to kube-proxy's rules that shows only beside the other programs'.
	faults [service.FromNode + 1]fault
}

// fault is comparable. The zero value is none.
type fault struct {
	// rule stops a connection that kube-proxy's rules should have accepted, with verdict.
	// With no verdict, it wipes the mark by which they ask for masquerading.
	rule    ruleset.RuleRef
	verdict service.Verdicts
}

func (f *findings) equal(g *findings) bool {
	return f == g || f != nil && g != nil && f.faults == g.faults &&
		slices.Equal(f.blocks, g.blocks) && slices.Equal(f.blocked, g.blocked)
}

// applyTo returns a row with the findings, which may be nil.
func (f *findings) applyTo(rules *service.Actual) *service.Actual {
	if f == nil || !rules.Any(forwards) {
		return rules
	}
	a := *rules
	a.Blocks, a.Blocked = f.blocks, f.blocked
	a.Node = f.faults[service.FromNode].applyTo(a.Node)
	amend := func(spans []service.Span, from service.Origin) []service.Span {
		if f.faults[from] == (fault{}) {
			return spans
		}
		spans = slices.Clone(spans)
		for i := range spans {
			spans[i].Outcome = f.faults[from].applyTo(spans[i].Outcome)
		}
		return spans
	}
	a.Outside, a.Pod = amend(a.Outside, service.FromOutside), amend(a.Pod, service.FromPod)
	return &a
}

func forwards(o *service.Outcome) bool { return o.Verdicts&service.Forward != 0 && o.TakenBy == nil }

func (f fault) applyTo(o *service.Outcome) *service.Outcome {
	if f == (fault{}) || !forwards(o) {
		return o
	}
	if f.verdict != 0 {
		return &service.Outcome{Verdicts: f.verdict, Dispatched: o.Dispatched, Handled: o.Handled, StoppedBy: &f.rule}
	}
	wiped := *o
	wiped.Unmasqueraded, wiped.MarkIgnored, wiped.NATPreventedBy = true, true, &f.rule
	return &wiped
}
