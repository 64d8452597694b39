package cluster

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

func named(name string) service.Name { return service.Name{Namespace: "default", Name: name} }

func (r *rig) refutes(name service.Name, want string) {
	r.t.Helper()
	if err := r.Confirm(r.t.Context(), name); err == nil || !strings.Contains(err.Error(), want) {
		r.t.Fatalf("Confirm gave %v, want an error with %q", err, want)
	}
}

func testConfirmBehind(t *testing.T, c *lab.Cluster) {
	c.Apply(t, lab.App("cb", 1)...)
	r := newRig(t, c, true).start()
	r.must(r.Confirm(t.Context(), named("cb")))
	r.must(r.Confirm(t.Context(), named("never-existed")))

	// A short delay is waited for, and the change is queued by the time Confirm returns.
	time.AfterFunc(r.timing.confirmGap+200*time.Millisecond, r.deafen())
	c.Apply(t, lab.Slice("cb", inet.IPv4, 1, 2))
	r.must(r.Confirm(t.Context(), named("cb")))
	changes, _ := r.Drain()
	same(t, []string{"cb IPv4=2"}, describe("cb", changes))

	for _, tc := range []struct {
		change    func()
		err, want string
	}{
		{func() { c.Apply(t, lab.Slice("cb", inet.IPv6, 1, 2, 3)) }, "has not delivered version", "cb IPv6=3"},
		{func() { c.Delete(t, lab.Slice("cb", inet.IPv4)) }, "removal of default/cb-ipv4", "cb IPv4=2 deleted"},
		{func() { c.Delete(t, lab.Service("cb")) }, "removal of default/cb", "cb deleted"},
	} {
		connections, hear := r.relay.Connections(), r.deafen()
		tc.change()
		r.refutes(named("cb"), tc.err)
		if _, v := r.Drain(); current(nil, v) {
			t.Errorf("still current after %q", tc.err)
		}
		hear()
		r.expect("cb", tc.want)
		r.must(r.Confirm(t.Context(), named("cb")))
		if r.relay.Connections() == connections {
			t.Error("the watches kept their connection")
		}
	}
}

func testConfirmBusy(t *testing.T, c *lab.Cluster) {
	c.Apply(t, lab.App("cz", 1)...)
	r := newRig(t, c, true).start()
	var (
		wg   sync.WaitGroup
		stop atomic.Bool
	)
	defer wg.Wait()
	defer stop.Store(true)
	wg.Go(func() {
		for i := 0; !stop.Load(); i++ {
			v6 := lab.Slice("cz", inet.IPv6, i)
			if err := cmp.Or(c.TryApply(lab.Slice("cz", inet.IPv4, i), v6), c.TryDelete(v6)); err != nil {
				t.Error(err)
			}
			time.Sleep(20 * time.Millisecond)
		}
	})
	began := time.Now()
	for range 6 {
		r.must(r.Confirm(t.Context(), named("cz")))
	}
	if took := time.Since(began); took < 3*r.timing.confirmGap {
		t.Errorf("six confirmations in %v", took)
	}
}

// Resuming can't bring back an event that a later one has overtaken.
func testConfirmLost(t *testing.T, c *lab.Cluster) {
	c.Apply(t, lab.App("cl", 1)...)
	r := newRig(t, c, true).start()
	r.mu.Lock()
	delete(r.slices.store.entries, named("cl-ipv6"))
	r.mu.Unlock()
	for range 2 {
		r.until("", current)
		r.refutes(named("cl"), "default/cl-ipv6")
	}
	r.expect("cl", "cl IPv6=1 listed")
	r.must(r.Confirm(t.Context(), named("cl")))
}

func testConfirmUnnamed(t *testing.T, c *lab.Cluster) {
	r := newRig(t, c, true)
	r.timing.open = 8 * time.Second
	r.allowStalls()
	r.start()
	r.deafen()
	c.Apply(t, lab.Service("cu"))
	time.Sleep(500 * time.Millisecond)
	r.set(func() { r.deaf = nil }) // the old watch stays stuck
	r.must(r.Confirm(t.Context(), service.Name{}))
	changes, v := r.Drain()
	same(t, []string{"cu"}, describe("cu", changes))
	if !current(nil, v) || len(r.seen()) != 6 || slices.ContainsFunc(r.seen()[3:], request.listsAll) {
		t.Errorf("view %+v after %v", v, r.seen())
	}

	r.deafen()
	r.refutes(service.Name{}, "watches deliver nothing")
}

func testConfirmRefused(t *testing.T, c *lab.Cluster) {
	r := newRig(t, c, true)
	r.timing.confirm = 4 * time.Second
	r.start()
	for want, answer := range map[string]func(http.ResponseWriter, *http.Request){
		"403 Forbidden":          func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusForbidden) },
		"did not answer in time": func(_ http.ResponseWriter, req *http.Request) { <-req.Context().Done() },
		"not in the API's":       func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "<html>") },
	} {
		r.inject(func(w http.ResponseWriter, req *http.Request) bool {
			list := !req.URL.Query().Has("watch")
			if list {
				answer(w, req)
			}
			return list
		})
		r.refutes(named("any"), want)
		r.until("", current)
	}
}

func testConfirmPaused(t *testing.T, c *lab.Cluster) {
	r := newRig(t, c, true).start()
	r.inject(pauseWith(http.StatusServiceUnavailable, "3"))
	r.refutes(named("any"), "503")
	r.inject(nil)
	refused := r.seen()
	r.must(r.Confirm(t.Context(), named("any")))
	later := r.seen()[len(refused):]
	if len(later) != 2 || later[0].at.Sub(refused[3].at) < 3*time.Second {
		t.Errorf("want only two lists, three seconds later: %v, then %v", refused, later)
	}
}

func TestAuditSeesARestoredEtcd(t *testing.T) {
	f := newFeed(nil, serviceKind())
	f.synced = true
	name := named("web")
	f.store.entries[name] = entry{value: value{service: &service.Service{Name: name}}, version: "1000"}
	for _, listed := range []map[service.Name]revision{{name: "900"}, {}} {
		a := audit{feed: f, owner: name, listed: listed, listVersion: "950"}
		if a.begin(); a.check() == nil {
			t.Errorf("version 1000 passed against %v", listed)
		}
	}
}
