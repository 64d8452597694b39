package netfilter

import (
	"encoding/binary"
	"net/netip"

	"proxyhealth_exporter/internal/node/ruleset"
)

// act carries out an action for a fork whose last step is the rule's.
func (in *interpreter) act(l *level, b *branch, position int32, action ruleset.Action) {
	switch a := action.(type) {
	case ruleset.Verdict:
		in.verdict(l, b, position, a)
	case ruleset.Jump:
		returned := in.call(l, *b, position, string(a))
		for i := range returned {
			l.next = in.add(l.next, &returned[i])
		}
	case ruleset.Goto:
		returned := in.call(l, *b, position, string(a))
		for i := range returned {
			l.returned = in.add(l.returned, &returned[i])
		}
	case ruleset.DNAT:
		in.exit(l, exit{action: action, branch: *b})
	case ruleset.SNAT:
		if a.From.Addr().IsValid() {
			in.spreadSources(l, b, a)
		} else {
			in.exit(l, exit{action: action, branch: *b})
		}
	case ruleset.DNATRange:
		in.spread(l, b, a)
	case *ruleset.Balance:
		in.balance(l, b, position, a)
	case *ruleset.Dispatch:
		in.dispatch(l, b, position, a)
	case *ruleset.Pick:
		in.pick(l, b, position, a)
	case ruleset.Opaque:
		in.unknownAction(l, b, position, a)
	default:
		l.next = in.add(l.next, b)
	}
}

func (in *interpreter) verdict(l *level, b *branch, position int32, v ruleset.Verdict) {
	switch v {
	case ruleset.Continue:
		l.next = in.add(l.next, b)
	case ruleset.Return:
		l.returned = in.add(l.returned, b)
	case ruleset.Accept:
		in.exit(l, exit{branch: *b})
	case ruleset.Drop, ruleset.Reject:
		in.exit(l, exit{action: v, rule: &l.Chain.Rules[position-1], branch: branch{labels{split: b.split}, b.path}})
	case ruleset.Queue:
		what := ruleset.Opaque{What: "a queue"}
		if in.ask(&l.Frame, position, what) != Maybe {
			in.exit(l, exit{branch: *b})
			return
		}
		b.Mark = unknownBits()
		in.guessVerdicts(l, *b, position, what, in.newFork())
	}
}

func (in *interpreter) unknownAction(l *level, b *branch, position int32, a ruleset.Opaque) {
	if in.ask(&l.Frame, position, a) == No {
		l.next = in.add(l.next, b)
		return
	}
	s := &in.Steps[b.last]
	s.Basis, s.Test = Guess, a
	in.exit(l, exit{action: ruleset.Opaque{}, rule: &l.Chain.Rules[position-1], branch: *b})
}

// maxRange bounds the destinations that a DNAT to a range is taken to have.
const maxRange = 256

// spread follows a DNAT to a range. The kernel picks the address by a hash of the client's, and keeps a
// port that is in range: see get_unique_tuple in
// https://github.com/torvalds/linux/blob/v6.1/net/netfilter/nf_nat_core.c.
func (in *interpreter) spread(l *level, b *branch, r ruleset.DNATRange) {
	first, last := int(r.From.Port()), int(r.To.Port())
	if port := int(in.packet.Dst.Ports.From); first <= port && port <= last {
		first, last = 0, 0
	}
	var all []netip.AddrPort
	for addr := r.From.Addr(); len(all) < maxRange; addr = addr.Next() {
		for port := first; port <= max(first, last) && len(all) < maxRange; port++ {
			all = append(all, netip.AddrPortFrom(addr, uint16(port)))
		}
		if !addr.Less(r.To.Addr()) {
			break
		}
	}
	for i, to := range all {
		way := branch{b.labels, in.draw(&b.path, 1/float64(len(all)-i), uint64(i))}
		in.exit(l, exit{action: ruleset.DNAT(to), branch: way})
	}
}

// spreadSources follows a source NAT to each address that the kernel may pick.
func (in *interpreter) spreadSources(l *level, b *branch, r ruleset.SNAT) {
	count := 1
	for addr := r.From.Addr(); addr.IsValid() && addr.Less(r.To.Addr()) && count < maxRange; addr = addr.Next() {
		count++
	}
	for addr := r.From.Addr(); count > 0; addr, count = addr.Next(), count-1 {
		way := *b
		if count > 1 {
			way.path = in.draw(&b.path, 1/float64(count), uint64(count))
		}
		r.From, r.To = netip.AddrPortFrom(addr, r.From.Port()), netip.AddrPortFrom(addr, r.To.Port())
		in.exit(l, exit{action: r, branch: way})
	}
}

