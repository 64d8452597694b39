package e2e

import (
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"testing"
	"time"

	"proxyhealth_exporter/internal/lab"
)

func TestCommands(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	c.Apply(t, faultServices()...)
	nodes := startNodes(t, c, everyBackend(lab.ProxyOptions{}), lab.ExporterOptions{})
	nodes.settle(t)
	live := func(n *node, args ...string) []string {
		return append(args, "--node-name="+lab.NodeName, "--kubeconfig="+n.exporter.Kubeconfig)
	}

	// The other tests run commands without the race detector. A race makes one exit with 66.
	t.Run("have no data race", func(t *testing.T) {
		for _, n := range nodes {
			file := n.Dir + "/snapshot"
			for _, args := range [][]string{
				live(n, "check"), live(n, "trace", "--to=default/web"), live(n, "preflight", "--to-mode=nftables"),
				live(n, "snapshot", "--file="+file), {"diff", file, file}, {"check", "--snapshot=" + file},
			} {
				if _, err := n.Try("", lab.RacingBinary(t), args...); err != nil {
					t.Errorf("%s: %v", n.Name, err)
				}
			}
		}
	})

	t.Run("wait for a slow kube-proxy", func(t *testing.T) {
		n := nodes[0]
		target, err := url.Parse(lab.ProxyMetricsURL)
		must(t, err)
		proxy := httputil.NewSingleHostReverseProxy(target)
		proxy.Transport = &http.Transport{DialContext: n.DialContext}
		slow := &httptest.Server{Listener: n.Listen(t, "127.0.0.1:0"), Config: &http.Server{
			Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if r.URL.Path == "/metrics" {
					time.Sleep(3 * time.Second)
				}
				proxy.ServeHTTP(w, r)
			}),
		}}
		slow.Start()
		defer slow.Close()
		if out := n.Run(t, lab.ExporterBinary(t), live(n, "check", "--kube-proxy.metrics-url="+slow.URL)...); !strings.Contains(out, "kube-proxy reports healthy") {
			t.Errorf("got\n%s", out)
		}
	})
}
