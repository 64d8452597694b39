package nft

import (
	"bytes"
	"cmp"
	"math/bits"
	"net/netip"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/xtables"
)

func (d *decoder) unknownName() string { return cmp.Or(d.unknown, "a computed value") }

// lowerEnd is the first of the two comparisons with which nft writes a range. They become one term,
// since a rule is indexed by the ports and addresses that one of its terms gives.
type lowerEnd struct {
	register uint32
	data     []byte
	// termsBefore counts the rule's terms ahead of it.
	termsBefore int
}

// compare reads a comparison, which the kernel makes byte by byte. lower is zero unless that has just been read.
func (d *decoder) compare(register uint32, op expr.CmpOp, data []byte, lower lowerEnd) {
	switch v := d.regs.load(register); {
	case op == expr.CmpOpEq, op == expr.CmpOpNeq:
		d.equal(&v, data, op == expr.CmpOpNeq)
	case op == expr.CmpOpGte:
		d.lower = lowerEnd{register, data, len(d.Rule.Terms)}
		fallthrough
	case op == expr.CmpOpLt:
		d.span(&v, data, bytes.Repeat([]byte{0xff}, len(data)), op == expr.CmpOpLt)
	case op == expr.CmpOpLte && lower.register == register && len(lower.data) == len(data):
		d.Rule.Terms = d.Rule.Terms[:lower.termsBefore]
		d.span(&v, lower.data, data, false)
	default:
		d.span(&v, make([]byte, len(data)), data, op == expr.CmpOpGt)
	}
}

func (d *decoder) between(e *expr.Range) {
	v := d.regs.load(e.Register)
	d.span(&v, e.FromData, e.ToData, e.Op == expr.CmpOpNeq)
}

func (d *decoder) equal(v *value, data []byte, not bool) {
	switch {
	case len(data) == 0 || len(data) > v.size:
	case v.kind == kindConstant:
		d.Always(bytes.HasPrefix(v.data, data) != not)
		return
	case v.kind == kindFields:
		if tests := d.eachEqual(v, data); tests != nil {
			d.All(not, tests...)
			for _, t := range tests {
				d.learn(t, not)
			}
			return
		}
	default:
		if t := d.equality(v, data, not); t != nil {
			d.Add(t)
			d.learn(t, false)
			return
		}
	}
	d.Opaque(d.unknownName())
}

// learn notes what a test tells of the headers that follow, unless the rule goes on when it fails.
func (d *decoder) learn(test ruleset.Term, negated bool) {
	switch t := test.(type) {
	case ruleset.ProtocolIs:
		if !t.Not && !negated {
			d.protocol = t.Protocol
		}
	case ruleset.FamilyIs:
		d.Family, d.familyKnown = t.Family, true
	}
}

// eachEqual undoes nft's merging of the tests of neighbouring fields, or returns nil.
func (d *decoder) eachEqual(v *value, data []byte) (tests []ruleset.Term) {
	for at := 0; at < len(data); {
		from := place{v.from.header, v.from.offset + uint32(at)}
		part, ok := d.firstField(from, len(data)-at)
		if !ok {
			d.unknown = "a part of a header"
			return nil
		}
		end := at + part.size
		if !v.plain() {
			part.mask, part.xor = v.mask[at:end], v.xor[at:end]
		}
		test := d.equality(&part, data[at:end], false)
		if test == nil {
			return nil
		}
		tests = append(tests, test)
		at = end
	}
	return tests
}

// equality returns the term for v == data, or nil if there is none. data is no longer than v.
func (d *decoder) equality(v *value, data []byte, not bool) ruleset.Term {
	if !isZero(v.xor) {
		data = maskBytes(data, bytes.Repeat([]byte{0xff}, len(data)), v.xor)
	}
	switch {
	case v.kind == kindPresence || v.kind == kindFound:
		return presence(v, data, not)
	case v.kind != kindField:
	case v.field.IsAddress():
		return d.network(v, data, not)
	case v.field.IsName() && v.plain():
		// The comparison is with the start of a name, unless it ends in a NUL.
		name, _, whole := bytes.Cut(data, []byte{0})
		return ruleset.OnInterface{Name: string(name), Prefix: !whole, Out: v.field == ruleset.FieldOutName, Not: not}
	case v.isNumber() && len(data) == v.size && d.knowsBits(v):
		return numberIs(v.field, v.kept(), v.number(data), not)
	}
	return nil
}

