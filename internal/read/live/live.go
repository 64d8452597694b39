// Package live starts the readers of a running node, and joins their output into one snapshot.
//
// Each reader has a goroutine of its own and publishes immutable values, so taking a snapshot
// never waits for a read. The snapshot carries the time of each, for the verdict to weigh.
package live

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"proxyhealth_exporter/config"
	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/traffic"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/node/snapshot"
	"proxyhealth_exporter/internal/read/cluster"
	"proxyhealth_exporter/internal/read/kernel/conntrack"
	"proxyhealth_exporter/internal/read/kernel/host"
	"proxyhealth_exporter/internal/read/kernel/ipvs"
	"proxyhealth_exporter/internal/read/kernel/legacy"
	"proxyhealth_exporter/internal/read/kernel/nft"
	"proxyhealth_exporter/internal/read/kubeproxy"
	"proxyhealth_exporter/internal/read/poll"
	"proxyhealth_exporter/internal/read/source"
	"proxyhealth_exporter/internal/show/ruletext"
)

const (
	minBeat, maxBeat = time.Second, 3 * time.Second
	// MinReadAge is the least age that the readers can be relied on to keep their data within.
	MinReadAge = 3 * minBeat
)

// Node is the readers of the node that the exporter runs on.
type Node struct {
	name string
	beat time.Duration
	wake source.Bell
	runs []func(context.Context)

	mirror  *nft.Mirror
	legacy  *legacy.Poller
	ipvs    *ipvs.Poller
	host    *host.Poller
	proxy   *kubeproxy.Poller
	watcher *cluster.Watcher // nil without an API
	flows   *conntrack.Poller
	ledger  ledger

	healthPorts *poll.Loop[kubeproxy.HealthAnswers]
	healthAddrs source.Latest[kubeproxy.HealthPorts]
	newHealth   source.Bell
}

// New sets the readers up, without starting them.
// question is called before each pass over conntrack. If it is nil, conntrack is not read.
func New(c *config.Config, logger *slog.Logger, question func() *traffic.Question) (*Node, error) {
	n := &Node{name: c.NodeName, beat: minBeat, wake: source.NewBell(), newHealth: source.NewBell()}
	// The exporter soon asks kube-proxy again. A command goes by its first answer, and a busy node is slow to give it.
	proxyTimeout := 5 * kubeproxy.RequestTimeout
	if c.Serves() {
		proxyTimeout = kubeproxy.RequestTimeout
		n.beat = min(max(c.StaleAfter/20, minBeat), maxBeat).Truncate(time.Second)
	}
	// A read older than stale-after is no evidence, so however costly reads are, a few must fit in.
	maxRest := max(c.StaleAfter/3, minBeat)
	askEvery := min(max(c.StaleAfter/4, minBeat), 10*time.Second)

	n.mirror = nft.New(n.beat, logger, n.wake.Ring)
	n.legacy = legacy.New(n.beat, c.LockDir, n.wake.Ring)
	n.ipvs = ipvs.New(n.beat, n.wake.Ring)
	n.legacy.MaxRest, n.ipvs.MaxRest = maxRest, maxRest
	n.host = host.New(n.beat, maxRest, n.object, n.wake.Ring)
	n.proxy = kubeproxy.New(c.KubeProxyURL, askEvery, proxyTimeout, logger, n.wake.Ring)
	n.healthPorts = kubeproxy.NewHealthPorts(n.healthAddrs.Load, askEvery, n.newHealth, n.wake.Ring)
	n.runs = append(n.runs, n.mirror.Run, n.legacy.Run, n.ipvs.Run, n.host.Run, n.proxy.Run, n.healthPorts.Run)
	if question != nil {
		n.flows = conntrack.New(question, logger, n.wake.Ring)
		n.runs = append(n.runs, n.flows.Run)
	}

	api, err := cluster.LoadConfig(c.Kubeconfig, c.APIServer)
	if err != nil || api == nil {
		return n, err
	}
	options := cluster.Options{
		NodeName: c.NodeName, StaleAfter: c.StaleAfter, Logger: logger,
		Notify: n.wake.Ring, NodeChanged: n.host.NodeChanged,
	}
	if c.Serves() {
		options.StartupJitter = c.StartupJitter
	}
	if n.watcher, err = cluster.New(api, options); err != nil {
		return nil, err
	}
	n.runs = append(n.runs, n.watcher.Run)
	return n, nil
}

