package gen

import (
	"reflect"
	"testing"
)

func TestSeedDecidesEverything(t *testing.T) {
	history := func(seed uint64) []Step {
		g := New(Options{Seed: seed, Services: 20, Nodes: []string{"a", "b"}})
		steps := []Step{g.Populate()}
		for range 500 {
			steps = append(steps, g.Step())
		}
		return steps
	}
	first := history(1)
	if !reflect.DeepEqual(first, history(1)) {
		t.Error("one seed gave two histories")
	}
	if reflect.DeepEqual(first, history(2)) {
		t.Error("two seeds gave one history")
	}
}
