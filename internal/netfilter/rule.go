package netfilter

import (
	"go4.org/netipx"

	"proxyhealth_exporter/internal/node/ruleset"
)

// Uncertainty is a maybe, as [Question.Assume] sees it. It lasts only as long as that call.
type Uncertainty struct {
	// Frame is the chain that the packet is in. Position counts its rules from 1, and is 0 for the order of chains.
	*Frame
	Position int32
	// Test is an [ruleset.Opaque] for an action that isn't known, and an [ruleset.InSet] for a lookup in a map.
	Test   ruleset.Term
	Packet *Packet

	tester *tester
}

// Among repeats the test for other clients.
func (u *Uncertainty) Among(clients *netipx.IPSet) Answer {
	t := u.tester
	all := t.clients
	t.clients = clients
	defer func() { t.clients = all }()
	return t.test(u.Test)
}

// ForExample repeats the test for the packet as it is written: from the example of the
// question's clients, by the interfaces that it names, and with no unknown bit of its mark set.
func (u *Uncertainty) ForExample() Answer {
	u.tester.example = true
	defer func() { u.tester.example = false }()
	return u.tester.test(u.Test)
}

// ask returns what the question makes of a maybe.
func (in *interpreter) ask(f *Frame, position int32, test ruleset.Term) Answer {
	if in.assume == nil {
		return Maybe
	}
	in.uncertainty = Uncertainty{Frame: f, Position: position, Test: test, Packet: in.packet, tester: &in.tester}
	return in.assume(&in.uncertainty)
}

// conditions is what a rule's tests have left open, since its start or its last change to the packet.
// They only count once the rule does something, so a maybe in a rule that a later test fails costs nothing.
type conditions struct {
	maybes []ruleset.Term
	// ordinary is a test that only an ordinary client passes, or with fails, that only such a client fails.
	ordinary ruleset.Term
	fails    bool
	share    float64
}

// runRule takes one fork through a rule. What goes on to the next rule is added to l.next.
func (in *interpreter) runRule(l *level, b *branch, position int32) {
	rule := &l.Chain.Rules[position-1]
	in.packet.labels = b.labels
	open := conditions{maybes: l.maybes[:0], share: 1}
	// step is the rule's own on b's path, once it has one.
	var step StepIndex
	for _, term := range rule.Terms {
		in.ordinary, in.acts = false, false
		switch answer := in.test(term); {
		case answer == Maybe:
			open.maybes = append(open.maybes, term)
		case in.ordinary && !open.fails:
			open.ordinary, open.fails = term, answer == No
		case answer == No && !in.ordinary:
			l.next = in.add(l.next, b)
			return
		}
		if !in.acts {
			continue
		}
		if chance, random := term.(ruleset.Chance); random {
			open.share *= float64(chance.Share)
			continue
		}
		found := in.found
		if !in.settle(l, b, position, &open, &step) {
			return
		}
		in.change(term, found)
		b.labels = in.packet.labels
		in.Steps[step].Mark = b.Mark.Value
	}
	switch {
	case rule.Action == nil:
		l.next = in.add(l.next, b)
	case in.settle(l, b, position, &open, &step):
		in.act(l, b, position, rule.Action)
	}
}

// settle sends the forks that fail the open conditions on to the next rule. It reports whether b passes them.
func (in *interpreter) settle(l *level, b *branch, position int32, open *conditions, step *StepIndex) bool {
	var guess ruleset.Term
	for _, term := range open.maybes {
		switch in.ask(&l.Frame, position, term) {
		case No:
			l.next = in.add(l.next, b)
			return false
		case Maybe:
			guess = term
		case Yes:
		}
	}
	action := l.Chain.Rules[position-1].Action
	skip := func(basis Basis, test ruleset.Term, fork int32) {
		missed := *b
		s := in.noteRule(l, &missed, position)
		s.Action, s.Basis, s.Test, s.fork, s.Skipped = action, basis, test, fork, true
		l.next = in.add(l.next, &missed)
	}
	if open.fails {
		skip(OrdinaryClient, open.ordinary, 0)
		return false
	}
	if open.share < 1 {
		taken := in.draw(&b.path, open.share, l.Chain.Rules[position-1].Sum)
		l.next = in.add(l.next, b)
		if b.path, *step = taken, 0; !in.follows(l, b) {
			return false
		}
	}
	var fork int32
	if guess != nil {
		fork = in.newFork()
		skip(Guess, guess, fork)
		_, recalls := guess.(ruleset.Recall)
		b.returning = b.returning || recalls && in.returning
		b.guesses++
		in.packet.labels, *step = b.labels, 0
	}
	if *step == 0 {
		in.noteRule(l, b, position).Action = action
		*step = b.last
	}
	switch s := &in.Steps[*step]; {
	case guess != nil:
		s.Basis, s.Test, s.fork = Guess, guess, fork
	case open.ordinary != nil && s.Basis == Known:
		s.Basis, s.Test = OrdinaryClient, open.ordinary
	}
	open.maybes, open.ordinary, open.share = open.maybes[:0], nil, 1
	return true
}

// change applies a term to the packet. found is what a map holds for it, or nil if that isn't certain.
func (in *interpreter) change(term ruleset.Term, found *ruleset.Element) {
	p := in.packet
	switch t := term.(type) {
	case ruleset.SetMark:
		p.Mark = p.Mark.and(t.Keep).xor(Bits{Value: t.Flip})
	case ruleset.Assign:
		if from, has := in.number(t.From); has {
			in.assign(t.To, t.Keep, from.bits().and(t.Take).xor(Bits{Value: t.Flip}))
		}
	case *ruleset.AssignFromMap:
		value := unknownBits()
		if found != nil {
			if word, ok := found.Word(); ok {
				value = Bits{Value: word}
			}
		}
		in.assign(t.To, 0, value)
	case ruleset.Remember:
		in.remember(t.List, t.ByDst, false)
	case ruleset.Recall:
		in.remember(t.List, t.ByDst, t.Remove)
	case ruleset.Track:
		p.track(t)
	}
}

func (in *interpreter) assign(to ruleset.Field, keep uint32, value Bits) {
	switch p := in.packet; {
	case to == ruleset.FieldMark:
		p.Mark = p.Mark.and(keep).xor(value)
	case p.tracking == tracked:
		p.connMark = p.connMark.and(keep).xor(value)
	}
}
