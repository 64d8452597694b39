package nftext

import (
	"fmt"
	"net"
	"strings"
	"time"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/read/kernel/nfnl"
)

// action words the statements that neither test nor assign.
func (l *nftLine) action(name string, data nfnl.Attrs) bool {
	switch name {
	case "nat":
		return with(data, l.nat)
	case "masq":
		return with(data, func(e *expr.Masq) bool {
			ports := l.ports(e.RegProtoMin, e.RegProtoMax)
			return l.add("masquerade", when(ports != "", "to "+ports), natFlags(data.Find(unix.NFTA_MASQ_FLAGS)))
		})
	case "redir":
		return with(data, func(e *expr.Redir) bool {
			ports := l.ports(e.RegisterProtoMin, e.RegisterProtoMax)
			return l.add("redirect", when(ports != "", "to "+ports), natFlags(data.Find(unix.NFTA_REDIR_FLAGS)))
		})
	case "reject":
		return with(data, l.reject)
	case "limit":
		return with(data, l.limit)
	case "log":
		return with(data, l.log)
	case "dynset":
		return data.Find(unix.NFTA_DYNSET_EXPR) == nil && data.Find(expr.NFTA_DYNSET_EXPRESSIONS) == nil &&
			with(data, l.update)
	case "queue":
		return data.Find(unix.NFTA_QUEUE_SREG_QNUM) == nil && with(data, func(e *expr.Queue) bool {
			last := when(e.Total > 1, fmt.Sprint("-", e.Num+e.Total-1))
			options := when(e.Flag != 0, "flags "+flags(uint64(e.Flag), ",", "bypass", "fanout"))
			return l.add("queue", options, fmt.Sprint("to ", e.Num, last))
		})
	case "objref":
		return with(data, func(e *expr.Objref) bool {
			const counter = 1 // NFT_OBJECT_COUNTER
			return e.Type == counter && l.add(`counter name "`+strings.TrimRight(e.Name, "\x00")+`"`)
		})
	}
	return false
}

// between prints the value in a register, or the range between two. Register 0 stands for none.
func (l *nftLine) between(first, last uint32, like ...operand) string {
	if first == 0 {
		return ""
	}
	text := l.expression(first, like...)
	if last != 0 && last != first {
		text += "-" + l.expression(last, like...)
	}
	return text
}

func (l *nftLine) ports(first, last uint32) string {
	return when(first != 0, ":"+l.between(first, last, operand{kind: number, size: 2}))
}

func natFlags(attribute nfnl.Attrs) string {
	bits := attribute.Uint()
	return strings.ReplaceAll(join(when(bits&expr.NF_NAT_RANGE_PROTO_RANDOM != 0, "random"),
		when(bits&expr.NF_NAT_RANGE_PROTO_RANDOM_FULLY != 0, "fully-random"),
		when(bits&expr.NF_NAT_RANGE_PERSISTENT != 0, "persistent")), " ", ",")
}

func (l *nftLine) nat(e *expr.NAT) bool {
	host, header := operand{kind: address, size: net.IPv4len}, "ip"
	if e.Family == unix.NFPROTO_IPV6 {
		host.size, header = net.IPv6len, "ip6"
	}
	target := l.registers[word(e.RegAddrMin)]
	to := l.between(e.RegAddrMin, e.RegAddrMax, host, operand{kind: number, size: 2})
	withPorts := target.mapping != nil && target.size > host.size
	if e.RegProtoMin != 0 && !withPorts {
		if header == "ip6" && target.constant != nil {
			to = "[" + strings.ReplaceAll(to, "-", "]-[") + "]"
		}
		to += l.ports(e.RegProtoMin, e.RegProtoMax)
	}
	options := join(when(e.Random, "random"), when(e.FullyRandom, "fully-random"), when(e.Persistent, "persistent"))
	return !e.Prefix && l.add(pick(int(e.Type), "snat", "dnat"),
		when(withPorts || l.Family == unix.NFPROTO_INET && e.RegAddrMin != 0, header),
		"to", to, strings.ReplaceAll(options, " ", ","))
}

