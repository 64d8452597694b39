package trace

import (
	"cmp"
	"slices"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/ruleset"
)

// Other programs' filter rules are screened, not walked: the only question is whether they certainly stop a
// packet. So a rule that may accept it ends the search, and one that only may drop it is passed over.

// powers is what the rules that a base chain leads to can do. A stage with none is skipped.
type powers struct {
	// drops is set when some rule, or the policy, may stop a whole origin.
	drops bool
	// sets holds the bits of the mark that some rule may certainly change, and blurs those that it may leave unknown.
	sets, blurs uint32
}

func (p *powers) add(q powers) {
	p.drops, p.sets, p.blurs = p.drops || q.drops, p.sets|q.sets, p.blurs|q.blurs
}

func (t *Tracer) powersOf(table *ruleset.Table, base *ruleset.Chain) powers {
	all := powers{drops: base.Base.Drops}
	seen := map[string]bool{base.Name: true}
	for pending := []*ruleset.Chain{base}; len(pending) > 0; pending = pending[1:] {
		x := t.indexOf(table.ID, pending[0], forFirewall)
		all.add(x.powers)
		for _, name := range x.targets {
			if c := table.Chains.Get(name); c != nil && !seen[name] {
				seen[name], pending = true, append(pending, c)
			}
		}
	}
	return all
}

// screening is one packet's way through one base chain.
type screening struct {
	*walker
	p packet
	// acceptor names the chain in which kube-proxy accepts this packet, if any, and met tells that it was run.
	acceptor string
	met      bool
	// stopped is the certain drop, and byProxy tells that it is in one of kube-proxy's chains.
	stopped *block
	byProxy bool
	// blurred is set when the rest of the packet's way could not be followed.
	blurred bool
}

// doubt is what the jumps so far make of a drop.
type doubt struct {
	// unsure is set when the packet may not be here at all, and singled when a rule picked it by an address.
	unsure, singled bool
}

// screen runs a filter stage for what other programs' rules do. It reports whether the branch goes on.
func (w *walker) screen(s *entry, b *branch) bool {
	// Only a packet that is on its way to a server can be blocked, and the contract is for two hooks.
	judged := (s.base.Hook == ruleset.Forward || s.base.Hook == ruleset.Input) && w.hasClients() &&
		(b.translated != untranslated || w.probing || w.backend == dataplane.BackendIPVS)
	needed := judged && s.drops || s.sets != 0 && (w.firewalled || s.sets&b.asked != 0)
	if w.record == nil && (!needed || b.block != nil) {
		b.unknown |= s.sets | s.blurs
		return true
	}
	run := screening{walker: w, p: b.packet, acceptor: w.acceptorOf(s, &b.packet)}
	f := s.frame
	if run.chain(&f, doubt{}) && s.base.Drops {
		f.at = 0
		run.stop(&f, service.Drop, doubt{}, Step{Action: ruleset.Drop})
	}
	if b.packet = run.p; run.blurred {
		b.unknown |= s.sets | s.blurs
	}
	switch stop := run.stopped; {
	case stop == nil || w.record == nil && !judged:
	case run.byProxy || !stop.policy && judged && run.wouldAccept(&f):
		b.verdict, b.stoppedBy = stop.verdict, &stop.Rule
		return false
	case b.block == nil:
		stop.policy, b.block = stop.policy || !judged, stop
	}
	return true
}

// acceptorOf names the chain of kube-proxy's whose job it is to accept a packet at a stage, or returns "".
func (w *walker) acceptorOf(s *entry, p *packet) string {
	switch {
	case !s.shared || s.table.Name != dataplane.FilterTable:
	case s.base.Hook == ruleset.Forward && (p.reply || p.mark&p.asked != 0):
		return dataplane.ForwardChain
	case s.base.Hook == ruleset.Input && w.probing:
		return w.backend.HealthCheckChain()
	}
	return ""
}

// wouldAccept reports whether the stopped packet would have passed, had kube-proxy's own rules been whole.
// kube-proxy puts a missing jump first, but leaves one that has been pushed down where it is.
func (s *screening) wouldAccept(base *frame) bool {
	isAcceptor := func(c callee) bool { return c.name == s.acceptor }
	return s.acceptor != "" && (s.met || !s.jumpsTo(base, isAcceptor))
}

// chain reports whether the packet comes back from a chain. If not, it passes unless s.stopped is set.
func (s *screening) chain(f *frame, d doubt) (returns bool) {
	s.depend(firewallDep(f.table.ID, f.chain.Name))
	x := s.indexOf(f.table.ID, f.chain, forFirewall)
	for rules := s.screened(f, x, &s.p); rules.next(f); {
		if s.steps++; s.steps > maxSteps || f.depth > maxDepth {
			s.blurred = true
			return false
		}
		rule, followed := &f.chain.Rules[f.at-1], !x.unfollowed[int32(f.at-1)]
		step, here, matches := s.matches(f, rule, followed, d)
		if !matches {
			continue
		}
		name, jumps := ruleset.Target(step.Action)
		switch {
		case step.Action == ruleset.Drop:
			if s.stop(f, service.Drop, here, step) {
				return false
			}
			continue
		case step.Action == ruleset.Reject:
			if s.stop(f, service.Reject, here, step) {
				return false
			}
			continue
		case step.Action == nil || step.Action == ruleset.Continue:
			continue
		case jumps && followed:
			if s.note(f, &s.p, step); !s.call(f, name, here) {
				return false
			}
		case step.Action == ruleset.Return:
			s.note(f, &s.p, step)
		default: // an accept, a queue, or a chain that isn't looked into
			if step.Action != ruleset.Accept {
				step.Assumed = cmp.Or(step.Assumed, "what the rule leads to")
			}
			s.note(f, &s.p, step)
			s.blurred = s.blurred || here.unsure || step.Action != ruleset.Accept
			return false
		}
		if _, comesBack := step.Action.(ruleset.Jump); !comesBack {
			if step.Assumed == "" {
				return true
			}
			d.unsure = true // it may have left the chain
		}
	}
	return true
}

