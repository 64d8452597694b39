package shiptest

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// TestPrometheus runs the shipped scrape configuration, rules and dashboard queries
// on the oldest Prometheus that they support, and on one that stores native histograms.
func TestPrometheus(t *testing.T) {
	t.Parallel()
	lab.SkipIfQuick(t)
	if !lab.Isolated() {
		run(t, root, "go", "list", "-deps", ".") // Downloads what the lab's build reads.
		rerunInLab(t)
		return
	}
	c := newCluster(t)
	sidecar, standalone := patchKubeProxy(t, c, "patch.yaml"), applyStandalone(t, c)
	createPod(t, c, sidecar, c.Name, lab.NodeIP(inet.IPv6))
	p, native := startPrometheus(t, c), startNativePrometheus(t, c)
	c.Apply(t, lab.App("web", 2)...)
	c.Apply(t, lab.Slice("other", inet.IPv4, 9), lab.Service("other", inet.IPv4))
	proxy := c.StartProxy(t, lab.ProxyOptions{Backend: lab.IPTablesNFT})
	silencePeer(t, c)
	e := c.StartExporter(t, lab.ExporterOptions{Addr: "0.0.0.0:19249"})
	e.Await(t, lab.Healthy, lab.Healthy)
	p.await(t, `proxyhealth_family_state{state="healthy"} == 1`, "node-1 IPv4", "node-1 IPv6")
	const staleAlerts = `ALERTS{alertname=~".*(Family|Fleet)Stale|.*FamilyDown", alertstate="firing"}`
	p.await(t, staleAlerts)
	const latency = "proxyhealth_network_programming_duration_seconds"
	native.await(t, latency, "node-1 IPv4", "node-1 IPv6")
	native.await(t, latency+"_bucket")
	p.await(t, latency)

	proxy.FailWrites(t, inet.IPv6)
	scale(t, c, 3)
	p.await(t, staleAlerts, "ProxyHealthFamilyStale node-1 IPv6")
	p.await(t, `ALERTS{ip_family="IPv4", alertstate="firing", alertname!="ProxyHealthSlowProgramming"}`)

	c.Run(t, lab.IPTablesNFT.IPTables(inet.IPv6), "-t", "nat", "-F")
	p.await(t, staleAlerts, "ProxyHealthFamilyDown node-1 IPv6", "ProxyHealthFamilyStale node-1 IPv6")

	const blockedAlerts = `ALERTS{alertname=~".*Blocked", alertstate="firing", cause="no_route"}`
	blackholeServices(t, c, "add")
	p.await(t, blockedAlerts, "ProxyHealthTrafficBlocked node-1 IPv4")

	// The same exporter at its other address stands for a second broken node.
	createPod(t, c, standalone, "node-2", lab.NodeIP(inet.IPv4))
	p.await(t, staleAlerts,
		"ProxyHealthFamilyDown node-1 IPv6", "ProxyHealthFamilyStale node-1 IPv6", "ProxyHealthFleetStale IPv6")
	p.await(t, blockedAlerts, "ProxyHealthFleetBlocked IPv4", "ProxyHealthTrafficBlocked node-1 IPv4")
	p.await(t, "up == 1", "node-1", "node-2")
	p.await(t, `ALERTS{alertname="ProxyHealthPeerSilent", alertstate="firing", peer="elsewhere"}`, "ProxyHealthPeerSilent IPv4")
	variables, panels := dashboardQueries(t)
	for _, p := range []prometheus{p, native} {
		p.await(t, `ALERTS{alertname="ProxyHealthSlowProgramming", alertstate="firing"}`, "ProxyHealthSlowProgramming IPv4")
		p.awaitData(t, slices.Concat(variables, panels))
	}
	checkRuleQueries(t, p)

	blackholeServices(t, c, "delete")
	p.await(t, blockedAlerts)
	proxy.AllowWrites(t, inet.IPv6)
	proxy.Restart(t)
	p.await(t, `proxyhealth_family_state{state="healthy", ip_family="IPv6"} == 1`, "node-1 IPv6", "node-2 IPv6")
	p.await(t, strings.Replace(staleAlerts, `, alertstate="firing"`, "", 1))
}

