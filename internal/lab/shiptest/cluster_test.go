//go:build cluster

package shiptest

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/lab/kubelets"
	"proxyhealth_exporter/internal/node/inet"
)

const (
	// buildsEnv names the directory that holds what was built outside the lab.
	buildsEnv = "SHIPTEST_BUILDS"
	// previousRelease is the commit that upgrades start from.
	previousRelease = "324a78c"
	imageRepository = "localhost/" + name
	exporterPort    = 19249
	// shortStaleAfter saves waiting, and still outlasts a sync on a busy machine.
	shortStaleAfter = 20 * time.Second
)

// cluster has real kubelets, and the Deployment and Service default/web.
type cluster struct{ *kubelets.Cluster }

// outsideCluster reports whether the caller is outside the lab. If so, it has
// built the programs, run the test again inside, and the caller is done.
func outsideCluster(t *testing.T, builds ...func(t *testing.T, dir string)) bool {
	t.Helper()
	if lab.Isolated() {
		return false
	}
	dir := t.TempDir()
	for _, build := range append(builds, buildPresent) {
		build(t, dir)
	}
	kubelets.Confine(t, func(env string) { rerunInLab(t, env, buildsEnv+"="+dir) })
	return true
}

// goBuild builds static programs, since the images have no C library of their own to rely on.
func goBuild(t *testing.T, source, out string, packages ...string) {
	t.Helper()
	run(t, source, "env",
		append([]string{"CGO_ENABLED=0", "go", "build", "-trimpath", "-o", out + "/"}, packages...)...)
}

func buildPresent(t *testing.T, dir string) {
	goBuild(t, root, dir+"/dev", ".", "./cmd/kubectl-proxyhealth")
}

// buildPrevious leaves the release's source, for its chart, beside its binary.
func buildPrevious(t *testing.T, dir string) {
	source := dir + "/source"
	run(t, root, "git", "archive", "--prefix=source/", "--output="+source+".tar", previousRelease)
	run(t, dir, "tar", "-xf", source+".tar")
	goBuild(t, source, dir+"/previous", ".")
}

// startCluster loads an image of the exporter for each tag, "dev" or "previous".
func startCluster(t *testing.T, proxyMode string, tags ...string) cluster {
	t.Helper()
	o := kubelets.Options{ProxyMode: proxyMode}
	for _, tag := range tags {
		binary := filepath.Join(os.Getenv(buildsEnv), tag, "proxyhealth_exporter")
		o.Images = append(o.Images, kubelets.ExporterImage(t, imageRepository+":"+tag, binary))
	}
	c := cluster{kubelets.New(t, o)}
	c.sh(t, "kubectl apply -f testdata/web.yaml")
	c.sh(t, "kubectl rollout status deployment/web && kubectl rollout status daemonset/client")
	c.awaitReachable(t)
	return c
}

// try runs a line as an operator would type it on a machine, with kubectl, helm and the plugin at hand.
func (c cluster) try(t *testing.T, machine *lab.Namespace, line string) (string, error) {
	t.Helper()
	path := strings.Join([]string{
		filepath.Dir(lab.Tool(t, "kubectl")), filepath.Dir(lab.Tool(t, "helm")),
		os.Getenv(buildsEnv) + "/dev", os.Getenv("PATH"),
	}, ":")
	return machine.Try("", "env", "PATH="+path, "KUBECONFIG="+c.Kubeconfig, "bash", "-euo", "pipefail", "-c", line)
}

// sh runs a line that must succeed on the operator's machine.
func (c cluster) sh(t *testing.T, line string) string {
	t.Helper()
	out, err := c.try(t, c.Namespace, line)
	if err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return out
}

// patchSidecar applies a file of deploy/sidecar, and waits for kube-proxy's rollout.
func (c cluster) patchSidecar(t *testing.T, file string) {
	t.Helper()
	patchKubeProxy(t, c.Cluster.Cluster, file)
	c.AwaitDaemonSet(t, "kube-proxy")
}

// shortenStaleAfter uses the ConfigMap that both forms read when they start.
func (c cluster) shortenStaleAfter(t *testing.T) {
	t.Helper()
	c.sh(t, fmt.Sprintf("kubectl -n kube-system create configmap %s --from-literal=PROXYHEALTH_HEALTH_STALE_AFTER=%s",
		name, shortStaleAfter))
}

func (c cluster) pods(t *testing.T, namespace, query string) []corev1.Pod {
	t.Helper()
	var pods corev1.PodList
	must(t, c.Request(http.MethodGet, "/api/v1/namespaces/"+namespace+"/pods?"+query, nil, &pods))
	return pods.Items
}