// object returns the Node, or nil while that is unknown.
func (n *Node) object() *service.Node {
	if n.watcher == nil {
		return nil
	}
	objects, _ := n.watcher.Latest()
	return objects.Node
}

// HasAPI reports whether there is an API to read.
func (n *Node) HasAPI() bool { return n.watcher != nil }

// Start runs the readers and the given functions in the background. stop ends them and waits.
func (n *Node) Start(ctx context.Context, also ...func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var wg sync.WaitGroup
	for _, run := range slices.Concat(also, n.runs) {
		wg.Go(func() { run(ctx) })
	}
	return func() {
		cancel()
		wg.Wait()
	}
}

// Wake rings when a reader has something new.
func (n *Node) Wake() source.Bell { return n.wake }

// Beat is how often, when nothing changes, the readers show that they are current.
func (n *Node) Beat() time.Duration { return n.beat }

// Snapshot joins what the readers have now. It changes nothing, so any goroutine may call it.
func (n *Node) Snapshot() *snapshot.Snapshot {
	s := &snapshot.Snapshot{NodeName: n.name, KubeProxy: n.proxy.Reading(), HealthAnswers: n.healthPorts.Latest().Value}
	reading := n.host.Latest()
	s.Host, s.HostStatus = reading.Value, reading.Status
	// The rules come before the API, so that a change that kube-proxy has written is seldom unheard of.
	s.Rules = n.rules()
	if n.watcher != nil {
		objects, view := n.watcher.Latest()
		s.API = snapshot.API{
			Given: true, Synced: view.Synced, Cluster: objects, BehindSince: view.BehindSince, Status: view.Status,
		}
	}
	s.At = time.Now()
	return s
}

func (n *Node) rules() (all inet.PerFamily[[]snapshot.Rules]) {
	mirrored, commits := n.mirror.Latest()
	for _, f := range inet.Families() {
		all[f] = []snapshot.Rules{
			{
				Source: source.NFTables, Backends: []dataplane.Backend{dataplane.BackendNFTables, dataplane.BackendIPTNFT},
				Snapshot: mirrored, Commits: commits,
			},
			{Source: source.Legacy, Backends: []dataplane.Backend{dataplane.BackendLegacy}, Snapshot: n.legacy.Snapshot(f)},
			{Source: source.IPVS, Backends: []dataplane.Backend{dataplane.BackendIPVS}, Snapshot: n.ipvs.Snapshot(f)},
		}
	}
	return all
}

// Confirm checks that the view of one Service is not behind the API's. There must be an API.
func (n *Node) Confirm(ctx context.Context, name service.Name) error {
	return n.watcher.Confirm(ctx, name)
}

// AskHealthPorts sets the healthCheckNodePorts whose answers later snapshots hold. With now, they are asked at once.
func (n *Node) AskHealthPorts(ports kubeproxy.HealthPorts, now bool) {
	if n.healthAddrs.Store(ports); now {
		n.newHealth.Ring()
	}
}

// Conntrack returns the last pass over the table, or nil if it is not read.
func (n *Node) Conntrack() *conntrack.Reading {
	if n.flows == nil {
		return nil
	}
	return new(n.flows.Reading())
}

// Legacy returns the reader of legacy iptables, which can list its tables as text.
func (n *Node) Legacy() *legacy.Poller { return n.legacy }

// Text returns a source of the rules' own words, for one batch of lookups. It can be slow.
func (n *Node) Text(ctx context.Context) (_ ruletext.Source, done func()) {
	sources := ruletext.ByEngine{NFTables: &ruletext.Saved{}, XTables: n.legacy.Text()}
	text, err := nft.NewText(ctx)
	if err != nil { // the mirror reports why, and a rule is then named by its position
		return sources, func() {}
	}
	sources.NFTables = text
	return sources, text.Close
}

// OnDemand returns the means to read the chains and sets that the readers don't keep, for one batch of traces.
func (n *Node) OnDemand(ctx context.Context) (_ ruleset.OnDemand, done func()) {
	nftables, done, err := nft.NewOnDemand(ctx)
	if err != nil { // the mirror reports why
		return legacy.NewOnDemand(), func() {}
	}
	return ruleset.FirstOf{nftables, legacy.NewOnDemand()}, done
}
