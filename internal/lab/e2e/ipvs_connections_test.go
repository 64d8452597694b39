//go:build vm

package e2e

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

const healthCheckPort = 30090

// poolAddress is in the node's subnet, as MetalLB's are in layer 2 mode.
func poolAddress(f inet.Family) netip.Addr {
	return netip.MustParseAddr(pick(f, "192.0.2.200", "2001:db8::200"))
}

func fencedAddress(f inet.Family) netip.Addr {
	return netip.MustParseAddr(pick(f, "198.19.0.1", "2001:db8:b::1"))
}

func ipvsServices() []lab.Object {
	fenced := withLoadBalancer(lab.Service("fenced"), fencedAddress)
	fenced.Spec.LoadBalancerSourceRanges = []string{"203.0.113.0/24", "2001:db8:f::/48"}
	local := withLoadBalancer(lab.Service("local"), poolAddress)
	local.Spec.ExternalTrafficPolicy = corev1.ServiceExternalTrafficPolicyLocal
	local.Spec.HealthCheckNodePort = healthCheckPort
	var objects []lab.Object
	for _, f := range inet.Families() {
		objects = append(objects, lab.Slice("web", f, 0, 1, 2), lab.Slice("fenced", f, 10),
			lab.WithLocal(lab.Slice("local", f), lab.LocalIP(f, 1)))
	}
	return append(objects, ipvsWeb(), pinned(fenced, 1), pinned(local, 2), pinned(serviceLB(), 3))
}

func ipvsWeb() *corev1.Service { return withNodePort(pinned(lab.Service("web"), 0), webNodePort) }

// pinned chooses the n-th addresses and NodePort, since random ones could be those that the generator takes later.
func pinned(svc *corev1.Service, n int32) *corev1.Service {
	for _, f := range svc.Spec.IPFamilies {
		prefix := map[corev1.IPFamily]string{corev1.IPv4Protocol: "10.96.0.", corev1.IPv6Protocol: "fd00:10:96::"}[f]
		svc.Spec.ClusterIPs = append(svc.Spec.ClusterIPs, fmt.Sprint(prefix, 20+n))
	}
	if svc.Spec.ClusterIP = svc.Spec.ClusterIPs[0]; svc.Spec.Type != "" {
		svc.Spec.Ports[0].NodePort = 30020 + n
	}
	return svc
}

// testPlatforms leaves the node with what working nodes have: a hostPort, a policy that
// drops forwarded packets, and a firewall that kube-proxy's own accept opens.
func (n *ipvsNode) testPlatforms(t *testing.T) {
	// At this second sync kube-proxy finds the pool's address on its own device, and adds NodePorts there.
	n.Apply(t, lab.Slice("servicelb", inet.IPv4, 11), lab.Slice("servicelb", inet.IPv6, 11))
	for _, f := range inet.Families() {
		n.proxy.AwaitRule(t, f,
			fmt.Sprintf("%v -r %v", netip.AddrPortFrom(poolAddress(f), webNodePort), endpoint(f, 0)))
		n.proxy.AwaitRule(t, f, endpoint(f, 11).String())
	}
	n.awaitAllClear(t)
	for _, f := range inet.Families() {
		mapHostPort(t, n.Cluster, f, "-A", hostPort)
		n.Pipe(t,
			fmt.Sprintf("*filter\n:FORWARD DROP [0:0]\n-A INPUT -i eth0 -p tcp --dport %d -j DROP\nCOMMIT\n", healthCheckPort),
			lab.IPVS.IPTables(f)+"-restore", "--noflush")
		if r := dial(t, n.Cluster, n.Outside, lab.NodeIP(f), hostPort); r.Server != endpoint(f, 11) {
			t.Errorf("ServiceLB's %v address was %v", f, r)
		}
		n.Outside.Run(t, "ip", "route", "add", poolAddress(f).String(), "via", lab.NodeIP(f).String())
		if r := dial(t, n.Cluster, n.Outside, poolAddress(f), lab.Port); r.Client != lab.OutsideIP(f) {
			t.Errorf("the %v load balancer with policy Local was %v", f, r)
		}
	}
	n.awaitAllClear(t)
	n.exporter.Hold(t, lab.StaleAfter+time.Second, lab.Healthy, lab.Healthy)
	n.awaitAllClear(t)
}

func (n *ipvsNode) awaitAllClear(t *testing.T) {
	t.Helper()
	n.exporter.AwaitSynced(t)
	awaitSum(t, n.exporter, 0, "proxyhealth_blocked_frontends")
}

// An ipvsFault is a command that changes what a client sees, and the one that undoes it.
type ipvsFault struct {
	name, damage, repair string
	// observe describes connections. It gives before, and after the damage something else.
	observe func() string
	before  string
	// reason lists, in order, the reasons that the exporter must report, or else cause is that of a block.
	reason, cause string
}

