package main

import (
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"strings"
	"time"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

const (
	rounds = 3
	warmUp = 6 * time.Second
	// quietAfter is about when a legacy table has been read once more, and is then read at its slowest.
	quietAfter = 10 * time.Second
)

// run is the main measurement of one node.
type run struct {
	settings
	*node
	w *workload
	// rest holds the rows that come last.
	column, rest column
}

func (s settings) plain(t lab.TB, w *workload, b lab.Backend) column {
	return (&run{settings: s, node: w.addNode(t, b), w: w}).measure(t, func() {})
}

// awkward adds another program's filter rules, and runs the commands beside the last round's exporter.
func (s settings) awkward(t lab.TB, w *workload, b lab.Backend) column {
	r := &run{settings: s, node: w.addNode(t, b), w: w}
	addNetworkPolicy(t, r.node)
	return r.measure(t, func() { r.measureCommands(t) })
}

func (r *run) measure(t lab.TB, atEnd func()) column {
	if err := os.Truncate(r.w.audit, 0); err != nil {
		t.Fatalf("%v", err)
	}
	r.startProxy(t, usualSyncPeriod)
	atStart := r.load(t)
	// kube-proxy's first syncs are slow, which would flatter the exporter.
	r.w.churn(t, warmUp, time.Second)
	r.awaitProxy(t)

	var (
		dumps, starts           []time.Duration
		scrape, deleted, edited time.Duration
		churn                   shares
		idle                    float64
	)
	for round := range rounds {
		dumps, starts = append(dumps, timed(func() { r.dump(t) })), append(starts, r.startExporter(t))
		if round == 0 {
			atStart[0] = r.load(t)[0]
			r.rest.addLoads("API requests and bytes at start (kube-proxy's)", atStart)
			scrape, idle = r.measureScrape(t), r.measureIdle(t)
		}
		api, changes := r.load(t), r.w.changes
		s := r.sharesDuring(t, func() { r.w.churn(t, r.churn, time.Second) })
		churn = shares{churn.exporter + s.exporter/rounds, churn.proxy + s.proxy/rounds}
		r.awaitExporter(t, true)
		damage := 0
		switch round {
		case 0:
			r.rest.addLoads("The same, for each endpoint change", r.loadSince(t, api, float64(r.w.changes-changes)))
			r.measureBurst(t)
			deleted, edited = r.reaction(t, inet.IPv4, false), r.reaction(t, inet.IPv6, true)
			damage = 2
			r.rest.add("Series", "%d", len(r.exporter.Metrics(t)))
			r.rest.add("Memory at the end", "%d MiB", r.exporter.Usage(t).RSS>>20)
		case rounds - 1:
			atEnd()
		}
		r.stopExporter(t, damage)
	}
	r.column.addRatio("Start to first verdict ÷ dump", median(starts), median(dumps))
	r.column.addRatio("Scrape ÷ dump", scrape, median(dumps))
	r.column.add("CPU when idle, share of one core", "%.2f%%", 100*idle)
	r.column.addShares("CPU at one endpoint change a second ÷ kube-proxy's", churn)
	r.column.addMemory(r.memory, r.proxy.Usage(t).PeakRSS)
	r.column.add("Kernel change to metrics: a rule deleted, a rule edited", "%s, %s", short(deleted), short(edited))
	return append(r.column, r.rest...)
}

func (r *run) measureScrape(t lab.TB) time.Duration {
	scrapes := make([]time.Duration, 51)
	for i := range scrapes {
		scrapes[i] = timed(func() { r.exporter.Get(t, "/metrics") })
	}
	return median(scrapes)
}

func (r *run) measureIdle(t lab.TB) (share float64) {
	time.Sleep(3 * time.Second)
	cpu, api := r.exporter.Usage(t).CPU, r.load(t)
	time.Sleep(r.idle)
	r.rest.addLoads("The same, each idle minute", r.loadSince(t, api, r.idle.Minutes()))
	return (r.exporter.Usage(t).CPU - cpu).Seconds() / r.idle.Seconds()
}

func (r *run) measureBurst(t lab.TB) {
	cpu := r.exporter.Usage(t).CPU
	for range 100 {
		r.w.change(t)
	}
	r.awaitProxy(t)
	r.awaitExporter(t, true)
	r.rest.add("CPU for a burst of 100 changes", "%s", short(r.exporter.Usage(t).CPU-cpu))
}

// measureCommands adds each command's peak memory to the serving exporter's, as in one container.
func (r *run) measureCommands(t lab.TB) {
	api := "--kubeconfig=" + r.exporter.Kubeconfig
	for _, args := range [][]string{
		{"check", api}, {"trace", api, "--to=default/" + largeService}, {"snapshot", api, "--file=" + r.Dir + "/snapshot"},
	} {
		memory, took := r.command(t, args...)
		r.rest.add("Peak memory with `"+args[0]+"`", "%d MiB (%s)", (max(r.memory, r.peak())+memory)>>20, short(took))
	}
}

// reaction breaks one DNAT on a quiet node and repairs it, and returns how long the metrics took to show the break.
// Aiming it at the wrong pod, rather than deleting it, leaves the table's size alone.
func (r *run) reaction(t lab.TB, f inet.Family, inPlace bool) time.Duration {
	right := netip.AddrPortFrom(lab.EndpointIP(f, 1), lab.TargetPort)
	wrong := netip.AddrPortFrom(lab.EndpointIP(f, 9), lab.TargetPort)
	rules, err := r.Rules(r.backend, f)
	pattern := `(?m)^-A (KUBE-SEP-\w+) (.*--to-destination )` + regexp.QuoteMeta(right.String()) + `$`
	if r.backend == lab.NFTables {
		pattern = `chain (endpoint-\S+) \{\n(?:.* jump .*\n)?\s*(.* dnat to )` + regexp.QuoteMeta(right.String()) + `\n`
	}
	m := regexp.MustCompile(pattern).FindStringSubmatch(rules)
	if m == nil {
		t.Fatalf("find the rule for %v: %v", right, err)
	}
	chain, rule := m[1], m[2]
	flush := fmt.Sprintf("flush chain %s kube-proxy %s\n", lab.NFTFamily(f), chain)
	aim := func(to netip.AddrPort, iptablesCommand string) {
		if r.backend == lab.NFTables {
			add := fmt.Sprintf("add rule %s kube-proxy %s %s%v\n", lab.NFTFamily(f), chain, rule, to)
			r.Pipe(t, flush+add, "nft", "-f", "-")
		} else {
			r.restore(t, f, fmt.Sprintf("*nat\n%s %s 2 %s%v\nCOMMIT\n", iptablesCommand, chain, rule, to))
		}
	}
	if r.backend == lab.IPTablesLegacy {
		time.Sleep(quietAfter)
	}
	repair := "-R"
	switch {
	case inPlace:
		aim(wrong, "-R")
	case r.backend == lab.NFTables:
		r.Pipe(t, flush, "nft", "-f", "-")
	default:
		r.restore(t, f, fmt.Sprintf("*nat\n-D %s 2\nCOMMIT\n", chain))
		repair = "-I"
	}
	took := timed(func() { r.awaitExporter(t, false) })
	aim(right, repair)
	r.awaitExporter(t, true)
	return took
}

// load is what a client asked of the API server. Bytes are those on the wire, in both directions.
type load struct{ requests, bytes float64 }

// load returns the totals so far: the exporter's, and then kube-proxy's.
func (r *run) load(t lab.TB) (totals [2]load) {
	log, err := os.ReadFile(r.w.audit)
	if err != nil {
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

func (r *run) loadSince(t lab.TB, before [2]load, per float64) (rates [2]load) {
	for i, now := range r.load(t) {
		rates[i] = load{(now.requests - before[i].requests) / per, (now.bytes - before[i].bytes) / per}
	}
	return rates
}
