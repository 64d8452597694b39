package netfilter

import (
	"bytes"
	"encoding/binary"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

// keyState is how much is known of a packet's key for some set.
type keyState uint8

// The states, from the best to the worst.
const (
	keyExact keyState = iota
	// keyHasPickedPort is exact but for a port that the kernel picks.
	keyHasPickedPort
	keyUncertain
	// keyHasClients holds the address of any of the question's clients.
	keyHasClients
	// keyMissing has a field that the packet lacks.
	keyMissing
)

// buildKey leaves in t.key the packet's key, with the lowest value for what isn't exact.
func (t *tester) buildKey(l *ruleset.Lookup) (state keyState) {
	t.key = t.key[:0]
	for i, f := range l.Fields {
		from := len(t.key)
		state = max(state, t.appendField(f, isSwapped(l, i)))
		for len(l.Fields) > 1 && len(t.key)%4 != 0 {
			t.key = append(t.key, 0)
		}
		if l.Form != nil && len(l.Form.Mask) >= len(t.key) {
			mask := []byte(l.Form.Mask[from:len(t.key)])
			if isSwapped(l, i) {
				slices.Reverse(mask[:f.Size(0)])
			}
			for j := range mask {
				t.key[from+j] &= mask[j]
			}
		}
	}
	return state
}

func isSwapped(l *ruleset.Lookup, field int) bool {
	return l.Form != nil && l.Form.Swapped&(1<<field) != 0
}

func byteOrder(f ruleset.Field, swapped bool) interface {
	binary.ByteOrder
	binary.AppendByteOrder
} {
	if f.HostEndian() && !swapped {
		return binary.NativeEndian
	}
	return binary.BigEndian
}

func (t *tester) appendField(f ruleset.Field, swapped bool) keyState {
	switch {
	case f.IsAddress():
		return t.appendAddress(t.address(f))
	case f.IsName():
		i := t.packet.named(f)
		var name [16]byte
		if i.Link != nil {
			copy(name[:], i.Link.Name)
		}
		t.key = append(t.key, name[:]...)
		if i.Unknown || t.standsForAllPods(i) {
			return keyUncertain
		}
		return keyExact
	}
	n, has := t.number(f)
	switch f.Size(0) {
	case 1:
		t.key = append(t.key, byte(n.low))
	case 2:
		t.key = byteOrder(f, swapped).AppendUint16(t.key, uint16(n.low))
	default:
		t.key = byteOrder(f, swapped).AppendUint32(t.key, n.low)
	}
	switch {
	case !has:
		return keyMissing
	case n.picked:
		return keyHasPickedPort
	case !n.isExact():
		return keyUncertain
	}
	return keyExact
}

func (t *tester) appendAddress(e *End) keyState {
	if e == nil || !e.Addr.IsValid() {
		t.key, _ = t.family.First().AppendBinary(t.key)
		if e == nil {
			return keyMissing
		}
		return keyUncertain
	}
	t.key, _ = e.Addr.AppendBinary(t.key)
	if t.isExample(e) {
		return keyHasClients
	}
	return keyExact
}

func (p *Packet) named(f ruleset.Field) Interface {
	if f == ruleset.FieldInName {
		return p.In
	}
	return p.Out
}

func (t *tester) setOf(ref ruleset.SetRef) *ruleset.Set {
	if ref.Inline != nil {
		return ref.Inline
	}
	return t.source.Set(t.table, ref.Name)
}

// inSet looks the packet up in a set of nf_tables.
func (t *tester) inSet(l *ruleset.Lookup, not bool) Answer {
	t.found = nil
	state := t.buildKey(l)
	switch {
	case state == keyMissing:
		return No
	case state == keyHasClients && l.Set.Inline == nil: // such a set can be large, and is there to tell them apart
		return Maybe
	}
	set := t.setOf(l.Set)
	if set == nil {
		return Maybe
	}
	return t.search(set, l, state).unless(not)
}

// search looks for the key that buildKey has left.
func (t *tester) search(set *ruleset.Set, l *ruleset.Lookup, state keyState) (best Answer) {
	if state == keyExact {
		t.found = t.source.Find(set, l.Fields, t.key)
		return Is(t.found != nil)
	}
	if state == keyHasPickedPort && !set.Interval { // only a catch-all holds more than one port
		t.ordinary = true
		t.found = t.source.Find(set, l.Fields, nil)
		return Is(t.found != nil)
	}
	for e, answer := range t.candidates(set, l) {
		if answer == Yes && best == No {
			t.found = e
		}
		best = max(best, answer)
	}
	return best
}

// candidates yields each element that may hold a key that isn't exact. A catch-all comes last.
func (t *tester) candidates(set *ruleset.Set, l *ruleset.Lookup) func(func(*ruleset.Element, Answer) bool) {
	return func(yield func(*ruleset.Element, Answer) bool) {
		places := ruleset.Layout(l.Fields, len(t.key))
		for r := range set.Ranges(len(l.Fields)) {
			answer := Yes
			for i, place := range places {
				if answer == No || len(r.From) < place.To || len(r.To) < place.To {
					break
				}
				answer = min(answer, t.fieldBetween(l, i, place, r))
			}
			if answer != No && !yield(r.Element, answer) {
				return
			}
		}
	}
}

// fieldBetween tests one field of the packet against an element's range for it.
func (t *tester) fieldBetween(l *ruleset.Lookup, i int, place ruleset.Place, r ruleset.KeyRange) Answer {
	f, key := place.Field, t.key
	end := min(place.To, place.From+f.Size(t.family.First().BitLen()/8))
	from, to := []byte(r.From[place.From:end]), []byte(r.To[place.From:end])
	t.key = nil
	state := t.appendField(f, false)
	t.key = key
	var mask []byte
	if l.Form != nil && len(l.Form.Mask) >= end {
		mask = []byte(l.Form.Mask[place.From:end])
	}
	switch own := key[place.From:end]; {
	case state == keyExact:
		return Is(bytes.Compare(from, own) <= 0 && bytes.Compare(own, to) <= 0)
	case f.IsName():
		name, _, _ := bytes.Cut(from, []byte{0})
		return t.hasName(t.packet.named(f), string(name), !bytes.Equal(from, to))
	case f.IsAddress() && mask == nil:
		first, _ := netip.AddrFromSlice(from)
		last, _ := netip.AddrFromSlice(to)
		return t.inRange(t.address(f), netipx.IPRangeFrom(first, last))
	case f.IsAddress():
		return Maybe
	}
	n, _ := t.number(f)
	bits := ^uint32(0)
	if mask != nil {
		bits = readNumber(mask, byteOrder(f, false))
	}
	order := byteOrder(f, isSwapped(l, i))
	return t.within(n, bits, readNumber(from, order), readNumber(to, order))
}

func readNumber(b []byte, order binary.ByteOrder) uint32 {
	switch len(b) {
	case 1:
		return uint32(b[0])
	case 2:
		return uint32(order.Uint16(b))
	case 4:
		return order.Uint32(b)
	}
	return 0
}

// inIPSet tests an ipset. A list of sets holds what any of them does.
func (t *tester) inIPSet(term ruleset.InIPSet) (best Answer) {
	sets := t.source.IPSet(term.Set)
	if sets == nil {
		return Maybe
	}
	for _, set := range sets {
		best = max(best, t.inOneIPSet(set, term))
	}
	if p := t.packet; best == No && p.lists != nil {
		// A rule may have added this very packet.
		t.readLabels = true
		bySrc, known := p.lists.count(term.Set, p.Src.Addr)
		byDst, _ := p.lists.count(term.Set, p.Dst.Addr)
		if bySrc+byDst > 0 || !known {
			return Maybe
		}
	}
	return best
}

func (t *tester) inOneIPSet(set *ruleset.Set, term ruleset.InIPSet) Answer {
	var room [4]ruleset.Field
	l := ruleset.Lookup{Fields: room[:0]}
	dimension := uint8(0)
	for _, f := range set.Fields {
		if f == ruleset.FieldProtocol { // which is part of the port's dimension
			l.Fields = append(l.Fields, f)
			continue
		}
		l.Fields = append(l.Fields, sideOf(f, term.Sources&(1<<dimension) != 0))
		dimension++
	}
	onlyPorts := len(set.Fields) == 1 && set.Fields[0] == ruleset.FieldPort
	if term.Dimensions != 0 && term.Dimensions < dimension || onlyPorts && t.packet.Protocol == inet.SCTP {
		return No
	}
	switch state := t.buildKey(&l); {
	case state == keyMissing && !onlyPorts: // a member can name a protocol that has no ports
		return min(Maybe, t.search(set, &l, keyUncertain))
	case state == keyMissing:
		return No
	case state == keyHasClients:
		return Maybe
	case state == keyExact:
		t.found = t.source.Find(set, set.Fields, t.key)
		return Is(t.found != nil)
	case set.HasExceptions:
		return min(Maybe, t.search(set, &l, state))
	default:
		return t.search(set, &l, state)
	}
}

// sideOf returns the field of a packet that one dimension of an ipset is matched against.
func sideOf(f ruleset.Field, source bool) ruleset.Field {
	sides := [2]ruleset.Field{ruleset.FieldDst, ruleset.FieldSrc}
	switch {
	case f == ruleset.FieldPort:
		sides = [2]ruleset.Field{ruleset.FieldPort, ruleset.FieldSrcPort}
	case f.IsName():
		sides = [2]ruleset.Field{ruleset.FieldOutName, ruleset.FieldInName}
	}
	return sides[Is(source)/Yes]
}
