package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/lab/gen"
	"proxyhealth_exporter/internal/node/inet"
)

// diffHidden moves kube-proxy's metrics port, so the exporter cannot learn its version or settings.
const diffHidden = "--metrics-bind-address=127.0.0.1:10349"

// diffFlagSets returns the settings that change kube-proxy's rules, as far as a version has them.
func diffFlagSets(b lab.Backend, version string) [][]string {
	sets := [][]string{
		nil,
		{"--nodeport-addresses=192.0.2.0/24", "--detect-local-mode=NodeCIDR"},
		{"--masquerade-all", "--nodeport-addresses=172.31.255.0/24,192.0.2.0/24,2001:db8::/64"},
		{"--detect-local-mode=BridgeInterface", "--pod-bridge-interface=pod0", "--nodeport-addresses=0.0.0.0/0,::/0"},
		{"--cluster-cidr=10.244.0.0/16"}, // IPv6 then cannot tell pods from outsiders.
		{diffHidden},
	}
	if b != lab.NFTables { // nft refuses the wildcard that kube-proxy writes.
		sets = append(sets, []string{"--detect-local-mode=InterfaceNamePrefix", "--pod-interface-name-prefix=pod",
			"--iptables-localhost-nodeports=false"})
	}
	if version >= "1.31" {
		sets = append(sets, []string{"--nodeport-addresses=primary"})
	}
	switch version {
	case "1.29":
		sets = append(sets, []string{"--feature-gates=LoadBalancerIPMode=true"})
	case "1.33":
		sets = append(sets, []string{"--feature-gates=PreferSameTrafficDistribution=true"})
	case "1.34":
		sets = append(sets, []string{"--feature-gates=PreferSameTrafficDistribution=false"})
	}
	return sets
}

// diffProxies returns every version in every mode that it can run, twice, with settings that move with the seed.
func diffProxies(seed uint64) []lab.ProxyOptions {
	var proxies []lab.ProxyOptions
	for _, full := range lab.ProxyVersions() {
		version := full[:len("1.29")]
		for _, b := range slices.Repeat(lab.Backends(), 2) {
			// Present kernels refuse the rules of 1.29's nftables mode.
			if version >= "1.30" || version == "1.29" && b != lab.NFTables {
				sets := diffFlagSets(b, version)
				flags := sets[(seed+uint64(len(proxies)))%uint64(len(sets))]
				proxies = append(proxies, lab.ProxyOptions{Backend: b, Version: version, Flags: flags})
			}
		}
	}
	return proxies
}

// TestDifferential churns random Services under real kube-proxies, which are
// taken to be right: the exporter must have nothing to say about them.
func TestDifferential(t *testing.T) {
	t.Parallel()
	seed := gen.Seed(t)
	if !lab.Long() {
		flags := diffFlagSets(lab.NFTables, "1.30")
		diffRun{seed: seed, services: 30, rounds: 4, steps: 15}.run(t,
			lab.ProxyOptions{Backend: lab.IPTablesNFT, Version: "1.29", Flags: flags[1]},
			lab.ProxyOptions{Backend: lab.NFTables, Version: "1.30", Flags: flags[3]},
			lab.ProxyOptions{Backend: lab.IPTablesNFT, Version: "1.32", Flags: []string{diffHidden}},
			lab.ProxyOptions{Backend: lab.IPTablesLegacy, Version: "1.33", Flags: flags[2]},
			lab.ProxyOptions{Backend: lab.NFTables, Version: "1.34"},
		)
		return
	}
	for i, proxies := range slices.Collect(slices.Chunk(diffProxies(seed), 6)) {
		t.Run(fmt.Sprint("cluster-", i), func(t *testing.T) {
			diffRun{seed: seed + uint64(i), services: 60, rounds: 10, steps: 25}.run(t, proxies...)
		})
	}
}

// TestDifferentialLarge has over 1,000 endpoints, where iptables mode leaves
// out its comments and lets unused chains linger.
func TestDifferentialLarge(t *testing.T) {
	t.Parallel()
	run := diffRun{seed: gen.Seed(t) + 100, services: 12, rounds: 2, steps: 12, large: []inet.Family{inet.IPv6}}
	proxies := []lab.ProxyOptions{{Backend: lab.IPTablesNFT}}
	if lab.Long() {
		run.services, run.rounds, run.large = 40, 10, []inet.Family{inet.IPv4, inet.IPv6}
		proxies = append(everyBackend(lab.ProxyOptions{}),
			lab.ProxyOptions{Backend: lab.IPTablesLegacy, Version: "1.29"})
	}
	run.run(t, proxies...)
}

