package cluster

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"k8s.io/client-go/rest"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

const staleAfter = 4 * time.Second

// fault may answer a request itself, or change it on its way to the API server.
type fault func(http.ResponseWriter, *http.Request) (answered bool)

// rig is a Watcher that reaches a real API server through a TCP relay and then
// a reverse proxy, either of which can spoil things.
type rig struct {
	*Watcher
	t         *testing.T
	relay     *lab.Relay
	tokenFile string
	logFile   string

	state    sync.Mutex
	fault    fault
	requests []request
	deaf     chan struct{} // while not nil, watches deliver nothing until it is closed
	slowness time.Duration // what each read from a watch takes

	notified chan struct{}
	// drained is what the last call of Drain saw.
	drained service.Cluster
}

type request struct {
	url.Values
	at time.Time
}

func (r request) listsAll() bool {
	return r.Has("sendInitialEvents") || !r.Has("watch") && !r.Has("fieldSelector")
}

// together runs the tests all at once, whatever -parallel says, since they mostly wait.
func together(t *testing.T, c *lab.Cluster, tests map[string]func(*testing.T, *lab.Cluster)) {
	var wg sync.WaitGroup
	defer wg.Wait()
	for name, test := range tests {
		wg.Go(func() { t.Run(name, func(t *testing.T) { test(t, c) }) })
	}
}

func dialAPI(c *lab.Cluster) func(context.Context) (net.Conn, error) {
	return func(ctx context.Context) (net.Conn, error) { return c.DialContext(ctx, "tcp", lab.APIAddr) }
}

// reverseProxy leads to the API server, and takes the body of each watch from spoil.
func reverseProxy(c *lab.Cluster, spoil func(*http.Response) io.ReadCloser) *httputil.ReverseProxy {
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(c.CA)
	return &httputil.ReverseProxy{
		Rewrite: func(p *httputil.ProxyRequest) { p.SetURL(&url.URL{Scheme: "https", Host: lab.APIAddr}) },
		Transport: &http.Transport{
			DialContext: c.DialContext, TLSClientConfig: &tls.Config{RootCAs: roots}, DisableKeepAlives: true,
		},
		FlushInterval: -1, ErrorLog: log.New(io.Discard, "", 0),
		ModifyResponse: func(resp *http.Response) error {
			if resp.Request.URL.Query().Has("watch") {
				resp.Body = spoil(resp)
			}
			return nil
		},
	}
}

// newRig prepares a Watcher. Its start method runs it.
func newRig(t *testing.T, c *lab.Cluster, http2 bool) *rig {
	dir := t.TempDir()
	r := &rig{t: t, tokenFile: write(t, filepath.Join(dir, "token"), lab.ExporterToken), logFile: dir + "/log", notified: make(chan struct{}, 1)}
	proxy := reverseProxy(c, func(resp *http.Response) io.ReadCloser {
		return &watchBody{resp.Body, r, resp.Request.Context().Done()}
	})
	front := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		r.state.Lock()
		r.requests = append(r.requests, request{req.URL.Query(), time.Now()})
		f := r.fault
		r.state.Unlock()
		if f == nil || !f(w, req) {
			proxy.ServeHTTP(w, req)
		}
	}))
	front.EnableHTTP2, front.Config.ErrorLog = http2, proxy.ErrorLog
	front.StartTLS()
	t.Cleanup(front.Close)

	l, err := net.Listen("tcp", "127.0.0.1:0")
	r.must(err)
	r.relay = lab.NewRelay(t, l, func(ctx context.Context) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", front.Listener.Addr().String())
	})
	logs, err := os.Create(r.logFile)
	r.must(err)
	t.Cleanup(func() {
		logs.Close()
		if t.Failed() {
			t.Log(r.log())
		}
	})
	cfg := &rest.Config{Host: "https://" + r.relay.Addr(), BearerTokenFile: r.tokenFile}
	cfg.Insecure = true
	r.Watcher, err = New(cfg, Options{
		NodeName: lab.NodeName, StaleAfter: staleAfter, Logger: slog.New(slog.NewTextHandler(logs, nil)),
		Notify: func() {
			select {
			case r.notified <- struct{}{}:
			default:
			}
		},
	})
	r.must(err)
	// A busy machine can be late for the short deadlines that staleAfter gives.
	r.timing.catchUp, r.timing.confirm, r.timing.open = 2*time.Second, 20*time.Second, 20*time.Second
	r.client.timing.connect = 20 * time.Second
	r.pingAfter(15 * time.Second)
	return r
}

