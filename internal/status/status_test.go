package status

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"testing"
	"time"

	"proxyhealth_exporter/internal/compare"
	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/report"
	"proxyhealth_exporter/internal/service"
	"proxyhealth_exporter/internal/source"
)

func staleReport(edit func(*report.Report, *compare.Mismatch)) *report.Report {
	now, healthy := time.Now(), true
	m := &compare.Mismatch{
		Frontend: service.Frontend{Addr: netip.MustParseAddr("fd00:96::1"), Port: 443, Protocol: inet.TCP},
		Owner:    service.Owner{Service: service.Name{Namespace: "shop", Name: "cart"}, PortName: "https"},
		Diff: service.Diff{
			Reason: service.StaleEndpoint, Want: service.Choice{Verdict: service.Reject},
			Got: &service.Outcome{Verdicts: service.Forward, Endpoints: []netip.AddrPort{netip.MustParseAddrPort("[fd00::9]:8443")}},
		},
		Since: now.Add(-14 * time.Minute), APIChanged: now.Add(-14 * time.Minute), OneChange: true,
	}
	r := &report.Report{Node: "node-17", At: now, StaleAfter: time.Minute}
	r.KubeProxy.Status, r.KubeProxy.Healthy = source.Status{Tried: true}, &healthy
	r.Families[inet.IPv4] = report.Family{Verdict: report.Verdict{State: report.Healthy}, Evidence: []report.Evidence{report.FromAPI}}
	edit(r, m)
	f := &r.Families[inet.IPv6]
	f.AsOf, f.Mismatches = now, []*compare.Mismatch{m}
	f.Verdict = StaleVerdict(f.Mismatches, nil)
	f.Lag = now.Sub(m.Since)
	return r
}

func get(t *testing.T, r *report.Report, target string) string {
	w := httptest.NewRecorder()
	Handler(func() *report.Report { return r }).ServeHTTP(w, httptest.NewRequestWithContext(t.Context(), http.MethodGet, target, nil))
	return w.Body.String()
}

func text(t *testing.T, r *report.Report) string {
	var b strings.Builder
	if err := WriteText(&b, r); err != nil {
		t.Fatal(err)
	}
	return b.String()
}

func TestTheFirstScreenAnswersThePage(t *testing.T) {
	r := staleReport(func(*report.Report, *compare.Mismatch) {})
	header, _, _ := strings.Cut(get(t, r, "/status"), "</header>")
	for _, want := range []string{
		"node-17: IPv6 has been stale for 14 min", "shop/cart:https (ClusterIP [fd00:96::1]:443/TCP) still sends to [fd00::9]:8443, removed at ",
		"IPv4 is correct", "kube-proxy reports healthy", "Restarting kube-proxy should fix this",
	} {
		if !strings.Contains(header, want) || !strings.Contains(text(t, r), want) {
			t.Errorf("%q is missing from the page's header, or from\n%s", want, text(t, r))
		}
	}
}

func TestWhenARestartWillNotHelp(t *testing.T) {
	for want, edit := range map[string]func(*report.Report, *compare.Mismatch){
		"will not fix this: another program's rule": func(_ *report.Report, m *compare.Mismatch) { m.Got.TakenBy = "chain X" },
		"will not fix this: it is not the one":      func(_ *report.Report, m *compare.Mismatch) { m.Reason = service.Shadowed },
		"its writes fail":                           func(r *report.Report, _ *compare.Mismatch) { r.Families[inet.IPv6].SyncsFailing = true },
		"--hostname-override": func(r *report.Report, _ *compare.Mismatch) {
			r.KubeProxy.Proxy.Config = &service.ProxyConfig{NodeName: "other"}
		},
	} {
		if got := text(t, staleReport(edit)); !strings.Contains(got, want) {
			t.Errorf("%q is missing from\n%s", want, got)
		}
	}
}

func TestTextFromTheKernelStaysText(t *testing.T) {
	const hostile = "<script>\x1b[2J\n\u202e"
	r := staleReport(func(r *report.Report, m *compare.Mismatch) {
		r.Node, m.PortName, m.Got.TakenBy = hostile, hostile, hostile
	})
	if page := get(t, r, "/status"); strings.Contains(page, "<script") || !strings.Contains(page, "&lt;script&gt;") {
		t.Errorf("the page does not escape it:\n%s", page)
	}
	if got := text(t, r); strings.ContainsAny(got, "\x1b\u202e") || !strings.Contains(got, `\x1b[2J\n`) {
		t.Errorf("the text does not escape it: %q", got)
	}
	var decoded struct{ Node string }
	if err := json.Unmarshal([]byte(get(t, r, "/status?format=json")), &decoded); err != nil || decoded.Node != hostile {
		t.Errorf("JSON gives %q, %v", decoded.Node, err)
	}
}

func TestAnObstacleIsPublicWithoutItsService(t *testing.T) {
	v := UntraceableVerdict(`a comparison in rule 1 of chain service-ULMVA6XW-top-secret/cart/tcp/, table kube-proxy (comment "top-secret/cart")`)
	if strings.Contains(v.Message, "secret") || !strings.Contains(v.Message, "rule 1 of chain service-ULMVA6XW") || !strings.Contains(v.Detail, "top-secret/cart") {
		t.Errorf("got %+v", v)
	}
}
