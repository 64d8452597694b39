// Package kubeproxy reads what only kube-proxy knows: its version and configuration, how long its syncs take, how often
// they fail, and its own verdict.
//
// The version and configuration decide which rules are right, since releases and settings differ in what they write.
// The rest helps to explain a fault, as when kube-proxy tries to write and fails. A [Poller] gets it all over HTTP, and
// publishes a [Reading]. The package also asks each healthCheckNodePort, as a load balancer would.
package kubeproxy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strconv"
	"strings"
	"time"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/read/poll"
)

const (
	defaultBase  = "http://127.0.0.1:10249"
	defaultBase6 = "http://[::1]:10249"

	// RequestTimeout is the usual time that kube-proxy has to answer.
	RequestTimeout = 2 * time.Second
	// maxRequests is more than one poll makes.
	maxRequests  = 8
	maxSmallBody = 1 << 20
	// A scrape of k3s is costly to both sides, so each bytesPerInterval adds an
	// interval to the wait, up to maxStretch.
	bytesPerInterval = 256 << 10
	maxStretch       = time.Minute
)

// Poller polls one kube-proxy.
type Poller struct {
	loop   *poll.Loop[Reading]
	logger *slog.Logger
	client *http.Client

	// Only Run's goroutine uses these.
	bases      []string // the one that last answered comes first
	started    float64  // when the kube-proxy that was described began
	described  bool
	size       int // of the last scrape
	healthBase string
	healthPath string
}

// New returns a Poller for the URL of kube-proxy's metrics, with or without
// "/metrics". timeout is for each request. It calls notify, which may be nil and must not block, after each poll.
func New(url string, interval, timeout time.Duration, logger *slog.Logger, notify func()) *Poller {
	base := strings.TrimSuffix(strings.TrimRight(cmp.Or(url, defaultBase), "/"), "/metrics")
	p := &Poller{
		logger: logger, bases: []string{base},
		client: &http.Client{
			Timeout: timeout,
			Transport: &http.Transport{
				DisableCompression: true, MaxResponseHeaderBytes: 64 << 10, TLSHandshakeTimeout: timeout,
			},
			CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		},
	}
	if base == defaultBase {
		p.bases = append(p.bases, defaultBase6)
	}
	p.loop = poll.New(poll.Options[Reading]{
		Read: p.read, Deadline: maxRequests * timeout, Logger: logger, Name: "kube-proxy's metrics",
		Notify: notify, Changed: func(_, _ Reading) bool { return true },
		Rest: func(poll.Round) time.Duration {
			return interval + min(interval*time.Duration(p.size/bytesPerInterval), maxStretch)
		},
	})
	return p
}

// Reading returns the latest poll. It must not be changed.
func (p *Poller) Reading() Reading {
	latest := p.loop.Latest()
	if !latest.Status.Up() {
		return Reading{Status: latest.Status, Proxy: latest.Value.Proxy}
	}
	latest.Value.Status = latest.Status
	return latest.Value
}

// Run polls until ctx ends.
func (p *Poller) Run(ctx context.Context) {
	defer p.client.CloseIdleConnections()
	p.loop.Run(ctx)
}

func (p *Poller) read(ctx context.Context, last Reading) (Reading, error) {
	s, err := p.scrape(ctx)
	if p.size = s.size; err != nil {
		p.described = false
		return last, err
	}
	return p.interpret(ctx, s, last), nil
}

func (p *Poller) scrape(ctx context.Context) (scrape, error) {
	var first error
	for i, base := range p.bases {
		var s scrape
		err := p.get(ctx, base+"/metrics", func(body io.Reader) (err error) {
			s, err = parseScrape(body)
			return err
		})
		if err == nil {
			p.bases[0], p.bases[i] = base, p.bases[0]
			return s, nil
		}
		first = cmp.Or(first, err)
	}
	return scrape{size: sizeAfter(first)}, first
}

// sizeAfter makes an endless answer stretch the interval as a large one does.
func sizeAfter(err error) int {
	if errors.Is(err, errTooLarge) {
		return maxBody
	}
	return 0
}

