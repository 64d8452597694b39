package follow

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/verdict"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/read/capture"
	"proxyhealth_exporter/internal/show/report"
)

// The tests edit a real kube-proxy's rules and objects. default/web has a ClusterIP, a NodePort and two endpoints,
// of which 10.244.0.6 is on this node.
const (
	web            = "10.96.132.51:80"
	remoteEndpoint = "KUBE-SEP-A5VCZYUYI6CCYELE"
	firstFilter    = "-A INPUT -j KUBE-FIREWALL\n"
)

// edit replaces each old text with its new one.
type edit []string

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func (e edit) file(t *testing.T, name string) []string {
	text := string(must(os.ReadFile("../../lab/testdata/pasted/" + name)))
	edited := strings.NewReplacer(e...).Replace(text)
	if len(e) > 0 && edited == text {
		t.Fatalf("%s has none of %q", name, e)
	}
	path := filepath.Join(t.TempDir(), name)
	must(0, os.WriteFile(path, []byte(edited), 0o600))
	return []string{path}
}

func traces(t *testing.T, files capture.Files, settings verdict.Settings, to, from string) *Traces {
	s, judge := must(capture.Load(t.Context(), files)), verdict.NewJudge(settings)
	n := Node{
		Report: report.New(s, judge.Next(s, nil)), Judge: judge, API: s.API,
		Others: &netfilter.Plain{OnDemand: s.Saved.OnDemand, ReadIPSet: s.Saved.IPSet},
	}
	var client *service.Client
	if from != "" {
		client = new(must(service.ParseClient(from)))
	}
	return Target(n, must(service.ParseTarget(to)), client)
}

func filesWith(t *testing.T, rules, objects edit) capture.Files {
	return capture.Files{Rules: rules.file(t, "good.iptables"), Objects: objects.file(t, "objects.json")}
}

// blamed lists the chain and position at which each wrong branch goes wrong.
func blamed(trace *Trace) (all string) {
	for _, end := range trace.Ends {
		if i := trace.FaultyStep(end); i != NoStep && !trace.Wanted(end) {
			all += fmt.Sprintf("%s:%d ", trace.Steps[i].Rule.Chain, trace.Steps[i].Rule.Position)
		}
	}
	return strings.TrimSpace(all)
}

func TestOneConnection(t *testing.T) {
	inFilter := func(rule string) edit { return edit{firstFilter, firstFilter + rule + "\n"} }
	const policy = "-A FORWARD -s 10.244.0.9/32 -d 10.244.1.5/32 -j DROP"
	for name, tc := range map[string]struct {
		rules, objects edit
		to, from       string
		result         Result
		why            WhyUnknown
		ground         Ground
		blamed         string
	}{
		"right":                    {to: web, from: "10.244.0.9", ground: ReadyEndpoints},
		"straight to an endpoint":  {to: "10.244.1.5:8080", from: "10.244.0.9", ground: NotStopped},
		"only terminating ones":    {to: web, from: "10.244.0.9", ground: TerminatingEndpoints, objects: edit{`"ready": true}, "nodeName"`, `"ready": false, "serving": true, "terminating": true}, "nodeName"`}},
		"a DNAT to the wrong pod":  {to: web, from: "10.244.0.9", result: Wrong, blamed: remoteEndpoint + ":2", rules: edit{"destination 10.244.1.5", "destination 10.244.1.99"}},
		"a policy for this client": {to: web, from: "10.244.0.9", result: Blocked, ground: ReadyEndpoints, blamed: "FORWARD:1", rules: inFilter(policy)},
		"a policy for another":     {to: web, from: "10.244.0.8", ground: ReadyEndpoints, rules: inFilter(policy)},
		"a queue":                  {to: web, from: "10.244.0.9", result: Unknown, why: Undecided, rules: inFilter("-A FORWARD -j NFQUEUE --queue-num 1")},
		"no Service's address":     {to: "10.96.9.9:80", from: "10.244.0.9", result: Unknown, why: NoService},
	} {
		got := traces(t, filesWith(t, tc.rules, tc.objects), verdict.Settings{}, tc.to, tc.from).Frontends[0][0]
		if got.Result != tc.result || got.WhyUnknown != tc.why || got.Why.Ground != tc.ground || blamed(got) != tc.blamed {
			t.Errorf("%s: result %d, unknown for %d, on the ground %d, blaming %q", name, got.Result, got.WhyUnknown, got.Why.Ground, blamed(got))
		}
	}
}

func TestNothingIsCalledRightWithoutEvidence(t *testing.T) {
	ignored := verdict.Settings{Ignored: []service.Name{{Namespace: "default", Name: "web"}}}
	for want, got := range map[WhyUnknown]*Traces{
		NoAPI:         traces(t, capture.Files{Rules: edit{}.file(t, "good.iptables")}, verdict.Settings{}, web, "pod"),
		Ignored:       traces(t, filesWith(t, nil, nil), ignored, web, "pod"),
		Untraceable:   traces(t, filesWith(t, edit{"-m statistic", "-m time --weekdays Mon -m statistic"}, nil), verdict.Settings{}, web, "pod"),
		FamilyUnknown: traces(t, capture.Files{Rules: edit{}.file(t, "ipvs-node.iptables"), Objects: edit{}.file(t, "objects.json")}, verdict.Settings{}, web, "pod"),
	} {
		if why := got.Frontends[0][0].WhyUnknown; got.Worst() != Unknown || why != want {
			t.Errorf("result %d, unknown for %d, want %d", got.Worst(), why, want)
		}
	}
}

func TestAClosedDoorToTheOutsideCountsOnlyWhenAskedAbout(t *testing.T) {
	files := filesWith(t, edit{firstFilter, firstFilter + "-A FORWARD -m conntrack --ctstate NEW ! -s 10.244.0.0/14 -j DROP\n"}, nil)
	for from, want := range map[string]Result{"": Right, "outside": Blocked} {
		if got := traces(t, files, verdict.Settings{}, web, from).Worst(); got != want {
			t.Errorf("from %q the result is %d, want %d", from, got, want)
		}
	}
}

func TestMissingMasqueradingGetsAStepOfItsOwn(t *testing.T) {
	files := capture.Files{Rules: edit{}.file(t, "no-masquerade.iptables"), Objects: edit{}.file(t, "objects.json")}
	got := traces(t, files, verdict.Settings{}, "192.0.2.10:31635", "outside").Frontends[0][0]
	if got.Result != Wrong || got.Diff.Reason != service.Masquerade || len(got.Ends) != 2 {
		t.Fatalf("result %d for %q, with %d ends", got.Result, got.Diff.Reason, len(got.Ends))
	}
	for _, end := range got.Ends {
		if i := got.FaultyStep(end); i == NoStep || !IsGap(got.Steps[i]) {
			t.Errorf("the branch to %v blames step %d", end.Endpoint, i)
		}
	}
}

func TestATargetByNameHasItsClusterIPFirst(t *testing.T) {
	got := traces(t, filesWith(t, nil, nil), verdict.Settings{}, "default/web", "").Frontends
	if len(got) < 2 || got[0][0].Kind != service.ClusterIP || got[1][0].Kind != service.NodePort || len(got[0]) != 3 {
		t.Errorf("got %d frontends", len(got))
	}
}
