package cluster

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"proxyhealth_exporter/internal/judge/service"
)

// Confirm checks that the view of one Service is not behind the API server's,
// so that the kernel is not blamed for the exporter's own lag. On success,
// everything that the server knew at the call is in what Latest returns. On
// failure the watches are restarted on a new connection, unless the server has
// asked for a pause.
//
// The zero Name stands for a Service that the view lacks, and can't be listed.
// Confirm then tests the watch of Services, which replays whatever it has missed.
//
// Calls are rate-limited, and wait their turn.
func (w *Watcher) Confirm(ctx context.Context, name service.Name) error {
	select {
	case w.confirmTurn <- struct{}{}:
		defer func() { <-w.confirmTurn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if err := w.confirmRate.Wait(ctx); err != nil {
		return err
	}
	var err error
	if name.IsZero() {
		err = w.services.testDelivery(ctx)
	} else {
		err = w.compare(ctx, name)
	}
	if err != nil && ctx.Err() == nil && w.client.pause() == 0 {
		w.restart(err)
	}
	return err
}

func (w *Watcher) compare(ctx context.Context, name service.Name) error {
	services, slices := w.services.kind.only(name), w.slices.kind
	slices.namespace = name.Namespace
	slices.labels += "," + discoveryv1.LabelServiceName + "=" + name.Name
	audits := [...]*audit{{feed: w.services, kind: services, owner: name}, {feed: w.slices, kind: slices, owner: name}}
	each := func(fn func(*audit)) {
		w.update(func() {
			for _, a := range audits {
				fn(a)
			}
		})
	}
	each((*audit).begin)
	defer each(func(a *audit) { a.feed.store.departed = nil })

	var lists errgroup.Group
	for _, a := range audits {
		lists.Go(func() error {
			l, err := w.listNow(ctx, a.kind)
			if err != nil {
				return &requestError{fmt.Sprintf("list the %s of %s", a.kind.plural, name), err}
			}
			a.listed, a.listVersion = l.versions(), l.version
			return nil
		})
	}
	if err := lists.Wait(); err != nil {
		return err
	}

	err := w.await(ctx, w.timing.catchUp, func() error { return cmp.Or(audits[0].check(), audits[1].check()) })
	if ctx.Err() == nil {
		each(func(a *audit) {
			switch {
			case a.check() == nil:
				a.feed.foundBehind = 0
			case a.feed.current:
				a.feed.foundBehind++
			}
		})
	}
	return err
}

// listNow makes a small list that shows the newest state.
func (w *Watcher) listNow(ctx context.Context, k kind) (listing, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, w.timing.confirm, errSilent)
	defer cancel()
	if err := w.client.awaitTurn(ctx); err != nil {
		return listing{}, err
	}
	return w.client.list(ctx, k, metav1.ListOptions{}, func(it item) item { return it })
}

// audit compares a store with a list of one Service's objects.
type audit struct {
	feed  *feed
	kind  kind
	owner service.Name

	before, listed map[service.Name]revision
	listVersion    revision
}

func (a *audit) begin() {
	s := &a.feed.store
	s.departed, a.before = map[service.Name]revision{}, map[service.Name]revision{}
	for key, e := range s.entries {
		if e.owner() == a.owner {
			a.before[key] = e.version
		}
	}
}

func (a *audit) check() error {
	if !a.feed.synced {
		return fmt.Errorf("the first list of %s is not in yet", a.kind.plural)
	}
	s := &a.feed.store
	for key, listed := range a.listed {
		seen := s.departed[key]
		if e, ok := s.entries[key]; ok {
			seen = e.version
		}
		// A list never shows less than was known before it, unless etcd was restored.
		restored := a.before[key].after(listed) && seen == a.before[key]
		if listed.after(seen) || restored {
			return fmt.Errorf("the watch of %s has not delivered version %s of %s", a.kind.plural, listed, key)
		}
	}
	for key, before := range a.before {
		_, listed := a.listed[key]
		e, held := s.entries[key]
		recreated := e.version != before && e.version.after(a.listVersion)
		if !listed && held && s.departed[key] == "" && !recreated {
			return fmt.Errorf("the watch of %s has not delivered the removal of %s", a.kind.plural, key)
		}
	}
	return nil
}

// restart ends the watches, and has them resume on a new connection. A list in
// progress is left to finish, or frequent confirmations could starve it.
func (w *Watcher) restart(cause error) {
	_ = w.client.reconnect() // only the first can fail
	var running *feed
	w.update(func() {
		for _, f := range w.feeds() {
			if s := f.stream; s != nil && !s.listing {
				if s.lasted {
					f.knownAt = time.Now() // until the watch's end finds when it was last heard
				}
				f.current, running = false, f
				s.cancel(errRenew)
			}
		}
		if running != nil {
			running.err = cause
		}
	})
	if running != nil {
		w.report(cause)
	}
}
