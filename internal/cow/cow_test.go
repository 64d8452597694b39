package cow

import (
	"maps"
	"math/rand/v2"
	"strconv"
	"testing"
)

func TestSnapshotsKeepTheirContentsAndDiffExactly(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	var b Builder[int]
	model := map[string]int{}
	before, modelBefore := b.Freeze(), map[string]int{}
	for range 200 {
		for range r.IntN(30) {
			key, value := strconv.Itoa(r.IntN(600)), r.IntN(3)
			b.Set(key, value)
			if model[key] = value; value == 0 {
				delete(model, key)
			}
		}
		after := b.Freeze()
		if !maps.Equal(maps.Collect(before.All()), modelBefore) {
			t.Fatal("an edit changed an earlier snapshot")
		}
		if !maps.Equal(maps.Collect(after.All()), model) || after.Len() != len(model) {
			t.Fatal("the snapshot differs from the edits made")
		}
		Diff(before, after, func(key string, was, is int) {
			if was == is || was != modelBefore[key] || is != after.GetBytes([]byte(key)) {
				t.Fatalf("Diff gave %s: %d to %d", key, was, is)
			}
			if modelBefore[key] = is; is == 0 {
				delete(modelBefore, key)
			}
		})
		if !maps.Equal(modelBefore, model) {
			t.Fatal("Diff left out a change")
		}
		before = after
	}
}
