package nft

import (
	"bytes"
	"net/netip"
	"slices"
	"time"

	"github.com/cespare/xxhash/v2"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kernel/nfnl"
)

// maxSwapped is the number of fields that [ruleset.KeyForm.Swapped] has bits for.
const maxSwapped = 8

// key reads a key of keyLen bytes out of the registers. It has no fields if it can't be read.
func (d *decoder) key(reg uint32, keyLen int) ruleset.Lookup {
	var (
		key  ruleset.Lookup
		form ruleset.KeyForm
		mask []byte
	)
	for at := 0; at < words(keyLen); {
		v := d.regs.at(word(reg) + at)
		swapped := v.host != v.field.HostEndian()
		if v.kind != kindField || v.size != v.field.Size(d.AddrLen()) || 4*at+v.size > keyLen || !isZero(v.xor) ||
			swapped && (v.host || len(key.Fields) >= maxSwapped) || !d.knowsBits(&v) {
			return ruleset.Lookup{}
		}
		if swapped {
			form.Swapped |= 1 << len(key.Fields)
			v.mask = swap(v.mask)
		}
		if !v.plain() {
			if mask == nil {
				mask = bytes.Repeat([]byte{0xff}, keyLen)
			}
			copy(mask[4*at:], v.mask)
		}
		key.Fields = append(key.Fields, v.field)
		at += words(v.size)
	}
	if form.Mask = string(mask); form != (ruleset.KeyForm{}) {
		key.Form = new(form)
	}
	return key
}

// oneAddress reports whether a key is the packet's whole source or destination, and which.
func oneAddress(key ruleset.Lookup) (byDst, ok bool) {
	ok = len(key.Fields) == 1 && key.Form == nil && key.ByAddress()
	return ok && key.Fields[0] == ruleset.FieldDst, ok
}

func (d *decoder) lookup(e *expr.Lookup) {
	set, anonymous := d.sets(e.SetName)
	ref := ruleset.SetRef{Name: e.SetName}
	if anonymous {
		ref = ruleset.SetRef{Inline: set}
	}
	d.Rule.Sum = mix(d.Rule.Sum, sumOfSet(ref))

	var key ruleset.Lookup
	if set != nil {
		key = d.key(e.SourceRegister, set.KeyLen)
	}
	key.Set = ref
	if !e.IsDestRegSet {
		d.membership(key, set, e.Invert)
		return
	}
	action := d.mapAction(e.SourceRegister, key, set)
	if action == nil {
		action = d.opaqueLookup("map", ref)
	}
	if e.DestRegister == unix.NFT_REG_VERDICT {
		d.Act(action)
		return
	}
	d.mapped = true
	d.regs.store(e.DestRegister, value{kind: kindMapped, size: d.AddrLen() + 4, source: action})
}

// opaqueLookup names an anonymous set by its key, since its own name changes at each rewrite.
func (d *decoder) opaqueLookup(kind string, ref ruleset.SetRef) ruleset.Opaque {
	if ref.Inline != nil {
		return ruleset.Opaque{What: d.unknownName() + " in a " + kind}
	}
	return ruleset.Opaque{What: "a lookup in " + kind + " " + ref.Name}
}

func (d *decoder) membership(key ruleset.Lookup, set *ruleset.Set, not bool) {
	switch byDst, isAddress := oneAddress(key); {
	case key.Fields != nil && !set.Recent:
		d.Add(&ruleset.InSet{Lookup: key, Not: not})
	case isAddress:
		d.Add(ruleset.Recall{List: key.Set.Name, ByDst: byDst, Not: not})
	case slices.Contains(key.Fields, ruleset.FieldSrc):
		// It lacks an ordinary client, unless this very connection has added some key with its address.
		added, sameKey := ruleset.Recall{List: key.Set.Name, Not: not}, d.opaqueLookup("set", key.Set)
		if not {
			d.Add(&ruleset.AnyOf{Tests: []ruleset.Term{added, sameKey}})
		} else {
			d.All(false, added, sameKey)
		}
	default:
		d.Add(d.opaqueLookup("set", key.Set))
	}
	if set != nil && !not {
		d.Add(set.Limit)
	}
}

// mapAction returns the action that takes a map's value, or nil.
func (d *decoder) mapAction(reg uint32, key ruleset.Lookup, set *ruleset.Set) ruleset.Action {
	const numberLen = 4
	switch {
	case set == nil || set.Recent || set.Limit != nil:
		return nil
	case key.Fields != nil:
		return &ruleset.Dispatch{Lookup: key}
	case set.KeyLen < numberLen:
		return nil
	}
	// The key may be a random number, perhaps after fields of the packet's destination.
	number := d.regs.at(word(reg) + (set.KeyLen-numberLen)/4)
	if number.kind != kindRandom || !number.plain() || number.host == set.Interval {
		return nil
	}
	pick := *number.source.(*ruleset.Pick)
	if set.KeyLen > numberLen {
		pick.Lookup = d.key(reg, set.KeyLen-numberLen)
		if pick.Fields == nil || pick.Form != nil || set.Interval || slices.ContainsFunc(pick.Fields, isNoDestination) {
			return nil
		}
		pick.Fields = append(pick.Fields, ruleset.FieldNumber)
	}
	pick.Set = key.Set
	return &pick
}

func isNoDestination(f ruleset.Field) bool {
	return f != ruleset.FieldDst && f != ruleset.FieldProtocol && f != ruleset.FieldPort
}

func sumOfSet(ref ruleset.SetRef) uint64 {
	sum := xxhash.Sum64String(ref.Name)
	if ref.Inline == nil {
		return sum
	}
	var b []byte
	for _, e := range ref.Inline.List {
		b = append(b[:0], e.ID()...)
		switch a := e.Action.(type) {
		case ruleset.Verdict:
			b = append(b, 'v', byte(a))
		case ruleset.Jump:
			b = append(append(b, 'j'), a...)
		case ruleset.Goto:
			b = append(append(b, 'g'), a...)
		case ruleset.DNAT:
			b, _ = netip.AddrPort(a).AppendBinary(append(b, 'd'))
		}
		sum = mix(sum, xxhash.Sum64(b))
	}
	return sum
}

// dynset reads a change to a set. It is a meter if the elements have a limit, from the rule or from the set.
func (d *decoder) dynset(data nfnl.Attrs) {
	const opDelete, attrExpressions = 2, 10 // NFT_DYNSET_OP_DELETE, NFTA_DYNSET_EXPRESSIONS
	name := string(data.Find(unix.NFTA_DYNSET_SET_NAME).Text())
	switch {
	case data.Find(unix.NFTA_DYNSET_OP).Uint() == opDelete:
		return
	case data.Find(unix.NFTA_DYNSET_FLAGS).Uint()&inverted != 0:
		d.Opaque("a test that set " + name + " is full")
		return
	}
	meter := elementLimit(data.Find(unix.NFTA_DYNSET_EXPR), data.Find(attrExpressions))
	if set, anonymous := d.sets(name); set != nil && !anonymous {
		byDst, _ := oneAddress(d.key(register(data, unix.NFTA_DYNSET_SREG_KEY), set.KeyLen))
		timeout := time.Duration(data.Find(unix.NFTA_DYNSET_TIMEOUT).Uint()) * time.Millisecond
		d.Add(ruleset.Remember{List: name, For: timeout, ByDst: byDst})
		if meter == nil {
			meter = set.Limit
		}
	}
	d.Add(meter)
}
