package cluster

import (
	"context"
	"math"
	"reflect"
	"time"

	metainternalversion "k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/cache"

	"proxyhealth_exporter/internal/judge/service"
)

const (
	firstBackoff = 250 * time.Millisecond
	// listPatience is the longest wait for a list's next object.
	listPatience = time.Minute
)

// feed follows one kind. To its Reflector it is both the source of objects and their store.
type feed struct {
	w    *Watcher
	kind kind

	// The Watcher's lock guards the rest.
	store    store
	position revision // of the latest list, event or bookmark in the store
	synced   bool
	current  bool
	knownAt  time.Time // when the feed was last known current, once it is not
	err      error

	listBegan time.Time
	listTook  time.Duration
	// foundBehind counts the confirmations in a row that found the store behind.
	foundBehind int
	mayHaveLost bool
	// stream is the watch in progress, and settled the start of the latest one that lasted.
	stream   *stream
	settled  time.Time
	delivery delivery
}

func newFeed(w *Watcher, k kind) *feed {
	return &feed{w: w, kind: k, knownAt: time.Now(), store: store{entries: map[service.Name]entry{}}}
}

func (f *feed) reflect(ctx context.Context) {
	source := &cache.ListWatch{ListWithContextFunc: f.list, WatchFuncWithContext: f.watch}
	cache.NewReflectorWithOptions(source, nil, f, cache.ReflectorOptions{
		Name: f.kind.plural,
		Backoff: &wait.Backoff{
			Duration: firstBackoff, Factor: 2, Jitter: 0.5, Cap: f.w.timing.maxBackoff, Steps: math.MaxInt,
		},
	}).RunWithContext(ctx)
}

// needsList reports whether an event may be missing that resuming the watch will not bring: it was lost on the way, or
// etcd was restored to an earlier state. The caller holds the lock.
func (f *feed) needsList() bool { return f.foundBehind > 1 || f.mayHaveLost }

// beginList prepares for a list, plain or streamed. The caller holds the lock.
func (f *feed) beginList(o *metav1.ListOptions) {
	if o.Continue == "" {
		f.listBegan = time.Now()
	}
	if f.needsList() {
		o.ResourceVersion = "" // the newest state, and not the server's cache
	}
}

// list gives the Reflector one page of trimmed objects.
func (f *feed) list(ctx context.Context, o metav1.ListOptions) (runtime.Object, error) {
	if err := f.w.client.awaitTurn(ctx); err != nil {
		return nil, err
	}
	f.w.update(func() { f.beginList(&o) })
	listCtx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	deadline := time.AfterFunc(listPatience, func() { cancel(errSilent) })
	defer deadline.Stop()
	l, err := f.w.client.list(listCtx, f.kind, o, func(it item) item {
		deadline.Reset(listPatience)
		return f.reuse(it)
	})
	if err != nil {
		if ctx.Err() == nil && !expired(err) {
			f.fail("list", err)
		}
		return nil, err
	}
	page := &metainternalversion.List{ListMeta: metav1.ListMeta{ResourceVersion: string(l.version), Continue: l.next}}
	for _, it := range l.items {
		page.Items = append(page.Items, it)
	}
	return page, nil
}

// reuse keeps a later list from holding a second copy of what has not changed.
func (f *feed) reuse(it item) item {
	f.w.mu.Lock()
	defer f.w.mu.Unlock()
	if old, ok := f.store.entries[it.key]; ok && reflect.DeepEqual(old.value, it.value) {
		it.value = old.value
	}
	return it
}

func (f *feed) fail(verb string, cause error) {
	err := &requestError{verb + " " + f.kind.plural, cause}
	f.w.update(func() { f.err, f.current = err, false })
	f.w.report(err)
}

// Replace publishes a whole list at once.
func (f *feed) Replace(objects []any, version string) error {
	l := listing{items: make([]item, len(objects)), version: revision(version)}
	for i, o := range objects {
		l.items[i] = o.(item)
	}
	f.w.update(func() {
		f.store.replace(&f.w.history, l)
		f.advance(l.version)
		f.listTook, f.foundBehind, f.mayHaveLost = time.Since(f.listBegan), 0, false
		// Later lists wait for their watch to last, or a server that ends every watch at once would look current
		// between them.
		if !f.synced {
			f.synced, f.current, f.knownAt, f.err = true, true, f.listBegan, nil
		}
		if s := f.stream; s != nil {
			s.listing = false
			s.awaitSettling()
		}
		f.w.followServers()
	})
	return nil
}

// Add stores an object that a watch delivered.
func (f *feed) Add(o any) error { return f.Update(o) }

// Update stores an object that a watch delivered.
func (f *feed) Update(o any) error {
	it := o.(item)
	f.w.update(func() {
		f.noteLateness(it)
		f.store.put(&f.w.history, it, service.Change{At: time.Now()})
		f.advance(it.version)
		if it.key == apiService() {
			f.w.followServers()
		}
	})
	return nil
}

// Delete removes an object.
func (f *feed) Delete(o any) error {
	it := o.(item)
	it.value = value{}
	return f.Update(it)
}

// Resync is never called, since the Reflector has no resync period.
func (f *feed) Resync() error { return nil }

// advance notes that the store has everything up to a version. The caller holds the lock.
func (f *feed) advance(version revision) { f.position, f.delivery.last = version, time.Now() }
