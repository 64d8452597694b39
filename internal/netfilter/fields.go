package netfilter

import (
	"math"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/node/ruleset"
)

// number is what is known of a field: that it lies in a range, or else some of its bits.
type number struct {
	low, high uint32
	unknown   uint32
	// only is zero, or has a bit for each value of the range that is possible.
	only uint32
	// picked is set for a port that the kernel picks at random from the range.
	picked bool
}

func exactly(n uint32) number { return number{low: n, high: n} }

func anyNumber() number { return number{high: math.MaxUint32} }

func (n number) isExact() bool { return n.low == n.high && n.unknown == 0 }

func (n number) bits() Bits {
	if n.low != n.high {
		return unknownBits()
	}
	return Bits{n.low, n.unknown}
}

func (t *tester) numberIn(term ruleset.FieldIn) Answer {
	n, has := t.number(term.Field)
	if !has {
		return No
	}
	return t.within(n, term.Mask, term.From, term.To).unless(term.Not)
}

// within tests from <= n&mask <= to.
func (t *tester) within(n number, mask, from, to uint32) Answer {
	low, high := n.low, n.high
	switch {
	case n.only != 0:
		var passing uint32
		for v := low; v <= high; v++ {
			if from <= v&mask && v&mask <= to {
				passing |= 1 << v
			}
		}
		if passing &= n.only; passing != 0 && passing != n.only {
			return Maybe
		}
		return Is(passing != 0)
	case low == high && from == to && (low^from)&mask&^n.unknown != 0:
		return No
	case low == high:
		low, high = low&mask, (low|n.unknown)&mask
	case mask&0xffff != 0xffff || high > 0xffff && mask != math.MaxUint32:
		low, high = 0, mask
	}
	switch {
	case from <= low && high <= to:
		t.ordinary = t.ordinary || n.picked
		return Yes
	case to < low || high < from:
		t.ordinary = t.ordinary || n.picked
		return No
	case !n.picked:
		return Maybe
	}
	// A rule for a few ports, such as a VPN's, is not about a client that happens to get one of them.
	const few = 0.01
	switch part := float64(min(to, high)-max(from, low)+1) / float64(high-low+1); {
	case part < few:
		t.ordinary = true
		return No
	case part > 1-few:
		t.ordinary = true
		return Yes
	}
	return Maybe
}

func portNumber(e *End) number {
	return number{low: uint32(e.Ports.From), high: uint32(e.Ports.To), picked: e.Ports.From != e.Ports.To}
}

func markNumber(b Bits) number { return number{low: b.Value, high: b.Value, unknown: b.Unknown} }

func (p *Packet) hasPorts() bool {
	return p.Protocol == inet.TCP || p.Protocol == inet.UDP || p.Protocol == inet.SCTP
}

// number returns a field that is no address or name, and whether the packet has it.
func (t *tester) number(f ruleset.Field) (_ number, has bool) {
	p := t.packet
	switch f {
	case ruleset.FieldPort:
		return portNumber(&p.Dst), p.hasPorts()
	case ruleset.FieldSrcPort:
		return portNumber(&p.Src), p.hasPorts()
	case ruleset.FieldProtocol:
		return exactly(uint32(p.Protocol)), true
	case ruleset.FieldMark:
		t.readLabels = true
		if t.example {
			return exactly(p.Mark.Value), true
		}
		return markNumber(p.Mark), true
	case ruleset.FieldFamily:
		return exactly(inet.PerFamily[uint32]{unix.NFPROTO_IPV4, unix.NFPROTO_IPV6}[t.family]), true
	case ruleset.FieldEtherType:
		return exactly(inet.PerFamily[uint32]{unix.ETH_P_IP, unix.ETH_P_IPV6}[t.family]), true
	case ruleset.FieldTCPFlags:
		const syn, ack = ruleset.FlagSYN, ruleset.FlagACK
		flags := [...]uint32{Request: syn, Reply: syn | ack, Ack: ack, Discovery: 0}
		return exactly(flags[p.Role]), p.Protocol == inet.TCP
	case ruleset.FieldICMPType:
		return exactly(uint32(p.ICMPType)), p.Role == Discovery
	case ruleset.FieldICMPCode:
		return exactly(0), p.Role == Discovery
	case ruleset.FieldPacketType:
		if p.Dst.Addr.IsMulticast() {
			return exactly(unix.PACKET_MULTICAST), true
		}
		return exactly(unix.PACKET_HOST), true
	case ruleset.FieldHopLimit, ruleset.FieldLength, ruleset.FieldMSS:
		return p.usual(f, t.family)
	case ruleset.FieldInIndex:
		return t.index(p.In), true
	case ruleset.FieldOutIndex:
		return t.index(p.Out), true
	case ruleset.FieldUser, ruleset.FieldGroup:
		return anyNumber(), p.FromSocket
	case ruleset.FieldDstType:
		return t.routeType(f, ruleset.Dst, Interface{}), true
	case ruleset.FieldSrcType:
		return t.routeType(f, ruleset.Src, Interface{}), true
	case ruleset.FieldDstTypeOnIn:
		return t.routeType(f, ruleset.Dst, p.In), true
	case ruleset.FieldSrcTypeOnIn:
		return t.routeType(f, ruleset.Src, p.In), true
	case ruleset.FieldDstTypeOnOut:
		return t.routeType(f, ruleset.Dst, p.Out), true
	case ruleset.FieldSrcTypeOnOut:
		return t.routeType(f, ruleset.Src, p.Out), true
	case ruleset.FieldUnknown, ruleset.FieldNumber:
		return anyNumber(), true
	default:
		return t.conntrackNumber(f)
	}
}

