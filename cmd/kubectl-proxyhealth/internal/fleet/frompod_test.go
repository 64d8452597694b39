package fleet

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"unicode"

	corev1 "k8s.io/api/core/v1"

	"proxyhealth_exporter/internal/show/terminal"
)

// These test how the nodes' answers are joined. internal/lab/shiptest holds the command to real connections.

func clientPod() *corev1.Pod {
	pod := &corev1.Pod{Spec: corev1.PodSpec{NodeName: "near"}}
	pod.Namespace, pod.Name, pod.Status.PodIPs = "shop", "web-1", []corev1.PodIP{{IP: "10.0.0.1"}, {IP: "fd00::1"}}
	return pod
}

// traceOf is a node's answer, with one trace.
func traceOf(correct string, branches ...string) string {
	return fmt.Sprintf(`{"node": "n", "traces": [{"ip_family": "IPv4", "from": "10.0.0.1", "to": "10.96.0.1:80/TCP",
		"kind": "ClusterIP", "correct": %s, "description": "so it is\u001b[2J", "steps": [{"rule": "the rule", "wrong": true}],
		"outcomes": [%s]}]}`, correct, strings.Join(branches, ","))
}

func branchTo(node string, number, unanswered int) string {
	return fmt.Sprintf(`{"verdict": "forward", "endpoint": "10.0.1.%d:80", "node": %q, "seen_as": "10.0.0.1",
		"recent_connections": {"unanswered": %d}}`, number, node, unanswered)
}

// traceAmong traces among nodes with fixed answers, of a Service that has IPv4 alone. It lists the endpoints that were followed.
func traceAmong(t *testing.T, nodes map[string]string) (_ *PodTrace, followed []string, _ error) {
	var mu sync.Mutex
	trace := func(_ context.Context, node string, conn Connection) (said *traced, _ error) {
		mu.Lock()
		defer mu.Unlock()
		switch {
		case nodes[node] == "":
			return nil, errNoExporter
		case conn.From == "fd00::1":
			return nil, errors.New(terminal.NoRulesFor + "shop/cart in IPv6")
		case node != "near":
			followed = append(followed, conn.To)
		}
		err := json.Unmarshal([]byte(nodes[node]), &said)
		return said, err
	}
	result, err := traceFromPod(t.Context(), trace, clientPod(), Connection{To: "shop/cart"})
	slices.Sort(followed)
	return result, followed, err
}

func TestOneConclusionFromBothNodes(t *testing.T) {
	quiet, deaf := branchTo("far", 1, 0), branchTo("far", 1, 3)
	many := []string{quiet, branchTo("far", 2, 0), branchTo("far", 3, 0), branchTo("far", 4, 0), branchTo("far", 5, 0)}
	const blocked = `{"verdict": "drop", "blocked_by": "firewall", "endpoint": "10.0.1.2:80", "steps": [7]}`
	for _, tc := range []struct {
		near, far string
		want      Result
		code      int
		says      string
	}{
		{traceOf("true", quiet), traceOf("true"), Passes, 0, "No recent connection shows"},
		{traceOf("true", many...), traceOf("true"), Passes, 0, "the 4 endpoints that were followed. No recent connection shows"},
		{traceOf("true", deaf), traceOf("true"), Unanswered, 1, "3 of 3 recent connections from other clients on near"},
		{traceOf("true", deaf), traceOf("false"), StoppedAtEndpoint, 1, "the rule"},
		{traceOf("true", quiet), traceOf("null"), CantTell, 2, "can't tell on far"},
		{traceOf("true", quiet), "", CantTell, 2, "no exporter"},
		{traceOf("true", deaf), "", Unanswered, 1, "no exporter"},
		{traceOf("null", quiet), traceOf("true"), CantTell, 2, "can't tell on near"},
		{traceOf("null", quiet), traceOf("false"), StoppedAtEndpoint, 1, "the rule"},
		{traceOf("null", blocked), "", CantTell, 2, "can't tell on near"},
		{traceOf("false", quiet, blocked), traceOf("true"), StoppedAtClient, 1, "is stopped on near"},
		{traceOf("false", quiet), traceOf("true"), StoppedAtClient, 1, "goes wrong on near"},
		{traceOf("true", `{"verdict": "reject", "steps": [7]}`), "", StoppedAtClient, 1, "is stopped on near"},
		{traceOf("true", branchTo("", 1, 2)), "", Unanswered, 1, "on no node"},
		{traceOf("true", branchTo("near", 1, 2)), "", Unanswered, 1, "look at the pod"},
		{traceOf("true", strings.Replace(quiet, "seen_as", "x", 1)), traceOf("true"), CantTell, 2, "which address"},
	} {
		got, _, err := traceAmong(t, map[string]string{"near": tc.near, "far": tc.far})
		must(t, err)
		var out strings.Builder
		must(t, got.WriteText(&out))
		_, conclusion, _ := strings.Cut(out.String(), "Conclusion: ")
		isRaw := strings.ContainsFunc(out.String(), func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) })
		if got.Result != tc.want || got.ExitCode() != tc.code || !strings.Contains(conclusion, tc.says) || isRaw {
			t.Errorf("got %s and\n%s\nwant %s, %d and %q", got.Result, &out, tc.want, tc.code, tc.says)
		}
	}
}

func TestAFewEndpointsAreFollowed(t *testing.T) {
	passes := traceOf("true")
	got, followed, err := traceAmong(t, map[string]string{"a": passes, "b": passes, "c": passes, "near": traceOf("true",
		branchTo("a", 1, 0), branchTo("a", 2, 0), branchTo("b", 3, 0), branchTo("b", 4, 0), branchTo("c", 5, 0),
		branchTo("a", 6, 1), branchTo("a", 7, 9))})
	must(t, err)
	same(t, []string{"10.0.1.3:80/TCP", "10.0.1.5:80/TCP", "10.0.1.6:80/TCP", "10.0.1.7:80/TCP"}, followed)
	same(t, "10.0.1.7:80 3", fmt.Sprint(got.Paths[0].Endpoint, " ", got.Skipped))
}

func TestWhatCannotBeTraced(t *testing.T) {
	for near, want := range map[string]string{
		"": "no exporter", strings.Replace(traceOf("true"), `"node": "n",`, "", 1): "too old",
	} {
		if _, _, err := traceAmong(t, map[string]string{"near": near}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	for want, change := range map[string]func(*corev1.Pod){
		"[fd00::1] <nil>": func(*corev1.Pod) {},
		"[node] <nil>":    func(p *corev1.Pod) { p.Spec.HostNetwork = true },
		"has ended":       func(p *corev1.Pod) { p.Status.Phase = corev1.PodSucceeded },
		"no address yet":  func(p *corev1.Pod) { p.Status.PodIPs = nil },
		"in the family":   func(p *corev1.Pod) { p.Status.PodIPs = p.Status.PodIPs[:1] },
	} {
		pod := clientPod()
		change(pod)
		if got := fmt.Sprint(sourcesOf(pod, "[fd00::a]:53/UDP")); !strings.Contains(got, want) {
			t.Errorf("got %s, want %q", got, want)
		}
	}
}
