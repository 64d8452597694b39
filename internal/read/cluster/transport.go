package cluster

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptrace"
	"strconv"
	"sync/atomic"
	"time"

	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/rest"
)

// transport carries client-go's requests. client-go's own transport can't say when a connection was last heard, can't
// be made to drop one, and takes 45 s to notice a dead one whatever stale-after is.
type transport struct {
	cfg     *rest.Config
	timing  timing
	servers *servers
	pool    atomic.Pointer[http.Transport]
}

// reconnect gives later requests a new connection, with certificates read afresh. Requests in flight keep the old
// one. Only the first call can fail.
func (t *transport) reconnect() error {
	old := t.pool.Load()
	tlsConfig, err := rest.TLSConfigFor(t.cfg)
	if err != nil {
		if old == nil {
			return fmt.Errorf("load the TLS certificates: %w", err)
		}
		tlsConfig = old.TLSClientConfig.Clone() // the files may be halfway through a rotation
	}
	proxy := t.cfg.Proxy
	if proxy == nil {
		proxy = utilnet.NewProxierWithNoProxyCIDR(http.ProxyFromEnvironment)
	}
	t.pool.Store(&http.Transport{
		Proxy:               proxy,
		DialContext:         t.dial,
		TLSClientConfig:     tlsConfig,
		TLSHandshakeTimeout: t.timing.connect,
		IdleConnTimeout:     30 * time.Second,
		DisableCompression:  t.cfg.DisableCompression,
		ForceAttemptHTTP2:   true,
		HTTP2: &http.HTTP2Config{
			SendPingTimeout:           t.timing.ping,
			PingTimeout:               t.timing.ping,
			MaxReceiveBufferPerStream: 1 << 20,
		},
	})
	if old != nil {
		old.CloseIdleConnections()
	}
	return nil
}

// exchange is what the transport saw of one request, which client-go does not pass on.
type exchange struct {
	// conn is the connection that was made or reused for the request.
	conn atomic.Pointer[heardConn]
	err  error
	// pinged is false for HTTP/1, where a dead connection looks like a quiet one.
	pinged bool
	// skew is how far the server's clock is ahead of ours, to within a second.
	skew       time.Duration
	retryAfter time.Duration
}

type exchangeKey struct{}

// observe returns a context for one request, and the record that the request will fill in.
func observe(ctx context.Context) (context.Context, *exchange) {
	x := new(exchange)
	ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) {
		x.conn.Store(underlying(info.Conn))
	}})
	return context.WithValue(ctx, exchangeKey{}, x), x
}

func exchangeOf(ctx context.Context) *exchange {
	if x, ok := ctx.Value(exchangeKey{}).(*exchange); ok {
		return x
	}
	return new(exchange)
}

// RoundTrip sends a request over the current connection.
func (t *transport) RoundTrip(r *http.Request) (*http.Response, error) {
	x := exchangeOf(r.Context())
	resp, err := t.pool.Load().RoundTrip(r)
	if x.err = err; err != nil {
		if r.Context().Err() == nil || errors.Is(context.Cause(r.Context()), errSilent) {
			t.avoid(x)
		}
		if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
			_ = t.reconnect() // the CA may have been rotated
		}
		return nil, err
	}
	x.pinged = resp.ProtoMajor > 1
	if date, err := http.ParseTime(resp.Header.Get("Date")); err == nil {
		x.skew = time.Until(date)
	}
	switch code := resp.StatusCode; {
	case code == http.StatusUnauthorized:
		_ = t.reconnect() // a client certificate is shown only once for each connection
	case code == http.StatusTooManyRequests, code >= http.StatusInternalServerError:
		// The same answers as for client-go: see checkWait in
		// https://github.com/kubernetes/client-go/blob/master/rest/with_retry.go
		seconds, _ := strconv.ParseInt(resp.Header.Get("Retry-After"), 10, 32)
		x.retryAfter = time.Duration(seconds) * time.Second
	}
	return resp, nil
}

// avoid has the next connection go to another server than this request's did, if there is one.
func (t *transport) avoid(x *exchange) {
	if conn := x.conn.Load(); conn != nil && t.servers.avoid(conn.address) {
		_ = t.reconnect()
	}
}

// dial connects to the first that answers of the addresses that stand for the given one.
func (t *transport) dial(ctx context.Context, network, address string) (net.Conn, error) {
	dial := t.cfg.Dial
	if dial == nil {
		dial = new(net.Dialer).DialContext
	}
	candidates := t.servers.candidates(address)
	var errs []error
	for _, candidate := range candidates {
		ctx, cancel := context.WithTimeout(ctx, max(t.timing.connect/time.Duration(len(candidates)), time.Second))
		conn, err := dial(ctx, network, candidate)
		if err != nil && errors.Is(ctx.Err(), context.DeadlineExceeded) {
			t.servers.avoid(candidate) // a refusal costs no time, so that address keeps its place
		}
		cancel()
		if err == nil {
			heard := &heardConn{Conn: conn, address: candidate, opened: time.Now()}
			exchangeOf(ctx).conn.CompareAndSwap(nil, heard) // in case the handshake fails
			return heard, nil
		}
		errs = append(errs, err)
	}
	return nil, errors.Join(errs...)
}

// heardConn remembers when its peer last sent anything, be it the answer to a ping.
type heardConn struct {
	net.Conn
	address string
	opened  time.Time
	heard   atomic.Int64 // since opened, to stay on the monotonic clock
}

func (c *heardConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if n > 0 {
		c.heard.Store(int64(time.Since(c.opened)))
	}
	return n, err
}

func (c *heardConn) lastHeard() time.Time { return c.opened.Add(time.Duration(c.heard.Load())) }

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
