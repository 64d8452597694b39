package collector

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/traffic"
	"proxyhealth_exporter/internal/judge/verdict"
	kernel "proxyhealth_exporter/internal/read/kernel/conntrack"
	"proxyhealth_exporter/internal/read/kubeproxy"
	"proxyhealth_exporter/internal/show/report"
)

// fullCollector has a series of every metric.
func fullCollector() *Collector {
	r := &report.Report{NFAcct: []report.Accounted{{Object: "o", Family: "IPv4"}}}
	r.KubeProxy.Durations = []kubeproxy.SyncDuration{{Family: "IPv4", Kind: kubeproxy.KindAny}}
	r.KubeProxy.Failures = []kubeproxy.SyncFailures{{Family: "IPv4", Kind: kubeproxy.KindAny}}
	f := &r.Families[0]
	f.Ground, f.Tables, f.Sources, f.Conntrack = verdict.Overdue, []compare.TableSize{{}}, []report.Source{{Name: "api"}}, &kernel.Counts{}
	f.Mismatches = []*compare.Mismatch{{Diff: service.Diff{Reason: service.Unhooked}}}
	f.Overdue = f.Mismatches
	f.Traffic.Counted = true
	for i := range 5000 {
		f.Traffic.Silent = append(f.Traffic.Silent, traffic.Peer{Node: fmt.Sprint("node-", i)})
	}
	return New(func() *report.Report { return r }, true)
}

func TestEveryMetricIsDocumentedWithItsLabels(t *testing.T) {
	c := fullCollector()
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(c)
	gathered, err := registry.Gather()
	if err != nil {
		t.Fatal(err)
	}
	if len(gathered) != len(c.descs)+2 {
		t.Fatalf("the test's report yields %d of %d metrics", len(gathered), len(c.descs)+2)
	}
	exported := map[string][]string{}
	for _, family := range gathered {
		var labels []string
		for _, l := range family.GetMetric()[0].GetLabel() {
			if l.GetName() != familyLabel {
				labels = append(labels, l.GetName())
			}
		}
		exported[family.GetName()] = labels
	}

	text, err := os.ReadFile("../docs/metrics.md")
	if err != nil {
		t.Fatal(err)
	}
	documented := map[string][]string{}
	for _, row := range regexp.MustCompile("(?m)^\\| `(proxyhealth_\\w+)` \\|([^|]*)\\|").FindAllStringSubmatch(string(text), -1) {
		documented[row[1]] = slices.Sorted(slices.Values(regexp.MustCompile(`\w+`).FindAllString(row[2], -1)))
	}
	if diff := cmp.Diff(exported, documented); diff != "" {
		t.Errorf("docs/metrics.md (+) differs from what is exported (-):\n%s", diff)
	}
}

func TestMetricsFollowTheConventions(t *testing.T) {
	problems, err := testutil.CollectAndLint(fullCollector())
	if err != nil || len(problems) > 0 {
		t.Errorf("%v, %v", problems, err)
	}
}

func TestPeersAreNamedWithinBoundsAndNeverGuessed(t *testing.T) {
	// IPv6 has had no pass over conntrack.
	const want = `# HELP proxyhealth_silent_peers Nodes that left recent connections to several Services unanswered, and answered none.
# TYPE proxyhealth_silent_peers gauge
proxyhealth_silent_peers{ip_family="IPv4"} 5000
`
	must(t, testutil.CollectAndCompare(fullCollector(), strings.NewReader(want), "proxyhealth_silent_peers"))
	if n := testutil.CollectAndCount(fullCollector(), "proxyhealth_silent_peer_info"); n != 5 {
		t.Errorf("%d peers are named", n)
	}
}
