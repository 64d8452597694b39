package e2e

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// A fault is one way to break a node that serves serviceShapes, with what real
// connections then do and what the exporter must say. forEachFault runs them.
type fault struct {
	name string
	// damage may change rules in any backend, which forEachFault puts back. It undoes anything else with t.Cleanup.
	damage   damage
	symptoms []symptom

	// reason is that of a mismatch. Those in also may appear beside it.
	reason, also string
	// cause is that of a block, and names is a pattern for the rule or setting that the block must name.
	cause, names string
	// warning must be given too.
	warning string

	// flags are kube-proxy's.
	flags        string
	iptablesOnly bool
	// family is set if the fault exists in one alone.
	family string
}

type damage func(*testing.T, *node, inet.Family)

// A symptom is a result that one flow has during a fault, and did not have before.
type symptom struct {
	origin  origin
	service string
	kind    frontendKind
	result  string
}

// The results of connections that fail. The first stands for any failure.
const (
	failed      = "failed"
	lost        = string(lab.Lost)
	unreachable = string(lab.Unreachable)
)

// faults returns every fault of the lab that is in a node's rules or settings.
func faults() []fault {
	var all []fault
	for _, some := range [][]fault{dispatchFaults(), connectionFaults(), firewallFaults(), settingFaults()} {
		all = append(all, some...)
	}
	return all
}

// inNAT is node.damage as a fault's damage.
func inNAT(nft, iptables string) damage {
	return func(t *testing.T, n *node, f inet.Family) { n.damage(t, f, nft, iptables) }
}

// replacing is replaceInRules as a fault's damage.
func replacing(pattern, replacement string) damage {
	return func(t *testing.T, n *node, f inet.Family) { replaceInRules(t, n, f, pattern, replacement) }
}

// inFilter has another program run commands on iptables' filter table.
func inFilter(commands ...string) damage { return inTable("filter", commands...) }

func inTable(table string, commands ...string) damage {
	return func(t *testing.T, n *node, f inet.Family) {
		script := "*" + table + "\n" + strings.Join(commands, "\n") + "\nCOMMIT\n"
		must(t, n.writeTo(n.iptablesBackend(), f, expand(f, script)))
	}
}

// inInet has another program hook a chain of an inet table, for one family's packets.
func inInet(hook, policy, rules string) damage {
	return func(t *testing.T, n *node, f inet.Family) {
		const table = "table inet other { chain guard { type filter hook %s priority 10; policy %s\n%s\n%s\n}; }"
		must(t, n.writeTo(lab.NFTables, f,
			expand(f, fmt.Sprintf(table, hook, policy, "meta nfproto != ipv{v} accept", rules))))
	}
}

func installing(files ...string) damage {
	return func(t *testing.T, n *node, f inet.Family) { n.install(t, f, files...) }
}

func switchingOff(v4, v6 string) damage {
	return func(t *testing.T, n *node, f inet.Family) {
		n.Sysctl(t, pick(f, v4, v6), "0")
		t.Cleanup(func() { n.Sysctl(t, pick(f, v4, v6), "1") })
	}
}

// routing runs "ip route" with a verb, and later with its opposite.
func routing(do, undo string, route func(inet.Family) string) damage {
	return func(t *testing.T, n *node, f inet.Family) {
		n.Run(t, "ip", strings.Fields("route "+do+" "+route(f))...)
		// A remedy may have undone it already. If it stays, the node does not come clear, and that fails the test.
		t.Cleanup(func() { _, _ = n.Try("", "ip", strings.Fields("route "+undo+" "+route(f))...) })
	}
}

