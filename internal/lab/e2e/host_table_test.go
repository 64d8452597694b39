package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"proxyhealth_exporter/internal/lab"
)

// hostCases returns every case. Many are modelled on public bug reports.
func hostCases() []hostCase {
	return slices.Concat(blockingRules(), blockingRoutes(), policyCases(), harmlessCases())
}

const established = "-m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT"

// blockingRules stop every client of some origin.
func blockingRules() []hostCase {
	return []hostCase{{
		name: "SYNs rejected", damage: inFilter("-I FORWARD -p tcp --syn -j REJECT"),
		cause: "firewall", names: `SYN -j REJECT`,
		probes: []probe{
			{fromPod, "web", toClusterIP, stopped(`SYN -j REJECT`)},
			{fromPod, "far", toClusterIP, works()},
		},
	}, {
		name: "pods sent to a chain that logs and drops",
		damage: inFilter(":LOGDROP - [0:0]", "-A LOGDROP -j LOG", "-A LOGDROP -j DROP",
			"-I FORWARD -s {pods} -j LOGDROP"),
		cause: "firewall", names: `LOGDROP -j DROP`,
		probes: []probe{{fromPod, "web", toClusterIP, stopped(`LOGDROP -j DROP`)}},
	}, {
		name:   "output policy",
		damage: inFilter(":OUTPUT DROP [0:0]", "-A OUTPUT -o lo -j ACCEPT", "-A OUTPUT "+established),
		cause:  "firewall", names: `OUTPUT DROP`,
		probes: []probe{{fromNode, "web", toClusterIP, stopped(`default policy.*OUTPUT DROP`)}},
	}, {
		name:   "private sources dropped in mangle",
		damage: inTable("mangle", "-A PREROUTING -s {private} -j DROP"),
		cause:  "firewall", names: `mangle.*/8 -j DROP`,
		probes: []probe{{fromPod, "web", toClusterIP, stopped(`mangle.*/8 -j DROP`)}},
	}, {
		name: "drop by conntrack's protocol", damage: inFilter("-I FORWARD -m conntrack --ctproto tcp -j DROP"),
		cause: "firewall", names: `--ctproto 6 -j DROP`,
		probes: []probe{{fromPod, "web", toClusterIP, stopped(`--ctproto 6 -j DROP`)}},
	}, {
		name:   "one source port accepted",
		damage: inFilter("-I FORWARD -j DROP", "-I FORWARD -p tcp --sport 53 -j ACCEPT", "-I FORWARD "+established),
		cause:  "firewall", names: `FORWARD -j DROP`,
		probes: []probe{{fromPod, "web", toClusterIP, stopped(`FORWARD -j DROP`)}},
	}, {
		name:   "replies dropped in prerouting",
		damage: inInet("prerouting", "accept", "iif != lo ct direction reply drop"),
		cause:  "firewall", names: `ct direction reply drop`,
		probes: []probe{{fromPod, "web", toClusterIP, stopped(`its reply.*ct direction reply drop`)}},
	}, {
		// The filter table sees the interface of the route to the Service, not that of the route to the endpoint.
		name: "output to the uplink dropped", damage: inFilter("-I OUTPUT -o eth0 -m conntrack --ctstate NEW -j DROP"),
		cause: "firewall", names: `-o eth0`,
		probes: []probe{{fromNode, "web", toClusterIP, stopped(`-o eth0`)}},
	}, {
		name: "overlay's port closed", damage: inTurn(overlay, closeInput()),
		cause: "firewall", names: `INPUT -j DROP`,
		probes: []probe{
			{fromPod, "web", toClusterIP, stopped(`tunnel flannel.1.*INPUT -j DROP`)},
			{fromPod, "near", toClusterIP, works()},
		},
		then: statusSays("the packets of the tunnel flannel.1"),
	}, {
		name: "neighbour discovery dropped", family: "IPv6",
		damage: inTurn(inInet("forward", "drop", "ct status dnat accept"), forgetNeighbours),
		cause:  "firewall", names: `guard.*drop`,
		probes: []probe{{fromPod, "near", toClusterIP, stopped(`neighbour discovery.*policy drop`)}},
		then:   statusSays("neighbour discovery"),
	}, {
		name: "pods untracked",
		damage: inTable("raw", "-A PREROUTING -s {pods} -j CT --notrack", "-A PREROUTING -d {pods} -j CT --notrack",
			"-A OUTPUT -s {pods} -j CT --notrack", "-A OUTPUT -d {pods} -j CT --notrack"),
		cause: "untracked", names: `--notrack`,
		probes: []probe{
			{fromPod, "web", toClusterIP, stopped(`--notrack`)},
			{fromNode, "web", toClusterIP, stopped(`replies.*--notrack`)},
		},
	}, {
		name: "pods in a conntrack zone", damage: inTable("raw", "-A PREROUTING -i {bridge} -j CT --zone 5"),
		cause: "untracked", names: `-i cni0 -j CT --zone 5`,
		probes: []probe{{fromPod, "web", toClusterIP, stopped(`conntrack zone.*-i cni0 -j CT --zone 5`)}},
	}}
}

