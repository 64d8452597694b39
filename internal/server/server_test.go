package server

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"log/slog"
	"math"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/exporter-toolkit/web"
	"golang.org/x/crypto/bcrypt"

	"proxyhealth_exporter/internal/lab"
)

// The tests have a network namespace of their own, so the port is theirs.
const address = "127.0.0.1:19249"

func TestMain(m *testing.M) { lab.Main(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func options() Options {
	gauge := prometheus.NewGaugeVec(prometheus.GaugeOpts{Name: "proxyhealth_sample", Help: "A sample."}, []string{"n"})
	for i := range 350 {
		gauge.WithLabelValues(strconv.Itoa(i) + strings.Repeat("x", 60))
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(gauge)
	says := func(text string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, text) }
	}
	return Options{
		Web:           &web.FlagConfig{WebListenAddresses: &[]string{address}, WebConfigFile: new("")},
		TelemetryPath: "/metrics", Gatherer: registry, Healthz: says("families"), Status: says("mismatches"),
		Logger: slog.New(slog.DiscardHandler),
	}
}

// start serves until the test ends, and checks that the shutdown is prompt and clean.
func start(t *testing.T, o Options) {
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan error, 1)
	go func() { ended <- Serve(ctx, o) }()
	t.Cleanup(func() {
		cancel()
		select {
		case err := <-ended:
			must(t, err)
		case <-time.After(3 * time.Second):
			t.Error("the server did not stop")
		}
	})
	lab.Eventually(t, func() error {
		conn, err := net.Dial("tcp", address)
		if err == nil {
			conn.Close()
		}
		return err
	})
}

func get(url string) (int, error) {
	client := http.Client{Timeout: 30 * time.Second, Transport: &http.Transport{
		DisableKeepAlives: true, ForceAttemptHTTP2: true, TLSClientConfig: &tls.Config{InsecureSkipVerify: true},
	}}
	resp, err := client.Get(url)
	if err != nil {
		return 0, err
	}
	defer resp.Body.Close()
	_, err = io.Copy(io.Discard, resp.Body)
	return resp.StatusCode, err
}

func expect(t *testing.T, url string, want int) {
	t.Helper()
	if code, err := get(url); code != want || err != nil {
		t.Errorf("%s: %d (%v), want %d", url, code, err, want)
	}
}

func TestRoutes(t *testing.T) {
	const remote = "192.0.2.1:1"
	for _, tc := range []struct {
		method, path, peer string
		open               bool
		code               int
		body               string
	}{
		{"GET", "/", remote, false, 200, `href="/{m}"`},
		{"GET", "/{m}", remote, false, 200, "proxyhealth_sample{"},
		{"GET", "/healthz?ip_family=IPv6", remote, false, 200, "families"},
		{"GET", "/-/healthy", remote, false, 200, "OK"},
		{"HEAD", "/-/ready", remote, false, 200, ""},
		{"GET", "/status", "127.0.0.1:1", false, 200, "mismatches"},
		{"GET", "/status", "[::1]:1", false, 200, "mismatches"},
		{"GET", "/status", remote, false, 403, "--web.status-allow-remote"},
		{"GET", "/status", remote, true, 200, "mismatches"},
		{"GET", "/metrics", remote, false, 404, ""},
		{"GET", "/debug/pprof/", "127.0.0.1:1", false, 404, ""},
		{"POST", "/healthz", remote, false, 405, ""},
	} {
		o := options()
		o.TelemetryPath, o.StatusAllowRemote = "/{m}", tc.open
		handler, err := newRoutes(o)
		must(t, err)
		req, w := httptest.NewRequest(tc.method, tc.path, nil), httptest.NewRecorder()
		req.RemoteAddr = tc.peer
		req.Header.Set("X-Forwarded-For", "127.0.0.1")
		handler.ServeHTTP(w, req)
		if body := w.Body.String(); w.Code != tc.code || !strings.Contains(body, tc.body) || strings.Contains(body, "debug/pprof") {
			t.Errorf("%+v: got %d %.2000s", tc, w.Code, body)
		}
	}
}