// silencePeer has the far side drop IPv4, and a pod call two Services there until the test ends.
func silencePeer(t *testing.T, c *lab.Cluster) {
	t.Helper()
	c.Backends.Run(t, "nft", "add table ip far; add chain ip far input { type filter hook input priority 0; policy drop; }")
	frontends := []netip.AddrPort{c.Frontend(t, "web", inet.IPv4), c.Frontend(t, "other", inet.IPv4)}
	var calling sync.WaitGroup
	t.Cleanup(calling.Wait)
	calling.Go(func() {
		for i := 0; t.Context().Err() == nil; i++ {
			_, _ = c.Pod.Reach(frontends[i%2], 100*time.Millisecond) // it is meant to fail
			time.Sleep(200 * time.Millisecond)
		}
	})
}

// blackholeServices adds or deletes a route that blocks the node's way to every IPv4 Service.
func blackholeServices(t *testing.T, c *lab.Cluster, verb string) {
	t.Helper()
	ipv4, _, _ := strings.Cut(lab.ServiceCIDRs, ",")
	c.Run(t, "ip", "route", verb, "blackhole", ipv4)
}

// scale makes a change that the control plane took a minute to publish.
func scale(t *testing.T, c *lab.Cluster, endpoints int) {
	t.Helper()
	app := lab.App("web", endpoints)[:2]
	triggered := time.Now().Add(-time.Minute).Format(time.RFC3339Nano)
	for _, slice := range app {
		slice.SetAnnotations(map[string]string{corev1.EndpointsLastChangeTriggerTime: triggered})
	}
	c.Apply(t, app...)
}

// createPod does the work of the DaemonSet controller and the kubelet.
func createPod(t *testing.T, c *lab.Cluster, template corev1.PodTemplateSpec, node string, ip netip.Addr) {
	t.Helper()
	const pods = "/api/v1/namespaces/kube-system/pods"
	pod := &corev1.Pod{ObjectMeta: template.ObjectMeta, Spec: template.Spec}
	pod.Name, pod.Spec.NodeName = "on-"+node, node
	must(t, c.Request(http.MethodPost, pods, pod, pod))
	pod.Status.Phase, pod.Status.PodIP = corev1.PodRunning, ip.String()
	must(t, c.Request(http.MethodPut, pods+"/"+pod.Name+"/status", pod, nil))
}

type prometheus struct {
	*lab.Process
	node *lab.Cluster
	addr string
}

// fastRules returns the shipped rules with a second for each minute of a hold or an offset.
func fastRules(t *testing.T) string {
	t.Helper()
	text := regexp.MustCompile(`(for:|offset) (\d+)m`).ReplaceAllString(read(t, rulesFile), "$1 ${2}s")
	return regexp.MustCompile(`interval: \w+`).ReplaceAllString(text, "interval: 500ms")
}

// startPrometheus runs the shipped scrape configuration, every second, with fastRules.
func startPrometheus(t *testing.T, c *lab.Cluster) prometheus {
	t.Helper()
	_, kubeconfig := c.Connect(t, lab.AdminToken)
	return runPrometheus(t, c, lab.Tool(t, "prometheus"), "127.0.0.1:9090", strings.NewReplacer(
		"scrape_interval: 30s", "scrape_interval: 1s",
		"        namespaces:", "        kubeconfig_file: "+kubeconfig+"\n        namespaces:",
	).Replace(read(t, root+"/deploy/prometheus/scrape.yaml")))
}

// startNativePrometheus runs the system's Prometheus, which came with promtool. It is new
// enough for native histograms, but Debian builds it without Kubernetes discovery.
func startNativePrometheus(t *testing.T, c *lab.Cluster) prometheus {
	t.Helper()
	const scrape = `scrape_configs:
- job_name: proxyhealth-exporter
  scrape_interval: 1s
  static_configs: [{targets: ["127.0.0.1:19249"], labels: {node: node-1}}]`
	program := filepath.Join(filepath.Dir(lab.Tool(t, "promtool")), "prometheus")
	return runPrometheus(t, c, program, "127.0.0.1:9091", scrape, "--enable-feature=native-histograms")
}

