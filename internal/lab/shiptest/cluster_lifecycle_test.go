//go:build cluster

package shiptest

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/lab/kubelets"
)

// previousValues are values as the previous release took them. They also spare the waits of a real rollout.
const previousValues = `
image: {tag: previous}
startupJitter: 0s
maxUnavailable: 2
env: {PROXYHEALTH_HEALTH_STALE_AFTER: %s}
podMonitor: {interval: 1s}
`

// TestClusterLifecycle is a platform team's story: install, upgrade, secure and remove.
func TestClusterLifecycle(t *testing.T) {
	t.Parallel()
	if outsideCluster(t, buildPrevious) {
		return
	}
	c := startCluster(t, "iptables", "previous", "dev")
	c.createWebSecrets(t)
	c.createPluginUsers(t)

	step(t, "install the previous release", func(t *testing.T) {
		c.sh(t, fmt.Sprintf("helm install %s %s/source/deploy/helm/%[1]s -n kube-system -f %[3]s",
			name, os.Getenv(buildsEnv), c.WriteFile(t, "values.yaml", fmt.Sprintf(previousValues, shortStaleAfter))))
		c.AwaitDaemonSet(t, name)
		c.checkPluginOnPreviousRelease(t)
	})
	step(t, "upgrade", func(t *testing.T) {
		notes := c.upgrade(t, "image.tag=dev")
		c.checkPlugin(t, "")
		c.sh(t, regexp.MustCompile(`kubectl .* check`).FindString(notes)+" | grep IPv6")
	})
	step(t, "preflight", c.checkPreflight)
	step(t, "trace from a pod", c.checkTraceFromPod)
	step(t, "Fargate", c.checkFargate)
	step(t, "rollouts", func(t *testing.T) {
		c.checkQuietRollouts(t, pendingAlerts(), `max_over_time(proxyhealth_family_state{state="unknown"}[1h]) > 0`)
	})
	step(t, "the API outlasts its ClusterIP", c.checkBrokenAPIService)
	step(t, "TLS", func(t *testing.T) {
		installOperatorCRDs(t, c.Cluster.Cluster)
		c.upgrade(t, fmt.Sprintf("web.tlsSecret=%s,port=%d,podMonitor.enabled=true,flowSchema.enabled=true",
			tlsSecret, otherPort))
		c.checkSecured(t, otherPort, false)
		c.checkPlugin(t, "")
	})
	step(t, "TLS and authentication", func(t *testing.T) {
		c.upgrade(t, "web.authSecret="+authSecret)
		c.checkSecured(t, otherPort, true)
		c.checkPlugin(t, "-password")
		c.checkMissingRights(t)
		c.watch(t, c.podMonitorConfig(t)).awaitAllHealthy(t)
		c.checkNoRestarts(t)
		// The exporters' own requests, not the test's.
		c.sh(t, "kubectl get --raw /metrics | "+
			`grep 'flowcontrol_dispatched_requests_total{.*priority_level="`+name+`"}'`)
	})
	step(t, "uninstall", func(t *testing.T) {
		c.sh(t, "helm uninstall -n kube-system "+name)
		c.awaitNoExporter(t)
		if left := c.sh(t, "kubectl get -A -o name -l app.kubernetes.io/name="+name+
			" daemonsets,serviceaccounts,configmaps,clusterroles,clusterrolebindings,"+
			"podmonitors,flowschemas,prioritylevelconfigurations"); left != "" {
			t.Errorf("objects are left:\n%s", left)
		}
	})
	step(t, "rollouts with the sidecar", func(t *testing.T) {
		c.shortenStaleAfter(t)
		c.patchSidecar(t, "patch.yaml")
		// The exporter restarts with kube-proxy, and cannot tell until its jitter has passed.
		c.checkQuietRollouts(t, pendingAlerts("ExporterDown", "FamilyUnknown", "FleetBlind"))
	})
	step(t, "sidecar with TLS and authentication", func(t *testing.T) {
		c.patchSidecar(t, "secure.yaml")
		c.checkSecured(t, exporterPort, true)
		c.checkPlugin(t, "-password")
	})
	step(t, "a missing Secret does not stop kube-proxy", c.checkMissingSecret)
	step(t, "remove the sidecar", func(t *testing.T) {
		c.patchSidecar(t, "remove.yaml")
		c.awaitNoExporter(t)
	})
}

// upgrade keeps the release's values, so Helm ignores the new chart's defaults. It returns the chart's notes.
func (c cluster) upgrade(t *testing.T, values string) string {
	t.Helper()
	notes := c.sh(t, fmt.Sprintf("helm upgrade %s %s -n kube-system --reuse-values --set %s", name, chart, values))
	c.AwaitDaemonSet(t, name)
	return notes
}

