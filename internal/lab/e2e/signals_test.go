package e2e

import (
	"bufio"
	"errors"
	"fmt"
	"net/http"
	"testing"
	"time"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// signalsNode is a node whose metrics are followed from step to step.
type signalsNode struct {
	*node
	version string
	// base is the scrape that the current step's increases are measured from.
	base lab.Metrics
}

// signalsLab drives one API server, and holds every node to the same values.
type signalsLab struct {
	*lab.API
	nodes []*signalsNode
}

// TestSignals takes the metrics that kube-proxy merges or lacks, and asserts
// each for each family. Each step leaves every node in sync.
func TestSignals(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	s := &signalsLab{API: c.API}
	dns := lab.Service("dns")
	dns.Spec.Ports[0].Protocol = corev1.ProtocolUDP
	s.Apply(t, dns, lab.Service("web"), lab.Service("other"))
	for _, f := range inet.Families() {
		slice := lab.Slice("dns", f, 1)
		slice.Ports[0].Protocol = new(corev1.ProtocolUDP)
		s.Apply(t, slice, signalsSlice(f, 10, -time.Hour), lab.Slice("other", f, 2))
	}
	for i, o := range []lab.ProxyOptions{
		{Version: "1.29", Backend: lab.IPTablesNFT},
		{Version: "1.34", Backend: lab.IPTablesNFT},
		{Version: "1.34", Backend: lab.IPTablesLegacy},
		{Version: "1.34", Backend: lab.NFTables},
	} {
		added := c.AddNode(t, fmt.Sprintf("%s-%d", o.Backend, i))
		n := &signalsNode{node: startNode(t, added, o, lab.ExporterOptions{}), version: o.Version}
		n.makeFlows(t)
		s.nodes = append(s.nodes, n)
	}
	for _, step := range []struct {
		name string
		run  func(*testing.T)
	}{
		{"start-up", s.startUp}, {"one family's change", s.oneChange}, {"pending changes", s.pending},
		{"no local endpoints", s.noLocalEndpoints}, {"nfacct", s.nfacct}, {"relayed", s.relayed},
		{"conntrack", s.conntrack}, {"resync", s.resync}, {"exposition", s.exposition},
	} {
		for _, n := range s.nodes {
			n.exporter.AwaitSynced(t)
			n.base = n.exporter.Metrics(t)
		}
		if !t.Run(step.name, step.run) {
			return
		}
	}
}

func (n *signalsNode) String() string { return n.version + " " + string(n.proxy.Backend) }

// signalsSlice gives the Service web one endpoint, with a trigger time relative to now.
func signalsSlice(f inet.Family, endpoint int, triggered time.Duration) *discoveryv1.EndpointSlice {
	slice := lab.Slice("web", f, endpoint)
	slice.Annotations = map[string]string{corev1.EndpointsLastChangeTriggerTime: time.Now().Add(triggered).Format(time.RFC3339Nano)}
	return slice
}

// move points web at another endpoint, and waits for every kernel.
func (s *signalsLab) move(t *testing.T, f inet.Family, endpoint int, triggered time.Duration) {
	t.Helper()
	s.Apply(t, signalsSlice(f, endpoint, triggered))
	for _, n := range s.nodes {
		n.proxy.AwaitRule(t, f, lab.EndpointIP(f, endpoint).String())
	}
}

// signalsCheck judges a scrape.
type signalsCheck func(*signalsNode, lab.Metrics) error

func (n *signalsNode) await(t *testing.T, checks ...signalsCheck) {
	t.Helper()
	n.exporter.Eventually(t, func() error {
		m := n.exporter.Metrics(t)
		var errs []error
		for _, check := range checks {
			errs = append(errs, check(n, m))
		}
		if err := errors.Join(errs...); err != nil {
			return fmt.Errorf("%s: %w", n, err)
		}
		return nil
	})
}

func (s *signalsLab) await(t *testing.T, checks ...signalsCheck) {
	t.Helper()
	for _, n := range s.nodes {
		n.await(t, checks...)
	}
}

func signalsOf(m lab.Metrics, f inet.Family, name string, labels ...string) lab.Metrics {
	return m.Select("proxyhealth_"+name, append([]string{"ip_family", f.String()}, labels...)...)
}

func signalsSum(t *testing.T, m lab.Metrics, f inet.Family, name string) float64 {
	return m.Sum(t, "proxyhealth_"+name, "ip_family", f.String())
}

// signalsIs wants a series in each family, with these values.
func signalsIs(v4, v6 float64, name string, labels ...string) signalsCheck {
	return func(_ *signalsNode, m lab.Metrics) error {
		for f, want := range []float64{v4, v6} {
			f := inet.Family(f)
			if got := signalsOf(m, f, name, labels...); len(got) != 1 || float64(got[0].Value) != want {
				return fmt.Errorf("%s%q in %v is [%v], want %v", name, labels, f, got, want)
			}
		}
		return nil
	}
}

// signalsRose is signalsIs for the increase during the step.
func signalsRose(t *testing.T, v4, v6 float64, name string) signalsCheck {
	return func(n *signalsNode, m lab.Metrics) error {
		base4, base6 := signalsSum(t, n.base, inet.IPv4, name), signalsSum(t, n.base, inet.IPv6, name)
		return signalsIs(base4+v4, base6+v6, name)(n, m)
	}
}

func (n *signalsNode) increase(t *testing.T, m lab.Metrics, f inet.Family, name string) float64 {
	return signalsSum(t, m, f, name) - signalsSum(t, n.base, f, name)
}

const signalsLatency = "network_programming_duration_seconds"

func (s *signalsLab) startUp(t *testing.T) {
	s.await(t,
		signalsIs(0, 0, signalsLatency+"_count"),
		signalsIs(0, 0, "service_changes_pending"), signalsIs(0, 0, "endpoint_changes_pending"),
		signalsIs(0, 0, "no_local_endpoints", "traffic_policy", "internal"),
		signalsIs(0, 0, "no_local_endpoints", "traffic_policy", "external"))
}

func (s *signalsLab) oneChange(t *testing.T) {
	for _, f := range inet.Families() {
		var rise inet.PerFamily[float64]
		rise[f] = 1
		began := time.Now()
		s.move(t, f, 11, -10*time.Second)
		s.await(t,
			signalsRose(t, rise[0], rise[1], "endpoint_changes_total"), signalsRose(t, 0, 0, "service_changes_total"),
			signalsRose(t, rise[0], rise[1], signalsLatency+"_count"),
			func(n *signalsNode, m lab.Metrics) error {
				got, most := n.increase(t, m, f, signalsLatency+"_sum"), 10+time.Since(began).Seconds()
				if got < 10 || got > most {
					return fmt.Errorf("a latency of %v s in %v, want 10 to %v", got, f, most)
				}
				written := n.increase(t, m, f, "rules_written_total")
				if other := n.increase(t, m, f.Other(), "rules_written_total"); written == 0 || other != 0 {
					return fmt.Errorf("%v rules written in %v, and %v in the other family", written, f, other)
				}
				if n.version == "1.29" || n.proxy.Backend != lab.IPTablesNFT {
					return nil
				}
				// Where both count exactly, and kube-proxy by family, they must agree.
				own := n.proxy.Metrics(t).Sum(t, "kubeproxy_sync_proxy_rules_iptables_last", "ip_family", f.String())
				if own != written {
					return fmt.Errorf("%v rules written in %v, but kube-proxy says %v", written, f, own)
				}
				return nil
			})
		for _, n := range s.nodes {
			n.base = n.exporter.Metrics(t)
		}
	}

	// The controller's clock is ahead.
	s.move(t, inet.IPv6, 12, time.Hour)
	s.await(t, signalsRose(t, 0, 1, "endpoint_changes_total"), signalsIs(0, 0, "endpoint_changes_pending"),
		signalsRose(t, 0, 0, signalsLatency+"_sum"))
}

func (s *signalsLab) pending(t *testing.T) {
	for _, n := range s.nodes {
		n.proxy.FailWrites(t, inet.IPv6)
	}
	other := lab.Service("other")
	other.Spec.Ports[0].Port++
	s.Apply(t, other, signalsSlice(inet.IPv6, 13, 0))
	s.move(t, inet.IPv4, 13, 0)
	s.await(t,
		signalsRose(t, 1, 1, "service_changes_total"), signalsRose(t, 1, 1, "endpoint_changes_total"),
		signalsIs(0, 1, "service_changes_pending"), signalsIs(0, 1, "endpoint_changes_pending"),
		signalsRose(t, 1, 0, signalsLatency+"_count"),
		func(_ *signalsNode, m lab.Metrics) error {
			for _, f := range inet.Families() {
				queued := signalsSum(t, m, f, "last_queued_timestamp_seconds")
				synced := signalsSum(t, m, f, "last_synced_timestamp_seconds")
				if behind := synced < queued; behind != (f == inet.IPv6) || synced == 0 {
					return fmt.Errorf("%v was last queued at %f and synced at %f", f, queued, synced)
				}
			}
			return nil
		})

	for _, n := range s.nodes {
		n.exporter.Await(t, lab.Healthy, lab.Stale)
		before := n.exporter.Metrics(t)
		for _, query := range []string{"", "?ip_family=IPv4", "?ip_family=IPv6"} {
			n.exporter.Get(t, "/healthz"+query)
		}
		after := n.exporter.Metrics(t)
		for code, want := range map[string]float64{"200": 1, "503": 2} {
			const name = "proxyhealth_healthz_requests_total"
			if got := after.Value(t, name, "code", code) - before.Value(t, name, "code", code); got != want {
				t.Errorf("%s: %v answers with code %s, want %v", n, got, code, want)
			}
		}
		n.proxy.AllowWrites(t, inet.IPv6)
	}

	// A change to another Service makes kube-proxy try again, so web's change arrives late but whole.
	s.Apply(t, lab.Slice("other", inet.IPv6, 3))
	s.await(t,
		signalsIs(0, 0, "service_changes_pending"), signalsIs(0, 0, "endpoint_changes_pending"),
		signalsRose(t, 1, 1, signalsLatency+"_count"),
		func(n *signalsNode, m lab.Metrics) error {
			if got := n.increase(t, m, inet.IPv6, signalsLatency+"_sum"); got < lab.StaleAfter.Seconds() {
				return fmt.Errorf("a change that was held until it went stale took %v s", got)
			}
			return nil
		})
}

func (s *signalsLab) noLocalEndpoints(t *testing.T) {
	inside, outside := lab.Service("inside"), lab.Service("outside", inet.IPv6)
	inside.Spec.InternalTrafficPolicy = new(corev1.ServiceInternalTrafficPolicyLocal)
	outside.Spec.Type, outside.Spec.ExternalTrafficPolicy = corev1.ServiceTypeNodePort, corev1.ServiceExternalTrafficPolicyLocal
	// Every node has an IPv6 endpoint of inside, and nothing else is local.
	local := lab.Slice("inside", inet.IPv6, 20, 21, 22, 23)
	for i, n := range s.nodes {
		local.Endpoints[i].NodeName = &n.Name
	}
	s.Apply(t, local, lab.Slice("inside", inet.IPv4, 20), lab.Slice("outside", inet.IPv6, 24), inside, outside)
	s.await(t,
		signalsIs(1, 0, "no_local_endpoints", "traffic_policy", "internal"),
		signalsIs(0, 1, "no_local_endpoints", "traffic_policy", "external"),
		signalsRose(t, 1, 2, "service_changes_total"))
}

// relayed compares with kube-proxy's own numbers, which by now include failures.
func (s *signalsLab) relayed(t *testing.T) {
	s.await(t, func(n *signalsNode, m lab.Metrics) error {
		const durations = "proxyhealth_kube_proxy_sync_duration_seconds"
		const failures = "proxyhealth_kube_proxy_sync_failures_total"
		own := n.proxy.Metrics(t)
		families := map[string][]string{"IPv4": {"ip_family", "IPv4"}, "IPv6": {"ip_family", "IPv6"}}
		if n.version == "1.29" {
			families = map[string][]string{"unknown": nil}
		}
		if got := m.Select(durations + "_count"); len(got) != 2*len(families) {
			return fmt.Errorf("histograms: %v", got)
		}
		var errs []error
		equal := func(what string, got, want float64) {
			if got != want {
				errs = append(errs, fmt.Errorf("%s is %v, but kube-proxy says %v", what, got, want))
			}
		}
		for family, selector := range families {
			for _, kind := range []string{"full", "partial"} {
				name := "kubeproxy_sync_" + kind + "_proxy_rules_duration_seconds"
				for _, part := range []string{"_count", "_sum"} {
					equal(family+" "+kind+part, m.Sum(t, durations+part, "ip_family", family, "kind", kind),
						own.Sum(t, name+part, selector...))
				}
				equal(family+" "+kind+"_bucket",
					m.Sum(t, durations+"_bucket", "ip_family", family, "kind", kind, "le", "0.064"),
					own.Select(name+"_bucket", selector...).Sum(t, name+"_bucket", "le", "0.064"))
			}
			// kube-proxy publishes a counter with a family label only once it has counted something.
			counted := func(name string) (sum float64) {
				for _, s := range own.Select("kubeproxy_sync_proxy_rules_"+name+"_failures_total", selector...) {
					sum += float64(s.Value)
				}
				return sum
			}
			failed := counted("iptables_restore") + counted("nftables_sync")
			kind, ofKind := "partial", counted("iptables_partial_restore")
			if n.backend == lab.NFTables {
				kind, ofKind = "cleanup", counted("nftables_cleanup")
			}
			errs = append(errs,
				m.Want(failed+counted("nftables_cleanup"), failures, "ip_family", family),
				m.Want(ofKind, failures, "ip_family", family, "kind", kind))
			if (failed == 0) != (family == "IPv4") || len(m.Select(failures, "ip_family", family)) != 2 {
				errs = append(errs,
					fmt.Errorf("kube-proxy failed %v times in %s, relayed as %v", failed, family, m.Select(failures)))
			}
		}
		return errors.Join(errs...)
	})
}

// resync has kube-proxy write everything again, and the API repeat itself.
func (s *signalsLab) resync(t *testing.T) {
	web := lab.Service("web")
	web.Labels = map[string]string{"unrelated": "change"}
	s.Apply(t, web)
	for _, n := range s.nodes {
		n.proxy.Relay.Refuse()
		n.exporter.Relay.Refuse()
		n.proxy.Kill()
		n.proxy.Relay.Resume()
		n.exporter.Relay.Resume()
		n.proxy.Restart(t)
	}
	// This change has no trigger time, and shows that both have caught up.
	for _, f := range inet.Families() {
		s.Apply(t, lab.Slice("other", f, 4))
		for _, n := range s.nodes {
			n.proxy.AwaitRule(t, f, lab.EndpointIP(f, 4).String())
		}
	}
	s.await(t,
		signalsRose(t, 1, 1, "endpoint_changes_total"), signalsIs(0, 0, "endpoint_changes_pending"),
		signalsRose(t, 0, 0, "service_changes_total"), signalsRose(t, 0, 0, signalsLatency+"_count"))
}

func (s *signalsLab) exposition(t *testing.T) {
	for _, n := range s.nodes {
		_, text := n.exporter.Get(t, "/metrics")
		n.Pipe(t, text, lab.Tool(t, "promtool"), "check", "metrics")
		if got := len(n.exporter.Metrics(t)); got > 350 {
			t.Errorf("%s: %d series", n, got)
		}
	}

	n := s.nodes[0]
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, n.exporter.URL+"/metrics", nil)
	must(t, err)
	format := expfmt.NewFormat(expfmt.TypeProtoDelim)
	req.Header.Set("Accept", string(format))
	resp, err := n.HTTP.Do(req)
	must(t, err)
	defer resp.Body.Close()
	var family dto.MetricFamily
	for d := expfmt.NewDecoder(bufio.NewReader(resp.Body), format); family.GetName() != "proxyhealth_"+signalsLatency; {
		must(t, d.Decode(&family))
	}
	for _, m := range family.GetMetric() {
		if h := m.GetHistogram(); len(h.GetPositiveSpan()) == 0 || len(h.GetNegativeSpan()) > 0 ||
			len(h.GetBucket()) > 12 {
			t.Errorf("want a native histogram with no negative sample, and a few classic buckets: %v", m)
		}
	}
}
