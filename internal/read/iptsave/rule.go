package iptsave

import (
	"cmp"
	"math"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

// ruleParser builds one table's rules, one at a time. Every string that it keeps
// is a copy, so that a rule does not hold on to the whole dump.
type ruleParser struct {
	// chain returns the lasting copy of a declared chain's name, or "".
	chain func(string) string
	pool  dataplane.Pool

	// These are the current rule's, and their memory serves the next.
	rule    ruleset.Rule
	comment string
	options []option
}

// parse reads what follows "-A CHAIN". Options that it doesn't know make the rule opaque.
func (p *ruleParser) parse(text string, sum uint64) (ruleset.Rule, error) {
	options, err := splitOptions(p.options[:0], text)
	if err != nil {
		return ruleset.Rule{}, err
	}
	p.rule, p.comment, p.options = ruleset.Rule{Sum: sum, Terms: p.rule.Terms[:0]}, "", options
	for len(options) > 0 {
		// Long options belong to the match or target before them.
		head, n := options[0], 1
		for n < len(options) && strings.HasPrefix(options[n].flag, "--") {
			n++
		}
		if err := p.group(head, options[1:n]); err != nil {
			return ruleset.Rule{}, err
		}
		options = options[n:]
	}
	return p.pool.Finish(p.rule, p.comment), nil
}

func (p *ruleParser) add(t ruleset.Term) {
	if t != nil {
		p.rule.Terms = append(p.rule.Terms, t)
	}
}

func (p *ruleParser) group(head option, rest []option) error {
	switch head.flag {
	case "-m":
		p.match(head.arg, rest)
		return nil
	case "-j", "-g":
		return p.target(head, rest)
	case "-s":
		p.address(ruleset.Src, head)
	case "-d":
		p.address(ruleset.Dst, head)
	case "-p":
		p.protocol(head)
	case "-i", "-o":
		name, prefix := strings.CutSuffix(head.arg, "+")
		p.add(ruleset.OnInterface{Name: strings.Clone(name), Prefix: prefix, Out: head.flag == "-o", Not: head.not})
	case "-c": // counters
	default:
		p.add(ruleset.Opaque{What: "option " + head.flag})
	}
	if len(rest) > 0 { // as in "-p tcp --dport 80"
		p.match(head.arg, rest)
	}
	return nil
}

// parsePrefix takes a bare address too.
func parsePrefix(s string) (netip.Prefix, error) {
	if addr, err := netip.ParseAddr(s); err == nil {
		return addr.Prefix(addr.BitLen())
	}
	return netip.ParsePrefix(s)
}

func parseProtocol(s string) (inet.Protocol, bool) {
	if n, err := strconv.ParseUint(s, 10, 8); err == nil {
		return inet.Protocol(n), true
	}
	return inet.ParseProtocol(s)
}

func (p *ruleParser) address(side ruleset.Side, o option) {
	prefix, err := parsePrefix(o.arg)
	if err != nil {
		p.add(ruleset.Opaque{What: "address " + o.arg})
		return
	}
	p.add(ruleset.NewAddrIn(prefix, side, o.not))
}

func (p *ruleParser) protocol(o option) {
	protocol, ok := parseProtocol(o.arg)
	switch {
	case o.arg == "all" || ok && protocol == 0:
	case ok:
		p.add(ruleset.ProtocolIs{Protocol: protocol, Not: o.not})
	case !o.not: // some protocol that no Service has
		p.add(ruleset.Never{})
	}
}

func (p *ruleParser) match(module string, options []option) {
	ok := true
	switch module {
	case "recent":
		ok = p.recent(options)
	case "statistic":
		ok = p.statistic(options)
	case "set":
		ok = p.ipset(options)
	case "ipvs":
		ok = p.ipvs(options)
	case "physdev":
		if ok = len(options) == 1 && options[0].flag == "--physdev-is-in"; ok {
			p.add(ruleset.FromBridge{Not: options[0].not})
		}
	case "tcp", "udp", "sctp", "comment", "multiport", "iprange", "addrtype", "conntrack", "state", "mark", "nfacct":
		for _, o := range options {
			ok = p.matchOption(o) && ok
		}
	default:
		ok = false
	}
	if !ok {
		p.add(ruleset.Opaque{What: "match " + module})
	}
}

func (p *ruleParser) matchOption(o option) bool {
	side := ruleset.Dst
	if strings.HasPrefix(o.flag, "--src-") {
		side = ruleset.Src
	}
	switch o.flag {
	case "--comment":
		p.comment = o.arg
	case "--nfacct-name":
		p.add(ruleset.Account{Object: strings.Clone(o.arg)})
	case "--dport", "--dports":
		return p.ports(o)
	case "--src-range", "--dst-range":
		first, last, _ := strings.Cut(o.arg, "-")
		from, errFrom := netip.ParseAddr(first)
		to, errTo := netip.ParseAddr(last)
		if errFrom != nil || errTo != nil {
			return false
		}
		p.add(ruleset.AddrBetween{From: from, To: to, Side: side, Not: o.not})
	case "--src-type", "--dst-type":
		return p.addrType(side, o)
	case "--ctstate", "--state":
		has := func(state string) bool { return slices.Contains(strings.Split(o.arg, ","), state) }
		p.add(ruleset.StateIn{
			New: has("NEW"), Established: has("ESTABLISHED"), DNAT: has("DNAT"), SNAT: has("SNAT"), Not: o.not,
		})
	case "--mark":
		value, mask, ok := parseMark(o.arg)
		if !ok {
			return false
		}
		p.add(ruleset.MarkIs{Value: value, Mask: mask, Not: o.not})
	default:
		return false
	}
	return true
}

func (p *ruleParser) addrType(side ruleset.Side, o option) bool {
	switch o.arg {
	case "LOCAL":
		p.add(ruleset.AddrLocal{Side: side, Not: o.not})
	case "BROADCAST", "ANYCAST", "MULTICAST": // no client or endpoint has such an address
		if !o.not {
			p.add(ruleset.Never{})
		}
	default:
		return false
	}
	return true
}

// ipset reads "--match-set NAME dst,src".
func (p *ruleParser) ipset(options []option) bool {
	if len(options) != 1 || options[0].flag != "--match-set" {
		return false
	}
	t := ruleset.InIPSet{Set: strings.Clone(options[0].arg), Not: options[0].not}
	for i, side := range strings.Split(options[0].second, ",") {
		if side == "src" {
			t.Sources |= 1 << i
		}
	}
	p.add(t)
	return true
}

// ipvs reads the one form that kube-proxy writes, which names a virtual server in full.
func (p *ruleParser) ipvs(options []option) bool {
	if len(options) != 3 || slices.ContainsFunc(options, func(o option) bool { return o.not }) {
		return false
	}
	protocol, ok := parseProtocol(argOf(options, "--vproto"))
	prefix, errAddr := parsePrefix(argOf(options, "--vaddr"))
	port, errPort := strconv.ParseUint(argOf(options, "--vport"), 10, 16)
	if !ok || errAddr != nil || errPort != nil || !prefix.IsSingleIP() {
		return false
	}
	p.add(ruleset.ViaIPVS{To: netip.AddrPortFrom(prefix.Addr(), uint16(port)), Protocol: protocol})
	return true
}

func (p *ruleParser) ports(o option) bool {
	var ranges []ruleset.PortIn
	for text := range strings.SplitSeq(o.arg, ",") {
		first, last, _ := strings.Cut(text, ":")
		from, errFrom := strconv.ParseUint(first, 10, 16)
		to, errTo := strconv.ParseUint(cmp.Or(last, first), 10, 16)
		if errFrom != nil || errTo != nil {
			return false
		}
		ranges = append(ranges, ruleset.PortIn{From: uint16(from), To: uint16(to)})
	}
	if o.flag == "--dport" && len(ranges) == 1 {
		ranges[0].Not = o.not
		p.add(ranges[0])
	} else {
		p.add(ruleset.PortAmong{Ranges: ranges, Not: o.not})
	}
	return true
}

func parseMark(s string) (value, mask uint32, ok bool) {
	first, second, _ := strings.Cut(s, "/")
	v, errValue := strconv.ParseUint(first, 0, 32)
	m, errMask := strconv.ParseUint(cmp.Or(second, "0xffffffff"), 0, 32)
	return uint32(v), uint32(m), errValue == nil && errMask == nil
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
		p.add(ruleset.Probability(n))
		return true
	}
	return false
}

func (p *ruleParser) recent(options []option) bool {
	var command, list string
	var seconds uint64
	for _, o := range options {
		var err error
		switch o.flag {
		case "--set", "--rcheck", "--update":
			command = o.flag
		case "--name":
			if list = p.chain(o.arg); list == "" {
				list = strings.Clone(o.arg)
			}
		case "--seconds":
			seconds, err = strconv.ParseUint(o.arg, 10, 32)
		case "--reap", "--rsource", "--mask":
		default:
			return false
		}
		if o.not || err != nil {
			return false
		}
	}
	switch command {
	case "":
		return false
	case "--set":
		p.add(ruleset.Remember{List: list})
	default:
		p.add(ruleset.Recall{List: list, Within: time.Duration(seconds) * time.Second})
	}
	return true
}