type diffRun struct {
	seed                    uint64
	services, rounds, steps int
	// large lists the families with over 1,000 endpoints.
	large []inet.Family
}

func (d diffRun) run(t *testing.T, proxies ...lab.ProxyOptions) {
	c := lab.New(t)
	var names []string
	for i, p := range proxies {
		names = append(names, fmt.Sprintf("%s-%d", p.Backend, i))
		t.Logf("%s: kube-proxy %s %q", names[i], p.Version, p.Flags)
	}
	g := gen.New(gen.Options{Seed: d.seed, Services: d.services, Nodes: names})
	g.Populate().Run(t, c.API)
	staleAfter := 10 * time.Second
	for _, f := range d.large {
		staleAfter = 30 * time.Second
		for i := range 11 {
			name, endpoints := fmt.Sprintf("bulk-%d-%d", f, i), make([]int, 100)
			for j := range endpoints {
				endpoints[j] = 10000 + 100*i + j
			}
			c.Apply(t, lab.Service(name, f), lab.Slice(name, f, endpoints...))
		}
	}

	var nodes group
	for i, p := range proxies {
		added := c.AddNode(t, names[i])
		if i%3 == 2 {
			object := lab.Node(names[i])
			object.Labels[corev1.LabelTopologyZone] = "zone-b"
			c.Apply(t, object)
		}
		nodes = append(nodes, startNode(t, added, p, lab.ExporterOptions{StaleAfter: staleAfter}))
	}
	nodes.forbidDrift(t)
	started := nodes.guard(t, only(lab.Unknown, lab.Healthy)) // An exporter is unknown until its first reads.
	nodes.await(t, func(n *node) error { return only(lab.Healthy)(n.exporter.Health(t)) })
	nodes.guard(t, only(lab.Healthy))
	started()

	var last []string
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("the last changes: %s", strings.Join(last, "; "))
		}
	})
	for round := 0; ; round++ {
		nodes.settle(t)
		for i, n := range nodes {
			group{n}.await(t, func(n *node) error { return diffCounts(t, n, proxies[i]) })
		}
		if round == d.rounds || t.Failed() {
			break
		}
		last = nil
		for range d.steps {
			step := g.Step()
			last = append(last, step.What)
			step.Run(t, c.API)
			time.Sleep(30 * time.Millisecond)
		}
	}
	for _, n := range nodes {
		for _, f := range inet.Families() {
			m := n.exporter.Metrics(t)
			if got := n.exporter.Health(t).Family(f).Backend; got != n.backend {
				t.Errorf("%s: the %v backend is %s", n.Name, f, got)
			}
			must(t, m.Want(0, "proxyhealth_blocked_frontends", "ip_family", f.String()))
			// An exporter that expects nothing would have passed so far.
			endpoints := m.Value(t, "proxyhealth_endpoints_programmed", "ip_family", f.String())
			if endpoints < 2 || slices.Contains(d.large, f) && endpoints <= 1000 {
				t.Errorf("%s: only %v %v endpoints are programmed", n.Name, endpoints, f)
			}
		}
	}
}

// diffCounts compares the rule counts with kube-proxy's, which it has by family from 1.33.
func diffCounts(t *testing.T, n *node, p lab.ProxyOptions) error {
	if p.Backend == lab.NFTables || p.Version != "" && p.Version < "1.33" || slices.Contains(p.Flags, diffHidden) {
		return nil
	}
	own, m := n.proxy.Metrics(t), n.exporter.Metrics(t)
	for _, f := range inet.Families() {
		for _, table := range []string{"nat", "filter"} {
			labels := []string{"ip_family", f.String(), "table", table}
			want := own.Value(t, "kubeproxy_sync_proxy_rules_iptables_total", labels...)
			if err := m.Want(want, "proxyhealth_rules", append(labels, "backend", string(n.backend))...); err != nil {
				return err
			}
		}
	}
	return nil
}
