package trace

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/ruleset"
)

func TestASplicedIndexIsAFreshOne(t *testing.T) {
	rules := []string{
		"-d 10.1.0.1/32 -p tcp --dport 80 -j REDIRECT", "-j KUBE-SVC-A", "-d 10.2.0.0/16 -j RETURN", "-j LOG",
		"-p udp -m multiport --dports 53,54 -j REDIRECT", "-d 10.1.0.0/32 -p tcp --dport 80 -j REDIRECT",
		"-s 10.3.0.1/32 -j ACCEPT", "-d 10.4.0.0/16 -j KUBE-SERVICES", "-d 10.5.0.0/24 -j RETURN",
	}
	fresh := func(rules []string) (ruleset.TableID, *index) {
		table := tablesOf(t, withOneService("-A OTHER "+strings.Join(rules, "\n-A OTHER "), ""))[0]
		return table.ID, New(dataplane.BackendOf(table.ID), testSite(), nil).indexOf(table.ID, table.Chains.Get("OTHER"), forProxy)
	}
	// Shapes are listed as they are met, and their order means nothing.
	describe := func(x *index) string {
		counts := map[shape]int{}
		for i, s := range x.shapes {
			counts[s] = x.counts[i]
		}
		return fmt.Sprint(x.wild, x.keyed, x.toProxy, counts, x.readsMore, x.partial)
	}
	id, whole := fresh(rules)
	for from := range rules {
		for to := from + 1; to <= len(rules) && to-from < len(rules); to++ {
			_, start := fresh(slices.Concat(rules[:from], rules[to:]))
			was := describe(start)
			if got := describe(start.spliced(id, whole.chain)); got != describe(whole) {
				t.Errorf("with rules %d to %d put in: got %s, want %s", from, to, got, describe(whole))
			}
			// The old index is compared with the new one afterwards.
			if describe(start) != was {
				t.Errorf("the index has changed from %s to %s", was, describe(start))
			}
		}
	}
	if _, apart := fresh(rules[1 : len(rules)-1]); apart.spliced(id, whole.chain) != nil {
		t.Error("rules at two places are taken for one splice")
	}
}
