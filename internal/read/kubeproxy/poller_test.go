package kubeproxy

import (
	"bytes"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

// stub replays a real kube-proxy's answers on one port.
type stub struct {
	*httptest.Server
	mu       sync.Mutex
	handlers map[string]http.HandlerFunc
	hits     map[string]int
}

func text(body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, body) }
}

func code(status int) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(status) }
}

func newStub(t *testing.T, address string) *stub {
	l, err := net.Listen("tcp", address)
	if err != nil {
		t.Fatal(err)
	}
	s := &stub{hits: map[string]int{}, handlers: map[string]http.HandlerFunc{
		"/metrics":   text(string(testdata(t, "1.34-iptables.metrics"))),
		"/configz":   text(strings.Replace(string(testdata(t, "1.34-iptables.configz")), "0.0.0.0:10256", l.Addr().String(), 1)),
		"/proxyMode": text("iptables"),
		"/livez":     code(http.StatusOK),
	}}
	s.Server = &httptest.Server{Listener: l, Config: &http.Server{Handler: s}}
	s.Start()
	t.Cleanup(s.Close)
	return s
}

func (s *stub) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	h := s.handlers[r.URL.Path]
	s.hits[r.URL.Path]++
	s.mu.Unlock()
	if h == nil {
		h = http.NotFound
	}
	h(w, r)
}

func (s *stub) set(path string, h http.HandlerFunc) (old http.HandlerFunc) {
	s.mu.Lock()
	defer s.mu.Unlock()
	old, s.handlers[path] = s.handlers[path], h
	return old
}

func (s *stub) count(path string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.hits[path]
}

func quiet(url string) *Poller {
	return New(url, time.Second, RequestTimeout, slog.New(slog.DiscardHandler), nil)
}

func pollOnce(t *testing.T, p *Poller) Reading {
	p.loop.Once(t.Context())
	return p.Reading()
}

func verdict(r Reading) string {
	if r.Healthy == nil {
		return "unknown"
	}
	return fmt.Sprint(*r.Healthy)
}

func TestBadEndpoint(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		handler http.HandlerFunc
		want    string
	}{
		"hangs": {func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }, "Timeout"},
		"stalls": {func(w http.ResponseWriter, r *http.Request) {
			w.(http.Flusher).Flush()
			<-r.Context().Done()
		}, "Timeout"},
		"endless": {func(w http.ResponseWriter, _ *http.Request) {
			for err := error(nil); err == nil; {
				_, err = w.Write(bytes.Repeat([]byte(lastQueued+" 1\n"), 1000))
			}
		}, "too large"},
		"cut short": {func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Length", "9999")
			text(lastQueued+" 1\n")(w, r)
		}, "unexpected EOF"},
		"redirects": {http.RedirectHandler("/elsewhere", http.StatusFound).ServeHTTP, "status 302"},
		"fails":     {code(http.StatusInternalServerError), "status 500"},
		"foreign":   {text("<html>\x00\xff</html>"), "none of kube-proxy's metrics"},
		"malformed": {text(lastQueued + "{ip_family=IPv4} x\n"), "malformed"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newStub(t, "127.0.0.1:0")
			var log strings.Builder
			p := New(s.URL, time.Second, RequestTimeout, slog.New(slog.NewTextHandler(&log, nil)), nil)
			good := pollOnce(t, p)

			working := s.set("/metrics", tc.handler)
			pollOnce(t, p)
			r := pollOnce(t, p)
			if r.Status.Errors != 2 || !strings.Contains(fmt.Sprint(r.Status.Err), tc.want) {
				t.Errorf("status %+v, want 2 errors with %q", r.Status, tc.want)
			}
			if r.Durations != nil || r.Failures != nil || r.Families[0] != nil || r.Healthy != nil || r.Proxy != good.Proxy {
				t.Errorf("want only the last known Proxy, got %+v", r)
			}
			if n := strings.Count(log.String(), "\n"); n != 1 || s.count("/elsewhere") > 0 {
				t.Errorf("%d redirects followed; log:\n%s", s.count("/elsewhere"), &log)
			}

			s.set("/metrics", working)
			if r := pollOnce(t, p); !r.Status.Up() || len(r.Durations) != 4 || s.count("/configz") != 2 {
				t.Errorf("after recovery: %+v, and %d reads of /configz", r, s.count("/configz"))
			}
		})
	}
}

func TestSizeLimit(t *testing.T) {
	if _, err := parseScrape(bytes.NewReader(make([]byte, maxBody+1))); fmt.Sprint(err) != errTooLarge.Error() {
		t.Errorf("got %v", err)
	}
}

