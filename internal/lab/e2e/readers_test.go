package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

func TestReadersUnderFaults(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	c.Apply(t, lab.App("web", 2)...)
	t.Run("event overflow", func(t *testing.T) { testEventOverflow(t, c.AddNode(t, "overflow")) })
}

// testEventOverflow loses the events of a full sync behind more than the queue holds.
func testEventOverflow(t *testing.T, c *lab.Cluster) {
	proxy := c.StartProxy(t, lab.ProxyOptions{Backend: lab.IPTablesNFT})
	e := c.StartExporter(t, lab.ExporterOptions{StaleAfter: time.Minute})
	generation := e.AwaitSynced(t).Family(inet.IPv6).Generation
	rules := e.Metrics(t).Sum(t, "proxyhealth_rules")

	e.Freeze()
	rule := "-A NOISE" + strings.Repeat(" -m comment --comment x", 8) + "\n"
	noise := "*mangle\n:NOISE - [0:0]\n" + strings.Repeat(rule, 100) + "COMMIT\n"
	c.Pipe(t, strings.Repeat(noise, 100), "iptables-nft-restore", "--noflush")
	proxy.Restart(t)
	proxy.Eventually(t, func() error {
		_, body, _ := c.Get(lab.ProxyMetricsURL + "/metrics")
		if !strings.Contains(string(body), `kubeproxy_sync_full_proxy_rules_duration_seconds_count{ip_family="IPv6"}`) {
			return fmt.Errorf("no full sync yet")
		}
		return nil
	})
	e.Thaw()

	quiet := func() error {
		m := e.Metrics(t)
		if m.Sum(t, "proxyhealth_mismatches")+m.Sum(t, "proxyhealth_drift_events_total") != 0 ||
			m.Sum(t, "proxyhealth_rules") != rules {
			t.Fatalf("a false mismatch, or the count moved from %v:\n%v", rules, m)
		}
		if m.Sum(t, "proxyhealth_source_errors_total", "source", "nftables") == 0 {
			return fmt.Errorf("no overflow was counted")
		}
		return nil
	}
	e.Eventually(t, quiet)
	lab.Consistently(t, 3*time.Second, quiet)
	if got := e.Await(t, lab.Healthy, lab.Healthy).Family(inet.IPv6).Generation; got != generation {
		t.Errorf("the generation went from %d to %d", generation, got)
	}
	// The new dump's handles are the ones that later events name.
	c.Run(t, "ip6tables-nft", "-t", "nat", "-F", "KUBE-SERVICES")
	awaitSum(t, e, 1, "proxyhealth_mismatches", "ip_family", "IPv6")
}
