//go:build vm && soak

package e2e

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// TestSoakMillionFlows fills the table with DNS queries to Services that nothing answers. It runs in the guest because
// conntrack's limit is one for the whole machine.
func TestSoakMillionFlows(t *testing.T) {
	const flows, portsEach, allowed = 1_000_000, 50_000, 10 << 20
	parallelOnHost(t)
	api := vmGuest(t)
	if api == nil {
		return
	}
	for _, limit := range []string{"nf_conntrack_max", "nf_conntrack_buckets"} {
		if err := os.WriteFile("/proc/sys/net/netfilter/"+limit, []byte(strconv.Itoa(2*flows)), 0); err != nil {
			t.Fatal(err)
		}
	}
	c := api.AddNode(t, "flows")
	var frontends []netip.AddrPort
	for i := range flows / portsEach {
		name := fmt.Sprint("dns-", i)
		svc, slice := lab.Service(name, inet.IPv4), lab.Slice(name, inet.IPv4, 5*i, 5*i+1, 5*i+2, 5*i+3, 5*i+4)
		svc.Spec.Ports[0].Protocol, slice.Ports[0].Protocol = corev1.ProtocolUDP, new(corev1.ProtocolUDP)
		svc.Spec.Ports[0].Port = 53
		c.Apply(t, slice, svc)
		frontends = append(frontends, c.Frontend(t, name, inet.IPv4))
	}
	proxy := c.StartProxy(t, lab.ProxyOptions{Backend: lab.NFTables, Flags: []string{"--iptables-sync-period=2h"}})
	proxy.AwaitRule(t, inet.IPv4, lab.EndpointIP(inet.IPv4, 5*len(frontends)-1).String())
	c.Sysctl(t, "net/netfilter/nf_conntrack_udp_timeout", "3600")
	c.Pipe(t, "link add sink type dummy\nlink set sink up\nroute add 10.244.1.0/24 dev sink\n", "ip", "-batch", "-")

	peak := func(entries int) int {
		e := c.StartExporter(t, lab.ExporterOptions{StaleAfter: time.Minute})
		defer e.Stop(t)
		e.Await(t, lab.Healthy, lab.Healthy)
		awaitSum(t, e, entries, "proxyhealth_conntrack_entries", "protocol", "udp")
		awaitSum(t, e, 0, "proxyhealth_silent_peers", "ip_family", "IPv6") // so the pass has judged the flows
		m := e.Metrics(t)
		t.Logf("a pass over %d entries, of which %.0f are recent, took %.2f s", entries, m.Sum(t, "proxyhealth_recent_connections"),
			m.Value(t, "proxyhealth_source_read_duration_seconds", "source", "conntrack", "ip_family", "IPv4"))
		return e.Usage(t).PeakRSS
	}
	empty := peak(0)
	must(t, c.Do(func() error {
		for port := 2000; port < 2000+portsEach; port++ {
			conn, err := net.ListenUDP("udp4", &net.UDPAddr{Port: port})
			if err != nil {
				return err
			}
			for _, to := range frontends {
				_, sendErr := conn.WriteToUDPAddrPort(nil, to)
				err = errors.Join(err, sendErr)
			}
			if err := errors.Join(err, conn.Close()); err != nil {
				return err
			}
		}
		return nil
	}))
	full := peak(flows)
	if t.Logf("peak memory: %d KiB with no flow, %d KiB with %d", empty>>10, full>>10, flows); full-empty >= allowed {
		t.Errorf("the flows added %d MiB or more", allowed>>20)
	}
}
