package nft

import (
	"encoding/binary"
	"math"
	"net"
	"net/netip"
	"time"

	"github.com/google/nftables/xt"
	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kernel/nfnl"
)

// extension is an x_tables match or target inside an nf_tables rule, as
// iptables-nft writes them. Both kinds number their attributes alike.
type extension struct {
	name     []byte
	revision uint32
	info     nfnl.Attrs
}

func splitExtension(data nfnl.Attrs) extension {
	var e extension
	for typ, a := range data.All() {
		switch typ {
		case unix.NFTA_MATCH_NAME:
			e.name = a.Text()
		case unix.NFTA_MATCH_REV:
			e.revision = uint32(a.Uint())
		case unix.NFTA_MATCH_INFO:
			e.info = a
		}
	}
	return e
}

func (e extension) u16(at int) uint16 { return binary.NativeEndian.Uint16(e.info[at:]) }
func (e extension) u32(at int) uint32 { return binary.NativeEndian.Uint32(e.info[at:]) }

// typed returns the payload as the library decodes it, or nil.
func (d *decoder) typed(name string, e extension) xt.InfoAny {
	var info xt.InfoAny
	err := guard(func() (err error) {
		info, err = xt.Unmarshal(name, xt.TableFamily(protoOf(d.family)), e.revision, e.info)
		return err
	})
	if err != nil {
		return nil
	}
	return info
}

func (d *decoder) match(data nfnl.Attrs) {
	e := splitExtension(data)
	ok := true
	switch name, size := string(e.name), len(e.info); {
	case name == "comment":
		d.comment = e.info.Text()
	case name == "nfacct":
		d.add(ruleset.Account{Object: string(e.info.Text())})
	case name == "statistic" && size >= 8:
		d.statistic(e)
	case name == "recent" && size >= 211:
		ok = d.recent(e)
	case name == "sctp" && size >= 292:
		ok = d.sctp(e)
	case name == "multiport" && e.revision == 1 && size >= 48:
		ok = d.multiport(e)
	case name == "iprange" && e.revision == 1 && size >= 65:
		d.addrRanges(e)
	case name == "set" && size >= 4 && e.revision > 0:
		ok = d.ipset(e)
	case name == "ipvs" && size >= 40:
		ok = d.ipvs(e)
	case name == "physdev" && size >= 66:
		const isIn = 8 // XT_PHYSDEV_OP_ISIN
		if ok = e.info[65] == isIn; ok {
			d.add(ruleset.FromBridge{Not: e.info[64]&isIn != 0})
		}
	case name == "state" && size >= 4:
		d.add(stateIn(e.u32(0), false))
	case name == "mark" && e.revision == 1 && size >= 9:
		d.add(ruleset.MarkIs{Value: e.u32(0), Mask: e.u32(4), Not: e.info[8] != 0})
	default:
		ok = d.typedMatch(d.typed(string(e.name), e))
	}
	if !ok {
		d.opaque("match " + string(e.name))
	}
}

func (d *decoder) typedMatch(info xt.InfoAny) bool {
	anyPort := [2]uint16{0, math.MaxUint16}
	switch m := info.(type) {
	case *xt.Tcp:
		d.ports(m.DstPorts, m.InvFlags&xt.TcpInvDestPorts != 0)
		return m.SrcPorts == anyPort && m.Option == 0 && m.FlagsMask == 0 && m.InvFlags&^xt.TcpInvDestPorts == 0
	case *xt.Udp:
		d.ports(m.DstPorts, m.InvFlags&xt.UdpInvDestPorts != 0)
		return m.SrcPorts == anyPort && m.InvFlags&^xt.UdpInvDestPorts == 0
	case *xt.AddrTypeV1:
		const invertSource, invertDest = 1, 2
		return m.Flags&^(invertSource|invertDest) == 0 &&
			d.addrType(ruleset.Src, m.Source, m.Flags&invertSource != 0) &&
			d.addrType(ruleset.Dst, m.Dest, m.Flags&invertDest != 0)
	case *xt.ConntrackMtinfo3:
		const stateSNAT, stateDNAT = 1 << 6, 1 << 7
		if xt.ConntrackFlags(m.MatchFlags)&^xt.ConntrackStateAlias != xt.ConntrackState {
			return false
		}
		not := xt.ConntrackFlags(m.InvertFlags)&xt.ConntrackState != 0
		t := stateIn(uint32(m.StateMask), not)
		t.SNAT, t.DNAT = m.StateMask&stateSNAT != 0, m.StateMask&stateDNAT != 0
		d.add(t)
		return true
	}
	return false
}

func (d *decoder) ports(r [2]uint16, not bool) {
	if not || r != [2]uint16{0, math.MaxUint16} {
		d.add(ruleset.PortIn{From: r[0], To: r[1], Not: not})
	}
}

func (d *decoder) addrType(side ruleset.Side, types uint16, not bool) bool {
	switch xt.AddrTypeFlags(types) {
	case xt.AddrTypeLocal:
		d.add(ruleset.AddrLocal{Side: side, Not: not})
	case xt.AddrTypeBroadcast, xt.AddrTypeAnycast, xt.AddrTypeMulticast:
		d.never(not)
	default:
		return types == 0
	}
	return true
}

// ipset reads struct xt_set_info, with which every revision but the first starts. What follows
// it tests the counters of an element.
func (d *decoder) ipset(e extension) bool {
	const invert, dimensions = 1, 0x7e
	if flags := e.info[3]; flags&^(invert|dimensions) == 0 && isZero(e.info[4:]) {
		d.add(ruleset.InIPSet{Set: ruleset.IPSetNumber(e.u16(0)), Sources: flags >> 1, Not: flags&invert != 0})
		return true
	}
	return false
}

