package main

import (
	"fmt"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

const (
	endpointsEach = 5
	// Endpoints are numbered: the Services' own, then the large Service's, then those that churn brings.
	firstLarge, firstSpare, spares = 50_000, 56_000, 5000
	largeEndpoints, perSlice       = 5000, 100
	maxServices                    = firstLarge / endpointsEach

	largeService = "large"
)

// auditPolicy logs each request of the two clients once.
const auditPolicy = `{"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [
	{"level": "Metadata", "users": ["exporter", "kube-proxy"], "omitStages": ["ResponseStarted", "ResponseComplete"]}]}`

// workload is a cluster and its Services.
type workload struct {
	api *lab.API
	// cluster runs the API server, and audit is the path of its audit log. The virtual machine has neither.
	cluster                  *lab.Cluster
	audit                    string
	nodes, services, changes int
}

func newWorkload(t lab.TB, streaming bool) *workload {
	files := lab.NewNamespace(t)
	audit, start := filepath.Join(files.Dir, "audit.log"), lab.New
	if streaming {
		start = lab.NewStreaming
	}
	c := start(t, "--audit-log-path="+audit, "--audit-policy-file="+files.WriteFile(t, "policy.json", auditPolicy))
	return &workload{api: c.API, cluster: c, audit: audit}
}

func serviceName(i int) string { return fmt.Sprintf("service-%d", i) }

func numbers(first, n int) []int {
	all := make([]int, n)
	for i := range all {
		all[i] = first + i
	}
	return all
}

func (w *workload) grow(t lab.TB, services int) {
	var g errgroup.Group
	g.SetLimit(8)
	for i := w.services; i < services; i++ {
		name, endpoints := serviceName(i), numbers(i*endpointsEach, endpointsEach)
		g.Go(func() error {
			return w.api.TryApply(
				lab.Service(name), lab.Slice(name, inet.IPv4, endpoints...), lab.Slice(name, inet.IPv6, endpoints...))
		})
	}
	if err := g.Wait(); err != nil {
		t.Fatalf("create Services: %v", err)
	}
	w.services = services
}

func (w *workload) addLargeService(t lab.TB) {
	w.api.Apply(t, lab.Service(largeService))
	for _, f := range inet.Families() {
		for first := 0; first < largeEndpoints; first += perSlice {
			slice := lab.Slice(largeService, f, numbers(firstLarge+first, perSlice)...)
			slice.Name += fmt.Sprint("-", first)
			w.api.Apply(t, slice)
		}
	}
}

// change replaces one endpoint, in the families by turns. Service 0 is left for damage by hand.
func (w *workload) change(t lab.TB) {
	w.changes++
	i := 1 + w.changes*37%(w.services-1)
	endpoints := append(numbers(i*endpointsEach, endpointsEach-1), firstSpare+w.changes%spares)
	w.api.Apply(t, lab.Slice(serviceName(i), inet.Families()[w.changes%2], endpoints...))
}

// churn makes changes at a pace, for a time.
func (w *workload) churn(t lab.TB, d, pace time.Duration) { repeat(d, pace, func() { w.change(t) }) }

// repeat calls work at least once, and returns one pace after the last call, or when d is over.
func repeat(d, pace time.Duration, work func()) {
	tick := time.NewTicker(min(pace, d))
	defer tick.Stop()
	for range max(d/pace, 1) {
		work()
		<-tick.C
	}
}
