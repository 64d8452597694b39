package cluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"reflect"
	"strconv"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"proxyhealth_exporter/internal/service"
	"proxyhealth_exporter/internal/source"
)

const (
	firstBackoff  = 250 * time.Millisecond
	maxRetryAfter = 2 * time.Minute
	// listPatience is the longest wait for a list's next object.
	listPatience = time.Minute
	// anyVersion lets the server list from its watch cache, and newest does not let it lag.
	anyVersion, newest revision = "0", ""
)

// The reasons for which this side ends a request.
var (
	errRenew   = errors.New("the watch is due for renewal")
	errRestart = errors.New("the watch is being restarted")
	errSilent  = errors.New("the API server did not answer in time")
)

// feed lists and watches one kind.
type feed struct {
	w    *Watcher
	kind kind

	// Only run's goroutine uses these.
	position  revision // where to resume; empty when a list is needed
	listFloor revision // the oldest state that a list may show

	// The Watcher's lock guards these.
	store    store
	synced   bool
	current  bool
	knownAt  time.Time // when the feed was last known current, once it is not
	err      error
	listTook time.Duration
	listing  bool
	doubts   int // confirmations in a row that found the store behind
	// attempt is the latest request, and settled the start of the latest one that lasted.
	attempt *attempt
	settled time.Time
}

// attempt is one request with its deadline.
type attempt struct {
	ctx      context.Context
	cancel   context.CancelCauseFunc
	began    time.Time
	deadline *time.Timer
	lasted   bool // guarded by the Watcher's lock
}

func newFeed(w *Watcher, k kind) *feed {
	return &feed{w: w, kind: k, listFloor: anyVersion, knownAt: time.Now(), store: store{entries: map[service.Name]entry{}}}
}

func (f *feed) run(ctx context.Context) {
	backoff := firstBackoff
	for {
		began := time.Now()
		err := f.step(ctx)
		if ctx.Err() != nil {
			return
		}
		if time.Since(began) > f.w.timing.open {
			backoff = firstBackoff
		}
		refused := asRefusal(err)
		switch {
		case err == nil, errors.Is(err, errRenew), errors.Is(err, errRestart):
			continue
		case refused.expired && f.position != "":
			// Routine after an API server restarts, so not counted as a failure.
			f.listFloor, f.position = f.position, ""
			f.w.update(func() { f.current = false })
		default:
			if refused.expired {
				f.listFloor = newest
			}
			err = fmt.Errorf("watch %s: %w", f.kind.plural, err)
			f.w.update(func() { f.err, f.current = err, false })
			f.w.report(err)
		}
		if !source.Sleep(ctx, source.Jitter(max(backoff, min(refused.retryAfter, maxRetryAfter)))) {
			return
		}
		backoff = min(2*backoff, f.w.timing.maxBackoff)
	}
}

// step makes the next request. It returns nil when another should follow at once.
func (f *feed) step(ctx context.Context) error {
	f.w.update(func() {
		// If resuming did not help, the missing event will never come: it was
		// lost on the way, or etcd was restored to an earlier state.
		if f.doubts > 1 {
			f.position, f.listFloor, f.doubts = "", newest, 0
		}
	})
	err := f.request(ctx, f.watch)
	if f.position != "" || !mayLackStreaming(err) {
		return err
	}
	return f.request(ctx, f.list)
}

// mayLackStreaming reports whether a plain list might work where a streamed one
// gave err. Servers turn streaming down with 400, 403, 422 or 500, by version
// and by storage, and proxies may just never finish it.
func mayLackStreaming(err error) bool {
	code := asRefusal(err).code
	return errors.Is(err, errUnfinished) || code != 0 && code != http.StatusUnauthorized && code != http.StatusTooManyRequests
}

func (f *feed) request(ctx context.Context, do func(*attempt) error) error {
	a := &attempt{began: time.Now()}
	a.ctx, a.cancel = context.WithCancelCause(ctx)
	defer a.cancel(nil)
	a.deadline = time.AfterFunc(f.w.timing.open, func() { a.cancel(errSilent) })
	defer a.deadline.Stop()
	f.w.update(func() { f.attempt = a })

	err := do(a)
	f.w.update(func() { f.attempt, f.listing = nil, false })
	if err != nil && a.ctx.Err() != nil && !errors.Is(err, errUnfinished) {
		return context.Cause(a.ctx)
	}
	return err
}

func (f *feed) list(a *attempt) error {
	q := f.kind.query()
	if f.listFloor != newest {
		q.Set("resourceVersion", string(f.listFloor))
		q.Set("resourceVersionMatch", string(metav1.ResourceVersionMatchNotOlderThan))
	}
	f.w.update(func() { f.listing = true })
	a.deadline.Reset(listPatience)
	l, err := f.w.list(a.ctx, f.kind, "", q, func(it item) item {
		a.deadline.Reset(listPatience)
		return f.reuse(it)
	})
	if err == nil {
		f.commit(a, l)
	}
	return err
}

// list reads a list object by object, passing each through keep.
func (w *Watcher) list(ctx context.Context, k kind, namespace string, q url.Values, keep func(item) item) (listing, error) {
	ans, err := w.client.get(ctx, k.path(namespace), q)
	if err != nil {
		return listing{}, err
	}
	defer ans.close()
	var l listing
	version, err := ans.format.list(ans.body, func(d decoder) error {
		it, _, err := k.decode(d)
		l.items = append(l.items, keep(it))
		return err
	})
	if err == nil && version == "" {
		err = errMalformed
	}
	l.version = revision(version)
	return l, err
}

