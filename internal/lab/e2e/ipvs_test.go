//go:build vm

package e2e

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/lab/gen"
	"proxyhealth_exporter/internal/node/inet"
)

func ipvsStaysUnloaded(t *testing.T) {
	loaded := func(module string) bool {
		_, err := os.Stat("/sys/module/" + module)
		return err == nil
	}
	n := lab.NewNamespace(t)
	e := n.StartExporter(t, lab.ExporterOptions{})
	time.Sleep(lab.StaleAfter)
	awaitSource(t, e, "nftables", 1, 1)
	if up := e.Metrics(t).Select("proxyhealth_source_up", "source", "ipvs"); len(up) > 0 {
		t.Errorf("a kernel without IPVS has it as a source: %v", up)
	}
	for _, module := range []string{"ip_vs", "ip_set", "ip_tables", "ip6_tables"} {
		if loaded(module) {
			t.Errorf("the exporter loaded %s", module)
		}
	}

	n.Run(t, "ipvsadm", "--list")
	if !loaded("ip_vs") {
		t.Fatal("not even ipvsadm loads the module, so this test shows nothing")
	}
	awaitSource(t, e, "ipvs", 1, 1)
}

// ipvsModeSwitch leaves legacy rules behind, which IPVS mode on iptables-nft does not clean up.
func ipvsModeSwitch(t *testing.T, c *lab.Cluster) {
	c.ServeEndpoints(t, lab.TargetPort)
	idle := []lab.Object{withNodePort(lab.Service("idle", inet.IPv6), idleNodePort), lab.Slice("idle", inet.IPv6, 8)}
	defer c.Delete(t, idle...)
	c.Apply(t, append(lab.App("web", 1), idle[0])...)
	old := c.StartProxy(t, lab.ProxyOptions{Backend: lab.IPTablesLegacy})
	for _, f := range inet.Families() {
		old.AwaitRule(t, f, lab.EndpointIP(f, 0).String())
	}
	old.Kill()
	e := c.StartExporter(t, lab.ExporterOptions{})
	e.Await(t, lab.Healthy, lab.Healthy)

	c.Apply(t, lab.Slice("web", inet.IPv6, 7), idle[1])
	proxy := c.StartProxy(t, lab.ProxyOptions{Backend: lab.IPVS})
	proxy.AwaitRule(t, inet.IPv6, lab.EndpointIP(inet.IPv6, 7).String())
	e.AwaitFault(t, inet.IPv6, "shadowed")
	awaitSum(t, e, 1, "proxyhealth_warnings", "ip_family", "IPv4", "reason", "leftover_rules")
	ipvsAwaitReach(t, c, inet.IPv6, 0)

	c.Run(t, "ip6tables-legacy", "--wait", "-t", "nat", "--flush")
	ipvsAwaitReach(t, c, inet.IPv6, 7)

	// IPVS comes after the input hook's filters, so the old reject for a Service without endpoints still counts.
	nodePort := netip.AddrPortFrom(lab.NodeIP(inet.IPv6), idleNodePort)
	if _, err := c.Outside.Reach(nodePort, 2*time.Second); err == nil {
		t.Fatal("the leftover reject does not stop the NodePort")
	}
	e.Eventually(t, func() error {
		_, status := e.Get(t, "/status?format=json")
		if strings.Contains(status, "default/web") || !strings.Contains(status, "default/idle") {
			return fmt.Errorf("want idle alone to be wrong, got %s", status)
		}
		return e.Health(t).Is(lab.Healthy, lab.Stale)
	})
	c.Run(t, "ip6tables-legacy", "--wait", "--flush")
	lab.Eventually(t, func() error { _, err := c.Outside.Reach(nodePort, 2*time.Second); return err })
	if h := e.Await(t, lab.Healthy, lab.Healthy); h.Family(inet.IPv6).Backend != lab.IPVS {
		t.Errorf("want backend ipvs, got %s", h.Body)
	}
}

