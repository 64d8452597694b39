package trace

import (
	"cmp"
	"slices"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/ruleset"
)

// match is how a rule applies to a packet.
type match struct {
	// share is the part of new connections that it takes.
	share float64
	// recalls is set when it takes only clients that an affinity list remembers.
	recalls bool
	// specific is set when it is for one port.
	specific bool
	// assumed names a test that could not be judged.
	assumed string
}

// matches tests a rule on the way of kube-proxy's rules.
func (w *walker) matches(f *frame, rule *ruleset.Rule, p *packet) match {
	// A jump into kube-proxy's chains is judged as strictly as they are, unless it only borrows their mark.
	strict := f.own
	if name, jumps := ruleset.Target(rule.Action); jumps && !strict {
		strict = w.callee(f.table, name).own && !w.borrowsMark(f, rule)
	}
	if !strict && (f.job == filters || w.alone) || strict && w.marksOneClient(f, rule, p) {
		return match{}
	}
	m, tests := match{share: 1}, len(w.tests)
	for _, term := range rule.Terms {
		a := yes
		switch t := term.(type) {
		case ruleset.Chance:
			if m.share *= float64(t.Share); !strict {
				a = unjudged
			}
		case ruleset.Recall:
			if m.recalls = strict; !strict || w.record != nil {
				a = unjudged
			}
		case ruleset.PortIn:
			m.specific = m.specific || t.From == t.To && !t.Not
			a = w.test(f, strict, term, p)
		default:
			a = w.test(f, strict, term, p)
		}
		if a == no {
			if !testsSource(term) { // then the source made no difference
				w.tests = w.tests[:tests]
			}
			return match{}
		}
		if a == unjudged {
			m.assumed = cmp.Or(m.assumed, nameOf(term))
		}
	}
	switch {
	case m.assumed == "", !strict && exempts(f, rule.Action):
		return m
	case strict && !m.recalls && !w.harmless(f, rule) && (f.own || w.mayBeTheHook(f, rule)):
		w.giveUp(f, m.assumed)
	}
	w.noteSkipped(f, p, rule, m.assumed)
	return match{}
}

// borrowsMark reports whether another program's rule has kube-proxy's rules masquerade its traffic, as VPNs' do.
func (w *walker) borrowsMark(f *frame, rule *ruleset.Rule) bool {
	name, jumps := ruleset.Target(rule.Action)
	return jumps && !f.own && f.job != filters && !dataplane.IsHookedInNAT(name) &&
		w.callee(f.table, name).own && w.onlyMarks(f, rule.Action)
}

// mayBeTheHook reports whether a jump into kube-proxy's chains may be the one that they depend on. Any other is another
// program's, and like its other rules is assumed not to take the traffic where it can't be judged.
func (w *walker) mayBeTheHook(f *frame, rule *ruleset.Rule) bool {
	name, _ := ruleset.Target(rule.Action)
	if f.chain.Base == nil || f.job != filters && !dataplane.IsHookedInNAT(name) {
		return false
	}
	w.depend(orderDep(f.table.ID, f.chain.Name))
	conditional := func(term ruleset.Term) bool {
		switch term.(type) {
		case ruleset.Comment, ruleset.StateIn:
			return false
		}
		return true
	}
	return !slices.ContainsFunc(f.chain.Rules, func(r ruleset.Rule) bool {
		return r.Action == rule.Action && !slices.ContainsFunc(r.Terms, conditional)
	})
}

