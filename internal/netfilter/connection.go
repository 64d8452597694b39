package netfilter

import (
	"cmp"
	"slices"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/node/ruleset"
)

// walk takes a connection's packets across the node. Each of its steps calls the next for every fork that goes on.
type walk struct {
	router
	hooks    hooks
	question Question
	record   record
	flows    flows
	chains   interpreter

	// sent holds the latest forks as their next packet set out.
	sent []*flow
	// discovered holds the neighbours that are known to be found, in this state of the node.
	discovered map[discovery]bool
	ways       []Way
}

// connect sends the first packet.
func (w *walk) connect() {
	q := &w.question
	f := w.flows.copy(&flow{path: path{share: 1, lot: 1}})
	f.sent = Tuple{Dst: endAt(q.To), Src: End{Addr: q.From, Ports: ephemeral(), Any: q.Clients != nil}}
	w.send(f, Request, f.sent, q.Arrival)
}

// send starts a packet of the connection, which arrives by an interface or, with none, is the node's own.
func (w *walk) send(f *flow, role Role, tuple Tuple, by Interface) {
	f.Packet = Packet{
		Tuple: tuple, Protocol: w.question.Protocol, Role: role, labels: f.lasting(),
	}
	if w.question.Marked {
		f.Mark = unknownBits()
	}
	switch {
	case role != Request && w.repeats(f):
	case by == Interface{}:
		w.originate(f)
	default:
		w.arrive(f, by)
	}
}

// repeats reports whether another fork has sent the same packet, so that this one ends as that did.
func (w *walk) repeats(f *flow) bool {
	if !w.record.Forked {
		return false
	}
	f.way, f.addressed = Way{}, End{}
	for _, earlier := range w.sent[max(0, len(w.sent)-joinWindow):] {
		if earlier.lot == f.lot && earlier.equal(f) && earlier.guesses <= f.guesses {
			w.record.note(&f.path).repeats = earlier.last
			return true
		}
	}
	w.sent = append(w.sent, w.flows.copy(f))
	return false
}

// arrived goes on from a packet that has reached the node's sockets, or left the node.
func (w *walk) arrived(f *flow, local bool) {
	fromNode := w.question.Arrival == Interface{}
	switch {
	case f.Role == Discovery:
		w.end(f, Completed, nil)
	case f.Tunnel != nil:
		w.unwrap(f, local)
	case f.Role == Request:
		w.serve(f, local)
	case f.Role == Reply && (f.Tuple != f.sent.reversed() || local != fromNode):
		w.end(f, Unexpected, nil)
	case f.Role == Reply && f.Protocol != inet.UDP:
		w.send(f, Ack, f.sent, w.question.Arrival)
	case f.Role == Ack && (f.Tuple != f.served || local != (f.serverWay.Kind == routing.Local)):
		w.end(f, Unexpected, nil)
	default:
		w.end(f, Completed, nil)
	}
}

// serve has the server answer the first packet.
func (w *walk) serve(f *flow, local bool) {
	f.served, f.serverWay = f.Tuple, f.way
	var by Interface
	if local {
		f.serverWay = Way{Kind: routing.Local}
	} else {
		by = w.exit(f.way)
	}
	if w.question.RequestOnly {
		w.end(f, Completed, nil)
		return
	}
	w.send(f, Reply, f.served.reversed(), by)
}

// end records a fork's fate.
func (w *walk) end(f *flow, cause Cause, link *routing.Link) {
	if w.record.ended {
		return
	}
	inner := cmp.Or(f.inner, f)
	served := inner.served
	if inner.Role == Request {
		served = inner.Tuple
	}
	w.record.Fates = append(w.record.Fates, Fate{
		Server: served.Dst.AddrPort(), Client: served.Src, Link: link, Tunnel: f.Tunnel, Exit: inner.serverWay,
		Share: f.share, Last: f.last, Guesses: f.guesses, Cause: cause, Role: f.Role,
		Translated: f.translated, Masqueraded: f.masqueraded, Untracked: f.missedEntry, split: f.split || inner.split,
	})
	if until := w.question.Until; until != nil {
		w.record.ended = until(&w.record.Result, &w.record.Fates[len(w.record.Fates)-1])
	}
}

// stops reports whether something on the node other than a rule ends a fork, given whether it applies.
// On a maybe the fork goes on, and a copy of it ends. what names the test for that.
func (w *walk) stops(f *flow, applies Answer, cause Cause, link *routing.Link, what string) bool {
	switch {
	case applies == No, w.question.RulesOnly:
		return false
	case applies == Yes:
		w.end(f, cause, link)
		return true
	}
	fork, stopped := w.record.newFork(), w.flows.copy(f)
	w.guess(stopped, what, fork, true)
	w.end(stopped, cause, link)
	w.guess(f, what, fork, false)
	return false
}

// guess adds a step for one way of a maybe that is no rule's.
func (w *walk) guess(f *flow, what string, fork int32, yes bool) *Step {
	if yes {
		f.guesses++
	}
	s := w.noteStep(f)
	s.Basis, s.Test, s.fork, s.Skipped = Guess, ruleset.Opaque{What: what}, fork, !yes
	return s
}

func (w *walk) noteStep(f *flow) *Step {
	s := w.record.note(&f.path)
	s.Role, s.Outer, s.Translated = f.Role, f.Tunnel != nil, f.translated
	s.MarkBefore, s.Mark = f.Mark.Value, f.Mark.Value
	return s
}

// giveUp ends a fork that can't be followed.
func (w *walk) giveUp(f *flow, what string) {
	w.guess(f, what, 0, false).Skipped = false
	w.end(f, Unknown, nil)
}

// trial returns the fates that some steps come to, and keeps nothing of them. They last until the next is recorded.
func (w *walk) trial(steps func()) []Fate {
	r := &w.record
	before, stack, sent, until, inPart := r.Result, len(w.flows.stack), len(w.sent), w.question.Until, w.chains.part
	w.question.Until, w.chains.part = nil, part{}
	steps()
	fates := r.Fates[len(before.Fates):]
	r.Steps, r.Fates, r.Forked = r.Steps[:len(before.Steps)], r.Fates[:len(before.Fates)], before.Forked
	w.flows.stack, w.sent, w.question.Until, w.chains.part = w.flows.stack[:stack], w.sent[:sent], until, inPart
	return fates
}

// mayComplete reports whether some fate is no certain failure.
func mayComplete(fates []Fate) bool {
	return slices.ContainsFunc(fates, func(f Fate) bool { return f.Cause <= Unknown })
}
