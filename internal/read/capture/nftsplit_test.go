package capture

import (
	"fmt"
	"math"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"proxyhealth_exporter/internal/judge/verdict"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/show/ruletext"
)

func TestATableInPiecesIsTheSameTable(t *testing.T) {
	// describe gives each rule's digest and words, each set's size, and the verdict.
	describe := func(text string, pieceSize int) (all map[string]string, err error) {
		e, err := loadDumps(t.Context(), Files{Rules: []string{save(t, text)}, Objects: []string{captures + "objects.json"}}, pieceSize)
		if err != nil {
			_, message, _ := strings.Cut(err.Error(), ":")
			return nil, fmt.Errorf("%s", message)
		}
		all, book := map[string]string{}, ruletext.NewBook(e.Saved.Text)
		for _, table := range e.Tables(inet.IPv4) {
			for name, c := range table.Chains.All() {
				key := fmt.Sprint(table.ID, name)
				all[key] = fmt.Sprint(table.Dormant, c.Base)
				for i, r := range c.Rules {
					all[key] += fmt.Sprintln(r.Sum, book.Text(t.Context(), c.Ref(table.ID, i+1)))
				}
			}
			for name, set := range table.Sets.All() {
				all[fmt.Sprint(table.ID, "@", name)] = fmt.Sprint(set.Keyed.Len(), set.Timeout)
			}
		}
		for f, family := range verdict.NewJudge(verdict.Settings{}).Next(e.Snapshot, nil).Families {
			all[fmt.Sprint(f)] = fmt.Sprint(family.Ground, family.Totals, len(family.Mismatches))
		}
		return all, nil
	}
	const pieceSize = 25
	listed := testdata("kube-proxy-1.36/nftables.nft")
	if pieces := must(findNFT(file{Text: listed}))[0].split(pieceSize); len(pieces) < 3 {
		t.Fatalf("the table is in %d pieces", len(pieces))
	}
	for name, text := range map[string]string{
		"as listed":       listed,
		"with handles":    printed(t, listed, "nft -f -; nft -a list ruleset"),
		"with spaces":     strings.ReplaceAll(listed, "\t", "  "),
		"dormant":         strings.Replace(listed, "kube-proxy {\n", "kube-proxy {\n\tflags dormant\n", 1),
		"a wrong DNAT":    replace(listed, `192.0.2.10( \. |:)6443`, "192.0.2.66${1}6443"),
		"a syntax error":  replace(listed, `(?s)^(.*?chain service-\S+/zoo-5/.*?\n)`, "$1\t\tnonsense\n"),
		"a missing chain": replace(listed, `(?s)^(.*?chain service-\S+/zoo-5/.*?\n)`, "$1\t\tjump absent\n"),
	} {
		want, wantErr := describe(text, math.MaxInt)
		got, err := describe(text, pieceSize)
		refused := strings.Contains(text, "nonsense") || strings.Contains(text, "jump absent")
		if diff := cmp.Diff(want, got); diff != "" || fmt.Sprint(err) != fmt.Sprint(wantErr) || (err != nil) != refused {
			t.Errorf("%s: got %v, want %v\n%s", name, err, wantErr, diff)
		}
	}
}
