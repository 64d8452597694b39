package ruletext

import (
	"fmt"
	"net/netip"
	"strings"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

// Element words a map's element as nft lists it. Its key is made of the given fields, or with none is a random number.
func Element(fields []ruleset.Field, e *ruleset.Element) string {
	var key []string
	number, hasNumber := e.Number()
	if hasNumber && len(fields) == 0 {
		key = append(key, fmt.Sprint(number))
	}
	from := ruleset.ParseKey(fields, e.Key)
	through := from
	if e.Through != "" {
		through = ruleset.ParseKey(fields, e.Through)
	}
	for _, f := range fields {
		switch f {
		case ruleset.FieldDst:
			key = append(key, addresses(from.Dst, through.Dst))
		case ruleset.FieldSrc:
			key = append(key, addresses(from.Src, through.Src))
		case ruleset.FieldProtocol:
			key = append(key, strings.ToLower(span(from.Protocol, through.Protocol)))
		case ruleset.FieldPort:
			key = append(key, span(from.Port, through.Port))
		case ruleset.FieldNumber:
			key = append(key, fmt.Sprint(number))
		default:
			key = append(key, "[a field that is not decoded]")
		}
	}
	text := strings.Join(key, " . ")
	if e.Key == "" {
		text = "*"
	}
	if e.Comment != "" {
		text += ` comment "` + e.Comment + `"`
	}
	return text + " : " + value(e.Action)
}

func span[T comparable](from, through T) string {
	if from == through {
		return fmt.Sprint(from)
	}
	return fmt.Sprintf("%v-%v", from, through)
}

func addresses(from, through netip.Addr) string {
	if p, ok := netipx.IPRangeFrom(from, through).Prefix(); ok && from != through {
		return p.String()
	}
	return span(from, through)
}

func value(action ruleset.Action) string {
	switch a := action.(type) {
	case ruleset.Jump:
		return "jump " + string(a)
	case ruleset.Goto:
		return "goto " + string(a)
	case ruleset.DNAT:
		to := netip.AddrPort(a)
		if to.Port() == 0 {
			return to.Addr().String()
		}
		return fmt.Sprintf("%v . %d", to.Addr(), to.Port())
	case ruleset.Verdict:
		words := map[ruleset.Verdict]string{
			ruleset.Continue: "continue", ruleset.Accept: "accept", ruleset.Drop: "drop", ruleset.Return: "return",
		}
		if word, ok := words[a]; ok {
			return word
		}
	}
	return "[a value that is not decoded]"
}

// VirtualServer words an IPVS virtual server as its line in "ipvsadm --save -n" begins.
func VirtualServer(k ruleset.Key) string { return "-A " + ipvsService(k) }

// RealServer words the i'th server of a virtual server as "ipvsadm --save -n" does. The forwarding method and weight
// are left out where the decoded form doesn't keep them.
func RealServer(k ruleset.Key, b *ruleset.Balance, i int) string {
	text := fmt.Sprintf("-a %s -r %v", ipvsService(k), b.Servers[i])
	if !b.Skewed {
		text += " -m"
	}
	if !b.Skewed && i < len(b.Weights) {
		text += fmt.Sprintf(" -w %d", b.Weights[i])
	}
	return text
}

func ipvsService(k ruleset.Key) string {
	option := map[inet.Protocol]string{inet.TCP: "-t", inet.UDP: "-u", inet.SCTP: "--sctp-service"}[k.Protocol]
	return fmt.Sprintf("%s %v", option, netip.AddrPortFrom(k.Dst, k.Port))
}
