//go:build vm && soak

package e2e

import (
	"net"
	"net/netip"
	"os"
	"strconv"
	"testing"
	"time"

	"proxyhealth_exporter/internal/lab"
)

// TestSoakMillionFlows runs in the guest because conntrack's limit is one for the whole machine.
func TestSoakMillionFlows(t *testing.T) {
	const flows, portsEach, allowed = 1_000_000, 50_000, 10 << 20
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
	c.StartProxy(t, lab.ProxyOptions{Backend: lab.NFTables})
	c.Sysctl(t, "net/netfilter/nf_conntrack_udp_timeout", "3600")
	c.Pipe(t, "link add sink type dummy\nlink set sink up\nroute add 198.18.0.0/24 dev sink\n", "ip", "-batch", "-")

	peak := func(entries int) int {
		e := c.StartExporter(t, lab.ExporterOptions{StaleAfter: time.Minute})
		defer e.Stop(t)
		e.Await(t, lab.Healthy, lab.Healthy)
		awaitSum(t, e, 2, "proxyhealth_source_up", "source", "conntrack")
		awaitSum(t, e, entries, "proxyhealth_conntrack_entries", "protocol", "udp")
		return e.Usage(t).PeakRSS
	}
	empty := peak(0)
	err := c.Do(func() error {
		conn, err := net.ListenUDP("udp4", nil)
		if err != nil {
			return err
		}
		defer conn.Close()
		for i := 0; i < flows && err == nil; i++ {
			to := netip.AddrPortFrom(netip.AddrFrom4([4]byte{198, 18, 0, byte(1 + i/portsEach)}), uint16(1+i%portsEach))
			_, err = conn.WriteToUDPAddrPort(nil, to)
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	full := peak(flows)
	if t.Logf("peak memory: %d KiB with no flow, %d KiB with %d", empty>>10, full>>10, flows); full-empty >= allowed {
		t.Errorf("the flows added %d MiB or more", allowed>>20)
	}
}
