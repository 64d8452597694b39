package cow

import (
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
)

type named struct{ name string }

func (n *named) ID() string { return n.name }

func TestSnapshotsKeepTheirContentsAndDiffExactly(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	var b Builder[*named]
	model := map[string]*named{}
	before, modelBefore := b.Freeze(), map[string]*named{}
	for range 200 {
		for range r.IntN(60) {
			if key := strconv.Itoa(r.IntN(1500)); r.IntN(3) == 0 {
				b.Delete(key)
				delete(model, key)
			} else {
				model[key] = &named{key}
				b.Put(model[key])
			}
		}
		after := b.Freeze()
		if !maps.Equal(maps.Collect(before.All()), modelBefore) {
			t.Fatal("an edit changed an earlier snapshot")
		}
		if !maps.Equal(maps.Collect(after.All()), model) || after.Len() != len(model) {
			t.Fatal("the snapshot differs from the edits made")
		}
		Diff(before, after, func(key string, was, is *named) {
			if was == is || was != modelBefore[key] || is != after.GetBytes([]byte(key)) {
				t.Fatalf("Diff gave %s: %p to %p", key, was, is)
			}
			if modelBefore[key] = is; is == nil {
				delete(modelBefore, key)
			}
		})
		if !maps.Equal(modelBefore, model) {
			t.Fatal("Diff left out a change")
		}
		before = after
	}
}

func TestKeysWithOneHashStayApart(t *testing.T) {
	a, b, c := entry[*named]{7, &named{"a"}}, entry[*named]{7, &named{"b"}}, entry[*named]{7, &named{"c"}}
	if at, found := search([]entry[*named]{a, c}, 7, "b"); found || at != 1 {
		t.Errorf("an absent key: at %d, found %v", at, found)
	}
	if at, found := search([]entry[*named]{a, c}, 7, "c"); !found || at != 1 {
		t.Errorf("the second key: at %d, found %v", at, found)
	}
	var changed []string
	diffShard([]entry[*named]{a, c}, []entry[*named]{b, c}, func(key string, _, _ *named) { changed = append(changed, key) })
	if !slices.Equal(changed, []string{"a", "b"}) {
		t.Errorf("changed %v", changed)
	}
}