func (s *screening) call(from *frame, name string, d doubt) (returns bool) {
	f := *from
	f.chain, f.depth, f.role = from.table.Chains.Get(name), from.depth+1, dataplane.RoleOf(from.table.ID, name)
	f.own = s.ownership.Owns(f.table.ID, name, f.role)
	s.met = s.met || name == s.acceptor && !d.unsure
	if f.chain == nil {
		s.depend(firewallDep(f.table.ID, name))
		s.blurred = true
		return false
	}
	return s.chain(&f, d)
}

// matches tests a rule and applies its marks. The step holds its action, with a map's looked up.
func (s *screening) matches(f *frame, rule *ruleset.Rule, followed bool, d doubt) (step Step, _ doubt, ok bool) {
	for _, term := range rule.Terms {
		a := unjudged
		if in, isSet := term.(*ruleset.InSet); !isSet || followed || in.Set.Inline != nil {
			a = s.test(f, f.own, term, &s.p)
		}
		if a == no {
			return step, d, false
		}
		if a == unjudged {
			step.Assumed = cmp.Or(step.Assumed, nameOf(term))
		}
		d.singled = d.singled || s.singlesOut(term)
	}
	step.Action = rule.Action
	if m, isMap := rule.Action.(*ruleset.Dispatch); isMap && (followed || m.Set.Inline != nil) {
		e, judged := s.find(f, m.Lookup, &s.p)
		if judged && e == nil {
			return step, d, false
		}
		if judged {
			step.Action, step.Lookup, step.Element, d.singled = e.Action, m.Lookup, e, d.singled || m.ByAddress()
		}
	}
	d.unsure = d.unsure || step.Assumed != ""
	for _, term := range rule.Terms {
		switch t := term.(type) {
		case ruleset.Assign:
			s.p.unknown = ^uint32(0)
		case ruleset.SetMark:
			if d.unsure || d.singled {
				s.p.unknown |= changedBits(t)
			} else if s.setMark(f, t, &s.p); step.Action == nil {
				s.note(f, &s.p, step)
			}
		}
	}
	return step, d, true
}

// stop reports whether a drop is certain, and counts.
func (s *screening) stop(f *frame, verdict service.Verdicts, d doubt, step Step) bool {
	switch {
	case d.unsure:
		step.Assumed, step.Skipped = cmp.Or(step.Assumed, "an earlier rule"), true
		s.note(f, &s.p, step)
		return false
	case f.role != dataplane.Foreign && !f.own, s.record == nil && (f.own || d.singled):
		return false // kube-proxy's own drops are walked
	}
	s.note(f, &s.p, step)
	s.byProxy = f.own
	s.stopped = &block{
		service.Block{Cause: service.CauseFirewall, Rule: *s.ref(f), Reply: s.p.reply}, verdict, d.singled,
	}
	return true
}

// singlesOut reports whether a test picks some pods, Services or clients by their address.
func (t *Tracer) singlesOut(term ruleset.Term) bool {
	switch term := term.(type) {
	case ruleset.AddrIn:
		return !term.Not && !t.coversPods(netipx.RangeOfPrefix(term.Prefix()))
	case ruleset.AddrBetween:
		return !term.Not && !t.coversPods(netipx.IPRangeFrom(term.From, term.To))
	case *ruleset.InSet:
		return !term.Not && term.ByAddress()
	}
	return false
}

func changedBits(t ruleset.SetMark) uint32 { return ^t.Keep | t.Flip }

// neverJudged reports whether a test in another program's rule is unjudged for every packet.
func neverJudged(term ruleset.Term) bool {
	switch term.(type) {
	case ruleset.Opaque, ruleset.InIPSet, ruleset.FromBridge, ruleset.Chance, ruleset.Recall:
		return true
	}
	return false
}

// weigh returns what a filter rule can do, and whether screening needs to look at it at all.
func (t *Tracer) weigh(r *ruleset.Rule, proxyChain, followed bool) (can powers, matters bool) {
	states := func(term ruleset.Term) bool {
		s, ok := term.(ruleset.StateIn)
		return term == ruleset.Term(ruleset.Never{}) || ok && s == ruleset.StateIn{}
	}
	if slices.ContainsFunc(r.Terms, states) {
		return can, false
	}
	certain := !slices.ContainsFunc(r.Terms, neverJudged) && !slices.ContainsFunc(r.Terms, t.singlesOut)
	for _, term := range r.Terms {
		switch m, sets := term.(ruleset.SetMark); {
		case sets && certain:
			can.sets |= changedBits(m)
		case sets:
			can.blurs |= changedBits(m)
		case term == ruleset.Term(ruleset.LoseMark()):
			can.blurs = ^uint32(0)
		}
	}
	switch r.Action.(type) {
	case nil:
		return can, can != powers{}
	case ruleset.Verdict:
		if r.Action == ruleset.Drop || r.Action == ruleset.Reject {
			can.drops = certain && !proxyChain
			return can, can != powers{}
		}
	case ruleset.Jump, ruleset.Goto:
		if !followed {
			can.blurs = ^uint32(0)
		}
	case *ruleset.Dispatch: // its elements can change without the rule
		can.drops, can.blurs = followed, ^uint32(0)
	default:
		can.blurs = ^uint32(0)
	}
	return can, true
}
