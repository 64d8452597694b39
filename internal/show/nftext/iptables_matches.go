package nftext

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"strings"

	"github.com/google/nftables/xt"
	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/read/kernel/nfnl"
)

// extension is an x_tables match or target inside an nf_tables rule. Its info is a C structure from
// https://github.com/torvalds/linux/tree/master/include/uapi/linux/netfilter, named at each use.
type extension struct {
	name     string
	revision uint32
	info     nfnl.Attrs
}

func (e extension) u16(at int) uint16 { return binary.NativeEndian.Uint16(e.info[at:]) }
func (e extension) u32(at int) uint32 { return binary.NativeEndian.Uint32(e.info[at:]) }

func (e extension) text(at, size int) string { return string(e.info[at : at+size].Text()) }

// is reports whether the extension has a name, and at least size bytes of info.
func (e extension) is(name string, size int) bool { return e.name == name && len(e.info) >= size }

// extension words a match or a target, whose attributes are numbered alike.
func (l *iptablesLine) extension(flag string, data nfnl.Attrs, options func(extension) (string, bool)) string {
	e := extension{
		name:     string(data.Find(unix.NFTA_MATCH_NAME).Text()),
		revision: uint32(data.Find(unix.NFTA_MATCH_REV).Uint()), info: data.Find(unix.NFTA_MATCH_INFO),
	}
	text, ok := options(e)
	// iptables writes two old extensions as their successors, with a flag that keeps the old name.
	const notrackAlias = 2
	if e.is("CT", 2) && e.u16(0)&notrackAlias != 0 {
		return "-j NOTRACK"
	} else if e.name == "conntrack" && strings.Contains(text, "--state ") {
		e.name = "state"
	}
	if !ok {
		text = l.unknown("options")
	}
	return join(flag, e.name, text)
}

// typed returns the info as google/nftables decodes it for an extension of the given name, or nil.
func (l *iptablesLine) typed(name string, e extension) (info xt.InfoAny) {
	survives(func() (err error) {
		info, err = xt.Unmarshal(name, xt.TableFamily(l.Family), e.revision, e.info)
		return err
	})
	return info
}

// addressAt reads a union nf_inet_addr.
func (l *iptablesLine) addressAt(e extension, at int) netip.Addr {
	if l.Family == unix.NFPROTO_IPV4 {
		return netip.AddrFrom4([4]byte(e.info[at:]))
	}
	return netip.AddrFrom16([16]byte(e.info[at:]))
}

func (l *iptablesLine) match(e extension) (string, bool) {
	switch {
	case e.name == "comment":
		return "--comment " + quote(string(e.info.Text())), true
	case e.name == "nfacct":
		return "--nfacct-name  " + quote(string(e.info.Text())), true // with two spaces
	case e.is("statistic", 12): // xt_statistic_info
		if not := e.u16(2)&1 != 0; e.u16(0) == 0 {
			return "--mode random " + option(not, "--probability", fmt.Sprintf("%.11f", float64(e.u32(4))/(1<<31))),
				true
		}
		return fmt.Sprintf("--mode nth %s --packet %d", option(e.u16(2)&1 != 0, "--every", fmt.Sprint(e.u32(4)+1)),
			e.u32(8)), true
	case e.is("recent", 228) && e.revision == 1:
		return l.recent(e), true
	case e.is("sctp", 292): // xt_sctp_info
		const source, destination = 1, 2
		given, not := e.u32(284), e.u32(288)
		return join(when(given&source != 0, option(not&source != 0, "--sport", numbers(e.u16(4), e.u16(6), ":"))),
				when(given&destination != 0, option(not&destination != 0, "--dport",
					numbers(e.u16(0), e.u16(2), ":")))),
			given&^(source|destination) == 0
	case e.is("multiport", 48) && e.revision == 1:
		return multiport(e), true
	case e.is("iprange", 65) && e.revision == 1: // xt_iprange_mtinfo
		side := func(i int, name string) string {
			given := e.info[64] >> i
			return when(given&1 != 0, option(given&0x10 != 0, name,
				fmt.Sprint(l.addressAt(e, 32*i), "-", l.addressAt(e, 32*i+16))))
		}
		return join(side(0, "--src-range"), side(1, "--dst-range")), true
	case (e.is("mark", 9) || e.is("connmark", 9)) && e.revision == 1: // xt_mark_mtinfo1
		return option(e.info[8] != 0, "--mark", masked(e.u32(0), e.u32(4))), true
	case e.is("set", 4) && e.revision >= 1:
		return l.ipset(e)
	case e.is("limit", 8): // xt_rateinfo
		return rate(uint64(e.u32(0)), e.u32(4)), true
	}
	return l.hostMatch(e)
}