// usual returns the range that a field has in the packets of any ordinary host.
func (p *Packet) usual(f ruleset.Field, family inet.Family) (_ number, has bool) {
	const tcpHeader, tcpOptions = 20, 40
	ipHeader := inet.PerFamily[uint32]{20, 40}[family]
	switch {
	case f == ruleset.FieldMSS:
		return number{low: 536, high: 65495}, p.Protocol == inet.TCP && p.Role != Ack
	case f == ruleset.FieldHopLimit && p.Role == Discovery:
		return exactly(255), true
	case f == ruleset.FieldHopLimit:
		return number{low: 16, high: 255}, true // hosts start at 64 or more
	case p.Protocol == inet.TCP:
		return number{low: ipHeader + tcpHeader, high: ipHeader + tcpHeader + tcpOptions}, true
	}
	return number{low: ipHeader + 9, high: math.MaxUint16}, true
}

func (t *tester) index(i Interface) number {
	switch {
	case i.Link != nil && !t.standsForAllPods(i) && i.Link.Index < routing.FirstMadeUp:
		return exactly(uint32(i.Link.Index))
	case i == Interface{}:
		return exactly(0)
	}
	return number{low: 2, high: math.MaxUint32}
}

func (t *tester) conntrackNumber(f ruleset.Field) (_ number, has bool) {
	t.readLabels = true
	p := t.packet
	switch {
	case t.table.ID.Layer == ruleset.LayerBridge: // whether conntrack has seen the packet depends on the modules
		return anyNumber(), true
	case f == ruleset.FieldState:
		return exactly(p.state()), true
	case p.tracking == template || p.tracking == templateWithUnknownZone:
		return anyNumber(), true
	case p.tracking != tracked:
		return number{}, false
	}
	switch e := &p.Entry; f {
	case ruleset.FieldConnMark:
		return markNumber(p.connMark), true
	case ruleset.FieldStatus:
		return exactly(e.Status), true
	case ruleset.FieldZone:
		return exactly(uint32(e.Zone)), true
	case ruleset.FieldDirection:
		return exactly(uint32(Is(p.Returns) / Yes)), true
	case ruleset.FieldOriginalPort:
		return portNumber(&e.Original.Dst), true
	case ruleset.FieldOriginalSrcPort:
		return portNumber(&e.Original.Src), true
	case ruleset.FieldReplyPort:
		return portNumber(&e.Reply.Dst), true
	case ruleset.FieldReplySrcPort:
		return portNumber(&e.Reply.Src), true
	default:
		return anyNumber(), true
	}
}

// address returns a field that is an address, or nil if the packet lacks it.
func (t *tester) address(f ruleset.Field) *End {
	p := t.packet
	switch f {
	case ruleset.FieldDst:
		return &p.Dst
	case ruleset.FieldSrc:
		return &p.Src
	default:
	}
	t.readLabels = true
	switch {
	case t.table.ID.Layer == ruleset.LayerBridge, p.tracking == template, p.tracking == templateWithUnknownZone:
		return &End{}
	case p.tracking != tracked:
		return nil
	case f == ruleset.FieldOriginalDst:
		return &p.Entry.Original.Dst
	case f == ruleset.FieldOriginalSrc:
		return &p.Entry.Original.Src
	case f == ruleset.FieldReplyDst:
		return &p.Entry.Reply.Dst
	}
	return &p.Entry.Reply.Src
}
