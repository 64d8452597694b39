// Command proxyhealth_exporter compares the Service rules in the kernel with
// the Kubernetes API, and reports on each IP family.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	versioncollector "github.com/prometheus/client_golang/prometheus/collectors/version"
	"github.com/prometheus/common/promslog"
	"github.com/prometheus/common/version"

	"proxyhealth_exporter/collector"
	"proxyhealth_exporter/config"
	"proxyhealth_exporter/internal/buildinfo"
	"proxyhealth_exporter/internal/command"
	"proxyhealth_exporter/internal/gctune"
	"proxyhealth_exporter/internal/judge/traffic"
	"proxyhealth_exporter/internal/judge/verdict"
	"proxyhealth_exporter/internal/read/live"
	"proxyhealth_exporter/internal/server"
	"proxyhealth_exporter/internal/show/explain"
	"proxyhealth_exporter/internal/show/report"
	"proxyhealth_exporter/probe"
)

const program = "proxyhealth_exporter"

// A usage error is 2, which for check also means "can't tell".
const exitFailure, exitUsage = 1, 2

func main() {
	buildinfo.Fill()
	code, err := run(os.Args[1:], os.Stdout)
	if err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", program, err)
	}
	os.Exit(code)
}

func run(args []string, stdout io.Writer) (int, error) {
	c, err := config.Parse(args, stdout)
	switch {
	case errors.Is(err, config.ErrDone):
		return 0, nil
	case err != nil:
		return exitUsage, err
	}
	gctune.Start()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	switch {
	case c.Check != nil:
		return command.Run(ctx, c, stdout)
	case c.Snapshot != nil:
		return command.Snapshot(ctx, c, stdout, os.Stderr)
	case c.Trace != nil:
		return command.Trace(ctx, c, stdout)
	case c.Diff != nil:
		return command.Diff(ctx, c, stdout)
	case c.Preflight != nil:
		return command.Preflight(ctx, c, stdout)
	}
	return serve(ctx, c)
}

func serve(ctx context.Context, c *config.Config) (int, error) {
	logger := promslog.New(c.Log)
	var p *probe.Probe
	latest := func() *report.Report { return p.Report() }
	var question func() *traffic.Question
	if c.Conntrack {
		question = func() *traffic.Question { return latest().Question() }
	}
	node, err := live.New(c, logger, question)
	if err != nil {
		return exitUsage, err
	}
	metrics := collector.New(latest, c.MismatchInfo)
	p = probe.New(probe.Options{
		Node: node, NodeName: c.NodeName, FailOn: c.FailOn, Logger: logger, OnProgrammed: metrics.ObserveProgramming,
		Settings: verdict.Settings{
			StaleAfter: c.StaleAfter, StaleAfterFixed: c.StaleAfterSet, MinReadAge: live.MinReadAge, Ignored: c.IgnoreServices,
			Done: ctx.Done(),
		},
	})

	registry := prometheus.NewRegistry()
	registry.MustRegister(metrics, versioncollector.NewCollector(program),
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))

	logger.Info("Starting "+program, "version", version.Info(), "node", c.NodeName, "api", node.HasAPI())
	defer node.Start(ctx, p.Run)()
	err = server.Serve(ctx, server.Options{
		Web: c.Web, TelemetryPath: c.TelemetryPath, Gatherer: registry, Logger: logger,
		Healthz: metrics.CountHealthz(p), Status: explain.Handler(latest), StatusAllowRemote: c.StatusAllowRemote,
	})
	if err != nil {
		return exitFailure, err
	}
	return 0, nil
}
