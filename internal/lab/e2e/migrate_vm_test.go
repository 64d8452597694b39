//go:build vm

package e2e

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/lab/vm"
	"proxyhealth_exporter/internal/node/inet"
)

// vmMigrations is TestMigrations from IPVS mode, and on a kernel that has IPVS. Emulated, each takes a minute.
func vmMigrations(t *testing.T) {
	api := vmGuest(t)
	if api == nil {
		return
	}
	api.Delete(t, lab.App("web", 0)...)
	api.Apply(t, serviceShapes()...)
	vm.Modprobe(t, lab.NewNamespace(t), "bridge", "br_netfilter")
	t.Setenv("PATH", "/run:"+os.Getenv("PATH")) // kube-proxy cleans IPVS up only if modprobe finds it
	var sum agreement
	for i, mg := range ipvsMigrations() {
		if !mg.long || lab.Long() {
			t.Run(mg.name, func(t *testing.T) { sum.add(mg.run(t, api.AddWiredNode(t, fmt.Sprint("moving-", i)))) })
		}
	}
	t.Log(sum)
}

func ipvsMigrations() []migration {
	ipvs := func(flags ...string) lab.ProxyOptions {
		return lab.ProxyOptions{Backend: lab.IPVS, Flags: append(flags, "--v=4")} // which logs each sync
	}
	return []migration{{
		name:  "IPVS with flannel, and another program's virtual server",
		proxy: ipvs("--ipvs-scheduler=wrr", "--ipvs-exclude-cidrs=172.28.0.0/24"),
		setup: inTurn(installing("flannel.iptables"), otherVirtualServer, inFilter("-A FORWARD -o kube-ipvs0 -j DROP")),
		code:  1, breaks: "traffic_policy virtual_server", then: virtualServerIsGone,
		says: []string{"172.28.0.1:80/TCP", "scheduler wrr", "ip_forward", "depends on kube-ipvs0"},
	}, {
		name: "IPVS", proxy: ipvs(), long: true, code: 1, breaks: "traffic_policy",
	}, {
		name: "IPVS under a FORWARD policy of drop", proxy: ipvs(), long: true, setup: installing("docker.iptables"),
		code: 1, breaks: "firewall traffic_policy",
	}, {
		name: "IPVS with NodePorts closed in INPUT", proxy: ipvs(), long: true,
		setup: inFilter("-A INPUT -i eth0 -p tcp --dport 30000:32767 -j DROP"),
		code:  1, breaks: "health_check_closed traffic_policy", says: []string{"would work, where now"},
	}, {
		name: "IPVS with no route to the Services", proxy: ipvs(), long: true,
		setup: func(t *testing.T, n *node, f inet.Family) {
			runIP(t, n.Namespace, f, "route add blackhole {services}")
		},
		code: 1, breaks: "no_route", says: []string{"Add a route"},
	}, {
		name: "IPVS with load balancers in the node's subnet", proxy: ipvs(), long: true,
		setup: func(t *testing.T, n *node, f inet.Family) {
			if f == inet.IPv4 {
				runIP(t, n.Namespace, f, "address add 198.19.0.250/24 dev eth0 noprefixroute")
				requireARP(t, n, true)
			}
		},
		code: 1, breaks: "arp traffic_policy", then: func(t *testing.T, m *move) { requireARP(t, m.node, false) },
	}, {
		name: "iptables with a jump to KUBE-MARK-MASQ", proxy: lab.ProxyOptions{Backend: lab.IPTablesNFT}, long: true,
		setup: inTurn(hostPortMarkedByProxy, otherVirtualServer), inUse: callsToHostPort,
		code: 1, breaks: "chain_dependency masquerade virtual_server", then: virtualServerIsGone,
	}}
}

func otherVirtualServer(t *testing.T, n *node, f inet.Family) {
	if f == inet.IPv4 {
		n.Run(t, "ipvsadm", "-A", "-t", netip.MustParseAddrPort("172.28.0.1:80").String(), "-s", "rr")
	}
}

func virtualServerIsGone(t *testing.T, m *move) {
	if list := m.Run(t, "ipvsadm", "-Ln"); strings.Contains(list, "172.28.0.1") {
		t.Errorf("another program's virtual server was said to go:\n%s", list)
	}
}

// requireARP has the gateway look for a load balancer's address on its link to the node.
func requireARP(t *testing.T, n *node, answered bool) {
	t.Helper()
	balancer := netip.MustParseAddr("198.19.0.4")
	runIP(t, n.Outside, inet.IPv4, fmt.Sprintf("route add %v dev eth0", balancer))
	dial(t, n.Cluster, n.Outside, balancer, lab.Port)
	if entry := n.Outside.Run(t, "ip", "neighbour", "show", balancer.String()); strings.Contains(entry, "lladdr") != answered {
		t.Errorf("want an answer to ARP to be %v, got %q", answered, entry)
	}
	runIP(t, n.Outside, inet.IPv4, fmt.Sprintf("route delete %v dev eth0", balancer), fmt.Sprintf("neighbour flush %v", balancer))
}
