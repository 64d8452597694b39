package xtables

import (
	"bytes"
	"net"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

// match reports whether the terms that it added are the whole of a match.
func (b *Builder) match(name string, p *payload) bool {
	switch revision := p.revision; {
	case name == "comment":
		b.Comment = cString(p.data)
	case name == "nfacct":
		b.Add(ruleset.Account{Object: string(cString(p.data))})
	case name == "tcp":
		inverted := p.u8(11)
		b.bothPorts(p, inverted)
		b.TCPFlags(p.u8(9), p.u8(10), inverted&4 != 0)
		return p.u8(8) == 0 || b.TCPOption(p.u8(8), inverted&8 != 0)
	case name == "udp":
		b.bothPorts(p, p.u8(8))
	case name == "statistic":
		b.statistic(p)
	case name == "conntrack" && revision >= 1 && revision <= 3:
		return b.conntrack(p)
	case name == "state":
		b.Add(States(p.u32(0), false))
	case name == "mark" && revision == 1:
		b.Add(Number(ruleset.FieldMark, p.u32(4), p.u32(0), p.u32(0), p.u8(8) != 0))
	case name == "connmark" && revision == 1:
		b.Add(Number(ruleset.FieldConnMark, p.u32(4), p.u32(0), p.u32(0), p.u8(8) != 0))
	case name == "recent" && revision <= 1:
		const commands = 0x0f
		return b.Recent(Recent{
			Command: p.u8(8) & commands, List: string(p.text(10, 200)), Seconds: p.u32(0), Hits: p.u32(4),
			ByDst: p.u8(210) != 0, Not: p.u8(9) != 0,
		})
	case name == "sctp":
		return b.sctp(p)
	case name == "multiport" && revision == 1:
		return b.multiport(p)
	case name == "iprange" && revision == 1:
		b.addrRanges(p)
	case name == "addrtype" && revision <= 1:
		b.addrTypes(p)
	case name == "set" && revision >= 1 && revision <= 4:
		return b.ipset(p)
	case name == "ipvs":
		return b.ipvs(p)
	default:
		return b.firewallMatch(name, p)
	}
	return true
}

// firewallMatch reads the matches that kube-proxy never writes.
func (b *Builder) firewallMatch(name string, p *payload) bool {
	switch revision := p.revision; {
	case name == "icmp", name == "icmp6":
		b.ICMP(p.u8(0), p.u8(1), p.u8(2), p.u8(3)&1 != 0)
	case name == "physdev":
		b.physdev(p)
	case name == "pkttype":
		b.Add(Between(ruleset.FieldPacketType, p.u32(0), p.u32(0), p.u32(4) != 0))
	case name == "owner" && revision == 1:
		return b.owner(p)
	case name == "rpfilter":
		flags := p.u8(0)
		b.Add(ruleset.ReversePath{
			Loose: flags&1 != 0, Mark: flags&2 != 0, AcceptLocal: flags&4 != 0, Not: flags&8 != 0,
		})
	case name == "limit":
		b.Add(Limit("rate limit", false))
	case name == "hashlimit" && revision >= 1 && revision <= 3:
		const above = 1 << 4
		modeAt := [...]int{1: 16, 2: 272, 3: 272}[revision]
		b.Add(Limit("rate limit", p.u32(modeAt)&above != 0))
	case name == "connlimit" && revision == 1:
		b.Add(ConnectionLimit(p.u32(16), p.u32(20)&1 == 0))
	case name == "quota":
		b.Add(Limit("quota", p.u32(0)&1 != 0))
	case name == "connbytes":
		const packets, average = 0, 2
		from, to := p.u64(0), p.u64(8) // the negation swaps them
		return from <= to && p.u8(16) != average && b.Traffic(from, p.u8(16) == packets)
	case name == "string" && revision == 1:
		if pattern := p.text(20, 128); len(pattern) == int(p.u8(148)) && p.u8(149)&1 == 0 {
			b.Search(string(pattern))
		}
		return false
	case name == "length":
		b.Add(Between(ruleset.FieldLength, p.u16(0), p.u16(2), p.u8(4) != 0))
	case name == "ttl", name == "hl":
		b.HopLimit(p.u8(0), p.u8(1))
	case name == "tcpmss":
		b.Add(Unless(p.u8(4) != 0, Between(ruleset.FieldMSS, p.u16(0), p.u16(2), false)))
	case name == "helper": // only a connection that another one expected has a helper to match
		b.Always(p.u32(0) != 0)
	case name == "ipv6header":
		b.Headers(p.u8(0)&1 != 0, p.u8(0)&^1 != 0, p.u8(2) != 0, p.u8(1) != 0)
	case NeedsHeader(name):
		b.Always(false)
	default:
		return false
	}
	return true
}

// bothPorts reads the start of struct xt_tcp and struct xt_udp.
func (b *Builder) bothPorts(p *payload, inverted uint8) {
	b.Ports(ruleset.FieldSrcPort, p.u16(0), p.u16(2), inverted&1 != 0)
	b.Ports(ruleset.FieldPort, p.u16(4), p.u16(6), inverted&2 != 0)
}

// sctp reads struct xt_sctp_info.
func (b *Builder) sctp(p *payload) bool {
	const src, dst = 1, 2
	given, inverted := p.u32(284), p.u32(288)
	if given&src != 0 {
		b.Ports(ruleset.FieldSrcPort, p.u16(4), p.u16(6), inverted&src != 0)
	}
	if given&dst != 0 {
		b.Ports(ruleset.FieldPort, p.u16(0), p.u16(2), inverted&dst != 0)
	}
	return given&^(src|dst) == 0
}

// multiport reads struct xt_multiport_v1.
func (b *Builder) multiport(p *payload) bool {
	const src, dst, maxPorts = 0, 1, 15
	count := int(p.u8(1))
	if count > maxPorts {
		return false
	}
	var ranges []ruleset.PortIn
	for i := 0; i < count; i++ {
		from := p.u16(2 + 2*i)
		if p.u8(32+i) != 0 && i+1 < count {
			i++
		}
		ranges = append(ranges, ruleset.PortIn{From: from, To: p.u16(2 + 2*i)})
	}
	b.Multiport(ranges, p.u8(0) != dst, p.u8(0) != src, p.u8(47) != 0)
	return true
}

// statistic reads struct xt_statistic_info.
func (b *Builder) statistic(p *payload) {
	const modeRandom, invert = 0, 1
	share := float64(p.u32(4)) / (1 << 31)
	if p.u16(0) != modeRandom {
		share = 1 / (float64(p.u32(4)) + 1) // every nth
	}
	if p.u16(2)&invert != 0 {
		share = 1 - share
	}
	b.Add(ruleset.Probability(share))
}

// conntrack reads struct xt_conntrack_mtinfo1, 2 or 3.
func (b *Builder) conntrack(p *payload) bool {
	const state, protocol, firstAddr, status, expires, firstPort, direction = 1, 2, 4, 1 << 6, 1 << 7, 1 << 8, 1 << 12
	given, inverted := p.u16(146), p.u16(148)
	states, statuses := uint32(p.u8(150)), uint32(p.u8(151))
	if p.revision > 1 {
		states, statuses = uint32(p.u16(150)), uint32(p.u16(152))
	}
	var tests []ruleset.Term
	if given&protocol != 0 {
		tests = append(tests, Between(ruleset.FieldProtocol, p.u16(136), p.u16(136), inverted&protocol != 0))
	}
	for i, f := range [...]ruleset.Field{
		ruleset.FieldOriginalSrc, ruleset.FieldOriginalDst, ruleset.FieldReplySrc, ruleset.FieldReplyDst,
	} {
		if bit := uint16(firstAddr << i); given&bit != 0 {
			mask := p.mask(32*i + 16)
			tests = append(tests, Network(f, Masked(p.addr(32*i), mask), mask, inverted&bit != 0))
		}
	}
	for i, f := range [...]ruleset.Field{
		ruleset.FieldOriginalSrcPort, ruleset.FieldOriginalPort, ruleset.FieldReplySrcPort, ruleset.FieldReplyPort,
	} {
		switch bit := uint16(firstPort << i); {
		case given&bit == 0:
		case p.revision == 3:
			tests = append(tests, Between(f, p.u16(138+2*i), p.u16(154+2*i), inverted&bit != 0))
		default:
			tests = append(tests, Between(f, p.port(138+2*i), p.port(138+2*i), inverted&bit != 0))
		}
	}
	if given&status != 0 {
		tests = append(tests, Status(statuses, inverted&status != 0))
	}
	if given&direction != 0 {
		tests = append(tests, Direction(inverted&direction != 0))
	}
	var stateTest *ruleset.StateIn
	if given&state != 0 {
		stateTest = ConntrackStates(states, inverted&state != 0)
	}
	b.Conntrack(stateTest, tests)
	return given&expires == 0
}

// addrRanges reads struct xt_iprange_mtinfo.
func (b *Builder) addrRanges(p *payload) {
	for i, f := range [...]ruleset.Field{ruleset.FieldSrc, ruleset.FieldDst} {
		if flags := p.u8(64) >> i; flags&1 != 0 {
			b.Add(AddrRange(f, p.addr(32*i), p.addr(32*i+16), flags&0x10 != 0))
		}
	}
}

// addrTypes reads struct xt_addrtype_info, or its successor.
func (b *Builder) addrTypes(p *payload) {
	const onIn, onOut = 4, 8
	flags := p.u32(4)
	if p.revision == 0 {
		flags = min(p.u32(4), 1) | min(p.u32(8), 1)<<1
	}
	for i, side := range [...]ruleset.Side{ruleset.Src, ruleset.Dst} {
		b.AddrType(TypeField(side, flags&onIn != 0, flags&onOut != 0), p.u16(2*i), flags>>i&1 != 0)
	}
}

// ipset reads struct xt_set_info. From revision 3, tests of an element's counters follow it, and then flags.
func (b *Builder) ipset(p *payload) bool {
	const invert, returnNoMatch, skipCounters = 1, 1 << 7, 1<<3 | 1<<4
	flags := p.u8(3)
	testsCounters := p.revision >= 3 && (len(bytes.Trim(p.bytes(8, 32), "\x00")) > 0 || p.u32(40)&^skipCounters != 0)
	if flags&returnNoMatch != 0 || testsCounters {
		return false
	}
	b.Add(ruleset.InIPSet{
		Set: ruleset.IPSetNumber(p.u16(0)), Dimensions: p.u8(2), Sources: flags >> 1, Not: flags&invert != 0,
	})
	return true
}

// ipvs reads struct xt_ipvs_mtinfo.
func (b *Builder) ipvs(p *payload) bool {
	const property, server = 1, 2 | 4 | 8 // XT_IPVS_IPVS_PROPERTY; PROTO, VADDR and VPORT
	ones, _ := net.IPMask(p.mask(16)).Size()
	if p.u8(38) != 0 || p.u8(39)&^property != server || ones != 8*p.addrLen {
		return false
	}
	b.VirtualServer(p.addr(0), p.port(32), inet.Protocol(p.u8(34)))
	return true
}

// physdev reads struct xt_physdev_info, in the order in which iptables prints it.
func (b *Builder) physdev(p *payload) {
	const in, out, isBridged, isIn, isOut = 1, 2, 4, 8, 16
	for _, bit := range [...]uint8{isIn, in, isOut, out, isBridged} {
		switch not := p.u8(64)&bit != 0; {
		case p.u8(65)&bit == 0:
		case bit == in || bit == out:
			at := 32 * int(bit-in)
			name, prefix := InterfaceName(p.bytes(at, 16), p.bytes(at+16, 16))
			b.BridgePort(ruleset.OnBridgePort{Name: name, Prefix: prefix, Out: bit == out, Not: not})
		default:
			b.Bridged(bit != isIn, not)
		}
	}
}

// owner reads struct xt_owner_match_info. A packet without a socket passes the options that are negated.
func (b *Builder) owner(p *payload) bool {
	const user, group, socket = 1, 2, 4
	given, inverted := p.u8(16), p.u8(17)
	if given&^(user|group|socket) != 0 {
		return false
	}
	if given&socket != 0 {
		b.Add(Unless(inverted&socket != 0, Has(ruleset.FieldUser)))
	}
	for i, f := range [...]ruleset.Field{ruleset.FieldUser, ruleset.FieldGroup} {
		if given>>i&1 != 0 {
			b.Add(Unless(inverted>>i&1 != 0, Between(f, p.u32(8*i), p.u32(8*i+4), false)))
		}
	}
	return true
}
