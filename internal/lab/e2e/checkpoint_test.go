package e2e

import (
	"fmt"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// emptyTables is what iptables-restore takes to empty each table that a test may write to.
func emptyTables() map[string]string {
	return map[string]string{
		"*filter\n":   ":INPUT ACCEPT [0:0]\n:FORWARD ACCEPT [0:0]\n",
		"*mangle\n":   ":INPUT ACCEPT [0:0]\n:FORWARD ACCEPT [0:0]\n",
		"*nat\n":      "",
		"*raw\n":      "",
		"*security\n": "",
	}
}

// checkpoint returns a function that puts kube-proxy's rules of a family back
// as they are now, and removes what other programs have added since, in any backend.
func (n *node) checkpoint(t *testing.T, f inet.Family) (restore func()) {
	t.Helper()
	own, tables := n.rules(t, f), n.Run(t, "nft", "list", "tables")
	return func() {
		t.Helper()
		n.load(t, n.backend, f, own)
		var legacy, native strings.Builder
		for table := range strings.Lines(n.Run(t, "nft", "list", "tables")) {
			family := strings.Fields(table)[1]
			if !strings.Contains(tables, table) && (family == "inet" || family == lab.NFTFamily(f)) {
				native.WriteString("delete " + table)
			}
		}
		// Legacy tables cannot be deleted, and naming one creates it.
		present := n.Run(t, lab.IPTablesLegacy.IPTables(f)+"-save")
		for table, policies := range emptyTables() {
			if strings.Contains(present, table) && (n.backend != lab.IPTablesLegacy || !strings.Contains(own, table)) {
				legacy.WriteString(table + policies + "COMMIT\n")
			}
		}
		if native.Len() > 0 {
			must(t, n.writeTo(lab.NFTables, f, native.String()))
		}
		if legacy.Len() > 0 {
			n.load(t, lab.IPTablesLegacy, f, legacy.String())
		}
	}
}

// catchUp waits until the exporter has read every commit so far to kube-proxy's
// backend. It adds and removes an empty chain, and watches the exporter's count of them.
func (n *node) catchUp(t *testing.T, f inet.Family) {
	t.Helper()
	labels := []string{"ip_family", f.String(), "backend", string(n.backend), "table", "filter"}
	spare, add, remove := "KUBE-MARK-DROP", "*filter\n-N %s\nCOMMIT\n", "*filter\n-X %s\nCOMMIT\n"
	if n.backend == lab.NFTables {
		spare = "chain " + lab.NFTFamily(f) + " kube-proxy endpoint-AAAAAAAA-lab/spare/tcp/"
		add, remove, labels = "add %s", "delete %s", labels[:4]
	}
	chains := n.exporter.Metrics(t).Value(t, "proxyhealth_chains", labels...)
	must(t, n.write(f, fmt.Sprintf(add, spare)))
	awaitSum(t, n.exporter, int(chains)+1, "proxyhealth_chains", labels...)
	must(t, n.write(f, fmt.Sprintf(remove, spare)))
	awaitSum(t, n.exporter, int(chains), "proxyhealth_chains", labels...)
}
