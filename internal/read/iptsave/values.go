package iptsave

import (
	"cmp"
	"math"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/xtables"
)

// The methods here read one argument. Each sets [ruleParser.invalid] if it can't, and its result is then of no use.

func (p *ruleParser) require(ok bool) { p.invalid = p.invalid || !ok }

func (p *ruleParser) number(s string, bits int) uint32 {
	n, err := strconv.ParseUint(s, 0, bits)
	p.require(err == nil)
	return uint32(n)
}

func (p *ruleParser) octet(s string) uint8 { return uint8(p.number(s, 8)) }

// span reads one number, or two with a separator, of which either may be left out.
func (p *ruleParser) span(s, separator string, bits int) (from, to uint32) {
	first, last, isRange := strings.Cut(s, separator)
	switch {
	case !isRange:
		from = p.number(first, bits)
		return from, from
	case last == "":
		return p.number(first, bits), math.MaxUint32 >> (32 - bits)
	}
	return p.number(cmp.Or(first, "0"), bits), p.number(last, bits)
}

// ports reads a range of ports, or of other numbers of two bytes.
func (p *ruleParser) ports(s string) (from, to uint16) {
	first, last := p.span(s, ":", 16)
	return uint16(first), uint16(last)
}

func (p *ruleParser) mark(s string) (value, mask uint32) {
	first, second, _ := strings.Cut(s, "/")
	return p.number(first, 32), p.number(cmp.Or(second, "0xffffffff"), 32)
}

// index returns a word's place among some names.
func (p *ruleParser) index(word string, names ...string) int {
	i := slices.Index(names, word)
	p.require(i >= 0)
	return max(i, 0)
}

// bits reads a list with commas. names has a word for each bit, from the lowest.
func (p *ruleParser) bits(list string, names ...string) (bits uint32) {
	for word := range strings.SplitSeq(list, ",") {
		if word != "NONE" {
			bits |= 1 << p.index(word, names...)
		}
	}
	return bits
}

func (p *ruleParser) addr(s string) netip.Addr {
	addr, err := netip.ParseAddr(s)
	p.require(err == nil && addr.Zone() == "")
	return addr
}

// prefix takes a bare address too.
func (p *ruleParser) prefix(s string) netip.Prefix {
	if !strings.Contains(s, "/") {
		addr := p.addr(s)
		return netip.PrefixFrom(addr, addr.BitLen())
	}
	prefix, err := netip.ParsePrefix(s)
	p.require(err == nil)
	return prefix
}

// network returns the test for a prefix, or for an address and its mask.
func (p *ruleParser) network(f ruleset.Field, o option) ruleset.Term {
	first, second, _ := strings.Cut(o.arg, "/")
	if !strings.ContainsAny(second, ".:") {
		if prefix := p.prefix(o.arg); !p.invalid {
			return xtables.Prefix(f, prefix, o.not)
		}
		return nil
	}
	addr, mask := p.addr(first), p.addr(second)
	if p.require(addr.BitLen() == mask.BitLen()); p.invalid {
		return nil
	}
	return xtables.Network(f, xtables.Masked(addr, mask.AsSlice()), mask.AsSlice(), o.not)
}

func interfaceName(s string) (name string, prefix bool) {
	name, prefix = strings.CutSuffix(s, "+")
	return strings.Clone(name), prefix
}

// lookUp finds a name in a table of the form " name=value name=value ".
func lookUp(table, name string) (value string, ok bool) {
	_, rest, ok := strings.Cut(table, " "+strings.ToLower(name)+"=")
	value, _, _ = strings.Cut(rest, " ")
	return value, ok
}

// protocols has the names of iptables and of /etc/protocols. Any other is of a protocol that no packet here has.
const protocols = " all=0 ip=0 icmp=1 igmp=2 ipencap=4 ip-encap=4 ipv4=4 egp=8 dccp=33 ipv6=41 ipv6-route=43" +
	" ipv6-frag=44 rsvp=46 gre=47 esp=50 ah=51 ipv6-icmp=58 icmpv6=58 ipv6-nonxt=59 ipv6-opts=60 eigrp=88 ospf=89" +
	" ipip=94 etherip=97 pim=103 ipcomp=108 vrrp=112 l2tp=115 mh=135 ipv6-mh=135 mobility-header=135 udplite=136 "

func parseProtocol(s string) (inet.Protocol, bool) {
	if protocol, ok := inet.ParseProtocol(s); ok {
		return protocol, true
	}
	number, _ := lookUp(protocols, s)
	n, err := strconv.ParseUint(cmp.Or(number, s), 10, 8)
	return inet.Protocol(n), err == nil
}

// The names of ICMP's types. iptables-save prints numbers, but people write these.
const (
	icmpTypes = " any=255 echo-reply=0 pong=0 destination-unreachable=3 network-unreachable=3/0 host-unreachable=3/1" +
		" protocol-unreachable=3/2 port-unreachable=3/3 fragmentation-needed=3/4 source-quench=4 redirect=5" +
		" echo-request=8 ping=8 router-advertisement=9 router-solicitation=10 time-exceeded=11 ttl-exceeded=11" +
		" parameter-problem=12 timestamp-request=13 timestamp-reply=14 address-mask-request=17 address-mask-reply=18 "
	icmp6Types = " destination-unreachable=1 no-route=1/0 communication-prohibited=1/1 address-unreachable=1/3" +
		" port-unreachable=1/4 packet-too-big=2 time-exceeded=3 ttl-exceeded=3 parameter-problem=4 echo-request=128" +
		" ping=128 echo-reply=129 pong=129 mld-listener-query=130 mld-listener-report=131 mld-listener-done=132" +
		" router-solicitation=133 router-advertisement=134 neighbour-solicitation=135 neighbor-solicitation=135" +
		" neighbour-advertisement=136 neighbor-advertisement=136 redirect=137 "
)

// icmp reads a name, a type, or a type and a code.
func (p *ruleParser) icmp(names, s string) (typ, fromCode, toCode uint8) {
	numbers, _ := lookUp(names, s)
	first, second, hasCode := strings.Cut(cmp.Or(numbers, s), "/")
	if !hasCode {
		return p.octet(first), 0, math.MaxUint8
	}
	return p.octet(first), p.octet(second), p.octet(second)
}

func (p *ruleParser) tcpFlags(list string) uint8 {
	if list == "ALL" {
		list = "FIN,SYN,RST,PSH,ACK,URG"
	}
	return uint8(p.bits(list, "FIN", "SYN", "RST", "PSH", "ACK", "URG"))
}
