package legacy

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/xtables"
)

// The IPT_INV_* flags, which IPv6 shares.
const invertIn, invertOut, invertSrc, invertDst, invertFragment, invertProtocol = 1, 2, 8, 0x10, 0x20, 0x40

// header is struct ipt_ip or struct ip6t_ip6, with which an entry starts.
type header struct {
	src, dst, srcMask, dstMask []byte
	in, out, inMask, outMask   []byte
	protocol                   inet.Protocol
	inverted                   byte
	isGoto                     bool
	// Only IPv4 can test for a fragment here, and only IPv6 the traffic class.
	fragment, class bool
}

func splitHeader(f inet.Family, b []byte) (h header) {
	const nameLen = 16
	take := func(n int) (field []byte) {
		field, b = b[:n], b[n:]
		return field
	}
	n := f.First().BitLen() / 8
	h.src, h.dst, h.srcMask, h.dstMask = take(n), take(n), take(n), take(n)
	h.in, h.out, h.inMask, h.outMask = take(nameLen), take(nameLen), take(nameLen), take(nameLen)
	h.protocol = inet.Protocol(binary.NativeEndian.Uint16(take(2)))
	if f == inet.IPv4 {
		const fragment, isGoto = 1, 2
		h.fragment, h.isGoto, h.inverted = b[0]&fragment != 0, b[0]&isGoto != 0, b[1]
	} else {
		const class, isGoto = 2, 4
		h.class, h.isGoto, h.inverted = b[1]&class != 0, b[1]&isGoto != 0, b[2]
	}
	return h
}

// Decode never fails: what it can't read becomes an [ruleset.Opaque].
func (c *chain) Decode(i int, sum uint64) ruleset.Rule {
	e, offset := c.rule(i)
	h, d := splitHeader(c.layout.family, e.fixed()), &c.layout.builder
	d.Begin(c.layout.family, sum)
	d.Add(addressTerm(ruleset.FieldSrc, h.src, h.srcMask, h.inverted&invertSrc != 0))
	d.Add(addressTerm(ruleset.FieldDst, h.dst, h.dstMask, h.inverted&invertDst != 0))
	d.Add(interfaceTerm(false, h.in, h.inMask, h.inverted&invertIn != 0))
	d.Add(interfaceTerm(true, h.out, h.outMask, h.inverted&invertOut != 0))
	if h.protocol != 0 {
		d.Add(ruleset.ProtocolIs{Protocol: h.protocol, Not: h.inverted&invertProtocol != 0})
	}
	if h.fragment {
		d.Always(h.inverted&invertFragment != 0)
	}
	if h.class {
		d.Opaque("the traffic class")
	}
	for m := range e.allMatches() {
		d.Match(m)
	}
	switch verdict, standard := e.verdict(); {
	case !standard:
		d.Target(e.target(), c.name)
	case verdict != offset+len(e.bytes): // which is how a rule without a target goes on
		d.Act(c.layout.action(verdict, h.isGoto))
	}
	return d.End(string(d.Comment))
}

func (l *layout) action(verdict int, isGoto bool) ruleset.Action {
	switch chain := l.chainAt(verdict); {
	case verdict == verdictAccept:
		return ruleset.Accept
	case verdict == verdictDrop:
		return ruleset.Drop
	case verdict == verdictQueue:
		return ruleset.Queue
	case verdict == verdictReturn:
		return ruleset.Return
	case chain == "":
		return ruleset.Opaque{What: fmt.Sprintf("verdict %d", verdict)}
	case isGoto:
		return ruleset.Goto(chain)
	default:
		return ruleset.Jump(chain)
	}
}

func addressTerm(f ruleset.Field, raw, mask []byte, not bool) ruleset.Term {
	if slices.Max(mask) == 0 && !not {
		return nil
	}
	addr, _ := netip.AddrFromSlice(raw)
	return xtables.Network(f, addr, mask, not)
}

func interfaceTerm(out bool, raw, mask []byte, not bool) ruleset.Term {
	if mask[0] == 0 && !not {
		return nil
	}
	name, prefix := xtables.InterfaceName(raw, mask)
	return ruleset.OnInterface{Name: name, Prefix: prefix, Out: out, Not: not}
}