// dispatchFaults send a connection to the wrong place, or nowhere.
func dispatchFaults() []fault {
	return []fault{{
		// The hooks go too, and in iptables mode the filter table still drops for some Services.
		name: "table flushed", damage: flushRules,
		symptoms: []symptom{{fromPod, "web", toClusterIP, failed}},
		reason:   "missing_service", also: "unhooked wrong_verdict",
	}, {
		name: "prerouting unhooked", damage: inNAT("flush chain TABLE nat-prerouting", "-D PREROUTING 1"),
		symptoms: []symptom{{fromPod, "web", toClusterIP, failed}},
		reason:   "unhooked", also: "wrong_verdict",
	}, {
		name: "output unhooked", damage: inNAT("flush chain TABLE nat-output", "-D OUTPUT 1"),
		symptoms: []symptom{{fromNode, "web", toClusterIP, failed}},
		reason:   "unhooked", also: "wrong_verdict",
	}, {
		name: "chain emptied",
		damage: func(t *testing.T, n *node, f inet.Family) {
			chain := webChain(t, n, f)
			n.damage(t, f, "flush chain TABLE "+chain, "-F "+chain)
		},
		symptoms: []symptom{{fromPod, "web", toClusterIP, failed}},
		reason:   "missing_service",
	}, {
		name: "wrong pod",
		damage: func(t *testing.T, n *node, f inet.Family) {
			right := regexp.QuoteMeta(endpoint(f, 0).String())
			replaceInRules(t, n, f, `(to|--to-destination) `+right, "$1 "+endpoint(f, 99).String())
		},
		symptoms: []symptom{{fromPod, "web", toClusterIP, "{stranger}"}},
		reason:   "stale_endpoint",
	}, {
		name: "source ranges open", damage: replacing(`(-A KUBE-FW-\w+) -s \S+|ip6? saddr != \{.*\} drop`, "$1"),
		symptoms: []symptom{{fromPod, "fenced", toExternal, string(lab.Answered)}},
		reason:   "source_ranges",
	}, {
		name: "affinity lost", damage: replacing(`.*(--rcheck|saddr @affinity-).*\n`, ""),
		symptoms: []symptom{{fromOutside, "sticky", toNodePort, roaming}},
		reason:   "affinity",
	}, {
		name: "taken by another program", damage: hijackWeb,
		symptoms: []symptom{{fromPod, "web", toClusterIP, "{stranger}"}},
		reason:   "wrong_verdict",
	}, {
		name: "uneven shares",
		damage: func(t *testing.T, n *node, f inet.Family) {
			if n.backend == lab.NFTables {
				replaceInRules(t, n, f, `mod 3 (vmap \{ 0 : goto \S+/web/.*) 2 :`, "mod 20 $1 2-19 :")
			} else {
				replaceInRules(t, n, f, `("default/web:http ->.* --probability) 0.3333\d+`, "$1 0.9")
			}
		},
		symptoms: []symptom{{fromPod, "web", toClusterIP, uneven}},
		reason:   "weights",
	}}
}

