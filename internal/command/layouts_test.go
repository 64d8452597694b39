package command

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/lab"
)

// No kube-proxy with these layouts is packaged, so they are made from what 1.36 wrote.

// inEachTable edits the two families' tables apart. It is given nft's word for the family.
func inEachTable(text string, change func(table, family string) string) string {
	v4, v6, _ := strings.Cut(text, "table ip6 ")
	return change(v4, "ip") + change("table ip6 "+v6, "ip6")
}

// declare adds sets and chains to the start of a table.
func declare(table, declarations string) string {
	const head = "\tcomment \"rules for kube-proxy\"\n"
	return strings.Replace(table, head, head+declarations, 1)
}

// withPlainDNAT has a plain DNAT in place of each map of one endpoint, as from 1.37.
func withPlainDNAT(t *testing.T, text string) string {
	text = edit(t, text, `dnat ip to numgen random mod 1 map \{ 0 : (\S+) \. (\d+) \}`, "dnat to $1:$2")
	return edit(t, text, `dnat ip6 to numgen random mod 1 map \{ 0 : (\S+) \. (\d+) \}`, "dnat to [$1]:$2")
}

// withLocalhostRejects rejects NodePorts on loopback, as the gate KubeProxyNFTablesLocalhostNodePorts does.
func withLocalhostRejects(t *testing.T, text string, protocols ...string) string {
	return inEachTable(text, func(table, family string) string {
		var declarations strings.Builder
		var elements []string
		for _, protocol := range protocols {
			fmt.Fprintf(&declarations, "\tcounter localhost-nodeport-rejected-%[1]s {\n\t\tpackets 0 bytes 0\n\t}\n"+
				"\tchain localhost-nodeport-reject-%[1]s {\n\t\tcounter name \"localhost-nodeport-rejected-%[1]s\" reject\n\t}\n", protocol)
			seen := map[string]bool{}
			for _, key := range regexp.MustCompile(`\b`+protocol+` \. 3\d{4}\b`).FindAllString(table, -1) {
				if !seen[key] {
					seen[key], elements = true, append(elements, key+" : goto localhost-nodeport-reject-"+protocol)
				}
			}
		}
		declarations.WriteString("\tmap localhost-nodeport-reject-ports {\n\t\ttype inet_proto . inet_service : verdict\n" +
			"\t\telements = { " + strings.Join(elements, ", ") + " }\n\t}\n")
		loopback := map[string]string{"ip": "127.0.0.0/8", "ip6": "::1"}[family]
		return edit(t, declare(table, declarations.String()), `.* vmap @no-endpoint-nodeports\n`,
			fmt.Sprintf("${0}\t\t%s daddr %s meta l4proto . th dport vmap @localhost-nodeport-reject-ports\n", family, loopback))
	})
}

// withSharedMaps moves the ClusterIPs that have no affinity to shared chains and maps, as proposed for 1.38.
func withSharedMaps(t *testing.T, text string) string {
	return inEachTable(text, func(table, family string) string {
		elements, counts := map[string][]string{}, map[string]bool{}
		plain := regexp.MustCompile(`\tchain (service-\S+) \{\n\t\t.* dnat \S+ to numgen random mod (\d+) map \{ (.*) \}\n\t\}\n`)
		for _, chain := range plain.FindAllStringSubmatch(table, -1) {
			element := regexp.MustCompile(`(\S+) \. (\w+) \. (\d+) : goto ` + regexp.QuoteMeta(chain[1]) + `([, ])`)
			for _, frontend := range element.FindAllStringSubmatch(table, -1) {
				for choice := range strings.SplitSeq(chain[3], ", ") {
					elements[frontend[2]] = append(elements[frontend[2]], frontend[1]+" . "+frontend[3]+" . "+choice)
				}
				counts[chain[2]] = true
			}
			table = element.ReplaceAllString(table, "$1 . $2 . $3 : goto lb-"+chain[2]+"-endpoints$4")
			if strings.Count(table, chain[1]+"\n")+strings.Count(table, chain[1]+" ") == 1 {
				table = strings.Replace(table, chain[0], "", 1)
			}
		}
		var declarations, rules string
		for _, protocol := range []string{"tcp", "udp", "sctp"} {
			if len(elements[protocol]) == 0 {
				t.Fatalf("no %s frontend was moved", protocol)
			}
			key := fmt.Sprintf("%s daddr . %s dport", family, protocol)
			declarations += fmt.Sprintf("\tmap endpoints-%s {\n\t\ttypeof %s . numgen random mod 1 : %[2]s\n\t\telements = { %s }\n\t}\n",
				protocol, key, strings.Join(elements[protocol], ", "))
			rules += fmt.Sprintf("\t\tmeta l4proto %s dnat %s addr . port to %s . numgen random mod COUNT map @endpoints-%[1]s\n",
				protocol, family, key)
		}
		for count := range counts {
			declarations += "\tchain lb-" + count + "-endpoints {\n" + strings.ReplaceAll(rules, "COUNT", count) + "\t}\n"
		}
		return declare(table, declarations)
	})
}

