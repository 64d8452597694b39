package e2e

import (
	"encoding/binary"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// rollout is a node with a ClusterIP Service, a NodePort one and one without
// endpoints, all dual-stack, beside the API server's own in IPv4.
type rollout struct {
	*node
	// blind is a second exporter, with no API.
	blind *lab.Exporter
	// pod numbers the newest endpoint of the Service "web".
	pod int
}

func startRollout(t *testing.T, o lab.ProxyOptions) *rollout {
	t.Helper()
	n := &rollout{pod: 100}
	c := lab.New(t)
	shop := lab.Service("shop")
	shop.Spec.Type = corev1.ServiceTypeNodePort
	c.Apply(t, shop, lab.Slice("shop", inet.IPv4, 1, 2, 3), lab.Slice("shop", inet.IPv6, 1, 2, 3))
	c.Apply(t, lab.App("empty", 0)...)
	c.Apply(t, lab.App("web", 1)...)
	n.node = startNode(t, c, o, lab.ExporterOptions{StaleAfter: roomyStaleAfter})
	n.blind = n.StartExporter(t, lab.ExporterOptions{NoAPI: true})
	n.exporter.AwaitSynced(t)
	return n
}

// roll replaces web's pod in both families, and waits until the working families have it.
func (n *rollout) roll(t *testing.T, working ...inet.Family) {
	t.Helper()
	n.pod++
	n.Apply(t, lab.Slice("web", inet.IPv4, n.pod), lab.Slice("web", inet.IPv6, n.pod))
	for _, f := range working {
		n.proxy.AwaitRule(t, f, lab.EndpointIP(f, n.pod).String())
	}
	time.Sleep(300 * time.Millisecond)
}

func TestRollout(t *testing.T) {
	t.Parallel()
	for _, backend := range lab.Backends() {
		t.Run(string(backend), func(t *testing.T) {
			t.Parallel()
			n := startRollout(t, lab.ProxyOptions{Backend: backend})
			// Each step leaves the node healthy for the next, unless it fails.
			step := func(name string, f func(*testing.T)) {
				if !t.Run(name, f) {
					t.FailNow()
				}
			}
			step("healthy", n.testHealthy)
			step("idle", n.testIdle)
			for _, f := range inet.Families() {
				step(f.String()+" writes fail", func(t *testing.T) {
					n.blind.Await(t, lab.Healthy, lab.Healthy)
					n.testWritesFail(t, f, lab.StaleAfter, func() error { return nil })
				})
			}
			step("counts after changes", n.testHealthy)
			step("reads only", n.testReadsOnly)
		})
	}
}

// Through 1.28 both families share one health timer, so one's syncs hide the other's failures.
func TestMaskedByKubeProxy(t *testing.T) {
	t.Parallel()
	const syncPeriod = 4 * time.Second // kube-proxy allows a change twice this.
	for _, backend := range []lab.Backend{lab.IPTablesNFT, lab.IPTablesLegacy} {
		t.Run(string(backend), func(t *testing.T) {
			t.Parallel()
			n := startRollout(t, lab.ProxyOptions{
				Backend: backend, Version: "1.25", Flags: []string{"--iptables-sync-period=" + syncPeriod.String()},
			})
			for _, f := range inet.Families() {
				// This version says nothing by family, so intact rules could be frozen.
				n.blind.Hold(t, 0, lab.Unknown, lab.Unknown)
				n.testWritesFail(t, f, 2*syncPeriod, func() error {
					if code, body := n.proxy.Healthz(t); code != http.StatusOK {
						return fmt.Errorf("kube-proxy noticed: %d %s", code, body)
					}
					return nil
				})
			}
		})
	}
}

func (n *rollout) testHealthy(t *testing.T) {
	n.exporter.AwaitSynced(t)
	h := n.exporter.Await(t, lab.Healthy, lab.Healthy)
	m := n.exporter.Metrics(t)
	backend := n.proxy.Backend
	for _, f := range inet.Families() {
		if got := h.Family(f); got.Backend != backend || len(got.Reasons) > 0 || !slices.Contains(got.Evidence, "api") {
			t.Errorf("%v: want backend %s, no reasons and the API as evidence, got %+v", f, backend, got)
		}
		apiServer := inet.PerFamily[float64]{1, 0}[f]
		for _, want := range []struct {
			name   string
			labels []string
			value  float64
		}{
			{"family_state", []string{"state", "healthy"}, 1},
			{"family_state", []string{"state", "stale"}, 0},
			{"backend_info", []string{"backend", string(backend)}, 1},
			{"service_ports_expected", nil, 3 + apiServer},
			{"service_ports_programmed", nil, 3 + apiServer},
			{"cluster_ips_programmed", nil, 3 + apiServer},
			{"endpoints_expected", nil, 4 + apiServer},
			{"endpoints_programmed", nil, 4 + apiServer},
			{"lag_seconds", nil, 0},
			{"source_up", []string{"source", "api"}, 1},
		} {
			got := m.Value(t, "proxyhealth_"+want.name, append(want.labels, "ip_family", f.String())...)
			if got != want.value {
				t.Errorf("%v: %s%q = %v, want %v", f, want.name, want.labels, got, want.value)
			}
		}
		if backend.Mode() != "iptables" {
			continue
		}
		for _, table := range []string{"nat", "filter"} {
			n.exporter.Eventually(t, func() error {
				labels := []string{"ip_family", f.String(), "table", table}
				got := n.exporter.Metrics(t).Sum(t, "proxyhealth_rules", labels...)
				want := n.proxy.Metrics(t).Sum(t, "kubeproxy_sync_proxy_rules_iptables_total", labels...)
				if got != want || want == 0 {
					return fmt.Errorf("proxyhealth_rules%q = %v, and kube-proxy counts %v", labels, got, want)
				}
				return nil
			})
		}
	}
}

func (n *rollout) testIdle(t *testing.T) {
	counts := func() map[string]float64 {
		m, values := n.exporter.Metrics(t), map[string]float64{}
		for _, name := range []string{
			"rules", "chains", "rule_generations_total", "last_rule_change_timestamp_seconds",
			"service_ports_expected", "service_ports_programmed", "endpoints_expected", "endpoints_programmed",
			"cluster_ips_programmed", "mismatches",
		} {
			series := m.Select("proxyhealth_" + name)
			if len(series) < 2 {
				t.Fatalf("proxyhealth_%s has %d series", name, len(series))
			}
			for _, s := range series {
				values[s.Metric.String()] = float64(s.Value)
			}
		}
		return values
	}
	n.blind.Await(t, lab.Healthy, lab.Healthy)
	before := counts()
	lab.Consistently(t, 2*roomyStaleAfter, func() error {
		if err := n.blind.Health(t).Is(lab.Healthy, lab.Healthy); err != nil {
			return fmt.Errorf("with no API: %w", err)
		}
		return n.exporter.Health(t).Is(lab.Healthy, lab.Healthy)
	})
	if diff := cmp.Diff(before, counts()); diff != "" {
		t.Errorf("counts moved on an idle node (-before +after):\n%s", diff)
	}
}

// testWritesFail fails one family's writes while pods keep changing. Once that
// family is stale it must stay so for hold, and also must keep passing.
func (n *rollout) testWritesFail(t *testing.T, broken inet.Family, hold time.Duration, also func() error) {
	working := broken.Other()
	before := n.exporter.AwaitSynced(t)
	n.proxy.FailWrites(t, broken)
	var h lab.Health
	caught := func() error {
		n.roll(t, working)
		if h = n.exporter.Health(t); h.Family(working).State != lab.Healthy {
			t.Fatalf("%v is spoilt by %v's fault: %s", working, broken, h.Body)
		}
		must(t, also())
		if h.Family(broken).State != lab.Stale {
			return fmt.Errorf("%v is not stale: %s", broken, h.Body)
		}
		if blind := n.blind.Health(t); !failing(blind.Family(broken)) {
			return fmt.Errorf("with no API, %v is green: %s", broken, blind.Body)
		}
		return nil
	}
	n.exporter.Eventually(t, caught)

	// An exporter that starts into the fault has no good past to excuse a green answer.
	late := n.StartExporter(t, lab.ExporterOptions{NoAPI: true})
	lab.Consistently(t, hold, func() error {
		if h := late.Health(t); !failing(h.Family(broken)) {
			return fmt.Errorf("started during the fault with no API, %v is green: %s", broken, h.Body)
		}
		return caught()
	})
	late.Kill()

	got := h.Family(broken)
	if got.Generation != before.Family(broken).Generation ||
		h.Family(working).Generation <= before.Family(working).Generation {
		t.Errorf("only %v's generation should move, from %s to %s", working, before.Body, h.Body)
	}
	if !slices.Contains(got.Reasons, "missing_endpoint") && !slices.Contains(got.Reasons, "stale_endpoint") {
		t.Errorf("reasons are %q, want a missing or stale endpoint", got.Reasons)
	}
	if got.LagSeconds < roomyStaleAfter.Seconds() || strings.Contains(h.Body, "web") {
		t.Errorf("want a lag past %v and no Service name, got %s", roomyStaleAfter, h.Body)
	}
	for query, want := range map[string]int{
		"":                               http.StatusServiceUnavailable,
		"?ip_family=" + broken.String():  http.StatusServiceUnavailable,
		"?ip_family=" + working.String(): http.StatusOK,
	} {
		if code, body := n.exporter.Get(t, "/healthz"+query); code != want {
			t.Errorf("/healthz%s = %d, want %d: %s", query, code, want, body)
		}
	}
	for _, path := range []string{"/-/healthy", "/-/ready"} {
		if code, _ := n.exporter.Get(t, path); code != http.StatusOK {
			t.Errorf("%s = %d, but it is about the process alone", path, code)
		}
	}
	m := n.exporter.Metrics(t)
	if m.Value(t, "proxyhealth_family_state", "ip_family", broken.String(), "state", "stale") != 1 ||
		m.Sum(t, "proxyhealth_mismatches_overdue", "ip_family", broken.String()) == 0 ||
		m.Sum(t, "proxyhealth_mismatches_overdue", "ip_family", working.String()) != 0 {
		t.Errorf("/metrics does not blame %v alone:\n%v\n%v", broken, m.Select("proxyhealth_family_state"),
			m.Select("proxyhealth_mismatches_overdue"))
	}

	n.proxy.AllowWrites(t, broken)
	n.roll(t, working, broken)
	n.exporter.Await(t, lab.Healthy, lab.Healthy)
	if after := n.exporter.AwaitSynced(t); after.Family(broken).Generation <= got.Generation {
		t.Errorf("%v recovered without a new generation: %s", broken, after.Body)
	}
}

// testReadsOnly stops kube-proxy, so that any write would be the exporter's.
func (n *rollout) testReadsOnly(t *testing.T) {
	n.proxy.Kill()
	n.exporter.Kill()
	n.blind.Kill()
	before := kernelState(t, n.Namespace)
	if n.proxy.Backend == lab.IPTablesLegacy {
		holdLock(t, "/run/xtables.lock")
		holdLock(t, n.XTablesLock())
		if _, err := n.Try("", "iptables-legacy", "--wait", "1", "-t", "nat", "-S"); err == nil {
			t.Fatal("the lock does not keep iptables out")
		}
	}

	e := n.StartExporter(t, lab.ExporterOptions{})
	e.Await(t, lab.Healthy, lab.Healthy)
	e.Hold(t, lab.StaleAfter, lab.Healthy, lab.Healthy)
	awaitSource(t, e, "kube-proxy", 0, 0)
	if code := e.Stop(t); code != 0 {
		t.Errorf("exit code %d after SIGTERM", code)
	}
	if diff := cmp.Diff(before, kernelState(t, n.Namespace)); diff != "" {
		t.Errorf("the exporter changed the kernel (-before +after):\n%s", diff)
	}
}

func TestCreatesNoTable(t *testing.T) {
	t.Parallel()
	n := lab.NewNamespace(t)
	before := kernelState(t, n)
	e := n.StartExporter(t, lab.ExporterOptions{})
	lab.Consistently(t, lab.StaleAfter+time.Second, func() error {
		if h := e.Health(t); h.Family(inet.IPv4).State == lab.Healthy || h.Family(inet.IPv6).State == lab.Healthy {
			return fmt.Errorf("healthy with no rules, API or kube-proxy: %s", h.Body)
		}
		return nil
	})
	if diff := cmp.Diff(before, kernelState(t, n)); diff != "" {
		t.Errorf("the exporter changed the kernel (-before +after):\n%s", diff)
	}
}

func holdLock(t *testing.T, path string) {
	t.Helper()
	f, err := os.Create(path)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { f.Close() })
	if err := unix.Flock(int(f.Fd()), unix.LOCK_EX); err != nil {
		t.Fatal(err)
	}
}

