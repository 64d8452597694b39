package shiptest

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/lab"
)

// TestPrometheus runs the shipped scrape configuration, rules and dashboard queries.
func TestPrometheus(t *testing.T) {
	t.Parallel()
	if !lab.Isolated() {
		run(t, root, "go", "list", "-deps", ".") // Downloads what the lab's build reads.
		rerunInLab(t)
		return
	}
	c := newCluster(t)
	sidecar, standalone := patchKubeProxy(t, c, "patch.yaml"), applyStandalone(t, c)
	createPod(t, c, sidecar, c.Name, lab.NodeIP(inet.IPv6))
	p := startPrometheus(t, c)
	c.Apply(t, lab.App("web", 2)...)
	proxy := c.StartProxy(t, lab.ProxyOptions{Backend: lab.IPTablesNFT})
	e := c.StartExporter(t, lab.ExporterOptions{Addr: "0.0.0.0:19249"})
	e.Await(t, lab.Healthy, lab.Healthy)
	p.await(t, `proxyhealth_family_state{state="healthy"} == 1`, "node-1 IPv4", "node-1 IPv6")
	const staleAlerts = `ALERTS{alertname=~".*(Family|Fleet)Stale|.*FamilyDown", alertstate="firing"}`
	p.await(t, staleAlerts)

	proxy.FailWrites(t, inet.IPv6)
	scale(t, c, 3)
	p.await(t, staleAlerts, "ProxyHealthFamilyStale node-1 IPv6")
	p.await(t, `ALERTS{ip_family="IPv4", alertstate="firing"}`)

	c.Run(t, lab.IPTablesNFT.IPTables(inet.IPv6), "-t", "nat", "-F")
	p.await(t, staleAlerts, "ProxyHealthFamilyDown node-1 IPv6", "ProxyHealthFamilyStale node-1 IPv6")

	// The same exporter at its other address stands for a second broken node.
	createPod(t, c, standalone, "node-2", lab.NodeIP(inet.IPv4))
	p.await(t, staleAlerts, "ProxyHealthFleetStale IPv6")
	p.await(t, "up == 1", "node-1", "node-2")
	checkDashboardQueries(t, p)
	checkRuleQueries(t, p)

	proxy.AllowWrites(t, inet.IPv6)
	proxy.Restart(t)
	p.await(t, `proxyhealth_family_state{state="healthy", ip_family="IPv6"} == 1`, "node-1 IPv6", "node-2 IPv6")
	p.await(t, strings.Replace(staleAlerts, `, alertstate="firing"`, "", 1))
}

func scale(t *testing.T, c *lab.Cluster, endpoints int) {
	t.Helper()
	app := lab.App("web", endpoints)[:2]
	for _, slice := range app {
		slice.SetAnnotations(map[string]string{corev1.EndpointsLastChangeTriggerTime: time.Now().Format(time.RFC3339Nano)})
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
}

const prometheusAddr = "127.0.0.1:9090"

// startPrometheus shortens the intervals and the holds, and changes no expression.
func startPrometheus(t *testing.T, c *lab.Cluster) prometheus {
	t.Helper()
	_, kubeconfig := c.Connect(t, lab.AdminToken)
	fastRules := regexp.MustCompile(`for: (\d+)m`).ReplaceAllString(read(t, rulesFile), "for: ${1}00ms")
	config := fmt.Sprintf("global: {evaluation_interval: 500ms}\nrule_files: [%s]\n", c.WriteFile(t, "rules.yaml", fastRules)) +
		strings.NewReplacer(
			"scrape_interval: 30s", "scrape_interval: 1s",
			"        namespaces:", "        kubeconfig_file: "+kubeconfig+"\n        namespaces:",
		).Replace(read(t, root+"/deploy/prometheus/scrape.yaml"))
	return prometheus{node: c, Process: c.Start(t, lab.Tool(t, "prometheus"), "--web.listen-address="+prometheusAddr,
		"--config.file="+c.WriteFile(t, "prometheus.yaml", config), "--storage.tsdb.path="+c.Dir+"/tsdb")}
}

func (p prometheus) get(path string, data any) error {
	code, body, err := p.node.Get("http://" + prometheusAddr + "/api/v1/" + path)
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

func checkDashboardQueries(t *testing.T, p prometheus) {
	dashboard := parse[struct {
		Templating struct {
			List []struct{ Type, Query string }
		}
		Panels []struct {
			Title   string
			Targets []struct{ Expr string }
		}
	}](t, read(t, root+"/grafana/proxyhealth.json"))
	variables := strings.NewReplacer("$node", lab.NodeName, "$ip_family", "(IPv4|IPv6)", "$__rate_interval", "5m")
	var exprs []string
	for _, v := range dashboard.Templating.List {
		if v.Type == "query" {
			exprs = append(exprs, regexp.MustCompile(`^label_values\((\w+), (\w+)\)$`).ReplaceAllString(v.Query, `$1{$2!=""}`))
		}
	}
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			exprs = append(exprs, variables.Replace(target.Expr))
		}
		if panel.Title == "Worst nodes" {
			got, err := p.query(exprs[len(exprs)-1])
			if err != nil || len(got) != 4 || !strings.HasSuffix(got[0], "IPv6") || !strings.HasSuffix(got[1], "IPv6") {
				t.Errorf("want the two stale families above the two healthy ones, got %q, %v", got, err)
			}
		}
	}
	p.awaitData(t, exprs)
}

// An alert's whole expression is empty until its fault occurs, so this wants
// data from each series that a rule selects or records.
func checkRuleQueries(t *testing.T, p prometheus) {
	selector := regexp.MustCompile(`\b(proxyhealth_\w+|up)\b(\{[^}]*\})?`)
	recorded := regexp.MustCompile(`\w+:\w+:\w+`)
	var exprs []string
	for _, r := range rules(t) {
		if r.Record != "" {
			exprs = append(exprs, r.Record)
		}
		exprs = append(exprs, recorded.FindAllString(r.Expr, -1)...)
		exprs = append(exprs, selector.FindAllString(recorded.ReplaceAllString(r.Expr, ""), -1)...)
	}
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