// connectionFaults are in the rules that kube-proxy writes for what follows a DNAT.
func connectionFaults() []fault {
	unmarkWeb := func(t *testing.T, n *node, f inet.Family) {
		ip := regexp.QuoteMeta(n.Frontend(t, "web", f).Addr().String())
		replaceInRules(t, n, f, `.*(-d|daddr) `+ip+`[ /].*(KUBE-MARK-MASQ|mark-for-masquerade)\n`, "")
	}
	outsideLost := []symptom{{fromOutside, "web", toClusterIP, lost}}
	flushMasquerading := inNAT("flush chain TABLE masquerading", "-F KUBE-POSTROUTING")
	return []fault{{
		name: "masquerading flushed", damage: flushMasquerading,
		symptoms: []symptom{{fromEndpoint, "near", toClusterIP, lost}, {fromOutside, "far", toNodePort, lost}},
		reason:   "masquerade",
	}, {
		name:     "hairpin rules lost",
		damage:   replacing(`(?m)^(-A KUBE-SEP-\w+ -s|\s+ip6? saddr [^!]).*(KUBE-MARK-MASQ|mark-for-masquerade)\n`, ""),
		symptoms: []symptom{{fromEndpoint, "near", toClusterIP, lost}},
		reason:   "masquerade",
	}, {
		name: "client's address lost",
		damage: func(t *testing.T, n *node, f inet.Family) {
			chain := n.find(t, f, `chain (external-\w+-default/local/udp/http) `,
				`"default/local:http".* -j (KUBE-EXT-\w+)`)
			n.damage(t, f, "insert rule TABLE "+chain+" jump mark-for-masquerade", "-I "+chain+" -j KUBE-MARK-MASQ")
		},
		symptoms: []symptom{{fromOutside, "local", toExternal, "to {gateway}"}},
		reason:   "masquerade",
	}, {
		name: "unmarked with ClusterCIDR", damage: unmarkWeb, symptoms: outsideLost, reason: "masquerade",
	}, {
		name: "unmarked with NodeCIDR", damage: unmarkWeb, symptoms: outsideLost, reason: "masquerade",
		flags: "--detect-local-mode=NodeCIDR",
	}, {
		name: "unmarked with BridgeInterface", damage: unmarkWeb, symptoms: outsideLost, reason: "masquerade",
		flags: "--detect-local-mode=BridgeInterface --pod-bridge-interface=" + lab.Bridge,
	}, {
		name: "unmarked with InterfaceNamePrefix", damage: unmarkWeb, symptoms: outsideLost, reason: "masquerade",
		flags:        "--detect-local-mode=InterfaceNamePrefix --pod-interface-name-prefix=cni",
		iptablesOnly: true, // before 1.33.6, nft refuses the wildcard that kube-proxy writes
	}, {
		name: "masquerading flushed with no local detection", damage: flushMasquerading,
		flags: "--cluster-cidr=" + podRange(inet.IPv4), family: "IPv6",
		symptoms: []symptom{{fromOutside, "far", toNodePort, lost}},
		reason:   "masquerade",
	}, {
		// This leaves the rule that would be right without the flag.
		name: "pods unmarked with masqueradeAll", flags: "--masquerade-all",
		damage: func(t *testing.T, n *node, f inet.Family) {
			chain := webChain(t, n, f)
			unmarkWeb(t, n, f)
			n.damage(t, f,
				fmt.Sprintf("insert rule TABLE %s FAMILY saddr != %s jump mark-for-masquerade", chain, podRange(f)),
				fmt.Sprintf("-I %s ! -s %s -j KUBE-MARK-MASQ", chain, podRange(f)))
		},
		symptoms: []symptom{{fromPod, "web", toClusterIP, unchanged}},
		reason:   "masquerade",
	}, {
		name: "KUBE-FORWARD flushed under a policy of drop", iptablesOnly: true,
		damage: inFilter(":FORWARD DROP [0:0]", "-A FORWARD -i {bridge} -j ACCEPT", "-A FORWARD -o {bridge} -j ACCEPT",
			"-F KUBE-FORWARD"),
		symptoms: []symptom{{fromOutside, "far", toNodePort, lost}},
		reason:   "forward",
	}, {
		name: "KUBE-NODEPORTS flushed behind a firewall", iptablesOnly: true,
		damage: inFilter(":INPUT DROP [0:0]", "-A INPUT -i lo -j ACCEPT",
			"-A INPUT -m conntrack --ctstate ESTABLISHED,DNAT -j ACCEPT", "-F KUBE-NODEPORTS"),
		symptoms: []symptom{{fromOutside, "local", toHealthCheck, lost}},
		reason:   "health_check",
	}}
}

