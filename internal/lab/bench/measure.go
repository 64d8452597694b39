package main

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/lab"
)

const (
	rounds = 3
	warmUp = 10 * time.Second
)

// result is one backend's figures at one size.
type result struct {
	backend                              lab.Backend
	dump, firstVerdict, scrape, reaction time.Duration
	// CPU use is a share of one core.
	idleCPU, churnCPU, proxyChurnCPU  float64
	burstCPU                          time.Duration
	memory, steadyMemory, proxyMemory int
	syncWith, syncWithout             time.Duration
	// syncRatios holds each round's, since they differ widely.
	syncRatios []float64
	series     int
	// API load is the exporter's and then kube-proxy's.
	atStart, idle, perChange [2]load
}

// load is what a client asked of the API server.
type load struct{ requests, bytes float64 }

func (l load) since(before load, per float64) load {
	return load{(l.requests - before.requests) / per, (l.bytes - before.bytes) / per}
}

type run struct {
	settings
	*workload
	audit    string
	backend  lab.Backend
	node     *lab.Cluster
	proxy    *lab.Proxy
	exporter *lab.Exporter
}

func (r *run) measure(t lab.TB) result {
	res := result{backend: r.backend}
	if r.awkward {
		addForeignRules(t, r.node, r.backend)
	}
	if err := os.Truncate(r.audit, 0); err != nil {
		t.Fatalf("%v", err)
	}
	// The lab shortens kube-proxy's minimum sync period; this is its default.
	r.proxy = r.node.StartProxy(t, lab.ProxyOptions{Backend: r.backend, Flags: []string{"--iptables-min-sync-period=1s"}})
	r.awaitProxy(t)
	res.atStart[1] = r.load(t)[1]
	// kube-proxy's first syncs are slow, which would flatter whatever came second.
	r.workload.churn(t, warmUp)
	r.awaitProxy(t)

	// Spells with and without the exporter alternate, so that drift in the machine cancels.
	var dumps, starts []time.Duration
	for round := range rounds {
		without := r.spell(t)
		dumps = append(dumps, timed(func() { r.dump(t) }))
		starts = append(starts, timed(func() {
			r.exporter = r.node.StartExporter(t, lab.ExporterOptions{StaleAfter: -1})
			poll(t, 10*time.Millisecond, func() bool { return r.exporter.Health(t).Healthy })
		}))
		if round == 0 {
			res.atStart[0] = r.load(t)[0]
			r.measureIdle(t, &res)
		}
		with := r.measureChurn(t, &res)
		res.syncWith, res.syncWithout = res.syncWith+with/rounds, res.syncWithout+without/rounds
		res.syncRatios = append(res.syncRatios, with.Seconds()/without.Seconds())
		t.Logf("dump %s, start %s, sync %s with and %s without", short(dumps[round]), short(starts[round]), short(with), short(without))
		damage := 0.0
		if round == 0 {
			r.measureBurst(t, &res)
			res.reaction, damage = max(r.reaction(t, inet.IPv4), r.reaction(t, inet.IPv6)), 2
		}
		m := r.exporter.Metrics(t)
		if drift := m.Sum("proxyhealth_drift_events_total"); drift > damage || strings.Contains(r.exporter.Log(), "state=stale") {
			t.Errorf("a false alarm: %v drift events for %v acts of damage, or a stale family", drift, damage)
		}
		usage := r.exporter.Usage(t)
		res.series, res.steadyMemory, res.memory = max(res.series, len(m)), max(res.steadyMemory, usage.RSS), max(res.memory, usage.PeakRSS)
		r.exporter.Stop(t)
	}
	res.dump, res.firstVerdict, res.proxyMemory = median(dumps), median(starts), r.proxy.Usage(t).PeakRSS
	return res
}

func (r *run) measureIdle(t lab.TB, res *result) {
	scrapes := make([]time.Duration, 51)
	for i := range scrapes {
		scrapes[i] = timed(func() { r.exporter.Get(t, "/metrics") })
	}
	res.scrape = median(scrapes)
	time.Sleep(5 * time.Second)

	cpu, api := r.exporter.Usage(t).CPU, r.load(t)
	time.Sleep(r.idle)
	res.idleCPU = (r.exporter.Usage(t).CPU - cpu).Seconds() / r.idle.Seconds()
	for i, now := range r.load(t) {
		res.idle[i] = now.since(api[i], r.idle.Minutes())
	}
}

// measureChurn adds one round's share to the CPU figures, and returns the mean duration of kube-proxy's syncs.
func (r *run) measureChurn(t lab.TB, res *result) time.Duration {
	start, cpu, proxyCPU, api, changes := time.Now(), r.exporter.Usage(t).CPU, r.proxy.Usage(t).CPU, r.load(t), r.changes
	sync := r.spell(t)
	took := time.Since(start).Seconds()
	res.churnCPU += (r.exporter.Usage(t).CPU - cpu).Seconds() / took / rounds
	res.proxyChurnCPU += (r.proxy.Usage(t).CPU - proxyCPU).Seconds() / took / rounds
	for i, now := range r.load(t) {
		res.perChange[i] = now.since(api[i], float64(r.changes-changes))
	}
	r.awaitExporter(t, true)
	return sync
}

