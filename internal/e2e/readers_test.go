package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/lab"
)

func TestReadersUnderFaults(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	c.Apply(t, lab.App("web", 2)...)
	t.Run("event overflow", func(t *testing.T) { readersOverflow(t, c.AddNode(t, "overflow")) })
	t.Run("iptables misbehaves", func(t *testing.T) { readersBadChild(t, c.AddNode(t, "bad-child")) })
}

// readersOverflow loses the events of a full sync behind more than the queue holds.
func readersOverflow(t *testing.T, c *lab.Cluster) {
	proxy := c.StartProxy(t, lab.ProxyOptions{Backend: lab.IPTablesNFT})
	e := c.StartExporter(t, lab.ExporterOptions{StaleAfter: time.Minute})
	generation := e.AwaitSynced(t).Family(inet.IPv6).Generation
	rules := e.Metrics(t).Sum("proxyhealth_rules")

	e.Freeze()
	noise := "*mangle\n:NOISE - [0:0]\n" + strings.Repeat("-A NOISE"+strings.Repeat(" -m comment --comment x", 8)+"\n", 100) + "COMMIT\n"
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
		if m.Sum("proxyhealth_mismatches")+m.Sum("proxyhealth_drift_events_total") != 0 || m.Sum("proxyhealth_rules") != rules {
			t.Fatalf("a false mismatch, or the count moved from %v:\n%v", rules, m)
		}
		if m.Sum("proxyhealth_source_errors_total", "source", "nftables") == 0 {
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
	readersAwait(t, e, "proxyhealth_mismatches", 1, "ip_family", "IPv6")
}

func readersBadChild(t *testing.T, c *lab.Cluster) {
	c.StartProxy(t, lab.ProxyOptions{Backend: lab.IPTablesLegacy})
	bin, behaviour := filepath.Join(c.Dir, "bad"), c.WriteFile(t, "behaviour", "")
	if err := os.Mkdir(bin, 0o700); err != nil {
		t.Fatal(err)
	}
	lab.WriteScript(t, filepath.Join(bin, "ip6tables-legacy"), fmt.Sprintf("#!/bin/sh\n. %s\nexec %s \"$@\"\n", behaviour, lab.Tool(t, "ip6tables-legacy")))
	e := c.StartExporter(t, lab.ExporterOptions{Env: []string{"PATH=" + bin + ":" + os.Getenv("PATH")}})
	e.AwaitSynced(t)
	goroutines := e.Metrics(t).Value(t, "go_goroutines")

	endpoints := 2
	for name, script := range map[string]string{
		"a hang": "sleep 600", "rubbish": "echo no such thing; exit", "nothing": "exit", "a flood": "timeout 20 yes -- -A x",
	} {
		t.Log(name)
		c.WriteFile(t, "behaviour", script)
		endpoints++
		c.Apply(t, lab.App("web", endpoints)...)
		readersAwait(t, e, "proxyhealth_source_up", 0, "source", "iptables-legacy", "ip_family", "IPv6")
		readersAwait(t, e, "proxyhealth_endpoints_programmed", float64(endpoints+1), "ip_family", "IPv4")
		e.Await(t, lab.Healthy, lab.Unknown)
		c.WriteFile(t, "behaviour", "")
		e.AwaitSynced(t)
	}
	e.Eventually(t, func() error {
		children, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", e.PID()))
		for _, path := range children {
			if pids, _ := os.ReadFile(path); len(pids) > 0 {
				return fmt.Errorf("children %s are left", pids)
			}
		}
		if now := e.Metrics(t).Value(t, "go_goroutines"); now > goroutines+2 {
			return fmt.Errorf("goroutines went from %v to %v", goroutines, now)
		}
		return nil
	})
}

func readersAwait(t *testing.T, e *lab.Exporter, name string, want float64, labels ...string) {
	t.Helper()
	e.Eventually(t, func() error {
		if m := e.Metrics(t).Select(name, labels...); len(m) == 0 || m.Sum(name) != want {
			return fmt.Errorf("want a sum of %v, got:\n%v", want, m)
		}
		return nil
	})
}
