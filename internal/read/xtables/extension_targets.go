package xtables

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

// target reports whether it read a target's arguments.
func (b *Builder) target(name, chain string, p *payload) bool {
	switch name {
	case "DNAT", "SNAT", "MASQUERADE", "REDIRECT", "NETMAP":
		nat, ok := b.nat(p)
		b.Act(nat.Action(name, chain))
		return ok && b.Rule.Action != nil
	case "MARK":
		b.Add(ruleset.SetMark{Flip: p.u32(0), Keep: ^p.u32(4)})
		return p.revision == 2
	case "CONNMARK":
		return b.connMark(p)
	case "CT":
		const noTrack, oneWayOrByMark = 1, 4 | 8 | 16
		t := ruleset.Track{Skip: p.u16(0)&noTrack != 0}
		if t.Unknown = !t.Skip && p.u16(0)&oneWayOrByMark != 0; !t.Skip && !t.Unknown {
			t.Zone = p.u16(2)
		}
		b.Add(t)
		return true
	case "SET":
		return b.addToSet(p)
	case "TTL", "HL":
		const set, increase = 0, 1
		return p.u8(0) == increase || p.u8(0) == set && SparesPacket(p.u8(1))
	}
	return false
}

// nat reads struct nf_nat_ipv4_multi_range_compat, or struct nf_nat_range and its successor.
func (b *Builder) nat(p *payload) (n NAT, ok bool) {
	flagsAt, addrsAt, addrSize := 0, 4, 16
	if b.Family == inet.IPv4 && p.revision == 0 {
		flagsAt, addrsAt, addrSize = 4, 8, 4
	}
	flags := p.u32(flagsAt)
	end := func(i int) netip.AddrPort {
		var addr netip.Addr
		var port uint16
		if flags&unix.NF_NAT_RANGE_MAP_IPS != 0 {
			addr = p.addr(addrsAt + i*addrSize)
		}
		if flags&unix.NF_NAT_RANGE_PROTO_SPECIFIED != 0 {
			port = p.port(addrsAt + 2*addrSize + 2*i)
		}
		return netip.AddrPortFrom(addr, port)
	}
	n = NAT{From: end(0), To: end(1), Random: flags&unix.NF_NAT_RANGE_PROTO_RANDOM_ALL != 0}
	return n, flags&unix.NF_NAT_RANGE_PROTO_OFFSET == 0
}

// connMark reads struct xt_connmark_tginfo1, or tginfo2, which has a shift before the mode.
func (b *Builder) connMark(p *payload) bool {
	const set, restore = 0, 2
	mode, shift := p.u8(12), uint8(0)
	if p.revision == 2 {
		mode, shift = p.u8(14), p.u8(13)
	}
	if mode == set {
		b.Add(SetConnMark(^p.u32(4), p.u32(0)))
	} else {
		b.Add(CopyMark(mode == restore, p.u32(8), p.u32(4)))
	}
	return shift == 0 && (p.revision == 1 || p.revision == 2)
}

// addToSet reads struct xt_set_info_target_v1 and its successors, if they only add one address to a set.
func (b *Builder) addToSet(p *payload) bool {
	const none, source = 0xffff, 2
	b.Add(ruleset.Remember{List: ruleset.IPSetNumber(p.u16(0)), ByDst: p.u8(3)&source == 0})
	return p.revision > 0 && p.u16(0) != none && p.u8(2) == 1 && p.u16(4) == none &&
		(p.revision < 3 || p.u16(8) == none)
}