func TestConfigurationIsReadOncePerProcess(t *testing.T) {
	s := newStub(t, "127.0.0.1:0")
	p := quiet(s.URL + "/metrics")
	configz := s.set("/configz", code(http.StatusServiceUnavailable))
	if r := pollOnce(t, p); !r.Status.Up() || r.Proxy.Config != nil || r.Proxy.Mode != service.ModeIPTables {
		t.Fatalf("without /configz: %+v", r)
	}
	s.set("/configz", configz)
	for range 3 {
		pollOnce(t, p)
	}
	if n := s.count("/configz"); n != 2 || p.Reading().Proxy.Config == nil {
		t.Fatalf("%d reads gave %+v", n, p.Reading().Proxy)
	}

	s.set("/metrics", text(string(testdata(t, "1.33-nftables.metrics"))))
	s.set("/configz", nil)
	s.set("/proxyMode", text("nftables"))
	want := service.Proxy{Version: service.Version{Minor: 33, Patch: 4}, Mode: service.ModeNFTables}
	if got := pollOnce(t, p).Proxy; got != want {
		t.Errorf("after a restart: %+v, want %+v", got, want)
	}
}

func TestGatesAreThoseInEffect(t *testing.T) {
	s := newStub(t, "127.0.0.1:0")
	s.set("/metrics", text(fmt.Sprintf(`%s 1
# TYPE %s gauge
%[2]s{name="PreferSameTrafficDistribution",stage="ALPHA"} 1
%[2]s{name="LoadBalancerIPMode",stage="BETA"} 0
`, lastQueued, featureEnabled)))
	want := map[string]bool{"PreferSameTrafficDistribution": true, "LoadBalancerIPMode": false}
	if got := pollOnce(t, quiet(s.URL)).Proxy.Config.FeatureGates; !maps.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestFullFailuresNeverFall(t *testing.T) {
	s := newStub(t, "127.0.0.1:0")
	p := quiet(s.URL)
	for _, step := range []struct {
		started, restores, partials int
		want                        string
	}{
		{1, 1, 0, "unknown/full=1 unknown/partial=0"}, // between kube-proxy's two increments
		{1, 1, 1, "unknown/full=1 unknown/partial=1"},
		{1, 3, 1, "unknown/full=2 unknown/partial=1"},
		{2, 1, 0, "unknown/full=1 unknown/partial=0"}, // a restart is a real reset
	} {
		s.set("/metrics", text(fmt.Sprintf("%s 1\n%s %d\n%s %d\n%s %d\n",
			lastQueued, startTime, step.started, restoreFailures, step.restores, partialFailures, step.partials)))
		if _, got := summary(pollOnce(t, p)); got != step.want {
			t.Errorf("%+v: got %s", step, got)
		}
	}
}

func TestVerdict(t *testing.T) {
	s := newStub(t, "127.0.0.1:0")
	p := quiet(s.URL + "/")
	s.set("/healthz", code(http.StatusServiceUnavailable))
	for _, step := range []struct {
		livez int
		want  string
	}{{200, "true"}, {503, "false"}, {500, "unknown"}, {404, "false"}} {
		s.set("/livez", code(step.livez))
		if got := verdict(pollOnce(t, p)); got != step.want {
			t.Errorf("/livez %d: %s, want %s", step.livez, got, step.want)
		}
	}
}

// The test process has a network namespace of its own, so the default port is free.
func TestDefaultFallsBackToIPv6(t *testing.T) {
	newStub(t, "[::1]:10249")
	if r := pollOnce(t, quiet(defaultBase+"/metrics")); !r.Status.Up() || verdict(r) != "true" {
		t.Errorf("got %+v", r)
	}
}

func TestRealProxy(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	p := quiet(defaultBase)
	p.client.Transport.(*http.Transport).DialContext = c.DialContext
	for _, want := range []service.Version{{Minor: 25, Patch: 3}, {Minor: 34, Patch: 3}} {
		proxy := c.StartProxy(t, lab.ProxyOptions{Backend: lab.IPTablesLegacy, Version: fmt.Sprint("1.", want.Minor)})
		lab.Eventually(t, func() error {
			r := pollOnce(t, p)
			if r.Proxy.Version != want || r.Proxy.Mode != service.ModeIPTables || verdict(r) != "true" || len(r.Durations) == 0 || r.Durations[0].Count == 0 {
				return fmt.Errorf("got %+v", r)
			}
			return nil
		})
		proxy.Kill()
		if r := pollOnce(t, p); r.Status.Up() || r.Proxy.Config.NodeName != lab.NodeName {
			t.Errorf("with kube-proxy gone: %+v", r)
		}
	}
}