// blockingRoutes do so with routing rules and settings.
func blockingRoutes() []hostCase {
	return []hostCase{{
		name: "replies leave by another interface", family: "IPv4",
		damage: inTurn(setting("net/ipv4/conf/all/rp_filter", "1", "0"), adding(
			"route add default via {peer} table 7", "route add {node-pods} dev {bridge} table 7",
			"rule add from {node-pods} table 7")),
		cause: "reverse_path", names: `rp_filter`,
		probes: []probe{{fromOutside, "local", toExternal, stopped(`rp_filter`)}},
	}, {
		name: "marked packets prohibited",
		damage: inTurn(inTable("mangle", "-A PREROUTING -i {bridge} -j MARK --set-xmark 0x10/0x10"),
			adding("rule add pref 100 fwmark 0x10/0x10 prohibit")),
		cause:  "no_route",
		probes: []probe{{fromPod, "web", toClusterIP, stopped(`ip rule 100.*prohibit`)}},
	}}
}

// policyCases stop some connections, as someone may mean them to. Only trace shows them.
func policyCases() []hostCase {
	return []hostCase{{
		name: "route_localnet off", family: "IPv4", iptablesOnly: true,
		damage: setting("net/ipv4/conf/all/route_localnet", "0", "1"),
		probes: []probe{{fromNode, "near", toLocalhost, stopped(`route_localnet is 0`)}},
	}, {
		name: "hairpin mode off", damage: hairpinOff, warning: "hairpin_off",
		probes: []probe{{fromEndpoint, "near", toClusterIP, stopped(`hairpin mode is off`)}},
		then:   statusSays("hairpin mode is off on 3 ports"),
	}, {
		name: "one pod's firewall",
		damage: inTurn(installing("admitted.ipset"), inFilter(":POD-FW - [0:0]", "-A POD-FW "+established,
			"-A POD-FW -m set ! --match-set admitted{v} src -j REJECT", "-I FORWARD -d {server-pod} -j POD-FW")),
		probes: []probe{
			{fromPod, "internal", toClusterIP, stopped(`POD-FW -m set`)},
			{fromPod, "internal", toEndpoint, stopped(`POD-FW -m set`)},
			{fromOtherPod, "internal", toEndpoint, works()},
		},
	}, {
		name: "pods' own interfaces dropped", routed: true,
		damage: inFilter("-I FORWARD -i {veth}0 -j DROP", "-I FORWARD -o {veth}1 -j DROP"),
		probes: []probe{
			{fromPod, "web", toClusterIP, stopped(`-i veth0 -j DROP`)},
			{fromOtherPod, "web", toClusterIP, works()},
			{fromOtherPod, "internal", toClusterIP, stopped(`-o veth1 -j DROP`)},
		},
	}, {
		name: "Calico denies a pod's egress", routed: true,
		damage: installing("calico.ipset", "calico.iptables", "calico-deny.iptables"),
		probes: []probe{{fromPod, "web", toClusterIP, stopped(`cali-fw-0 -j DROP`)}},
	}, {
		name: "Calico admits some clients", routed: true, saved: true,
		damage: installing("calico.ipset", "calico.iptables", "admitted.ipset", "calico-admit.iptables"),
		probes: []probe{
			{fromPod, "internal", toClusterIP, stopped(`cali-tw-1 .*-j DROP`)},
			{fromOtherPod, "internal", toClusterIP, works()},
		},
	}, {
		name: "kube-router admits some clients", saved: true,
		damage: installing("kube-router.ipset", "kube-router.iptables", "admitted.ipset", "kube-router-admit.iptables"),
		probes: []probe{
			{fromPod, "internal", toClusterIP, stopped(`KUBE-POD-FW-SERVER .*-j REJECT`)},
			{fromOtherPod, "internal", toClusterIP, works()},
		},
	}, {
		name:   "drop by the original port",
		damage: inFilter("-I FORWARD -m conntrack --ctproto tcp --ctorigdstport 80 -j DROP"),
		probes: []probe{
			{fromPod, "web", toClusterIP, stopped(`--ctorigdstport 80 -j DROP`)},
			{fromPod, "near", toNodePort, works()},
		},
	}, {
		name: "NodePorts closed",
		damage: inTurn(inTable("raw", "-A PREROUTING -p tcp --dport 30100:30199 -j DROP"),
			inTable("mangle", "-A PREROUTING -p udp -m addrtype --dst-type LOCAL --dport 30100:30199 -j DROP")),
		probes: []probe{
			{fromOutside, "near", toNodePort, stopped(`raw.*30100:30199`)},
			{fromPod, "far", toNodePort, stopped(`mangle.*30100:30199`)},
		},
	}, {
		name: "a BPF match", damage: inFilter(`-I FORWARD -m bpf --bytecode "1,6 0 0 1" -j DROP`),
		probes: []probe{{fromPod, "web", toClusterIP, mayBeStopped(`\n-A FORWARD -m bpf`)}},
	}}
}

