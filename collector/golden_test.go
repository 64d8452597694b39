package collector

import (
	"bytes"
	"flag"
	"os"
	"regexp"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/common/expfmt"

	"proxyhealth_exporter/internal/judge/verdict"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/read/capture"
	"proxyhealth_exporter/internal/show/report"
)

var update = flag.Bool("update", false, "write testdata/scrape.txt instead of comparing with it")

// TestGoldenScrape shows every series, with its value, for captured rules in which one IPv4 endpoint is wrong.
func TestGoldenScrape(t *testing.T) {
	const captures, golden = "../internal/lab/testdata/kube-proxy-1.36/", "testdata/scrape.txt"
	rules, err := os.ReadFile(captures + "ipv4.iptables")
	must(t, err)
	damaged := t.TempDir() + "/ipv4.iptables"
	must(t, os.WriteFile(damaged, regexp.MustCompile(`192.0.2.10:6443\n`).ReplaceAll(rules, []byte("192.0.2.66:6443\n")), 0o600))
	s, err := capture.Load(t.Context(), capture.Files{
		Rules: []string{damaged, captures + "ipv6.iptables"}, Objects: []string{captures + "objects.json"},
	})
	must(t, err)
	s.At = time.Unix(1_700_000_000, 0)
	r := report.New(s, verdict.NewJudge(verdict.Settings{StaleAfter: time.Minute}).Next(s, nil))
	c := New(func() *report.Report { return r }, true)
	c.ObserveProgramming(inet.IPv6, 1500*time.Millisecond)

	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(c)
	families, err := registry.Gather()
	must(t, err)
	var got bytes.Buffer
	for _, family := range families {
		_, err := expfmt.MetricFamilyToText(&got, family)
		must(t, err)
	}
	if *update {
		must(t, os.WriteFile(golden, got.Bytes(), 0o644))
	}
	want, err := os.ReadFile(golden)
	must(t, err)
	if diff := cmp.Diff(string(want), got.String()); diff != "" {
		t.Errorf("the scrape (+) differs from %s (-); if that is meant, run the test with -update:\n%s", golden, diff)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
