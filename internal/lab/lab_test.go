package lab_test

import (
	"net/http"
	"net/netip"
	"strings"
	"testing"
	"time"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

func TestMain(m *testing.M) { lab.Main(m) }

func TestNamespacesAreSeparate(t *testing.T) {
	a, b := lab.NewNamespace(t), lab.NewNamespace(t)
	a.Run(t, "nft", "add table ip mine")
	if got := a.Run(t, "nft", "list tables"); !strings.Contains(got, "mine") {
		t.Errorf("the table is missing from its namespace: %q", got)
	}
	if got := b.Run(t, "nft", "list tables"); got != "" {
		t.Errorf("another namespace has tables: %q", got)
	}
}

// The other tests trust the lab's faults, so this one checks them with packets.
func TestFaultsAreReal(t *testing.T) {
	cluster := lab.New(t)
	for _, backend := range lab.Backends() {
		t.Run(string(backend), func(t *testing.T) {
			t.Parallel()
			name := string(backend)
			c := cluster.AddNode(t, name)
			c.ServeEndpoints(t, lab.TargetPort)
			move := func(endpoint int) {
				c.Apply(t, lab.Service(name), lab.Slice(name, inet.IPv4, endpoint),
					lab.Slice(name, inet.IPv6, endpoint))
			}
			var proxy *lab.Proxy
			leadsTo := func(f inet.Family, endpoint int) {
				t.Helper()
				want := netip.AddrPortFrom(lab.EndpointIP(f, endpoint), lab.TargetPort)
				proxy.AwaitRule(t, f, want.Addr().String())
				for _, from := range []*lab.Namespace{c.Outside, c.Pod, c.Namespace} {
					if got, err := from.Reach(c.Frontend(t, name, f), 10*time.Second); got != want {
						t.Fatalf("reached %v (%v), want %v", got, err, want)
					}
				}
			}
			first := 1000 * len(name) // Each backend's own endpoints, since the nodes share Services.

			move(first)
			proxy = c.StartProxy(t, lab.ProxyOptions{Backend: backend, Failing: []inet.Family{inet.IPv6}})
			leadsTo(inet.IPv4, first)
			if got, err := c.Pod.Reach(c.Frontend(t, name, inet.IPv6), time.Second); err == nil {
				t.Fatalf("reached %v with IPv6 writes failing from start-up", got)
			}

			proxy.AllowWrites(t, inet.IPv6)
			proxy.FailWrites(t, inet.IPv4)
			move(first + 1)
			leadsTo(inet.IPv6, first+1)
			leadsTo(inet.IPv4, first)

			proxy.AllowWrites(t, inet.IPv4)
			proxy.Relay.Silence()
			move(first + 2)
			time.Sleep(2 * time.Second)
			leadsTo(inet.IPv6, first+1)
			proxy.Relay.Resume()
			leadsTo(inet.IPv4, first+2)
			leadsTo(inet.IPv6, first+2)

			if code, body := proxy.Healthz(t); code != http.StatusOK {
				t.Errorf("kube-proxy's /healthz: %d %s", code, body)
			}
			if n := proxy.Metrics(t).Value(t, "kubeproxy_sync_proxy_rules_duration_seconds_count", "ip_family",
				"IPv6"); n < 2 {
				t.Errorf("kube-proxy counts %v IPv6 syncs", n)
			}
			if sent, received := proxy.Relay.Bytes(); sent == 0 || received == 0 {
				t.Errorf("the relay counts %d bytes sent and %d received", sent, received)
			}
		})
	}
}
