package e2e

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

const (
	// otherPod numbers the [lab.LocalIP] that admitted.ipset holds. It is no Service's endpoint.
	otherPod = 7
	// cachePort is that of every Service, on which the node itself answers for localCache.
	cachePort = 80
)

func inTurn(steps ...damage) damage {
	return func(t *testing.T, n *node, f inet.Family) {
		for _, step := range steps {
			step(t, n, f)
		}
	}
}

func setting(key, value, usual string) damage {
	return func(t *testing.T, n *node, _ inet.Family) {
		n.Sysctl(t, key, value)
		t.Cleanup(func() { n.Sysctl(t, key, usual) })
	}
}

// runIP runs lines of commands for ip, with the names that expand knows.
func runIP(t *testing.T, ns *lab.Namespace, f inet.Family, commands ...string) {
	t.Helper()
	ns.Pipe(t, expand(f, strings.Join(commands, "\n")+"\n"), "ip", pick(f, "-4", "-6"), "-batch", "-")
}

// adding runs commands for ip on the node, and later deletes what each has added.
func adding(commands ...string) damage {
	return func(t *testing.T, n *node, f inet.Family) {
		for _, add := range commands {
			runIP(t, n.Namespace, f, add)
			t.Cleanup(func() { runIP(t, n.Namespace, f, strings.Replace(add, " add ", " delete ", 1)) })
		}
	}
}

// overlay puts the other node's pods behind VXLAN, with flannel's fixed neighbours.
func overlay(t *testing.T, n *node, f inet.Family) {
	hosts := []*lab.Namespace{n.Namespace, n.Backends}
	outer := []netip.Addr{lab.BackendsIP(f).Prev(), lab.BackendsIP(f)}
	inner := func(i int) string { return fmt.Sprintf(pick(f, "172.30.0.%d", "fd00:172:30::%d"), i+1) }
	mac := func(i int) string { return fmt.Sprintf("02:00:00:00:01:%02x", i+1) }
	for i, pods := range []string{"{peer-pods}", "{node-pods}"} {
		host, far := hosts[i], 1-i
		runIP(t, host, f,
			fmt.Sprintf("link add flannel.1 address %s up type vxlan id 1 dstport 8472 local %v nolearning",
				mac(i), outer[i]),
			fmt.Sprintf("address add %s/%s dev flannel.1", inner(i), pick(f, "24", "64 nodad")),
			fmt.Sprintf("neighbour add %s lladdr %s dev flannel.1", inner(far), mac(far)),
			fmt.Sprintf("route prepend %s via %s metric %s", pods, inner(far), pick(f, "0", "1")))
		t.Cleanup(func() { runIP(t, host, f, "link delete flannel.1") })
		host.Run(t, "bridge", "fdb", "add", mac(far), "dev", "flannel.1", "dst", outer[far].String())
	}
}

// closeInput drops what the other node sends to this one, but for replies and what some rules accept.
func closeInput(accepts ...string) damage {
	return inFilter("-A INPUT ! -i eth1 -j ACCEPT", "-A INPUT "+established, strings.Join(accepts, "\n"),
		"-A INPUT -j DROP")
}

// forgetNeighbours makes the hosts on the bridge discover each other, as they must outside the lab.
func forgetNeighbours(t *testing.T, n *node, f inet.Family) {
	for host, link := range map[*lab.Namespace]string{
		n.Namespace: lab.Bridge, n.Pod: "eth0", n.LocalPod(0): "eth0", n.LocalPod(1): "eth0",
	} {
		var again []string
		for entry := range strings.Lines(host.Run(t, "ip", "-6", "neighbour", "show", "dev", link, "nud", "permanent")) {
			words := strings.Fields(entry)
			again = append(again, fmt.Sprintf("neighbour replace %s lladdr %s dev %s", words[0], words[2], link))
		}
		runIP(t, host, f, "neighbour flush nud permanent dev "+link)
		t.Cleanup(func() { runIP(t, host, f, again...) })
	}
}

func hairpinOff(t *testing.T, n *node, f inet.Family) {
	for port := range 3 {
		command := fmt.Sprintf("link set {veth}%d type bridge_slave hairpin ", port)
		runIP(t, n.Namespace, f, command+"off")
		t.Cleanup(func() { runIP(t, n.Namespace, f, command+"on") })
	}
}

// markOnArrival sets a mark ahead of the IP hooks.
func markOnArrival(t *testing.T, n *node, f inet.Family) {
	must(t, n.writeTo(lab.NFTables, f, expand(f, `table netdev early { chain arrival {
		type filter hook ingress devices = { eth0, eth1, {veth}0, {veth}1, {veth}2 } priority 0
		meta mark set 0x10
	}; }`)))
	t.Cleanup(func() { n.Run(t, "nft", "delete table netdev early") })
}

// localCache takes over the ClusterIP of "far", as NodeLocal DNSCache does that of the cluster's DNS:
// https://github.com/kubernetes/dns/blob/master/cmd/node-cache/app/cache_app.go.
func localCache(t *testing.T, n *node, f inet.Family) {
	ip := n.Frontend(t, "far", f).Addr()
	var rules []string
	for _, protocol := range []string{"tcp", "udp"} {
		for _, rule := range []string{
			"-A PREROUTING -d %v -p %s --dport %d", "-A OUTPUT -d %v -p %s --dport %d",
			"-A OUTPUT -s %v -p %s --sport %d",
		} {
			rules = append(rules, fmt.Sprintf(rule+" -j NOTRACK", ip, protocol, cachePort))
		}
	}
	inTurn(inTable("raw", rules...),
		adding("link add nodelocaldns type bridge", fmt.Sprintf("address add %v dev nodelocaldns", ip)))(t, n, f)
}

// doublingChains writes 30 rules with 2^15 ways through them, ahead of kube-proxy's NAT and again in the filter table.
func doublingChains(t *testing.T, n *node, f inet.Family) {
	const depth = 15
	for table, hook := range map[string]string{"nat": "PREROUTING", "filter": "FORWARD"} {
		var chains, jumps []string
		from := hook
		for i := range depth {
			to := fmt.Sprint("TWICE-", i)
			jump := "-I " + from + " -j " + to
			chains, jumps, from = append(chains, "-N "+to), append(jumps, jump, jump), to
		}
		inTable(table, append(chains, jumps...)...)(t, n, f)
	}
}
