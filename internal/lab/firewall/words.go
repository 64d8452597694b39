package firewall

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strings"

	"proxyhealth_exporter/internal/lab"
)

// words holds what each $name in a template stands for. A template also has choices, as in <this|that>.
type words map[string]string

// words names each place, its subnet and what else differs between layouts.
func (l Layout) words() words {
	f := l.Family
	w := words{
		"ip": l.pick("ip", "ip6"), "v": l.pick("4", "6"), "inet": l.pick("inet", "inet6"),
		"[": l.pick("", "["), "]": l.pick("", "]"),
		"tunnel": lab.Tunnel(f), "tunnelnet": lab.TunnelCIDR(f).String(), "tunnelhop": lab.TunnelCIDR(f).Addr().String(),
		"podnet": lab.NodePodCIDR(f), "cluster": strings.Split(lab.PodCIDRs, ",")[f],
		"services": strings.Split(lab.ServiceCIDRs, ",")[f], "uplink": lab.BackendsIP(f).Prev().String(),
		"spare": lab.FarIP(f).Next().String(), "podlink": l.Place("pod").Link, "clientlink": l.Place("client").Link,
		"wide": l.pick("<10.0.0.0/8|192.0.0.0/4|128.0.0.0/1>", "<fd00::/8|2001:db8::/32|2000::/3>"),
		"off":  "type bridge_slave hairpin off",
		"odd":  l.pick("0.0.0.1", "::1"),
	}
	for _, p := range l.Places() {
		w[p.Name] = p.Addr.String()
		if bits := 24 + 40*int(f); p.Host == "outside" || p.Host == "peer" {
			w[p.Name+"net"] = netip.PrefixFrom(p.Addr, bits).Masked().String()
		}
	}
	return w
}

// Fill returns the commands of a template that has no choices. It can name each [Place], as in $pod, and
// $iptables, which is the program of a variant. An IPv6 address with a port goes between $[ and $].
// A command for one family starts with 4 or 6.
func (l Layout) Fill(template, variant string) Setup {
	w := l.words()
	w["iptables"] = l.IPTables(variant)
	var s Setup
	for _, command := range Parse(w.fill(template, nil)) {
		if !strings.HasPrefix(command, l.pick("6 ", "4 ")) {
			s = append(s, strings.TrimPrefix(command, l.pick("4 ", "6 ")))
		}
	}
	return s
}

func (w words) fill(template string, rng *rand.Rand) string {
	at := strings.IndexAny(template, "$<")
	if at < 0 {
		return template
	}
	var chosen, rest string
	if template[at] == '<' {
		var choices []string
		choices, rest = splitChoice(template[at+1:])
		chosen = choices[rng.IntN(len(choices))]
	} else {
		rest = strings.TrimLeft(template[at+2:], "abcdefghijklmnopqrstuvwxyz2")
		if strings.Contains("[]", template[at+1:at+2]) {
			rest = template[at+2:]
		}
		name := template[at+1 : len(template)-len(rest)]
		var known bool
		if chosen, known = w[name]; !known {
			panic(fmt.Sprintf("no $%s for %q", name, template))
		}
	}
	return template[:at] + w.fill(chosen, rng) + w.fill(rest, rng)
}

// splitChoice splits what follows a < into its choices, and what follows them.
func splitChoice(text string) (choices []string, rest string) {
	for i, start, depth := 0, 0, 0; ; i++ {
		switch c := text[i]; {
		case c == '<':
			depth++
		case c == '>' && depth > 0:
			depth--
		case c == '>':
			return append(choices, text[start:i]), text[i+1:]
		case c == '|' && depth == 0:
			choices, start = append(choices, text[start:i]), i+1
		}
	}
}