// hostMatch words the matches that only other programs use.
func (l *iptablesLine) hostMatch(e extension) (string, bool) {
	switch {
	case e.is("icmp", 4), e.is("icmp6", 4): // ipt_icmp
		const anyType = 0xff
		value := fmt.Sprint(e.info[0]) + when(e.info[1] != 0 || e.info[2] != 0xff, fmt.Sprint("/", e.info[1]))
		if e.name == "icmp" && e.info[0] == anyType {
			value = "any"
		}
		return option(e.info[3]&1 != 0, "--"+strings.Replace(e.name, "6", "v6", 1)+"-type", value), true
	case e.is("physdev", 66): // xt_physdev_info
		part := func(bit uint8, name, value string) string {
			return when(e.info[65]&bit != 0, option(e.info[64]&bit != 0, "--physdev-"+name, value))
		}
		return join(part(8, "is-in", ""), part(1, "in", e.text(0, 16)), part(16, "is-out", ""),
			part(2, "out", e.text(32, 16)),
			part(4, "is-bridged", "")), true
	case e.is("owner", 18) && e.revision == 1: // xt_owner_match_info
		part := func(bit uint8, name, value string) string {
			return when(e.info[16]&bit != 0, option(e.info[17]&bit != 0, name, value))
		}
		return join(part(4, "--socket-exists", ""), part(1, "--uid-owner", numbers(e.u32(0), e.u32(4), "-")),
			part(2, "--gid-owner", numbers(e.u32(8), e.u32(12), "-")), part(8, "--suppl-groups", "")), true
	case e.is("rpfilter", 1): // xt_rpfilter_info
		return when(e.info[0] != 0, flags(uint64(e.info[0]), " ", "--loose", "--validmark", "--accept-local",
			"--invert")), true
	case e.is("pkttype", 8): // xt_pkttype_info
		return option(e.u32(4) != 0, "--pkt-type",
			pick(int(e.u32(0)), "unicast", "broadcast", "multicast", "otherhost")), true
	}
	return typedMatch(l.typed(e.name, e))
}

func typedMatch(info xt.InfoAny) (string, bool) {
	switch m := info.(type) {
	case *xt.Tcp:
		return join(portOption(m.InvFlags&xt.TcpInvSrcPorts != 0, "--sport", m.SrcPorts),
			portOption(m.InvFlags&xt.TcpInvDestPorts != 0, "--dport", m.DstPorts),
			when(m.Option != 0, option(m.InvFlags&xt.TcpInvOption != 0, "--tcp-option", fmt.Sprint(m.Option))),
			tcpFlagOption(m.InvFlags&xt.TcpInvFlags != 0, m.FlagsMask, m.FlagsCmp)), true
	case *xt.Udp:
		return join(portOption(m.InvFlags&xt.UdpInvSrcPorts != 0, "--sport", m.SrcPorts),
			portOption(m.InvFlags&xt.UdpInvDestPorts != 0, "--dport", m.DstPorts)), true
	case *xt.AddrTypeV1:
		side := func(types uint16, not bool, name string) string {
			return when(types != 0, option(not, name, flags(uint64(types), ",", strings.Fields(
				"UNSPEC UNICAST LOCAL BROADCAST ANYCAST MULTICAST BLACKHOLE UNREACHABLE PROHIBIT")...)))
		}
		return join(side(m.Source, m.Flags&1 != 0, "--src-type"), side(m.Dest, m.Flags&2 != 0, "--dst-type"),
			when(m.Flags&4 != 0, "--limit-iface-in"), when(m.Flags&8 != 0, "--limit-iface-out")), true
	case *xt.ConntrackMtinfo3:
		return conntrackMatch(m)
	}
	return "", false
}

