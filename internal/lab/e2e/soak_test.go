//go:build soak

package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/lab/gen"
)

// TestSoak churns Services under all three backends for twenty minutes, and
// compares each exporter's resources in the second quarter with the last.
func TestSoak(t *testing.T) {
	t.Parallel()
	const length, samples = 20 * time.Minute, 240
	c := lab.New(t)
	backends := lab.Backends()
	var names []string
	for _, b := range backends {
		names = append(names, string(b))
	}
	g := gen.New(gen.Options{Seed: gen.Seed(t), Services: 100, Nodes: names})
	g.Populate().Run(t, c.API)
	var proxies []*lab.Proxy
	var exporters []*lab.Exporter
	for _, b := range backends {
		node := c.AddNode(t, string(b))
		proxies = append(proxies,
			node.StartProxy(t, lab.ProxyOptions{Backend: b, Flags: []string{"--iptables-min-sync-period=1s"}}))
		exporters = append(exporters, node.StartExporter(t, lab.ExporterOptions{StaleAfter: 30 * time.Second}))
	}

	// Each has the growth that noise can explain.
	slack := map[string]float64{"go_memstats_next_gc_bytes": 1 << 20, "process_resident_memory_bytes": 4 << 20,
		"go_goroutines": 1, "process_open_fds": 1}
	series := map[string][]float64{}
	start, steps := time.Now(), 0
	for i := range samples {
		for ; time.Since(start) < length*time.Duration(i+1)/samples; time.Sleep(250 * time.Millisecond) {
			g.Step().Run(t, c.API)
			steps++
		}
		if i%20 == 19 {
			proxies[i/20%len(proxies)].Restart(t)
		}
		for n, e := range exporters {
			e.Get(t, "/status")
			m := e.Metrics(t)
			for name := range slack {
				key := fmt.Sprint(backends[n], " ", name)
				series[key] = append(series[key], m.Value(t, name))
			}
		}
	}

	median := func(v []float64) float64 { return slices.Sorted(slices.Values(v))[len(v)/2] }
	for n, e := range exporters {
		e.AwaitSynced(t)
		if drift := e.Metrics(t).Sum(t, "proxyhealth_drift_events_total"); drift != 0 ||
			strings.Contains(e.Log(), "state=stale") {
			t.Errorf("%s: a false alarm, with %v drift events", backends[n], drift)
		}
		for name, allowed := range slack {
			key := fmt.Sprint(backends[n], " ", name)
			early, late := median(series[key][samples/4:samples/2]), median(series[key][samples*3/4:])
			if t.Logf("%s: %.0f, then %.0f, over %d changes", key, early, late, steps); late > early+allowed {
				t.Errorf("%s grew", key)
			}
		}
	}
}
