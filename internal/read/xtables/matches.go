package xtables

import (
	"math"
	"net/netip"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

// Each match here mirrors its xt_*.c in https://github.com/torvalds/linux/tree/v6.1/net/netfilter.

// Ports adds a test of a port, unless every port passes it.
func (b *Builder) Ports(f ruleset.Field, from, to uint16, not bool) {
	if not || from != 0 || to != math.MaxUint16 {
		b.Add(Between(f, from, to, not))
	}
}

// TCPFlags adds the test flags&mask == set, unless every packet passes it.
func (b *Builder) TCPFlags(mask, set uint8, not bool) {
	if not || mask|set != 0 {
		b.Add(Number(ruleset.FieldTCPFlags, uint32(mask), uint32(set), uint32(set), not))
	}
}

// OptionMSS is the one TCP option that every SYN has, and no other packet.
const OptionMSS = 2

// TCPOption adds the test that a packet has an option, and reports whether that can be decided.
func (b *Builder) TCPOption(kind uint8, not bool) bool {
	if kind == OptionMSS {
		b.Add(Unless(not, Has(ruleset.FieldMSS)))
	}
	return kind == OptionMSS
}

// Multiport adds a test of the source port, the destination port, or either.
func (b *Builder) Multiport(ranges []ruleset.PortIn, src, dst, not bool) {
	if !src {
		b.Add(ruleset.PortAmong{Ranges: ranges, Not: not})
		return
	}
	var tests []ruleset.Term
	for _, r := range ranges {
		tests = append(tests, Between(ruleset.FieldSrcPort, r.From, r.To, false))
	}
	if dst {
		tests = append(tests, ruleset.PortAmong{Ranges: ranges})
	}
	b.Add(anyOf(not, tests...))
}

// AnyICMP is the type that stands for all in IPv4.
const AnyICMP = 0xff

// ICMP adds a test of a type, and of a range of codes.
func (b *Builder) ICMP(typ, from, to uint8, not bool) {
	switch {
	case typ == AnyICMP && b.Family == inet.IPv4:
		b.Always(!not)
	case from == 0 && to == math.MaxUint8:
		b.Add(Between(ruleset.FieldICMPType, typ, typ, not))
	default:
		b.All(not, Between(ruleset.FieldICMPType, typ, typ, false), Between(ruleset.FieldICMPCode, from, to, false))
	}
}

// TypeField returns the field for the kind of an address, which may be limited to one of the packet's interfaces.
func TypeField(side ruleset.Side, onIn, onOut bool) ruleset.Field {
	switch {
	case onIn:
		return ruleset.FieldDstTypeOnIn + ruleset.Field(side)
	case onOut:
		return ruleset.FieldDstTypeOnOut + ruleset.Field(side)
	}
	return ruleset.FieldDstType + ruleset.Field(side)
}

// AddrType adds a test of a [TypeField]. types has a bit for each RTN_* number.
func (b *Builder) AddrType(f ruleset.Field, types uint16, not bool) {
	const unspecified, unicast, multicast = 1 << unix.RTN_UNSPEC, 1 << unix.RTN_UNICAST, 1 << unix.RTN_MULTICAST
	// In IPv6 these three go by the address alone, so that a local address is unicast too,
	// and each of them must hold beside one of the other types. See match_type6.
	var required []ruleset.Term
	if b.Family == inet.IPv6 {
		if types&unspecified != 0 {
			required = append(required, Between[uint8](f, unix.RTN_UNSPEC, unix.RTN_UNSPEC, false))
		}
		for _, bit := range []uint16{unicast, multicast} {
			if types&bit != 0 {
				required = append(required, Between[uint8](f, unix.RTN_MULTICAST, unix.RTN_MULTICAST, bit == unicast))
			}
		}
		types &^= unspecified | unicast | multicast
	}
	var choices []ruleset.Term
	for kind := range uint8(16) {
		if types&(1<<kind) == 0 {
			continue
		}
		if types == 1<<kind && required == nil {
			b.Add(b.hasType(f, kind, not))
			return
		}
		choices = append(choices, b.hasType(f, kind, false))
	}
	if choices != nil {
		required = append(required, anyOf(false, choices...))
	}
	if required != nil {
		b.All(not, required...)
	}
}

// hasType returns the test for one RTN_* number. In IPv6 "unreachable" stands for any route that fails.
func (b *Builder) hasType(f ruleset.Field, kind uint8, not bool) ruleset.Term {
	switch {
	case kind != unix.RTN_UNREACHABLE || b.Family == inet.IPv4:
		return Between(f, kind, kind, not)
	case f == ruleset.FieldDstType || f == ruleset.FieldSrcType:
		return ruleset.Unroutable{Side: ruleset.Side(f - ruleset.FieldDstType), Not: not}
	}
	return ruleset.Opaque{What: "a route by one interface"}
}

// Bridged adds the test that a packet came by a bridge's port or, with out, leaves by one.
func (b *Builder) Bridged(out, not bool) {
	if out {
		b.Add(ruleset.OnBridgePort{Prefix: true, Out: true, Not: not})
	} else {
		b.Add(ruleset.FromBridge{Not: not})
	}
}

// BridgePort adds a test of that port's name.
func (b *Builder) BridgePort(t ruleset.OnBridgePort) {
	if !t.Out || !t.Not {
		b.Add(t)
		return
	}
	// The negation passes a packet that met no bridge, but not one that came by a bridge and is then routed.
	t.Not = false
	leavesByAnother := anyOf(true, ruleset.OnBridgePort{Prefix: true, Out: true, Not: true}, t)
	b.Add(anyOf(false, ruleset.FromBridge{Not: true}, leavesByAnother))
}

// The ways to test the hop limit, as the kernel numbers them.
const (
	HopsEqual = iota
	HopsNotEqual
	HopsBelow
	HopsAbove
)

// HopLimit adds a test of the TTL or hop limit.
func (b *Builder) HopLimit(mode, hops uint8) {
	from := hops
	to := hops
	switch mode {
	case HopsBelow:
		to = math.MaxUint8
	case HopsAbove:
		from = 0
	}
	b.Add(Between(ruleset.FieldHopLimit, from, to, mode != HopsEqual))
}

// NeedsHeader reports whether a match fails every packet without some extension header, whatever its options.
func NeedsHeader(match string) bool {
	switch match {
	case "frag", "rt", "hbh", "dst", "ah", "srh":
		return true
	}
	return false
}

// Headers adds the ipv6header match. It lists the transport header, extension headers, or both.
// With soft, the packet may have others too.
func (b *Builder) Headers(transport, extension, soft, not bool) {
	switch {
	case !soft:
		b.Always((transport && !extension) != not)
	case not:
		b.Always(!transport)
	default:
		b.Always(!extension)
	}
}

// Search adds what is known of the string match: that a TCP handshake, which has no data, holds no text.
// What other packets hold isn't known, so the caller adds an Opaque.
func (b *Builder) Search(pattern string) {
	const shortest = 3 // that headers don't spell by chance
	if len(pattern) >= shortest && !strings.ContainsFunc(pattern, func(r rune) bool { return r < ' ' || r > '~' }) {
		b.Add(anyOf(false, ruleset.ProtocolIs{Protocol: inet.TCP, Not: true}, Limit("search of the data", true)))
	}
}

// Traffic adds the connbytes match for a connection that has carried at least some packets or bytes.
// It reports whether that is more than a connection's start has.
func (b *Builder) Traffic(least uint64, packets bool) bool {
	const startPackets, startBytes = 3, 3000
	more := least > startBytes || packets && least > startPackets
	if more {
		b.Add(Limit("limit on a connection's traffic", true))
	}
	return more
}

// The commands of the recent match, as the kernel numbers them.
const (
	RecentCheck = 1 << iota
	RecentSet
	RecentUpdate
	RecentRemove
)

// Recent is the recent match.
type Recent struct {
	Command       uint8
	List          string
	Seconds, Hits uint32
	ByDst, Not    bool
}

// Recent adds the match, and reports whether its command is known.
func (b *Builder) Recent(r Recent) bool {
	switch r.Command {
	case RecentSet:
		b.Add(ruleset.Remember{List: r.List, ByDst: r.ByDst})
		b.Always(!r.Not)
	case RecentCheck, RecentUpdate, RecentRemove:
		t := ruleset.Recall{
			List: r.List, Within: time.Duration(r.Seconds) * time.Second, ByDst: r.ByDst,
			Update: r.Command == RecentUpdate, Remove: r.Command == RecentRemove, Not: r.Not,
		}
		if r.Hits > 1 {
			t.Hits = r.Hits
		}
		b.Add(t)
	default:
		return false
	}
	return true
}

// Conntrack adds the conntrack match. state is nil if it is not tested, and tests holds the other options.
//
// For a packet without an entry, the kernel's answer is that of the state alone, or no if that is not tested.
func (b *Builder) Conntrack(state *ruleset.StateIn, tests []ruleset.Term) {
	passesWithoutEntry := false
	if state != nil {
		b.Add(*state)
		passesWithoutEntry = state.Invalid != state.Not || state.Untracked != state.Not
	}
	for _, t := range tests {
		// The entry's protocol is the packet's, but that is a field which no packet lacks.
		if _, isProtocol := t.(ruleset.ProtocolIs); isProtocol && state == nil {
			b.Add(Tracked(false))
		}
		if passesWithoutEntry {
			t = anyOf(false, Tracked(true), t)
		}
		b.Add(t)
	}
}

// ConntrackStates returns the test for the conntrack match's own bits, which have NAT where others have untracked.
func ConntrackStates(bits uint32, not bool) *ruleset.StateIn {
	const snat, dnat, untracked = 1 << 6, 1 << 7, 1 << 8
	t := States(bits, not)
	t.SNAT, t.DNAT, t.Untracked = bits&snat != 0, bits&dnat != 0, bits&untracked != 0
	return &t
}

// Status returns the test that an entry has one of some Status bits.
func Status(bits uint32, not bool) ruleset.Term { return Number(ruleset.FieldStatus, bits, 0, 0, !not) }

// Direction returns the test that a packet goes the way of the first, or with reply the other way.
func Direction(reply bool) ruleset.Term { return Between[uint8](ruleset.FieldDirection, 0, 0, reply) }

// VirtualServer adds the ipvs match in the one form that kube-proxy writes, which names a server in full.
func (b *Builder) VirtualServer(addr netip.Addr, port uint16, protocol inet.Protocol) {
	b.Add(ruleset.ViaIPVS{To: netip.AddrPortFrom(addr, port), Protocol: protocol})
}
