package probe

import (
	"context"
	"log/slog"
	"slices"
	"time"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/traffic"
	"proxyhealth_exporter/internal/judge/verdict"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/read/source"
	"proxyhealth_exporter/internal/show/explain"
	"proxyhealth_exporter/internal/show/report"
)

const (
	maxTransitions = 20
	// warningGap keeps a warning that comes and goes from filling the log.
	warningGap = time.Minute
)

// logbook writes one line for each way in which a report differs from the one before.
type logbook struct {
	logger *slog.Logger
	capped bool
	// warned holds when each warning that is still in force, or lately was, was last logged.
	warned inet.PerFamily[map[report.Warning]time.Time]
}

// record logs what is new in r, and fills in its history of states.
func (l *logbook) record(before, r *report.Report, staleAfterCapped bool) {
	if staleAfterCapped && !l.capped {
		l.logger.Warn("kube-proxy's sync period is very long, so stale-after is capped; --health.stale-after overrides it",
			"sync_period", r.KubeProxy.Proxy.Config.SyncPeriod, "stale_after", r.StaleAfter)
	}
	l.capped, r.Transitions = staleAfterCapped, before.Transitions
	for _, family := range inet.Families() {
		was, f := &before.Families[family], &r.Families[family]
		logger := func() *slog.Logger { return l.logger.With("ip_family", family.String()) }
		logSources(logger, was, f)
		logChanges(logger, was, f)
		if f.Since = was.Since; f.State() != was.State() {
			f.Since = r.At
			logState(logger(), r, was.State(), f)
		}
		addTransition(r, was, f)
		logBlocks(logger, r, was, f)
		logPeers(logger, was, f)
		l.logWarnings(logger, r, was, f)
	}
}

// familyLogger makes a logger on demand, since most passes log nothing.
type familyLogger func() *slog.Logger

func addTransition(r *report.Report, was, f *report.Family) {
	t := report.Transition{
		At: r.At, Family: f.IPFamily, From: was.State(), To: f.State(), WasBlocked: was.Causes(), Blocked: f.Causes(),
	}
	if t.From != t.To || !slices.Equal(t.WasBlocked, t.Blocked) {
		t.Message = explain.TransitionMessage(r, t)
		r.Transitions = append(slices.Clone(r.Transitions[max(len(r.Transitions)+1-maxTransitions, 0):]), t)
	}
}

func logState(logger *slog.Logger, r *report.Report, from verdict.State, f *report.Family) {
	level := slog.LevelInfo
	if !f.State().Passes() {
		level = slog.LevelWarn
	}
	attrs := []slog.Attr{
		slog.String("from", string(from)), slog.String("state", string(f.State())),
		slog.String("backend", string(f.Backend)), slog.String("reason", explain.Message(r, f)),
	}
	if detail := explain.Detail(r, f); detail != "" {
		attrs = append(attrs, slog.String("detail", detail))
	}
	logger.LogAttrs(context.Background(), level, "State changed", attrs...)
}

// logSources covers the readers of the kernel. The others log for themselves.
func logSources(logger familyLogger, was, f *report.Family) {
	for _, s := range f.Sources {
		if !slices.Contains([]source.Name{source.NFTables, source.Legacy, source.IPVS, source.Host}, s.Name) {
			continue
		}
		wasFailing := slices.ContainsFunc(was.Sources, func(o report.Source) bool { return o.Name == s.Name && o.Failing() })
		switch {
		case s.Failing() && !wasFailing:
			logger().Error("Can't read the kernel", "source", s.Name, "err", s.Err)
		case !s.Failing() && wasFailing:
			logger().Info("Reading the kernel again", "source", s.Name)
		}
	}
}

func logChanges(logger familyLogger, was, f *report.Family) {
	for _, c := range f.Changes {
		if n := len(was.Changes); n > 0 && c.Number <= was.Changes[n-1].Number {
			continue
		}
		level := slog.LevelInfo
		if c.Effect == compare.Broke {
			level = slog.LevelWarn
		}
		attrs := []slog.Attr{
			slog.String("effect", string(c.Effect)), slog.String("backend", string(c.Backend)), slog.Int("frontends", c.Frontends),
		}
		if c.PID != 0 {
			attrs = append(attrs, slog.String("process", c.Process), slog.Uint64("pid", uint64(c.PID)))
		}
		logger().LogAttrs(context.Background(), level, "Rules changed", append(attrs, slog.String("detail", explain.Change(c)))...)
	}
}

func logBlocks(logger familyLogger, r *report.Report, was, f *report.Family) {
	for _, cause := range f.Causes() {
		if was.BlockedFrontends[cause] == 0 {
			i := slices.IndexFunc(f.Blocks, func(b compare.Block) bool { return b.Cause == cause })
			logger().Warn("Traffic is blocked", "cause", cause, "frontends", f.BlockedFrontends[cause],
				"detail", explain.Block(r, f.Blocks[i]))
		}
	}
	for _, cause := range was.Causes() {
		if f.BlockedFrontends[cause] == 0 {
			logger().Info("Traffic is no longer blocked", "cause", cause)
		}
	}
}

// logPeers writes one line for a pass, however many peers it finds: a node that is cut off finds them all silent.
func logPeers(logger familyLogger, was, f *report.Family) {
	before, now := was.Traffic.Silent, f.Traffic.Silent
	if slices.Equal(before, now) {
		return
	}
	if nodes := peersOnlyIn(now, before); len(nodes) > 0 {
		logger().Warn("Peer is silent", "peer", explain.FewNodes(nodes), "silent_peers", len(now),
			"unanswered", f.Traffic.Unanswered, "answered", f.Traffic.Answered)
	}
	if nodes := peersOnlyIn(before, now); len(nodes) > 0 {
		logger().Info("Peer is no longer found silent", "peer", explain.FewNodes(nodes), "silent_peers", len(now))
	}
}

func peersOnlyIn(some, others []traffic.Peer) (nodes []string) {
	known := map[string]bool{}
	for _, p := range others {
		known[p.Node] = true
	}
	for _, p := range some {
		if !known[p.Node] {
			nodes = append(nodes, p.Node)
		}
	}
	return nodes
}

func (l *logbook) logWarnings(logger familyLogger, r *report.Report, was, f *report.Family) {
	if l.warned[f.IPFamily] == nil {
		l.warned[f.IPFamily] = map[report.Warning]time.Time{}
	}
	warned := l.warned[f.IPFamily]
	for _, w := range report.Warnings() {
		at, logged := warned[w]
		switch applies := f.Warning(w) > 0; {
		case applies && !logged:
			warned[w] = r.At
			logger().Warn("Warning", "reason", w, "detail", explain.Warning(r, f, w))
		case !applies && logged && was.Warning(w) == 0 && r.At.Sub(at) > min(warningGap, r.StaleAfter):
			delete(warned, w)
			logger().Info("Warning has ended", "reason", w)
		}
	}
}
