package e2e

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// migrations returns each difference between the modes that the lab can show, most with a twin that works.
func migrations() []migration {
	return slices.Concat(plainMigrations(), firewallMigrations(), natMigrations(), proxyMigrations())
}

func plainMigrations() []migration {
	return []migration{{
		name: "plain", says: []string{"localhost_nodeport", "nodeport_address", "none is seen in use"},
		then: func(t *testing.T, m *move) {
			if p, document := m.preflight(t); exitCodeOf(&p) != 0 || p.FromMode != "nftables" || len(p.Findings) > 0 {
				t.Errorf("after the move:\n%s", document)
			}
		},
	}, {
		name: "NodePorts in use on every address", busy: true, mended: true,
		code: 1, breaks: "localhost_nodeport nodeport_address",
		says: []string{"localhost_nps_accepted_pkts is at", "conntrack holds", "KUBE-NODEPORTS"},
	}, {
		name: "NodePorts on listed addresses", busy: true, long: true,
		proxy: lab.ProxyOptions{Flags: []string{"--nodeport-addresses=192.0.2.0/24,172.31.255.0/24,2001:db8::/64,fd00:172:31::/64"}},
	}, {
		name: "a ClusterIP's other port", code: 1, breaks: "service_range",
		setup: hostBeyond(clusterIPOfWeb), inUse: callsTo(clusterIPOfWeb), long: true,
	}, {
		name: "a host in the Service range", code: 1, breaks: "service_range",
		setup: hostBeyond(inServiceRange), inUse: callsTo(inServiceRange),
	}, {
		name: "a host beside the Service range", long: true,
		setup: hostBeyond(besideServiceRange), inUse: callsTo(besideServiceRange),
	}}
}

func clusterIPOfWeb(f inet.Family) netip.Addr {
	return netip.MustParseAddr(shapes()[0].service(0).Spec.ClusterIPs[f])
}

func inServiceRange(f inet.Family) netip.Addr {
	return netip.MustParseAddr(pick(f, "10.96.77.7", "fd00:10:96::7777"))
}

func besideServiceRange(f inet.Family) netip.Addr {
	return netip.MustParseAddr(pick(f, "10.97.77.7", "fd00:10:97::7777"))
}

// hostBeyond has the gateway answer at an address.
func hostBeyond(addr func(inet.Family) netip.Addr) damage {
	return func(t *testing.T, n *node, f inet.Family) {
		runIP(t, n.Outside, f, fmt.Sprintf("route add local %v dev lo", addr(f)))
	}
}

func callsTo(addr func(inet.Family) netip.Addr) func(*node, inet.Family) []flow {
	return func(n *node, f inet.Family) []flow {
		conn := lab.Connection{From: n.Pod, Protocol: inet.UDP, To: netip.AddrPortFrom(addr(f), lab.TargetPort)}
		return []flow{{Connection: conn, origin: fromPod, kind: toNoService}}
	}
}

