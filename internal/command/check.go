// Package command holds the commands that look at a node once, or at files: check, trace, snapshot, diff and preflight.
//
// A command takes no verdict from a running exporter, so it works where there is none. It starts readers of its own, or
// loads files, and gives the result to the code that the exporter judges with. On a live node a change may be in
// flight, so check and trace let a mismatch settle before they report it.
//
// Each returns an exit code: [InSync], [Mismatch] or [CantTell]. An error is always CantTell.
package command

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/netip"
	"slices"
	"time"

	"proxyhealth_exporter/config"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/verdict"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/live"
	"proxyhealth_exporter/internal/read/source"
	"proxyhealth_exporter/internal/show/explain"
	"proxyhealth_exporter/internal/show/report"
	"proxyhealth_exporter/internal/show/ruletext"
	"proxyhealth_exporter/internal/show/terminal"
	"proxyhealth_exporter/probe"
)

// The exit codes.
const (
	InSync   = 0
	Mismatch = 1
	CantTell = 2
)

// Run is the check command. It writes the result to stdout and returns the exit code, which is CantTell with any error.
func Run(ctx context.Context, c *config.Config, stdout io.Writer) (int, error) {
	judge := judgeNode
	if c.Input.Saved() {
		judge = judgeFiles
	}
	r, err := judge(ctx, c)
	if err != nil {
		return afterError(ctx, err, stdout)
	}

	r.BlocksPass = !c.FailOn.Blocked
	code := exitCode(r)
	if target := targetOf(c); !target.IsZero() && !slices.ContainsFunc(r.Families[:], hasRoutes) {
		r.Notes = append(r.Notes, terminal.NoRulesFor+target.String()+"; it may be headless, or misspelt")
		code = CantTell
	}
	write := explain.WriteText
	if c.Check.JSON {
		write = explain.WriteJSON
	}
	return written(code, write(stdout, r))
}

func hasRoutes(f report.Family) bool { return len(f.Routes) > 0 }

// exitCode prefers a finding that is certain to a family that is unknown.
func exitCode(r *report.Report) int {
	switch {
	case !r.Passes(report.FailOn{Stale: true, Blocked: !r.BlocksPass}):
		return Mismatch
	case !r.Passes(report.FailOn{Unknown: true}):
		return CantTell
	}
	return InSync
}

// targetOf returns what --service names, if anything.
func targetOf(c *config.Config) service.Target {
	return cmp.Or(c.Check.Address, service.Target{Service: c.Check.Service})
}

// addRoutes lists where a target's traffic goes or, for the zero target, every Service's.
func addRoutes(r *report.Report, judge *verdict.Judge, target service.Target) {
	for _, f := range inet.Families() {
		if c := judge.Comparison(f); c != nil && (r.Saved == nil || r.Saved.Given[f] && r.Saved.Partial[f] == "") {
			r.Families[f].Routes = c.Routes(func(fe service.Frontend, o service.Owner) bool {
				return target.IsZero() || target.Matches(fe, o)
			})
		}
	}
}

func judgeFiles(ctx context.Context, c *config.Config) (*report.Report, error) {
	s, err := load(ctx, c)
	if err != nil {
		return nil, err
	}
	judge := verdict.NewJudge(verdict.Settings{StaleAfterFixed: true, Ignored: c.IgnoreServices, Done: ctx.Done()})
	r := report.New(s, judge.Next(s, nil))
	if ctx.Err() != nil {
		return nil, errInterrupted
	}
	if !s.API.Given {
		r.Notes = append(r.Notes, "with no --objects only the structure of the rules was checked, not whether they are current")
	}
	for _, f := range r.Families {
		if f.Omitted {
			r.Notes = append(r.Notes, fmt.Sprintf("no %v rules were given", f.IPFamily))
		}
	}
	if target := targetOf(c); !target.IsZero() || !s.API.Given {
		addRoutes(r, judge, target)
	}
	book := ruletext.NewBook(s.Saved.Text)
	r.RuleText = map[ruleset.RuleRef]string{}
	for _, ref := range r.Rules() {
		r.RuleText[ref] = book.Text(ctx, ref)
	}
	return r, nil
}

// judgeNode runs a probe of its own, with the settling time for its limit, until both families are decided.
func judgeNode(ctx context.Context, c *config.Config) (*report.Report, error) {
	logger := slog.New(slog.DiscardHandler)
	node, err := live.New(c, logger, nil)
	if err != nil {
		return nil, err
	}
	o := probe.Options{Node: node, NodeName: c.NodeName, Logger: logger, Settings: verdict.Settings{
		StaleAfter: c.Check.Settle, StaleAfterFixed: true, MinReadAge: c.StaleAfter, Ignored: c.IgnoreServices,
		Unhurried: true, Done: ctx.Done(),
	}}
	if target := targetOf(c); !target.IsZero() {
		o.Inspect = func(r *report.Report, judge *verdict.Judge) { addRoutes(r, judge, target) }
	}
	p := probe.New(o)
	defer node.Start(ctx, p.Run)()

	deadline := time.Now().Add(c.Check.Settle + patience)
	r := p.Report()
	for ; slices.ContainsFunc(r.Families[:], undecided) && time.Now().Before(deadline); r = p.Report() {
		if !source.Sleep(ctx, lookEvery) {
			return nil, errInterrupted
		}
	}
	result := *r
	result.Transitions = nil
	addConntrack(ctx, c, &result, netip.Addr{})
	return &result, nil
}

func undecided(f report.Family) bool {
	return f.Provisional || f.State() != verdict.Unknown && (f.Unanswered > 0 || f.YoungBlocks)
}
