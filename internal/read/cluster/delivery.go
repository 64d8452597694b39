package cluster

import (
	"context"
	"errors"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"proxyhealth_exporter/internal/read/source"
)

// bookmarkInterval is how often the server's watch cache sends a bookmark. It is defaultBookmarkFrequency in
// https://github.com/kubernetes/apiserver/blob/master/pkg/storage/cacher/cacher.go
const bookmarkInterval = time.Minute

var errNotDelivered = errors.New("lists work, but watches deliver nothing in time; is there a proxy in the way?")

// delivery is what is known of whether a watch brings its events, and in time. An open connection does not show that:
// a proxy before the API server can answer pings and lists while it holds back every watch, kube-proxy's included.
//
// Two signs raise the question, and cost no request: a silence longer than the gap between bookmarks, and an event that
// arrives long after the time written in it. Neither is proof, since a server with nothing new may send no bookmark,
// and clocks differ. So either leads to a test, and only a failed test makes the view behind.
type delivery struct {
	last   time.Time // of the latest list, event or bookmark
	late   bool      // the latest event that had a time came late
	tested time.Time
	// failingSince is when the first of the tests that have failed in a row began. Events don't clear it, since they
	// may be old ones.
	failingSince time.Time
	err          error
}

// due reports whether it is time for a test.
func (d *delivery) due(quiet time.Duration) bool {
	return d.err != nil || time.Since(d.tested) > quiet && (d.late || time.Since(d.last) > quiet)
}

// noteLateness looks at an event before it is stored. The caller holds the lock.
func (f *feed) noteLateness(it item) {
	s := f.stream
	// Deletions, and some updates, leave the time as it was.
	if s == nil || s.exchange == nil || it.isZero() || it.written <= f.store.entries[it.key].written {
		return
	}
	age := time.Since(time.Unix(it.written, 0)) + s.exchange.skew
	f.delivery.late = min(age, time.Since(s.began)) > f.w.timing.open // a resumed watch begins with old events
}

// superviseDelivery tests the watch whenever that is due, until ctx ends.
func (f *feed) superviseDelivery(ctx context.Context) {
	w, d := f.w, &f.delivery
	for source.Sleep(ctx, source.Jitter(min(w.timing.maxBackoff, w.timing.quiet/10))) {
		var due bool
		w.update(func() { due = f.current && d.due(w.timing.quiet) }) // a watch that is down is already known to be
		if !due {
			continue
		}
		began := time.Now()
		err := f.testDelivery(ctx)
		if ctx.Err() != nil {
			return
		}
		var silent *exchange
		w.update(func() {
			d.tested, d.late, d.err = time.Now(), false, err
			if err == nil {
				d.failingSince = time.Time{}
				w.listAfterBlockage()
				return
			}
			w.blocked = w.blocked || errors.Is(err, errNotDelivered)
			d.failingSince = earliest(d.failingSince, began)
			if f.stream != nil {
				silent = f.stream.exchange
			}
		})
		if err != nil {
			w.report(err)
			if silent != nil {
				w.client.avoid(silent)
			}
			_ = w.client.reconnect() // the next test may then reach another server
			source.Sleep(ctx, w.timing.maxBackoff)
		}
	}
}

// listAfterBlockage has every kind listed again once watches work. What held them up may have thrown events away, and
// a later event would hide the gap. The caller holds the lock.
func (w *Watcher) listAfterBlockage() {
	if !w.blocked {
		return
	}
	w.blocked = false
	for _, f := range w.feeds() {
		f.mayHaveLost, f.current = true, false
		f.renewWatch()
	}
}

// testDelivery shows, in three small requests, that the store has all that the server had at the call. The watch is
// renewed, which replays whatever it has missed. A second watch, which must have something to deliver, shows that
// watches get through. Then the first must reach the server's version, or have no more to say.
func (f *feed) testDelivery(ctx context.Context) error {
	w, asked := f.w, time.Now()
	sample := f.sample()
	newest, err := w.listNow(ctx, sample)
	if err != nil {
		return &requestError{"list " + sample.plural, err}
	}
	err = w.await(ctx, w.timing.confirm+w.timing.settle, func() error {
		if f.current && !f.settled.Before(asked) {
			return nil
		}
		if f.stream != nil && f.stream.began.Before(asked) {
			f.renewWatch()
		}
		return fmt.Errorf("the watch of %s could not be renewed", f.kind.plural)
	})
	if err != nil {
		return err
	}
	if len(newest.items) > 0 {
		if err := w.awaitFirstEvent(ctx, sample); err != nil {
			return &requestError{"watch " + sample.plural, err}
		}
	}
	return f.awaitVersion(ctx, newest.version)
}

// sample selects one object that is there to stay, of the feed's own kind if possible.
func (f *feed) sample() kind {
	f.w.mu.Lock()
	defer f.w.mu.Unlock()
	if _, ok := f.store.entries[apiService()]; ok {
		return f.kind.only(apiService())
	}
	return f.w.node.kind
}

// awaitFirstEvent opens a watch that begins with the objects that exist, and waits for one:
// https://kubernetes.io/docs/reference/using-api/api-concepts/#semantics-for-watch
func (w *Watcher) awaitFirstEvent(ctx context.Context, k kind) error {
	ctx, cancel := context.WithTimeoutCause(ctx, w.timing.open, errSilent)
	defer cancel()
	if err := w.client.awaitTurn(ctx); err != nil {
		return err
	}
	events, x, err := w.client.watch(ctx, k, metav1.ListOptions{ResourceVersion: "0"})
	if err != nil {
		return err
	}
	defer events.Stop()
	switch e, ok := <-events.ResultChan(); {
	case !ok, ctx.Err() != nil:
		return errNotDelivered
	case e.Type == watch.Error:
		return w.client.failure(ctx, x, apierrors.FromObject(e.Object))
	}
	return nil
}

// awaitVersion waits until the watch has reached a version, or has fallen quiet. Versions are shared by all kinds, so
// a watch that is up to date need not reach the newest.
func (f *feed) awaitVersion(ctx context.Context, version revision) error {
	w, began := f.w, time.Now()
	for {
		var position revision
		w.update(func() { position = f.position })
		var quiet bool
		err := w.await(ctx, w.timing.catchUp, func() error {
			if quiet = f.current && f.position == position; version.after(f.position) {
				return fmt.Errorf("the watch of %s delivers its events late", f.kind.plural)
			}
			return nil
		})
		switch {
		case err == nil, quiet && ctx.Err() == nil:
			return nil
		case ctx.Err() != nil, time.Since(began) > w.timing.open:
			return err
		}
	}
}
