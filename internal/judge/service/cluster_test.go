package service

import (
	"runtime"
	"slices"
	"testing"
	"weak"

	"proxyhealth_exporter/internal/node/inet"
)

func TestALogGivesEveryStateToEveryReader(t *testing.T) {
	var log Log
	name := Name{"shop", "cart"}
	a, b := &Slice{Name: "a", Service: name}, &Slice{Name: "b", Service: name}
	empty := log.Cluster()
	log.Apply(Change{Slice: a})
	log.Apply(Change{Slice: b})
	both := log.Cluster()
	log.Apply(Change{Slice: a, Deleted: true})
	log.Apply(Change{Slice: b, Deleted: true})
	none := log.Cluster()

	for _, tc := range []struct {
		from, to Cluster
		want     []int
	}{
		{empty, none, []int{1, 2, 1, 0}}, {empty, both, []int{1, 2}}, {both, none, []int{1, 0}},
		{none, log.Cluster(), nil},
	} {
		var got []int
		for _, after := range tc.to.ChangesSince(tc.from) {
			got = append(got, len(after.Slices[inet.IPv4]))
		}
		if !slices.Equal(got, tc.want) {
			t.Errorf("the states have %v slices, want %v", got, tc.want)
		}
	}
	if got := both.ObjectsOf(name).Slices[inet.IPv4]; !slices.Equal(got, []*Slice{a, b}) {
		t.Errorf("later changes left an earlier state with %v", got)
	}
	for id := range none.AllObjects() {
		t.Errorf("%s is kept without any object", id)
	}
}

func TestALogKeepsNothingThatItsReadersHavePassed(t *testing.T) {
	var log Log
	log.Cluster()
	old := &Service{Name: Name{"shop", "cart"}}
	kept := weak.Make(old)
	log.Apply(Change{Service: old})
	log.Apply(Change{Service: new(*old)})
	now := log.Cluster()
	runtime.GC()
	if kept.Value() != nil {
		t.Error("a superseded Service is still in memory")
	}
	runtime.KeepAlive(now)
	runtime.KeepAlive(&log)
}