func firewallMigrations() []migration {
	podsPass := inFilter("-A FORWARD -i {bridge} -j ACCEPT", "-A FORWARD -o {bridge} -j ACCEPT")
	closedInput := inFilter("-A INPUT -i lo -j ACCEPT", "-A INPUT "+established, "-A INPUT -p ipv6-icmp -j ACCEPT",
		"-A INPUT -m conntrack --ctstate DNAT -j ACCEPT")
	return []migration{{
		name: "FORWARD policy of drop", setup: inTurn(installing("docker.iptables"), podsPass),
		code: 1, breaks: "firewall", mended: true, says: []string{":FORWARD DROP", "ip-forward-no-drop", "--mark 0x4000/0x4000"},
	}, {
		name: "FORWARD policy of drop, and flannel's accepts", setup: installing("docker.iptables", "flannel.iptables"), long: true,
	}, {
		name: "replies that only kube-proxy accepts", long: true,
		setup: inFilter("-A FORWARD -s {pods} -j ACCEPT", "-A FORWARD -j REJECT"),
		code:  1, breaks: "firewall", mended: true, says: []string{"that are for no Service", "their replies"},
	}, {
		name:  "health check port closed",
		setup: inTurn(closedInput, inFilter("-A INPUT -j REJECT")),
		code:  1, breaks: "health_check_closed", mended: true, says: []string{"--dport 30204", "--dport 30205"},
	}, {
		name: "health check port open", long: true,
		setup: inTurn(closedInput, inFilter("-A INPUT -p tcp --dport 30000:32767 -j ACCEPT", "-A INPUT -j REJECT")),
	}, {
		name: "ufw", setup: inTurn(installing("ufw.iptables"), podsPass), long: true,
		code: 1, breaks: "firewall health_check_closed", mended: true, says: []string{"ufw allow 30204/tcp", "/etc/ufw/after6.rules"},
	}, {
		name: "ufw, opened for Kubernetes", setup: installing("ufw.iptables", "ufw-kubernetes.iptables"), long: true,
	}, {
		name: "firewalld", routed: true, setup: installing("firewalld.nft"), long: true,
		// It has no named set, and so none that could crash kube-proxy.
	}, {
		name: "Calico", routed: true, setup: installing("calico.ipset", "calico.iptables", "admitted.ipset", "calico-admit.iptables"),
		says: []string{"Calico runs here"},
	}, {
		name: "kube-router", setup: installing("kube-router.ipset", "kube-router.iptables", "kube-router-deny.iptables"), long: true,
	}, {
		name: "a rule for one pod behind kube-proxy's accept", long: true,
		setup: inFilter("-A FORWARD -d {server-pod} ! -s {pods} -j DROP"),
		code:  1, breaks: "firewall", says: []string{"No command is sure"},
	}}
}

// forwardChain has another program hook a chain of a table for one family.
func forwardChain(rules string) damage {
	return func(t *testing.T, n *node, f inet.Family) {
		const table = "table {ip} other { chain guard { type filter hook forward priority 0;\n%s\n}; }"
		must(t, n.writeTo(lab.NFTables, f, expand(f, fmt.Sprintf(table, rules))))
	}
}

// redirectWeb has another program send the ClusterIP of web to a stranger. rule is a format for its address and that one's.
func redirectWeb(write func(rule string) damage, rule string) damage {
	return func(t *testing.T, n *node, f inet.Family) {
		write(fmt.Sprintf(rule, clusterIPOfWeb(f), endpoint(f, stranger)))(t, n, f)
	}
}

func natMigrations() []migration {
	inNATTable := func(rule string) damage { return inTable("nat", rule) }
	const redirect = " PREROUTING -d %v -p tcp --dport 80 -j DNAT --to-destination %v"
	inOwnTable := func(rule string) damage {
		return func(t *testing.T, n *node, f inet.Family) {
			must(t, n.writeTo(lab.NFTables, f, expand(f, "table {ip} mesh { chain in { type nat hook prerouting priority "+rule+"; }; }")))
		}
	}
	return []migration{{
		name: "a DNAT that has to come first", setup: redirectWeb(inNATTable, "-I"+redirect), code: 1, breaks: "nat_order",
	}, {
		name: "a DNAT that comes first by its priority", long: true,
		setup: redirectWeb(inOwnTable, "-101; {ip} daddr %v tcp dport 80 dnat to %v"),
	}, {
		name: "a DNAT that kube-proxy hides", setup: redirectWeb(inNATTable, "-A"+redirect), code: 2, breaks: "nat_order",
		proxy: lab.ProxyOptions{Backend: lab.IPTablesNFT}, then: takesWebOnceReloaded,
	}, {
		name: "a DNAT that comes last by its priority", long: true,
		setup: redirectWeb(inOwnTable, "-99; {ip} daddr %v tcp dport 80 dnat to %v"),
	}, {
		name: "a jump to KUBE-MARK-MASQ", setup: hostPortMarkedByProxy, inUse: callsToHostPort, long: true,
		says: []string{"chain_dependency", "gone after the next boot"}, // this kernel has no IPVS, whose clean-up would empty it
	}, {
		name: "a jump to KUBE-FORWARD", long: true, proxy: lab.ProxyOptions{Version: "1.33"},
		setup: inFilter(":CHECKS - [0:0]", "-A CHECKS -j KUBE-FORWARD", "-A FORWARD -j CHECKS", "-A FORWARD -s {pods} -j ACCEPT",
			"-A FORWARD "+established, ":FORWARD DROP [0:0]"),
		code: 1, breaks: "firewall traffic_policy", says: []string{"would empty its chain KUBE-FORWARD"},
	}, {
		name: "Amazon's CNI", routed: true, setup: installing("aws.iptables"), says: []string{"Amazon VPC CNI"}, long: true,
	}}
}

