//go:build cluster

package shiptest

import (
	"slices"
	"strings"
	"testing"
	"time"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/lab/kubelets"
	"proxyhealth_exporter/internal/node/inet"
)

const (
	downAlert = "ProxyHealthFamilyDown"
	firing    = `ALERTS{alertstate="firing"}`
)

// TestClusterPage is an on-call engineer's story: a fault, the page, and its runbook.
// The rules and the scrape configuration are the shipped ones, at their own pace.
func TestClusterPage(t *testing.T) {
	t.Parallel()
	if outsideCluster(t) {
		return
	}
	c := startCluster(t, "nftables", "dev")
	// With the default stale-after, the page takes the longest that docs/alerts.md allows.
	deadline := 4 * time.Minute
	if !lab.Long() {
		c.shortenStaleAfter(t)
		deadline -= time.Minute - shortStaleAfter
	}
	p := c.watch(t, shippedScrapeConfigs(t))
	c.patchSidecar(t, "patch.yaml")
	c.awaitHealthy(t)

	well, broken := c.Nodes[0], c.Nodes[1]
	broken.Run(t, "nft", "flush", "table", "ip6", "kube-proxy")
	brokenAt := time.Now()
	if c.reach(t, broken, inet.IPv6) == nil {
		t.Fatal("the fault does not break connections")
	}
	must(t, c.reach(t, broken, inet.IPv4))
	must(t, c.reach(t, well, inet.IPv6))
	c.awaitHealth(t, broken, lab.Healthy, lab.Stale)

	page := p.awaitPage(t, brokenAt.Add(deadline))
	t.Logf("paged after %v: %s", time.Since(brokenAt).Round(time.Second), page.Annotations["description"])
	p.await(t, firing, downAlert+" node-2 IPv6")

	c.followRunbook(t, page, broken)
	p.await(t, firing)
	p.await(t, "max_over_time("+firing+"[1h])", downAlert+" node-2 IPv6")

	c.patchSidecar(t, "remove.yaml")
	c.awaitNoExporter(t)
}

// followRunbook runs the command in the page, and then each one in its runbook as written.
func (c cluster) followRunbook(t *testing.T, page alert, broken *kubelets.Node) {
	t.Helper()
	_, first, _ := strings.Cut(page.Annotations["description"], "Run: ")
	explanation := c.expect(t, first, 0, "IPv6", "default/web", "nft")
	t.Logf("%s\n%s", first, explanation)

	blocks := shellBlocks(t, "alerts.md", page.Labels["alertname"])
	if len(blocks) != 3 {
		t.Fatalf("want commands for the diagnosis, the mitigation and the recovery, got %q", blocks)
	}
	variables := "NODE=" + page.Labels["node"] + " SERVICE=default/web\n"
	diagnosis, mitigation, recovery := blocks[0], variables+blocks[1], variables+blocks[2]
	for line := range strings.Lines(diagnosis) {
		code := 0
		if strings.Contains(line, "proxyhealth trace") {
			code = 1
		}
		t.Logf("%s%s", line, c.expect(t, variables+line, code))
	}
	c.expect(t, "proxyhealth_exporter check --snapshot node-2.tar.gz", 1, "default/web")
	c.expect(t, recovery, 1, "stale")

	for _, command := range c.remedy(t, broken) {
		if !strings.Contains(explanation, command+"\n") {
			t.Errorf("explain did not print the remedy %q", command)
		}
		machine := broken.Namespace
		if strings.HasPrefix(command, "kubectl ") {
			machine = c.Namespace
		}
		_, err := c.try(t, machine, command)
		must(t, err)
	}
	c.awaitReachable(t)

	c.sh(t, mitigation)
	c.awaitSuccess(t, recovery)
	c.awaitReachable(t)
}

// remedy returns the commands that the node advises for IPv6. It must know which program broke the rules.
func (c cluster) remedy(t *testing.T, n *kubelets.Node) []string {
	t.Helper()
	status := parse[struct {
		Families map[string]struct{ Remedy []string }
		Changes  []struct{ Process, Effect string }
	}](t, c.sh(t, "kubectl proxyhealth explain -o json "+n.Name))
	if !slices.ContainsFunc(status.Changes, func(change struct{ Process, Effect string }) bool {
		return change.Process == "nft" && change.Effect == "broke"
	}) {
		t.Errorf("the changes don't name nft: %+v", status.Changes)
	}
	return status.Families["IPv6"].Remedy
}

type alert struct {
	State               string
	Labels, Annotations map[string]string
}

// awaitPage returns the first alert that fires.
func (p prometheus) awaitPage(t *testing.T, deadline time.Time) alert {
	t.Helper()
	for {
		var data struct{ Alerts []alert }
		must(t, p.get("alerts", &data))
		if i := slices.IndexFunc(data.Alerts, func(a alert) bool { return a.State == "firing" }); i >= 0 {
			return data.Alerts[i]
		}
		if time.Now().After(deadline) {
			t.Fatalf("no page in time; pending: %v", data.Alerts)
		}
		time.Sleep(time.Second)
	}
}