// checkFargate adds two nodes that differ in one label, and sees which of them the DaemonSet controller counts.
func (c cluster) checkFargate(t *testing.T) {
	var nodes []lab.Object
	for _, computeType := range []string{"fargate", "ec2"} {
		node := &corev1.Node{}
		node.Name = computeType
		node.Labels = map[string]string{corev1.LabelOSStable: "linux", "eks.amazonaws.com/compute-type": computeType}
		nodes = append(nodes, node)
	}
	c.Apply(t, nodes...)
	c.sh(t, "kubectl -n kube-system wait daemonset/kube-proxy --for=jsonpath={.status.desiredNumberScheduled}=4")
	c.Eventually(t, func() error {
		var got []string
		for _, pod := range c.exporterPods(t) {
			// The controller pins each pod to its node with this.
			pin := pod.Spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms[0]
			got = append(got, pin.MatchFields[0].Values...)
		}
		if slices.Sort(got); !slices.Equal(got, []string{"ec2", "node-1", "node-2"}) {
			return fmt.Errorf("exporters are meant for %v", got)
		}
		return nil
	})
	c.Delete(t, nodes...)
	// A node's removal does not wake the controller, but a pod's does.
	c.Eventually(t, func() error {
		_, err := c.try(t, c.Namespace, "kubectl delete pods -A --force --field-selector=status.phase=Pending && "+
			"kubectl wait daemonsets -A --all --for=jsonpath={.status.desiredNumberScheduled}=2 --timeout=2s")
		return err
	})
}

// checkQuietRollouts rolls the Deployment and kube-proxy at once, and wants no result from any of the queries.
// It scrapes each second, so that it sees what a scrape at any moment could have.
func (c cluster) checkQuietRollouts(t *testing.T, noise ...string) {
	c.awaitHealthy(t)
	p := c.watch(t, strings.Replace(shippedScrapeConfigs(t), "scrape_interval: 30s", "scrape_interval: 1s", 1))
	p.awaitAllHealthy(t)
	c.sh(t, "kubectl rollout restart deployment/web && kubectl -n kube-system rollout restart daemonset/kube-proxy")
	c.sh(t, "kubectl rollout status deployment/web")
	c.AwaitDaemonSet(t, "kube-proxy")
	c.awaitReachable(t)

	// A mismatch that a rollout left behind would be overdue by the end of this.
	time.Sleep(shortStaleAfter + 2*time.Second)
	c.awaitHealthy(t)
	p.awaitAllHealthy(t)
	for _, expr := range append(noise,
		`max_over_time(proxyhealth_family_state{state="stale"}[1h]) > 0`,
		`max_over_time(proxyhealth_blocked_frontends[1h]) > 0`,
		`max_over_time(ALERTS{alertstate="firing"}[1h])`,
	) {
		if got, err := p.query(expr); err != nil || len(got) > 0 {
			t.Errorf("%s gives %q, %v", expr, got, err)
		}
	}
	p.await(t, "ALERTS")
}

// pendingAlerts finds each alert whose hold has begun, but for those named.
// Until the first scrape, the exporters are rightly absent.
func pendingAlerts(except ...string) string {
	names := strings.Join(append(except, "ExporterAbsent"), "|")
	return `max_over_time(ALERTS{alertname!~"ProxyHealth(` + names + `)"}[1h])`
}

// checkBrokenAPIService breaks the only address of the API that the standalone form is given.
// A fault in one Service makes a family stale only once the API has confirmed it.
func (c cluster) checkBrokenAPIService(t *testing.T) {
	n := c.Nodes[0]
	jump := regexp.MustCompile(`default/kubernetes:https cluster IP.* -j (KUBE-SVC-\w+)`)
	n.Run(t, "iptables-nft", "-t", "nat", "-F", jump.FindStringSubmatch(n.Run(t, "iptables-nft-save"))[1])
	n.Run(t, lab.Tool(t, "conntrack"), "-F")
	c.awaitHealth(t, n, lab.Stale, lab.Healthy)
	c.expect(t, "kubectl proxyhealth explain "+n.Name, 0, "default/kubernetes")
	c.restartKubeProxy(t, n)
	c.awaitHealthy(t)
}

func (c cluster) restartKubeProxy(t *testing.T, n *kubelets.Node) {
	t.Helper()
	c.sh(t, "kubectl -n kube-system delete pod -l k8s-app=kube-proxy --field-selector spec.nodeName="+n.Name)
}

func (c cluster) checkMissingSecret(t *testing.T) {
	c.sh(t, "kubectl -n kube-system delete secret "+authSecret+" "+tlsSecret)
	c.restartKubeProxy(t, c.Nodes[0])
	proxyRuns := func(s corev1.ContainerStatus) bool { return s.Name == "kube-proxy" && s.Ready }
	exporterFails := func(s corev1.ContainerStatus) bool { return s.Name == name && s.RestartCount > 0 }
	c.Eventually(t, func() error {
		for _, pod := range c.pods(t, "kube-system", "fieldSelector=spec.nodeName=node-1") {
			statuses := pod.Status.ContainerStatuses
			if slices.ContainsFunc(statuses, proxyRuns) && slices.ContainsFunc(statuses, exporterFails) {
				return nil
			}
		}
		return errors.New("no pod has kube-proxy running beside an exporter that fails")
	})
}
