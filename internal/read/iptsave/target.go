package iptsave

import (
	"cmp"
	"fmt"
	"net/netip"
	"strings"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/xtables"
)

// target adds the target of a rule in a chain.
func (p *ruleParser) target(chain string, head option, options []option) error {
	name := head.arg
	switch to := p.chain(name); {
	case name == "":
		return fmt.Errorf("%s names no target", head.flag)
	case to != "" && head.flag == "-g":
		p.Act(ruleset.Goto(to))
	case to != "":
		p.Act(ruleset.Jump(to))
	case name == "ACCEPT":
		p.Act(ruleset.Accept)
	case name == "DROP":
		p.Act(ruleset.Drop)
	case name == "RETURN":
		p.Act(ruleset.Return)
	case strings.HasPrefix(name, dataplane.ChainPrefix):
		return fmt.Errorf("chain %q is not declared", name)
	default:
		before := p.Rule
		p.invalid = false
		if !p.extension(name, chain, options) || p.invalid {
			p.Rule = before
			p.PlainTarget(name)
		}
	}
	return nil
}

// extension reports whether it read a target's arguments.
func (p *ruleParser) extension(name, chain string, options []option) bool {
	switch name {
	case "DNAT", "SNAT", "MASQUERADE", "REDIRECT", "NETMAP":
		p.Act(p.nat(options).Action(name, chain))
		return p.Rule.Action != nil
	case "MARK":
		value, mask := p.mark(argOf(options, "--set-xmark"))
		p.Add(ruleset.SetMark{Keep: ^mask, Flip: value})
	case "CONNMARK":
		p.connMark(options)
	case "CT":
		p.track(options)
	case "SET":
		o, _ := find(options, "--add-set")
		p.Add(ruleset.Remember{List: strings.Clone(o.arg), ByDst: p.index(o.second, "src", "dst") == 1})
		return hasOnly(options, "--add-set", "--exist", "--timeout")
	case "TTL", "HL":
		o, _ := either(options, "--ttl-set", "--hl-set")
		return has(options, "--ttl-inc") || has(options, "--hl-inc") || xtables.SparesPacket(p.octet(o.arg))
	default:
		return false
	}
	return true
}

func (p *ruleParser) connMark(options []option) {
	p.require(hasOnly(options, "--set-xmark", "--save-mark", "--restore-mark", "--nfmask", "--ctmask", "--mask"))
	restore := has(options, "--restore-mark")
	if !restore && !has(options, "--save-mark") {
		value, mask := p.mark(argOf(options, "--set-xmark"))
		p.Add(xtables.SetConnMark(^mask, value))
		return
	}
	mask := func(flag string) uint32 {
		return p.number(cmp.Or(argOf(options, flag), argOf(options, "--mask"), "0xffffffff"), 32)
	}
	p.Add(xtables.CopyMark(restore, mask("--nfmask"), mask("--ctmask")))
}

func (p *ruleParser) track(options []option) {
	switch zone := argOf(options, "--zone"); {
	case has(options, "--notrack"):
		p.Add(ruleset.Track{Skip: true})
	case zone == "mark" || has(options, "--zone-orig") || has(options, "--zone-reply"):
		p.Add(ruleset.Track{Unknown: true})
	default:
		p.Add(ruleset.Track{Zone: uint16(p.number(cmp.Or(zone, "0"), 16))})
	}
}

func (p *ruleParser) nat(options []option) (n xtables.NAT) {
	for _, o := range options {
		switch o.flag {
		case "--to-destination", "--to-source":
			n.From, n.To = p.natRange(o.arg)
		case "--to-ports":
			n.From, n.To = p.natRange(":" + o.arg)
		case "--to":
			addrs := netipx.RangeOfPrefix(p.prefix(o.arg))
			n.From, n.To = netip.AddrPortFrom(addrs.From(), 0), netip.AddrPortFrom(addrs.To(), 0)
		case "--random", "--random-fully":
			n.Random = true
		default:
			p.require(o.flag == "--persistent")
		}
	}
	return n
}

// natRange reads [address[-address]][:port[-port]].
func (p *ruleParser) natRange(s string) (from, to netip.AddrPort) {
	hosts, ports := s, "0"
	if i := strings.LastIndexByte(s, ':'); i >= 0 && (strings.Count(s, ":") == 1 || strings.HasSuffix(s[:i], "]")) {
		hosts, ports = s[:i], s[i+1:]
	}
	var firstAddr, lastAddr netip.Addr
	if hosts != "" {
		first, last, _ := strings.Cut(hosts, "-")
		firstAddr = p.addr(strings.Trim(first, "[]"))
		lastAddr = p.addr(strings.Trim(cmp.Or(last, first), "[]"))
	}
	firstPort, lastPort := p.span(ports, "-", 16)
	return netip.AddrPortFrom(firstAddr, uint16(firstPort)), netip.AddrPortFrom(lastAddr, uint16(lastPort))
}
