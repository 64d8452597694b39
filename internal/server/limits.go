package server

import (
	"bytes"
	"crypto/tls"
	"net"
	"net/http"
	"sync"
	"time"
)

const (
	maxConns       = 512
	maxScrapes     = 256
	maxStatusPages = 4
	// maxWait is Prometheus's default scrape timeout.
	maxWait = 10 * time.Second
)

// limit lets n requests into next at once. The others wait, and then get 503.
func limit(n int, next http.Handler) http.Handler {
	turns := make(chan struct{}, n)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		select {
		case turns <- struct{}{}:
			defer func() { <-turns }()
			next.ServeHTTP(w, r)
			return
		case <-r.Context().Done():
		case <-time.After(maxWait):
		}
		http.Error(w, "Too many requests are in progress.", http.StatusServiceUnavailable)
	})
}

// buffered sends the body only once next has returned, so that a client that
// does not read holds up nobody else.
func buffered(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		b := bufferedWriter{ResponseWriter: w}
		next.ServeHTTP(&b, r)
		_, _ = b.body.WriteTo(w)
	})
}

type bufferedWriter struct {
	http.ResponseWriter
	body bytes.Buffer
}

func (b *bufferedWriter) Write(p []byte) (int, error) { return b.body.Write(p) }

// connLimit bounds the open connections by closing the one that has made no
// progress for longest. Refusing new ones would let stalled clients lock out
// the kubelet's probes.
type connLimit struct {
	max   int
	mu    sync.Mutex
	since map[net.Conn]time.Time
}

func newConnLimit(n int) *connLimit { return &connLimit{max: n, since: map[net.Conn]time.Time{}} }

func (l *connLimit) track(conn net.Conn, state http.ConnState) {
	if c, ok := conn.(*tls.Conn); ok {
		conn = c.NetConn() // closing a TLS connection writes, and so can block
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	_, known := l.since[conn]
	switch {
	case state == http.StateClosed, state == http.StateHijacked:
		delete(l.since, conn)
	case known, state == http.StateNew:
		l.since[conn] = time.Now()
	}
	if len(l.since) <= l.max {
		return
	}
	oldest := conn
	for c, t := range l.since {
		if t.Before(l.since[oldest]) {
			oldest = c
		}
	}
	delete(l.since, oldest)
	_ = oldest.Close()
}
