package lab

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
)

// Relay carries one client's TCP connections to a server, and can spoil them.
type Relay struct {
	listener net.Listener
	dial     func(context.Context) (net.Conn, error)

	sent, received, accepted atomic.Int64

	mu       sync.Mutex
	flowing  chan struct{} // closed unless silent
	refusing bool
	cuts     map[net.Conn]context.CancelFunc
}

// NewRelay forwards the connections that l accepts to those that dial makes.
func NewRelay(t TB, l net.Listener, dial func(context.Context) (net.Conn, error)) *Relay {
	r := &Relay{listener: l, dial: dial, flowing: make(chan struct{}), cuts: map[net.Conn]context.CancelFunc{}}
	close(r.flowing)
	ctx, cancel := context.WithCancel(context.Background())
	var wg sync.WaitGroup
	wg.Go(func() {
		for {
			client, err := l.Accept()
			if err != nil {
				return
			}
			r.accepted.Add(1)
			wg.Go(func() { r.serve(ctx, client) })
		}
	})
	t.Cleanup(func() {
		l.Close()
		cancel()
		wg.Wait()
	})
	return r
}

// Addr returns the address that the client connects to.
func (r *Relay) Addr() string { return r.listener.Addr().String() }

// Bytes returns how much the client has sent and received.
func (r *Relay) Bytes() (sent, received int64) { return r.sent.Load(), r.received.Load() }

// Connections returns how many connections the client has opened.
func (r *Relay) Connections() int64 { return r.accepted.Load() }

// Silence holds back all data, on open and new connections, without closing any.
func (r *Relay) Silence() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.isFlowing() {
		r.flowing = make(chan struct{})
	}
}

// Refuse closes the open connections, and each new one at once.
func (r *Relay) Refuse() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.refusing = true
	for _, cut := range r.cuts {
		cut()
	}
}

// Resume undoes Silence and Refuse. What was held back is delivered.
func (r *Relay) Resume() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.refusing = false
	if !r.isFlowing() {
		close(r.flowing)
	}
}

func (r *Relay) isFlowing() bool {
	select {
	case <-r.flowing:
		return true
	default:
		return false
	}
}

func (r *Relay) serve(ctx context.Context, client net.Conn) {
	defer client.Close()
	ctx, cut := context.WithCancel(ctx)
	defer cut()

	r.mu.Lock()
	if r.refusing {
		cut()
	}
	r.cuts[client] = cut
	r.mu.Unlock()
	defer func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.cuts, client)
	}()

	if !r.awaitFlow(ctx) {
		return
	}
	server, err := r.dial(ctx)
	if err != nil {
		return
	}
	var wg sync.WaitGroup
	wg.Go(func() { r.pump(ctx, server, client, &r.sent); cut() })
	wg.Go(func() { r.pump(ctx, client, server, &r.received); cut() })
	<-ctx.Done()
	client.Close()
	server.Close()
	wg.Wait()
}

func (r *Relay) awaitFlow(ctx context.Context) bool {
	r.mu.Lock()
	flowing := r.flowing
	r.mu.Unlock()
	select {
	case <-flowing:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

func (r *Relay) pump(ctx context.Context, dst, src net.Conn, count *atomic.Int64) {
	buf := make([]byte, 32<<10)
	for {
		n, readErr := src.Read(buf)
		if !r.awaitFlow(ctx) {
			return
		}
		count.Add(int64(n))
		if _, err := dst.Write(buf[:n]); err != nil || readErr != nil {
			return
		}
	}
}