func ipvsAwaitReach(t *testing.T, c *lab.Cluster, f inet.Family, endpoint int) {
	t.Helper()
	lab.Eventually(t, func() error {
		want := lab.EndpointIP(f, endpoint)
		if got, err := c.Outside.Reach(c.Frontend(t, "web", f), 2*time.Second); got.Addr() != want {
			return fmt.Errorf("want web to lead to %v, got %v and error %w", want, got, err)
		}
		return nil
	})
}

type ipvsNode struct {
	*lab.Cluster
	proxy    *lab.Proxy
	exporter *lab.Exporter
}

func ipvsNodeTests(t *testing.T, c *lab.Cluster) {
	c.Apply(t, ipvsServices()...)
	n := &ipvsNode{Cluster: c}
	n.proxy = c.StartProxy(t, lab.ProxyOptions{Backend: lab.IPVS, NodeName: lab.NodeName, Flags: []string{
		nodeSubnets, "--ipvs-scheduler=wrr", // The default ignores weights.
		"--ipvs-sync-period=1h", // A periodic sync would repair the damage below.
		"--ipvs-exclude-cidrs=172.28.0.0/24,fd00:172:28::/64",
	}})
	// Emulated, the first sync is slow enough without an exporter scraping kube-proxy.
	for _, f := range inet.Families() {
		n.proxy.AwaitRule(t, f, lab.EndpointIP(f, 2).String())
	}
	n.exporter = c.StartExporter(t, lab.ExporterOptions{NodeName: lab.NodeName})
	for _, step := range []struct {
		name string
		test func(*testing.T)
	}{
		{"healthy", n.testHealthy},
		{"platforms", n.testPlatforms},
		{"recent connections", n.testRecentConnections},
		{"damage", n.testDamage},
		{"whole connections", n.testWholeConnections},
		{"bridge netfilter not loaded", n.testBridgeModule},
		{"excludeCIDRs", n.testExcludeCIDRs},
		{"frozen, then draining", n.testFrozenThenDraining},
		{"differential", n.testDifferential},
	} {
		t.Run(step.name, step.test)
	}
	if lab.Long() { // emulated, each round takes 40 s
		t.Run("odd Services", n.testOddServices)
	}
}

func (n *ipvsNode) testHealthy(t *testing.T) {
	n.exporter.Await(t, lab.Healthy, lab.Healthy)
	for _, f := range inet.Families() {
		n.proxy.Eventually(t, func() error {
			if !strings.Contains(n.Run(t, lab.IPVS.IPTables(f)+"-save", "-t", "nat"), "-A KUBE-SERVICES") {
				return fmt.Errorf("IPVS mode has not written its %v iptables rules", f)
			}
			return nil
		})
	}
	h, m := n.exporter.AwaitSynced(t), n.exporter.Metrics(t)
	for _, f := range inet.Families() {
		if h.Family(f).Backend != lab.IPVS || m.Value(t, "proxyhealth_warnings", "ip_family", f.String(), "reason", "leftover_rules") != 0 {
			t.Errorf("%v: IPVS mode's own iptables chains are taken for another ruleset: %s", f, h.Body)
		}
	}
	awaitSum(t, n.exporter, 5, "proxyhealth_endpoints_programmed", "ip_family", "IPv6")
}

