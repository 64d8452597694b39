package netfilter

import (
	"slices"

	"proxyhealth_exporter/internal/node/ruleset"
)

const (
	// maxDepth is far above the 16 nested jumps that nf_tables allows. Dumps in files can hold a loop.
	maxDepth = 64
	// maxLive is how many forks may be in one chain before their marks are merged.
	maxLive = 32
	// worthKeeping is the work from which a chain's outcome is kept for the next jump to it.
	worthKeeping = 64
)

// interpreter runs one base chain at a time for one packet.
type interpreter struct {
	tester
	*record
	assume func(*Uncertainty) Answer
	// translated is copied to each step.
	translated bool
	part       part

	levels [maxDepth]level
	exits  []exit
	// kept holds what chains did with the packet. Without it, chains that each
	// jump twice to the next would take time that doubles with each.
	kept        map[visit]*outcome
	listings    map[listing]*listing
	uncertainty Uncertainty
}

// branch is one fork of the packet within a chain.
type branch struct {
	labels
	path
}

// exit is a fork that has left the base chain.
type exit struct {
	// action is nil for an accept. Otherwise it is Drop, Reject, a DNAT, an SNAT, or an Opaque for an unknown fate.
	action ruleset.Action
	// rule is set for those that end the connection, so that each has a fate of its own.
	rule *ruleset.Rule
	branch
}

// level is a chain that is being run.
type level struct {
	Frame
	caller StepIndex
	// firstExit is where this chain's exits start.
	firstExit int
	// live holds the forks at the current rule, next those at the next, and returned those that have left the chain.
	live, next, returned []branch
	// maybes is room for those of the current rule.
	maybes [4]ruleset.Term
}

// run takes a packet through a base chain. The exits last until the next call.
func (in *interpreter) run(base BaseChain, p *Packet, from path) []exit {
	in.packet, in.table, in.hook, in.exits = p, base.Table, base.Chain.Base.Hook, in.exits[:0]
	clear(in.kept)
	before, l := p.labels, &in.levels[0]
	l.Frame = Frame{Table: base.Table, Chain: base.Chain, Base: base.Chain.Base, Room: l.Room}
	in.source.Open(&l.Frame, nil, base.Chain.Name, p)
	in.runChain(l, branch{p.labels, from}, 0)
	for _, b := range l.returned {
		if l.Base.Drops && !l.IgnorePolicy {
			in.noteRule(l, &b, 0).Action = ruleset.Drop
			in.exit(l, exit{action: ruleset.Drop, branch: b})
		} else {
			in.exit(l, exit{branch: b})
		}
	}
	p.labels = before
	return in.exits
}

// runChain leaves in l.returned the forks that come back from a chain.
func (in *interpreter) runChain(l *level, b branch, caller StepIndex) {
	l.caller, l.firstExit = caller, len(in.exits)
	l.live, l.returned = append(l.live[:0], b), l.returned[:0]
	rules := len(l.Chain.Rules)
	if l.Only != nil {
		rules = len(l.Only)
	}
	for i := 0; i < rules && len(l.live) > 0; i++ {
		position := int32(i + 1)
		if l.Only != nil {
			position = l.Only[i] + 1
		}
		l.next = l.next[:0]
		for j := range l.live {
			if in.spend(1) {
				in.runRule(l, &l.live[j], position)
			} else {
				in.giveUp(l, l.live[j], 0, "too many rules to follow")
			}
		}
		l.live, l.next = in.narrow(l.next), l.live
	}
	for _, b := range l.live {
		if l.Base.NAT && l.Depth > 0 {
			in.noteRule(l, &b, 0)
		}
		l.returned = in.add(l.returned, &b)
	}
	l.returned = in.narrow(l.returned)
}

// add puts a fork on a list, or joins it with its like.
func (in *interpreter) add(list []branch, b *branch) []branch {
	for i := range list {
		if list[i].labels == b.labels {
			in.join(&list[i].path, b.path)
			return list
		}
	}
	return append(list, *b)
}

// narrow merges forks that have grown too many. The bits of their marks that differ become unknown.
func (in *interpreter) narrow(list []branch) []branch {
	if len(list) <= maxLive {
		return list
	}
	mark, connMark, lists := list[0].Mark, list[0].connMark, list[0].lists
	for i := range list {
		if list[i].lists != lists {
			lists = in.shared(listing{lost: true})
		}
		mark, connMark = mark.either(list[i].Mark), connMark.either(list[i].connMark)
	}
	merged := list[:0]
	for _, b := range list {
		b.Mark, b.connMark, b.lists = mark, connMark, lists
		merged = in.add(merged, &b)
	}
	return merged
}

// exit takes a fork out of the base chain.
func (in *interpreter) exit(l *level, e exit) {
	for i := max(l.firstExit, len(in.exits)-joinWindow); i < len(in.exits); i++ {
		if other := &in.exits[i]; other.rule == e.rule && other.action == e.action && other.labels == e.labels {
			in.join(&other.path, e.path)
			return
		}
	}
	in.exits = append(in.exits, e)
}

// giveUp ends a fork that can't be followed.
func (in *interpreter) giveUp(l *level, b branch, position int32, what string) {
	s := in.noteRule(l, &b, position)
	s.Basis, s.Test = Guess, ruleset.Opaque{What: what}
	in.exit(l, exit{action: ruleset.Opaque{}, branch: b})
}

