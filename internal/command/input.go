package command

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/netip"
	"slices"
	"time"

	"proxyhealth_exporter/config"
	"proxyhealth_exporter/internal/node/snapshot"
	"proxyhealth_exporter/internal/read/capture"
	"proxyhealth_exporter/internal/read/kernel/conntrack"
	"proxyhealth_exporter/internal/read/live"
	"proxyhealth_exporter/internal/read/source"
	"proxyhealth_exporter/internal/show/report"
)

const (
	// patience is how long a large node may take to read.
	patience  = time.Minute
	lookEvery = 50 * time.Millisecond
)

var errInterrupted = errors.New("interrupted")

// load reads the files that the command was given.
func load(ctx context.Context, c *config.Config) (*snapshot.Snapshot, error) {
	return capture.Load(ctx, filesOf(c))
}

func filesOf(c *config.Config) capture.Files {
	files := capture.Files{Rules: c.Input.Rules, Objects: c.Input.Objects, Snapshot: c.Input.Snapshot}
	if c.NodeNameSet {
		files.NodeName = c.NodeName
	}
	return files
}

// afterError ends a command that could not get its input. Some files can be read by running it again in a user namespace.
func afterError(ctx context.Context, err error, stdout io.Writer) (int, error) {
	confined, ok := errors.AsType[*capture.NamespaceError](err)
	if !ok {
		return CantTell, err
	}
	code, err := confined.Rerun(ctx, stdout)
	if err != nil {
		return CantTell, err
	}
	return code, nil
}

// reader reads this node for a command.
type reader struct{ *live.Node }

// readNode starts the readers. stop ends them.
func readNode(ctx context.Context, c *config.Config) (_ *reader, stop func(), _ error) {
	node, err := live.New(c, slog.New(slog.DiscardHandler), nil)
	if err != nil {
		return nil, nil, err
	}
	return &reader{Node: node}, node.Start(ctx), nil
}

// whole returns a snapshot once every source has answered or failed, or else after as long as a large node may take.
func (r *reader) whole(ctx context.Context) (*snapshot.Snapshot, error) {
	untried := func(rules snapshot.Rules) bool { return !rules.Status.Tried }
	for deadline := time.Now().Add(patience); ; {
		s := r.Snapshot()
		tried := s.KubeProxy.Status.Tried && s.HostStatus.Tried && (!s.API.Given || s.API.Status.Tried) &&
			!slices.ContainsFunc(slices.Concat(s.Rules[:]...), untried)
		if tried || time.Now().After(deadline) {
			return s, nil
		}
		if !source.Sleep(ctx, lookEvery) {
			return nil, errInterrupted
		}
	}
}

// addConntrack makes one pass over the node's conntrack table for a report, unless that is turned off. The connections
// of client, if it is valid, are also counted apart.
func addConntrack(ctx context.Context, c *config.Config, r *report.Report, client netip.Addr) {
	if !c.Conntrack {
		return
	}
	q := r.Question()
	if q != nil {
		q.Once, q.Client = true, client
	}
	start := time.Now()
	pass, err := new(conntrack.Reader).Read(ctx, q)
	r.AddConntrack(conntrack.Reading{Status: source.Status{}.Record(start, err), Pass: pass})
	if err != nil {
		r.Notes = append(r.Notes, fmt.Sprintf("recent connections and stale UDP flows were not looked at: %v", err))
	}
}