func (n *ipvsNode) testDamage(t *testing.T) {
	for i, tc := range []struct{ name, reason, damage, repair string }{
		{
			"real server removed", "missing_endpoint",
			"ipvsadm -d -t {virtual} -r {real}", "ipvsadm -a -t {virtual} -r {real} -m",
		}, {
			"ready endpoint at weight 0", "missing_endpoint",
			"ipvsadm -e -t {virtual} -r {real} -m -w 0", "ipvsadm -e -t {virtual} -r {real} -m -w 1",
		}, {
			"virtual server removed", "missing_service",
			"ipvsadm -D -t {virtual}", "echo '{saved}' | ipvsadm --restore",
		}, {
			"address missing from kube-ipvs0", "unhooked",
			"ip address del {prefix} dev kube-ipvs0", "ip address add {prefix} dev kube-ipvs0",
		},
	} {
		for _, f := range inet.Families() {
			if int(f) != i%2 && !lab.Long() {
				continue
			}
			t.Run(tc.name+" in "+f.String(), func(t *testing.T) {
				virtual := n.Frontend(t, "web", f)
				saved := regexp.MustCompile(`.* `+regexp.QuoteMeta(virtual.String())+` .*`).
					FindAllString(n.Run(t, "ipvsadm", "--save", "--numeric"), -1)
				expand := strings.NewReplacer(
					"{virtual}", "'"+virtual.String()+"'",
					"{real}", "'"+netip.AddrPortFrom(lab.EndpointIP(f, 0), lab.TargetPort).String()+"'",
					"{prefix}", netip.PrefixFrom(virtual.Addr(), virtual.Addr().BitLen()).String(),
					"{saved}", strings.Join(saved, "\n"),
				).Replace
				n.exporter.AwaitSynced(t)
				n.Run(t, "sh", "-c", expand(tc.damage))
				defer n.Run(t, "sh", "-c", expand(tc.repair))
				if h := n.exporter.Await(t, ipvsState(f, inet.IPv4), ipvsState(f, inet.IPv6)); !slices.Contains(h.Family(f).Reasons, tc.reason) {
					t.Errorf("want the reason %s, got %s", tc.reason, h.Body)
				}
			})
		}
	}
	n.exporter.AwaitSynced(t)
}

func ipvsState(broken, f inet.Family) lab.State {
	if f == broken {
		return lab.Stale
	}
	return lab.Healthy
}

// Another program's virtual server is fine where kube-proxy was told to leave it, and stale elsewhere.
func (n *ipvsNode) testExcludeCIDRs(t *testing.T) {
	add := func(address string) (virtual string) {
		addr := netip.MustParseAddr(address)
		virtual = netip.AddrPortFrom(addr, lab.Port).String()
		server := netip.AddrPortFrom(lab.EndpointIP(inet.FamilyOf(addr), 9), lab.TargetPort)
		n.Run(t, "ip", "address", "add", address, "dev", "kube-ipvs0")
		n.Pipe(t, fmt.Sprintf("-A -t %s -s rr\n-a -t %[1]s -r %s -m\n", virtual, server), "ipvsadm", "--restore")
		return virtual
	}
	add("172.28.0.1")
	add("fd00:172:28::1")
	n.exporter.Hold(t, 2*lab.StaleAfter, lab.Healthy, lab.Healthy)

	outside := add("172.29.0.1")
	n.exporter.AwaitFault(t, inet.IPv4, "stale_service")
	n.Run(t, "ipvsadm", "-D", "-t", outside)
	n.exporter.AwaitSynced(t)
}

func (n *ipvsNode) testFrozenThenDraining(t *testing.T) {
	// An open connection keeps its real server draining. Two rounds of the scheduler reach each of the three.
	web := n.Frontend(t, "web", inet.IPv6)
	for range 6 {
		conn, err := n.Outside.DialContext(t.Context(), "tcp", web.String())
		must(t, err)
		defer conn.Close()
	}
	n.proxy.Freeze()
	n.Apply(t, lab.Slice("web", inet.IPv6, 0, 1))
	n.exporter.AwaitFault(t, inet.IPv6, "stale_endpoint")

	n.proxy.Thaw()
	draining := fmt.Sprintf("%v -m -w 0", netip.AddrPortFrom(lab.EndpointIP(inet.IPv6, 2), lab.TargetPort))
	n.proxy.AwaitRule(t, inet.IPv6, draining)
	n.exporter.AwaitSynced(t)
	n.exporter.Hold(t, 2*lab.StaleAfter, lab.Healthy, lab.Healthy)
	n.proxy.AwaitRule(t, inet.IPv6, draining)
}

func (n *ipvsNode) testDifferential(t *testing.T) {
	rounds := 1
	if lab.Long() {
		rounds = 12
	}
	// Emulated, one read of this many virtual servers can outlast the usual stale-after.
	n.exporter.Stop(t)
	n.exporter = n.StartExporter(t, lab.ExporterOptions{NodeName: lab.NodeName, StaleAfter: 30 * time.Second})
	g := gen.New(gen.Options{Seed: gen.Seed(t), Services: 25, Nodes: []string{lab.NodeName}})
	g.Populate().Run(t, n.API)
	n.awaitRest(t, 0)
	for round := 1; round <= rounds; round++ {
		// Every sync is a full one, and slow here, so it gets the changes in one batch.
		n.proxy.Freeze()
		for range 40 {
			g.Step().Run(t, n.API)
		}
		n.proxy.Thaw()
		n.awaitRest(t, round)
	}
}