// allowStalls is for tests that forbid the view to be behind, even for a moment. A renewed watch has twice this long
// to open, which a busy machine needs.
func (r *rig) allowStalls() { r.timing.settle = 3 * time.Second }

func (r *rig) pingAfter(d time.Duration) {
	r.client.timing.ping = d
	r.must(r.client.reconnect())
}

type watchBody struct {
	io.ReadCloser
	rig  *rig
	gone <-chan struct{}
}

func (b *watchBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p[:min(len(p), 512)]) // about one event
	b.rig.state.Lock()
	deaf, slowness := b.rig.deaf, b.rig.slowness
	b.rig.state.Unlock()
	time.Sleep(slowness)
	if deaf != nil {
		select {
		case <-deaf:
		case <-b.gone:
			return 0, io.EOF
		}
	}
	return n, err
}

func (r *rig) must(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

// Drain returns every change since the last call, and the view that they lead to.
func (r *rig) Drain() (changes []service.Change, _ View) {
	now, v := r.Latest()
	for change := range now.ChangesSince(r.drained) {
		changes = append(changes, change)
	}
	r.drained = now
	return changes, v
}

func (r *rig) run() {
	r.drained, _ = r.Latest()
	ctx, cancel := context.WithCancel(context.Background())
	var wg sync.WaitGroup
	wg.Go(func() { r.Run(ctx) })
	r.t.Cleanup(func() { cancel(); wg.Wait() })
}

// start runs the Watcher until its watches have settled, and drops the first lists.
func (r *rig) start() *rig {
	r.run()
	r.must(r.await(r.t.Context(), lab.Patience, func() error {
		for _, f := range r.feeds() {
			if f.settled.IsZero() {
				return errors.New("no watch of " + f.kind.plural)
			}
		}
		return nil
	}))
	r.Drain()
	return r
}

func (r *rig) set(fn func()) {
	r.state.Lock()
	defer r.state.Unlock()
	fn()
}

func (r *rig) inject(f fault) { r.set(func() { r.fault = f }) }

func (r *rig) deafen() (undo func()) {
	deaf := make(chan struct{})
	r.set(func() { r.deaf = deaf })
	return func() { r.set(func() { r.deaf = nil }); close(deaf) }
}

// cut breaks the connection, and lets the Watcher make another.
func (r *rig) cut() {
	r.relay.Refuse()
	r.relay.Resume()
}

func (r *rig) seen() (all []request) {
	r.set(func() { all = slices.Clone(r.requests) })
	return all
}

func (r *rig) log() string {
	data, err := os.ReadFile(r.logFile)
	r.must(err)
	return string(data)
}

// until drains, whenever it is notified, until done. It returns the changes to Services with a prefix.
func (r *rig) until(prefix string, done func([]string, View) bool) ([]string, View) {
	r.t.Helper()
	var got []string
	for {
		changes, v := r.Drain()
		if got = append(got, describe(prefix, changes)...); done(got, v) {
			return got, v
		}
		select {
		case <-r.notified:
		case <-time.After(30 * time.Second):
			r.t.Fatalf("gave up with changes %q and view %+v", got, v)
		}
	}
}

func current(_ []string, v View) bool { return v.Synced && v.BehindSince.IsZero() && v.Status.Up() }
func behind(_ []string, v View) bool  { return !v.BehindSince.IsZero() }

// expect waits for these changes, in any order, and for a current view.
func (r *rig) expect(prefix string, want ...string) View {
	r.t.Helper()
	got, v := r.until(prefix, func(got []string, v View) bool { return len(got) >= len(want) && current(got, v) })
	same(r.t, slices.Sorted(slices.Values(want)), slices.Sorted(slices.Values(got)))
	return v
}

func describe(prefix string, changes []service.Change) (out []string) {
	for _, c := range changes {
		var text string
		switch {
		case c.Service != nil:
			text = c.Service.Name.Name
		case c.Slice != nil:
			text = fmt.Sprintf("%s %s=%d", c.Slice.Service.Name, c.Slice.Family, len(c.Slice.Endpoints))
		default:
			text = c.Node.Name + " in " + c.Node.Zone
		}
		if c.Deleted {
			text += " deleted"
		}
		if c.Listed {
			text += " listed"
		}
		if strings.HasPrefix(text, prefix) {
			out = append(out, text)
		}
	}
	return out
}
