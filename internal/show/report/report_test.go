package report

import (
	"fmt"
	"slices"
	"testing"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/verdict"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/node/snapshot"
)

func TestWhatFails(t *testing.T) {
	for _, tc := range []struct {
		ground  verdict.Ground
		blocked bool
		// failsOn lists which of stale, unknown and blocked fail it.
		failsOn []string
	}{
		{verdict.NoneOverdue, false, nil},
		{verdict.NoServices, false, nil},
		{verdict.Starting, false, []string{"unknown"}},
		{verdict.NoneOverdue, true, []string{"blocked"}},
		{verdict.Damaged, true, []string{"stale", "blocked"}},
	} {
		r := &Report{}
		r.Families[inet.IPv4].Ground, r.Families[inet.IPv6].Ground = verdict.NoneOverdue, tc.ground
		if tc.blocked {
			r.Families[inet.IPv6].Blocks = []compare.Block{{}}
		}
		for _, word := range []string{"stale", "unknown", "blocked"} {
			if on, err := ParseFailOn(word); err != nil || r.Passes(on) == slices.Contains(tc.failsOn, word) {
				t.Errorf("%+v passes on %s: %v, %v", tc, word, r.Passes(on), err)
			}
		}
		if r.Healthy() != (tc.failsOn == nil) {
			t.Errorf("%+v is healthy: %v", tc, r.Healthy())
		}
	}
	for _, list := range []string{"", "stale,", "Stale", "healthy"} {
		if _, err := ParseFailOn(list); err == nil {
			t.Errorf("%q is accepted", list)
		}
	}
}

func TestFilesSayNothingOfAFamilyThatTheyLack(t *testing.T) {
	var result verdict.Result
	result.Families[inet.IPv4].Ground = verdict.NoneOverdue
	result.Families[inet.IPv6].Ground, result.Families[inet.IPv6].Mismatches = verdict.RulesNotSaved, []*compare.Mismatch{{}}
	for _, tc := range []struct{ otherGiven, objects, passes bool }{{true, false, true}, {true, true, false}, {false, false, false}} {
		s := &snapshot.Snapshot{Saved: &snapshot.Saved{Given: inet.PerFamily[bool]{tc.otherGiven}}, API: snapshot.API{Given: tc.objects}}
		if r := New(s, result); r.Healthy() != tc.passes || len(r.Families[inet.IPv6].Mismatches) > 0 {
			t.Errorf("%+v: healthy is %v, with %d mismatches", tc, r.Healthy(), len(r.Families[inet.IPv6].Mismatches))
		}
	}
}

func TestWarningsThatDependOnMore(t *testing.T) {
	f := &Family{Unroutable: true, ForwardingOff: "ip_forward", WithoutHairpin: []string{"veth1"}}
	f.Leftovers, f.Mismatches = []dataplane.Backend{dataplane.BackendLegacy}, []*compare.Mismatch{{Leftover: dataplane.BackendLegacy}}
	given := func() []Warning {
		return slices.DeleteFunc(Warnings(), func(w Warning) bool { return f.Warning(w) == 0 })
	}
	if got := given(); len(got) > 0 {
		t.Errorf("an unused family without local pods, whose leftovers are a mismatch, has %v", got)
	}
	f.Used, f.WithLocalPods, f.Mismatches = true, 1, nil
	if got := given(); !slices.Equal(got, []Warning{LeftoverRules, NoRoute, ForwardingOff, HairpinOff}) {
		t.Errorf("got %v", got)
	}
}

func TestProblemsShareACause(t *testing.T) {
	var f Family
	name := func(i int) service.Name { return service.Name{Namespace: "shop", Name: fmt.Sprint(i)} }
	add := func(counts bool, reason service.Reason, m compare.Mismatch, services ...int) {
		for _, i := range services {
			m.Service, m.Reason = name(i), reason
			f.Mismatches = append(f.Mismatches, new(m))
			if counts {
				f.Wrong = append(f.Wrong, f.Mismatches[len(f.Mismatches)-1])
			}
		}
	}
	wipe, behind := compare.Mismatch{ChangedBy: &compare.Change{Edit: compare.Edit{PID: 7}}}, compare.Mismatch{Behind: true}
	add(false, service.StaleEndpoint, behind, 1, 2, 3, 4, 5, 6)
	add(true, service.StaleEndpoint, behind, 7)
	add(true, service.MissingEndpoint, behind, 8)
	add(true, service.MissingService, wipe, 9, 9, 10)
	add(true, service.Masquerade, wipe, 11)
	add(true, service.Masquerade, compare.Mismatch{}, 12)
	drop := service.Block{Cause: service.CauseFirewall, Rule: ruleset.RuleRef{Chain: "FORWARD"}}
	for i, origin := range []service.Origin{service.FromPod, service.FromOutside} {
		drop.Origin = origin
		f.Blocks = append(f.Blocks, compare.Block{Block: drop, Services: map[service.Name]bool{name(i): true, name(20): true, name(21): true}})
	}
	var got []string
	for _, p := range f.Problems() {
		got = append(got, fmt.Sprint(p.Counts, len(p.Services), len(p.Mismatches), len(p.Blocks)))
	}
	if want := []string{"true 3 4 0", "true 2 2 0", "true 1 1 0", "true 4 0 2", "false 6 6 0"}; !slices.Equal(got, want) {
		t.Errorf("whether each counts, and its Services, mismatches and blocks: got %q, want %q", got, want)
	}
}