func (l *nftLine) reject(e *expr.Reject) bool {
	var with, code string
	switch {
	case e.Type == unix.NFT_REJECT_TCP_RST:
		l.hideImplied(expr.PayloadBaseTransportHeader)
		return l.add("reject with tcp reset")
	case e.Type == unix.NFT_REJECT_ICMPX_UNREACH:
		with, code = "icmpx", pick(int(e.Code), "no-route", "port-unreachable", "host-unreachable", "admin-prohibited")
	case l.layer3 == unix.NFPROTO_IPV6:
		with, code = "icmpv6", pick(int(e.Code), "no-route", "admin-prohibited", "", "addr-unreachable",
			"port-unreachable",
			"policy-fail", "reject-route")
	default:
		with, code = "icmp", pick(int(e.Code), "net-unreachable", "host-unreachable", "prot-unreachable",
			"port-unreachable",
			"frag-needed", "", "", "", "", "net-prohibited", "host-prohibited", "", "", "admin-prohibited")
	}
	if code == "port-unreachable" && (with == "icmpx" || l.Family != unix.NFPROTO_INET) {
		return l.add("reject")
	}
	if with != "icmpx" {
		l.hideImplied(expr.PayloadBaseNetworkHeader)
	}
	return l.add("reject with", with, code)
}

func (l *nftLine) limit(e *expr.Limit) bool {
	const usualBurst = 5
	unit := map[expr.LimitTime]string{
		expr.LimitTimeSecond: "second", expr.LimitTimeMinute: "minute", expr.LimitTimeHour: "hour",
		expr.LimitTimeDay: "day", expr.LimitTimeWeek: "week",
	}[e.Unit]
	return e.Type == expr.LimitTypePkts && l.add("limit rate", when(e.Over, "over"), fmt.Sprintf("%d/%s", e.Rate, unit),
		when(e.Burst != usualBurst, fmt.Sprintf("burst %d packets", e.Burst)))
}

func (l *nftLine) log(e *expr.Log) bool {
	has := func(attribute int) bool { return e.Key&(1<<attribute) != 0 }
	level := pick(int(e.Level), "emerg", "alert", "crit", "err", "warn", "notice", "info", "debug", "audit")
	options := when(e.Flags == expr.LogFlagsMask, "flags all")
	if options == "" && e.Flags != 0 {
		options = l.unknown("flags %#x", e.Flags)
	}
	return l.add("log", when(has(unix.NFTA_LOG_PREFIX), `prefix "`+string(e.Data)+`"`),
		when(has(unix.NFTA_LOG_GROUP), fmt.Sprint("group ", e.Group)),
		when(has(unix.NFTA_LOG_SNAPLEN), fmt.Sprint("snaplen ", e.Snaplen)),
		when(has(unix.NFTA_LOG_QTHRESHOLD), fmt.Sprint("queue-threshold ", e.QThreshold)),
		when(has(unix.NFTA_LOG_LEVEL) && level != "warn", "level "+level), options)
}

func (l *nftLine) update(e *expr.Dynset) bool {
	set := l.set(e.SetName)
	return set != nil && e.SrcRegData == 0 && !e.Invert &&
		l.add(pick(int(e.Operation), "add", "update", "delete"), "@"+e.SetName,
			"{", l.concatenation(l.key(e.SrcRegKey, set)), when(e.Timeout > 0, "timeout "+duration(e.Timeout)), "}")
}

// duration prints a time as nft does, such as 1d2h30s.
func duration(d time.Duration) string {
	var text strings.Builder
	for i, unit := range []time.Duration{24 * time.Hour, time.Hour, time.Minute, time.Second, time.Millisecond} {
		text.WriteString(when(d >= unit, fmt.Sprint(int64(d/unit), pick(i, "d", "h", "m", "s", "ms"))))
		d %= unit
	}
	return text.String()
}
