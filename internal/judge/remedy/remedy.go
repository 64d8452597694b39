// Package remedy works out what would mend a family, and whether restarting kube-proxy would.
//
// A remedy is a list of typed edits, such as "accept this ahead of that rule". It is made to a copy of the node first,
// and becomes commands only if, there, it mends what it is for and changes the fate of no other connection.
//
// Nothing here, or anywhere in the exporter, runs the commands. They are pasted as root, minutes after the report and
// sometimes twice, so each command:
//
//   - names what it changes by content or by handle, never by position;
//   - is harmless when it is run late, or again;
//   - sets no policy, and flushes or clears nothing, that isn't kube-proxy's own;
//   - opens no more than was reported as blocked, and skips no rule that stands behind the block.
//
// Where that can't be promised the problem has no command, and the advice says what a person must decide.
//
// A plan uses nothing that only a running exporter knows, such as the history of changes, so /status, check and a
// snapshot of one node give the same one.
package remedy

import (
	"fmt"
	"net/http"
	"slices"
	"strings"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/verdict"
	"proxyhealth_exporter/internal/judge/whatif"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kubeproxy"
	"proxyhealth_exporter/internal/show/report"
	"proxyhealth_exporter/internal/show/shell"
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
	DormantTable
	// AddedChain is a base chain with a policy of drop that someone has added to kube-proxy's nftables table.
	AddedChain
	Leftover
	// TwoRulesets is a leftover where nothing shows which of two rulesets kube-proxy keeps up.
	TwoRulesets
	// ForeignRule is another program's rule that takes or stops traffic ahead of kube-proxy's.
	ForeignRule
	WrongNodeName
	// FailingWrites has the answer CantTell where it isn't known whether they still fail, or in which family.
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
	// Firewall is the program that a block's rule is from, if that is known.
	Firewall Firewall
	// HasCommand is false where a person must decide what to do.
	HasCommand bool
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

// maxOfAKind keeps a plan short enough to follow.
const maxOfAKind = 8

type planner struct {
	Plan
	r *report.Report
	f *report.Family
	// state is the family with the edits so far, and writer words them.
	state  *whatif.State
	writer Writer
	// These ask for kubectl's commands, which follow all others.
	readLog, restart bool
}

// For returns the plan for one family of a report.
func For(r *report.Report, f *report.Family) Plan {
	p := planner{r: r, f: f, state: stateOf(r, f)}
	p.writer = Writer{Report: r, Family: f.IPFamily, Text: func(rule ruleset.RuleRef) string {
		for known, text := range r.RuleText { // an earlier edit may have moved the rule
			if known.Identity() == rule.Identity() {
				return text
			}
		}
		return ""
	}}
	if f.State() == verdict.Stale {
		p.mendStale()
	}
	p.unblock()
	p.addKubectl()
	return p.Plan
}

func (p *planner) add(problem Problem, commands ...string) {
	problem.HasCommand = len(commands) > 0
	p.Problems = append(p.Problems, problem)
	for _, command := range commands {
		if !slices.Contains(p.Commands, command) {
			p.Commands = append(p.Commands, command)
		}
	}
}

func (p *planner) addKubectl() {
	node := p.r.Node
	if node == "" {
		node = "NODE"
	}
	pod := shell.Command("-l", "k8s-app=kube-proxy", "--field-selector", "spec.nodeName="+node)
	// The log goes with the pod, and may be all that explains the other family.
	otherFails := p.r.KubeProxy.Writes(p.f.IPFamily.Other()) == kubeproxy.WritesFail
	if p.readLog || p.restart && otherFails {
		p.Commands = append(p.Commands,
			`kubectl -n kube-system logs --tail=50 -c kube-proxy "$(kubectl -n kube-system get pod -o name `+pod+`)"`)
	}
	if p.restart {
		p.Commands = append(p.Commands, "kubectl -n kube-system delete pod "+pod)
	}
}

func (p *planner) mendStale() {
	var own []*compare.Mismatch
	leftovers, foreignRules, takenPorts := map[dataplane.Backend]bool{}, map[ruleset.RuleRef]bool{}, 0
	for _, m := range p.f.Wrong {
		switch {
		case m.Reason == service.Shadowed:
			if !leftovers[m.Leftover] {
				leftovers[m.Leftover] = true
				p.mendLeftover(m)
			}
		case !m.ForeignRule.IsZero():
			if !foreignRules[m.ForeignRule] && len(foreignRules) < maxOfAKind {
				foreignRules[m.ForeignRule] = true
				p.add(Problem{Kind: ForeignRule, Restart: No, Mismatch: m}, p.deleteRule(m)...)
			}
		case m.HealthCode < 0:
			if takenPorts++; takenPorts <= maxOfAKind {
				p.add(Problem{Kind: PortTaken, Restart: No, Mismatch: m}, fmt.Sprintf("ss -ltnp sport = :%d", m.Frontend.Port))
			}
		default:
			own = append(own, m)
		}
	}
	if len(own) > 0 || len(p.Problems) == 0 {
		p.mendOwn(own)
	}
}

// mendOwn handles what is wrong with kube-proxy's own work.
func (p *planner) mendOwn(wrong []*compare.Mismatch) {
	config := p.r.KubeProxy.Proxy.Config
	if config != nil && config.NodeName != "" && p.r.Node != "" && !strings.EqualFold(config.NodeName, p.r.Node) {
		p.add(Problem{Kind: WrongNodeName, Restart: No})
		return
	}
	dormant := p.wakeTable()
	switch writes := p.writesBehind(wrong); {
	case dormant: // which is itself why its writes fail, if they do
	case writes == kubeproxy.WritesFail:
		p.add(Problem{Kind: FailingWrites, Restart: No})
		p.readLog = true
		return
	case writes == kubeproxy.WritesMayFail:
		p.add(Problem{Kind: FailingWrites, Restart: CantTell})
		p.readLog = true
	}
	p.restart = true
	addedChain, keptChains := p.noteAddedChain(), p.mendKeptChains(wrong)
	if !dormant && !addedChain && !keptChains {
		p.add(Problem{Kind: Rewrite, Restart: Yes})
	}
}

// writesBehind tells whether failing writes are behind some mismatches. While either family's
// fail, kube-proxy is unhealthy, and answers 503 on every healthCheckNodePort.
func (p *planner) writesBehind(wrong []*compare.Mismatch) kubeproxy.Writes {
	writes := p.r.KubeProxy.Writes(p.f.IPFamily)
	inRules := func(m *compare.Mismatch) bool { return m.HealthCode != http.StatusServiceUnavailable }
	if len(wrong) > 0 && !slices.ContainsFunc(wrong, inRules) {
		writes = max(writes, p.r.KubeProxy.Writes(p.f.IPFamily.Other()))
	}
	return writes
}
