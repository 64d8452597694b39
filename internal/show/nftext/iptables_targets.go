package nftext

import (
	"fmt"
	"net/netip"

	"github.com/google/nftables/expr"
	"github.com/google/nftables/xt"
	"golang.org/x/sys/unix"
)

func (l *iptablesLine) targetOptions(e extension) (string, bool) {
	switch {
	case e.name == "DNAT", e.name == "SNAT", e.name == "MASQUERADE", e.name == "REDIRECT":
		return l.nat(e)
	case e.is("MARK", 8) && e.revision == 2: // xt_mark_tginfo2
		return fmt.Sprintf("--set-xmark %#x/%#x", e.u32(0), e.u32(4)), true
	case e.is("CONNMARK", 16): // xt_connmark_tginfo1, and tginfo2, which has a shift before the mode
		mode := e.info[12]
		if e.revision == 2 {
			mode = e.info[14]
		}
		text := fmt.Sprintf("--set-xmark %#x/%#x", e.u32(0), e.u32(4))
		if mode != 0 {
			text = fmt.Sprintf("--%s-mark --nfmask %#x --ctmask %#x", pick(int(mode), "", "save", "restore"), e.u32(8),
				e.u32(4))
		}
		return text, e.revision == 1 || e.info[13] == 0
	case e.is("REJECT", 4) && l.Family == unix.NFPROTO_IPV4: // ipt_reject_info
		return "--reject-with " + pick(int(e.u32(0)), "icmp-net-unreachable", "icmp-host-unreachable",
			"icmp-proto-unreachable",
			"icmp-port-unreachable", "", "icmp-net-prohibited", "icmp-host-prohibited", "tcp-reset",
			"icmp-admin-prohibited"), true
	case e.is("REJECT", 4): // ip6t_reject_info
		return "--reject-with " + pick(int(e.u32(0)), "icmp6-no-route", "icmp6-adm-prohibited", "",
			"icmp6-addr-unreachable",
			"icmp6-port-unreachable", "", "tcp-reset", "icmp6-policy-fail", "icmp6-reject-route"), true
	case e.is("LOG", 32): // xt_log_info
		const usualLevel = 4
		return join(when(e.info[2] != 0, "--log-prefix "+quote(e.text(2, 30))),
				when(e.info[0] != usualLevel, fmt.Sprint("--log-level ", e.info[0])),
				when(e.info[1] != 0, flags(uint64(e.info[1]), " ",
					"--log-tcp-sequence", "--log-tcp-options", "--log-ip-options", "--log-uid", "",
					"--log-macdecode"))),
			true
	case e.is("NFQUEUE", 6) && e.revision == 3: // xt_NFQ_info_v3
		queues := fmt.Sprint("--queue-num ", e.u16(0))
		if e.u16(2) > 1 {
			queues = "--queue-balance " + numbers(e.u16(0), e.u16(0)+e.u16(2)-1, ":")
		}
		return join(queues, when(e.u16(4) != 0, flags(uint64(e.u16(4)), " ", "--queue-bypass", "--queue-cpu-fanout"))),
			true
	case e.is("TCPMSS", 2): // xt_tcpmss_info
		if e.u16(0) == 0xffff {
			return "--clamp-mss-to-pmtu", true
		}
		return fmt.Sprint("--set-mss ", e.u16(0)), true
	case e.is("CT", 28): // xt_ct_target_info
		const notrack, helperEnd = 1, 28
		return join(when(e.u16(0) == notrack, "--notrack"), when(e.u16(2) != 0, fmt.Sprint("--zone ", e.u16(2)))),
			e.u16(0) <= notrack && isZero(e.info[4:helperEnd])
	}
	return "", e.name == "NOTRACK" || e.name == "TRACE"
}

// natRange decodes any NAT target's info. They share three layouts, which the library knows under DNAT's name.
func (l *iptablesLine) natRange(e extension) (r xt.NatRange, ok bool) {
	if l.Family == unix.NFPROTO_IPV6 {
		e.revision = max(e.revision, 1)
	}
	// In revision 0 the library allocates as many ranges as the info claims.
	if e.revision == 0 && (len(e.info) < 4 || e.u32(0) != 1) {
		return r, false
	}
	switch info := l.typed("DNAT", e).(type) {
	case *xt.NatRange2:
		return info.NatRange, info.BasePort == 0
	case *xt.NatRange:
		return *info, true
	case *xt.NatIPv4MultiRangeCompat:
		return xt.NatRange((*info)[0]), true
	}
	return r, false
}

func (l *iptablesLine) nat(e extension) (string, bool) {
	r, ok := l.natRange(e)
	has := func(flag uint) bool { return r.Flags&flag != 0 }
	ports := when(has(uint(xt.NatRangeProtoSpecified)), numbers(r.MinPort, r.MaxPort, "-"))
	to := when(ports != "", "--to-ports "+ports)
	if e.name == "DNAT" || e.name == "SNAT" {
		first, _ := netip.AddrFromSlice(r.MinIP)
		last, _ := netip.AddrFromSlice(r.MaxIP)
		hosts := when(has(uint(xt.NatRangeMapIPs)), first.String()+when(last != first, "-"+last.String()))
		if first.Is6() && hosts != "" && ports != "" {
			hosts = "[" + hosts + "]"
		}
		to = map[string]string{"DNAT": "--to-destination ", "SNAT": "--to-source "}[e.name] + hosts +
			when(ports != "", ":"+ports)
	}
	return join(to, when(has(expr.NF_NAT_RANGE_PROTO_RANDOM), "--random"),
		when(has(expr.NF_NAT_RANGE_PROTO_RANDOM_FULLY), "--random-fully"),
		when(has(expr.NF_NAT_RANGE_PERSISTENT), "--persistent")), ok
}
