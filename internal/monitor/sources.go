package monitor

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"proxyhealth_exporter/config"
	"proxyhealth_exporter/internal/cluster"
	"proxyhealth_exporter/internal/kernel/conntrack"
	"proxyhealth_exporter/internal/kernel/ipvs"
	"proxyhealth_exporter/internal/kernel/legacy"
	"proxyhealth_exporter/internal/kernel/nft"
	"proxyhealth_exporter/internal/kubeproxy"
	"proxyhealth_exporter/internal/ruleset"
	"proxyhealth_exporter/internal/source"
)

const (
	// A poller's gap grows with its tables, and its reads fail by deadlines of their own.
	pollerGap = 10 * time.Minute
	mirrorGap = 2 * maxBeat
	maxBeat   = 3 * time.Second
)

// Sources is the readers of a live node.
type Sources struct {
	Options Options
	runs    []func(context.Context)
}

// NewSources sets the readers up, without starting them. flows is asked for a judge before each conntrack pass.
func NewSources(c *config.Config, logger *slog.Logger, flows func() conntrack.Judge) (*Sources, error) {
	wake := NewBell()
	beat := time.Second
	if c.Check == nil {
		beat = min(max(c.StaleAfter/20, beat), maxBeat).Truncate(time.Second)
	}
	mirror, xtables, virtual := nft.New(beat, logger, wake.Ring), legacy.New(beat, c.LockDir, wake.Ring), ipvs.New(beat, wake.Ring)
	proxy := kubeproxy.New(c.KubeProxyURL, min(max(c.StaleAfter/4, 500*time.Millisecond), 10*time.Second), logger, wake.Ring)
	s := &Sources{
		runs: []func(context.Context){mirror.Run, xtables.Run, virtual.Run, proxy.Run},
		Options: Options{
			NodeName: c.NodeName, StaleAfter: c.StaleAfter, StaleAfterFixed: c.StaleAfterSet, Ignored: c.IgnoreServices,
			Logger: logger, Wake: wake, Beat: beat, KubeProxy: proxy.Reading,
			Kernel: []Reader{
				{source.NFTables, []ruleset.Backend{ruleset.BackendNFTables, ruleset.BackendIPTNFT}, mirror.Snapshot, mirrorGap},
				{source.Legacy, []ruleset.Backend{ruleset.BackendLegacy}, xtables.Snapshot, pollerGap},
				{source.IPVS, []ruleset.Backend{ruleset.BackendIPVS}, virtual.Snapshot, pollerGap},
			},
		},
	}
	if c.Conntrack {
		poller := conntrack.New(flows, logger)
		s.Options.Conntrack, s.runs = poller.Reading, append(s.runs, poller.Run)
	}

	api, err := cluster.LoadConfig(c.Kubeconfig, c.APIServer)
	if err != nil || api == nil {
		return s, err
	}
	watcher, err := cluster.New(api, cluster.Options{
		NodeName: c.NodeName, StartupJitter: c.StartupJitter, StaleAfter: c.StaleAfter, Logger: logger, Notify: wake.Ring,
	})
	if err != nil {
		return nil, err
	}
	s.Options.Cluster, s.runs = watcher, append(s.runs, watcher.Run)
	return s, nil
}

// Start runs the readers and the given functions in the background. stop ends them and waits.
func (s *Sources) Start(ctx context.Context, also ...func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var wg sync.WaitGroup
	for _, run := range append(also, s.runs...) {
		wg.Go(func() { run(ctx) })
	}
	return func() {
		cancel()
		wg.Wait()
	}
}