func conntrackMatch(m *xt.ConntrackMtinfo3) (string, bool) {
	left := xt.ConntrackFlags(m.MatchFlags) &^ xt.ConntrackStateAlias
	part := func(flag xt.ConntrackFlags, name, value string) string {
		given := left&flag != 0
		left &^= flag
		return when(given, option(xt.ConntrackFlags(m.InvertFlags)&flag != 0, name, value))
	}
	network := func(ip net.IP, mask net.IPMask) string {
		bits, size := mask.Size()
		return ip.String() + when(bits != size, fmt.Sprint("/", bits))
	}
	state := "--ctstate"
	if xt.ConntrackFlags(m.MatchFlags)&xt.ConntrackStateAlias != 0 {
		state = "--state"
	}
	text := join(part(xt.ConntrackState, state, states(m.StateMask)),
		part(xt.ConntrackProto, "--ctproto", fmt.Sprint(m.L4Proto)),
		part(xt.ConntrackOrigSrc, "--ctorigsrc", network(m.OrigSrcAddr, m.OrigSrcMask)),
		part(xt.ConntrackOrigDst, "--ctorigdst", network(m.OrigDstAddr, m.OrigDstMask)),
		part(xt.ConntrackReplSrc, "--ctreplsrc", network(m.ReplSrcAddr, m.ReplSrcMask)),
		part(xt.ConntrackReplDst, "--ctrepldst", network(m.ReplDstAddr, m.ReplDstMask)),
		part(xt.ConntrackOrigSrcPort, "--ctorigsrcport", numbers(m.OrigSrcPort, m.OrigSrcPortHigh, ":")),
		part(xt.ConntrackOrigDstPort, "--ctorigdstport", numbers(m.OrigDstPort, m.OrigDstPortHigh, ":")),
		part(xt.ConntrackReplSrcPort, "--ctreplsrcport", numbers(m.ReplSrcPort, m.ReplSrcPortHigh, ":")),
		part(xt.ConntrackReplDstPrt, "--ctrepldstport", numbers(m.ReplDstPort, m.ReplDstPortHigh, ":")),
		part(xt.ConntrackStatus, "--ctstatus",
			flags(uint64(m.StatusMask), ",", "EXPECTED", "SEEN_REPLY", "ASSURED", "CONFIRMED")))
	if left == xt.ConntrackDirection {
		isReply := xt.ConntrackFlags(m.InvertFlags)&left != 0
		return join(text, "--ctdir", map[bool]string{false: "ORIGINAL", true: "REPLY"}[isReply]), true
	}
	return text, left == 0
}

// states names the bits of xt_conntrack's state mask, in the order in which iptables prints them.
func states(mask uint16) string {
	var names []string
	for i, bit := range []int{0, 3, 2, 1, 8, 6, 7} {
		if mask&(1<<bit) != 0 {
			names = append(names, pick(i, "INVALID", "NEW", "RELATED", "ESTABLISHED", "UNTRACKED", "SNAT", "DNAT"))
		}
	}
	return strings.Join(names, ",")
}

// recent reads xt_recent_mtinfo_v1.
func (l *iptablesLine) recent(e extension) string {
	const commands, ttl, reap = 0xf, 0x10, 0x20
	given := e.info[8]
	return join(option(e.info[9] != 0, flags(uint64(given&commands), " ", "--rcheck", "--set", "--update", "--remove"),
		""),
		when(e.u32(0) != 0, fmt.Sprint("--seconds ", e.u32(0))), when(given&reap != 0, "--reap"),
		when(e.u32(4) != 0, fmt.Sprint("--hitcount ", e.u32(4))), when(given&ttl != 0, "--rttl"),
		"--name", e.text(10, 200), "--mask", l.addressAt(e, 212).String(),
		pick(int(e.info[210]), "--rsource", "--rdest"))
}

// multiport reads xt_multiport_v1.
func multiport(e extension) string {
	const maxPorts = 15
	var list strings.Builder
	for i := range min(int(e.info[1]), maxPorts) {
		if i > 0 {
			list.WriteString(pick(int(e.info[32+i-1]), ",", ":"))
		}
		fmt.Fprint(&list, e.u16(2+2*i))
	}
	return option(e.info[47] != 0, pick(int(e.info[0]), "--sports", "--dports", "--ports"), list.String())
}

// ipset reads xt_set_info. Later revisions follow it with options that are rarely used.
func (l *iptablesLine) ipset(e extension) (string, bool) {
	name := nameOf(l.IPSet, int(e.u16(0)))
	if name == "" {
		name = l.unknown("the name of ipset %d", e.u16(0))
	}
	sides := make([]string, min(e.info[2], 6))
	for i := range sides {
		sides[i] = pick(int(e.info[3]>>(i+1)&1), "dst", "src")
	}
	text := option(e.info[3]&1 != 0, "--match-set", name+" "+strings.Join(sides, ","))
	if !isZero(e.info[4:]) {
		text = join(text, l.unknown("options"))
	}
	return text, true
}