func (in *interpreter) balance(l *level, b *branch, position int32, a *ruleset.Balance) {
	if len(a.Servers) == 0 {
		in.verdict(l, b, position, ruleset.Reject)
		return
	}
	weight := func(int) float64 { return 1 }
	if len(a.Weights) == len(a.Servers) {
		weight = func(i int) float64 { return float64(a.Weights[i]) }
	}
	left := 0.0
	for i := range a.Servers {
		left += weight(i)
	}
	for i, server := range a.Servers {
		way := branch{b.labels, in.draw(&b.path, weight(i)/max(left, 1), uint64(i))}
		if left -= weight(i); in.follows(l, &way) {
			in.exit(l, exit{action: ruleset.DNAT(server), branch: way})
		}
	}
}

// follow takes the action of a map's element. The element's step replaces the rule's, unless that is a guess.
func (in *interpreter) follow(l *level, b branch, position int32, e *ruleset.Element, fork int32) {
	rule := in.Steps[b.last]
	if rule.fork == 0 {
		b.last = rule.Before
	}
	rule.Before, rule.Share, rule.Action, rule.Element, rule.fork = b.last, b.share, e.Action, e, fork
	if fork != 0 {
		rule.Basis, rule.Test = Guess, &ruleset.InSet{}
	}
	*in.note(&b.path) = rule
	in.packet.labels = b.labels
	in.act(l, &b, position, e.Action)
}

// miss goes on from a map that has nothing for the packet, and takes back the rule's step if that did nothing.
func (in *interpreter) miss(l *level, b *branch) {
	if s := &in.Steps[b.last]; s.fork == 0 && s.Mark == s.MarkBefore {
		b.last = s.Before
	}
	l.next = in.add(l.next, b)
}

func (in *interpreter) dispatch(l *level, b *branch, position int32, a *ruleset.Dispatch) {
	answer := in.inSet(&a.Lookup, false)
	if answer == Maybe {
		answer = in.ask(&l.Frame, position, &ruleset.InSet{Lookup: a.Lookup})
	}
	switch {
	case answer == No:
		in.miss(l, b)
		return
	case answer == Yes && in.found != nil:
		in.follow(l, *b, position, in.found, 0)
		return
	}
	set := in.setOf(a.Set)
	if set == nil {
		in.Steps[b.last].Action = nil
		for _, returned := range in.guessChain(l, *b, position) {
			l.next = in.add(l.next, &returned)
		}
		return
	}
	in.guessElements(l, b, position, set, &a.Lookup)
}

// guessElements follows each action that a map may hold for the packet.
func (in *interpreter) guessElements(l *level, b *branch, position int32, set *ruleset.Set, lookup *ruleset.Lookup) {
	var elements []*ruleset.Element
	seen, found := map[ruleset.Action]bool{}, false
	in.buildKey(lookup)
	for e, answer := range in.candidates(set, lookup) {
		if !found && !seen[e.Action] {
			seen[e.Action], elements = true, append(elements, e)
		}
		found = found || answer == Yes
		in.spend(1)
	}
	fork := in.newFork()
	if !found {
		missed := *b
		s := in.noteRule(l, &missed, position)
		s.Basis, s.Test, s.fork, s.Skipped = Guess, &ruleset.InSet{Lookup: *lookup}, fork, true
		l.next = in.add(l.next, &missed)
	}
	b.guesses++
	for _, e := range elements {
		in.follow(l, *b, position, e, fork)
	}
}

// pick follows each way of a random choice among a map's elements.
func (in *interpreter) pick(l *level, b *branch, position int32, a *ruleset.Pick) {
	set, left := in.setOf(a.Set), a.Modulus
	take := func(e *ruleset.Element, numbers uint32) {
		way := branch{b.labels, in.draw(&b.path, float64(numbers)/float64(left), uint64(left))}
		if left -= numbers; in.follows(l, &way) {
			in.follow(l, way, position, e, 0)
		}
	}
	switch {
	case set == nil:
		in.giveUp(l, *b, position, "a map that was not read")
		return
	case a.Fields == nil:
		for e, numbers := range a.Choices(set) {
			take(e, numbers)
		}
	case in.buildKey(&ruleset.Lookup{Fields: a.Fields[:len(a.Fields)-1]}) != keyExact:
		in.giveUp(l, *b, position, "a lookup in a map")
		return
	default:
		key := append(make([]byte, 0, len(in.key)+8), in.key...)
		key = key[:(len(key)+3)&^3]
		for n := uint32(0); n < a.Modulus && in.spend(1); n++ {
			if e := in.source.Find(set, a.Fields, binary.NativeEndian.AppendUint32(key, a.Offset+n)); e != nil {
				take(e, 1)
			}
		}
	}
	switch {
	case in.spent:
		in.giveUp(l, *b, position, "too many choices to follow")
	case left > 0 || a.Modulus == 0:
		in.miss(l, b)
	}
}
