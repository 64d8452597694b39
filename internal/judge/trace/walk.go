package trace

import (
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/ruleset"
)

const (
	// The kernel allows 16 nested jumps in nf_tables, and no loop anywhere. Dumps in files can hold anything.
	maxDepth = 64
	maxSteps = 5_000_000
)

// walker follows one frontend's traffic from one client. Where a rule acts at random it follows every branch.
type walker struct {
	*Tracer
	to     service.Frontend
	origin service.Origin
	// exact is set when the client has the very address that the packet holds. Otherwise that address
	// stands for all those that pass the same tests, and tests lists the ranges that it was tested against.
	exact bool
	tests []sourceRange
	// alone leaves out other programs' NAT, and probing is set for a probe of a healthCheckNodePort.
	alone, probing bool
	// toNode is as in [Connection].
	toNode bool
	// record is nil unless the steps are wanted.
	record *recorder

	// dispatched, healthPort and natPreventedBy are as in [service.Outcome].
	dispatched, healthPort bool
	natPreventedBy         *ruleset.RuleRef
	// enteredOwn is set once the current stage has led into a chain of kube-proxy's.
	enteredOwn bool
	obstacle   *service.Obstacle
	steps      int
	deps       []dep
	branches   []branch
	// questions is what the trace has asked about the frontend's address. models is nil between updates.
	questions []question
	models    map[service.Frontend][]model

	// These only save allocations and hashing.
	key       []byte
	arrivals  []arrival
	endpoints []netip.AddrPort
	shapeKeys shapeKeys
	seen      [256]dep
}

// ref returns the current rule, and has the trace repeated if that moves.
func (w *walker) ref(f *frame) *ruleset.RuleRef {
	w.depend(placeDep(f.table.ID, f.chain.Name))
	ref := f.chain.Ref(f.table.ID, f.at)
	return &ref
}

// giveUp notes that the current rule can't be judged.
func (w *walker) giveUp(f *frame, what string) {
	if w.obstacle != nil {
		return
	}
	w.obstacle = &service.Obstacle{What: what, Rule: *w.ref(f)}
	if f.at > 0 {
		w.obstacle.Comment = f.chain.Rules[f.at-1].Comment()
	}
}

// run takes a packet through a chain. It reports whether some branch comes
// back, and leaves that one in p. The others are added to w.branches.
func (w *walker) run(f *frame, p *packet) (returns bool) {
	if f.depth > maxDepth {
		w.giveUp(f, "a loop of jumps")
		w.steps = maxSteps
	}
	var taken, returned packet
	back, branches := 0.0, len(w.branches)
	for rules := w.candidates(f, p); rules.next(f); {
		if w.steps++; w.steps > maxSteps {
			f.at = 0
			w.giveUp(f, "too many rules to follow")
			return false
		}
		rule := &f.chain.Rules[f.at-1]
		m := w.matches(f, rule, p)
		if m.share == 0 {
			continue
		}
		taken = *p
		taken.share *= m.share
		w.apply(f, rule, m, &taken)
		next := w.act(f, rule.Action, &taken)
		if next.returns && !m.recalls {
			returned, returns, back = taken, true, back+next.back
		}
		switch {
		case m.recalls: // old clients are no share of the new ones
		case m.share < 1:
			p.share = p.share*(1-m.share) + next.on
		case next.continues:
			taken.share, taken.specific, taken.picked = next.on, p.specific, p.picked
			*p = taken
		default:
			if returns {
				*p, p.share = returned, back
			}
			return returns
		}
	}
	if f.at = 0; w.record != nil && f.own && f.job == translates && len(w.branches) == branches &&
		(f.role == dataplane.PerService || f.chain.Name == w.backend.DispatchChain()) {
		w.note(f, p, Step{})
	}
	p.share += back
	return true
}

// sequel is what follows an action. Some branch may go on with the next rule,
// and some may return from the chain; on and back are their shares.
type sequel struct {
	continues, returns bool
	on, back           float64
}

func goesOn(p *packet) sequel { return sequel{continues: true, on: p.share} }

// end takes a branch out of its base chain.
func (w *walker) end(f *frame, p *packet, verdict service.Verdicts) sequel {
	w.branches = append(w.branches, branch{packet: *p, verdict: verdict})
	b := &w.branches[len(w.branches)-1]
	switch {
	case verdict == service.Pass:
		if p.specific && f.job == filters && f.chain.Name == w.backend.HealthCheckChain() {
			w.healthPort = true
		}
	case f.job == translates: // whatever stops a packet on this path is no catch-all
		if b.specific = f.own; !f.own {
			b.takenBy = w.ref(f)
		}
	case p.translated != untranslated || w.probing:
		b.stoppedBy, b.unreachable = w.ref(f), w.refusal(f, p)
	case w.backend == dataplane.BackendIPVS && w.hasVirtualServer(p.Key):
		b.stoppedBy, b.specific, w.dispatched = w.ref(f), true, true
	}
	return sequel{}
}

