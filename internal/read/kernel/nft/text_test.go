package nft

import (
	"os"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/show/ruletext"
)

// Between a snapshot and a question about it, kube-proxy may have written every rule again.
func TestTextOutlastsARewrite(t *testing.T) {
	native, err := os.ReadFile("../../../lab/testdata/kube-proxy-1.36/nftables.nft")
	if err != nil {
		t.Fatal(err)
	}
	var listed string
	write := func() {
		load(t, "flush ruleset\n"+string(native))
		listed = must(t, "", "nft", "list", "ruleset")
		listed += loadCapture(t, inet.IPv4)
	}
	write()
	tables, err := readTables(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	write()
	must(t, "", "nft", "insert rule ip kube-proxy services ip daddr { 192.0.2.1, 192.0.2.7 } drop")
	must(t, "", "nft", "flush chain ip6 kube-proxy nat-output")

	text, err := NewText(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	defer text.Close()
	book, rules := ruletext.NewBook(text), 0
	for _, table := range tables {
		for name, chain := range table.Chains.All() {
			for i, rule := range chain.Rules {
				line := book.Text(t.Context(), chain.Ref(table.ID, i+1))
				if table.ID.Family == inet.IPv6 && name == "nat-output" {
					if !strings.Contains(line, "changed or removed") {
						t.Errorf("a rule that has gone is worded as %s", line)
					}
					continue
				}
				target, jumps := ruleset.Target(rule.Action)
				own := dataplane.RoleOf(table.ID, name) != dataplane.Foreign
				if own && !strings.Contains(listed, line+"\n") || jumps && !strings.Contains(line, target) {
					t.Errorf("rule %d of %s is worded as %s", i+1, name, line)
				}
				rules++
			}
		}
		for _, name := range []string{"service-ips", "no-endpoint-services"} {
			if set := table.Sets.Get(name); set != nil {
				for e := range set.Elements() {
					fields := []ruleset.Field{ruleset.FieldDst, ruleset.FieldProtocol, ruleset.FieldPort}
					if line := ruletext.Element(fields, e); !strings.Contains(listed, " "+line) {
						t.Errorf("nft doesn't list the element %s", line)
					}
				}
			}
		}
	}
	if rules < 900 {
		t.Errorf("only %d rules were read", rules)
	}
}
