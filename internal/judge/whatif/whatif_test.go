package whatif

import (
	"net/netip"
	"slices"
	"testing"

	"proxyhealth_exporter/internal/judge/trace"
	"proxyhealth_exporter/internal/node/ruleset"
)

// Package e2e holds whole comparisons to real connections. These are for how two fates are matched.

// fateOf takes a status for each of the servers 0, 1 and so on: "+" arrives, "-" is stopped, and " " is no endpoint.
func fateOf(statuses string, deciders ...trace.Decider) trace.Fate {
	fate := trace.Fate{Deciders: deciders}
	for i, c := range statuses {
		e := trace.Ending{Server: netip.AddrPortFrom(netip.IPv4Unspecified(), uint16(i))}
		if c == '-' {
			e.Status = trace.Stopped
		}
		if c != ' ' {
			fate.Endings = append(fate.Endings, e)
		}
	}
	return fate
}

func TestOnlyAnotherFateIsADifference(t *testing.T) {
	for fates, want := range map[[2]string]bool{
		{"++", "++"}: false, {"++", "  +++"}: false, {"+-", "  -+"}: false, {"--", " --"}: false,
		{"++", "+-"}: true, {"+-", "-+"}: true, {"+", "+-"}: true, {"-", " +"}: true,
	} {
		pairs := pairsOf([2]trace.Fate{fateOf(fates[0]), fateOf(fates[1])})
		if got := slices.ContainsFunc(pairs, func(p pair) bool { return p.before.Status != p.after.Status }); got != want {
			t.Errorf("%q: a difference is %v", fates, got)
		}
	}
}

func TestATestThatBothDependOnDecidesNothing(t *testing.T) {
	queue := trace.Decider{What: "a queue", Rule: ruleset.RuleRef{Chain: "FORWARD", Position: 1, Sum: 7}}
	moved, other := queue, queue
	moved.Rule.Position, other.Rule.Sum = 5, 8
	for name, tc := range map[string]struct {
		before, after trace.Fate
		undecided     bool
	}{
		"in neither":           {fateOf("+"), fateOf("-"), false},
		"in both":              {fateOf("+-", queue), fateOf("+-", moved), false},
		"new":                  {fateOf("+"), fateOf("+-", queue), true},
		"gone":                 {fateOf("+-", queue), fateOf("+"), true},
		"another":              {fateOf("+-", queue), fateOf("+-", other), true},
		"with another outcome": {fateOf("+-", queue), fateOf("--", queue), true},
	} {
		if got := oddDecider([2]trace.Fate{tc.before, tc.after}); (got != nil) != tc.undecided {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}
