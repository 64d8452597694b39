package e2e

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/netip"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// A group is several nodes on one control plane, each with a kube-proxy and an
// exporter. Tests take them through each step together, so they share its wait.
type group []*node

// A node is a lab node with its kube-proxy and exporter.
type node struct {
	*lab.Cluster
	backend  lab.Backend
	proxy    *lab.Proxy
	exporter *lab.Exporter
}

// everyBackend returns o once for each backend.
func everyBackend(o lab.ProxyOptions) []lab.ProxyOptions {
	var proxies []lab.ProxyOptions
	for _, o.Backend = range lab.Backends() {
		proxies = append(proxies, o)
	}
	return proxies
}

// startNodes starts nodes that all go by [lab.NodeName], so that the same endpoints are local to each.
func startNodes(t *testing.T, c *lab.Cluster, proxies []lab.ProxyOptions, o lab.ExporterOptions) group {
	t.Helper()
	return startGroup(t, c.AddNode, proxies, o)
}

// startWiredNodes is startNodes with nodes that real connections can judge. See [lab.API.AddWiredNode].
func startWiredNodes(t *testing.T, c *lab.Cluster, proxies []lab.ProxyOptions, o lab.ExporterOptions) group {
	t.Helper()
	o.NoRace = true
	return startGroup(t, c.AddWiredNode, proxies, o)
}

func startGroup(
	t *testing.T, add func(lab.TB, string) *lab.Cluster, proxies []lab.ProxyOptions, o lab.ExporterOptions,
) group {
	t.Helper()
	var g group
	o.NodeName = lab.NodeName
	for _, p := range proxies {
		p.NodeName = cmp.Or(p.NodeName, lab.NodeName)
		g = append(g, startNode(t, add(t, strings.TrimSuffix(string(p.Backend)+"-"+p.Version, "-")), p, o))
	}
	return g
}

func startNode(t *testing.T, c *lab.Cluster, p lab.ProxyOptions, o lab.ExporterOptions) *node {
	t.Helper()
	n := &node{Cluster: c, backend: p.Backend, proxy: c.StartProxy(t, p)}
	if len(p.Failing) == 0 {
		// A slow first sync would be a real fault. Every sync writes this rule.
		for _, f := range inet.Families() {
			n.proxy.AwaitRule(t, f,
				map[string]string{"nftables": "masquerade", "iptables": "MASQUERADE"}[p.Backend.Mode()])
		}
	}
	n.exporter = c.StartExporter(t, o)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(n.status())
		}
	})
	return n
}

func (n *node) status() string {
	_, body, err := n.Get(n.exporter.URL + "/status?format=json")
	if compact, jsonErr := json.Marshal(json.RawMessage(body)); jsonErr == nil {
		body = compact
	}
	if err != nil {
		return fmt.Sprintf("%s: %v", n.Name, err)
	}
	return fmt.Sprintf("%s: %.6000s", n.Name, body)
}

func (n *node) rules(t *testing.T, f inet.Family) string {
	t.Helper()
	rules, err := n.Rules(n.backend, f)
	must(t, err)
	return rules
}

// write commits a script for nft or iptables-restore, whichever the backend takes.
func (n *node) write(f inet.Family, script string) error { return n.writeTo(n.backend, f, script) }

func (n *node) writeTo(b lab.Backend, f inet.Family, script string) (err error) {
	if b == lab.NFTables {
		_, err = n.Try(script, "nft", "-f", "-")
	} else {
		_, err = n.Try(script, b.IPTables(f)+"-restore", "--wait", "--noflush")
	}
	return err
}

// damage runs nft commands, in which TABLE stands for kube-proxy's, or else iptables commands on nat.
func (n *node) damage(t *testing.T, f inet.Family, nft, iptables string) {
	t.Helper()
	script := "*nat\n" + iptables + "\nCOMMIT\n"
	if n.backend == lab.NFTables {
		script = strings.NewReplacer("TABLE", lab.NFTFamily(f)+" kube-proxy", "FAMILY", lab.NFTFamily(f)).Replace(nft)
	}
	must(t, n.write(f, script))
}

// load replaces one family's rules in a backend with a dump.
func (n *node) load(t *testing.T, b lab.Backend, f inet.Family, dump string) {
	t.Helper()
	if b == lab.NFTables {
		n.Pipe(t, fmt.Sprintf("add table %[1]s kube-proxy\ndelete table %[1]s kube-proxy\n%s", lab.NFTFamily(f), dump),
			"nft", "-f", "-")
	} else {
		n.Pipe(t, dump, b.IPTables(f)+"-restore", "--wait")
	}
}

// find returns the first group of a pattern's first match in a family's rules.
func (n *node) find(t *testing.T, f inet.Family, nft, iptables string) string {
	t.Helper()
	pattern, rules := iptables, n.rules(t, f)
	if n.backend == lab.NFTables {
		pattern = nft
	}
	match := regexp.MustCompile(pattern).FindStringSubmatch(rules)
	if match == nil {
		t.Fatalf("%s: no rule matches %s:\n%s", n.Name, pattern, rules)
	}
	return match[1]
}

// await polls each node until check passes. It gives up once a guard has failed the test.
func (g group) await(t *testing.T, check func(*node) error) {
	t.Helper()
	for _, n := range g {
		n.exporter.Eventually(t, func() error {
			err := check(n)
			if err != nil && t.Failed() {
				t.Fatalf("%s: %v", n.Name, err)
			}
			if err != nil {
				return fmt.Errorf("%w\n%s", err, n.status())
			}
			return nil
		})
	}
}

