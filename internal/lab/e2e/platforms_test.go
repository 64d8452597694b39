package e2e

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// The ports of the Services below.
const (
	hostPort     = 8000
	webNodePort  = 30080
	idleNodePort = 30081
)

// nodeSubnets, as nodePortAddresses, covers more than the node's own address.
const nodeSubnets = "--nodeport-addresses=192.0.2.0/24,2001:db8::/64"

// TestPlatforms sets nodes up as real distributions and operators do. Real connections say what the verdict must be.
func TestPlatforms(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	c.Apply(t, lab.App("web", 2)...)
	c.Apply(t, withNodePort(lab.Service("web"), webNodePort), withNodePort(lab.Service("idle"), idleNodePort),
		serviceLB())
	c.Apply(t, preferSameNode("near")...)
	leftover := leaveRejectBehind(t, c)
	together(t, map[string]func(*testing.T){
		"ServiceLB scaled to zero, iptables": func(t *testing.T) { testServiceLB(t, c, lab.IPTablesNFT) },
		"ServiceLB scaled to zero, nftables": func(t *testing.T) { testServiceLB(t, c, lab.NFTables) },
		"floating address":                   func(t *testing.T) { testFloatingAddress(t, c) },
		"AllAlpha":                           func(t *testing.T) { testAllAlpha(t, c) },
		"bind address":                       func(t *testing.T) { testBindAddress(t, c) },
		"leftover reject":                    func(t *testing.T) { testLeftoverReject(t, leftover) },
		"VPN":                                func(t *testing.T) { testVPN(t, c) },
		"shared maps":                        func(t *testing.T) { testSharedMaps(t, c) },
		"replaced":                           func(t *testing.T) { testReplaced(t, c) },
	})
	// These change the Services, which the leftover rules above would then get wrong.
	n := startPlatform(t, c.AddWiredNode(t, "plain"), lab.ProxyOptions{Backend: lab.NFTables})
	t.Run("forwarding for each interface", func(t *testing.T) { testForwardingPerInterface(t, n) })
	t.Run("DNAT at the same priority", func(t *testing.T) { testDNATAtTheSamePriority(t, n) })
	t.Run("flow of a deleted Service", func(t *testing.T) { testFlowOfADeletedService(t, n) })
}

func withNodePort(svc *corev1.Service, port int32) *corev1.Service {
	svc.Spec.Type, svc.Spec.Ports[0].NodePort = corev1.ServiceTypeNodePort, port
	return svc
}

func withLoadBalancer(svc *corev1.Service, address func(inet.Family) netip.Addr) *corev1.Service {
	svc.Spec.Type = corev1.ServiceTypeLoadBalancer
	for _, f := range inet.Families() {
		ingress := &svc.Status.LoadBalancer.Ingress
		*ingress = append(*ingress, corev1.LoadBalancerIngress{IP: address(f).String()})
	}
	return svc
}

// serviceLB is a Service as k3s publishes it: at the node's address, where a pod holds the same port as a hostPort.
func serviceLB() *corev1.Service {
	svc := withLoadBalancer(lab.Service("servicelb"), lab.NodeIP)
	svc.Spec.Ports[0].Port = hostPort
	return svc
}

// mapHostPort writes rules in the shape of the portmap plugin's. verb is -A, or -I to get ahead of kube-proxy.
func mapHostPort(t *testing.T, c *lab.Cluster, f inet.Family, verb string, port int) {
	t.Helper()
	c.Pipe(t, fmt.Sprintf(`*nat
:HOSTPORT-%[2]d - [0:0]
-A HOSTPORT-%[2]d -p tcp --dport %[2]d -j DNAT --to-destination %[3]v
%[1]s PREROUTING -m addrtype --dst-type LOCAL -j HOSTPORT-%[2]d
%[1]s OUTPUT -m addrtype --dst-type LOCAL -j HOSTPORT-%[2]d
COMMIT
`, verb, port, netip.AddrPortFrom(lab.LocalIP(f, 0), lab.TargetPort)),
		lab.IPTablesNFT.IPTables(f)+"-restore", "--noflush")
}

func startPlatform(t *testing.T, c *lab.Cluster, p lab.ProxyOptions) *node {
	t.Helper()
	p.NodeName = lab.NodeName
	n := startNode(t, c, p, lab.ExporterOptions{NodeName: lab.NodeName})
	group{n}.await(t, clean(t))
	return n
}

