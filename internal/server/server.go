// Package server is the exporter's HTTP server. It listens on the host's
// network, so no number of slow or eager clients may starve the health routes
// or grow the process.
package server

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/netip"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/prometheus/common/version"
	"github.com/prometheus/exporter-toolkit/web"
	"golang.org/x/sync/semaphore"
)

const (
	readTimeout  = 10 * time.Second
	writeTimeout = 20 * time.Second
	// idleTimeout lets a scraper keep its connection at any usual interval.
	idleTimeout   = 5 * time.Minute
	shutdownGrace = 500 * time.Millisecond
	// scrapeTimeout is Prometheus's default.
	scrapeTimeout = 10 * time.Second

	maxConns       = 512
	maxScrapes     = 32
	maxStatusPages = 4
)

// Options is what [Serve] serves, and where.
type Options struct {
	Web               *web.FlagConfig
	TelemetryPath     string
	Gatherer          prometheus.Gatherer
	Healthz, Status   http.Handler
	StatusAllowRemote bool
	Logger            *slog.Logger
}

// Serve serves until ctx ends, and then returns nil.
func Serve(ctx context.Context, o Options) error {
	handler, err := newRoutes(o)
	if err != nil {
		return err
	}
	srv := &http.Server{
		Handler:        handler,
		ReadTimeout:    readTimeout,
		WriteTimeout:   writeTimeout,
		IdleTimeout:    idleTimeout,
		MaxHeaderBytes: 16 << 10,
		HTTP2: &http.HTTP2Config{
			MaxConcurrentStreams: 16, MaxReadFrameSize: 16 << 10, MaxReceiveBufferPerConnection: 64 << 10,
		},
		ConnState: newConnLimit(maxConns).track,
		// What net/http logs is the client's fault, and any client could fill the log with it.
		ErrorLog: slog.NewLogLogger(o.Logger.Handler(), slog.LevelDebug),
	}
	defer func() { _ = srv.Close() }()

	ended := make(chan error, 1)
	go func() { ended <- web.ListenAndServe(srv, o.Web, o.Logger) }()
	select {
	case err = <-ended:
	case <-ctx.Done():
		grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), shutdownGrace)
		defer cancel()
		_ = srv.Shutdown(grace) // Close cuts off whoever is left
		err = <-ended
	}
	if errors.Is(err, http.ErrServerClosed) {
		return nil
	}
	return fmt.Errorf("serve HTTP: %w", err)
}

// routes maps exact paths. ServeMux would read the telemetry path as a pattern.
type routes map[string]http.Handler

func newRoutes(o Options) (routes, error) {
	landing, err := web.NewLandingPage(web.LandingConfig{
		Name:        "proxyhealth_exporter",
		Description: "Whether the kernel's Service rules match the Kubernetes API, for each IP family",
		Version:     version.Info(),
		Profiling:   "false",
		Links: []web.LandingLinks{
			{Address: o.TelemetryPath, Text: "Metrics"},
			{Address: "/healthz", Text: "Health", Description: "each family's state"},
			{Address: "/status", Text: "Status", Description: "each mismatch by name"},
		},
	})
	if err != nil {
		return nil, fmt.Errorf("build the landing page: %w", err)
	}
	metrics := promhttp.HandlerFor(o.Gatherer, promhttp.HandlerOpts{
		ErrorLog:            slog.NewLogLogger(o.Logger.Handler(), slog.LevelError),
		ErrorHandling:       promhttp.ContinueOnError,
		OfferedCompressions: []promhttp.Compression{promhttp.Identity, promhttp.Gzip},
		MaxRequestsInFlight: maxScrapes,
		CoalesceGather:      true,
		// With a timeout the answer is sent from a buffer, so a client that does not read is no longer in flight.
		Timeout: scrapeTimeout,
	})
	status := inTurn(maxStatusPages, o.Status)
	if !o.StatusAllowRemote {
		status = loopbackOnly(status)
	}
	alive := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "OK\n") })

	r := routes{"/": landing, "/healthz": o.Healthz, "/status": status, "/-/healthy": alive, "/-/ready": alive}
	r[o.TelemetryPath] = metrics
	return r, nil
}

func (r routes) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	w.Header().Set("X-Content-Type-Options", "nosniff")
	handler, ok := r[req.URL.Path]
	switch {
	case !ok:
		http.NotFound(w, req)
	case req.Method != http.MethodGet && req.Method != http.MethodHead:
		w.Header().Set("Allow", "GET, HEAD")
		http.Error(w, "Only GET and HEAD are allowed.", http.StatusMethodNotAllowed)
	default:
		handler.ServeHTTP(w, req)
	}
}

// inTurn lets n requests into next at once. The others wait for as long as their clients do.
func inTurn(n int64, next http.Handler) http.Handler {
	turns := semaphore.NewWeighted(n)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if turns.Acquire(r.Context(), 1) == nil {
			defer turns.Release(1)
			next.ServeHTTP(w, r)
		}
	})
}

func loopbackOnly(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if peer, err := netip.ParseAddrPort(r.RemoteAddr); err != nil || !peer.Addr().IsLoopback() {
			http.Error(w, "This page names Services and endpoints, so it is served on loopback only. "+
				"Use kubectl port-forward, or start the exporter with --web.status-allow-remote.", http.StatusForbidden)
			return
		}
		next.ServeHTTP(w, r)
	})
}
