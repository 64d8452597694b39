package fleet

import (
	"fmt"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/show/terminal"
)

func TestSuspects(t *testing.T) {
	// Each word is a node, and the peers that it finds silent.
	for silences, want := range map[string]string{
		"a: b:":                       "",
		"a:x b:x c: x:":               "x",
		"x:abc a: b:":                 "x",
		"x:abc a:x b:x c:x":           "x",
		"a:xy b:xy c:xy":              "x y",
		"x:abcy y:abcx a:xy b:xy c:x": "x y",
		"a:b b:":                      "a b",
		"a:a b:":                      "a",
	} {
		var rows []*Node
		for word := range strings.FieldsSeq(silences) {
			name, letters, _ := strings.Cut(word, ":")
			f := family{SilentPeers: strings.Split(letters, ""), SilentPeersTotal: len(letters)}
			rows = append(rows, &Node{Name: name, health: health{Families: map[string]family{"IPv6": f}}})
		}
		var got []string
		for _, s := range suspects(rows) {
			got = append(got, s.Node)
		}
		if strings.Join(got, " ") != want {
			t.Errorf("%s: points at %q, want %q", silences, got, want)
		}
	}
}

func TestOneServiceAcrossTheFleet(t *testing.T) {
	rows, said := []*Node{{Name: "gone", err: errNoExporter}}, map[*Node]terminal.ServiceStatus{}
	for name, kinds := range map[string]string{
		"fine": "", "behind": "", "a": "unanswered unanswered warning", "b": "wrong blocked", "c": "warning", "d": "newer",
	} {
		n, status := &Node{Name: name}, terminal.ServiceStatus{Known: name != "behind"}
		for kind := range strings.FieldsSeq(kinds) {
			status.Findings = append(status.Findings, terminal.ServiceFinding{Family: "IPv6", Kind: terminal.FindingKind(kind), Description: "so\n"})
		}
		rows, said[n] = append(rows, n), status
	}
	s, err := newServiceStatus(Name{"shop", "cart"}, rows, said)
	must(t, err)
	var out strings.Builder
	must(t, s.WriteTable(&out, TableOptions{}))
	same(t, `NODE     FAMILY   FINDING      DESCRIPTION
b        IPv6     wrong        so\n
b        IPv6     blocked      so\n
a        IPv6     unanswered   so\n; -o wide lists more
a        IPv6     warning      so\n
behind   -        unknown      its view of the API lacks the Service
d        IPv6     newer        so\n
gone     -        unknown      no exporter runs on this node
c        IPv6     warning      so\n

shop/cart on 7 nodes: 1 wrong, 1 unanswered, 3 unknown, 1 with a warning, 1 fine.
`, out.String())
	var codes []int
	for _, n := range s.Nodes {
		codes = append(codes, n.exitCode())
	}
	same(t, "[1 1 2 2 2 0] 1", fmt.Sprint(codes, s.ExitCode()))
}
