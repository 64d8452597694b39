package main

import (
	"fmt"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/lab"
)

const (
	endpointsEach = 5
	// Endpoints are numbered: the Services' own, then the large Service's, then those that churn brings.
	firstLarge, firstSpare, spares = 50_000, 56_000, 5000
	largeEndpoints, perSlice       = 5000, 100
	foreignRules                   = 100_000
)

// workload is the cluster's Services.
type workload struct {
	api               *lab.API
	services, changes int
}

func serviceName(i int) string { return fmt.Sprintf("service-%d", i) }

func numbers(first, n int) []int {
	all := make([]int, n)
	for i := range all {
		all[i] = first + i
	}
	return all
}

func (w *workload) grow(t lab.TB, services int, awkward bool) {
	var g errgroup.Group
	g.SetLimit(8)
	for i := w.services; i < services; i++ {
		name, endpoints := serviceName(i), numbers(i*endpointsEach, endpointsEach)
		g.Go(func() error {
			return w.api.TryApply(lab.Service(name), lab.Slice(name, inet.IPv4, endpoints...), lab.Slice(name, inet.IPv6, endpoints...))
		})
	}
	if err := g.Wait(); err != nil {
		t.Fatalf("create Services: %v", err)
	}
	if awkward && w.services == 0 {
		w.api.Apply(t, lab.Service("large"))
		for _, f := range inet.Families() {
			for first := 0; first < largeEndpoints; first += perSlice {
				slice := lab.Slice("large", f, numbers(firstLarge+first, perSlice)...)
				slice.Name += fmt.Sprint("-", first)
				w.api.Apply(t, slice)
			}
		}
	}
	w.services = services
}

// change replaces one endpoint, in the families by turns. Service 0 is left for damage by hand.
func (w *workload) change(t lab.TB) {
	w.changes++
	i := 1 + w.changes*37%(w.services-1)
	endpoints := append(numbers(i*endpointsEach, endpointsEach-1), firstSpare+w.changes%spares)
	w.api.Apply(t, lab.Slice(serviceName(i), inet.Families()[w.changes%2], endpoints...))
}

// churn makes one change a second.
func (w *workload) churn(t lab.TB, d time.Duration) {
	tick := time.NewTicker(time.Second)
	defer tick.Stop()
	for range int(d.Seconds()) {
		w.change(t)
		<-tick.C
	}
}

// addForeignRules writes network policy, as Calico would: half in each family, hooked into forwarding.
func addForeignRules(t lab.TB, node *lab.Cluster, backend lab.Backend) {
	const perChain = 50
	for _, f := range inet.Families() {
		var chains, rules strings.Builder
		for i := range foreignRules / 2 {
			chain, family, src := fmt.Sprint("netpol-", i/perChain), lab.NFTFamily(f), lab.EndpointIP(f, i)
			switch {
			case backend == lab.NFTables && i%perChain == 0:
				fmt.Fprintf(&chains, "add chain %[1]s netpol %[2]s\nadd rule %[1]s netpol forward iifname %[2]q jump %[2]s\n", family, chain)
			case i%perChain == 0:
				fmt.Fprintf(&chains, ":%s - [0:0]\n", chain)
				fmt.Fprintf(&rules, "-A FORWARD -i %[1]s -j %[1]s\n", chain)
			}
			if backend == lab.NFTables {
				fmt.Fprintf(&rules, "add rule %[1]s netpol %[2]s %[1]s saddr %[3]v tcp dport 443 drop\n", family, chain, src)
			} else {
				fmt.Fprintf(&rules, "-A %s -s %v -p tcp --dport 443 -j DROP\n", chain, src)
			}
		}
		if backend == lab.NFTables {
			head := fmt.Sprintf("table %s netpol { chain forward { type filter hook forward priority 0; }; }\n", lab.NFTFamily(f))
			node.Pipe(t, head+chains.String()+rules.String(), "nft", "-f", "-")
		} else {
			node.Pipe(t, "*filter\n"+chains.String()+rules.String()+"COMMIT\n", backend.IPTables(f)+"-restore", "--noflush")
		}
	}
}