// takesWebOnceReloaded attaches iptables' NAT chains again, as a program that starts after kube-proxy does.
func takesWebOnceReloaded(t *testing.T, m *move) {
	if m.backend != lab.IPTablesNFT { // legacy tables can't be detached
		return
	}
	for _, f := range inet.Families() {
		rules := m.Run(t, m.backend.IPTables(f)+"-save", "-t", "nat")
		m.Run(t, "nft", "delete", "table", lab.NFTFamily(f), "nat")
		m.Pipe(t, rules, m.backend.IPTables(f)+"-restore")
		if r := m.callWeb(t, m.Pod, f); r.Server != endpoint(f, stranger) {
			t.Errorf("the other order was said to matter, and a connection is %v", r)
		}
	}
}

const markedHostPort = 7070

// hostPortMarkedByProxy sends a port of the node's to another node, which needs the masquerading that it borrows.
func hostPortMarkedByProxy(t *testing.T, n *node, f inet.Family) {
	rule := fmt.Sprintf("-A PREROUTING -d {node} -p udp --dport %d -j ", markedHostPort)
	inTable("nat", rule+"KUBE-MARK-MASQ", rule+"DNAT --to-destination "+endpoint(f, stranger).String())(t, n, f)
}

func callsToHostPort(n *node, f inet.Family) []flow {
	conn := lab.Connection{From: n.Outside, Protocol: inet.UDP, To: netip.AddrPortFrom(lab.NodeIP(f), markedHostPort)}
	return []flow{{Connection: conn, origin: fromOutside, kind: toNoService}}
}

func proxyMigrations() []migration {
	flags := func(text string) lab.ProxyOptions { return lab.ProxyOptions{Flags: strings.Fields(text)} }
	byPrefix := flags("--detect-local-mode=InterfaceNamePrefix --pod-interface-name-prefix=cni")
	return []migration{{
		name: "a firewall that goes by another masquerade bit", proxy: flags("--iptables-masquerade-bit=15 --masquerade-all"),
		setup: forwardChain("policy drop\nmeta mark & 0x8000 != 0 accept\nct state established accept\nct status & dnat == 0 accept"),
		code:  1, breaks: "firewall", says: []string{`"masqueradeBit": 15`, `"masqueradeAll": true`},
	}, {
		name: "pods by a prefix of their interfaces", proxy: byPrefix, long: true,
	}, {
		name: "pods by a prefix of their interfaces in 1.33", long: true,
		proxy: lab.ProxyOptions{Version: "1.33", Flags: byPrefix.Flags},
		code:  1, breaks: "setting traffic_policy", then: func(t *testing.T, m *move) {
			if r := m.callWeb(t, m.Pod, inet.IPv4); r.Fate == lab.Answered {
				t.Errorf("every sync was said to fail, and a connection is %v", r)
			}
		},
	}, {
		name: "pods by their bridge", proxy: flags("--detect-local-mode=BridgeInterface --pod-bridge-interface=" + lab.Bridge), long: true,
	}, {
		name: "pods by the node's range", proxy: flags("--detect-local-mode=NodeCIDR"), long: true,
	}, {
		name: "no way to tell IPv6 pods", proxy: flags("--cluster-cidr=" + podRange(inet.IPv4)), long: true,
	}, {
		name: "1.33", proxy: lab.ProxyOptions{Version: "1.33"}, code: 1, breaks: "traffic_policy", says: []string{"Before 1.33.6"},
	}, {
		name: "1.32", proxy: lab.ProxyOptions{Version: "1.32"}, code: 1, breaks: "traffic_policy", long: true,
	}, {
		name: "1.31", proxy: lab.ProxyOptions{Version: "1.31"}, code: 1, breaks: "traffic_policy", long: true,
	}, {
		name: "1.30", proxy: lab.ProxyOptions{Version: "1.30"}, code: 1, breaks: "traffic_policy", long: true,
		says: []string{`"NFTablesProxyMode": true`},
	}}
}