func TestAddressInUse(t *testing.T) {
	start(t, options())
	if err := Serve(t.Context(), options()); err == nil || !strings.Contains(err.Error(), "address already in use") {
		t.Errorf("got %v", err)
	}
}

func TestTLSAndBasicAuth(t *testing.T) {
	cert, key := lab.Certificate(t)
	hash, err := bcrypt.GenerateFromPassword([]byte("secret"), bcrypt.MinCost)
	must(t, err)
	o := options()
	*o.Web.WebConfigFile = filepath.Join(t.TempDir(), "web.yml")
	must(t, os.WriteFile(*o.Web.WebConfigFile,
		fmt.Appendf(nil, "tls_server_config: {cert: %q, key: %q}\nbasic_auth_users: {sre: %q}\n", cert, key, hash), 0o600))
	start(t, o)
	expect(t, "https://sre:secret@"+address+"/metrics", http.StatusOK)
	expect(t, "https://"+address+"/metrics", http.StatusUnauthorized)
	expect(t, "http://"+address+"/metrics", http.StatusBadRequest)
}

func TestScrapersDoNotStarveHealth(t *testing.T) {
	o := options()
	registry, release := o.Gatherer, make(chan struct{})
	var gathering, refused atomic.Int32
	o.Gatherer = prometheus.GathererFunc(func() ([]*dto.MetricFamily, error) {
		gathering.Add(1)
		<-release
		return registry.Gather()
	})
	start(t, o)

	var wg sync.WaitGroup
	for range 200 {
		wg.Go(func() {
			if code, err := get("http://" + address + "/metrics"); code == http.StatusServiceUnavailable {
				refused.Add(1)
			} else if code != http.StatusOK || err != nil {
				t.Errorf("scrape: %d (%v)", code, err)
			}
		})
	}
	lab.Eventually(t, func() error {
		if n := refused.Load(); n < 200-maxScrapes {
			return fmt.Errorf("only %d scrapes were turned away", n)
		}
		return nil
	})
	if n := gathering.Load(); n != 1 {
		t.Errorf("the metrics were gathered %d times at once", n)
	}
	expect(t, "http://"+address+"/healthz", http.StatusOK)
	expect(t, "http://"+address+"/-/healthy", http.StatusOK)
	close(release)
	wg.Wait()
	expect(t, "http://"+address+"/metrics", http.StatusOK)
}

func TestStalledClients(t *testing.T) {
	var conns []net.Conn
	t.Cleanup(func() { // after the server's shutdown, which they must not delay
		for _, conn := range conns {
			conn.Close()
		}
	})
	start(t, options())
	memory := func() uint64 {
		least := uint64(math.MaxUint64)
		for range 5 { // what scrapes allocate during a collection survives it
			var m runtime.MemStats
			runtime.GC()
			runtime.ReadMemStats(&m)
			least = min(least, m.HeapAlloc+m.StackInuse)
		}
		return least
	}
	before := memory()
	for i := range 3 * maxConns {
		conn, err := net.Dial("tcp", address)
		must(t, err)
		conns = append(conns, conn)
		switch {
		case i%100 == 0: // asks for more than the socket holds, and reads nothing
			fmt.Fprint(conn, strings.Repeat("GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n", 100))
		case i%2 == 0:
			fmt.Fprint(conn, "GET /metrics HTTP/1.1\r\nHost: a\r\nX-Slow: "+strings.Repeat("x", 8<<10))
		}
	}
	for _, path := range []string{"/healthz", "/-/healthy", "/metrics"} {
		expect(t, "http://"+address+path, http.StatusOK)
	}
	if n := runtime.NumGoroutine(); n > maxConns+100 {
		t.Errorf("%d goroutines", n)
	}
	if grown := int64(memory()-before) >> 20; grown > 32 {
		t.Errorf("memory grew by %d MiB", grown)
	} else {
		t.Logf("memory grew by %d MiB", grown)
	}
}
