package iptsave

import (
	"cmp"
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/ruleset"
)

func (p *ruleParser) target(head option, options []option) error {
	name := head.arg
	arg := func(flag string) string { return argOf(options, flag) }
	var action ruleset.Action
	switch chain := p.chain(name); {
	case name == "":
		return fmt.Errorf("%s names no target", head.flag)
	case chain != "" && head.flag == "-g":
		action = ruleset.Goto(chain)
	case chain != "":
		action = ruleset.Jump(chain)
	case name == "ACCEPT":
		action = ruleset.Accept
	case name == "DROP":
		action = ruleset.Drop
	case name == "RETURN":
		action = ruleset.Return
	case name == "MARK":
		if value, mask, ok := parseMark(arg("--set-xmark")); ok {
			p.add(ruleset.SetMark{Keep: ^mask, Flip: value})
		} else {
			p.add(ruleset.LoseMark())
		}
	case name == "CONNMARK":
		p.add(ruleset.LoseMark())
	case name == "DNAT":
		action = parseDNAT(arg("--to-destination"))
	case name == "REDIRECT":
		action = parseDNAT(":" + cmp.Or(arg("--to-ports"), "0"))
	case name == "NETMAP":
		prefix, _ := parsePrefix(arg("--to"))
		action = parseDNAT(netipx.RangeOfPrefix(prefix).String())
	case strings.HasPrefix(name, dataplane.ChainPrefix):
		return fmt.Errorf("chain %q is not declared", name)
	default:
		action = ruleset.Extension(name)
	}
	p.rule.Action = action
	return nil
}

// parseDNAT reads [address[-address]][:port[-port]].
func parseDNAT(s string) ruleset.Action {
	host, ports := s, ""
	if i := strings.LastIndexByte(s, ':'); i >= 0 && (strings.Count(s, ":") == 1 || strings.HasSuffix(s[:i], "]")) {
		host, ports = s[:i], s[i+1:]
	}
	ports, _, _ = strings.Cut(ports, "/")
	firstHost, lastHost, _ := strings.Cut(host, "-")
	firstPort, lastPort, _ := strings.Cut(ports, "-")
	from, okFrom := parseEnd(firstHost, firstPort)
	to, okTo := parseEnd(cmp.Or(lastHost, firstHost), cmp.Or(lastPort, firstPort))
	if s == "" || !okFrom || !okTo {
		return ruleset.Opaque{What: "DNAT to " + s}
	}
	return ruleset.Translation(from, to)
}

// parseEnd reads one end of a DNAT's range. Either part may be empty.
func parseEnd(host, port string) (netip.AddrPort, bool) {
	addr, errAddr := netip.ParseAddr(strings.Trim(host, "[]"))
	n, errPort := strconv.ParseUint(cmp.Or(port, "0"), 10, 16)
	return netip.AddrPortFrom(addr, uint16(n)), (errAddr == nil || host == "") && errPort == nil && addr.Zone() == ""
}