// act carries out an action, and leaves in p the packet of a branch that continues or returns.
func (w *walker) act(f *frame, action ruleset.Action, p *packet) sequel {
	switch a := action.(type) {
	case ruleset.Verdict:
		return w.verdict(f, a, p)
	case ruleset.Jump:
		if !w.call(f, string(a), p) {
			return sequel{}
		}
	case ruleset.Goto:
		if !w.call(f, string(a), p) {
			return sequel{}
		}
		return sequel{returns: true, back: p.share}
	case ruleset.DNAT:
		if f.job == translates {
			return w.translate(f, *p, netip.AddrPort(a), 1)
		}
	case ruleset.DNATRange:
		if f.job == translates {
			return w.spread(f, a, p)
		}
	case ruleset.SNAT:
		if f.job == masquerades {
			if p.masquerade = otherProgram; f.own && !p.borrowedMark {
				p.masquerade = kubeProxy
			}
			return w.end(f, p, service.Pass)
		}
	case *ruleset.Balance:
		return w.balance(f, a, p)
	case *ruleset.Dispatch:
		return w.dispatch(f, a, p)
	case *ruleset.Pick:
		return w.pick(f, a, p)
	case ruleset.Opaque:
		if f.own {
			w.giveUp(f, a.What)
		}
	}
	return goesOn(p)
}

func (w *walker) verdict(f *frame, v ruleset.Verdict, p *packet) sequel {
	if v == ruleset.Accept || v == ruleset.Return && f.depth == 0 {
		w.noteBypass(f)
	}
	switch {
	case v == ruleset.Accept:
		return w.end(f, p, service.Pass)
	case v == ruleset.Return:
		return sequel{returns: true, back: p.share}
	case f.job == masquerades && !f.own: // a drop there is another program's filter rule
	case v == ruleset.Drop:
		return w.end(f, p, service.Drop)
	case v == ruleset.Reject:
		return w.end(f, p, service.Reject)
	}
	return goesOn(p)
}

// noteBypass notes another program's rule that ends a NAT chain ahead of the jump to kube-proxy's.
func (w *walker) noteBypass(f *frame) {
	if f.own || w.enteredOwn || w.natPreventedBy != nil || !w.ownership.Uses(f.table.ID) {
		return
	}
	// Without that jump a restart would help, since kube-proxy puts a missing one first.
	for _, s := range w.entries[f.hook] {
		if s.table == f.table.ID && s.job == f.job && w.jumpsTo(&s.frame, func(c callee) bool { return c.own }) {
			w.natPreventedBy = w.ref(f)
		}
	}
}

// jumpsTo reports whether a chain has a jump to one that passes a test.
func (w *walker) jumpsTo(f *frame, test func(callee) bool) bool {
	w.depend(orderDep(f.table.ID, f.chain.Name))
	return slices.ContainsFunc(w.indexOf(f.table.ID, f.chain, forProxy).targets, func(name string) bool {
		return test(w.callee(f.table, name))
	})
}

func (w *walker) dispatch(f *frame, a *ruleset.Dispatch, p *packet) sequel {
	e, judged := w.find(f, a.Lookup, p)
	if !judged && f.own {
		w.giveUp(f, "a lookup in a map")
	}
	if e == nil {
		return goesOn(p)
	}
	if f.own && slices.Contains(a.Fields, ruleset.FieldPort) && p.translated == untranslated {
		p.specific, w.dispatched = true, true
	}
	if p.translated != untranslated {
		p.picked |= pickedByFields(a.Fields)
	}
	w.note(f, p, Step{Action: e.Action, Lookup: a.Lookup, Element: e})
	return w.act(f, e.Action, p)
}

func (w *walker) pick(f *frame, a *ruleset.Pick, p *packet) (next sequel) {
	before, taken, left := *p, *p, a.Modulus
	follow := func(e *ruleset.Element, numbers uint32) {
		left -= numbers
		taken = before
		taken.share *= float64(numbers) / float64(a.Modulus)
		w.note(f, &taken, Step{Action: e.Action, Lookup: a.Lookup, Element: e})
		s := w.act(f, e.Action, &taken)
		if !next.continues && (s.continues || s.returns) {
			*p = taken
		}
		next = sequel{next.continues || s.continues, next.returns || s.returns, next.on + s.on, next.back + s.back}
	}
	if a.Fields != nil {
		for _, e := range w.sharedChoices(f, a, p) {
			follow(e, 1)
		}
	} else if set := w.wholeSet(f, a.Set); set != nil {
		for e, numbers := range a.Choices(set) {
			follow(e, numbers)
		}
	}
	if left > 0 || a.Modulus == 0 {
		*p = before
		next.continues, next.on = true, next.on+before.share*float64(left)/float64(max(a.Modulus, 1))
	}
	return next
}
