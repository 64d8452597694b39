package nft

import (
	"bytes"
	"encoding/binary"
	"net"
	"net/netip"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

// kind is what a register holds.
type kind uint8

const (
	kindUnknown kind = iota
	kindConstant
	kindAddr // or its leading bytes
	kindAddrType
	kindFamily
	kindProtocol
	kindPort
	kindMark
	kindState
	kindStatus
	kindInterfaceName
	kindInterfaceIndex
	kindRandom
	kindRandomSwapped // to big-endian
	kindMapped
)

type value struct {
	kind kind
	side ruleset.Side // of an interface, Src is the incoming one
	size int
	// data is a constant's bytes. For other kinds, mask and xor have been applied unless nil.
	data, mask, xor []byte
	// action is the Pick that a random number would feed, or the lookup that gave a mapped value.
	action ruleset.Action
}

func (v value) plain() bool { return v.mask == nil }

// registers is indexed by 32-bit word, after the verdict register.
type registers [16]value

func word(reg uint32) int {
	switch {
	case reg >= unix.NFT_REG_1 && reg <= unix.NFT_REG_4:
		return int(reg-unix.NFT_REG_1) * 4
	case reg >= unix.NFT_REG32_00 && reg <= unix.NFT_REG32_15:
		return int(reg - unix.NFT_REG32_00)
	}
	return -1
}

func words(size int) int { return max((size+3)/4, 1) }

func (r *registers) at(i int) value {
	if i < 0 || i >= len(r) {
		return value{}
	}
	return r[i]
}

func (r *registers) load(reg uint32) value { return r.at(word(reg)) }

func (r *registers) store(reg uint32, v value) {
	if i := word(reg); i >= 0 {
		clear(r[i:min(i+words(v.size), len(r))])
		r[i] = v
	}
}

func (d *decoder) addrLen() int { return d.family.First().BitLen() / 8 }

func (d *decoder) payload(e *expr.Payload) {
	if e.OperationType == expr.PayloadWrite {
		d.act(ruleset.Opaque{What: "a packet rewrite"})
		return
	}
	protocol, src, dst := uint32(9), uint32(12), uint32(16)
	if d.family == inet.IPv6 {
		protocol, src, dst = 6, 8, 24
	}
	v := value{size: int(min(e.Len, 64))}
	switch network := e.Base == expr.PayloadBaseNetworkHeader && d.familyKnown; {
	case e.Base == expr.PayloadBaseTransportHeader && e.Offset == 2 && e.Len == 2:
		v.kind = kindPort
	case network && e.Offset == protocol && e.Len == 1:
		v.kind = kindProtocol
	case network && e.Offset == src && v.size <= d.addrLen():
		v.kind, v.side = kindAddr, ruleset.Src
	case network && e.Offset == dst && v.size <= d.addrLen():
		v.kind, v.side = kindAddr, ruleset.Dst
	}
	d.regs.store(e.DestRegister, v)
}

func (d *decoder) meta(e *expr.Meta) {
	if e.SourceRegister {
		if e.Key == expr.MetaKeyMARK {
			d.setMark(d.regs.load(e.Register))
		}
		return
	}
	v := value{size: 4}
	switch e.Key {
	case expr.MetaKeyL4PROTO:
		v = value{kind: kindProtocol, size: 1}
	case expr.MetaKeyNFPROTO:
		v = value{kind: kindFamily, size: 1}
	case expr.MetaKeyMARK:
		v.kind = kindMark
	case expr.MetaKeyIIF:
		v.kind, v.side = kindInterfaceIndex, ruleset.Src
	case expr.MetaKeyOIF:
		v.kind = kindInterfaceIndex
	case expr.MetaKeyIIFNAME:
		v = value{kind: kindInterfaceName, side: ruleset.Src, size: unix.IFNAMSIZ}
	case expr.MetaKeyOIFNAME:
		v = value{kind: kindInterfaceName, size: unix.IFNAMSIZ}
	default:
	}
	d.regs.store(e.Register, v)
}

func (d *decoder) setMark(v value) {
	switch {
	case v.kind == kindConstant:
		d.add(ruleset.SetMark{Flip: native(v.data, 0)})
	case v.kind == kindMark && !v.plain():
		d.add(ruleset.SetMark{Keep: native(v.mask, 0), Flip: native(v.xor, 0)})
	case v.kind != kindMark:
		d.add(ruleset.LoseMark())
	}
}

// native reads a host-endian word, or gives otherwise.
func native(b []byte, otherwise uint32) uint32 {
	if len(b) < 4 {
		return otherwise
	}
	return binary.NativeEndian.Uint32(b)
}

func (d *decoder) fib(e *expr.Fib) {
	v := value{size: 4}
	if e.ResultADDRTYPE && !e.FlagIIF && !e.FlagOIF && !e.FlagPRESENT {
		v.kind = kindAddrType
		if e.FlagSADDR {
			v.side = ruleset.Src
		}
	}
	d.regs.store(e.Register, v)
}

func (d *decoder) numgen(e *expr.Numgen) {
	pick := &ruleset.Pick{Modulus: e.Modulus, Offset: e.Offset}
	d.regs.store(e.Register, value{kind: kindRandom, size: 4, action: pick})
}

func (d *decoder) bitwise(e *expr.Bitwise) {
	v := d.regs.load(e.SourceRegister)
	n := len(e.Mask)
	switch {
	case n == 0 || n != len(e.Xor) || n > 4*words(v.size) || !v.plain():
		v = value{size: int(min(e.Len, 64))}
	case v.kind == kindConstant && n <= len(v.data):
		v.data = bytes.Clone(v.data[:n])
		for i := range v.data {
			v.data[i] = v.data[i]&e.Mask[i] ^ e.Xor[i]
		}
	default:
		v.mask, v.xor = e.Mask, e.Xor
	}
	d.regs.store(e.DestRegister, v)
}

func (d *decoder) compare(e *expr.Cmp) {
	v := d.regs.load(e.Register)
	if e.Op != expr.CmpOpEq && e.Op != expr.CmpOpNeq {
		d.order(v, e)
		return
	}
	not := e.Op == expr.CmpOpNeq
	if v.kind == kindConstant && v.plain() {
		d.never(bytes.HasPrefix(v.data, e.Data) != not)
		return
	}
	if kind := native(e.Data, 0); v.kind == kindAddrType && v.plain() &&
		(kind == unix.RTN_BROADCAST || kind == unix.RTN_ANYCAST || kind == unix.RTN_MULTICAST) {
		d.never(not)
		return
	}
	if t := d.equality(v, e.Data, not); t != nil && isZero(v.xor) {
		d.add(t)
		return
	}
	d.opaque("a comparison")
}

// never adds a test that no packet of a Service's connection passes or, negated, that all do.
func (d *decoder) never(not bool) {
	if !not {
		d.add(ruleset.Never{})
	}
}

// stateIn reads nf_tables' bits for a connection's state, which x_tables shares.
func stateIn(bits uint32, not bool) ruleset.StateIn {
	return ruleset.StateIn{
		New: bits&expr.CtStateBitNEW != 0, Established: bits&expr.CtStateBitESTABLISHED != 0, Not: not,
	}
}

// onInterface reads a comparison with a name, which is with its start unless it ends in a NUL.
func onInterface(v value, data []byte, not bool) ruleset.Term {
	const loopbackIndex = 1 // in every network namespace
	t := ruleset.OnInterface{Out: v.side == ruleset.Dst, Not: not}
	switch {
	case v.kind == kindInterfaceName:
		name, _, whole := bytes.Cut(data, []byte{0})
		t.Name, t.Prefix = string(name), !whole
	case native(data, 0) == loopbackIndex:
		t.Name = "lo"
	default:
		t.Index = native(data, 0)
	}
	return t
}

// equality returns the term for v == data, or nil if there is none.
func (d *decoder) equality(v value, data []byte, not bool) ruleset.Term {
	const statusSNAT, statusDNAT = 1 << 4, 1 << 5 // IPS_SRC_NAT, IPS_DST_NAT
	switch {
	case v.kind == kindAddr:
		return d.prefix(v, data, not)
	case (v.kind == kindInterfaceName || v.kind == kindInterfaceIndex) && v.plain():
		return onInterface(v, data, not)
	case v.kind == kindState && v.plain():
		return stateIn(native(data, 0), not)
	case v.kind == kindState && isZero(data):
		return stateIn(native(v.mask, 0), !not)
	case v.kind == kindMark && len(data) == 4:
		return ruleset.MarkIs{Mask: native(v.mask, ^uint32(0)), Value: native(data, 0), Not: not}
	case v.kind == kindStatus && !v.plain() && native(v.mask, 0)&^(statusSNAT|statusDNAT) == 0 && isZero(data):
		return ruleset.StateIn{
			SNAT: native(v.mask, 0)&statusSNAT != 0, DNAT: native(v.mask, 0)&statusDNAT != 0, Not: !not,
		}
	case !v.plain() || len(data) != v.size:
	case v.kind == kindProtocol:
		return ruleset.ProtocolIs{Protocol: inet.Protocol(data[0]), Not: not}
	case v.kind == kindPort:
		port := binary.BigEndian.Uint16(data)
		return ruleset.PortIn{From: port, To: port, Not: not}
	case v.kind == kindAddrType && native(data, 0) == unix.RTN_LOCAL:
		return ruleset.AddrLocal{Side: v.side, Not: not}
	case v.kind == kindFamily && (data[0] == unix.NFPROTO_IPV4 || data[0] == unix.NFPROTO_IPV6):
		family := inet.IPv4
		if (data[0] == unix.NFPROTO_IPV6) != not {
			family = inet.IPv6
		}
		if !d.familyKnown {
			d.family, d.familyKnown = family, true
		}
		return ruleset.FamilyIs{Family: family}
	}
	return nil
}

// prefix reads both spellings of a prefix: a short load, and a masked one.
func (d *decoder) prefix(v value, data []byte, not bool) ruleset.Term {
	bits := 8 * len(data)
	if !v.plain() {
		var size int
		if bits, size = net.IPMask(v.mask[:min(len(v.mask), len(data))]).Size(); size == 0 {
			return nil
		}
	}
	if len(data) > v.size {
		return nil
	}
	var raw [16]byte
	copy(raw[:], data)
	addr, _ := netip.AddrFromSlice(raw[:d.addrLen()])
	p := netip.PrefixFrom(addr, bits)
	if p != p.Masked() {
		return nil
	}
	return ruleset.NewAddrIn(p, v.side, not)
}

// order handles >= and <=, which is how nft writes a range.
func (d *decoder) order(v value, e *expr.Cmp) {
	low, high := make([]byte, len(e.Data)), bytes.Repeat([]byte{0xff}, len(e.Data))
	switch e.Op {
	case expr.CmpOpGte, expr.CmpOpLt:
		d.span(v, e.Data, high, e.Op == expr.CmpOpLt)
	default:
		d.span(v, low, e.Data, e.Op == expr.CmpOpGt)
	}
}

func (d *decoder) between(e *expr.Range) {
	d.span(d.regs.load(e.Register), e.FromData, e.ToData, e.Op == expr.CmpOpNeq)
}

func (d *decoder) span(v value, from, to []byte, not bool) {
	whole := v.plain() && len(from) == v.size && len(to) == v.size
	switch {
	case whole && v.kind == kindPort:
		d.add(ruleset.PortIn{From: binary.BigEndian.Uint16(from), To: binary.BigEndian.Uint16(to), Not: not})
	case whole && v.kind == kindAddr && v.size == d.addrLen():
		first, _ := netip.AddrFromSlice(from)
		last, _ := netip.AddrFromSlice(to)
		d.add(ruleset.AddrBetween{From: first, To: last, Side: v.side, Not: not})
	default:
		d.opaque("a range")
	}
}
