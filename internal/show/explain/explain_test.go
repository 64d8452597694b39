package explain

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/trace"
	"proxyhealth_exporter/internal/judge/verdict"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/network"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/node/snapshot"
	"proxyhealth_exporter/internal/read/kubeproxy"
	"proxyhealth_exporter/internal/read/source"
	"proxyhealth_exporter/internal/show/report"
	"proxyhealth_exporter/internal/show/terminal"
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
		Behind: true, Since: now.Add(-14 * time.Minute), APIChanged: now.Add(-14 * time.Minute), OneChange: true,
	}
	r := &report.Report{Node: "node-17", At: now, StaleAfter: time.Minute}
	r.KubeProxy.Status, r.KubeProxy.Healthy = source.Status{Tried: true}, &healthy
	r.Families[inet.IPv4].Verdict = verdict.Verdict{Ground: verdict.NoneOverdue, Evidence: []verdict.Evidence{verdict.FromAPI}}
	edit(r, m)
	f := &r.Families[inet.IPv6]
	f.AsOf, f.Mismatches = now, []*compare.Mismatch{m}
	f.IPFamily, f.Judged = inet.IPv6, dataplane.BackendLegacy
	f.Ground, f.Wrong, f.Reasons = verdict.Overdue, f.Mismatches, []service.Reason{m.Reason}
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
		"node-17", "IPv6 is wrong for shop/cart: kube-proxy has not written what the API changed, since ",
		"IPv4 is correct", "kube-proxy reports healthy", "Restarting kube-proxy should fix this",
	} {
		if !strings.Contains(header, want) || !strings.Contains(text(t, r), want) {
			t.Errorf("%q is missing from the page's header, or from\n%s", want, text(t, r))
		}
	}
}

// The kubectl plugin has only the JSON.
func TestTheJSONGivesTheSameText(t *testing.T) {
	r := staleReport(func(*report.Report, *compare.Mismatch) {})
	r.Notes = []string{"a note"}
	v4, v6 := &r.Families[inet.IPv4], &r.Families[inet.IPv6]
	v4.Totals = compare.Totals{PortsExpected: 1, PortsProgrammed: 2, EndpointsExpected: 3, EndpointsProgrammed: 4}
	v4.HintsIgnored, v4.Blocks = 1, []compare.Block{{Block: service.Block{Cause: service.CauseForwardingOff}}}
	v6.Mismatches = slices.Repeat(v6.Mismatches, terminal.MaxListed+2)
	var status terminal.Status
	if err := json.Unmarshal([]byte(get(t, r, "/status?format=json")), &status); err != nil {
		t.Fatal(err)
	}
	var p terminal.Printer
	p.Status(&status)
	if want := text(t, r); p.String() != want {
		t.Errorf("got\n%s\nwant\n%s", &p, want)
	}
}

