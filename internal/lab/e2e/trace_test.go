package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// traced is one entry in the output of trace --output=json.
type traced struct {
	Family            string `json:"ip_family"`
	From, To, Service string
	Correct           *bool
	Reason            string
	Description       string
	Steps, Undecided  []tracedStep
	Outcomes          []tracedOutcome
}

type tracedStep struct {
	Backend, Table, Chain, Rule, Element, Action, Assumed string
	Position                                              int
	Reply, Wrong                                          bool
}

type tracedOutcome struct {
	Verdict            string
	Endpoint           netip.AddrPort
	Masquerade, Wanted bool
	Share              float64
	BlockedBy          string `json:"blocked_by"`
	Steps              []int
	SeenAs             netip.Addr `json:"seen_as"`
	Recent             *recent    `json:"recent_connections"`
	OfClient           *recent    `json:"recent_connections_of_client"`
}

// trace runs the command on the node, requires an exit code, and returns what it printed.
func (n *node) trace(t *testing.T, code int, args ...string) string {
	t.Helper()
	cmd := n.Command(lab.ExporterBinary(t), slices.Concat(
		[]string{"trace", "--settle=0s", "--node-name=" + lab.NodeName, "--kubeconfig=" + n.exporter.Kubeconfig},
		args)...)
	var out []byte
	err := n.Do(func() (err error) { out, err = cmd.CombinedOutput(); return err })
	if exit := (*exec.ExitError)(nil); err != nil && !errors.As(err, &exit) {
		t.Fatal(err)
	}
	if cmd.ProcessState.ExitCode() != code {
		t.Fatalf("trace %v exits %d, want %d:\n%s", args, cmd.ProcessState.ExitCode(), code, out)
	}
	return string(out)
}

func (n *node) traces(t *testing.T, code int, args ...string) []traced {
	t.Helper()
	var out struct{ Traces []traced }
	must(t, json.Unmarshal([]byte(n.trace(t, code, append(args, "--output=json")...)), &out))
	if len(out.Traces) == 0 {
		t.Fatalf("trace %v gives no traces", args)
	}
	return out.Traces
}

// applyTraced makes Services with one UDP port, so that a connection is one packet and its reply.
func applyTraced(t *testing.T, c *lab.Cluster) {
	for name, remote := range map[string][]int{"spread": {0, 1}, "edge": {2}, "sticky": {3}, "local": {4}, "empty": {}} {
		svc := lab.Service(name)
		svc.Spec.Ports[0].Protocol = corev1.ProtocolUDP
		switch name {
		case "edge":
			svc.Spec.Type, svc.Spec.ExternalTrafficPolicy = corev1.ServiceTypeNodePort,
				corev1.ServiceExternalTrafficPolicyLocal
		case "sticky":
			svc.Spec.SessionAffinity = corev1.ServiceAffinityClientIP
		case "local":
			svc.Spec.InternalTrafficPolicy = new(corev1.ServiceInternalTrafficPolicyLocal)
		}
		for _, f := range inet.Families() {
			slice := lab.Slice(name, f, remote...)
			if name == "spread" || name == "edge" {
				lab.WithLocal(slice, lab.LocalIP(f, 0))
			}
			slice.Ports[0].Protocol = new(corev1.ProtocolUDP)
			c.Apply(t, slice)
		}
		c.Apply(t, svc)
	}
}

func TestTrace(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	applyTraced(t, c)
	nodes := startWiredNodes(t, c, everyBackend(lab.ProxyOptions{}), lab.ExporterOptions{})
	nodes.settle(t)
	nodePort := lab.Service("edge")
	must(t, c.Request("GET", "/api/v1/namespaces/default/services/edge", nil, nodePort))
	tests := map[string]func(*testing.T){}
	for _, n := range nodes {
		tests[string(n.backend)] = func(t *testing.T) {
			n.exporter.Kill() // its own traffic would add to the counters
			var all []traced
			for name, why := range map[string]string{
				"spread": "every ready endpoint is used",
				"edge":   "externalTrafficPolicy: Local, so only the endpoints on this node are used",
				"sticky": "with affinity for 3 h",
				"local":  "dropped: internalTrafficPolicy: Local, and no endpoint is on this node",
				"empty":  "rejected: the Service has no ready endpoint",
			} {
				traces := n.traces(t, 0, "--to=default/"+name)
				if !slices.ContainsFunc(traces, func(tr traced) bool { return strings.Contains(tr.Description, why) }) {
					t.Errorf("no trace of %s says %q: %+v", name, why, traces)
				}
				all = append(all, traces...)
			}
			for _, f := range inet.Families() {
				all = append(all, n.traces(t, 0, "--to="+n.Frontend(t, "spread", f).String(),
					"--from="+lab.LocalIP(f, 0).String())...)
			}
			if n.backend != lab.NFTables { // iptables mode serves a NodePort on addresses that the verdict doesn't list
				port := uint16(nodePort.Spec.Ports[0].NodePort)
				all = append(all, n.traces(t, 0, "--to="+netip.AddrPortFrom(inet.Localhost(), port).String(),
					"--protocol=udp")...)
				all = append(all, n.traces(t, 0, "--to="+netip.AddrPortFrom(lab.PodIP(inet.IPv6).Prev(), port).String(),
					"--from=pod")...)
			}
			requireSameTraceFromSnapshot(t, n)
			n.proxy.Kill()
			agreeWithKernel(t, n, all)
			traceDamage(t, n)
		}
	}
	together(t, tests)
}

