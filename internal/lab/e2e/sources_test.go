package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// The subtests share a control plane, each on a node of its own.
func TestSourceFaults(t *testing.T) {
	t.Parallel()
	cluster := lab.New(t)
	cluster.Apply(t, lab.App("web", 2)...)
	for name, test := range map[string]func(*testing.T, *lab.Cluster){
		"unreachable-api":   testUnreachableAPI,
		"absent-kube-proxy": testAbsentProxy,
		"failed-read":       testFailedRead,
		"no-capability":     testNoCapability,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, cluster.AddNode(t, name))
		})
	}
}

func testUnreachableAPI(t *testing.T, c *lab.Cluster) {
	c.StartProxy(t, lab.ProxyOptions{Backend: lab.NFTables})
	relay, kubeconfig := c.Connect(t, lab.ExporterToken)
	relay.Refuse()
	e := c.StartExporter(t, lab.ExporterOptions{NoAPI: true, Flags: []string{"--kubeconfig=" + kubeconfig}})
	e.Hold(t, lab.StaleAfter+lab.StaleAfter/2, lab.Unknown, lab.Unknown)
	awaitSource(t, e, "api", 0, 0)
	awaitSource(t, e, "nftables", 1, 1)

	relay.Resume()
	e.Await(t, lab.Healthy, lab.Healthy)
	awaitSource(t, e, "api", 1, 1)

	relay.Refuse()
	e.Await(t, lab.Unknown, lab.Unknown)
	awaitSource(t, e, "api", 0, 0)
	if e.Metrics(t).Sum(t, "proxyhealth_source_errors_total", "source", "api") == 0 {
		t.Error("no API error was counted")
	}
}

func testAbsentProxy(t *testing.T, c *lab.Cluster) {
	e := c.StartExporter(t, lab.ExporterOptions{})
	lab.Consistently(t, lab.StaleAfter+lab.StaleAfter/2, func() error {
		if h := e.Health(t); !failing(h.Family(inet.IPv4)) || !failing(h.Family(inet.IPv6)) {
			return fmt.Errorf("green with Services and no rules: %s", h.Body)
		}
		return nil
	})
	awaitSource(t, e, "kube-proxy", 0, 0)

	c.StartProxy(t, lab.ProxyOptions{Backend: lab.IPTablesNFT})
	e.Await(t, lab.Healthy, lab.Healthy)
	awaitSource(t, e, "kube-proxy", 1, 1)
}

func testFailedRead(t *testing.T, c *lab.Cluster) {
	c.StartProxy(t, lab.ProxyOptions{Backend: lab.IPTablesLegacy})
	// Without these capabilities it heeds the mode of the list of tables, which is this node's own file.
	e := c.StartExporter(t, lab.ExporterOptions{
		Under: []string{lab.Tool(t, "setpriv"), "--inh-caps=-all", "--bounding-set=-dac_override,-dac_read_search"},
	})
	e.Await(t, lab.Healthy, lab.Healthy)

	const tables = "/proc/self/net/ip6_tables_names"
	c.Run(t, "chmod", "0", tables)
	e.Eventually(t, func() error {
		h := e.Health(t)
		if h.Family(inet.IPv4).State != lab.Healthy || h.Family(inet.IPv6).State == lab.Stale {
			t.Fatalf("a failed IPv6 read was blamed on the rules: %s", h.Body)
		}
		return h.Is(lab.Healthy, lab.Unknown)
	})
	awaitSource(t, e, "iptables-legacy", 1, 0)
	if e.Metrics(t).Value(t, "proxyhealth_source_errors_total", "source", "iptables-legacy", "ip_family", "IPv6") == 0 {
		t.Error("no read error was counted")
	}

	c.Run(t, "chmod", "440", tables)
	e.Await(t, lab.Healthy, lab.Healthy)
	awaitSource(t, e, "iptables-legacy", 1, 1)
}

// Ending and staying unknown are both fair answers, so long as the log says why.
func testNoCapability(t *testing.T, c *lab.Cluster) {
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
func TestStreamsFirstList(t *testing.T) {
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
	if log := string(requests); !strings.Contains(log, "sendInitialEvents=true") ||
		strings.Contains(log, `"verb":"list"`) {
		t.Errorf("want streamed lists alone, got:\n%s", log)
	}
}
