// Package remedy works out what would mend a family, and whether restarting kube-proxy would.
//
// It returns shell commands for an operator. Nothing here, or anywhere in the exporter, runs them.
package remedy

import (
	"slices"
	"strings"

	"proxyhealth_exporter/internal/compare"
	"proxyhealth_exporter/internal/dataplane"
	"proxyhealth_exporter/internal/report"
	"proxyhealth_exporter/internal/ruleset"
	"proxyhealth_exporter/internal/service"
	"proxyhealth_exporter/internal/verdict"
)

// Answer is whether a restart of kube-proxy, and nothing else, would mend a problem. A worse answer is higher.
type Answer uint8

// The answers.
const (
	Yes Answer = iota
	CantTell
	No
)

// Kind is a sort of problem. Each has a remedy of its own.
type Kind uint8

// The kinds.
const (
	// Rewrite is anything that kube-proxy's first sync puts right.
	Rewrite Kind = iota
	// KeptChains is damage to nftables chains that kube-proxy takes to be right because they exist.
	KeptChains
	// BrokenTable is damage to the nftables table itself, such as the flag dormant.
	BrokenTable
	Leftover
	// ForeignRule is another program's rule that takes or stops traffic ahead of kube-proxy's.
	ForeignRule
	WrongNodeName
	FailingWrites
	// PortTaken is a healthCheckNodePort on which another program answers.
	PortTaken
	Blocked
)

// Problem is one thing to mend.
type Problem struct {
	Kind    Kind
	Restart Answer
	// Mismatch is an example of the problem, or Block is, or both are nil.
	Mismatch *compare.Mismatch
	Block    *compare.Block
}

// Plan is the remedy for one family.
type Plan struct {
	// Problems is empty when there is nothing to mend.
	Problems []Problem
	// Commands are in the order in which to run them. Those of kubectl come last, and the rest are for the node.
	Commands []string
}

// RestartHelps returns nil when there is nothing to mend, or it can't be known.
func (p Plan) RestartHelps() *bool {
	worst := Yes
	for _, problem := range p.Problems {
		worst = max(worst, problem.Restart)
	}
	if len(p.Problems) == 0 || worst == CantTell {
		return nil
	}
	return new(worst == Yes)
}

// maxProblems keeps a plan short enough to follow.
const maxProblems = 8

type planner struct {
	Plan
	commands
	restart bool
}

// For returns the plan for one family of a report.
func For(r *report.Report, f *report.Family) Plan {
	p := planner{commands: commands{r: r, f: f}}
	if f.State() == verdict.Stale {
		p.mendStale()
	}
	for i := range f.Blocks {
		p.add(Problem{Kind: Blocked, Restart: No, Block: &f.Blocks[i]}, p.unblock(f.Blocks[i])...)
	}
	if p.restart {
		p.Commands = append(p.Commands, p.restartKubeProxy())
	}
	return p.Plan
}

// add leaves out a problem that the commands so far already mend.
func (p *planner) add(problem Problem, commands ...string) {
	fresh := slices.DeleteFunc(slices.Clone(commands), func(c string) bool { return slices.Contains(p.Commands, c) })
	sameKind := slices.ContainsFunc(p.Problems, func(o Problem) bool { return o.Kind == problem.Kind })
	if sameKind && (len(fresh) == 0 || len(p.Problems) >= maxProblems) {
		return
	}
	p.Problems, p.Commands = append(p.Problems, problem), append(p.Commands, fresh...)
}

func (p *planner) mendStale() {
	var own, foreign []*compare.Mismatch
	leftovers, culprits := map[dataplane.Backend]bool{}, map[ruleset.RuleRef]bool{}
	for _, m := range p.f.Wrong {
		switch {
		case m.Reason == service.Shadowed:
			if !leftovers[m.Leftover] {
				leftovers[m.Leftover] = true
				p.add(Problem{Kind: Leftover, Restart: p.clearsLeftover(m.Leftover), Mismatch: m}, p.removeLeftover(m.Leftover)...)
				// IPVS mode has chains of the same names, which a restart writes again.
				p.restart = p.restart || p.f.Judged == dataplane.BackendIPVS
			}
		case !m.Culprit.IsZero():
			if !culprits[m.Culprit] {
				culprits[m.Culprit], foreign = true, append(foreign, m)
			}
		case m.HealthCode < 0:
			p.add(Problem{Kind: PortTaken, Restart: No, Mismatch: m}, p.showListener(m.Frontend.Port))
		default:
			own = append(own, m)
		}
	}
	// A later rule goes first, so that the positions of the others still hold.
	slices.SortStableFunc(foreign, func(a, b *compare.Mismatch) int { return b.Culprit.Position - a.Culprit.Position })
	for _, m := range foreign {
		p.add(Problem{Kind: ForeignRule, Restart: No, Mismatch: m}, p.remove(m.Culprit))
	}
	if len(own) > 0 || len(p.Problems) == 0 {
		p.mendOwn(own)
	}
}

// mendOwn handles what is wrong with kube-proxy's own work.
func (p *planner) mendOwn(wrong []*compare.Mismatch) {
	config := p.r.KubeProxy.Proxy.Config
	switch {
	case config != nil && config.NodeName != "" && p.r.Node != "" && !strings.EqualFold(config.NodeName, p.r.Node):
		p.add(Problem{Kind: WrongNodeName, Restart: No})
		return
	case p.f.SyncsFailing && !p.editedByOthers():
		p.add(Problem{Kind: FailingWrites, Restart: No}, p.showKubeProxyLog())
		return
	}
	p.restart = true
	if p.f.Judged != dataplane.BackendNFTables || !p.mendNFTables(wrong) {
		p.add(Problem{Kind: Rewrite, Restart: Yes})
	}
}

// editedByOthers reports whether the rules were edited, which can itself be why kube-proxy's writes fail.
func (p *planner) editedByOthers() bool {
	n := len(p.f.Changes)
	return n > 0 && p.f.Changes[n-1].Effect == compare.Broke
}

// clearsLeftover tells whether kube-proxy removes a leftover ruleset. When it starts it removes those
// of the other modes, but of iptables only the variant that its own image picks, which it doesn't name.
func (p *planner) clearsLeftover(leftover dataplane.Backend) Answer {
	if leftover.IPTables() && p.f.Judged.IPTables() {
		return No
	}
	return CantTell
}