func newerLayouts(t *testing.T) map[string]string {
	text := captured(t, "nftables.nft")
	return map[string]string{
		"1.37":                              withPlainDNAT(t, text),
		"1.37 with the localhost gate":      withLocalhostRejects(t, withPlainDNAT(t, text), "tcp", "udp", "sctp"),
		"1.37 with TCP served on localhost": withLocalhostRejects(t, withPlainDNAT(t, text), "udp", "sctp"),
		"1.38":                              withLocalhostRejects(t, withPlainDNAT(t, withSharedMaps(t, text)), "tcp", "udp", "sctp"),
	}
}

func TestNewerLayoutsAreJudged(t *testing.T) {
	for name, text := range newerLayouts(t) {
		expect(t, name, text, true, InSync, `IPv4 is correct .* 49 of 49 service ports, 50 of 50 endpoints`,
			`IPv6 is correct .* 54 of 54 service ports, 62 of 62 endpoints`)
		n := lab.NewNamespace(t)
		n.Pipe(t, text, "nft", "-f", "-")
		expect(t, name+", as nft lists it", n.Run(t, "nft", "list", "ruleset"), true, InSync, "IPv4 is correct", "IPv6 is correct")
		expect(t, name+", no objects", text, false, InSync, "IPv4 is sound", "IPv6 is sound")
		expect(t, name+", wrong pod", edit(t, text, `192\.0\.2\.10( \. |:)6443`, "192.0.2.66${1}6443"), true, Mismatch,
			`kubernetes:https .* sends to 192.0.2.66:6443.*\[stale_endpoint\]`, "1 frontend is wrong")
	}
}

func TestSharedMaps(t *testing.T) {
	text := newerLayouts(t)["1.38"]
	const second = `10\.96\.8\.19 \. 3868 \. 1 : `
	expect(t, "a lost element", edit(t, text, second+`\S+ \. \d+, `, ""), true, Mismatch, `zoo-19:sig .*\[missing_endpoint\]`)
	expect(t, "the wrong count", edit(t, text, `(10\.96\.8\.19 \. sctp \. 3868 : goto lb-)4`, "${1}1"), true, Mismatch,
		`zoo-19:sig .*\[missing_endpoint\]`)
	expect(t, "a lost rule", edit(t, text, `.* mod 1 map @endpoints-tcp\n`, ""), true, Mismatch, `\[missing_service\]`)
	expectTrace(t, "--rules "+save(t, text)+" --objects "+captures+"objects.json --to 10.96.8.19:3868 --from pod", InSync,
		"goto lb-4-endpoints", "25% of connections", "ip daddr . sctp dport . numgen random mod 4 map @endpoints-sctp",
		"10.96.8.19 . 3868 . 0 : 10.244.", "!not decoded")
}

// With only plain ClusterIPs, no chain is left to show that the node had Services.
func TestSharedMapsAlone(t *testing.T) {
	const table = `table ip kube-proxy {
	comment "rules for kube-proxy"
	map service-ips {
		type ipv4_addr . inet_proto . inet_service : verdict
	}
	map endpoints-tcp {
		typeof ip daddr . tcp dport . numgen random mod 1 : ip daddr . tcp dport
		elements = { 10.96.0.1 . 443 . 0 : 192.0.2.10 . 6443 }
	}
	chain lb-1-endpoints {
		meta l4proto tcp dnat ip addr . port to ip daddr . tcp dport . numgen random mod 1 map @endpoints-tcp
	}
	chain services {
		ip daddr . meta l4proto . th dport vmap @service-ips
	}
	chain nat-prerouting {
		type nat hook prerouting priority dstnat; policy accept;
		jump services
	}
	chain nat-output {
		type nat hook output priority -100; policy accept;
		jump services
	}
}
`
	expect(t, "service-ips flushed", table, false, Mismatch, "leads to no Service")
	expect(t, "nft -t", edit(t, table, `.*elements = .*\n`, ""), true, CantTell, `as "nft -t" prints them`)
}

func TestNodePortsOnLocalhost(t *testing.T) {
	layouts := newerLayouts(t)
	in := func(layout string) string {
		return "--rules " + save(t, layouts[layout]) + " --objects " + captures + "objects.json --to "
	}
	// The first NodePort has endpoints, and the second has none.
	for _, target := range []string{"127.0.0.1:30015", "127.0.0.1:30006", "[::1]:30015"} {
		expectTrace(t, in("1.38")+target, InSync, "From the node", ": correct",
			"Rejected: nftables mode doesn't serve this NodePort on localhost", "goto localhost-nodeport-reject-tcp")
		expectTrace(t, in("1.37 with TCP served on localhost")+target, CantTell, "Left untranslated", "listen there itself")
	}
	// A reject that has outlasted its Service takes nothing from any client of the node's address.
	outlasting := edit(t, layouts["1.38"], `tcp \. 30015 : goto localhost-nodeport-reject-tcp`,
		"$0, tcp . 32767 : goto localhost-nodeport-reject-tcp")
	expect(t, "no objects", outlasting, false, InSync, "IPv4 is sound")
}