func (n *ipvsNode) faults(t *testing.T, f inet.Family) []ipvsFault {
	web := n.Frontend(t, "web", f)
	fate := func(from *lab.Namespace, to netip.Addr, port uint16) func() string {
		return func() string { return string(dial(t, n.Cluster, from, to, port).Fate) }
	}
	spread := func() string {
		const calls = 12
		answers := map[netip.AddrPort]int{}
		for range calls {
			answers[dial(t, n.Cluster, n.Pod, web.Addr(), web.Port()).Server]++
		}
		if slices.Max(slices.Collect(maps.Values(answers))) > calls/2 {
			return "mostly to one server"
		}
		return "spread"
	}
	flush := func(set string) (damage, repair string) {
		set = pick(f, "KUBE-", "KUBE-6-") + set
		return fmt.Sprintf("ipset save %s >%s/set && ipset flush %[1]s", set, n.Dir),
			"ipset -exist restore <" + n.Dir + "/set"
	}
	iptables := lab.IPVS.IPTables(f)
	rule := func(verb, spec string) string { return iptables + " " + verb + " " + spec }
	weight := func(w int) string { return fmt.Sprintf("ipvsadm -e -t '%v' -r '%v' -m -w %d", web, endpoint(f, 0), w) }
	const postrouting, fromPods = "KUBE-POSTROUTING -t nat -j RETURN", "INPUT -i " + lab.Bridge + " -j DROP"
	takePort := fmt.Sprintf("PREROUTING -t nat -m addrtype --dst-type LOCAL -p tcp --dport %d -j DNAT --to '%v'",
		lab.Port, netip.AddrPortFrom(lab.LocalIP(f, 0), lab.TargetPort))

	faults := []ipvsFault{
		// Without kube-proxy's accept, the hostPort also takes the ClusterIP that has its port.
		{name: "CLUSTER-IP", observe: fate(n.Pod, web.Addr(), web.Port()),
			before: "answered", reason: "forward wrong_verdict"},
		{name: "LOAD-BALANCER-FW", observe: fate(n.Outside, fencedAddress(f), lab.Port),
			before: "lost", reason: "source_ranges"},
		{name: "HEALTH-CHECK-NODE-PORT", observe: fate(n.Outside, lab.NodeIP(f), healthCheckPort),
			before: "opened", reason: "health_check"},
		{name: "NODE-PORT-TCP", observe: fate(n.Outside, lab.NodeIP(f), webNodePort),
			before: "answered", reason: "masquerade"},
	}
	for i, fault := range faults {
		faults[i].name = "ipset " + fault.name + " flushed"
		faults[i].damage, faults[i].repair = flush(fault.name)
	}
	return append(faults, ipvsFault{
		name: "masquerading skipped", damage: rule("-I", postrouting), repair: rule("-D", postrouting),
		observe: fate(n.Outside, lab.NodeIP(f), webNodePort), before: "answered", reason: "masquerade",
	}, ipvsFault{
		name: "uneven weight", damage: weight(500), repair: weight(1),
		observe: spread, before: "spread", reason: "weights",
	}, ipvsFault{
		name: "hostPort ahead of kube-proxy", damage: rule("-I", takePort), repair: rule("-D", takePort),
		observe: spread, before: "spread", reason: "wrong_verdict",
	}, ipvsFault{
		name: "firewall", damage: rule("-I", fromPods), repair: rule("-D", fromPods),
		observe: fate(n.Pod, web.Addr(), web.Port()), before: "answered", cause: "firewall",
	})
}

func (n *ipvsNode) testWholeConnections(t *testing.T) {
	faults := inet.PerFamily[[]ipvsFault]{n.faults(t, inet.IPv4), n.faults(t, inet.IPv6)}
	for i, fault := range faults[inet.IPv4] {
		inFamilies(t, i, fault.name, func(t *testing.T, f inet.Family) {
			fault := faults[f][i]
			n.awaitAllClear(t)
			before := fault.observe()
			n.Run(t, "sh", "-c", fault.damage)
			defer n.Run(t, "sh", "-c", fault.repair)
			if after := fault.observe(); before != fault.before || after == before {
				t.Fatalf("connections went from %q to %q; want a change from %q", before, after, fault.before)
			}
			var h lab.Health
			n.exporter.Eventually(t, func() error {
				if h = n.exporter.Health(t); h.Family(f).State != lab.Stale && len(h.Family(f).Blocked) == 0 {
					return fmt.Errorf("nothing is reported: %s", h.Body)
				}
				return nil
			})
			got, other := h.Family(f), h.Family(f.Other())
			if !slices.Equal(slices.Sorted(slices.Values(got.Reasons)), strings.Fields(fault.reason)) ||
				!slices.Equal(got.Blocked, strings.Fields(fault.cause)) ||
				other.State != lab.Healthy || len(other.Blocked) > 0 {
				_, status := n.exporter.Get(t, "/status?format=json")
				t.Errorf("want %s%s alone, got %s\n%s", fault.reason, fault.cause, h.Body, status)
			}
			if a := (&node{exporter: n.exporter}).advice(t, f); fault.cause == "firewall" && len(a.Remedy) > 0 {
				t.Errorf("the host's firewall must be left to a person, got %+v", a)
			}
		})
	}
	n.awaitAllClear(t)
}
