// Package check is the check command: one comparison, of this node or of files.
package check

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"time"

	"proxyhealth_exporter/config"
	"proxyhealth_exporter/internal/kernel/conntrack"
	"proxyhealth_exporter/internal/monitor"
	"proxyhealth_exporter/internal/report"
	"proxyhealth_exporter/internal/service"
	"proxyhealth_exporter/internal/source"
	"proxyhealth_exporter/internal/status"
	"proxyhealth_exporter/probe"
)

// The exit codes.
const (
	InSync   = 0
	Mismatch = 1
	CantTell = 2
)

// patience is how long, beyond the settling time, a large node may take to read.
const patience = time.Minute

// Run writes the result to stdout and returns the exit code, which is CantTell with any error.
func Run(ctx context.Context, c *config.Config, stdout io.Writer) (int, error) {
	compareOnce := live
	if len(c.Check.Rules) > 0 {
		compareOnce = offline
	}
	r, err := compareOnce(ctx, c)
	var confined *namespaceError
	if errors.As(err, &confined) {
		return confined.rerun(ctx, stdout)
	}
	if err != nil {
		return CantTell, err
	}

	code := exitCode(r)
	if name := c.Check.Service; !name.IsZero() && !slices.ContainsFunc(r.Families[:], func(f report.Family) bool { return len(f.Routes) > 0 }) {
		r.Notes = append(r.Notes, fmt.Sprintf("no rules are called for or programmed for %v; it may be headless, or misspelt", name))
		code = CantTell
	}
	write := status.WriteText
	if c.Check.JSON {
		write = status.WriteJSON
	}
	if err := write(stdout, r); err != nil {
		return CantTell, err
	}
	return code, nil
}

// exitCode prefers a mismatch that is certain to a family that is unknown.
func exitCode(r *report.Report) int {
	switch {
	case slices.ContainsFunc(r.Families[:], func(f report.Family) bool { return f.State == report.Stale }):
		return Mismatch
	case r.Healthy():
		return InSync
	}
	return CantTell
}

// live runs a probe of its own, with the settling time for its limit, until both families are decided.
func live(ctx context.Context, c *config.Config) (*report.Report, error) {
	once := *c
	once.StartupJitter, once.Conntrack = 0, false
	sources, err := monitor.NewSources(&once, slog.New(slog.DiscardHandler), nil)
	if err != nil {
		return nil, err
	}
	sources.Options.StaleAfter, sources.Options.StaleAfterFixed = c.Check.Settle, true
	if name := c.Check.Service; !name.IsZero() {
		sources.Options.Routes = func(n service.Name) bool { return n == name }
	}
	p := probe.New(sources.Options)
	defer sources.Start(ctx, p.Run)()

	deadline := time.Now().Add(c.Check.Settle + patience)
	r := p.Report()
	for ; slices.ContainsFunc(r.Families[:], undecided) && time.Now().Before(deadline); r = p.Report() {
		if !source.Sleep(ctx, 50*time.Millisecond) {
			return nil, errors.New("interrupted")
		}
	}
	result := *r
	result.Transitions = nil
	if c.Conntrack {
		if counts, err := conntrack.Read(ctx, r.StaleFlow); err == nil {
			for f := range result.Families {
				result.Families[f].Conntrack = &counts[f]
			}
		}
	}
	return &result, nil
}

func undecided(f report.Family) bool { return f.Provisional }
