// Package cluster follows the Services, the EndpointSlices and this Node, with
// the rights of system:node-proxier.
//
// client-go's Reflector lists and watches, and each object is trimmed to what decides rules as it arrives. What this
// package adds is the one thing that a verdict depends on and a Reflector does not tell: whether the view is current.
// It has three sources for that. Each watch must be open on a connection that answers pings (watch.go). A watch that
// delivers nothing, or delivers late, is tested (delivery.go). And before the kernel is blamed, the Service in question
// is listed and compared with the view (confirm.go).
//
// A watch is tested when it has brought neither event nor bookmark for 70 s, or when its events arrive long after the
// time written in them. Only a failed test makes the view behind, so an idle cluster or a wrong clock costs requests
// and raises no alarm. When watches work again after delivering nothing, every kind is listed anew, since events may
// have been lost.
//
// Stale-after sets the pace. A silent connection is noticed within half of it (2 s to 30 s), and retries come at most a
// quarter of it apart (0.75 s to 45 s). A Retry-After header holds back every request, for up to 2 minutes.
package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/client-go/rest"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/read/source"
)

// Options configures a [Watcher].
type Options struct {
	NodeName string
	// StartupJitter is the longest random wait before the first request.
	StartupJitter time.Duration
	// StaleAfter sets the pace of pings, retries and confirmations.
	StaleAfter time.Duration
	Logger     *slog.Logger
	// Notify is called when Latest has something new, and NodeChanged first if that is the Node. Neither may block.
	Notify, NodeChanged func()
}

// View says how far the objects can be trusted.
type View struct {
	// Synced is set once all three first lists are in.
	Synced bool
	// BehindSince is zero while all watches are up and current. Otherwise it is
	// the last moment the view was known current, or when the Watcher was made.
	BehindSince time.Time
	Status      source.Status
}

type timing struct {
	ping       time.Duration // the silence before a ping, and the wait for its answer
	connect    time.Duration // for a dial, and for a handshake
	open       time.Duration // for a watch's response headers, and for an event to arrive
	settle     time.Duration // how long a resumed watch must last to count as current
	maxBackoff time.Duration
	quiet      time.Duration // how long a watch may deliver nothing before it is tested
	unpinged   time.Duration // the lifetime of a watch over HTTP/1
	confirmGap time.Duration
	confirm    time.Duration // for a confirmation's requests
	catchUp    time.Duration // for the store to reach what a confirmation listed
}

func newTiming(staleAfter time.Duration) timing {
	share := func(n, least, most time.Duration) time.Duration { return min(max(staleAfter/n, least), most) }
	return timing{
		ping:       share(4, time.Second, 15*time.Second),
		connect:    share(4, 2*time.Second, 10*time.Second),
		open:       share(2, 5*time.Second, 30*time.Second),
		settle:     share(8, 250*time.Millisecond, time.Second),
		maxBackoff: share(6, 500*time.Millisecond, 30*time.Second),
		quiet:      bookmarkInterval + 10*time.Second,
		unpinged:   share(2, 2*time.Second, 30*time.Second),
		confirmGap: share(6, 500*time.Millisecond, 10*time.Second),
		confirm:    share(2, 3*time.Second, 5*time.Second),
		catchUp:    share(4, time.Second, 2*time.Second),
	}
}

// Watcher keeps the API view.
type Watcher struct {
	opts   Options
	timing timing
	client *client

	services, slices, node *feed

	confirmTurn chan struct{}
	confirmRate *rate.Limiter

	mu      sync.Mutex // guards what follows, and each feed's state
	history service.Log
	errors  uint64
	blocked bool          // watches have delivered nothing, and no list has been asked for since
	logged  string        // the kind of failure last logged, until the view is current again
	changed chan struct{} // when not nil, closed at the next update
}

// New returns a Watcher. It makes no request until Run.
func New(cfg *rest.Config, o Options) (*Watcher, error) {
	muteKlog()
	if o.NodeName == "" {
		return nil, errors.New("the node's name is unknown; set --node-name")
	}
	o.Logger = cmp.Or(o.Logger, slog.New(slog.DiscardHandler))
	if o.Notify == nil {
		o.Notify = func() {}
	}
	if o.NodeChanged == nil {
		o.NodeChanged = func() {}
	}
	t := newTiming(cmp.Or(o.StaleAfter, time.Minute))
	c, err := newClient(cfg, t)
	if err != nil {
		return nil, fmt.Errorf("API client: %w", err)
	}
	w := &Watcher{
		opts: o, timing: t, client: c,
		confirmTurn: make(chan struct{}, 1),
		confirmRate: rate.NewLimiter(rate.Every(t.confirmGap), 2), // one for each family
	}
	w.services, w.slices = newFeed(w, serviceKind()), newFeed(w, sliceKind(o.NodeName))
	w.node = newFeed(w, nodeKind(o.NodeName))
	return w, nil
}

