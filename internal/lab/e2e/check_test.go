package e2e

import (
	"testing"
	"time"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// Flushed rules show before the API has been listed, but the mismatches that they cause don't.
func TestCheckWaitsForEveryFinding(t *testing.T) {
	t.Parallel()
	const settle = 3 * time.Second
	c := lab.New(t)
	c.Apply(t, lab.App("web", 2)...)
	n := startNode(t, c, lab.ProxyOptions{Backend: lab.IPTablesNFT}, lab.ExporterOptions{})
	group{n}.settle(t)
	n.proxy.Kill()
	// With both families decided by their structure, neither makes check wait for the other.
	for _, f := range inet.Families() {
		flushRules(t, n, f)
	}

	for _, apiLate := range []time.Duration{settle / 2, 2 * settle} {
		n.exporter.Relay.Silence()
		time.AfterFunc(apiLate, n.exporter.Relay.Resume)
		document, err := n.Try("", lab.ExporterBinary(t), "check", "--output=json", "--settle="+settle.String(),
			"--node-name="+c.Name, "--kubeconfig="+n.exporter.Kubeconfig)
		if err == nil {
			t.Errorf("check passes flushed rules:\n%s", document)
		}
		t.Logf("with the API %v late", apiLate)
		requireSameFromSnapshot(t, c, n.exporter, c.Name, document)
	}
}
