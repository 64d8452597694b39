package command

import (
	"context"
	"fmt"
	"io"

	"golang.org/x/sync/errgroup"

	"proxyhealth_exporter/config"
	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/preflight"
	"proxyhealth_exporter/internal/judge/verdict"
	"proxyhealth_exporter/internal/judge/whatif"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/node/snapshot"
	"proxyhealth_exporter/internal/read/capture"
	"proxyhealth_exporter/internal/read/kernel/ipset"
	"proxyhealth_exporter/internal/show/explain"
	"proxyhealth_exporter/internal/show/report"
	"proxyhealth_exporter/internal/show/ruletext"
	"proxyhealth_exporter/internal/show/terminal"
)

// judged is a node that is ready to be compared.
type judged struct {
	explain.Rules
	// states holds nil for a family of which too little is known.
	states inet.PerFamily[*whatif.State]
}

// judgeOnce judges a snapshot. others and text read what its tables leave out.
func judgeOnce(ctx context.Context, c *config.Config, s *snapshot.Snapshot, others *netfilter.Plain, text ruletext.Source) *judged {
	judge := verdict.NewJudge(verdict.Settings{StaleAfter: c.StaleAfter, StaleAfterFixed: true, Done: ctx.Done()})
	book := ruletext.NewBook(text)
	j := &judged{Rules: explain.Rules{
		Report: report.New(s, judge.Next(s, nil)), Text: func(rule ruleset.RuleRef) string { return book.Text(ctx, rule) },
	}}
	for _, f := range inet.Families() {
		if family := &j.Families[f]; family.SeesRules() && compare.ViewOf(s.API) != compare.Listing {
			j.states[f] = &whatif.State{
				Served: *judge.Comparison(f).Served(), Backend: family.Judged, Host: s.Host, Tables: family.AllTables(), Others: others,
			}
			if compare.ViewOf(s.API) == compare.Listed {
				j.states[f].API = &s.API.Cluster
			}
		}
	}
	return j
}

func judgeSaved(ctx context.Context, c *config.Config, s *snapshot.Snapshot) *judged {
	return judgeOnce(ctx, c, s, &netfilter.Plain{OnDemand: s.Saved.OnDemand, ReadIPSet: s.Saved.IPSet}, s.Saved.Text)
}

// Diff is the diff command. It writes to stdout and returns the exit code, which is CantTell with any error.
func Diff(ctx context.Context, c *config.Config, stdout io.Writer) (int, error) {
	var (
		nodes   [2]*judged
		loading errgroup.Group
	)
	for i, file := range []string{c.Diff.Before, c.Diff.After} {
		loading.Go(func() error {
			s, err := capture.Load(ctx, capture.Files{Snapshot: file})
			if err == nil {
				nodes[i] = judgeSaved(ctx, c, s)
			}
			return err
		})
	}
	if err := loading.Wait(); err != nil {
		return CantTell, err
	}
	before, after := nodes[0], nodes[1]
	if before.Node != after.Node && before.Node != "" && after.Node != "" {
		return CantTell, fmt.Errorf("the snapshots are of different nodes, %q and %q", before.Node, after.Node)
	}

	d := explain.NewDiff(before.Rules, after.Rules)
	for _, f := range inet.Families() {
		switch {
		case before.Families[f].Omitted && after.Families[f].Omitted:
		case before.states[f] == nil || after.states[f] == nil:
			d.AddUnknown(f, before.states[f] != nil)
		default:
			d.Add(f, whatif.Between(before.states[f], after.states[f], whatif.Options{Done: ctx.Done()}))
		}
	}
	lacksAPI := func(s *whatif.State) bool { return s != nil && s.API == nil }
	if lacksAPI(before.states[0]) || lacksAPI(before.states[1]) || lacksAPI(after.states[0]) || lacksAPI(after.states[1]) {
		d.Notes = append(d.Notes, "without the API's objects in both snapshots, changes that it called for count too")
	}

	code := InSync
	switch {
	case ctx.Err() != nil:
		return CantTell, errInterrupted
	case len(d.Differences) > 0:
		code = Mismatch
	case len(d.Undecided) > 0:
		code = CantTell
	}
	if c.Diff.JSON {
		return written(code, explain.WriteAsJSON(stdout, d))
	}
	return written(code, d.WriteText(stdout))
}

// written returns a command's exit code, given how the writing of its result went.
func written(code int, err error) (int, error) {
	if err != nil {
		return CantTell, err
	}
	return code, nil
}

// Preflight is the preflight command. It writes to stdout and returns the exit code, which is CantTell with any error.
func Preflight(ctx context.Context, c *config.Config, stdout io.Writer) (int, error) {
	if c.Input.Saved() {
		s, err := load(ctx, c)
		if err != nil {
			return afterError(ctx, err, stdout)
		}
		if c.NodeNameSet && s.NodeName != "" && s.NodeName != c.NodeName {
			return CantTell, fmt.Errorf("the snapshot is of the node %q, and not of %q", s.NodeName, c.NodeName)
		}
		return writePreflight(ctx, c, judgeSaved(ctx, c, s), s.Details, stdout)
	}
	node, stop, err := readNode(ctx, c)
	if err != nil {
		return CantTell, err
	}
	defer stop()
	s, err := node.whole(ctx)
	if err != nil {
		return CantTell, err
	}
	chains, chainsDone := node.OnDemand(ctx)
	defer chainsDone()
	ipsets := ipset.NewReader(ctx)
	defer ipsets.Close()
	text, textDone := node.Text(ctx)
	defer textDone()
	details := node.Details(ctx, s, c.Conntrack)
	return writePreflight(ctx, c, judgeOnce(ctx, c, s, &netfilter.Plain{OnDemand: chains, ReadIPSet: ipsets.IPSet}, text), details, stdout)
}

func writePreflight(ctx context.Context, c *config.Config, j *judged, details snapshot.Details, stdout io.Writer) (int, error) {
	node := preflight.Node{Report: j.Report, Details: details, Text: j.Text, Done: ctx.Done()}
	var unknown []inet.Family
	for _, f := range inet.Families() {
		switch family := &j.Families[f]; {
		case family.Omitted || family.State() == verdict.Unused:
		case j.states[f] == nil, j.states[f].API == nil && family.Down(): // nothing then tells of the Services
			unknown = append(unknown, f)
		default:
			node.States[f] = j.states[f]
		}
	}
	result := explain.Preflight(node, preflight.ToNFTables(node), unknown)
	code := InSync
	switch {
	case ctx.Err() != nil:
		return CantTell, errInterrupted
	case result.Ready == nil:
		code = CantTell
	case !*result.Ready:
		code = Mismatch
	}
	if c.Preflight.JSON {
		return written(code, explain.WriteAsJSON(stdout, result))
	}
	var p terminal.Printer
	p.Preflight(result)
	_, err := p.WriteTo(stdout)
	return written(code, err)
}