// reuse keeps a relist from holding a second copy of what has not changed.
// It needs no lock, because only this goroutine writes the entries.
func (f *feed) reuse(it item) item {
	if old, ok := f.store.entries[it.key]; ok && reflect.DeepEqual(old.value, it.value) {
		it.value = old.value
	}
	return it
}

// commit publishes a whole list at once.
func (f *feed) commit(a *attempt, l listing) {
	f.position = l.version
	f.w.update(func() {
		f.w.queue = f.store.replace(f.w.queue, l)
		f.listing, f.listTook = false, time.Since(a.began)
		// Later lists wait for their watch to last, or a server that ends every
		// watch at once would look current between them.
		if !f.synced {
			f.synced, f.current, f.knownAt, f.err = true, true, a.began, nil
		}
	})
}

// watch follows one watch to its end. Without a position it asks for the list as the first events.
func (f *feed) watch(a *attempt) error {
	t := f.w.timing
	lifetime := source.Jitter(t.lifetime).Truncate(time.Second)
	q := f.kind.query()
	q.Set("watch", "true")
	q.Set("allowWatchBookmarks", "true")
	q.Set("timeoutSeconds", strconv.Itoa(int(lifetime.Seconds())))
	if f.position == "" {
		q.Set("sendInitialEvents", "true")
		q.Set("resourceVersionMatch", string(metav1.ResourceVersionMatchNotOlderThan))
	} else {
		q.Set("resourceVersion", string(f.position))
	}

	// The view stays current across a renewal only if that is prompt.
	stop := f.after(a, 2*t.settle, func() { f.current = false })
	ans, err := f.w.client.get(a.ctx, f.kind.path(""), q)
	stop()
	if err != nil {
		return err
	}
	defer ans.close()
	next := f.events(ans)
	if f.position == "" {
		if err := f.streamList(a, next); err != nil {
			return err
		}
	}

	// The server should end the watch first, with a last bookmark.
	limit := lifetime + t.connect
	if !ans.pinged {
		limit = t.unpinged
	}
	a.deadline.Stop()
	defer time.AfterFunc(limit, func() { a.cancel(errRenew) }).Stop()
	f.after(a, t.settle, func() { a.lasted, f.settled, f.current, f.err = true, a.began, true, nil })

	err = f.follow(next)
	f.w.update(func() {
		f.attempt = nil
		if a.lasted {
			f.knownAt = ans.conn.lastHeard()
		}
	})
	switch {
	case !errors.Is(err, io.EOF):
		return err
	case !a.lasted:
		return errors.New("the API server ended the watch at once")
	}
	return nil
}

// after runs fn under the lock after d, if the attempt is still going.
func (f *feed) after(a *attempt, d time.Duration, fn func()) (stop func() bool) {
	return time.AfterFunc(d, func() {
		f.w.update(func() {
			if f.attempt == a && a.ctx.Err() == nil {
				fn()
			}
		})
	}).Stop
}

// event is a watch event. A deleted object has the zero value.
type event struct {
	item
	bookmark, endsList bool
}

func (f *feed) events(ans *answer) func() (event, error) {
	read := ans.format.events(ans.body)
	return func() (event, error) {
		var raw metav1.WatchEvent
		if err := read(&raw); err != nil {
			return event{}, err
		}
		decode := func(m message) error { return ans.format.object(raw.Object.Raw, m) }
		if watch.EventType(raw.Type) == watch.Error {
			var status metav1.Status
			if err := decode(&status); err != nil {
				return event{}, err
			}
			return event{}, newRefusal(&status)
		}
		it, meta, err := f.kind.decode(decode)
		if err != nil {
			return event{}, err
		}
		if it.version == "" {
			return event{}, errMalformed
		}
		e := event{item: it}
		switch watch.EventType(raw.Type) {
		case watch.Added, watch.Modified:
		case watch.Deleted:
			e.value = value{}
		case watch.Bookmark:
			e.bookmark, e.endsList = true, meta.Annotations[metav1.InitialEventsAnnotationKey] == "true"
		default:
			return event{}, errMalformed
		}
		return e, nil
	}
}

var errUnfinished = errors.New("the streamed list did not finish")

func (f *feed) streamList(a *attempt, next func() (event, error)) error {
	f.w.update(func() { f.listing = true })
	var l listing
	for {
		e, err := next()
		switch {
		case errors.Is(err, io.EOF), err != nil && errors.Is(context.Cause(a.ctx), errSilent):
			return errUnfinished
		case err != nil:
			return err
		case e.endsList:
			l.version = e.version
			f.commit(a, l)
			return nil
		case !e.bookmark:
			a.deadline.Reset(f.w.timing.open)
			l.items = append(l.items, f.reuse(e.item))
		}
	}
}

func (f *feed) follow(next func() (event, error)) error {
	for {
		e, err := next()
		if err != nil {
			return err
		}
		f.position = e.version
		if !e.bookmark {
			f.w.update(func() { f.w.queue = f.store.put(f.w.queue, e.item, service.Change{At: time.Now()}) })
		}
	}
}