// staysClean outlasts stale-after, by when the exporter has read whatever was done before.
func staysClean(t *testing.T, n *node) {
	t.Helper()
	group{n}.await(t, clean(t))
	group{n}.hold(t, lab.StaleAfter,
		func(n *node) error { return n.exporter.Metrics(t).Want(0, "proxyhealth_mismatches") })
	group{n}.await(t, clean(t))
}

func dial(t *testing.T, c *lab.Cluster, from *lab.Namespace, to netip.Addr, port uint16) lab.Result {
	t.Helper()
	return c.Call(t, lab.Connection{From: from, Protocol: inet.TCP, To: netip.AddrPortFrom(to, port)})
}

// awaitNamedWarning waits until the node is clean but for one warning, and /status mentions text.
func awaitNamedWarning(t *testing.T, n *node, f inet.Family, reason, text string) {
	t.Helper()
	group{n}.awaitWarning(t, f, reason)
	if _, status := n.exporter.Get(t, "/status?format=json"); !strings.Contains(status, text) {
		t.Errorf("/status doesn't mention %s", text)
	}
}

func testServiceLB(t *testing.T, c *lab.Cluster, backend lab.Backend) {
	n := startPlatform(t, c.AddWiredNode(t, "servicelb-"+string(backend)), lab.ProxyOptions{Backend: backend})
	for _, f := range inet.Families() {
		mapHostPort(t, n.Cluster, f, "-A", hostPort)
		// nftables mode rejects ahead of every DNAT. Either way there is no endpoint to lose.
		r := dial(t, n.Cluster, n.Outside, lab.NodeIP(f), hostPort)
		if r.Server.Addr() != lab.LocalIP(f, 0) && (backend != lab.NFTables || r.Fate != lab.Refused) {
			t.Fatalf("the %v hostPort was %v", f, r)
		}
	}
	staysClean(t, n)
}

func testFloatingAddress(t *testing.T, c *lab.Cluster) {
	const f = inet.IPv4
	floating := netip.MustParseAddr("192.0.2.99")
	n := startPlatform(t, c.AddWiredNode(t, "floating"),
		lab.ProxyOptions{Backend: lab.NFTables, Flags: []string{nodeSubnets}})
	n.proxy.Freeze() // Any sync would pick the address up.
	n.Run(t, "ip", "address", "add", floating.String(), "dev", "eth0")
	if r := dial(t, n.Cluster, n.Outside, floating, webNodePort); r.Fate == lab.Answered {
		t.Fatalf("kube-proxy already serves the new address: %v", r)
	}
	awaitNamedWarning(t, n, f, "address_not_served", floating.String())
	staysClean(t, n)

	n.proxy.Restart(t)
	lab.Eventually(t, func() error { return dial(t, n.Cluster, n.Outside, floating, webNodePort).Err() })
	group{n}.awaitWarning(t, f, "")
}

// preferSameNode returns a Service whose hints name this node's zone for two endpoints, and this node for one.
func preferSameNode(name string) []lab.Object {
	objects := []lab.Object{lab.Service(name)}
	for _, f := range inet.Families() {
		slice := lab.WithLocal(lab.Slice(name, f, 5), lab.LocalIP(f, 0))
		for i, e := range slice.Endpoints {
			slice.Endpoints[i].Hints = &discoveryv1.EndpointHints{
				ForZones: []discoveryv1.ForZone{{Name: lab.Zone}}, ForNodes: []discoveryv1.ForNode{{Name: *e.NodeName}},
			}
		}
		objects = append(objects, slice)
	}
	return objects
}

func testAllAlpha(t *testing.T, c *lab.Cluster) {
	n := startPlatform(t, c.AddWiredNode(t, "alpha"), lab.ProxyOptions{
		Backend: lab.IPTablesNFT, Version: "1.33", Flags: []string{"--feature-gates=AllAlpha=true"},
	})
	near := c.Frontend(t, "near", inet.IPv4)
	for range 20 {
		if r := dial(t, n.Cluster, n.Pod, near.Addr(), near.Port()); r.Server.Addr() != lab.LocalIP(inet.IPv4, 0) {
			t.Fatalf("the gate for node hints is not in effect: %v", r)
		}
	}
	staysClean(t, n)
	group{n}.awaitWarning(t, inet.IPv4, "")
}

