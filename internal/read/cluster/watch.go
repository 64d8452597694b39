package cluster

import (
	"context"
	"errors"
	"net/http"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
)

var (
	errRenew       = errors.New("the watch is being renewed")
	errEndedAtOnce = errors.New("the API server ended the watch at once")
	errUnfinished  = errors.New("the streamed list did not finish")
)

// stream is one watch on its way to the Reflector. It trims the objects, and keeps the feed's account of whether it
// is current: from when a watch has lasted a moment, until the watch fails or its successor is slow to open.
type stream struct {
	feed   *feed
	ctx    context.Context
	cancel context.CancelCauseFunc
	began  time.Time
	// version is that of the latest event passed on, or where the watch resumed.
	version string

	// The Watcher's lock guards these.
	exchange *exchange // nil until the server has answered
	listing  bool      // the first events are a list, which is not in the store yet
	lasted   bool
}

// watch opens a watch for the Reflector.
func (f *feed) watch(ctx context.Context, o metav1.ListOptions) (watch.Interface, error) {
	t := f.w.timing
	if f.w.client.pause() > 0 {
		f.w.update(func() { f.current = false })
	}
	if err := f.w.client.awaitTurn(ctx); err != nil {
		return nil, err
	}
	streamsList := o.SendInitialEvents != nil
	s := &stream{feed: f, began: time.Now(), version: o.ResourceVersion, listing: streamsList}
	s.ctx, s.cancel = context.WithCancelCause(ctx)
	var refused error
	f.w.update(func() {
		f.stream = s
		if streamsList {
			f.beginList(&o)
		} else if f.needsList() {
			refused = apierrors.NewResourceExpired("the watch has lost an event")
		}
	})
	if refused != nil {
		return nil, s.end(ctx, refused, false)
	}

	deadline := time.AfterFunc(t.open, func() { s.cancel(errSilent) })
	stop := s.after(2*t.settle, func() { f.current = false })
	events, x, err := f.w.client.watch(s.ctx, f.kind, o)
	stop()
	deadline.Stop()
	if err != nil {
		if err = s.end(ctx, err, streamsList); err == nil {
			return f.watch(ctx, o) // it was renewed before it had opened
		}
		return nil, err
	}
	f.w.update(func() {
		if s.exchange = x; !streamsList {
			s.awaitSettling()
		}
	})

	// The server should end the watch first, with a last bookmark.
	lifetime := time.Duration(*o.TimeoutSeconds)*time.Second + t.connect
	if !x.pinged {
		lifetime = t.unpinged
	}
	out := make(chan watch.Event)
	proxy := watch.NewProxyWatcher(out)
	send := func(e watch.Event) {
		select {
		case out <- e:
		case <-proxy.StopChan():
			s.cancel(context.Canceled)
		}
	}
	go func() {
		defer close(out)
		defer events.Stop()
		stillListing, err := s.forward(events, send, streamsList, lifetime)
		if err := s.end(ctx, f.w.client.failure(s.ctx, x, err), stillListing); err != nil {
			send(watch.Event{Type: watch.Error, Object: &asStatus(err).ErrStatus})
			return
		}
		// The Reflector lists again after a watch that was both short and empty.
		send(watch.Event{Type: watch.Bookmark, Object: item{entry: entry{version: revision(s.version)}}})
	}()
	return proxy, nil
}

// forward passes events on until the watch ends, and reports whether that was before the end of its list.
func (s *stream) forward(in watch.Interface, send func(watch.Event), listing bool, life time.Duration) (bool, error) {
	f := s.feed
	silence := time.AfterFunc(f.w.timing.open, func() { s.cancel(errSilent) })
	defer silence.Stop()
	renewal := time.AfterFunc(life, func() { s.cancel(errRenew) })
	defer renewal.Stop()
	if listing {
		renewal.Stop()
	} else {
		silence.Stop()
	}
	for e := range in.ResultChan() {
		o, ok := e.Object.(object)
		if e.Type == watch.Error {
			return listing, apierrors.FromObject(e.Object)
		} else if !ok || o.GetResourceVersion() == "" {
			return listing, errMalformed
		}
		s.version = o.GetResourceVersion()
		progress := e.Type == watch.Bookmark && !listing
		switch {
		case e.Type != watch.Bookmark && listing:
			silence.Reset(f.w.timing.open)
			e.Object = f.reuse(f.kind.trim(o))
		case e.Type != watch.Bookmark:
			e.Object = f.kind.trim(o)
		case listing && o.GetAnnotations()[metav1.InitialEventsAnnotationKey] == "true":
			listing = false
			silence.Stop()
			renewal.Reset(life)
		}
		send(e) // returns once the store has every earlier event
		if progress {
			f.w.update(func() { f.advance(revision(s.version)) })
		}
	}
	if listing {
		return true, errUnfinished
	}
	return false, s.ctx.Err()
}

// end records why the watch ended or did not open, and returns the error that steers the Reflector: nil to resume at
// once, a 429 to try the same again after its backoff, and any other to list.
func (s *stream) end(ctx context.Context, err error, listing bool) error {
	f := s.feed
	s.cancel(nil)
	f.w.update(func() {
		f.stream = nil
		switch {
		case s.lasted:
			f.knownAt = s.exchange.conn.Load().lastHeard()
		case err == nil:
			err = errEndedAtOnce
		}
		f.current = f.current && !expired(err)
	})
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case err == nil, errors.Is(err, errRenew):
		return nil
	case expired(err):
		return err // routine after an API server restarts, so not counted as a failure
	case listing && mayLackStreaming(err):
		if f.w.client.pause() > 0 {
			f.fail("watch", err)
		}
		return err
	}
	f.fail("watch", err)
	// Left to itself the Reflector lists again after most errors, and so would every node after a break in the network.
	return apierrors.NewTooManyRequests(err.Error(), 0)
}

// mayLackStreaming reports whether a plain list might work where a streamed one gave err. Servers turn streaming down
// with 400, 403, 422 or 500, by version and by storage, and proxies may just never finish it.
func mayLackStreaming(err error) bool {
	code := statusCode(err)
	return errors.Is(err, errUnfinished) || errors.Is(err, errSilent) ||
		code != 0 && code != http.StatusUnauthorized && code != http.StatusTooManyRequests
}

func asStatus(err error) *apierrors.StatusError {
	if status, ok := errors.AsType[*apierrors.StatusError](err); ok {
		return status
	}
	return apierrors.NewInternalError(err)
}

// awaitSettling makes the feed current if the watch is still open in a moment.
func (s *stream) awaitSettling() {
	f := s.feed
	s.after(f.w.timing.settle, func() { s.lasted, f.settled, f.current, f.err = true, s.began, true, nil })
}

// after runs fn under the lock after d, if the watch is still going.
func (s *stream) after(d time.Duration, fn func()) (stop func() bool) {
	return time.AfterFunc(d, func() {
		s.feed.w.update(func() {
			if s.feed.stream == s && s.ctx.Err() == nil {
				fn()
			}
		})
	}).Stop
}

// renewWatch has the watch resume where it is, on the current connection. A list in progress is left to finish, or
// frequent renewals could starve it. The caller holds the lock.
func (f *feed) renewWatch() {
	if s := f.stream; s != nil && !s.listing {
		s.cancel(errRenew)
	}
}
