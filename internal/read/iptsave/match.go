package iptsave

import (
	"cmp"
	"math"
	"slices"
	"strconv"
	"strings"

	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/xtables"
)

// match adds a match. What can't be read of it is opaque.
func (p *ruleParser) match(module string, options []option) {
	before := len(p.Rule.Terms)
	p.invalid = false
	known := p.wholeMatch(module, options)
	if p.invalid {
		p.Rule.Terms = p.Rule.Terms[:before]
	}
	if p.invalid || !known {
		p.Opaque("match " + module)
	}
}

// wholeMatch reports whether the terms that it added are the whole of a match.
func (p *ruleParser) wholeMatch(module string, options []option) bool {
	switch module {
	case "tcp", "udp", "sctp", "comment", "multiport", "iprange", "mark", "connmark", "nfacct", "icmp", "icmp6",
		"icmpv6", "ipv6-icmp", "physdev", "pkttype", "owner", "length", "ttl", "hl", "tcpmss", "helper", "quota":
		known := true
		for _, o := range options {
			known = (p.transportOption(o) || p.otherOption(module, o)) && known
		}
		return known
	case "conntrack", "state":
		return p.conntrack(options)
	case "addrtype":
		p.addrTypes(options)
	case "recent":
		return p.recent(options)
	case "statistic":
		return p.statistic(options)
	case "set":
		return p.ipset(options)
	case "ipvs":
		p.ipvs(options)
	case "rpfilter":
		p.Add(ruleset.ReversePath{
			Loose: has(options, "--loose"), Mark: has(options, "--validmark"),
			AcceptLocal: has(options, "--accept-local"), Not: has(options, "--invert"),
		})
	case "limit":
		p.Add(xtables.Limit("rate limit", false))
	case "hashlimit":
		o, above := either(options, "--hashlimit-above", "--hashlimit-upto")
		p.Add(xtables.Limit("rate limit", above != o.not))
	case "connlimit":
		o, above := either(options, "--connlimit-above", "--connlimit-upto")
		p.Add(xtables.ConnectionLimit(p.number(o.arg, 32), above != o.not))
	case "connbytes":
		o, _ := find(options, "--connbytes")
		mode := argOf(options, "--connbytes-mode")
		from, _, _ := strings.Cut(o.arg, ":")
		least, err := strconv.ParseUint(from, 10, 64)
		return err == nil && !o.not && mode != "avgpkt" && p.Traffic(least, mode == "packets")
	case "string":
		if o, isText := find(options, "--string"); isText && !o.not {
			p.Search(o.arg)
		}
		return false
	case "ipv6header":
		p.headers(options)
	default:
		p.Always(!xtables.NeedsHeader(module))
		return xtables.NeedsHeader(module)
	}
	return true
}

// transportOption reports whether it knows an option that stands alone.
func (p *ruleParser) transportOption(o option) bool {
	switch o.flag {
	case "--dport", "--destination-port":
		from, to := p.ports(o.arg)
		p.Ports(ruleset.FieldPort, from, to, o.not)
	case "--sport", "--source-port":
		from, to := p.ports(o.arg)
		p.Ports(ruleset.FieldSrcPort, from, to, o.not)
	case "--dports", "--sports", "--ports":
		var ranges []ruleset.PortIn
		for text := range strings.SplitSeq(o.arg, ",") {
			from, to := p.ports(text)
			ranges = append(ranges, ruleset.PortIn{From: from, To: to})
		}
		p.Multiport(ranges, o.flag != "--dports", o.flag != "--sports", o.not)
	case "--tcp-flags":
		p.TCPFlags(p.tcpFlags(o.arg), p.tcpFlags(o.second), o.not)
	case "--syn":
		p.TCPFlags(p.tcpFlags("FIN,SYN,RST,ACK"), ruleset.FlagSYN, o.not)
	case "--tcp-option":
		return p.TCPOption(p.octet(o.arg), o.not)
	case "--mss":
		from, to := p.ports(o.arg)
		p.Add(xtables.Unless(o.not, xtables.Between(ruleset.FieldMSS, from, to, false)))
	case "--icmp-type":
		typ, from, to := p.icmp(icmpTypes, o.arg)
		p.ICMP(typ, from, to, o.not)
	case "--icmpv6-type":
		typ, from, to := p.icmp(icmp6Types, o.arg)
		p.ICMP(typ, from, to, o.not)
	default:
		return false
	}
	return true
}