// hold requires check to pass on every node for d.
func (g group) hold(t *testing.T, d time.Duration, check func(*node) error) {
	t.Helper()
	lab.Consistently(t, d, func() error {
		for _, n := range g {
			if err := check(n); err != nil {
				return fmt.Errorf("%w\n%s", err, n.status())
			}
		}
		time.Sleep(pollInterval)
		return nil
	})
}

// roomyStaleAfter is for tests that forbid unknown, even for a moment. It leaves
// kube-proxy and the exporter time to do their work on a busy machine.
const roomyStaleAfter = 2 * lab.StaleAfter

// pollInterval spares the processor: no state that matters lasts less.
const pollInterval = 200 * time.Millisecond

// clean passes when both families are healthy, with no mismatch of any age.
func clean(t *testing.T) func(*node) error {
	return func(n *node) error {
		if err := n.exporter.Health(t).Is(lab.Healthy, lab.Healthy); err != nil {
			return err
		}
		return n.exporter.Metrics(t).Want(0, "proxyhealth_mismatches")
	}
}

// settle waits until every kube-proxy and exporter has caught up with the API,
// and no mismatch is left. It sends a marker down both of their watches, which
// also makes kube-proxy try again after a failure.
func (g group) settle(t *testing.T) {
	t.Helper()
	api, start := g[0].API, time.Now()
	marker := lab.Service("marker")
	port := int32(20000)
	if old := lab.Service("marker"); api.Request("GET", "/api/v1/namespaces/default/services/marker", nil, old) == nil {
		port = old.Spec.Ports[0].Port + 1
	}
	marker.Spec.Ports[0].Port = port
	v4, v6 := lab.Slice("marker", inet.IPv4, 60000), lab.Slice("marker", inet.IPv6, 60000)
	v4.Ports[0].Port, v6.Ports[0].Port = new(port+20000), new(port+20000)
	api.Apply(t, v4, v6, marker)

	written := regexp.MustCompile(fmt.Sprintf(`(?s)(dport|\.) %d\b.*:%d\b`, port, port+20000))
	for _, f := range inet.Families() {
		g.await(t, func(n *node) error {
			rules, err := n.Rules(n.backend, f)
			if strings.Contains(rules, "is incompatible") { // The table has native rules.
				rules, err = n.Try("", "nft", "list", "table", lab.NFTFamily(f), "nat")
			}
			if err == nil && !written.MatchString(rules+rules) {
				return fmt.Errorf("kube-proxy has not written the %v marker", f)
			}
			return err
		})
	}
	g.await(t, func(n *node) error {
		m := n.exporter.Metrics(t)
		for _, f := range inet.Families() {
			queued := m.Value(t, "proxyhealth_last_queued_timestamp_seconds", "ip_family", f.String())
			if queued < float64(start.UnixMilli())/1000 {
				return fmt.Errorf("the exporter has not heard of the %v marker", f)
			}
		}
		return clean(t)(n)
	})
}

// guard fails the test if check ever fails on a node's /healthz, until stop is called or the test ends.
func (g group) guard(t *testing.T, check func(lab.Health) error) (stop func()) {
	done := make(chan struct{})
	var wg sync.WaitGroup
	for _, n := range g {
		url := n.exporter.URL + "/healthz"
		wg.Go(func() {
			for {
				_, body, err := n.Get(url)
				h := lab.Health{Body: string(body)}
				if err == nil {
					err = json.Unmarshal(body, &h)
				}
				if err == nil {
					err = check(h)
				}
				if err != nil {
					t.Errorf("%v\n%s", err, n.status())
					return
				}
				select {
				case <-done:
					return
				case <-time.After(pollInterval):
				}
			}
		})
	}
	stop = sync.OnceFunc(func() {
		close(done)
		wg.Wait()
	})
	t.Cleanup(stop)
	return stop
}

// drift returns each node's count of drift events.
func (g group) drift(t *testing.T, f inet.Family) map[string]float64 {
	t.Helper()
	counts := map[string]float64{}
	for _, n := range g {
		counts[n.Name] = n.exporter.Metrics(t).Value(t, "proxyhealth_drift_events_total", "ip_family", f.String())
	}
	return counts
}

// forbidDrift fails the test if, by its end, any node has counted a drift event.
func (g group) forbidDrift(t *testing.T) {
	for _, f := range inet.Families() {
		before := g.drift(t, f)
		t.Cleanup(func() {
			for name, count := range g.drift(t, f) {
				if count != before[name] {
					t.Errorf("%s counted %v %v drift events, with no rule damaged", name, count-before[name], f)
				}
			}
		})
	}
}

// together runs subtests at once, however few tests may run in parallel, since they mostly wait.
func together(t *testing.T, tests map[string]func(*testing.T)) {
	var wg sync.WaitGroup
	for name, test := range tests {
		wg.Go(func() { t.Run(name, test) })
	}
	wg.Wait()
}

// endpoint returns the address and port of a numbered endpoint on another node.
func endpoint(f inet.Family, i int) netip.AddrPort {
	return netip.AddrPortFrom(lab.EndpointIP(f, i), lab.TargetPort)
}

func pick[T any](f inet.Family, v4, v6 T) T { return inet.PerFamily[T]{v4, v6}[f] }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