func testBindAddress(t *testing.T, c *lab.Cluster) {
	bind := netip.MustParseAddr("192.0.2.11")
	c = c.AddWiredNode(t, "bind")
	c.Run(t, "ip", "address", "add", bind.String()+"/24", "dev", "eth0")
	n := startPlatform(t, c, lab.ProxyOptions{
		Backend: lab.NFTables, Version: "1.30", Flags: []string{"--bind-address=" + bind.String()},
	})
	must(t, dial(t, c, c.Outside, bind, webNodePort).Err())
	if r := dial(t, c, c.Outside, lab.NodeIP(inet.IPv4), webNodePort); r.Fate == lab.Answered {
		t.Fatalf("the node's own address is served too: %v", r)
	}
	staysClean(t, n)
}

const idleReject = "default/idle:http has no endpoints"

// leaveRejectBehind returns a node whose kube-proxy ended just before a Service got its first IPv6 endpoint.
func leaveRejectBehind(t *testing.T, c *lab.Cluster) *lab.Cluster {
	c = c.AddWiredNode(t, "leftover")
	old := c.StartProxy(t, lab.ProxyOptions{Backend: lab.IPTablesLegacy, NodeName: lab.NodeName})
	for _, f := range inet.Families() {
		old.AwaitRule(t, f, idleReject)
	}
	old.Kill()
	c.Apply(t, lab.Slice("idle", inet.IPv6, 7))
	return c
}

// The old mode's reject stays, but the new mode's DNAT comes before it.
func testLeftoverReject(t *testing.T, c *lab.Cluster) {
	const f = inet.IPv6
	n := startPlatform(t, c, lab.ProxyOptions{Backend: lab.NFTables})
	if !strings.Contains(c.Run(t, "ip6tables-legacy-save"), idleReject) {
		t.Fatal("nftables mode has removed the old rules")
	}
	idle := c.Frontend(t, "idle", f)
	for _, from := range []*lab.Namespace{c.Outside, c.Pod, c.Namespace} {
		must(t, dial(t, c, from, idle.Addr(), idle.Port()).Err())
		must(t, dial(t, c, from, lab.NodeIP(f), idleNodePort).Err())
	}
	staysClean(t, n)
	awaitSum(t, n.exporter, 1, "proxyhealth_warnings", "ip_family", f.String(), "reason", "leftover_rules")
}

// A VPN has kube-proxy's rules masquerade its peers.
func testVPN(t *testing.T, c *lab.Cluster) {
	n := startPlatform(t, c.AddWiredNode(t, "vpn"), lab.ProxyOptions{Backend: lab.IPTablesNFT})
	for _, f := range inet.Families() {
		n.damage(t, f, "", "-I PREROUTING -i wg0 -j KUBE-MARK-MASQ")
		n.requireWebWorks(t, f)
	}
	staysClean(t, n)
}

// Two Services with one port are moved to the chain and the map that are proposed for 1.38.
func testSharedMaps(t *testing.T, c *lab.Cluster) {
	const f = inet.IPv6
	n := startPlatform(t, c.AddWiredNode(t, "shared-maps"), lab.ProxyOptions{Backend: lab.NFTables})
	n.proxy.Freeze()
	web, near := n.Frontend(t, "web", f).Addr(), n.Frontend(t, "near", f).Addr()
	element := func(frontend netip.Addr, number int, endpoint netip.Addr) string {
		return fmt.Sprintf("add element TABLE endpoints-tcp { %v . 80 . %d : %v . 8080 }\n", frontend, number, endpoint)
	}
	local := lab.LocalIP(f, 0).String()
	script := `add map TABLE endpoints-tcp { typeof ip6 daddr . tcp dport . numgen random mod 1 : ip6 daddr . tcp dport; }
		add chain TABLE lb-2-endpoints
		add rule TABLE lb-2-endpoints ip6 saddr != ` + podRange(f) + ` jump mark-for-masquerade
		add rule TABLE lb-2-endpoints meta l4proto tcp dnat ip6 addr . port to ip6 daddr . tcp dport . numgen random mod 2 map @endpoints-tcp
		add set TABLE hairpins { type ipv6_addr . ipv6_addr; elements = { ` + local + ` . ` + local + ` }; }
		insert rule TABLE masquerading ip6 saddr . ip6 daddr @hairpins masquerade
		` + element(web, 0, lab.EndpointIP(f, 0)) + element(web, 1, lab.EndpointIP(f, 1)) +
		element(near, 0, lab.LocalIP(f, 0)) + element(near, 1, lab.LocalIP(f, 0))
	redirect := func(frontend netip.Addr) string {
		return fmt.Sprintf("delete element TABLE service-ips { %[1]v . tcp . 80 }\n"+
			"add element TABLE service-ips { %[1]v . tcp . 80 : goto lb-2-endpoints }\n", frontend)
	}
	n.damage(t, f, script+redirect(web)+redirect(near), "")
	n.requireWebWorks(t, f)
	staysClean(t, n)

	remove := fmt.Sprintf("delete element TABLE endpoints-tcp { %v . 80 . 1 }\n", web)
	n.damage(t, f, remove+element(web, 1, lab.EndpointIP(f, 99)), "")
	lab.Eventually(t, func() error {
		if r := n.callWeb(t, n.Pod, f); r.Server != endpoint(f, 99) {
			return fmt.Errorf("the connection was %v", r)
		}
		return nil
	})
	group{n}.awaitFault(t, f, "stale_endpoint")
	awaitSum(t, n.exporter, 1, "proxyhealth_mismatches")
}

