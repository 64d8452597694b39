package server

import (
	"crypto/tls"
	"net"
	"net/http"
	"sync"
	"time"
)

// connLimit bounds the open connections by closing the one that has made no
// progress for longest. netutil.LimitListener stops accepting instead, which
// would let stalled or idle clients lock out the kubelet's probes.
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
