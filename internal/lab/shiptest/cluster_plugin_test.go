//go:build cluster

package shiptest

import (
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/lab"
)

// createPluginUsers makes a user for each row of the table of rights in docs/kubectl.md, with those rights alone.
func (c cluster) createPluginUsers(t *testing.T) {
	t.Helper()
	c.sh(t, "kubectl create clusterrole list-nodes --verb=list --resource=nodes\n"+
		"kubectl create clusterrolebinding list-nodes --clusterrole=list-nodes --user=status --user=status-password "+
		"--user=preflight --user=service")
	for i, right := range []struct{ rule, users string }{
		{"--verb=list --resource=pods", "status status-password explain explain-password exec preflight service from-pod"},
		{"--verb=get --resource=pods/proxy", "status"},
		{"--verb=create --resource=pods/portforward", "status-password explain explain-password service"},
		{"--verb=get --resource=secrets --resource-name=" + authSecret, "status-password explain-password"},
		{"--verb=create --resource=pods/exec", "exec preflight from-pod"},
	} {
		c.sh(t, fmt.Sprintf("kubectl -n kube-system create role right-%d %s\n", i, right.rule)+
			fmt.Sprintf("kubectl -n kube-system create rolebinding right-%d --role=right-%[1]d --user=%s\n",
				i, strings.ReplaceAll(right.users, " ", " --user=")))
	}
}

// expect runs a line on the operator's machine, and wants an exit code and words in what it prints.
func (c cluster) expect(t *testing.T, line string, code int, words ...string) string {
	t.Helper()
	out, err := c.try(t, c.Namespace, "cd "+c.Dir+"; exec 2>&1\n"+line)
	got := 0
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		got = exit.ExitCode()
	} else {
		must(t, err)
	}
	if got != code {
		t.Errorf("%s: want exit code %d, got %d:\n%s", line, code, got, out)
		return out
	}
	for _, word := range words {
		if !strings.Contains(out, word) {
			t.Errorf("%s: want %q in:\n%s", line, word, out)
		}
	}
	return out
}

// awaitSuccess repeats a line until it exits with 0, and returns what it printed then.
func (c cluster) awaitSuccess(t *testing.T, line string) (out string) {
	t.Helper()
	c.Eventually(t, func() (err error) {
		if out, err = c.try(t, c.Namespace, line); err != nil {
			return fmt.Errorf("%w\n%s", err, out)
		}
		return nil
	})
	return out
}

// checkStatusAndExplain waits for two healthy nodes. suffix is "-password" where the exporters want one.
func (c cluster) checkStatusAndExplain(t *testing.T, suffix string) {
	t.Helper()
	status := parse[struct{ Nodes []lab.Health }](t,
		c.awaitSuccess(t, "kubectl proxyhealth status -o json --as=status"+suffix))
	if len(status.Nodes) != len(c.Nodes) {
		t.Errorf("want a row for each node, got %+v", status)
	}
	for _, node := range status.Nodes {
		must(t, node.Is(lab.Healthy, lab.Healthy))
	}
	c.expect(t, "kubectl proxyhealth explain node-2 --as=explain"+suffix, 0,
		"node-2: IPv4", "node-2: IPv6", "[healthy, iptables-nft, ")
}

// checkPlugin runs every subcommand, each with the least rights.
func (c cluster) checkPlugin(t *testing.T, suffix string) {
	t.Helper()
	c.checkStatusAndExplain(t, suffix)
	var endpoints []string
	for _, pod := range c.pods(t, "default", "labelSelector=app=web") {
		for _, address := range pod.Status.PodIPs {
			if pod.DeletionTimestamp == nil {
				endpoints = append(endpoints, address.IP)
			}
		}
	}
	if len(endpoints) != 4 {
		t.Fatalf("want two pods with two addresses each, got %v", endpoints)
	}
	c.expect(t, "kubectl proxyhealth trace node-2 --to default/web --as=exec", 0, endpoints...)
	c.expect(t, "rm -f saved.tar.gz; kubectl proxyhealth snapshot node-2 --file saved.tar.gz --as=exec", 0)
	c.expect(t, "proxyhealth_exporter check --snapshot saved.tar.gz", 0, "IPv4", "IPv6")
	c.expect(t, "kubectl proxyhealth preflight --as=preflight", 0, "2 nodes are ready for nftables mode.")
}

// checkPreflight closes the forward hook of one node to all but what kube-proxy lets pass.
func (c cluster) checkPreflight(t *testing.T) {
	n := c.Nodes[1]
	n.Run(t, "ip6tables-nft", "-P", "FORWARD", "DROP")
	c.expect(t, "kubectl proxyhealth preflight --as=preflight", 1,
		"1 node is ready for nftables mode; 1 is not ready, for 1 reason.", "Not ready: 1 node (node-2)", "IPv6", "[firewall]")
	c.expect(t, "kubectl proxyhealth preflight node-2 --as=preflight", 1, "node-2 is not ready", "ip6tables-nft --wait")
	n.Run(t, "ip6tables-nft", "-P", "FORWARD", "ACCEPT")
	c.awaitHealthy(t)
}

func (c cluster) checkPluginOnPreviousRelease(t *testing.T) {
	t.Helper()
	c.checkStatusAndExplain(t, "")
	c.expect(t, "kubectl proxyhealth trace node-2 --to default/web --as=exec", 2, "too old for trace")
	c.expect(t, "kubectl proxyhealth snapshot node-2 --file old.tar.gz --as=exec", 2, "too old for snapshot")
	c.expect(t, "kubectl proxyhealth preflight --as=preflight", 2, "0 nodes are ready", "2 gave no answer", "too old for preflight")
	c.expect(t, "kubectl proxyhealth status --service default/web --as=service", 2, "too old for --service", "2 unknown")
	c.expect(t, "test ! -e old.tar.gz", 0)
}

// checkMissingRights needs exporters that want a password.
func (c cluster) checkMissingRights(t *testing.T) {
	t.Helper()
	for command, right := range map[string]string{
		"status --as=status":                        "get secrets/" + authSecret,
		"explain node-2 --as=explain":               "get secrets/" + authSecret,
		"trace node-2 --to default/web --as=status": "create pods/exec",
		"snapshot node-2 --file - --as=status":      "create pods/exec",
	} {
		if out := c.expect(t, "kubectl proxyhealth "+command, 2, right); strings.Count(out, "\n") != 1 {
			t.Errorf("%s: want one line, got:\n%s", command, out)
		}
	}
}