// harmlessCases only look as though they stop something.
func harmlessCases() []hostCase {
	const acceptMarked = "meta mark & 0x10 == 0x10 accept"
	allWork := []probe{{fromPod, "web", toClusterIP, works()}, {fromNode, "web", toClusterIP, works()}}
	blackhole := adding("route add {peer-pods} via {peer} table 7", "route add blackhole {peer-pods}")
	return []hostCase{{
		name:   "a statement ahead of its test",
		damage: inInet("forward", "drop", "meta mark set meta mark | 0x10 udp dport 9 accept\n"+acceptMarked),
		probes: allWork[:1],
	}, {
		name:   "routed by source",
		damage: inTurn(adding("rule add from {private} table 7", "rule add from {node} table 7"), blackhole),
		probes: allWork,
	}, {
		name: "routed by mark",
		damage: inTurn(adding("rule add fwmark 0x10/0x10 table 7"), blackhole, inTable("mangle",
			"-A PREROUTING -j MARK --set-xmark 0x10/0x10", "-A OUTPUT -j MARK --set-xmark 0x10/0x10")),
		probes: allWork,
	}, {
		name: "marked by a netdev chain", saved: true,
		damage: inTurn(markOnArrival, inInet("forward", "drop", acceptMarked)),
		probes: []probe{{fromPod, "web", toClusterIP, works()}},
	}, {
		name:   "output to the endpoints' interface dropped",
		damage: inFilter("-I OUTPUT -o eth1 -j DROP"),
		probes: allWork[1:],
	}, {
		name: "overlay's port open", damage: inTurn(overlay, closeInput("-A INPUT -p udp --dport 8472 -j ACCEPT")),
		probes: allWork[:1],
	}, {
		name: "node-local DNS cache", damage: localCache,
		probes: []probe{{fromPod, "far", toClusterIP, mayWork(`DNS cache`)}},
	}, {
		name: "chains that each jump twice to the next", damage: doublingChains, probes: allWork[:1],
		then: stopsAtOnce,
	}}
}

// stopsAtOnce requires a new exporter to obey SIGTERM, whatever it is in the middle of.
func stopsAtOnce(t *testing.T, n *node) {
	e := n.StartExporter(t, lab.ExporterOptions{NodeName: lab.NodeName})
	time.Sleep(time.Second) // for it to read the rules
	start := time.Now()
	if code := e.Stop(t); code != 0 || time.Since(start) > 5*time.Second {
		t.Errorf("after SIGTERM it exits %d in %v", code, time.Since(start))
	}
}

// statusSays waits, since the exporter may have read the node between two steps of a damage.
func statusSays(phrase string) func(*testing.T, *node) {
	return func(t *testing.T, n *node) {
		n.exporter.Eventually(t, func() error {
			if _, page := n.exporter.Get(t, "/status"); !strings.Contains(page, phrase) {
				return fmt.Errorf("/status lacks %q:\n%s", phrase, page)
			}
			return nil
		})
	}
}