func requireSameTraceFromSnapshot(t *testing.T, n *node) {
	file := filepath.Join(t.TempDir(), "node.tar.gz")
	n.Run(t, lab.ExporterBinary(t), "snapshot", "--file="+file, "--node-name="+lab.NodeName,
		"--kubeconfig="+n.exporter.Kubeconfig)
	live, _, _ := strings.Cut(n.trace(t, 0, "--to=default/edge"), "Note: ")
	if saved, _, _ := strings.Cut(n.trace(t, 0, "--to=default/edge", "--snapshot="+file), "Note: "); saved != live {
		t.Errorf("the snapshot gives\n%s\nand the node\n%s", saved, live)
	}
}

// wrongStep returns the one step that a trace blames.
func wrongStep(t *testing.T, tr traced) tracedStep {
	t.Helper()
	wrong := slices.DeleteFunc(slices.Clone(tr.Steps), func(s tracedStep) bool { return !s.Wrong })
	if len(wrong) != 1 || tr.Correct == nil || *tr.Correct {
		t.Fatalf("want one wrong step in %+v", tr)
	}
	return wrong[0]
}

// traceDamage checks that the trace points at the very rule that was put in the way.
func traceDamage(t *testing.T, n *node) {
	f := inet.IPv6
	sticky, intruder := n.Frontend(t, "sticky", f), endpoint(f, 99)
	n.damage(t, f,
		fmt.Sprintf(`insert rule TABLE services ip6 daddr %v udp dport 80 dnat to %v comment "<b>"`, sticky.Addr(),
			intruder),
		fmt.Sprintf("-I KUBE-SERVICES -d %v -p udp --dport 80 -j DNAT --to-destination %v", sticky.Addr(), intruder))
	tr := n.traces(t, 1, "--to="+sticky.String(), "--from=pod")[0]
	if s, o := wrongStep(t, tr), tr.Outcomes[0]; !strings.Contains(s.Rule, intruder.String()) || o.Wanted ||
		o.Endpoint != intruder ||
		math.Abs(o.Share-1) > 1e-6 || tr.Reason != "stale_endpoint" || tr.Service != "default/sticky" {
		t.Errorf("an endpoint too many: %+v", tr)
	}

	// Another program's drop, in another backend than kube-proxy's, and with a comment that would clear the screen.
	f = inet.IPv4
	other := map[bool]lab.Backend{true: lab.IPTablesNFT, false: lab.IPTablesLegacy}[n.backend == lab.IPTablesLegacy]
	must(t, n.writeTo(other, f, "*filter\n-I FORWARD -p udp -m comment --comment \"\x1b[2J\" -j DROP\nCOMMIT\n"))
	sticky = n.Frontend(t, "sticky", f)
	if got := n.Call(t, lab.Connection{From: n.Pod, Protocol: inet.UDP, To: sticky}); got.Fate != lab.Lost {
		t.Fatalf("the connection is %v", got)
	}
	text := n.trace(t, 1, "--to="+sticky.String())
	for _, phrase := range []string{
		"BLOCKED", "From the node (" + lab.NodeIP(f).String() + "): correct",
		"in " + string(other) + "-save -t filter:",
		`-A FORWARD -p udp -m comment --comment "\x1b[2J" -j DROP`, "IT GOES WRONG HERE",
	} {
		if !strings.Contains(text, phrase) {
			t.Errorf("the trace lacks %q:\n%s", phrase, text)
		}
	}
}

// checkTrace follows the connection that shows a fault first. The trace must agree with the verdict on what is wrong,
// and point at a step unless the fault is in a setting or in another ruleset.
func (fault fault) checkTrace(t *testing.T, n *node, f inet.Family) {
	t.Helper()
	s := fault.symptoms[0]
	if s.kind == toHealthCheck || fault.reason+fault.cause == "" {
		return
	}
	from := strings.Replace(string(s.origin), string(fromEndpoint), string(fromPod), 1)
	args := []string{"--to=default/" + s.service, "--from=" + from}
	hasStep := fault.cause == "firewall" || fault.cause == "no_route" || fault.cause == "" && fault.reason != "shadowed"
	if !slices.ContainsFunc(n.traces(t, 1, args...), func(tr traced) bool {
		blocked := slices.ContainsFunc(tr.Outcomes, func(o tracedOutcome) bool { return o.BlockedBy == fault.cause })
		blames := slices.ContainsFunc(tr.Steps, func(s tracedStep) bool { return s.Wrong })
		return tr.Family == f.String() && tr.Reason == fault.reason && blocked && blames == hasStep
	}) {
		t.Errorf("the trace doesn't show the fault:\n%s", n.trace(t, 1, args...))
	}
}
