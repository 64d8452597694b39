package e2e

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/lab/gen"
	"proxyhealth_exporter/internal/node/inet"
)

func leaveNoRoute(t *testing.T, c *lab.Cluster) {
	for _, f := range inet.Families() {
		c.Run(t, "ip", "route", "add", pick(f, "blackhole", "unreachable"), gen.Unroutable(f).String())
	}
}

// passes is a guard that allows nothing that would page.
func passes(h lab.Health) error {
	if !h.Healthy {
		return fmt.Errorf("want a pass, got %s", h.Body)
	}
	return only(lab.Healthy)(h)
}

// TestOddServices has real kube-proxies serve what any namespace's owner can write. Nothing of it may page.
func TestOddServices(t *testing.T) {
	t.Parallel()
	seed, rounds, syncs := gen.Seed(t), uint64(2), 1
	proxies := everyBackend(lab.ProxyOptions{})
	if lab.Long() {
		rounds, syncs = 20, 8
		proxies = append(proxies, lab.ProxyOptions{Backend: lab.NFTables, Version: "1.31"},
			lab.ProxyOptions{Backend: lab.IPTablesNFT, Version: "1.29"})
	}
	const staleAfter = roomyStaleAfter
	c := lab.New(t)
	c.Apply(t, gen.OddNode())
	layouts := []func(lab.TB, string) *lab.Cluster{c.AddWiredNode, c.AddRoutedNode}
	var nodes group
	for i, p := range proxies {
		nodes = append(nodes, startGroup(t, layouts[i%2], []lab.ProxyOptions{p}, lab.ExporterOptions{StaleAfter: staleAfter})...)
		leaveNoRoute(t, nodes[i].Cluster)
	}
	nodes.settle(t)
	nodes.guard(t, passes)
	for last := seed + rounds; seed < last && !t.Failed(); seed++ {
		t.Logf("seed %d", seed)
		objects := gen.Odd(seed, 60)
		c.Apply(t, objects...)
		// At each sync kube-proxy picks anew among the Services that share an address.
		for range syncs {
			nodes.settle(t)
		}
		nodes.hold(t, staleAfter+time.Second, func(n *node) error {
			return n.exporter.Metrics(t).Want(0, "proxyhealth_blocked_frontends")
		})
		nodes.await(t, func(n *node) error {
			return n.exporter.Metrics(t).WantSome("proxyhealth_warnings", "reason", "unreachable_endpoint")
		})
		c.Delete(t, objects...)
		nodes.settle(t)
	}
}

// byHand returns a Service without a selector, with one endpoint in each family.
func byHand(name string, endpoint func(inet.Family) netip.AddrPort, nodeName *string) []lab.Object {
	objects := []lab.Object{lab.Service(name)}
	for _, f := range inet.Families() {
		slice := lab.Slice(name, f)
		slice.Ports[0].Port = new(int32(endpoint(f).Port()))
		slice.Endpoints = []discoveryv1.Endpoint{{Addresses: []string{endpoint(f).Addr().String()}, NodeName: nodeName}}
		objects = append(objects, slice)
	}
	return objects
}

func at(v4, v6 string) func(inet.Family) netip.AddrPort {
	return func(f inet.Family) netip.AddrPort {
		return netip.AddrPortFrom(netip.MustParseAddr(pick(f, v4, v6)), lab.Port)
	}
}