func (c cluster) exporterPods(t *testing.T) []corev1.Pod {
	t.Helper()
	return c.pods(t, "kube-system", "labelSelector=proxyhealth-exporter/scrape")
}

// checkNoRestarts fails if a probe or a crash has restarted a container.
func (c cluster) checkNoRestarts(t *testing.T) {
	t.Helper()
	for _, pod := range c.exporterPods(t) {
		for _, container := range pod.Status.ContainerStatuses {
			if container.RestartCount > 0 {
				t.Errorf("%s in %s has restarted: %+v", container.Name, pod.Name, container.LastTerminationState)
			}
		}
	}
}

// reach fetches web's page through its ClusterIP, from a pod on a node.
func (c cluster) reach(t *testing.T, n *kubelets.Node, f inet.Family) error {
	t.Helper()
	client := c.pods(t, "default", "labelSelector=app=client&fieldSelector=spec.nodeName="+n.Name)[0].Name
	page, err := c.try(t, c.Namespace,
		fmt.Sprintf("kubectl exec %s -- /busybox timeout 3 /busybox wget -qO- 'http://%s/hostname'",
			client, c.Frontend(t, "web", f)))
	if err == nil && !strings.HasPrefix(page, "web-") {
		return fmt.Errorf("%s: the page over %s is %q", n.Name, f, page)
	}
	return err
}

func (c cluster) awaitReachable(t *testing.T) {
	t.Helper()
	for _, n := range c.Nodes {
		for _, f := range inet.Families() {
			c.Eventually(t, func() error { return c.reach(t, n, f) })
		}
	}
}

// health asks a node's exporter over plain HTTP, from the operator's machine.
func (c cluster) health(n *kubelets.Node) (h lab.Health, err error) {
	_, body, err := c.Get(fmt.Sprintf("http://%s/healthz", netip.AddrPortFrom(n.IP(inet.IPv4), exporterPort)))
	if err != nil {
		return h, err
	}
	h.Body = string(body)
	return h, json.Unmarshal(body, &h)
}

func (c cluster) awaitHealth(t *testing.T, n *kubelets.Node, v4, v6 lab.State) {
	t.Helper()
	c.Eventually(t, func() error {
		h, err := c.health(n)
		if err != nil {
			return err
		}
		return h.Is(v4, v6)
	})
}

func (c cluster) awaitHealthy(t *testing.T) {
	t.Helper()
	for _, n := range c.Nodes {
		c.awaitHealth(t, n, lab.Healthy, lab.Healthy)
	}
}

// awaitNoExporter waits until no exporter is left, in the API or on a node, and checks that Services still work.
func (c cluster) awaitNoExporter(t *testing.T) {
	t.Helper()
	c.Eventually(t, func() error {
		if pods := c.exporterPods(t); len(pods) > 0 {
			return fmt.Errorf("%s is left", pods[0].Name)
		}
		for _, n := range c.Nodes {
			listeners := n.Run(t, "ss", "--tcp", "--listening", "--processes")
			if strings.Contains(listeners, "proxyhealth") {
				return fmt.Errorf("an exporter still listens on %s:\n%s", n.Name, listeners)
			}
		}
		return nil
	})
	c.awaitReachable(t)
}

// watch starts a Prometheus with the shipped rules, unchanged, and a file of scrape configurations.
func (c cluster) watch(t *testing.T, scrapeConfigs string) prometheus {
	t.Helper()
	rules, err := filepath.Abs(rulesFile)
	must(t, err)
	dir := t.TempDir()
	// Outside the cluster it has no service account.
	const namespaces = "        namespaces:"
	config := "rule_files: [" + rules + "]\n" +
		strings.Replace(scrapeConfigs, namespaces, "        kubeconfig_file: "+c.Kubeconfig+"\n"+namespaces, 1)
	p := prometheus{node: c.Cluster.Cluster, addr: "127.0.0.1:9090"}
	p.Process = c.Start(t, lab.Tool(t, "prometheus"), "--web.listen-address="+p.addr,
		"--config.file="+write(t, dir+"/prometheus.yaml", config), "--storage.tsdb.path="+dir)
	return p
}

func shippedScrapeConfigs(t *testing.T) string { return read(t, root+"/deploy/prometheus/scrape.yaml") }

// awaitAllHealthy waits until Prometheus has scraped good news from both nodes.
func (p prometheus) awaitAllHealthy(t *testing.T) {
	t.Helper()
	p.await(t, `proxyhealth_family_state{state="healthy"} == 1`,
		"node-1 IPv4", "node-1 IPv6", "node-2 IPv4", "node-2 IPv6")
}

// step runs one part of a story, and ends the story if that part fails.
func step(t *testing.T, title string, f func(t *testing.T)) {
	t.Helper()
	if !t.Run(title, f) {
		t.FailNow()
	}
}
