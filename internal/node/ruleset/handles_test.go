package ruleset

import (
	"math"
	"slices"
	"testing"
)

func TestHandlesKeepEveryNumber(t *testing.T) {
	for _, rules := range [][]uint64{{}, {1}, {300, 45}, {301, 45}, {70_000, 2, 9}, {math.MaxUint64, 1}, {1 << 40, 1<<40 + 1}} {
		for _, chain := range []uint64{0, 127, 128, math.MaxUint64} {
			h := NewHandles(chain, rules)
			if h.Chain() != chain || !slices.Equal(h.Rules(), rules) || h.Rule(len(rules)) != 0 || h.Rule(-1) != 0 {
				t.Errorf("%d and %v became %d and %v", chain, rules, h.Chain(), h.Rules())
			}
			for i, want := range rules {
				if h.Rule(i) != want {
					t.Errorf("rule %d of %v is %d", i, rules, h.Rule(i))
				}
			}
		}
	}
	if none := (Handles{}); none.Chain() != 0 || none.Rule(0) != 0 || len(none.Rules()) != 0 {
		t.Error("the zero value knows a handle")
	}
}
