package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/lab"
)

func coreAwaitSource(t *testing.T, e *lab.Exporter, source string, v4, v6 float64) {
	t.Helper()
	e.Eventually(t, func() error {
		up := e.Metrics(t).Select("proxyhealth_source_up", "source", source)
		if len(up) != 2 || up.Sum("proxyhealth_source_up", "ip_family", "IPv4") != v4 || up.Sum("proxyhealth_source_up", "ip_family", "IPv6") != v6 {
			return fmt.Errorf("want %s up %v in IPv4 and %v in IPv6, got:\n%v", source, v4, v6, up)
		}
		return nil
	})
}

// The subtests share a control plane, each on a node of its own.
func TestCoreFaults(t *testing.T) {
	t.Parallel()
	cluster := lab.New(t)
	cluster.Apply(t, lab.App("web", 2)...)
	for name, test := range map[string]func(*testing.T, *lab.Cluster){
		"unreachable-api":   coreUnreachableAPI,
		"absent-kube-proxy": coreAbsentProxy,
		"failed-read":       coreFailedRead,
		"no-capability":     coreNoCapability,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, cluster.AddNode(t, name))
		})
	}
}

func coreUnreachableAPI(t *testing.T, c *lab.Cluster) {
	c.StartProxy(t, lab.ProxyOptions{Backend: lab.NFTables})
	relay, kubeconfig := c.Connect(t, lab.ExporterToken)
	relay.Refuse()
	e := c.StartExporter(t, lab.ExporterOptions{NoAPI: true, Flags: []string{"--kubeconfig=" + kubeconfig}})
	e.Hold(t, lab.StaleAfter+lab.StaleAfter/2, lab.Unknown, lab.Unknown)
	coreAwaitSource(t, e, "api", 0, 0)
	coreAwaitSource(t, e, "nftables", 1, 1)

	relay.Resume()
	e.Await(t, lab.Healthy, lab.Healthy)
	coreAwaitSource(t, e, "api", 1, 1)

	relay.Refuse()
	e.Await(t, lab.Unknown, lab.Unknown)
	coreAwaitSource(t, e, "api", 0, 0)
	if e.Metrics(t).Sum("proxyhealth_source_errors_total", "source", "api") == 0 {
		t.Error("no API error was counted")
	}
}

func coreAbsentProxy(t *testing.T, c *lab.Cluster) {
	e := c.StartExporter(t, lab.ExporterOptions{})
	lab.Consistently(t, lab.StaleAfter+lab.StaleAfter/2, func() error {
		if h := e.Health(t); !coreFails(h.Family(inet.IPv4)) || !coreFails(h.Family(inet.IPv6)) {
			return fmt.Errorf("green with Services and no rules: %s", h.Body)
		}
		return nil
	})
	coreAwaitSource(t, e, "kube-proxy", 0, 0)

	c.StartProxy(t, lab.ProxyOptions{Backend: lab.IPTablesNFT})
	e.Await(t, lab.Healthy, lab.Healthy)
	coreAwaitSource(t, e, "kube-proxy", 1, 1)
}

func coreFailedRead(t *testing.T, c *lab.Cluster) {
	c.StartProxy(t, lab.ProxyOptions{Backend: lab.IPTablesLegacy})
	marker := filepath.Join(c.Dir, "fail-reads")
	lab.WriteScript(t, filepath.Join(c.Dir, "ip6tables-legacy"),
		fmt.Sprintf("#!/bin/sh\n[ ! -e '%s' ] || exit 1\nexec '%s' \"$@\"\n", marker, lab.Tool(t, "ip6tables-legacy")))
	e := c.StartExporter(t, lab.ExporterOptions{Env: []string{"PATH=" + c.Dir + ":" + os.Getenv("PATH")}})
	e.Await(t, lab.Healthy, lab.Healthy)

	c.WriteFile(t, filepath.Base(marker), "")
	c.Run(t, "ip6tables-legacy", "--wait", "-t", "nat", "-N", "OTHER") // An unchanged table is not read again.
	e.Eventually(t, func() error {
		h := e.Health(t)
		if h.Family(inet.IPv4).State != lab.Healthy || h.Family(inet.IPv6).State == lab.Stale {
			t.Fatalf("a failed IPv6 read was blamed on the rules: %s", h.Body)
		}
		return h.Is(lab.Healthy, lab.Unknown)
	})
	coreAwaitSource(t, e, "iptables-legacy", 1, 0)
	if e.Metrics(t).Value(t, "proxyhealth_source_errors_total", "source", "iptables-legacy", "ip_family", "IPv6") == 0 {
		t.Error("no read error was counted")
	}

	if err := os.Remove(marker); err != nil {
		t.Fatal(err)
	}
	e.Await(t, lab.Healthy, lab.Healthy)
	coreAwaitSource(t, e, "iptables-legacy", 1, 1)
}

// Ending and staying unknown are both fair answers, so long as the log says why.
func coreNoCapability(t *testing.T, c *lab.Cluster) {
	c.StartProxy(t, lab.ProxyOptions{Backend: lab.NFTables})
	_, kubeconfig := c.Connect(t, lab.ExporterToken)
	p := c.Start(t, lab.Tool(t, "setpriv"), "--inh-caps=-all", "--bounding-set=-net_admin", lab.ExporterBinary(t),
		"--kubeconfig="+kubeconfig, "--node-name="+c.Name, "--health.stale-after=1s")
	remedy := regexp.MustCompile(`CAP_NET_ADMIN.*(securityContext|capabilities|setcap|cap-add)`)
	lab.Eventually(t, func() error {
		if !remedy.MatchString(p.Log()) {
			return fmt.Errorf("no line of the log matches %v", remedy)
		}
		return nil
	})
	lab.Consistently(t, lab.StaleAfter, func() error {
		code, body, err := c.Get("http://127.0.0.1:19249/healthz")
		if err == nil && strings.Count(string(body), `"unknown"`) < 2 {
			return fmt.Errorf("a blind exporter answered %d: %s", code, body)
		}
		return nil
	})
	if !p.Running() && p.Wait(t) == 0 {
		t.Error("the exporter gave up with exit code 0")
	}
}

// The other tests' API server cannot stream lists, so they cover the fallback.
func TestCoreStreamsFirstList(t *testing.T) {
	t.Parallel()
	files := lab.NewNamespace(t)
	policy := files.WriteFile(t, "policy.yaml",
		"apiVersion: audit.k8s.io/v1\nkind: Policy\nrules: [{level: Metadata, users: [exporter]}]")
	audit := filepath.Join(files.Dir, "audit.log")
	c := lab.NewStreaming(t, "--audit-policy-file="+policy, "--audit-log-path="+audit)
	c.Apply(t, lab.App("web", 2)...)
	proxy := c.StartProxy(t, lab.ProxyOptions{Backend: lab.NFTables})
	for _, f := range inet.Families() {
		proxy.AwaitRule(t, f, lab.EndpointIP(f, 1).String())
	}
	e := c.StartExporter(t, lab.ExporterOptions{StaleAfter: lab.Patience})
	e.Await(t, lab.Healthy, lab.Healthy)

	requests, err := os.ReadFile(audit)
	if err != nil {
		t.Fatal(err)
	}
	if log := string(requests); !strings.Contains(log, "sendInitialEvents=true") || strings.Contains(log, `"verb":"list"`) {
		t.Errorf("want streamed lists alone, got:\n%s", log)
	}
}