// firewallFaults are other programs' filter rules.
func firewallFaults() []fault {
	podsLost := []symptom{{fromPod, "web", toClusterIP, lost}}
	return []fault{{
		name: "Docker's policy", damage: installing("docker.iptables"),
		symptoms: podsLost, cause: "firewall", names: `FORWARD.*(?i:drop)`,
	}, {
		name: "Docker's policy in the other iptables",
		damage: func(t *testing.T, n *node, f inet.Family) {
			other := *n
			if other.backend = lab.IPTablesLegacy; n.backend == lab.IPTablesLegacy {
				other.backend = lab.IPTablesNFT
			}
			other.install(t, f, "docker.iptables")
		},
		symptoms: append(podsLost, symptom{fromOutside, "fenced", toExternal, lost}),
		cause:    "firewall", names: `FORWARD.*(?i:drop)`,
	}, {
		name: "ufw's policy", damage: installing("ufw.iptables"),
		symptoms: podsLost, cause: "firewall", names: `FORWARD.*(?i:drop)`,
	}, {
		name:   "REJECT ahead of the accepts",
		damage: inFilter("-I FORWARD -j REJECT --reject-with {prohibited}", "-A FORWARD -s {pods} -j ACCEPT"),
		symptoms: []symptom{
			{fromPod, "web", toClusterIP, unreachable}, {fromOutside, "fenced", toExternal, unreachable},
		},
		cause: "firewall", names: `FORWARD.*(?i:reject)`,
	}, {
		name: "second base chain", damage: inInet("forward", "drop", "ct state established,related accept"),
		symptoms: append(podsLost, symptom{fromOutside, "fenced", toExternal, lost}),
		cause:    "firewall", names: `other.*guard.*drop`,
	}, {
		name: "replies dropped", damage: inInet("forward", "drop", "ct state new accept"),
		symptoms: podsLost, cause: "firewall", names: `other.*guard.*drop`,
	}, {
		name: "input policy",
		damage: inFilter(":INPUT DROP [0:0]", "-A INPUT -i lo -j ACCEPT", "-A INPUT -i eth0 -j ACCEPT",
			"-A INPUT -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT"),
		symptoms: []symptom{{fromPod, "host", toClusterIP, lost}},
		cause:    "firewall", names: `INPUT.*(?i:drop)`,
	}, {
		name: "health check port closed", damage: inInet("input", "accept", "iif != lo tcp dport 30000-32767 drop"),
		symptoms: []symptom{{fromOutside, "local", toHealthCheck, lost}},
		warning:  "health_check_closed",
	}}
}

// settingFaults are in the host's sysctls and routes.
func settingFaults() []fault {
	return []fault{{
		name:     "bridge netfilter off",
		damage:   switchingOff("net/bridge/bridge-nf-call-iptables", "net/bridge/bridge-nf-call-ip6tables"),
		symptoms: []symptom{{fromPod, "near", toClusterIP, lost}},
		cause:    "bridge_netfilter_off", names: `bridge-nf-call-ip6?tables`,
	}, {
		name: "forwarding off", damage: switchingOff("net/ipv4/ip_forward", "net/ipv6/conf/all/forwarding"),
		symptoms: []symptom{{fromPod, "web", toClusterIP, lost}, {fromOutside, "far", toNodePort, lost}},
		cause:    "forwarding_off", names: `ip_forward|all.forwarding`, warning: "forwarding_off",
	}, {
		name: "forwarding off for the pods", damage: switchingOff("net/ipv4/conf/cni0/forwarding", ""), family: "IPv4",
		symptoms: []symptom{{fromPod, "web", toClusterIP, lost}},
		cause:    "forwarding_off", names: `cni0.forwarding`,
	}, {
		name: "forwarding off for replies", damage: switchingOff("net/ipv4/conf/eth1/forwarding", ""), family: "IPv4",
		symptoms: []symptom{{fromPod, "web", toClusterIP, lost}},
		cause:    "forwarding_off", names: `eth1.forwarding`,
	}, {
		name: "default route lost",
		damage: routing("delete", "add",
			func(f inet.Family) string { return "default via " + lab.OutsideIP(f).String() }),
		symptoms: []symptom{{fromNode, "web", toClusterIP, unreachable}},
		cause:    "no_route", warning: "no_route",
	}, {
		name:     "blackhole over the Services",
		damage:   routing("add", "delete", func(f inet.Family) string { return "blackhole " + serviceRange(f) }),
		symptoms: []symptom{{fromNode, "web", toClusterIP, unreachable}},
		cause:    "no_route",
	}, {
		name: "blackhole over the other node",
		damage: routing("add", "delete", func(f inet.Family) string {
			return "blackhole " + pick(f, "10.244.1.0/24", "fd00:10:244:1::/64")
		}),
		symptoms: []symptom{{fromPod, "web", toClusterIP, lost}},
		cause:    "no_route",
	}}
}