func (r *run) measureBurst(t lab.TB, res *result) {
	cpu := r.exporter.Usage(t).CPU
	for range 100 {
		r.change(t)
	}
	r.awaitProxy(t)
	r.awaitExporter(t, true)
	res.burstCPU = r.exporter.Usage(t).CPU - cpu
}

// reaction aims one DNAT at the wrong pod and back, which leaves the table's
// size alone, and returns the longer of the two waits for the metrics to follow.
func (r *run) reaction(t lab.TB, f inet.Family) (longest time.Duration) {
	right := netip.AddrPortFrom(lab.EndpointIP(f, 1), lab.TargetPort)
	wrong := netip.AddrPortFrom(lab.EndpointIP(f, 9), lab.TargetPort)
	rules, err := r.node.Rules(r.backend, f)
	pattern := `(?m)^-A (KUBE-SEP-\w+) (.*--to-destination )` + regexp.QuoteMeta(right.String()) + `$`
	if r.backend == lab.NFTables {
		pattern = `chain (endpoint-\S+) \{\n.*\n\s*(.* dnat to )` + regexp.QuoteMeta(right.String()) + `\n`
	}
	m := regexp.MustCompile(pattern).FindStringSubmatch(rules)
	if m == nil {
		t.Fatalf("find the rule for %v: %v", right, err)
	}
	for _, to := range []netip.AddrPort{wrong, right} {
		if r.backend == lab.NFTables {
			r.node.Pipe(t, fmt.Sprintf("flush chain %[1]s kube-proxy %[2]s\nadd rule %[1]s kube-proxy %[2]s %[3]s%[4]v\n", lab.NFTFamily(f), m[1], m[2], to), "nft", "-f", "-")
		} else {
			r.node.Pipe(t, fmt.Sprintf("*nat\n-R %s 2 %s%v\nCOMMIT\n", m[1], m[2], to), r.backend.IPTables(f)+"-restore", "--noflush")
		}
		start := time.Now()
		r.awaitExporter(t, to == right)
		longest = max(longest, time.Since(start))
	}
	return longest
}

func (r *run) awaitExporter(t lab.TB, inSync bool) {
	poll(t, 100*time.Millisecond, func() bool { return (r.exporter.Metrics(t).Sum("proxyhealth_mismatches") == 0) == inSync })
}

// awaitProxy waits until kube-proxy has synced all that it has queued, and has come to rest.
func (r *run) awaitProxy(t lab.TB) {
	poll(t, 100*time.Millisecond, func() bool {
		cpu := r.proxy.Usage(t).CPU
		time.Sleep(1500 * time.Millisecond)
		m := r.proxy.Metrics(t)
		families := inet.Families()
		return r.proxy.Usage(t).CPU-cpu < 100*time.Millisecond && !slices.ContainsFunc(families[:], func(f inet.Family) bool {
			synced := m.Sum("kubeproxy_sync_proxy_rules_last_timestamp_seconds", "ip_family", f.String())
			return synced == 0 || synced < m.Sum("kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds", "ip_family", f.String())
		})
	})
}

// spell makes one change a second for a while, and returns the mean duration of kube-proxy's syncs.
func (r *run) spell(t lab.TB) time.Duration {
	const name = "kubeproxy_sync_proxy_rules_duration_seconds"
	before := r.proxy.Metrics(t)
	r.workload.churn(t, r.settings.churn)
	r.awaitProxy(t)
	after := r.proxy.Metrics(t)
	return time.Duration(float64(time.Second) * (after.Sum(name+"_sum") - before.Sum(name+"_sum")) / (after.Sum(name+"_count") - before.Sum(name+"_count")))
}

func (r *run) dump(t lab.TB) {
	for _, f := range inet.Families() {
		if r.backend == lab.NFTables {
			r.node.Run(t, "nft", "-j", "list", "table", lab.NFTFamily(f), "kube-proxy")
		} else {
			r.node.Run(t, r.backend.IPTables(f)+"-save")
		}
	}
}

// load returns the totals so far. Bytes are those on the wire, in both directions.
func (r *run) load(t lab.TB) (totals [2]load) {
	log, err := os.ReadFile(r.audit)
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		t.Fatalf("%v", err)
	}
	relays := [2]*lab.Relay{1: r.proxy.Relay}
	if r.exporter != nil {
		relays[0] = r.exporter.Relay
	}
	for i, user := range []string{"exporter", "kube-proxy"} {
		totals[i].requests = float64(strings.Count(string(log), `"username":"`+user+`"`))
		if relays[i] != nil {
			sent, received := relays[i].Bytes()
			totals[i].bytes = float64(sent + received)
		}
	}
	return totals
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