// testOddServices is [TestOddServices] in IPVS mode.
func (n *ipvsNode) testOddServices(t *testing.T) {
	const rounds = 4
	seed := gen.Seed(t)
	leaveNoRoute(t, n.Cluster)
	n.exporter.Kill()
	n.exporter = n.StartExporter(t, lab.ExporterOptions{NodeName: lab.NodeName, StaleAfter: 30 * time.Second})
	for round := range rounds {
		objects := gen.Odd(seed+uint64(round), 25)
		// For a load balancer at 127.0.0.1, IPVS mode refuses every new connection on loopback, where the lab has its API.
		for _, o := range objects {
			if svc, ok := o.(*corev1.Service); ok {
				status := &svc.Status.LoadBalancer
				status.Ingress = slices.DeleteFunc(status.Ingress, func(in corev1.LoadBalancerIngress) bool { return in.IP == "127.0.0.1" })
			}
		}
		n.proxy.Freeze()
		n.Apply(t, objects...)
		n.proxy.Thaw()
		n.awaitRest(t, 100+round)
		// The exporter's blocks would take long to count here, and those of a snapshot count at once.
		checked := checkSaved(t, takeSnapshot(t, n.Cluster, n.exporter, lab.NodeName))
		var report struct{ Healthy bool }
		if err := json.Unmarshal([]byte(checked), &report); err != nil || !report.Healthy {
			t.Errorf("seed %d: %s", seed+uint64(round), checked)
		}
		n.proxy.Freeze()
		n.Delete(t, objects...)
		n.proxy.Thaw()
	}
}

// The sysctl that the remedy sets exists only while its module is loaded.
func (n *ipvsNode) testBridgeModule(t *testing.T) {
	asNode := &node{Cluster: n.Cluster, exporter: n.exporter}
	must(t, unix.DeleteModule("br_netfilter", 0)) // modprobe would take the bridge with it
	for _, f := range inet.Families() {           // and the first's remedy must leave the second as it is
		local := n.Frontend(t, "local", f)
		if r := dial(t, n.Cluster, n.Pod, local.Addr(), local.Port()); r.Fate == lab.Answered {
			t.Errorf("before its remedy, an %v connection was %v", f, r)
		}
		for _, command := range asNode.awaitAdvice(t, f, "br_netfilter").Remedy {
			n.Run(t, "sh", "-c", "PATH=/run:$PATH; "+command)
		}
		must(t, dial(t, n.Cluster, n.Pod, local.Addr(), local.Port()).Err())
		must(t, dial(t, n.Cluster, n.Pod, lab.LocalIP(f, 1), lab.TargetPort).Err()) // under the policy of drop
	}
	n.awaitAllClear(t)
}

// awaitRest ends a round with a marker slice. Once the kernel has it, the
// exporter must find no mismatch, while counting more than the first Service.
func (n *ipvsNode) awaitRest(t *testing.T, round int) {
	t.Helper()
	marker := 60000 + round
	n.Apply(t, lab.Slice("web", inet.IPv4, marker), lab.Slice("web", inet.IPv6, marker))
	for _, f := range inet.Families() {
		n.proxy.AwaitRule(t, f, lab.EndpointIP(f, marker).String())
	}
	n.exporter.Eventually(t, func() error {
		m := n.exporter.Metrics(t)
		if m.Want(0, "proxyhealth_mismatches") != nil || m.WantSome("proxyhealth_service_ports_programmed") != nil ||
			m.Sum(t, "proxyhealth_service_ports_programmed") < 20 {
			_, status := n.exporter.Get(t, "/status?format=json")
			return fmt.Errorf("round %d is not at rest: %s", round, status)
		}
		return nil
	})
	n.awaitAllClear(t)
}