func (p *Poller) interpret(ctx context.Context, s scrape, before Reading) Reading {
	started, proxy := s.value(startTime, ""), before.Proxy
	restarted := started != p.started
	if restarted || !p.described {
		p.started = started
		proxy = p.describe(ctx, proxy, s.gates())
	}
	proxy.Version = s.version()
	r := s.reading(proxy.Mode)
	if !restarted {
		holdFailures(r.Failures, before.Failures)
	}
	r.Proxy, r.Healthy = proxy, p.health(ctx)
	return r
}

// describe reads the mode and the configuration. What gets no answer keeps its
// last value and is asked for again; what gets a useless answer is unknown.
func (p *Poller) describe(ctx context.Context, proxy service.Proxy, gates map[string]bool) service.Proxy {
	config, configErr := p.fetch(ctx, p.bases[0]+"/configz")
	mode, modeErr := p.fetch(ctx, p.bases[0]+"/proxyMode")
	p.described = answered(configErr) && answered(modeErr)
	if answered(configErr) {
		proxy.Config, proxy.Mode, p.healthBase = nil, "", ""
		z, err := decodeConfigz(config)
		if err == nil {
			proxy.Config, proxy.Mode = z.config(), z.mode()
			if len(gates) > 0 { // /configz has only those that were set by name, and AllAlpha sets many
				proxy.Config.FeatureGates = gates
			}
			p.healthBase, p.healthPath = healthBase(z.HealthzBindAddress, p.bases[0]), "/livez"
		} else if p.described {
			p.logger.Warn("Can't read kube-proxy's configuration", "err", cmp.Or(configErr, err))
		}
	}
	proxy.Mode = cmp.Or(parseMode(string(mode)), proxy.Mode)
	return proxy
}

// answered reports whether asking again would give the same result.
func answered(err error) bool {
	code := statusOf(err)
	return err == nil || code != 0 && code < http.StatusInternalServerError && code != http.StatusTooManyRequests
}

// healthBase returns the URL of the health port, or "" unless that is on
// loopback or the metrics host: an answer must not steer requests elsewhere.
func healthBase(bindAddress, metricsBase string) string {
	bind, err := netip.ParseAddrPort(bindAddress)
	metrics, urlErr := url.Parse(metricsBase)
	if err != nil || urlErr != nil || bind.Port() == 0 {
		return ""
	}
	metricsAddr, _ := netip.ParseAddr(metrics.Hostname())
	switch addr := bind.Addr(); {
	case addr.IsUnspecified():
		return "http://" + net.JoinHostPort(metrics.Hostname(), strconv.Itoa(int(bind.Port())))
	case addr.IsLoopback(), addr == metricsAddr:
		return "http://" + bind.String()
	}
	return ""
}

// health prefers /livez, because /healthz also fails while the Node is being deleted.
func (p *Poller) health(ctx context.Context) *bool {
	if p.healthBase == "" {
		return nil
	}
	_, err := p.fetch(ctx, p.healthBase+p.healthPath)
	if statusOf(err) == http.StatusNotFound && p.healthPath == "/livez" {
		p.healthPath = "/healthz"
		return p.health(ctx)
	}
	if err != nil && statusOf(err) != http.StatusServiceUnavailable {
		return nil
	}
	return new(err == nil)
}

type statusError int

func (e statusError) Error() string {
	return fmt.Sprintf("status %d %s", int(e), http.StatusText(int(e)))
}

func statusOf(err error) int {
	code, _ := errors.AsType[statusError](err)
	return int(code)
}

func (p *Poller) fetch(ctx context.Context, address string) (data []byte, err error) {
	err = p.get(ctx, address, func(body io.Reader) (err error) {
		data, err = io.ReadAll(io.LimitReader(body, maxSmallBody))
		return err
	})
	return data, err
}

func (p *Poller) get(ctx context.Context, address string, read func(io.Reader) error) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return err
	}
	req.Header.Set("Accept", "text/plain;version=0.0.4, */*;q=0.1")
	resp, err := p.client.Do(req)
	if err != nil {
		return err
	}
	defer func() { _ = resp.Body.Close() }()
	if resp.StatusCode == http.StatusOK {
		err = read(resp.Body)
	} else {
		err = statusError(resp.StatusCode)
	}
	if err != nil {
		return fmt.Errorf("read %s: %w", req.URL.Redacted(), err)
	}
	return nil
}
