package trace

import (
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/ruleset"
)

// position is a place on a packet's way through the hooks.
type position struct {
	hook  ruleset.Hook
	index int
}

// start returns the first place of a packet that the node sends, or that arrives.
func start(local bool) position {
	if local {
		return position{hook: ruleset.Output}
	}
	return position{hook: ruleset.Prerouting}
}

// next moves to the start of the following hook, and reports whether there is one.
func (w *walker) next(at *position, p *packet) bool {
	local := w.origin == service.FromNode
	if !p.reply && (at.hook == ruleset.Prerouting || at.hook == ruleset.Postrouting) {
		local = w.isLocal(p)
	}
	switch {
	case at.hook == ruleset.Prerouting && local:
		*at = position{hook: ruleset.Input}
	case at.hook == ruleset.Prerouting:
		*at = position{hook: ruleset.Forward}
	case at.hook == ruleset.Forward || at.hook == ruleset.Output:
		*at = position{hook: ruleset.Postrouting}
	case at.hook == ruleset.Postrouting && local:
		*at, p.looped = position{hook: ruleset.Prerouting}, true
	default:
		return false
	}
	return true
}

// travel takes a branch from a position to its end, and adds to w.branches every way in which it can end.
func (w *walker) travel(at position, b branch) {
	for ok := true; ok; ok = w.next(&at, &b.packet) {
		switch {
		case at.index > 0 || b.verdict != service.Forward:
		case at.hook == ruleset.Forward:
			w.checkForwarding(&b)
		case at.hook == ruleset.Postrouting && !b.reply && !w.isLocal(&b.packet):
			b.masqueradeMoot = w.keepsSource(&b.packet)
			b.noHairpin = w.lacksHairpin(&b)
		}
		for ; at.index < len(w.entries[at.hook]); at.index++ {
			if w.record != nil && b.block != nil {
				break
			}
			if !w.pass(&w.entries[at.hook][at.index], at, &b) {
				return
			}
		}
	}
	if b.verdict == service.Forward && !b.reply && b.takenBy == nil && w.hasClients() {
		w.answer(b)
		return
	}
	w.branches = append(w.branches, b)
}

// answer follows the reply to a packet that has reached its endpoint. Filters see it between the two
// addresses that the endpoint and the client really have, however it is translated before and after.
func (w *walker) answer(b branch) {
	if b.block != nil {
		w.branches = append(w.branches, b)
		return
	}
	first, from := b.packet, len(w.branches)
	b.Src, b.Dst, b.Port = first.Dst, first.Src, 0
	b.reply, b.looped, b.mark, b.unknown = true, false, 0, 0
	w.checkBridge(&b)
	w.travel(start(w.isLocal(&b.packet)), b)
	for i := from; i < len(w.branches); i++ {
		w.branches[i].Key = first.Key
	}
}

// lacksHairpin reports whether a packet about to leave would go unmasqueraded had its endpoint sent it.
func (w *walker) lacksHairpin(b *branch) bool {
	if w.origin == service.FromNode || w.record != nil || b.takenBy != nil || b.asked != 0 {
		return false
	}
	self := branch{packet: b.packet, verdict: service.Forward}
	if self.Src = self.Dst; self.self == self.Dst {
		self.mark, self.asked = self.mark|self.selfMark, self.selfMark
	}
	exact, from := w.exact, len(w.branches)
	w.exact = true
	for i := range w.entries[ruleset.Postrouting] {
		if s := &w.entries[ruleset.Postrouting][i]; s.job == masquerades && !w.pass(s, position{}, &self) {
			break
		}
	}
	w.exact, w.branches = exact, w.branches[:from]
	return self.masquerade == nobody
}

// pass runs one stage, and reports whether any branch goes on as it came.
func (w *walker) pass(s *entry, at position, b *branch) bool {
	switch {
	case s.job == filters:
		// kube-proxy's own rules are judged as if no other program's came first, unless steps are wanted.
		walked := s.own && w.record != nil || s.shared && w.record == nil && (!b.reply || s.stopsReplies)
		if walked && !w.walk(s, at, b) {
			return false
		}
		if !s.own && !w.screen(s, b) {
			w.branches = append(w.branches, *b)
			return false
		}
		return true
	case b.reply || b.looped, s.job == translates && b.translated != untranslated:
		return true // a connection is translated once, on its first packet
	case s.job == masquerades && (b.masquerade != nobody || b.translated == untranslated):
		return true
	}
	return w.walk(s, at, b)
}

// walk runs a stage for kube-proxy's rules and for NAT.
func (w *walker) walk(s *entry, at position, b *branch) (goesOn bool) {
	w.depend(s.dep)
	f, from := s.frame, len(w.branches)
	p, specific, share := b.packet, b.specific, 0.0
	p.specific, p.picked, w.enteredOwn = false, 0, false
	keep := func(p *packet) {
		share += p.share
		b.packet, b.share, b.specific, goesOn = *p, share, specific, true
	}
	if returns := w.run(&f, &p); returns && s.base.Drops && (s.own || s.job == translates) {
		f.at = 0
		w.note(&f, &p, Step{Action: ruleset.Drop})
		w.end(&f, &p, service.Drop)
	} else if returns {
		keep(&p)
	}

	// What becomes of these branches is added after them, and then takes their place.
	end := len(w.branches)
	at.index++
	for i := from; i < end; i++ {
		switch e := &w.branches[i]; {
		case e.recalled.list != "": // an old client's way on is a new one's
			w.branches = append(w.branches, *e)
		case e.verdict == service.Pass:
			keep(&e.packet)
		case e.verdict == service.Forward:
			e.block = b.block
			w.sendOn(at, *e)
		case e.translated != untranslated: // stopped on its way to the endpoint
			e.specific, e.takenBy, e.balance = specific, b.takenBy, b.balance
			if e.unreachable != 0 && w.record == nil { // the rules have done as they should
				e.verdict, e.refusedBy, e.stoppedBy, e.masqueradeMoot = service.Forward, e.stoppedBy, nil, true
			}
			w.branches = append(w.branches, *e)
		default:
			e.late = s.job == filters && afterTranslation(w.site.Mode, &s.stage)
			w.branches = append(w.branches, *e)
		}
	}
	w.branches = w.branches[:from+copy(w.branches[from:], w.branches[end:])]
	return goesOn
}

// sendOn follows a branch that has just been translated.
func (w *walker) sendOn(at position, b branch) {
	w.checkRoutes(&b)
	local := w.isLocal(&b.packet)
	if b.masqueradeMoot = local; b.translated == byIPVS && at.hook == ruleset.Input && !local {
		at = start(true) // IPVS sends it on as the node's own
	}
	w.travel(at, b)
}