// visit is a jump to a chain. Within one base chain, nothing else about the packet can differ.
type visit struct {
	chain  *ruleset.Chain
	label  uint8
	labels labels
}

// outcome is what a chain did with one fork.
type outcome struct {
	exits    []exit
	returned []branch
	// guess is the first guess within the chain, or zero.
	guess StepIndex
}

// call runs the chain that a rule jumps to, and returns the forks that come back. They last until the next call.
func (in *interpreter) call(from *level, b branch, position int32, name string) []branch {
	if from.Depth+1 == maxDepth {
		in.giveUp(from, b, 0, "a loop of jumps")
		in.spent = true
		return nil
	}
	l := &in.levels[from.Depth+1]
	l.Frame = Frame{Table: from.Table, Base: from.Base, Depth: from.Depth + 1, Room: l.Room}
	if !in.source.Open(&l.Frame, &from.Frame, name, in.packet) {
		return in.guessChain(from, b, position)
	}
	if len(in.kept) > 0 {
		if o := in.kept[visit{l.Chain, l.Label, b.labels}]; o != nil {
			return in.repeat(from, l, b, o)
		}
	}
	work, draws, forks, steps := in.Work, in.draws, in.forks, len(in.Steps)
	in.runChain(l, b, b.last)
	if len(in.exits) == l.firstExit && len(l.returned) == 1 { // its random choices have all joined again
		in.draws = draws
	}
	if in.Work-work > worthKeeping && in.draws == draws {
		in.keep(l, visit{l.Chain, l.Label, b.labels}, steps)
	}
	if in.forks != forks { // the chain's exits may be like earlier ones
		own := in.exits[l.firstExit:]
		in.exits = in.exits[:l.firstExit]
		for _, e := range own {
			in.exit(from, e)
		}
	}
	return l.returned
}

func (in *interpreter) keep(l *level, v visit, firstStep int) {
	o := &outcome{exits: slices.Clone(in.exits[l.firstExit:]), returned: slices.Clone(l.returned)}
	if at := slices.IndexFunc(in.Steps[firstStep:], func(s Step) bool { return s.fork != 0 }); at >= 0 {
		o.guess = StepIndex(firstStep + at)
	}
	if in.kept == nil {
		in.kept = map[visit]*outcome{}
	}
	in.kept[v] = o
}

// repeat gives a fork the outcome that a chain had before. Of the steps in there it gets the first guess, and the last.
func (in *interpreter) repeat(from, l *level, b branch, o *outcome) []branch {
	var fork int32
	if len(o.exits)+len(o.returned) > 1 {
		fork = in.newFork()
	}
	copyStep := func(p *path, of StepIndex, fork int32) {
		for in.Steps[of].IsJoin() {
			of = in.Steps[of].Before
		}
		s := in.Steps[of]
		s.Before, s.Share, s.fork = p.last, p.share, fork
		*in.note(p) = s
	}
	way := func(was branch) branch {
		in.spend(1)
		next := branch{was.labels, b.path}
		if fork != 0 {
			copyStep(&next.path, o.guess, fork)
			next.guesses = max(next.guesses, was.guesses)
		}
		return next
	}
	for _, e := range o.exits {
		last := e.last
		e.branch = way(e.branch)
		copyStep(&e.path, last, 0)
		in.exit(from, e)
	}
	l.returned = l.returned[:0]
	for _, returned := range o.returned {
		l.returned = append(l.returned, way(returned))
	}
	return l.returned
}

// guessChain follows all that a chain which isn't known could do.
func (in *interpreter) guessChain(from *level, b branch, position int32) []branch {
	what := ruleset.Opaque{What: "a chain that was not read"}
	if from.Base.NAT {
		in.giveUp(from, b, position, what.What)
		return nil
	}
	fork := in.newFork()
	b.Mark, b.connMark, b.lists = unknownBits(), unknownBits(), in.shared(listing{lost: true})
	in.guessVerdicts(from, b, position, what, fork)
	s := in.noteRule(from, &b, position)
	s.Basis, s.Test, s.fork, s.Skipped = Guess, what, fork, true
	l := &in.levels[from.Depth+1]
	l.returned = append(l.returned[:0], b)
	return l.returned
}

// guessVerdicts has a rule both accept and drop a fork.
func (in *interpreter) guessVerdicts(l *level, b branch, position int32, what ruleset.Term, fork int32) {
	for _, verdict := range []ruleset.Action{ruleset.Accept, ruleset.Drop} {
		way := b
		way.guesses++
		s := in.noteRule(l, &way, position)
		s.Action, s.Basis, s.Test, s.fork = verdict, Guess, what, fork
		in.act(l, &way, position, verdict)
	}
}

// noteRule adds a rule, or at position 0 the chain's end, to a fork's path.
func (in *interpreter) noteRule(l *level, b *branch, position int32) *Step {
	s := in.note(&b.path)
	s.Table, s.Chain, s.Position, s.Caller, s.Label = l.Table, l.Chain, position, l.caller, l.Label
	s.Hook, s.NAT, s.Translated = l.Base.Hook, l.Base.NAT, in.translated
	s.Role, s.Outer = in.packet.Role, in.packet.Tunnel != nil
	s.MarkBefore, s.Mark = b.Mark.Value, b.Mark.Value
	return s
}
