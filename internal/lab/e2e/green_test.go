package e2e

import (
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// TestNeverWronglyGreen has faults that hide behind activity, names or missing knowledge.
// The cases share a control plane. Each has a node of its own, which judges only its own Service.
func TestNeverWronglyGreen(t *testing.T) {
	t.Parallel()
	cases := map[string]func(*testing.T, *lab.Cluster, lab.ExporterOptions){
		"late": testLateKubeProxy, "flapping": testFlappingEndpoint, "renamed": testRenamedChains,
		"gates": testNodePortAddressesEmptied, "range": testDNATToARange, "period": testVeryLongSyncPeriod,
	}
	c, runs := lab.New(t), map[string]func(*testing.T){}
	for name, test := range cases {
		c.Apply(t, lab.App(name, 2)...)
		var o lab.ExporterOptions
		for other := range cases {
			if other != name {
				o.Flags = append(o.Flags, "--health.ignore-service=default/"+other)
			}
		}
		runs[name] = func(t *testing.T) { test(t, c.AddNode(t, name), o) }
	}
	together(t, runs)
}

// repeat calls step with a rising number, and waits for what it returns, until the test ends.
func repeat(t *testing.T, step func(i int) time.Duration) {
	done := make(chan struct{})
	t.Cleanup(func() { <-done })
	go func() {
		defer close(done)
		for i := 0; ; i++ {
			select {
			case <-t.Context().Done():
				return
			case <-time.After(step(i)):
			}
		}
	}()
}

// testLateKubeProxy has a kernel that keeps moving, so each mismatch is gone before a slow list can confirm it.
func testLateKubeProxy(t *testing.T, c *lab.Cluster, o lab.ExporterOptions) {
	proxyPath, ownPath := c.NewGateway(t, lab.ProxyToken), c.NewGateway(t, lab.ExporterToken)
	o.StaleAfter, o.NoAPI, o.Flags = 6*time.Second, true, append(o.Flags, "--kubeconfig="+ownPath.Kubeconfig)
	n := startNode(t, c, lab.ProxyOptions{Backend: lab.NFTables, Flags: []string{"--kubeconfig=" + proxyPath.Kubeconfig}}, o)
	n.exporter.Await(t, lab.Healthy, lab.Healthy)

	const late, step = 16 * time.Second, 500 * time.Millisecond
	ownPath.DelayLists(2 * time.Second)
	repeat(t, func(i int) time.Duration {
		// The delay grows by steps. All at once, it would make kube-proxy look merely frozen.
		proxyPath.DelayWatches(min(time.Duration(i)*step, late))
		if err := c.TryApply(lab.Slice("late", inet.IPv4, 100+i)); err != nil {
			t.Error(err)
		}
		return step
	})
	n.exporter.Eventually(t, func() error { // While the delay is near --stale-after, either state is right.
		if h := n.exporter.Health(t); h.Family(inet.IPv4).LagSeconds < 1.5*o.StaleAfter.Seconds() {
			return fmt.Errorf("want a lag well over %v, got %s", o.StaleAfter, h.Body)
		}
		return nil
	})
	n.exporter.Await(t, lab.Stale, lab.Healthy)
	n.exporter.Hold(t, late, lab.Stale, lab.Healthy)
}

// testFlappingEndpoint has the API come back, for a moment, to what a frozen kube-proxy left.
func testFlappingEndpoint(t *testing.T, c *lab.Cluster, o lab.ExporterOptions) {
	o.StaleAfter = 4 * time.Second
	n := startNode(t, c, lab.ProxyOptions{Backend: lab.IPTablesNFT}, o)
	n.exporter.Await(t, lab.Healthy, lab.Healthy)
	n.proxy.Freeze()
	repeat(t, func(i int) time.Duration {
		if err := c.TryApply(lab.Slice("flapping", inet.IPv6, []int{0, 1}[:1+i%2]...)); err != nil {
			t.Error(err)
		}
		return []time.Duration{3500 * time.Millisecond, 150 * time.Millisecond}[i%2]
	})
	n.exporter.Await(t, lab.Healthy, lab.Stale)
	n.exporter.Hold(t, 2*o.StaleAfter, lab.Healthy, lab.Stale)
}

// testRenamedChains gives the endpoint chains a prefix that no kube-proxy has used.
func testRenamedChains(t *testing.T, c *lab.Cluster, o lab.ExporterOptions) {
	const f = inet.IPv4
	n := startNode(t, c, lab.ProxyOptions{Backend: lab.IPTablesNFT}, o)
	n.exporter.AwaitSynced(t)
	n.proxy.Freeze()
	replaceInRules(t, n, f, `KUBE-SEP-`, "KUBE-EPT-")
	n.exporter.Hold(t, 2*lab.StaleAfter, lab.Healthy, lab.Healthy)
	if got := n.exporter.Metrics(t).Value(t, "proxyhealth_endpoints_programmed", "ip_family", f.String()); got < 2 {
		t.Errorf("%v endpoints are programmed", got)
	}

	restore := group{n}.save(t, f)
	replaceInRules(t, n, f, `(-A KUBE-EPT-\w+ -p tcp .*default/renamed.*) -j DNAT`, "$1 -m limit --limit 1/sec -j DNAT")
	n.exporter.Await(t, lab.Unknown, lab.Healthy)
	restore()
	n.exporter.Await(t, lab.Healthy, lab.Healthy)

	c.Delete(t, lab.Service("renamed"))
	n.exporter.Eventually(t, func() error {
		return n.exporter.Metrics(t).Want(1, "proxyhealth_mismatches_overdue", "ip_family", f.String(), "reason", "stale_service")
	})
	n.exporter.Await(t, lab.Stale, lab.Stale)
}

// testNodePortAddressesEmptied hides kube-proxy's settings, so that only the rules say where NodePorts are served.
func testNodePortAddressesEmptied(t *testing.T, c *lab.Cluster, o lab.ExporterOptions) {
	svc := lab.Service("gates")
	svc.Spec.Type = corev1.ServiceTypeNodePort
	c.Apply(t, svc)
	o.Flags = append(o.Flags, "--kube-proxy.metrics-url=http://127.0.0.1:1")
	n := startNode(t, c, lab.ProxyOptions{Backend: lab.NFTables}, o)
	n.exporter.Await(t, lab.Healthy, lab.Healthy)
	n.exporter.AwaitSynced(t)
	n.proxy.Freeze()
	n.damage(t, inet.IPv6, "flush set TABLE nodeport-ips", "")
	n.exporter.Await(t, lab.Healthy, lab.Stale)
}

// testDNATToARange keeps the right endpoint as the range's top address.
func testDNATToARange(t *testing.T, c *lab.Cluster, o lab.ExporterOptions) {
	const f = inet.IPv4
	c.Apply(t, lab.Slice("range", f, 50))
	n := startNode(t, c, lab.ProxyOptions{Backend: lab.IPTablesNFT}, o)
	n.proxy.AwaitRule(t, f, endpoint(f, 50).String())
	n.exporter.AwaitSynced(t)
	n.proxy.Freeze()
	replaceInRules(t, n, f, `--to-destination (`+regexp.QuoteMeta(endpoint(f, 50).String())+`)`,
		fmt.Sprintf("--to-destination %v-$1", lab.EndpointIP(f, 48)))
	n.exporter.AwaitFault(t, f, "stale_endpoint")
}

func testVeryLongSyncPeriod(t *testing.T, c *lab.Cluster, o lab.ExporterOptions) {
	o.StaleAfter = -1
	n := startNode(t, c, lab.ProxyOptions{Backend: lab.IPTablesNFT, Flags: []string{"--iptables-sync-period=24h"}}, o)
	n.exporter.Await(t, lab.Healthy, lab.Healthy)
	got := n.exporter.Metrics(t).Value(t, "proxyhealth_stale_after_seconds")
	if lines := strings.Count(n.exporter.Log(), "stale-after is capped"); got != 600 || lines != 1 {
		t.Errorf("stale-after is %v s, with %d log lines about it", got, lines)
	}
}

// TestWideServiceRollout replaces the pods of one Service with 5,100 frontends.
func TestWideServiceRollout(t *testing.T) {
	t.Parallel()
	c, svc := lab.New(t), lab.Service("wide", inet.IPv4)
	svc.Spec.Ports = nil
	for i := range int32(100) {
		svc.Spec.Ports = append(svc.Spec.Ports, corev1.ServicePort{Name: fmt.Sprint("p", i), Port: 1000 + i})
	}
	for i := range 50 {
		svc.Spec.ExternalIPs = append(svc.Spec.ExternalIPs, fmt.Sprint("198.18.0.", i+1))
	}
	roll := func(i int) {
		slice := lab.Slice("wide", inet.IPv4, i, i+1, i+2)
		port := slice.Ports[0]
		slice.Ports = nil
		for _, p := range svc.Spec.Ports {
			port.Name = &p.Name
			slice.Ports = append(slice.Ports, port)
		}
		c.Apply(t, slice)
	}
	c.Apply(t, svc)
	// With no kube-proxy, the memory is that of what is wanted and remembered alone.
	e := c.StartExporter(t, lab.ExporterOptions{StaleAfter: time.Minute})
	heapAfter := func(changes int) float64 {
		e.Eventually(t, func() error {
			return e.Metrics(t).Want(float64(changes), "proxyhealth_endpoint_changes_total", "ip_family", "IPv4")
		})
		return e.Metrics(t).Value(t, "go_memstats_next_gc_bytes") / (1 << 20)
	}
	awaitSum(t, e, 101, "proxyhealth_service_ports_expected", "ip_family", "IPv4")
	const changes = 60
	for i := range changes {
		roll(i)
	}
	if mib := heapAfter(changes); mib > 70 {
		t.Errorf("the heap's target is %.0f MiB after %d changes", mib, changes)
	}
}