// kernelState returns the nf_tables generation ID, and every table and rule without its counters.
func kernelState(t *testing.T, n *lab.Namespace) []string {
	t.Helper()
	state := []string{fmt.Sprint("generation ", generationID(t, n))}
	text := n.Run(t, "nft", "--stateless", "list", "ruleset") +
		n.Run(t, "iptables-legacy-save") + n.Run(t, "ip6tables-legacy-save")
	for line := range strings.Lines(text) {
		if strings.HasPrefix(line, ":") {
			line, _, _ = strings.Cut(line, "[")
		}
		if !strings.HasPrefix(line, "#") {
			state = append(state, line)
		}
	}
	return state
}

func generationID(t *testing.T, n *lab.Namespace) uint32 {
	t.Helper()
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, &netlink.Config{NetNS: n.FD()})
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	const nfgenmsg = 4
	replies, err := conn.Execute(netlink.Message{
		Header: netlink.Header{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_GETGEN, Flags: netlink.Request},
		Data:   make([]byte, nfgenmsg),
	})
	if err != nil {
		t.Fatal(err)
	}
	attributes, err := netlink.UnmarshalAttributes(replies[0].Data[nfgenmsg:])
	if err != nil || len(attributes) == 0 || attributes[0].Type != unix.NFTA_GEN_ID {
		t.Fatalf("no generation ID in %v: %v", attributes, err)
	}
	return binary.BigEndian.Uint32(attributes[0].Data)
}