// TestUnreachableEndpoints has endpoints that real connections can't reach. They are a warning, unless they are pods'.
func TestUnreachableEndpoints(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	balancer, lostPod := at("198.19.0.1", "2001:db8:b::1"), at("10.244.200.1", "fd00:10:244:c8::1")
	local := withLoadBalancer(lab.Service("local"), func(f inet.Family) netip.Addr { return balancer(f).Addr() })
	local.Spec.ExternalTrafficPolicy = corev1.ServiceExternalTrafficPolicyLocal
	c.Apply(t, slices.Concat(lab.App("web", 2), lab.App("local", 1)[:2], []lab.Object{local})...)
	unroutable := func(f inet.Family) netip.AddrPort {
		return netip.AddrPortFrom(gen.Unroutable(f).Addr().Next(), lab.Port)
	}
	unreachable := map[string]func(inet.Family) netip.AddrPort{
		"cluster-ip": func(f inet.Family) netip.AddrPort { return c.Frontend(t, "web", f) },
		"balancer":   balancer, "unroutable": unroutable, "walled-off": at("198.51.100.7", "2001:db8:7::7"),
	}
	for name, endpoint := range unreachable {
		c.Apply(t, byHand(name, endpoint, new("elsewhere"))...)
	}
	// These two are in the pods' range, but on no node, or on another although the address is this node's to give.
	unreachable["no-node"], unreachable["not-here"] = lostPod, at("10.244.0.200", "fd00:10:244::c8")
	c.Apply(t, slices.Concat(byHand("no-node", lostPod, nil), byHand("not-here", unreachable["not-here"], new("elsewhere")))...)
	c.Apply(t, byHand("unallocated", at("10.96.250.250", "fd00:10:96::fafa"), nil)...)

	nodes := startGroup(t, c.AddRoutedNode, []lab.ProxyOptions{{Backend: lab.NFTables}, {Backend: lab.IPTablesLegacy}},
		lab.ExporterOptions{StaleAfter: shortStaleAfter})
	for _, n := range nodes {
		leaveNoRoute(t, n.Cluster)
		for _, f := range inet.Families() {
			n.Run(t, "ip", "route", "add", "blackhole", lostPod(f).Addr().String())
			inFilter("-A FORWARD -o eth0 -m conntrack --ctstate DNAT -j REJECT")(t, n, f)
		}
	}
	for _, f := range inet.Families() {
		nodes.awaitUnreachable(t, f, len(unreachable)+1)
	}
	nodes.hold(t, blockDelay, func(n *node) error { return passes(n.exporter.Health(t)) })
	for _, n := range nodes {
		_, page := n.exporter.Get(t, "/status")
		for name, endpoint := range unreachable {
			for _, f := range inet.Families() {
				if r := dial(t, n.Cluster, n.Pod, c.Frontend(t, name, f).Addr(), lab.Port); r.Fate == lab.Answered {
					t.Errorf("%s: %s was %v", n.Name, name, r)
				}
				if want := fmt.Sprintf("%v of default/%s", endpoint(f), name); !strings.Contains(page, want) {
					t.Errorf("%s: /status doesn't name %s", n.Name, want)
				}
			}
		}
		if text := n.trace(t, 1, "--to=default/balancer", "--from=pod"); !strings.Contains(text, "is itself a Service's address") {
			t.Errorf("%s: the trace doesn't say why:\n%s", n.Name, text)
		}
		_, status := n.exporter.Get(t, "/status?format=json")
		requireSameFromSnapshot(t, n.Cluster, n.exporter, lab.NodeName, status)
	}

	// A pod is known by its address and its node, or by the controller that lists it, whatever its address.
	managed := byHand("managed", unroutable, new("elsewhere"))
	managed[0].(*corev1.Service).Spec.Selector = map[string]string{"app": "managed"}
	for _, slice := range managed[1:] {
		slice.GetLabels()[discoveryv1.LabelManagedBy] = "endpointslice-controller.k8s.io"
	}
	c.Apply(t, slices.Concat(managed, byHand("pod", lostPod, new("elsewhere")))...)
	for _, n := range nodes {
		for _, f := range inet.Families() {
			awaitSum(t, n.exporter, 2, "proxyhealth_blocked_frontends", "ip_family", f.String(), "cause", "no_route")
		}
		_, status := n.exporter.Get(t, "/status?format=json")
		requireSameFromSnapshot(t, n.Cluster, n.exporter, lab.NodeName, status)
	}
}

func (g group) awaitUnreachable(t *testing.T, f inet.Family, endpoints int) {
	t.Helper()
	g.await(t, func(n *node) error {
		return n.exporter.Metrics(t).Want(float64(endpoints), "proxyhealth_warnings",
			"ip_family", f.String(), "reason", "unreachable_endpoint")
	})
}