func (w *Watcher) feeds() [3]*feed { return [3]*feed{w.services, w.slices, w.node} }

// Run follows the API until ctx ends. No failure stops it.
func (w *Watcher) Run(ctx context.Context) {
	if w.opts.StartupJitter > 0 && !source.Sleep(ctx, rand.N(w.opts.StartupJitter)) {
		return
	}
	var wg sync.WaitGroup
	for _, f := range w.feeds() {
		go f.reflect(ctx) // not waited for, since a Reflector can sleep through the end of its context
		wg.Go(func() { f.superviseDelivery(ctx) })
	}
	wg.Wait()
	w.client.pool.Load().CloseIdleConnections()
}

// followServers passes on the API servers' own addresses. The first time, it moves the watches off the ClusterIP.
// The caller holds the lock.
func (w *Watcher) followServers() {
	svc, slice := w.services.store.entries[apiService()].service, w.slices.store.entries[apiService()].slice
	if w.view().Synced && w.client.servers.learn(svc, slice) {
		_ = w.client.reconnect()
		for _, f := range w.feeds() {
			f.renewWatch()
		}
	}
}

// Latest returns the objects as they are now, and how far they can be trusted.
func (w *Watcher) Latest() (service.Cluster, View) {
	w.mu.Lock()
	defer w.mu.Unlock()
	v := w.view()
	if v.Synced {
		v.Status.AsOf = cmp.Or(v.BehindSince, time.Now())
	}
	return w.history.Cluster(), v
}

func (w *Watcher) view() View {
	v := View{Synced: true, Status: source.Status{Errors: w.errors}}
	for _, f := range w.feeds() {
		v.Synced = v.Synced && f.synced
		v.Status.Err = cmp.Or(v.Status.Err, f.err, f.delivery.err)
		v.Status.Took = max(v.Status.Took, f.listTook)
		if !f.current {
			v.BehindSince = earliest(v.BehindSince, f.knownAt)
		}
		v.BehindSince = earliest(v.BehindSince, f.delivery.failingSince)
	}
	v.Status.Tried = v.Synced || v.Status.Err != nil
	return v
}

// earliest returns the earlier of two times, of which a zero one is none.
func earliest(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

// update runs fn under the lock, then tells those who wait for its effects.
func (w *Watcher) update(fn func()) {
	w.mu.Lock()
	changes, node, before := w.history.Len(), w.history.Node(), w.view()
	fn()
	after := w.view()
	news := w.history.Len() != changes || after != before
	nodeChanged := w.history.Node() != node
	recovered := w.logged != "" && after.BehindSince.IsZero() && after.Status.Err == nil
	if recovered {
		w.logged = ""
	}
	if w.changed != nil {
		close(w.changed)
		w.changed = nil
	}
	w.mu.Unlock()

	if recovered {
		w.opts.Logger.Info("The API view is current again")
	}
	if nodeChanged {
		w.opts.NodeChanged()
	}
	if news {
		w.opts.Notify()
	}
}

// report counts a failure and logs it, unless one like it has been logged.
func (w *Watcher) report(err error) {
	class := fmt.Sprint("status ", statusCode(err))
	var repeated bool
	w.update(func() {
		w.errors++
		repeated, w.logged = w.logged == class, class
	})
	if !repeated {
		w.opts.Logger.Warn("The API view is not current; retrying", "server", w.client.base.Redacted(), "err", err)
	}
}

// await waits until check, which runs under the lock, returns nil. If that
// takes longer than limit it returns check's last error.
func (w *Watcher) await(ctx context.Context, limit time.Duration, check func() error) error {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	for {
		w.mu.Lock()
		err := check()
		if w.changed == nil {
			w.changed = make(chan struct{})
		}
		changed := w.changed
		w.mu.Unlock()
		if err == nil || ctx.Err() != nil {
			return err
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
}