// knowsBits reports whether a value leaves out the bits of conntrack's status that only the kernel cares for.
func (d *decoder) knowsBits(v *value) bool {
	const named = 0x3f | 1<<9 // those up to StatusDNAT, and "dying"
	if v.field == ruleset.FieldStatus && v.kept()&^named != 0 {
		d.unknown = "ct status"
		return false
	}
	return true
}

func presence(v *value, data []byte, not bool) ruleset.Term {
	switch isOne := data[0] == 1 && isZero(data[1:]); {
	case !v.plain():
		return nil
	case isZero(data) && (v.kind == kindPresence || len(data) == v.size):
		not = !not
	case !isOne || v.kind != kindPresence:
		return nil
	}
	if path, ok := v.source.(ruleset.ReversePath); ok {
		path.Not = not
		return path
	}
	return xtables.Unless(not, v.source.(ruleset.Term))
}

// network reads both spellings of a prefix: a short load, and a masked one.
func (d *decoder) network(v *value, data []byte, not bool) ruleset.Term {
	var raw [16]byte
	copy(raw[:], data)
	addr, _ := netip.AddrFromSlice(raw[:d.AddrLen()])
	switch {
	case len(data) > d.AddrLen():
		return nil
	case v.plain():
		return xtables.Prefix(v.field, netip.PrefixFrom(addr, 8*len(data)), not)
	}
	mask := make([]byte, d.AddrLen())
	copy(mask, v.mask[:len(data)])
	return xtables.Network(v.field, addr, mask, not)
}

// numberIs returns the term for field&mask == n.
func numberIs(f ruleset.Field, mask, n uint32, not bool) ruleset.Term {
	const loopbackIndex = 1 // in every network namespace
	const translated = ruleset.StatusSNAT | ruleset.StatusDNAT
	isIndex := f == ruleset.FieldInIndex || f == ruleset.FieldOutIndex
	switch {
	case f == ruleset.FieldState && n == 0:
		return xtables.States(mask, !not)
	case f == ruleset.FieldState && bits.OnesCount32(n) == 1 && mask&n != 0:
		return xtables.States(n, not)
	// The opposite test fails a packet without an entry too, which a negated StateIn would pass.
	case f == ruleset.FieldStatus && mask&^translated == 0 && n == 0 && not:
		return ruleset.StateIn{SNAT: mask&ruleset.StatusSNAT != 0, DNAT: mask&ruleset.StatusDNAT != 0}
	case mask != xtables.AllBits:
	case isIndex && n == loopbackIndex:
		return ruleset.OnInterface{Name: "lo", Out: f == ruleset.FieldOutIndex, Not: not}
	case isIndex && n != 0:
		return ruleset.OnInterface{Index: n, Out: f == ruleset.FieldOutIndex, Not: not}
	case f == ruleset.FieldFamily && n == unix.NFPROTO_IPV4, f == ruleset.FieldEtherType && n == unix.ETH_P_IP:
		return familyIs(inet.IPv4, not)
	case f == ruleset.FieldFamily && n == unix.NFPROTO_IPV6, f == ruleset.FieldEtherType && n == unix.ETH_P_IPV6:
		return familyIs(inet.IPv6, not)
	}
	return xtables.Number(f, mask, n, n, not)
}

func familyIs(f inet.Family, not bool) ruleset.Term {
	if not {
		f = f.Other()
	}
	return ruleset.FamilyIs{Family: f}
}

// span reads a range. Bytes only sort as a number does if they are big-endian.
func (d *decoder) span(v *value, from, to []byte, not bool) {
	ordered := v.kind == kindField && !v.host && isZero(v.xor) && len(from) == v.size && len(to) == v.size
	switch {
	case v.kind == kindConstant && len(from) == v.size:
		d.Always((bytes.Compare(from, v.data) <= 0 && bytes.Compare(v.data, to) <= 0) != not)
	case ordered && v.isNumber() && d.knowsBits(v):
		d.Add(xtables.Number(v.field, v.kept(), v.number(from), v.number(to), not))
	case ordered && v.field.IsAddress() && v.size == d.AddrLen():
		first, _ := netip.AddrFromSlice(from)
		last, _ := netip.AddrFromSlice(to)
		if mask, masked := netip.AddrFromSlice(v.mask); masked {
			d.Add(&ruleset.FieldBetween{Field: v.field, Not: not, Mask: mask, From: first, To: last})
		} else {
			d.Add(xtables.AddrRange(v.field, first, last, not))
		}
	default:
		d.Opaque(d.unknownName())
	}
}
