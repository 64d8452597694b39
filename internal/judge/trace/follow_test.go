package trace

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
)

func TestFollow(t *testing.T) {
	const toNear = "PREROUTING 1, KUBE-SERVICES 4, KUBE-SVC-NEAR 2, "
	cases := []struct {
		name, edits, to, source string
		want                    []string
	}{
		{name: "a pod", to: "10.96.0.3:80", want: []string{
			"1.00 to 10.244.1.6:8080: " + toNear + "KUBE-SEP-NEAR 2, FORWARD 1, FORWARD 2, FORWARD 3, " +
				"POSTROUTING 1, KUBE-POSTROUTING 1, FORWARD 1, KUBE-FORWARD 3",
		}},
		{name: "a hairpin", edits: "-D FORWARD", to: "10.96.0.3:80", source: "10.244.1.6", want: []string{
			"1.00 to 10.244.1.6:8080 masqueraded: " + toNear + "KUBE-SEP-NEAR 1, KUBE-MARK-MASQ 1, KUBE-SEP-NEAR 2, " +
				"POSTROUTING 1, KUBE-POSTROUTING 2, KUBE-POSTROUTING 3",
		}},
		{
			name: "policy for one endpoint", to: "10.96.0.2:80",
			edits: "-D (FORWARD|POSTROUTING)\nfilter -A FORWARD -d 10.244.2.5/32 -j DROP\nfilter -A FORWARD -m time -j DROP",
			want: []string{
				"0.50 to 10.244.1.5:8080: PREROUTING 1, KUBE-SERVICES 2, KUBE-SVC-WEB 2, KUBE-SEP-HERE 2, FORWARD 2?, FORWARD 2?, FORWARD 2?",
				"0.50 to 10.244.2.5:8080 blocked: PREROUTING 1, KUBE-SERVICES 2, KUBE-SVC-WEB 3, KUBE-SEP-THERE 2, FORWARD 1",
				"0.50 to 10.244.1.5:8080 blocked: PREROUTING 1, KUBE-SERVICES 2, KUBE-SVC-WEB 2, KUBE-SEP-HERE 2, FORWARD 2",
			},
		},
	}
	for _, c := range cases {
		n := newNode(t, dataplane.BackendLegacy)
		n.edit(c.edits)
		source, _ := netip.ParseAddr(c.source)
		path := n.tracer().Follow(Connection{To: frontend(c.to), From: service.FromPod, Source: source})
		var got []string
		for _, end := range path.Ends {
			var steps []string
			for _, i := range end.Steps {
				s := path.Steps[i]
				steps = append(
					steps, fmt.Sprint(s.Rule.Chain, " ", s.Rule.Position, map[bool]string{true: "?"}[s.Skipped]))
			}
			traits := map[bool]string{true: " masqueraded"}[end.Masquerade] + map[bool]string{true: " blocked"}[end.Block != nil]
			got = append(
				got, fmt.Sprintf("%.2f to %v%s: %s", end.Share, end.Endpoint, traits, strings.Join(steps, ", ")))
		}
		if got, want := strings.Join(got, "\n"), strings.Join(c.want, "\n"); got != want {
			t.Errorf("%s:\n%s\nwant:\n%s", c.name, got, want)
		}
	}
}

func TestFollowGetsThroughEveryEndpointBesideALongFirewall(t *testing.T) {
	const endpoints, pods = 5000, 1000
	n := newNode(t, dataplane.BackendLegacy)
	n.routePods()
	n.text = largeService(endpoints) + "*filter\n:FORWARD ACCEPT [0:0]\n"
	for i := range pods {
		n.text += fmt.Sprintf("-A FORWARD -i cali%d -j DROP\n-A FORWARD -d 10.200.%d.%d/32 -j DROP\n", i, i/250, i%250)
	}
	n.text += "COMMIT\n"
	path := n.tracer().Follow(Connection{To: frontend("10.96.0.1:80"), From: service.FromPod})
	if len(path.Ends) != endpoints || len(path.Undecided) > 0 {
		t.Errorf("%d ends, and %d undecided steps", len(path.Ends), len(path.Undecided))
	}
}

func TestLastRulesNameAnEmptiedChain(t *testing.T) {
	n := newNode(t, dataplane.BackendLegacy)
	n.edit("-D KUBE-SEP-HERE")
	var got strings.Builder
	for _, rule := range n.tracer().LastRules(frontend("10.96.0.2:80"), service.FromPod) {
		got.WriteString(place(rule))
	}
	if want := " at nat KUBE-SEP-HERE 0 at nat KUBE-SEP-THERE 2"; got.String() != want {
		t.Errorf("got%s, want%s", &got, want)
	}
}
