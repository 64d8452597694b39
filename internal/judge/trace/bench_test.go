package trace

import (
	"fmt"
	"math"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
)

// manyServices returns a node with some more Services, each of five endpoints.
func manyServices(t testing.TB, services int) *node {
	n := newNode(t, dataplane.BackendLegacy)
	var chains, rules strings.Builder
	for i := range services {
		to := fmt.Sprintf("-d 10.97.%d.%d/32 -p tcp -m tcp --dport 80", i/250, i%250+1)
		fmt.Fprintf(&chains, ":KUBE-SVC-%d - [0:0]\n", i)
		fmt.Fprintf(&rules, "-A KUBE-SERVICES %s -j KUBE-SVC-%d\n-A KUBE-SVC-%[2]d ! -s 10.244.0.0/16 %[1]s -j KUBE-MARK-MASQ\n", to, i)
		for j := range 5 {
			chain, pod := fmt.Sprintf("KUBE-SEP-%d-%d", i, j), fmt.Sprintf("10.244.%d.%d", 2+i/50, i%50*5+j+1)
			fmt.Fprintf(&chains, ":%s - [0:0]\n", chain)
			fmt.Fprintf(&rules, "-A KUBE-SVC-%d -m statistic --mode random --probability %f -j %s\n", i, 1/float64(5-j), chain)
			fmt.Fprintf(&rules, "-A %s -s %s/32 -j KUBE-MARK-MASQ\n-A %[1]s -p tcp -j DNAT --to-destination %s:80\n", chain, pod)
		}
	}
	n.text = strings.Replace(n.text, "-A PREROUTING -j KUBE-SERVICES\n", chains.String()+rules.String()+"-A PREROUTING -j KUBE-SERVICES\n", 1)
	return n
}

func BenchmarkStart(b *testing.B) {
	n := manyServices(b, 5000)
	tables, site, host := n.tables(), n.site(), n.host()
	for b.Loop() {
		t := New(n.backend, site, nil)
		t.UseHost(host, func(service.Frontend) {})
		t.Update(tables, func(service.Frontend) {})
	}
}

// BenchmarkBlocks gives the time of a unit of work, which package compare's budget is made of.
func BenchmarkBlocks(b *testing.B) {
	t, work := manyServices(b, 5000).tracer(), 0
	t.checker.classes.unknown = true
	for b.Loop() {
		for fe, row := range t.rows {
			t.checker.expect(fe, row)
		}
		work += t.Check(math.MaxInt, func(service.Frontend) {})
	}
	b.ReportMetric(float64(b.Elapsed())/float64(work), "ns/unit")
}
