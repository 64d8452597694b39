package nft

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/lab/spell"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/show/ruletext"
)

// declarations is what the rules of testdata/native.txt refer to.
const declarations = `table ip t {
	set banned { type ipv4_addr; flags timeout; }
	set recent { type ipv4_addr; flags dynamic, timeout; }
	set pairs { type ipv4_addr . inet_service; flags dynamic; }
	set limited { type ipv4_addr; flags dynamic; limit rate over 1/second; }
	limit slow { rate over 1/second; }
	counter seen {}
}
`

type nativeCase struct{ family, rule, want string }

// loadNative gives each rule a base chain of its own.
func loadNative(t testing.TB) (cases []nativeCase) {
	text, err := os.ReadFile("testdata/native.txt")
	if err != nil {
		t.Fatal(err)
	}
	lines := strings.Split(strings.TrimSuffix(string(text), "\n"), "\n")[1:]
	var script strings.Builder
	for pair := range slices.Chunk(lines, 2) {
		family, rule, _ := strings.Cut(pair[0], " ")
		hook := "filter hook prerouting"
		switch {
		case family == "netdev":
			hook = "filter hook ingress device lo"
		case strings.Contains(rule, "snat ") || strings.Contains(rule, "masquerade"):
			hook = "nat hook postrouting"
		case strings.Contains(rule, "dnat to") || strings.Contains(rule, "redirect"):
			hook = "nat hook prerouting"
		}
		fmt.Fprintf(&script, "table %s t { chain c%d { type %s priority 0; %s; }; }\n", family, len(cases), hook, rule)
		cases = append(cases, nativeCase{family, rule, strings.TrimSpace(pair[1])})
	}
	load(t, "flush ruleset\n"+declarations+script.String())
	return cases
}

func tablesByFamily(t *testing.T) map[string]*ruleset.Table {
	tables, err := readTables(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	byFamily := map[string]*ruleset.Table{}
	for _, table := range tables {
		byFamily[ruletext.NFTFamily(table.ID)] = table
	}
	return byFamily
}

func TestWhatFirewallsWrite(t *testing.T) {
	cases := loadNative(t)
	tables := tablesByFamily(t)
	text, err := NewText(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	defer text.Close()
	for i, c := range cases {
		table := tables[c.family]
		chain := table.Chains.Get(fmt.Sprint("c", i))
		if got := spell.Rule(chain.Rules[0]); got != c.want {
			t.Errorf("%s %s\n got %s\nwant %s", c.family, c.rule, got, c.want)
		}
		if lines, err := text.Chain(t.Context(), table.ID, chain.Name); lines[chain.Rules[0].Sum] == "" {
			t.Errorf("%s %s has no text: %v", c.family, c.rule, err)
		}
	}
}

func TestBaseChainsOfEveryLayer(t *testing.T) {
	load(t, `flush ruleset
		table netdev t { chain c { type filter hook egress device lo priority 1; policy drop; }; }
		table inet t { chain c { type filter hook ingress device lo priority 2; }; }
		table ip t { chain c { type route hook output priority 3; }; }`)
	defer load(t, "flush ruleset")
	tables := tablesByFamily(t)
	for family, want := range map[string]ruleset.Base{
		"netdev": {Hook: ruleset.Egress, Priority: 1, Drops: true, Devices: "lo"},
		"inet":   {Hook: ruleset.Ingress, Priority: 2, Devices: "lo"},
		"ip":     {Hook: ruleset.Output, Priority: 3, Reroutes: true},
	} {
		if got := tables[family].Chains.Get("c").Base; *got != want {
			t.Errorf("%s: got %+v, want %+v", family, *got, want)
		}
	}
}

func TestMirrorFollowsTheInterfacesOfAChain(t *testing.T) {
	must(t, "", "ip", "link", "add", "one", "type", "veth", "peer", "name", "two")
	defer must(t, "", "ip", "link", "delete", "one")
	load(t, "flush ruleset; add table netdev t")
	m := start(t, defaultQueue, nil)
	current(t, m)
	for _, command := range []string{
		"add chain netdev t c { type filter hook ingress device one priority 0; }; add rule netdev t c drop",
		"add chain netdev t c { type filter hook ingress devices = { one, two } priority 0; }",
		"delete table netdev t",
	} {
		_, _ = try(t, command, "nft", "-f", "-") // a kernel before 6.4 can't add an interface
		assertEqualsDump(t, m, command)
	}
}
