package netfilter

import (
	"slices"

	"proxyhealth_exporter/internal/node/ruleset"
)

// The kernel runs two chains of one priority in the order in which they were attached, and doesn't tell which that is.

// inAnyOrder takes a fork through stages that have one priority, and pushes what comes out of each order.
func (w *walk) inAnyOrder(stages []stage, f *flow) {
	what := ruleset.Opaque{What: "the order of two chains with one priority"}
	frame := Frame{Base: &ruleset.Base{Hook: stages[0].hook}}
	if first := stages[0].chain; first.Chain != nil {
		frame = Frame{Table: first.Table, Chain: first.Chain, Base: first.Chain.Base}
	}
	if w.chains.ask(&frame, 0, what) != Maybe || !w.orderMatters(stages, f) {
		from := w.flows.push(f)
		for i := range stages {
			w.pass(stages[i:i+1], from)
		}
		return
	}
	fork := w.record.newFork()
	for i := range stages {
		next := w.flows.copy(f)
		s := w.guess(next, what.What, fork, i > 0)
		s.Table, s.Chain, s.Hook, s.Skipped = stages[i].chain.Table, stages[i].chain.Chain, stages[i].hook, false
		from := w.flows.push(next)
		w.pass(stages[i:i+1], from)
		w.pass(slices.Delete(slices.Clone(stages), i, i+1), from)
	}
}

// orderMatters reports whether one stage changes the packet, and another may do something different for that.
func (w *walk) orderMatters(stages []stage, f *flow) bool {
	// Conntrack and NAT change the addresses and the state, which any chain may test.
	mixed := slices.ContainsFunc(stages, func(s stage) bool { return s.kind != chainStage })
	changing, heeding := false, 0
	for i := range slices.Backward(stages) {
		if i == 0 && heeding == 0 { // the first is usually the costly one
			return false
		}
		changes, stops, reads := w.try(&stages[i], f)
		changing = changing || changes
		if changes || stops || reads || mixed {
			heeding++
		}
	}
	return changing && heeding > 1
}

// try tells what a stage would do with a packet, and keeps nothing of it.
func (w *walk) try(s *stage, f *flow) (changes, stops, readsLabels bool) {
	w.chains.readLabels = false
	fates := w.trial(func() {
		from := len(w.flows.stack)
		w.stage(s, w.flows.copy(f))
		changes = slices.ContainsFunc(w.flows.stack[from:], func(g *flow) bool { return g.situation != f.situation })
	})
	return changes, len(fates) > 0, w.chains.readLabels
}
