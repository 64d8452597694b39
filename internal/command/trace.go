package command

import (
	"cmp"
	"context"
	"io"
	"time"

	"proxyhealth_exporter/config"
	"proxyhealth_exporter/internal/judge/follow"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/verdict"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/node/snapshot"
	"proxyhealth_exporter/internal/read/kernel/ipset"
	"proxyhealth_exporter/internal/read/source"
	"proxyhealth_exporter/internal/show/explain"
	"proxyhealth_exporter/internal/show/report"
	"proxyhealth_exporter/internal/show/ruletext"
)

// Trace is the trace command. It writes to stdout and returns the exit code, which is CantTell with any error.
func Trace(ctx context.Context, c *config.Config, stdout io.Writer) (int, error) {
	t := tracing{Config: c, stdout: stdout, judge: verdict.NewJudge(verdict.Settings{
		StaleAfter: c.Trace.Settle, StaleAfterFixed: true, MinReadAge: c.StaleAfter, Ignored: c.IgnoreServices,
		Unhurried: true, Done: ctx.Done(),
	})}
	if !c.Input.Saved() {
		return t.node(ctx)
	}
	s, err := load(ctx, c)
	if err != nil {
		return afterError(ctx, err, stdout)
	}
	return t.write(ctx, t.follow(s, s.Saved.OnDemand, s.Saved.IPSet), s.Saved.Text)
}

type tracing struct {
	*config.Config
	stdout io.Writer
	judge  *verdict.Judge
}

// node traces until the connection is right, or the settling time is over, since a change may be in flight.
func (t *tracing) node(ctx context.Context) (int, error) {
	const retraceEvery = 250 * time.Millisecond
	node, stop, err := readNode(ctx, t.Config)
	if err != nil {
		return CantTell, err
	}
	defer stop()
	var deadline time.Time
	for {
		s, err := node.whole(ctx)
		if err != nil {
			return CantTell, err
		}
		traces := t.followOnNode(ctx, node, s)
		if deadline.IsZero() {
			deadline = time.Now().Add(t.Trace.Settle)
		}
		if traces.Worst() != follow.Wrong || time.Now().After(deadline) {
			addConntrack(ctx, t.Config, traces.Report, cmp.Or(t.Trace.From, &service.Client{}).Addr)
			text, done := node.Text(ctx)
			defer done()
			return t.write(ctx, traces, text)
		}
		if !source.Sleep(ctx, retraceEvery) {
			return CantTell, errInterrupted
		}
	}
}

// followOnNode reads what the connections meet, and the readers don't keep, from the kernel.
func (t *tracing) followOnNode(ctx context.Context, node *reader, s *snapshot.Snapshot) *follow.Traces {
	others, done := node.OnDemand(ctx)
	defer done()
	ipsets := ipset.NewReader(ctx)
	defer ipsets.Close()
	return t.follow(s, others, ipsets.IPSet)
}

// follow judges a snapshot, and traces the target in it.
func (t *tracing) follow(
	s *snapshot.Snapshot, others ruleset.OnDemand, ipsets func(string) *ruleset.IPSet,
) *follow.Traces {
	node := follow.Node{
		Report: report.New(s, t.judge.Next(s, nil)), Judge: t.judge, API: s.API,
		Others: &netfilter.Plain{OnDemand: others, ReadIPSet: ipsets},
	}
	return follow.Target(node, t.Trace.To, t.Trace.From)
}

func (t *tracing) write(ctx context.Context, traces *follow.Traces, text ruletext.Source) (int, error) {
	if ctx.Err() != nil {
		return CantTell, errInterrupted
	}
	if len(traces.Frontends) == 0 {
		return CantTell, explain.NothingToTrace(traces)
	}
	write := explain.WriteTraceText
	if t.Trace.JSON {
		write = explain.WriteTraceJSON
	}
	if err := write(ctx, t.stdout, traces, ruletext.NewBook(text)); err != nil {
		return CantTell, err
	}
	switch traces.Worst() {
	case follow.Right:
		return InSync, nil
	case follow.Unknown:
		return CantTell, nil
	default:
		return Mismatch, nil
	}
}
