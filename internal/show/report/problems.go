package report

import (
	"cmp"
	"slices"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/ruleset"
)

// Problem is the mismatches, or else the blocks, that have one cause.
type Problem struct {
	// Mismatches is oldest first, and Blocks has the one that stops most frontends first.
	Mismatches []*compare.Mismatch
	Blocks     []compare.Block
	// Services holds the owners of their frontends.
	Services map[service.Name]bool
	// Counts is set when the verdict rests on it. The others are too young, or are not confirmed.
	Counts bool
}

// cause is what the findings of a problem share.
type cause struct {
	counts bool
	rule   ruleset.RuleRef

	edit     compare.Edit
	leftover dataplane.Backend
	behind   bool
	reason   service.Reason

	block           service.Cause
	setting, tunnel string
}

// causeOf goes by the most that is known. One edit, or a kube-proxy that is behind, gives mismatches of several reasons.
func causeOf(m *compare.Mismatch) cause {
	switch {
	case !m.ForeignRule.IsZero() || m.Leftover != "":
		return cause{rule: m.ForeignRule, leftover: m.Leftover}
	case m.ChangedBy != nil:
		return cause{edit: m.ChangedBy.Edit}
	case m.Behind:
		return cause{behind: true}
	}
	return cause{reason: m.Reason}
}

// Problems groups a family's findings. Those that count come first, mismatches ahead of blocks, and then the widest.
func (f *Family) Problems() []*Problem {
	var all []*Problem
	byCause := map[cause]*Problem{}
	problemOf := func(c cause) *Problem {
		if byCause[c] == nil {
			byCause[c] = &Problem{Services: map[service.Name]bool{}, Counts: c.counts}
			all = append(all, byCause[c])
		}
		return byCause[c]
	}
	wrong := make(map[*compare.Mismatch]bool, len(f.Wrong))
	for _, m := range f.Wrong {
		wrong[m] = true
	}
	for _, m := range f.Mismatches {
		c := causeOf(m)
		c.counts = wrong[m]
		p := problemOf(c)
		p.Mismatches, p.Services[m.Service] = append(p.Mismatches, m), true
	}
	for _, b := range f.Blocks {
		p := problemOf(cause{counts: true, block: b.Cause, rule: b.Rule, setting: b.Setting, tunnel: b.Tunnel})
		p.Blocks = append(p.Blocks, b)
		for name := range b.Services {
			p.Services[name] = true
		}
	}
	slices.SortStableFunc(all, func(a, b *Problem) int {
		return cmp.Or(cmp.Compare(a.rank(), b.rank()), cmp.Compare(len(b.Services), len(a.Services)))
	})
	return all
}

func (p *Problem) rank() int {
	switch {
	case !p.Counts:
		return 2
	case len(p.Blocks) > 0:
		return 1
	}
	return 0
}

// Rule returns the other program's rule, or the policy, that is to blame. It may be zero.
func (p *Problem) Rule() ruleset.RuleRef {
	if len(p.Blocks) > 0 {
		return p.Blocks[0].Rule
	}
	m := p.Mismatches[0]
	if m.ForeignRule.IsZero() && m.Got.StoppedBy != nil {
		return *m.Got.StoppedBy
	}
	return m.ForeignRule
}
