package lab

import (
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"
)

// Gateway is an HTTP proxy before the API server, which can make one client's lists or watches slow.
// Unlike a [Relay] it tells them apart, and answers pings itself.
type Gateway struct {
	// Kubeconfig leads through the gateway.
	Kubeconfig            string
	listDelay, watchDelay atomic.Int64
}

// DelayLists makes each request that is not a watch take d longer.
func (g *Gateway) DelayLists(d time.Duration) { g.listDelay.Store(int64(d)) }

// DelayWatches makes every event arrive d late.
func (g *Gateway) DelayWatches(d time.Duration) { g.watchDelay.Store(int64(d)) }

// NewGateway starts a gateway on the node, for a client with a token.
func (c *Cluster) NewGateway(t TB, token string) *Gateway {
	t.Helper()
	g, quiet := &Gateway{}, log.New(io.Discard, "", 0)
	proxy := &httputil.ReverseProxy{
		Transport: c.client.Transport, FlushInterval: -1, ErrorLog: quiet,
		Rewrite: func(r *httputil.ProxyRequest) { r.SetURL(&url.URL{Scheme: "https", Host: APIAddr}) },
		ModifyResponse: func(resp *http.Response) error {
			if resp.Request.URL.Query().Has("watch") {
				resp.Body = g.delay(resp.Body)
			} else {
				time.Sleep(time.Duration(g.listDelay.Load()))
			}
			return nil
		},
	}
	cert, key := Certificate(t)
	pair, err := tls.X509KeyPair(cert, key)
	must(t, err)
	server := &http.Server{Handler: proxy, ErrorLog: quiet, TLSConfig: &tls.Config{Certificates: []tls.Certificate{pair}}}
	l := c.Listen(t, "127.0.0.1:0")
	go func() { _ = server.ServeTLS(l, "", "") }()
	t.Cleanup(func() { _ = server.Close() })

	dir := c.mkdir(t, "gateway")
	g.Kubeconfig = filepath.Join(dir, "kubeconfig")
	for name, content := range map[string]string{
		"ca.crt": string(cert), "token": token, "kubeconfig": fmt.Sprintf(kubeconfigTemplate, l.Addr(), dir),
	} {
		must(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600))
	}
	return g
}

// delay returns a stream that holds back each part of body for the watch delay.
func (g *Gateway) delay(body io.ReadCloser) io.ReadCloser {
	type part struct {
		data []byte
		due  time.Time
	}
	parts := make(chan part, 1<<12)
	r, w := io.Pipe()
	go func() {
		defer close(parts)
		for buf := make([]byte, 32<<10); ; {
			n, err := body.Read(buf)
			parts <- part{append([]byte(nil), buf[:n]...), time.Now().Add(time.Duration(g.watchDelay.Load()))}
			if err != nil {
				return
			}
		}
	}()
	go func() {
		defer w.Close()
		for p := range parts {
			time.Sleep(time.Until(p.due))
			if _, err := w.Write(p.data); err != nil {
				_ = body.Close() // which ends the other goroutine
			}
		}
	}()
	return r
}
