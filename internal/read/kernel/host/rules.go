package host

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"net/netip"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/read/kernel/nlsock"
)

// From linux/fib_rules.h.
const (
	ruleDSCP, ruleFlowLabel          = 25, 26
	ruleSrcPortMask, ruleDstPortMask = 28, 29
)

func listRules(conn *nlsock.Conn, f inet.Family) ([]routing.Rule, error) {
	request := requestFor(f, unix.SizeofRtMsg) // a rule's header has the layout of a route's
	rules, err := list(conn, unix.RTM_GETRULE, request, len(request), decodeRule)
	if errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EAFNOSUPPORT) {
		// A kernel that was built without policy routing acts as if it had these.
		return []routing.Rule{{Table: routing.LocalTable}, {Priority: 32766, Table: routing.MainTable}}, nil
	}
	return rules, err
}

// decodeRule reads what fib_nl_fill_rule writes: https://github.com/torvalds/linux/blob/master/net/core/fib_rules.c.
func decodeRule(head []byte, attrs nlsock.Attrs) routing.Rule {
	flags := binary.NativeEndian.Uint32(head[headFlags:])
	r := routing.Rule{Not: flags&unix.FIB_RULE_INVERT != 0, Kind: ruleKind(head[headType])}
	if flags&unix.FIB_RULE_UNRESOLVED != 0 { // a goto that leads nowhere
		r.Kind = routing.Nop
	}
	if head[headTOS] != 0 {
		r.Other = "tos"
	}
	for typ, a := range attrs.All() {
		switch typ {
		case unix.FRA_PRIORITY:
			r.Priority = a.Native32()
		case unix.FRA_SRC:
			r.From = netip.PrefixFrom(a.Addr(), int(head[headSrcLen])).Masked()
		case unix.FRA_DST:
			r.To = netip.PrefixFrom(a.Addr(), int(head[headDstLen])).Masked()
		case unix.FRA_IIFNAME:
			r.In = string(a.Text())
		case unix.FRA_OIFNAME:
			r.Out = string(a.Text())
		case unix.FRA_FWMARK:
			r.Mark = a.Native32()
		case unix.FRA_FWMASK:
			r.MarkMask = a.Native32()
		case unix.FRA_IP_PROTO:
			r.Protocol = inet.Protocol(a.Uint())
		case unix.FRA_SPORT_RANGE:
			r.SrcPorts = decodeRange(a)
		case unix.FRA_DPORT_RANGE:
			r.DstPorts = decodeRange(a)
		case unix.FRA_UID_RANGE:
			r.Users = decodeRange(a)
		case unix.FRA_L3MDEV:
			r.VRF = a.Uint() != 0
		case unix.FRA_TABLE:
			r.Table = a.Native32()
		case unix.FRA_GOTO:
			r.Target = a.Native32()
		case unix.FRA_SUPPRESS_PREFIXLEN:
			if bits := int32(a.Native32()); bits >= 0 {
				r.SuppressUpTo = new(int(bits))
			}
		default:
			r.Other = cmp.Or(r.Other, otherTest(typ, a))
		}
	}
	r.Mark &= r.MarkMask // the kernel ignores the other bits
	return r
}

func ruleKind(action byte) routing.Kind {
	switch action {
	case unix.FR_ACT_TO_TBL:
		return ""
	case unix.FR_ACT_GOTO:
		return routing.Goto
	case unix.FR_ACT_NOP:
		return routing.Nop
	case unix.FR_ACT_UNREACHABLE:
		return routing.Unreachable
	case unix.FR_ACT_PROHIBIT:
		return routing.Prohibit
	}
	return routing.Blackhole
}

// otherTest names the test in an attribute as "ip rule" does, or returns "" if it tests nothing.
func otherTest(typ uint16, a nlsock.Attrs) string {
	switch typ {
	case unix.FRA_PAD, unix.FRA_PROTOCOL, unix.FRA_FLOW:
		return ""
	case ruleSrcPortMask, ruleDstPortMask:
		if a.Uint() == math.MaxUint16 {
			return ""
		}
		return "port mask"
	case unix.FRA_TUN_ID:
		return "tun_id"
	case unix.FRA_SUPPRESS_IFGROUP:
		return "suppress_ifgroup"
	case ruleDSCP:
		return "dscp"
	case ruleFlowLabel:
		return "flowlabel"
	}
	return fmt.Sprintf("attribute %d", typ)
}

// decodeRange reads a pair of ports or of user IDs.
func decodeRange(a nlsock.Attrs) *routing.Range {
	order := binary.NativeEndian
	if len(a) == 4 {
		return &routing.Range{From: uint32(order.Uint16(a)), To: uint32(order.Uint16(a[2:]))}
	}
	return &routing.Range{From: a[:len(a)/2].Native32(), To: a[len(a)/2:].Native32()}
}
