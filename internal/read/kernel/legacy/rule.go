package legacy

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

// The IPT_INV_* flags, which IPv6 shares.
const invertIn, invertOut, invertSrc, invertDst, invertProtocol = 0x01, 0x02, 0x08, 0x10, 0x40

// header is struct ipt_ip or struct ip6t_ip6, with which an entry starts.
type header struct {
	src, dst, srcMask, dstMask []byte
	in, out, inMask, outMask   []byte
	protocol                   inet.Protocol
	inverted                   byte
	isGoto                     bool
	// other is set for a test of fragments or of the traffic class.
	other bool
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
		h.other, h.isGoto, h.inverted = b[0]&fragment != 0, b[0]&isGoto != 0, b[1]
	} else {
		const class, isGoto = 2, 4
		h.other, h.isGoto, h.inverted = b[1]&class != 0, b[1]&isGoto != 0, b[2]
	}
	return h
}

// Decode never fails: what it can't read becomes an [ruleset.Opaque].
func (c *chain) Decode(i int, sum uint64) ruleset.Rule {
	e, offset := c.rule(i)
	h, d := splitHeader(c.layout.family, e.fixed()), &c.layout.decoder
	d.Begin(c.layout.family, sum)
	d.Add(addressTerm(ruleset.Src, h.src, h.srcMask, h.inverted&invertSrc != 0))
	d.Add(addressTerm(ruleset.Dst, h.dst, h.dstMask, h.inverted&invertDst != 0))
	d.Add(interfaceTerm(false, h.in, h.inMask, h.inverted&invertIn != 0))
	d.Add(interfaceTerm(true, h.out, h.outMask, h.inverted&invertOut != 0))
	d.Add(protocolTerm(h.protocol, h.inverted&invertProtocol != 0))
	if h.other {
		d.Add(ruleset.Opaque{What: "option -f"})
	}
	for m := range e.allMatches() {
		d.Match(m)
	}
	switch verdict, standard := e.verdict(); {
	case !standard:
		d.Target(e.target())
	case verdict != offset+len(e.bytes): // which is how a rule without a target goes on
		d.Act(c.layout.action(verdict, h.isGoto))
	}
	return d.End()
}

func (l *layout) action(verdict int, isGoto bool) ruleset.Action {
	switch chain := l.chainAt(verdict); {
	case verdict == verdictAccept:
		return ruleset.Accept
	case verdict == verdictDrop:
		return ruleset.Drop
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

func addressTerm(side ruleset.Side, raw, mask []byte, not bool) ruleset.Term {
	addr, _ := netip.AddrFromSlice(raw)
	switch ones, bits := net.IPMask(mask).Size(); {
	case bits == 0:
		maskAddr, _ := netip.AddrFromSlice(mask)
		return ruleset.Opaque{What: fmt.Sprintf("address %v/%v", addr, maskAddr)}
	case ones == 0 && !not:
		return nil
	default:
		return ruleset.NewAddrIn(netip.PrefixFrom(addr, ones), side, not)
	}
}

// interfaceTerm goes by the mask, which covers a whole name's terminator too.
func interfaceTerm(out bool, raw, mask []byte, not bool) ruleset.Term {
	name, masked := text(raw), len(text(mask))
	if masked == 0 && !not {
		return nil
	}
	return ruleset.OnInterface{
		Name: string(name[:min(len(name), masked)]), Prefix: masked <= len(name), Out: out, Not: not,
	}
}

func protocolTerm(p inet.Protocol, not bool) ruleset.Term {
	switch {
	case p == inet.TCP || p == inet.UDP || p == inet.SCTP:
		return ruleset.ProtocolIs{Protocol: p, Not: not}
	case p == 0 || not:
		return nil
	}
	return ruleset.Never{} // some protocol that no Service has
}
