//go:build vm

package e2e

import (
	"flag"
	"fmt"
	"net/netip"
	"testing"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/lab/vm"
	"proxyhealth_exporter/internal/node/inet"
)

// vmGuest boots a virtual machine and runs the calling test in it. There, it
// returns the control plane; outside, nil. Guests' subtests share Services, and
// take turns because the emulated machine is slow.
func vmGuest(t *testing.T, kernelArgs ...string) *lab.API {
	t.Helper()
	if !vm.Inside() {
		vm.Run(t, kernelArgs, "-test.v", "-test.run=^"+t.Name()+"$", "-test.skip="+flag.Lookup("test.skip").Value.String())
		return nil
	}
	n := lab.NewNamespace(t)
	t.Log("kernel", n.Run(t, "uname", "-r"))
	// kube-proxy sets its sysctls before anything would load it.
	vm.Modprobe(t, n, "nf_conntrack")
	api := vm.API(t)
	api.Apply(t, pinned(lab.Service("web"), 0), lab.Slice("web", inet.IPv4, 0, 1, 2), lab.Slice("web", inet.IPv6, 0, 1, 2))
	return api
}

// parallelOnHost leaves the guest, which runs one test, free to set its environment.
func parallelOnHost(t *testing.T) {
	if !vm.Inside() {
		t.Parallel()
	}
}

func TestVMIPVS(t *testing.T) {
	parallelOnHost(t)
	api := vmGuest(t)
	if api == nil {
		return
	}
	t.Run("reading loads no module", ipvsStaysUnloaded)
	t.Run("mode switch", func(t *testing.T) { ipvsModeSwitch(t, api.AddNode(t, "switched")) })
	vm.Modprobe(t, lab.NewNamespace(t), "bridge", "br_netfilter")
	ipvsNodeTests(t, api.AddWiredNode(t, "ipvs"))
}

// TestVMOthers takes about as long as TestVMIPVS, so each has one core from the start.
func TestVMOthers(t *testing.T) {
	parallelOnHost(t)
	t.Run("migrations", vmMigrations)
	t.Run("backends", vmBackends)
	t.Run("without IPv6 or nf_tables", vmWithoutIPv6OrNFTables)
}

func vmBackends(t *testing.T) {
	api := vmGuest(t)
	if api == nil {
		return
	}
	for _, backend := range lab.Backends() {
		t.Run(string(backend), func(t *testing.T) { vmSmoke(t, api.AddNode(t, string(backend)), backend) })
	}
	t.Run("clock jumps", func(t *testing.T) { vmClockJumps(t, api.AddNode(t, "clock")) })
}

func vmWithoutIPv6OrNFTables(t *testing.T) {
	api := vmGuest(t, "ipv6.disable=1", "module_blacklist=nf_tables")
	if api == nil {
		return
	}
	api.Delete(t, lab.App("web", 0)...)
	api.Apply(t, lab.Service("web", inet.IPv4), lab.Slice("web", inet.IPv4, 1))
	c := api.AddNode(t, "bare")
	if out, err := c.Try("", "nft", "list", "tables"); err == nil || lab.HasIPv6() {
		t.Fatalf("the kernel has IPv6 or nf_tables: %q", out)
	}
	proxy := c.StartProxy(t, lab.ProxyOptions{Backend: lab.IPTablesLegacy})
	e := c.StartExporter(t, lab.ExporterOptions{})
	e.Await(t, lab.Healthy, lab.Unused)
	e.Hold(t, 2*lab.StaleAfter, lab.Healthy, lab.Unused)
	awaitSource(t, e, "nftables", 0, 0)

	// A Service that this kernel cannot serve fails its own family alone.
	c.Apply(t, lab.Service("six", inet.IPv6), lab.Slice("six", inet.IPv6, 1))
	e.Eventually(t, func() error {
		if h := e.Health(t); h.Family(inet.IPv4).State != lab.Healthy || !failing(h.Family(inet.IPv6)) {
			return fmt.Errorf("want IPv6 alone to fail, got %s", h.Body)
		}
		return nil
	})
	proxy.Freeze()
	c.Apply(t, lab.Slice("web", inet.IPv4, 2))
	e.Await(t, lab.Stale, lab.Any)
}

// vmSmoke exercises each kernel interface once: a dump, events, nfacct and conntrack.
func vmSmoke(t *testing.T, c *lab.Cluster, backend lab.Backend) {
	c.Apply(t, lab.App("web", 3)...)
	proxy := c.StartProxy(t, lab.ProxyOptions{Backend: backend})
	udpFlows := inet.PerFamily[int]{2, 3}
	c.Sysctl(t, "net/netfilter/nf_conntrack_udp_timeout", "600")
	for _, f := range inet.Families() {
		proxy.AwaitRule(t, f, lab.EndpointIP(f, 2).String())
		for i := range udpFlows[f] {
			vmSend(t, c.Outside, "udp", netip.AddrPortFrom(lab.EndpointIP(f, i), 9).String(), []byte("x"))
		}
	}

	e := c.StartExporter(t, lab.ExporterOptions{})
	h := e.Await(t, lab.Healthy, lab.Healthy)
	for _, f := range inet.Families() {
		if h.Family(f).Backend != backend {
			t.Errorf("want backend %s, got %s", backend, h.Body)
		}
		awaitSum(t, e, udpFlows[f], "proxyhealth_conntrack_entries", "ip_family", f.String(), "protocol", "udp")
	}

	const counter, dropped = "proxyhealth_nfacct_packets_total", "ct_state_invalid_dropped_pkts"
	invalid := inet.PerFamily[int]{3, 5}
	// Conntrack finds a TCP header with both SYN and FIN invalid.
	synFin := []byte{0x30, 0x39, 0, 9, 0, 0, 0, 1, 0, 0, 0, 0, 5 << 4, 0x03, 1, 0, 0, 0, 0, 0}
	for _, f := range inet.Families() {
		for range invalid[f] {
			vmSend(t, c.Outside, "ip:6", lab.EndpointIP(f, 0).String(), synFin)
		}
	}

	proxy.FailWrites(t, inet.IPv6)
	c.Apply(t, lab.App("web", 4)...)
	e.AwaitFault(t, inet.IPv6, "missing_endpoint")
	proxy.AllowWrites(t, inet.IPv6)
	c.Apply(t, lab.App("web", 5)...)
	e.Await(t, lab.Healthy, lab.Healthy)
	awaitSum(t, e, 5, "proxyhealth_endpoints_programmed", "ip_family", "IPv6")

	if backend == lab.NFTables {
		vmOffloadedFlows(t, &node{Cluster: c, exporter: e})
	}
	if backend.Mode() == "iptables" {
		awaitSum(t, e, invalid[inet.IPv4]+invalid[inet.IPv6], counter, "counter", dropped)
	}
	if backend == lab.IPTablesNFT {
		for _, f := range inet.Families() {
			awaitSum(t, e, invalid[f], counter, "counter", dropped, "ip_family", f.String())
		}
	}
}

func vmSend(t *testing.T, from *lab.Namespace, network, address string, payload []byte) {
	t.Helper()
	conn, err := from.DialContext(t.Context(), network, address)
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	if _, err := conn.Write(payload); err != nil {
		t.Fatal(err)
	}
}