// ipvs reads struct xt_ipvs_mtinfo in the one form that kube-proxy writes, which names a virtual server in full.
func (d *decoder) ipvs(e extension) bool {
	const property, server = 1, 2 | 4 | 8 // XT_IPVS_IPVS_PROPERTY; PROTO, VADDR and VPORT
	addr, _ := netip.AddrFromSlice(e.info[:d.addrLen()])
	bits, _ := net.IPMask(e.info[16:][:d.addrLen()]).Size()
	if e.info[38] != 0 || e.info[39]&^property != server || bits != addr.BitLen() {
		return false
	}
	to := netip.AddrPortFrom(addr, binary.BigEndian.Uint16(e.info[32:]))
	d.add(ruleset.ViaIPVS{To: to, Protocol: inet.Protocol(e.info[34])})
	return true
}

// statistic reads struct xt_statistic_info.
func (d *decoder) statistic(e extension) {
	const modeRandom, invert = 0, 1
	p := float64(e.u32(4)) / (1 << 31)
	if e.u16(0) != modeRandom {
		p = 1 / (float64(e.u32(4)) + 1) // every nth
	}
	if e.u16(2)&invert != 0 {
		p = 1 - p
	}
	d.add(ruleset.Probability(p))
}

// recent reads struct xt_recent_mtinfo.
func (d *decoder) recent(e extension) bool {
	const check, set, update, reap = 1, 2, 4, 32
	hits, command, inverted := e.u32(4), e.info[8]&^reap, e.info[9] != 0
	list, onDestination := string(e.info[10:210].Text()), e.info[210] != 0
	switch {
	case inverted || onDestination || hits != 0:
		return false
	case command == set:
		d.add(ruleset.Remember{List: list})
	case command == check || command == update:
		d.add(ruleset.Recall{List: list, Within: time.Duration(e.u32(0)) * time.Second})
	default:
		return false
	}
	return true
}

// sctp reads struct xt_sctp_info.
func (d *decoder) sctp(e extension) bool {
	const destPorts = 2
	flags, inverted := e.u32(284), e.u32(288)
	if flags&destPorts != 0 {
		d.ports([2]uint16{e.u16(0), e.u16(2)}, inverted&destPorts != 0)
	}
	return flags&^destPorts == 0
}

// multiport reads struct xt_multiport_v1.
func (d *decoder) multiport(e extension) bool {
	const destination, maxPorts = 1, 15
	count := int(e.info[1])
	if e.info[0] != destination || count > maxPorts {
		return false
	}
	t := ruleset.PortAmong{Not: e.info[47] != 0}
	for i := 0; i < count; i++ {
		from := e.u16(2 + 2*i)
		if e.info[32+i] != 0 && i+1 < count {
			i++
		}
		t.Ranges = append(t.Ranges, ruleset.PortIn{From: from, To: e.u16(2 + 2*i)})
	}
	d.add(t)
	return true
}

// addrRanges reads struct xt_iprange_mtinfo.
func (d *decoder) addrRanges(e extension) {
	for i, side := range [...]ruleset.Side{ruleset.Src, ruleset.Dst} {
		if flags := e.info[64] >> i; flags&1 != 0 {
			from, _ := netip.AddrFromSlice(e.info[32*i:][:d.addrLen()])
			to, _ := netip.AddrFromSlice(e.info[32*i+16:][:d.addrLen()])
			d.add(ruleset.AddrBetween{From: from, To: to, Side: side, Not: flags&0x10 != 0})
		}
	}
}

func (d *decoder) target(data nfnl.Attrs) {
	switch e := splitExtension(data); string(e.name) {
	case "MARK":
		if e.revision == 2 && len(e.info) >= 8 {
			d.add(ruleset.SetMark{Flip: e.u32(0), Keep: ^e.u32(4)})
		} else {
			d.add(ruleset.LoseMark())
		}
	case "CONNMARK":
		d.add(ruleset.LoseMark())
	case "DNAT":
		d.act(d.natRange("DNAT", e))
	case "REDIRECT", "NETMAP": // these share a layout
		d.act(d.natRange("REDIRECT", e))
	default:
		if a := ruleset.Extension(string(e.name)); a != nil {
			d.act(a)
		}
	}
}

func (d *decoder) natRange(layout string, e extension) ruleset.Action {
	opaque := ruleset.Opaque{What: "target " + string(e.name)}
	// In this form the library allocates as many ranges as the payload claims.
	if protoOf(d.family) == unix.NFPROTO_IPV4 && e.revision == 0 && native(e.info, 0) != 1 {
		return opaque
	}
	switch r := d.typed(layout, e).(type) {
	case *xt.NatRange2:
		return ruleset.Translation(natEnd(r.MinIP, r.MinPort), natEnd(r.MaxIP, r.MaxPort))
	case *xt.NatRange:
		return ruleset.Translation(natEnd(r.MinIP, r.MinPort), natEnd(r.MaxIP, r.MaxPort))
	case *xt.NatIPv4MultiRangeCompat:
		only := (*r)[0]
		return ruleset.Translation(natEnd(only.MinIP, only.MinPort), natEnd(only.MaxIP, only.MaxPort))
	}
	return opaque
}

func natEnd(ip net.IP, port uint16) netip.AddrPort {
	addr, _ := netip.AddrFromSlice(ip)
	if addr.IsUnspecified() {
		addr = netip.Addr{}
	}
	return netip.AddrPortFrom(addr, port)
}