// apply carries out the terms of a matching rule that change the packet.
func (w *walker) apply(f *frame, rule *ruleset.Rule, m match, p *packet) {
	changes := false
	for _, term := range rule.Terms {
		switch t := term.(type) {
		case ruleset.SetMark:
			w.setMark(f, t, p)
			changes = true
		case ruleset.Assign:
			p.unknown = ^uint32(0)
		case ruleset.Remember:
			p.remembered, changes = sticky{t.List, t.For}, true
		case ruleset.Recall:
			if p.recalled = (sticky{t.List, t.Within}); t.Within == 0 {
				if set := w.wholeSet(f, ruleset.SetRef{Name: t.List}); set != nil {
					p.recalled.timeout = set.Timeout
				}
			}
		}
	}
	if f.job == filters && f.own && p.translated != untranslated {
		p.picked |= pickedByTerms(rule.Terms)
	}
	p.borrowedMark = p.borrowedMark || w.borrowsMark(f, rule)
	if m.specific && f.own && p.translated == untranslated && !w.onlyMarks(f, rule.Action) {
		p.specific, w.dispatched = true, true
	}
	switch rule.Action.(type) {
	case *ruleset.Dispatch, *ruleset.Pick: // the step is noted with its element
	default:
		if rule.Action != nil || changes {
			w.note(f, p, Step{Action: rule.Action, Assumed: m.assumed})
		}
	}
}

// setMark applies a change, and notes another program's rule that wipes kube-proxy's request for masquerading.
func (w *walker) setMark(f *frame, t ruleset.SetMark, p *packet) {
	asking := p.mark & p.asked
	if p.setMark(t, f.own); !f.own && asking&^p.mark != 0 && w.natPreventedBy == nil {
		w.natPreventedBy = w.ref(f)
	}
}

// marksOneClient reports whether a rule only marks the packets of one address, as an endpoint's rule
// for hairpins does. That address is not traced apart: p notes what it would be marked with.
func (w *walker) marksOneClient(f *frame, rule *ruleset.Rule, p *packet) bool {
	if w.exact || len(rule.Terms) == 0 {
		return false
	}
	i := slices.IndexFunc(rule.Terms, testsSource)
	if i < 0 {
		return false
	}
	t, ok := rule.Terms[i].(ruleset.AddrIn)
	if !ok || t.Not || !t.Prefix().IsSingleIP() || !w.onlyMarks(f, rule.Action) {
		return false
	}
	if p.asked != 0 || w.record != nil {
		return true
	}
	self := *p
	self.Src, w.exact = t.Prefix().Addr(), true
	if m := w.matches(f, rule, &self); m.share == 1 {
		w.apply(f, rule, m, &self)
		w.act(f, rule.Action, &self)
		p.self, p.selfMark = self.Src, self.asked
	}
	w.exact = false
	return true
}

func testsSource(term ruleset.Term) bool {
	switch t := term.(type) {
	case ruleset.AddrIn:
		return t.Side == ruleset.Src
	case ruleset.AddrBetween:
		return t.Side == ruleset.Src
	case *ruleset.InSet:
		return slices.Contains(t.Fields, ruleset.FieldSrc)
	case ruleset.InIPSet:
		return t.Sources != 0
	}
	return false
}

// exempts reports whether another program's rule takes packets out of the way of
// its later rules. If it can't be judged then neither can those, so it is taken to match.
func exempts(f *frame, action ruleset.Action) bool {
	sharedTable := dataplane.BackendOf(f.table.ID) != dataplane.BackendNone
	return action == ruleset.Return && (!sharedTable || f.chain.Base == nil) || action == ruleset.Accept && !sharedTable
}

// harmless reports whether it makes no difference if a rule matches.
func (w *walker) harmless(f *frame, rule *ruleset.Rule) bool {
	return rule.Action == nil && f.own && !slices.ContainsFunc(rule.Terms, func(term ruleset.Term) bool {
		_, marks := term.(ruleset.SetMark)
		return marks
	})
}

// onlyMarks reports whether an action leaves the packet to the next rule.
func (w *walker) onlyMarks(f *frame, action ruleset.Action) bool {
	name, ok := action.(ruleset.Jump)
	if !ok {
		return action == nil
	}
	c := w.callee(f.table, string(name))
	if c.own && c.role != dataplane.PerService {
		w.depend(c.orderDep)
	}
	return c.onlyMarks
}
