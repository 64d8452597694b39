package netfilter

import (
	"iter"
	"slices"
)

// A Service with 5,000 endpoints would have an evaluation hold 10,000 forks and their steps, which is 25 MiB.
// So a connection can be evaluated several times, each time for only some of the ways of its random choice.
// The forks that take no such way are the same each time, so the ways are met in the same order.

const waysPerPart = 256

// part is which of the ways an evaluation follows. The zero value stands for all.
type part struct {
	// from and to bound the ways, as met counts them.
	from, to, met int
}

// EvaluateInParts yields results that together hold every fate once. Each lasts until the next. It splits a fork's
// first random choice in a chain that has [Frame.Splits]. [Question.Until] may see a fate more than once.
func (e *Evaluator) EvaluateInParts(q Question) iter.Seq[*Result] {
	return func(yield func(*Result) bool) {
		defer e.shrink()
		w := &e.walk
		for from, work := 0, maxWork; ; from += waysPerPart {
			r := e.evaluate(q, part{from: from, to: from + waysPerPart}, work)
			if work -= r.Work; from > 0 && !w.record.spent {
				r.Fates = slices.DeleteFunc(r.Fates, func(f Fate) bool { return !f.split })
			}
			if !yield(r) || w.record.ended || w.record.spent || w.chains.part.met <= w.chains.part.to {
				return
			}
		}
	}
}

// follows reports whether a way of a random choice is in this part.
func (in *interpreter) follows(l *level, way *branch) bool {
	p := &in.part
	if p.to == 0 || !l.Splits || way.split {
		return true
	}
	way.split, in.packet.split = true, true
	p.met++
	return p.from < p.met && p.met <= p.to
}
