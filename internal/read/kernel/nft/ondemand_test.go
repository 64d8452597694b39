package nft

import (
	"bytes"
	"fmt"
	"regexp"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/lab/spell"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/show/ruletext"
)

// leftOut has a chain and sets that the mirror doesn't keep, in a family that the IP layer doesn't know.
const leftOut = `flush ruleset
table bridge t {
	set used { type inet_service; elements = { 80 }; }
	set pods { type ipv4_addr; elements = { 10.0.0.1 }; }
	set banned { type ipv4_addr; flags timeout; elements = { 10.0.0.2 timeout 1h }; }
	set forgiven { type ipv4_addr; flags timeout; }
	set recent { type ipv4_addr; flags dynamic; elements = { 10.0.0.3 }; }
	chain base { type filter hook forward priority 0; tcp dport @used accept; }
	chain pod { ip saddr @pods tcp dport { 1-5, 9 } accept; }
}`

func saveLines(t *testing.T) string {
	saved, err := Save(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	var lines bytes.Buffer
	if _, err := saved.WriteTo(&lines); err != nil {
		t.Fatal(err)
	}
	return lines.String()
}

func replayLines(t *testing.T, lines string) *Replayed {
	replayed, err := Replay(strings.NewReader(lines))
	if err != nil {
		t.Fatal(err)
	}
	return replayed
}

func TestWhatIsNotKeptIsReadOnDemand(t *testing.T) {
	load(t, leftOut)
	table := tablesByFamily(t)["bridge"]
	if base := table.Chains.Get("base").Base; base.Hook != ruleset.Forward || table.Chains.Get("pod") != nil {
		t.Fatalf("the mirror has %v", describe([]*ruleset.Table{table}))
	}
	for name, set := range table.Sets.All() {
		if set.Unread != (name != "used") {
			t.Errorf("set %s has Unread %t", name, set.Unread)
		}
	}
	live, done, err := NewOnDemand(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	defer done()
	text, err := NewText(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	defer text.Close()
	replayed := replayLines(t, saveLines(t))

	for source, o := range map[ruletext.Source]ruleset.OnDemand{text: live, replayed: replayed.OnDemand} {
		ref := o.Chain(table.ID, "pod").Ref(table.ID, 1)
		const want = "ip saddr @pods tcp dport { 1-5, 9 } accept"
		if got := ruletext.NewBook(source).Text(t.Context(), ref); got != want || ref.Handle == 0 {
			t.Errorf("%T: got %q with handle %d, want %q", source, got, ref.Handle, want)
		}
		for name, want := range map[string]int{"pods": 1, "banned": 1, "forgiven": 0} {
			if set := o.Set(table.ID, name); set == nil || set.Unread || set.Keyed.Len() != want {
				t.Errorf("%T: set %s is %+v, want %d elements", source, name, set, want)
			}
		}
		if o.Chain(table.ID, "none") != nil || o.Set(table.ID, "none") != nil || o.Set(table.ID, "recent") != nil {
			t.Errorf("%T: something that can't be read is not nil", source)
		}
	}
}

func TestASetThatAnOldSnapshotLacksIsNotEmpty(t *testing.T) {
	load(t, leftOut)
	old := regexp.MustCompile(`.*"elements".*"banned".*\n`).ReplaceAllString(saveLines(t), "")
	replayed := replayLines(t, old)
	if set := replayed.OnDemand.Set(replayed.Tables[0].ID, "banned"); set != nil {
		t.Errorf("got %+v", set)
	}
}

func TestARuleIsTheSameOnDemandAsInTheMirror(t *testing.T) {
	cases := loadNative(t)
	tables := tablesByFamily(t)
	o, done, err := NewOnDemand(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	defer done()
	for i, c := range cases {
		table, name := tables[c.family], fmt.Sprint("c", i)
		got, want := o.Chain(table.ID, name), table.Chains.Get(name)
		sameRef := got.Ref(table.ID, 1) == want.Ref(table.ID, 1)
		if spell.Rule(got.Rules[0]) != c.want || !sameRef || *got.Base != *want.Base {
			t.Errorf("%s: got %+v, want %+v", c.rule, got, want)
		}
	}
}