func TestWhenARestartWillNotHelp(t *testing.T) {
	for want, edit := range map[string]func(*report.Report, *compare.Mismatch){
		"will not fix this: another program's rule": func(_ *report.Report, m *compare.Mismatch) {
			m.ForeignRule.Chain = "X"
		},
		"will not fix this: both iptables-legacy and iptables-nft": func(_ *report.Report, m *compare.Mismatch) {
			m.Reason, m.Leftover = service.Shadowed, dataplane.BackendIPTNFT
		},
		"its writes fail": func(r *report.Report, _ *compare.Mismatch) {
			r.KubeProxy.Families[inet.IPv6] = &kubeproxy.Signals{LastQueued: r.At, Failures: 1}
		},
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
		r.Node, m.PortName, m.ForeignRule.Chain = hostile, hostile, hostile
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

func TestPublicMessagesNameNoService(t *testing.T) {
	const chain = "service-ULMVA6XW-top-secret/cart/tcp/"
	obstacle := &service.Obstacle{
		What: "a lookup in set my-top-secret/cart", Rule: ruleset.RuleRef{Chain: chain, Position: 1}, Comment: "top-secret/cart",
	}
	for ground := verdict.Starting; ground <= verdict.NothingServed; ground++ {
		r := staleReport(func(_ *report.Report, m *compare.Mismatch) { m.Service.Namespace = "top-secret" })
		r.Host, r.Saved = &network.Host{}, &snapshot.Saved{Partial: inet.PerFamily[string]{"", "partial"}}
		f := &r.Families[inet.IPv6]
		f.Ground, f.Obstacle, f.Fault, f.Err = ground, obstacle, &compare.Fault{}, errors.New("read "+chain)
		if got := Message(r, f); got == "" || strings.Contains(got, "secret") {
			t.Errorf("ground %d has the message %q", ground, got)
		}
		if f.Wrong = nil; !strings.Contains(Detail(r, f), "top-secret/cart") {
			t.Errorf("ground %d has the detail %q", ground, Detail(r, f))
		}
	}
}

func TestThePageGroupsThousandsOfMismatches(t *testing.T) {
	r := staleReport(func(*report.Report, *compare.Mismatch) {})
	f := &r.Families[inet.IPv6]
	for i := range 9999 {
		m := *f.Mismatches[0]
		m.Service.Name, m.Frontend.Port = fmt.Sprint("app-", i%5000), uint16(i)
		f.Mismatches = append(f.Mismatches, &m)
	}
	f.Wrong = f.Mismatches
	for target, wants := range map[string][]string{
		"/status":                    {"5001 Services wrong", "(and 1 more frontend)", "And 4901 more", "<details>", `<a href="#stale_endpoint">`, `id="stale_endpoint"`},
		"/status?find=Shop/app-4999": {"5001 Services wrong", "<details open>", "shop/app-4999:https"},
		"/status?find=absent":        {"No Service that is listed"},
	} {
		page := get(t, r, target)
		for _, want := range wants {
			if !strings.Contains(page, want) || len(page) > 32<<10 {
				t.Errorf("%s has %d bytes, in which %q is wanted", target, len(page), want)
			}
		}
	}
}

func TestTheHeadlineClaimsNoMoreThanIsKnown(t *testing.T) {
	unhooked := func(hook ruleset.Hook) *compare.Fault {
		return &compare.Fault{Fault: trace.Fault{Reason: service.Unhooked, Hook: hook, Chain: "services"}}
	}
	for want, tc := range map[string]struct {
		fault      *compare.Fault
		forwards   bool
		programmed int
	}{
		"No IPv6 Service works: ":                     {nil, false, 0},
		"No IPv6 Service works at its ClusterIP: ":    {nil, true, 0},
		"No IPv6 Service works for the node itself: ": {unhooked(ruleset.Output), true, 9},
		"No IPv6 Service works for pods: ":            {unhooked(ruleset.Prerouting), true, 9},
		"IPv6 is wrong for shop/cart: ":               {nil, true, 8},
	} {
		r := staleReport(func(*report.Report, *compare.Mismatch) {})
		f := &r.Families[inet.IPv6]
		f.Fault, f.Forwards, f.EndpointsProgrammed, f.EndpointsExpected = tc.fault, tc.forwards, tc.programmed, 9
		if got := text(t, r); !strings.HasPrefix(got, "node-17: "+want) {
			t.Errorf("want %q first, got\n%s", want, got)
		}
		f.Wrong[0].Reason, f.Wrong[0].ForeignRule.Chain = service.WrongVerdict, "MESH"
		if got := text(t, r); strings.Contains(got, "Service works") {
			t.Errorf("another program takes the traffic, and may serve it:\n%s", got)
		}
	}
}

func TestEveryReasonHasARunbook(t *testing.T) {
	var want, got []string
	for _, reason := range service.Reasons() {
		if want = append(want, string(reason)); reasonTexts()[reason] == "" {
			t.Errorf("%s has no words", reason)
		}
	}
	want = append(want, namesOf(service.Causes())...)
	for _, w := range report.Warnings() {
		want = append(want, string(w))
	}
	for _, b := range runbooks() {
		if got = append(got, b.Name); len(b.Paragraphs) != 2 || strings.Contains(b.Paragraphs[0], "](") {
			t.Errorf("want a meaning and a step, in plain text: %q", b)
		}
	}
	slices.Sort(want)
	if slices.Sort(got); !slices.Equal(got, slices.Compact(want)) {
		t.Errorf("docs/reasons.md has\n%v, want\n%v", got, want)
	}
}