func testReplaced(t *testing.T, c *lab.Cluster) {
	c = c.AddNode(t, "replaced")
	e := c.StartExporter(t, lab.ExporterOptions{})
	for _, step := range [][2]string{{"cilium_host", "Cilium"}, {"ovn-k8s-mp0", "OVN-Kubernetes"}} {
		c.Run(t, "ip", "link", "add", step[0], "type", "bridge")
		e.Eventually(t, func() error {
			h := e.Health(t)
			if !strings.Contains(h.Body, step[1]) {
				return fmt.Errorf("want %s named, got %s", step[1], h.Body)
			}
			return h.Is(lab.Unknown, lab.Unknown)
		})
		e.Hold(t, lab.StaleAfter, lab.Unknown, lab.Unknown)
		c.Run(t, "ip", "link", "del", step[0])
	}
}

func testForwardingPerInterface(t *testing.T, n *node) {
	const f = inet.IPv4
	n.Sysctl(t, "net/ipv4/ip_forward", "0")
	group{n}.awaitWarning(t, f, "forwarding_off")
	for _, name := range []string{"eth0", "eth1", lab.Bridge} {
		n.Sysctl(t, "net/ipv4/conf/"+name+"/forwarding", "1")
	}
	for _, from := range []*lab.Namespace{n.Outside, n.Pod} {
		must(t, dial(t, n.Cluster, from, lab.NodeIP(f), webNodePort).Err())
	}
	group{n}.awaitWarning(t, f, "")
	awaitSum(t, n.exporter, 0, "proxyhealth_blocked_frontends")
}

// Which of two NAT chains of one priority comes first depends on the order in which they were made.
func testDNATAtTheSamePriority(t *testing.T, n *node) {
	const f = inet.IPv4
	n.Pipe(t, fmt.Sprintf(`table ip other {
		chain takes-ports { type nat hook prerouting priority dstnat; fib daddr type local tcp dport %d dnat to %v; }
	}`, webNodePort, netip.AddrPortFrom(lab.LocalIP(f, 0), lab.TargetPort)), "nft", "-f", "-")
	t.Logf("the NodePort was %v", dial(t, n.Cluster, n.Outside, lab.NodeIP(f), webNodePort))
	awaitNamedWarning(t, n, f, "competing_rule", "takes-ports")
	n.Run(t, "nft", "delete", "table", "ip", "other")
	group{n}.awaitWarning(t, f, "")
}

func testFlowOfADeletedService(t *testing.T, n *node) {
	const f = inet.IPv4
	svc, slice := lab.Service("dns", f), lab.Slice("dns", f, 9)
	svc.Spec.Ports[0].Protocol, slice.Ports[0].Protocol = corev1.ProtocolUDP, new(corev1.ProtocolUDP)
	n.Apply(t, slice, svc)
	group{n}.settle(t)
	to := n.Frontend(t, "dns", f)
	n.Delete(t, svc, slice)
	group{n}.settle(t)
	// A flow that kube-proxy's cleanup has missed.
	n.Run(t, "conntrack", strings.Fields(fmt.Sprintf(
		"-I -t 600 -p udp -s %[1]v -d %[2]v --sport 999 --dport %[3]d --dst-nat %[4]v",
		lab.PodIP(f), to.Addr(), to.Port(), endpoint(f, 9)))...)
	awaitSum(t, n.exporter, 1, "proxyhealth_conntrack_stale_udp_flows", "ip_family", f.String())
}
