package nft

import (
	"cmp"
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/cespare/xxhash/v2"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/ruleset"
)

// fields reads a key of keyLen bytes out of the registers, or returns nil.
func (d *decoder) fields(reg uint32, keyLen int) []ruleset.Field {
	var fields []ruleset.Field
	for at, left := word(reg), words(keyLen); left > 0; {
		v := d.regs.at(at)
		switch {
		case !v.plain() || words(v.size) > left:
			return nil
		case v.kind == kindAddr && v.size == d.addrLen() && v.side == ruleset.Dst:
			fields = append(fields, ruleset.FieldDst)
		case v.kind == kindAddr && v.size == d.addrLen():
			fields = append(fields, ruleset.FieldSrc)
		case v.kind == kindProtocol:
			fields = append(fields, ruleset.FieldProtocol)
		case v.kind == kindPort:
			fields = append(fields, ruleset.FieldPort)
		default:
			return nil
		}
		at, left = at+words(v.size), left-words(v.size)
	}
	return fields
}

// soleField reads the keys with which firewalls sort packets, or returns nil.
func soleField(v value, keyLen int) []ruleset.Field {
	switch {
	case !v.plain() || v.size != keyLen:
	case v.kind == kindState:
		return []ruleset.Field{ruleset.FieldState}
	case v.kind == kindInterfaceName && v.side == ruleset.Src:
		return []ruleset.Field{ruleset.FieldInName}
	case v.kind == kindInterfaceName:
		return []ruleset.Field{ruleset.FieldOutName}
	}
	return nil
}

func onlySource(fields []ruleset.Field) bool {
	return len(fields) == 1 && fields[0] == ruleset.FieldSrc
}

func (d *decoder) lookup(e *expr.Lookup) {
	set, anonymous := d.sets(e.SetName)
	ref := ruleset.SetRef{Name: e.SetName}
	if anonymous {
		ref = ruleset.SetRef{Inline: set}
	}
	d.rule.Sum = mix(d.rule.Sum, sumOfSet(ref))

	var fields []ruleset.Field
	if set != nil {
		fields = d.fields(e.SourceRegister, set.KeyLen)
	}
	if fields == nil && anonymous {
		fields = soleField(d.regs.load(e.SourceRegister), set.KeyLen)
	}
	if !e.IsDestRegSet {
		switch {
		case fields != nil && !set.Dynamic:
			d.add(&ruleset.InSet{Lookup: ruleset.Lookup{Fields: fields, Set: ref}, Not: e.Invert})
		case onlySource(fields) && !e.Invert:
			d.add(ruleset.Recall{List: e.SetName})
		default:
			d.opaque("a lookup in set " + e.SetName)
		}
		return
	}

	var action ruleset.Action
	switch key := d.regs.load(e.SourceRegister); {
	case set == nil || set.Dynamic:
		action = ruleset.Opaque{What: "a lookup in map " + e.SetName}
	case fields != nil:
		action = &ruleset.Dispatch{Lookup: ruleset.Lookup{Fields: fields, Set: ref}}
	case key.plain() && set.KeyLen == 4 &&
		(key.kind == kindRandom && !set.Interval || key.kind == kindRandomSwapped && set.Interval):
		pick := *key.action.(*ruleset.Pick)
		pick.Set = ref
		action = &pick
	default:
		action = d.sharedPick(e, set, ref)
	}
	if e.DestRegister == unix.NFT_REG_VERDICT {
		d.act(action)
		return
	}
	d.mapped = true
	d.regs.store(e.DestRegister, value{kind: kindMapped, size: d.addrLen() + 4, action: action})
}

// sharedPick reads a lookup whose key is fields of the packet's destination and then a random number.
func (d *decoder) sharedPick(e *expr.Lookup, set *ruleset.Set, ref ruleset.SetRef) ruleset.Action {
	const numberLen = 4
	fields := d.fields(e.SourceRegister, set.KeyLen-numberLen)
	number := d.regs.at(word(e.SourceRegister) + words(set.KeyLen-numberLen))
	if set.KeyLen <= numberLen || fields == nil || slices.Contains(fields, ruleset.FieldSrc) || set.Interval ||
		number.kind != kindRandom || !number.plain() {
		return ruleset.Opaque{What: "a lookup in map " + e.SetName}
	}
	pick := *number.action.(*ruleset.Pick)
	pick.Lookup = ruleset.Lookup{Fields: append(fields, ruleset.FieldNumber), Set: ref}
	return &pick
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

func (d *decoder) dynset(e *expr.Dynset) {
	const opDelete = 2 // NFT_DYNSET_OP_DELETE
	set, _ := d.sets(e.SetName)
	switch {
	case len(e.Exprs) > 0 || e.Invert:
		d.opaque("a meter")
	case set != nil && e.Operation != opDelete && onlySource(d.fields(e.SrcRegKey, set.KeyLen)):
		d.add(ruleset.Remember{List: e.SetName, For: e.Timeout})
	}
}

func (d *decoder) nat(e *expr.NAT) {
	if e.Type != expr.NATTypeDestNAT {
		d.act(ruleset.SNAT{})
		return
	}
	if !d.familyKnown && (e.Family == unix.NFPROTO_IPV4 || e.Family == unix.NFPROTO_IPV6) {
		d.add(d.equality(value{kind: kindFamily, size: 1}, []byte{byte(e.Family)}, false))
	}
	addr := d.regs.load(e.RegAddrMin)
	from, fromKnown := d.destination(e.RegAddrMin, e.RegProtoMin)
	to, toKnown := d.destination(cmp.Or(e.RegAddrMax, e.RegAddrMin), cmp.Or(e.RegProtoMax, e.RegProtoMin))
	_, portKnown := d.port(e.RegProtoMin)
	portMapped := e.RegProtoMin == 0 || !portKnown && word(e.RegProtoMin) == word(e.RegAddrMin)+words(d.addrLen())
	isRange := cmp.Or(e.RegAddrMax, e.RegAddrMin) != e.RegAddrMin
	switch {
	case addr.kind == kindMapped && addr.plain() && portMapped && !isRange:
		d.mapped = false
		d.act(addr.action)
	case fromKnown && toKnown:
		d.act(ruleset.Translation(from, to))
	default:
		d.act(ruleset.Opaque{What: "a computed DNAT"})
	}
}

// destination reads a constant address and port. Register 0 stands for none.
func (d *decoder) destination(addrReg, portReg uint32) (netip.AddrPort, bool) {
	v := d.regs.load(addrReg)
	addr, ok := netip.AddrFromSlice(v.data)
	port, portKnown := d.port(portReg)
	return netip.AddrPortFrom(addr, port), portKnown && (addrReg == 0 || ok && v.plain())
}

// port reads a constant port. Register 0 stands for none, which is port 0.
func (d *decoder) port(reg uint32) (uint16, bool) {
	if v := d.regs.load(reg); v.kind == kindConstant && len(v.data) >= 2 {
		return binary.BigEndian.Uint16(v.data), true
	}
	return 0, reg == 0
}

func (d *decoder) redirect(e *expr.Redir) {
	port, _ := d.port(e.RegisterProtoMin)
	d.act(ruleset.DNAT(netip.AddrPortFrom(netip.Addr{}, port)))
}
