package capture

import (
	"bytes"
	"slices"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/node/snapshot"
	"proxyhealth_exporter/internal/show/ruletext"
)

func TestAChainThatIsNotKeptIsReadFromTheFiles(t *testing.T) {
	const rule = "-A pod -s 10.0.0.1/32 -j DROP"
	rules := testdata("pasted/good.iptables") + "*mangle\n:OUTPUT ACCEPT [0:0]\n:pod - [0:0]\n" + rule + "\nCOMMIT\n"
	files := Files{Rules: []string{save(t, rules)}}
	var packed bytes.Buffer
	if err := must(Pack(t.Context(), files))(&packed); err != nil {
		t.Fatal(err)
	}
	for _, s := range []*snapshot.Snapshot{
		must(Load(t.Context(), files)), must(Load(t.Context(), Files{Snapshot: save(t, packed.String())})),
	} {
		tables := s.Tables(inet.IPv4)
		table := tables[slices.IndexFunc(tables, func(t *ruleset.Table) bool { return t.ID.Name == "mangle" })]
		if table.Chains.Get("pod") != nil || !table.Chains.Get("OUTPUT").Base.Reroutes {
			t.Error("the table keeps the chain, or its OUTPUT doesn't route again")
		}
		book := ruletext.NewBook(s.Saved.Text)
		book.Text(t.Context(), ruleset.RuleRef{Table: table.ID, Chain: "OUTPUT", Position: 1}) // this indexes the text
		if got := book.Text(t.Context(), s.Saved.OnDemand.Chain(table.ID, "pod").Ref(table.ID, 1)); got != rule {
			t.Errorf("got %q, want %q", got, rule)
		}
	}
}

func TestANetDevTableIsNamedAndABridgeTableIsRead(t *testing.T) {
	s := must(load(t, testdata("pasted/good.iptables")+`
table netdev early {
	chain c { type filter hook ingress device "eth0" priority 0; drop; }
}
table bridge ports {
	chain c { type filter hook forward priority 0; drop; }
}
`))
	if notes := strings.Join(s.Saved.Notes, "\n"); !strings.Contains(notes, `table netdev "early" was not judged`) {
		t.Errorf("the notes are %q", notes)
	}
	if !slices.ContainsFunc(s.Rules[inet.IPv4][0].Tables, func(t *ruleset.Table) bool { return t.ID.Name == "ports" }) {
		t.Error("the bridge table is missing")
	}
}
