package fleet

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"proxyhealth_exporter/internal/show/terminal"
)

func same[T any](t *testing.T, want, got T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("(-want +got)\n%s", diff)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestHowToRunAPodsExporter(t *testing.T) {
	for container, want := range map[string]string{
		``: "/proxyhealth_exporter []",
		`args: [serve, --web.listen-address, "[::]:1"]`:                      "/proxyhealth_exporter [--web.listen-address=[::]:1]",
		`command: [/bin/proxyhealth_exporter, --no-collector.conntrack]`:     "/bin/proxyhealth_exporter [--no-collector.conntrack]",
		`args: ["--node-name=$(N)", "--kubeconfig=$(K)"], env: [` + nodeName: "/proxyhealth_exporter [--node-name=n1]",
	} {
		var pod corev1.Pod
		must(t, yaml.Unmarshal(fmt.Appendf(nil,
			`spec: {nodeName: n1, containers: [{name: kube-proxy}, {name: proxyhealth-exporter, %s}]}`, container), &pod))
		e := newExporter(&pod)
		same(t, want, fmt.Sprint(e.program, " ", e.flags))
		same(t, containerName, e.container)
	}
}

func TestOnlyAnnotationsSayHowToReachAPod(t *testing.T) {
	for annotations, want := range map[string]string{
		``:                           "http 19249",
		portAnnotation + `: "0"`:     "http 19249",
		portAnnotation + `: "1"`:     "http 1",
		schemeAnnotation + `: HTTPS`: "https 19249",
	} {
		var pod corev1.Pod
		must(t, yaml.Unmarshal(fmt.Appendf(nil, `{metadata: {annotations: {%s}}, spec: {containers: [{
			args: ["--web.listen-address=:2"], livenessProbe: {httpGet: {port: 3, scheme: HTTPS}}}]}}`, annotations), &pod))
		e := newExporter(&pod)
		same(t, want, e.scheme+" "+e.port)
	}
}

const nodeName = `{name: "N", valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]`

func row(t *testing.T, name string, healthy bool, v4, v6 string) *Node {
	n := &Node{Name: name}
	must(t, n.read(answer{200, fmt.Appendf(nil, `{"healthy":%t,"families":{"IPv4":{%s},"IPv6":{%s}}}`, healthy, v4, v6)}))
	return n
}

const (
	isHealthy = `"state":"healthy"`
	isStale   = `"state":"stale"`
	isBlocked = `"state":"healthy","blocked":["firewall"]`
)

func TestOrderAndExitCodes(t *testing.T) {
	s := newStatus([]*Node{
		row(t, "unused", true, isHealthy, `"state":"unused"`),
		{Name: "silent", err: errNoExporter},
		row(t, "unknown but passing", true, isHealthy, `"state":"unknown"`),
		row(t, "blocked", true, isBlocked, isHealthy),
		row(t, "blocked and failing", false, isBlocked, isHealthy),
		row(t, "blocked beside unknown", false, isBlocked, `"state":"unknown"`),
		row(t, "stale a while", false, `"state":"unknown"`, isStale+`,"lag_seconds":70`),
		row(t, "stale long", false, isHealthy, isStale+`,"lag_seconds":700`),
		row(t, "stale twice", false, isStale, isStale),
	})
	var got []string
	for _, n := range s.Nodes {
		got = append(got, fmt.Sprint(n.Name, " ", n.exitCode()))
	}
	same(t, []string{"stale twice 1", "stale long 1", "stale a while 1", "blocked 0", "blocked and failing 1",
		"blocked beside unknown 1", "unknown but passing 2", "silent 2", "unused 0"}, got)
	same(t, ExitWrong, s.ExitCode())
	same(t, ExitUnknown, (&Status{Nodes: s.Nodes[6:]}).ExitCode())
}

func TestCommon(t *testing.T) {
	var rows []*Node
	for i := range 100 {
		n := row(t, "", true, isHealthy, isHealthy)
		switch {
		case i < 10:
			n = row(t, "", true, isBlocked, isHealthy)
		case i >= 70:
			n = &Node{err: errNoExporter}
		}
		// The kernel goes with the fault but for one node each way. Half of all nodes have each version.
		n.Kernel, n.ProxyVersion, n.Zone = "6.1", fmt.Sprint("1.3", i%2), "a"
		if 0 < i && i <= 10 {
			n.Kernel = "6.8"
		}
		if n.err != nil {
			n.Zone = "b"
		}
		rows = append(rows, n)
	}
	same(t, "[{failing {family IPv4 blocked} 10 10 0 60} {failing {blocked firewall} 10 10 0 60} "+
		"{failing {kernel 6.8} 9 10 1 60} {no_answer {zone b} 30 30 0 60}]", fmt.Sprint(common(rows)))
	same(t, 0, len(common(rows[9:70]))) // one node has nothing in common
}

func TestExplanationText(t *testing.T) {
	const maxListed = terminal.MaxListed
	mismatches := strings.Repeat(`{"description":"shop/cart\u001b[2J\nis wrong","reason":"affinity"},`, maxListed+1) + "{}"
	x, err := readExplanation(answer{200, []byte(`{"node":"n1","notes":["a note"],
		"kube_proxy":{"reachable":true,"healthy":true,"version":"1.34.3"},
		"changes":[{"time":"2026-01-02T03:02:11Z","ip_family":"IPv6","description":"emptied by nft"}],
		"families":{
		"IPv4":{"state":"healthy","backend":"nftables","summary":"IPv4 is blocked","mismatches":[{"description":"young"}],
			"advice":"Turn it on.","remedy":["sysctl -w a=1","kubectl logs p"],"blocks":[{"cause":"firewall","description":"a policy drops"}]},
		"IPv6":{"state":"stale","backend":"nftables","summary":"IPv6 is stale","message":"12 frontends are wrong",
			"evidence":["api"],"service_ports_programmed":1,"service_ports_expected":2,
			"endpoints_programmed":3,"endpoints_expected":4,
			"advice":"Restart it.","remedy":["kubectl delete pod p"],"mismatches":[` + mismatches + `]}}}`)})
	must(t, err)
	var out strings.Builder
	must(t, x.WriteText(&out))
	same(t, `n1: IPv6 is stale [stale, nftables, 1 of 2 service ports, 3 of 4 endpoints]
n1: IPv4 is blocked [blocked, nftables, 0 service ports, 0 endpoints]
kube-proxy reports healthy.
IPv6: Restart it.
IPv4: Turn it on.
  # As root on the node:
  sysctl -w a=1
  # Then, with kubectl:
  kubectl logs p
  kubectl delete pod p

IPv6:
  12 frontends are wrong.
`+strings.Repeat(`  - shop/cart\x1b[2J\nis wrong [affinity]`+"\n", maxListed)+`  - and 2 more; --output=json lists them all

IPv4:
  - a policy drops [firewall]
Note: a note.

Changes to the rules, newest first:
  2026-01-02T03:02:11Z  IPv6  emptied by nft
`, out.String())
}

func TestCutSnapshotIsAnError(t *testing.T) {
	var whole bytes.Buffer
	w := gzip.NewWriter(&whole)
	fmt.Fprint(w, "manifest.json")
	must(t, w.Close())
	must(t, checkWhole(whole.Bytes()))
	for n := range whole.Len() {
		if checkWhole(whole.Bytes()[:n]) == nil {
			t.Errorf("%d of %d bytes passed", n, whole.Len())
		}
	}
}

func TestSave(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "node.tgz")
	must(t, os.WriteFile(path, []byte("an older and longer one"), 0o644))
	must(t, Save(path, []byte("new")))
	data, err := os.ReadFile(path)
	must(t, err)
	same(t, "new", string(data))
	entries, err := os.ReadDir(dir)
	must(t, err)
	if info, _ := entries[0].Info(); len(entries) != 1 || info.Mode().Perm() != 0o600 {
		t.Errorf("the directory holds %v, with mode %v", entries, info.Mode())
	}
	absent := filepath.Join(dir, "absent", "node.tgz")
	same(t, "write "+absent+": no such file or directory", fmt.Sprint(Save(absent, nil)))
}
