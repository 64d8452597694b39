package main

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// usualSyncPeriod undoes the lab's shortening of kube-proxy's minimum sync period.
const usualSyncPeriod = "--iptables-min-sync-period=1s"

// node is one node's kube-proxy, and the exporter while it runs.
type node struct {
	*lab.Cluster
	backend  lab.Backend
	proxy    *lab.Proxy
	exporter *lab.Exporter
	// peak gives the running exporter's peak memory, and memory is the highest of those that have stopped.
	peak   func() int
	memory int
}

func (w *workload) addNode(t lab.TB, b lab.Backend) *node {
	w.nodes++
	return &node{Cluster: w.api.AddNode(t, fmt.Sprint("bench-", w.nodes)), backend: b}
}

// startProxy waits for the first sync.
func (n *node) startProxy(t lab.TB, flags ...string) {
	n.proxy = n.StartProxy(t, lab.ProxyOptions{Backend: n.backend, Flags: flags, QuickFirstSync: true})
	n.awaitProxy(t)
}

// awaitProxy waits until kube-proxy has synced all that it has queued, and has come to rest.
func (n *node) awaitProxy(t lab.TB) {
	const restFor = 300 * time.Millisecond
	families := inet.Families()
	poll(t, 0, func() bool {
		before := n.proxy.Usage(t)
		time.Sleep(restFor)
		if now := n.proxy.Usage(t); now.CPU-before.CPU > restFor/10 || n.proxy.HasChildren() {
			return false
		}
		m := n.proxy.Metrics(t)
		return !slices.ContainsFunc(families[:], func(f inet.Family) bool {
			const synced = "kubeproxy_sync_proxy_rules_last_timestamp_seconds"
			const queued = "kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds"
			family := []string{"ip_family", f.String()}
			return m.WantSome(synced, family...) != nil ||
				len(m.Select(queued, family...)) > 0 && m.Sum(t, synced, family...) < m.Sum(t, queued, family...)
		})
	})
}

// startExporter returns the time to the first verdict.
func (n *node) startExporter(t lab.TB) time.Duration {
	start := time.Now()
	n.exporter = n.StartExporter(t, lab.ExporterOptions{StaleAfter: -1})
	poll(t, 10*time.Millisecond, func() bool { return n.exporter.Health(t).Healthy })
	took := time.Since(start)
	n.peak = n.exporter.WatchMemory()
	return took
}

// stopExporter fails if it has raised a false alarm. damage is how often the rules were made wrong.
func (n *node) stopExporter(t lab.TB, damage int) {
	drift := n.exporter.Metrics(t).Sum(t, "proxyhealth_drift_events_total")
	if int(drift) > damage || strings.Contains(n.exporter.Log(), "state=stale") {
		t.Errorf("a false alarm: %v drift events for %v acts of damage, or a stale family", drift, damage)
	}
	n.memory = max(n.memory, n.peak())
	n.exporter.Stop(t)
}

func (n *node) awaitExporter(t lab.TB, inSync bool) {
	poll(t, 100*time.Millisecond, func() bool {
		return (n.exporter.Metrics(t).Sum(t, "proxyhealth_mismatches") == 0) == inSync
	})
}

// shares is the CPU use of both programs, each as a share of one core.
type shares struct{ exporter, proxy float64 }

// sharesDuring counts what kube-proxy still has to do when the work ends.
func (n *node) sharesDuring(t lab.TB, work func()) shares {
	start, exporter, proxy := time.Now(), n.exporter.Usage(t).CPU, n.proxy.Usage(t).CPU
	work()
	n.awaitProxy(t)
	took := time.Since(start).Seconds()
	return shares{(n.exporter.Usage(t).CPU - exporter).Seconds() / took, (n.proxy.Usage(t).CPU - proxy).Seconds() / took}
}

// dump reads the rules with the stock tools, as an exporter that ran them would.
func (n *node) dump(t lab.TB) (all inet.PerFamily[string]) {
	for _, f := range inet.Families() {
		if n.backend == lab.NFTables {
			all[f] = n.Run(t, "nft", "-j", "list", "table", lab.NFTFamily(f), "kube-proxy")
		} else {
			all[f] = n.Run(t, n.backend.IPTables(f)+"-save")
		}
	}
	return all
}

// command runs one of the exporter's commands, which must succeed, and returns its peak memory.
func (n *node) command(t lab.TB, args ...string) (memory int, took time.Duration) {
	return n.commandThatExits(t, 0, args...)
}

func (n *node) commandThatExits(t lab.TB, want int, args ...string) (memory int, took time.Duration) {
	start := time.Now()
	p := n.Start(t, lab.ExporterBinary(t), append(args, "--node-name="+n.Name)...)
	peak := p.WatchMemory()
	if code := p.Wait(t); code != want {
		t.Fatalf("%s exited with %d", args[0], code)
	}
	return peak(), time.Since(start)
}

func timed(work func()) time.Duration {
	start := time.Now()
	work()
	return time.Since(start)
}

func median(times []time.Duration) time.Duration {
	return slices.Sorted(slices.Values(times))[len(times)/2]
}

// poll is more patient than the lab, since a first sync can take minutes.
func poll(t lab.TB, every time.Duration, done func() bool) {
	for deadline := time.Now().Add(20 * time.Minute); !done(); time.Sleep(every) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out")
		}
	}
}
