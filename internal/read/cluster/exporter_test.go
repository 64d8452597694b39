package cluster

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// These tests run the whole exporter, each on a node of its own, beside a real kube-proxy.

// gateway is an HTTP proxy before the API server, on one node.
type gateway struct {
	url string
	// deaf makes it swallow what watches deliver. It still answers pings and lists.
	deaf     atomic.Bool
	requests atomic.Int32 // of the exporter
}

func newGateway(t *testing.T, node *lab.Cluster, upstream *lab.Cluster) *gateway {
	g := new(gateway)
	proxy := reverseProxy(upstream, func(resp *http.Response) io.ReadCloser { return swallower{resp.Body, &g.deaf} })
	front := &httptest.Server{EnableHTTP2: true, Listener: node.Listen(t, "127.0.0.1:0"), Config: &http.Server{
		ErrorLog: proxy.ErrorLog,
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if strings.HasPrefix(r.UserAgent(), "proxyhealth") {
				g.requests.Add(1)
			}
			proxy.ServeHTTP(w, r)
		}),
	}}
	front.StartTLS()
	t.Cleanup(front.Close)
	g.url = front.URL
	return g
}

func (g *gateway) flag(t *testing.T, token string) string {
	return "--kubeconfig=" + write(t, filepath.Join(t.TempDir(), "kubeconfig"), fmt.Sprintf(
		`{current-context: c, contexts: [{name: c, context: {cluster: c, user: u}}], users: [{name: u, user: {token: %s}}],
  clusters: [{name: c, cluster: {server: %q, insecure-skip-tls-verify: true}}]}`, token, g.url))
}

type swallower struct {
	io.ReadCloser
	on *atomic.Bool
}

func (s swallower) Read(p []byte) (int, error) {
	for {
		if n, err := s.ReadCloser.Read(p); !s.on.Load() {
			return n, err
		} else if err != nil {
			return 0, err
		}
	}
}

func startBehindGateway(t *testing.T, c *lab.Cluster, name string) (*gateway, *lab.Exporter) {
	node := c.AddNode(t, name)
	g := newGateway(t, node, c)
	node.StartProxy(t, lab.ProxyOptions{Backend: lab.NFTables, Flags: []string{g.flag(t, lab.ProxyToken)}})
	o := lab.ExporterOptions{NoAPI: true, StaleAfter: 10 * time.Second, Flags: []string{g.flag(t, lab.ExporterToken)}}
	if lab.Long() {
		o.StaleAfter = -1
	}
	e := node.StartExporter(t, o)
	e.Await(t, lab.Healthy, lab.Healthy)
	return g, e
}

func TestExporter(t *testing.T) {
	t.Parallel()
	c := lab.NewStreaming(t)
	c.Apply(t, lab.App("web", 2)...)
	together(t, c, map[string]func(*testing.T, *lab.Cluster){
		"deaf gateway": testDeafGateway, "bookmarks": testBookmarksSuffice, "in a pod": testInAPod,
	})
}

// kube-proxy and the exporter miss the same change, so they agree while traffic goes to a removed pod.
func testDeafGateway(t *testing.T, c *lab.Cluster) {
	c.Apply(t, lab.App("shop", 2)...)
	g, e := startBehindGateway(t, c, "deaf")
	g.deaf.Store(true)
	began := time.Now()
	c.Apply(t, lab.App("shop", 1)...)
	for e.Health(t).Is(lab.Unknown, lab.Unknown) != nil {
		if time.Since(began) > 3*time.Minute {
			t.Fatalf("after 3 minutes: %s", e.Health(t).Body)
		}
		time.Sleep(time.Second)
	}
	t.Logf("unknown after %v: %s", time.Since(began).Round(time.Second), e.Health(t).Body)
	if !strings.Contains(e.Log(), "watches deliver nothing") {
		t.Error("the log does not give the cause")
	}

	// The exporter's renewed watches bring what was lost. kube-proxy's don't.
	g.deaf.Store(false)
	e.Await(t, lab.Stale, lab.Stale)
}

// The watch of the Node gets no event here, and must live on its bookmarks.
func testBookmarksSuffice(t *testing.T, c *lab.Cluster) {
	g, e := startBehindGateway(t, c, "quiet")
	c.Apply(t, lab.Node("another"), lab.Service("another"), lab.Slice("another", inet.IPv4, 1))
	before := g.requests.Load()
	e.Hold(t, newTiming(time.Minute).quiet+12*time.Second, lab.Healthy, lab.Healthy)
	if extra := g.requests.Load() - before; extra > 0 {
		t.Errorf("%d more requests", extra)
	}
}

// The exporter has only a pod's service account, so its address for the API is the ClusterIP that then breaks.
func testInAPod(t *testing.T, c *lab.Cluster) {
	node := c.AddNode(t, "pod")
	server := lab.NewRelay(t, node.Listen(t, netip.AddrPortFrom(lab.NodeIP(inet.IPv4), 6443).String()), dialAPI(c))
	proxy := node.StartProxy(t, lab.ProxyOptions{Backend: lab.NFTables})
	_, kubeconfig := node.Connect(t, lab.ExporterToken)
	e := node.StartExporter(t, lab.ExporterOptions{
		NoAPI: true,
		Env:   []string{"KUBERNETES_SERVICE_HOST=10.96.0.1", "KUBERNETES_SERVICE_PORT=443"},
		Under: []string{"unshare", "--mount", "sh", "-ec",
			`mkdir -p /run/secrets; mount -t tmpfs none /run/secrets; mkdir -p $0; cp "$1"/* $0; shift; exec "$@"`,
			serviceAccountDir, filepath.Dir(kubeconfig)},
	})
	e.Await(t, lab.Healthy, lab.Healthy)

	proxy.Freeze()
	node.Run(t, "nft", "delete element ip kube-proxy service-ips { 10.96.0.1 . tcp . 443 }")
	server.Refuse()
	server.Resume()
	e.Eventually(t, func() error { // Other tests change Services meanwhile, so IPv6 may be stale too.
		if h := e.Health(t); !slices.Contains(h.Family(inet.IPv4).Reasons, "missing_service") {
			return fmt.Errorf("want IPv4 stale with missing_service, got %s", h.Body)
		}
		return nil
	})
}
