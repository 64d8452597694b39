package whatif

import (
	"cmp"
	"slices"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/trace"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/ruleset"
)

// Worsens reports whether the connections fare worse after.
func (c *Change) Worsens() bool { return c.After.Status > c.Before.Status }

// Blamed returns the ending whose rule or setting makes the difference.
func (c *Change) Blamed() *trace.Ending {
	sameStatus := c.After.Status == c.Before.Status
	if c.Worsens() || sameStatus && (c.After.Masqueraded == netfilter.Yes || !c.After.Rule.IsZero()) {
		return &c.After
	}
	return &c.Before
}

// cause is equal for changes that one rule or setting makes.
type cause struct {
	from          service.Origin
	use           Use
	onLocalhost   bool
	before, after trace.Status
	masqueraded   bool
	why           service.Cause
	setting       string
	rule          ruleset.RuleRef
}

func causeOf(c *Change) cause {
	blamed, t := c.Blamed(), &c.Targets[0]
	k := cause{
		from: c.From, use: t.Use, onLocalhost: t.Addr.IsLoopback(), before: c.Before.Status, after: c.After.Status,
		masqueraded: c.Before.Status == c.After.Status && c.After.Masqueraded == netfilter.Yes,
		why:         blamed.Cause, setting: blamed.Setting,
	}
	if !blamed.Own { // kube-proxy has a rule for each frontend
		k.rule = blamed.Rule.Identity()
	}
	return k
}

// Group joins the changes that one rule or setting makes for one origin. In each that it returns, the endings are
// those of the first target. Those that worsen come first, and then those with the most targets.
func Group(changes []Change) (groups []Change) {
	index := map[cause]int{}
	seen := map[int]map[service.Frontend]bool{}
	for _, c := range changes {
		at, known := index[causeOf(&c)]
		if !known {
			at, index[causeOf(&c)] = len(groups), len(groups)
			groups, seen[at] = append(groups, c), map[service.Frontend]bool{}
			groups[at].Targets = nil
		}
		for _, t := range c.Targets {
			if !seen[at][t.Frontend] {
				seen[at][t.Frontend], groups[at].Targets = true, append(groups[at].Targets, t)
			}
		}
	}
	rank := func(c *Change) int { return cmp.Compare(c.Before.Status, c.After.Status) }
	slices.SortStableFunc(groups, func(a, b Change) int {
		return cmp.Or(rank(&a)-rank(&b), cmp.Compare(a.Targets[0].Use, b.Targets[0].Use), len(b.Targets)-len(a.Targets))
	})
	return groups
}

// Services returns, in order, the names of the targets' Services.
func (c *Calls) Services() (names []service.Name) {
	for _, t := range c.Targets {
		if !t.Service.IsZero() {
			names = append(names, t.Service)
		}
	}
	slices.SortFunc(names, service.Name.Compare)
	return slices.Compact(names)
}

// GroupUndecided joins the connections of one origin that one test leaves undecided.
func GroupUndecided(all []Undecided) (groups []Undecided) {
	for _, u := range all {
		at := slices.IndexFunc(groups, func(g Undecided) bool {
			return g.From == u.From && g.What == u.What && g.Rule.Identity() == u.Rule.Identity()
		})
		if at < 0 {
			at, groups = len(groups), append(groups, Undecided{Calls{From: u.From}, u.Decider, u.After})
		}
		groups[at].Targets = append(groups[at].Targets, u.Targets...)
	}
	for i := range groups {
		groups[i].Targets = Distinct(groups[i].Targets)
	}
	return groups
}

// Distinct puts targets in order, and removes repeats.
func Distinct(targets []Target) []Target {
	slices.SortFunc(targets, compareTargets)
	return slices.CompactFunc(targets, func(a, b Target) bool { return a.Frontend == b.Frontend })
}

func compareTargets(a, b Target) int {
	return cmp.Or(cmp.Compare(a.Use, b.Use), a.Service.Compare(b.Service), cmp.Compare(a.Kind, b.Kind), a.Compare(b.Frontend))
}