// otherOption is transportOption for the rest.
func (p *ruleParser) otherOption(module string, o option) bool {
	switch o.flag {
	case "--comment":
		p.comment = o.arg
	case "--nfacct-name":
		p.Add(ruleset.Account{Object: strings.Clone(o.arg)})
	case "--mark":
		value, mask := p.mark(o.arg)
		f := pick(module == "connmark", ruleset.FieldConnMark, ruleset.FieldMark)
		p.Add(xtables.Number(f, mask, value, value, o.not))
	case "--src-range", "--dst-range":
		first, last, _ := strings.Cut(o.arg, "-")
		f := pick(o.flag == "--src-range", ruleset.FieldSrc, ruleset.FieldDst)
		p.Add(xtables.AddrRange(f, p.addr(first), p.addr(cmp.Or(last, first)), o.not))
	case "--physdev-is-in", "--physdev-is-out", "--physdev-is-bridged":
		p.Bridged(o.flag != "--physdev-is-in", o.not)
	case "--physdev-in", "--physdev-out":
		name, prefix := interfaceName(o.arg)
		p.BridgePort(ruleset.OnBridgePort{Name: name, Prefix: prefix, Out: o.flag == "--physdev-out", Not: o.not})
	case "--pkt-type":
		kind := uint8(p.index(o.arg, "unicast", "broadcast", "multicast", "otherhost"))
		p.Add(xtables.Between(ruleset.FieldPacketType, kind, kind, o.not))
	case "--socket-exists":
		p.Add(xtables.Unless(o.not, xtables.Has(ruleset.FieldUser)))
	case "--uid-owner", "--gid-owner":
		from, to := p.span(o.arg, "-", 32)
		f := pick(o.flag == "--uid-owner", ruleset.FieldUser, ruleset.FieldGroup)
		p.Add(xtables.Unless(o.not, xtables.Between(f, from, to, false)))
	case "--suppl-groups": // it changes what --gid-owner means
		p.invalid = true
	case "--length":
		from, to := p.ports(o.arg)
		p.Add(xtables.Between(ruleset.FieldLength, from, to, o.not))
	case "--ttl-eq", "--hl-eq":
		p.HopLimit(pick[uint8](o.not, xtables.HopsNotEqual, xtables.HopsEqual), p.octet(o.arg))
	case "--ttl-lt", "--hl-lt":
		p.HopLimit(xtables.HopsBelow, p.octet(o.arg))
	case "--ttl-gt", "--hl-gt":
		p.HopLimit(xtables.HopsAbove, p.octet(o.arg))
	case "--helper": // only a connection that another one expected has a helper to match
		p.Always(o.not)
	case "--quota":
		p.Add(xtables.Limit("quota", o.not))
	default:
		return false
	}
	return true
}

func pick[T any](condition bool, yes, no T) T {
	if condition {
		return yes
	}
	return no
}

func (p *ruleParser) conntrack(options []option) bool {
	var state *ruleset.StateIn
	var tests []ruleset.Term
	known := true
	for _, o := range options {
		switch o.flag {
		case "--ctstate", "--state":
			bits := p.bits(o.arg, "INVALID", "ESTABLISHED", "RELATED", "NEW", "", "", "SNAT", "DNAT", "UNTRACKED")
			state = xtables.ConntrackStates(bits, o.not)
		case "--ctproto":
			protocol, ok := parseProtocol(o.arg)
			p.require(ok)
			tests = append(tests, ruleset.ProtocolIs{Protocol: protocol, Not: o.not})
		case "--ctorigdst", "--ctorigsrc", "--ctrepldst", "--ctreplsrc":
			i := p.index(o.flag, "--ctorigdst", "--ctorigsrc", "--ctrepldst", "--ctreplsrc")
			tests = append(tests, p.network(ruleset.FieldOriginalDst+ruleset.Field(i), o))
		case "--ctorigdstport", "--ctorigsrcport", "--ctrepldstport", "--ctreplsrcport":
			i := p.index(o.flag, "--ctorigdstport", "--ctorigsrcport", "--ctrepldstport", "--ctreplsrcport")
			from, to := p.ports(o.arg)
			tests = append(tests, xtables.Between(ruleset.FieldOriginalPort+ruleset.Field(i), from, to, o.not))
		case "--ctstatus":
			bits := p.bits(o.arg, "EXPECTED", "SEEN_REPLY", "ASSURED", "CONFIRMED")
			tests = append(tests, xtables.Status(bits, o.not))
		case "--ctdir":
			tests = append(tests, xtables.Direction(p.index(o.arg, "ORIGINAL", "REPLY") == 1))
		default:
			known = false
		}
	}
	p.Conntrack(state, tests)
	return known
}