func runPrometheus(t *testing.T, c *lab.Cluster, program, addr, scrape string, flags ...string) prometheus {
	t.Helper()
	dir := t.TempDir()
	config := fmt.Sprintf("rule_files: [%s]\n%s", write(t, dir+"/rules.yaml", fastRules(t)), scrape)
	flags = append(flags, "--web.listen-address="+addr, "--storage.tsdb.path="+dir+"/tsdb",
		"--config.file="+write(t, dir+"/prometheus.yaml", config))
	return prometheus{Process: c.Start(t, program, flags...), node: c, addr: addr}
}

func (p prometheus) get(path string, data any) error {
	code, body, err := p.node.Get("http://" + p.addr + "/api/v1/" + path)
	if err != nil {
		return err
	}
	if code != http.StatusOK {
		return fmt.Errorf("HTTP %d: %s", code, body)
	}
	return json.Unmarshal(body, &struct{ Data any }{data})
}

// query names each sample that is a number by its alert, node and family, in the order given.
func (p prometheus) query(expr string) (samples []string, err error) {
	var data struct {
		Result []struct {
			Metric map[string]string
			Value  [2]json.RawMessage
		}
	}
	if err := p.get("query?query="+url.QueryEscape(expr), &data); err != nil {
		return nil, fmt.Errorf("%s: %w", expr, err)
	}
	for _, r := range data.Result {
		if m := r.Metric; string(r.Value[1]) != `"NaN"` {
			samples = append(samples, strings.Join(strings.Fields(m["alertname"]+" "+m["node"]+" "+m["ip_family"]), " "))
		}
	}
	return samples, nil
}

func (p prometheus) await(t *testing.T, expr string, want ...string) {
	t.Helper()
	p.Eventually(t, func() error {
		got, err := p.query(expr)
		if slices.Sort(got); err == nil && !slices.Equal(got, want) {
			return fmt.Errorf("%s gives %q, want %q", expr, got, want)
		}
		return err
	})
}

// awaitData waits until every expression has had a result.
func (p prometheus) awaitData(t *testing.T, exprs []string) {
	t.Helper()
	if len(exprs) == 0 {
		t.Fatal("found no queries")
	}
	p.Eventually(t, func() error {
		exprs = slices.DeleteFunc(exprs, func(expr string) bool {
			got, err := p.query(expr)
			must(t, err)
			return len(got) > 0
		})
		if len(exprs) > 0 {
			return fmt.Errorf("no data from:\n%s", strings.Join(exprs, "\n"))
		}
		return nil
	})
}

// An alert's whole expression is empty until its fault occurs, so this wants
// data from each of the exporter's series that a rule selects.
func checkRuleQueries(t *testing.T, p prometheus) {
	selector := regexp.MustCompile(`\b(proxyhealth_\w+|process_\w+|up)\b(\{[^}]*\})?`)
	recorded := regexp.MustCompile(`\w+:\w+:\w+`)
	var exprs []string
	for _, r := range rules(t) {
		exprs = append(exprs, selector.FindAllString(recorded.ReplaceAllString(r.Expr, ""), -1)...)
	}
	// This Prometheus stores no native histogram.
	exprs = slices.DeleteFunc(exprs, func(expr string) bool { return strings.HasSuffix(expr, "_duration_seconds") })
	p.awaitData(t, exprs)
	var data struct {
		Groups []struct {
			Rules []struct{ Name, Health, LastError string }
		}
	}
	must(t, p.get("rules", &data))
	for _, r := range data.Groups[0].Rules {
		if r.Health != "ok" {
			t.Errorf("%s is %s: %s", r.Name, r.Health, r.LastError)
		}
	}
}
