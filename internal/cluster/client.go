package cluster

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/prometheus/common/version"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/transport"
)

// client makes GET requests with client-go's credentials over a transport of
// its own: client-go's is shared, pings too seldom, and hides its connections.
type client struct {
	cfg    *rest.Config
	timing timing
	base   *url.URL
	http   *http.Client
	pool   atomic.Pointer[http.Transport]
}

func newClient(cfg *rest.Config, t timing) (*client, error) {
	cfg = rest.CopyConfig(cfg)
	cfg.UserAgent = strings.TrimSuffix("proxyhealth_exporter/"+version.Version, "/")
	if cfg.BearerTokenFile != "" {
		// Unlike the default wrapper, this one rereads the file after a 401.
		cfg.Wrap(transport.ResettableTokenSourceWrapTransport(transport.NewCachedFileTokenSource(cfg.BearerTokenFile)))
		cfg.BearerToken, cfg.BearerTokenFile = "", ""
	}
	base, _, err := rest.DefaultServerUrlFor(cfg)
	if err != nil {
		return nil, err
	}
	c := &client{cfg: cfg, timing: t, base: base}
	if err := c.reconnect(); err != nil {
		return nil, err
	}
	authenticated, err := rest.HTTPWrappersForConfig(cfg, c)
	if err != nil {
		return nil, err
	}
	c.http = &http.Client{
		Transport: authenticated,
		// The wrappers would hand the token to any host.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	return c, nil
}

// reconnect gives later requests a new connection, with certificates read
// afresh. Requests in flight keep the old one.
func (c *client) reconnect() error {
	old := c.pool.Load()
	tlsConfig, err := rest.TLSConfigFor(c.cfg)
	if err != nil {
		if old == nil {
			return fmt.Errorf("load the TLS certificates: %w", err)
		}
		tlsConfig = old.TLSClientConfig.Clone() // the files may be halfway through a rotation
	}
	proxy := c.cfg.Proxy
	if proxy == nil {
		proxy = utilnet.NewProxierWithNoProxyCIDR(http.ProxyFromEnvironment)
	}
	c.pool.Store(&http.Transport{
		Proxy:               proxy,
		DialContext:         c.dial,
		TLSClientConfig:     tlsConfig,
		TLSHandshakeTimeout: c.timing.connect,
		IdleConnTimeout:     30 * time.Second,
		DisableCompression:  c.cfg.DisableCompression,
		ForceAttemptHTTP2:   true,
		HTTP2: &http.HTTP2Config{
			SendPingTimeout:           c.timing.ping,
			PingTimeout:               c.timing.ping,
			MaxReceiveBufferPerStream: 1 << 20,
		},
	})
	if old != nil {
		old.CloseIdleConnections()
	}
	return nil
}

// RoundTrip sends a request over the current connection.
func (c *client) RoundTrip(r *http.Request) (*http.Response, error) {
	return c.pool.Load().RoundTrip(r)
}

func (c *client) dial(ctx context.Context, network, address string) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, c.timing.connect)
	defer cancel()
	dial := c.cfg.Dial
	if dial == nil {
		dial = new(net.Dialer).DialContext
	}
	conn, err := dial(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return &heardConn{Conn: conn, opened: time.Now()}, nil
}

// heardConn remembers when its peer last sent anything, be it the answer to a ping.
type heardConn struct {
	net.Conn
	opened time.Time
	heard  atomic.Int64 // since opened, to stay on the monotonic clock
}

func (c *heardConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if n > 0 {
		c.heard.Store(int64(time.Since(c.opened)))
	}
	return n, err
}

func (c *heardConn) lastHeard() time.Time { return c.opened.Add(time.Duration(c.heard.Load())) }

// answer is a successful response.
type answer struct {
	body   io.ReadCloser
	format format
	conn   *heardConn
	// pinged is false for HTTP/1, where a dead connection looks like a quiet one.
	pinged bool
}

func (a *answer) close() { _ = a.body.Close() }

func (c *client) get(ctx context.Context, path string, query url.Values) (*answer, error) {
	var conn atomic.Pointer[heardConn]
	ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) {
		conn.Store(underlying(info.Conn))
	}})
	u := c.base.JoinPath(path)
	u.RawQuery = query.Encode()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, u.String(), nil)
	if err != nil {
		return nil, err
	}
	req.Header.Set("Accept", runtime.ContentTypeProtobuf+", "+runtime.ContentTypeJSON)
	resp, err := c.http.Do(req) //nolint:bodyclose // answer.close does it
	if err != nil {
		if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
			_ = c.reconnect() // the CA may have been rotated
		}
		return nil, errors.Unwrap(err) // without the URL, whose query differs at each try
	}
	a := &answer{body: resp.Body, format: jsonFormat{}, conn: conn.Load(), pinged: resp.ProtoMajor > 1}
	if strings.HasPrefix(resp.Header.Get("Content-Type"), runtime.ContentTypeProtobuf) {
		a.format = protobufFormat{}
	}
	if resp.StatusCode == http.StatusOK {
		return a, nil
	}
	err = refusalOf(resp, a.format)
	a.close()
	if resp.StatusCode == http.StatusUnauthorized {
		_ = c.reconnect() // a client certificate is shown only once for each connection
	}
	return nil, err
}

func underlying(conn net.Conn) *heardConn {
	for {
		switch c := conn.(type) {
		case *heardConn:
			return c
		case *tls.Conn:
			conn = c.NetConn()
		default:
			return &heardConn{opened: time.Now()}
		}
	}
}

// refusal is an error that the server gave, as a response or as a watch event.
type refusal struct {
	code       int
	message    string
	retryAfter time.Duration
	// expired is set when the server can't serve the version that was asked for.
	expired bool
}

func (e *refusal) Error() string {
	text := fmt.Sprintf("the API server answered %d %s", e.code, http.StatusText(e.code))
	if e.message == "" || e.message == http.StatusText(e.code) {
		return text
	}
	return fmt.Sprintf("%s: %.300s", text, oneLine(e.message))
}

func newRefusal(s *metav1.Status) *refusal {
	e := &refusal{code: int(s.Code), message: s.Message, expired: s.Code == http.StatusGone}
	if s.Details != nil {
		e.retryAfter = time.Duration(s.Details.RetryAfterSeconds) * time.Second
		for _, cause := range s.Details.Causes {
			e.expired = e.expired || cause.Type == metav1.CauseTypeResourceVersionTooLarge
		}
	}
	return e
}

func refusalOf(resp *http.Response, f format) *refusal {
	// The code is enough where the body is not a Status.
	var status metav1.Status
	body, _ := io.ReadAll(io.LimitReader(resp.Body, 16<<10))
	_ = f.object(body, &status)
	status.Code = int32(resp.StatusCode)
	e := newRefusal(&status)
	if seconds, err := strconv.ParseInt(resp.Header.Get("Retry-After"), 10, 32); err == nil {
		e.retryAfter = time.Duration(seconds) * time.Second
	}
	return e
}

// asRefusal returns the refusal in err, or the zero one.
func asRefusal(err error) refusal {
	if e, ok := errors.AsType[*refusal](err); ok {
		return *e
	}
	return refusal{}
}