func (p *ruleParser) addrTypes(options []option) {
	onIn, onOut := has(options, "--limit-iface-in"), has(options, "--limit-iface-out")
	for _, o := range options {
		if o.flag != "--src-type" && o.flag != "--dst-type" {
			p.require(strings.HasPrefix(o.flag, "--limit-iface-"))
			continue
		}
		types := p.bits(o.arg, "UNSPEC", "UNICAST", "LOCAL", "BROADCAST", "ANYCAST", "MULTICAST", "BLACKHOLE",
			"UNREACHABLE", "PROHIBIT", "THROW", "NAT", "XRESOLVE")
		side := pick(o.flag == "--src-type", ruleset.Src, ruleset.Dst)
		p.AddrType(xtables.TypeField(side, onIn, onOut), uint16(types), o.not)
	}
}

// ipset reads "--match-set NAME dst,src". Whether counters are updated has no bearing on the answer.
func (p *ruleParser) ipset(options []option) bool {
	o, found := find(options, "--match-set")
	if !found || !hasOnly(options, "--match-set", "--update-counters", "--update-subcounters") {
		return false
	}
	t := ruleset.InIPSet{Set: strings.Clone(o.arg), Not: o.not}
	for side := range strings.SplitSeq(o.second, ",") {
		t.Sources |= uint8(p.index(side, "dst", "src")) << t.Dimensions
		t.Dimensions++
	}
	p.Add(t)
	return true
}

func (p *ruleParser) ipvs(options []option) {
	protocol, ok := parseProtocol(argOf(options, "--vproto"))
	prefix := p.prefix(argOf(options, "--vaddr"))
	negated := slices.ContainsFunc(options, func(o option) bool { return o.not })
	p.require(ok && prefix.IsSingleIP() && len(options) == 3 && !negated)
	p.VirtualServer(prefix.Addr(), uint16(p.number(argOf(options, "--vport"), 16)), protocol)
}

func (p *ruleParser) headers(options []option) {
	o, found := find(options, "--header")
	p.require(found)
	var transport, extension bool
	for name := range strings.SplitSeq(o.arg, ",") {
		if slices.Contains([]string{"protocol", "prot", "255"}, name) {
			transport = true
		} else if name != "" {
			extension = true
		}
	}
	p.Headers(transport, extension, has(options, "--soft"), o.not)
}

func (p *ruleParser) statistic(options []option) bool {
	for _, o := range options {
		n, err := strconv.ParseFloat(o.arg, 64)
		if err != nil || math.IsNaN(n) || o.flag != "--probability" && o.flag != "--every" {
			continue
		}
		if o.flag == "--every" {
			n = 1 / n
		}
		if o.not {
			n = 1 - n
		}
		p.Add(ruleset.Probability(n))
		return true
	}
	return false
}

func (p *ruleParser) recent(options []option) bool {
	r := xtables.Recent{List: "DEFAULT"}
	for _, o := range options {
		switch o.flag {
		case "--rcheck", "--set", "--update", "--remove":
			r.Command = 1 << p.index(o.flag, "--rcheck", "--set", "--update", "--remove")
			r.Not = o.not
		case "--name":
			if r.List = p.chain(o.arg); r.List == "" {
				r.List = strings.Clone(o.arg)
			}
		case "--seconds":
			r.Seconds = p.number(o.arg, 32)
		case "--hitcount":
			r.Hits = p.number(o.arg, 32)
		case "--rdest":
			r.ByDst = true
		case "--reap", "--rsource", "--mask", "--rttl":
		default:
			return false
		}
	}
	return p.Recent(r)
}
