package cluster

import (
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// churn changes a Service's slice ten times a second, until stop.
func churn(t *testing.T, c *lab.Cluster, name string) (stop func()) {
	var wg sync.WaitGroup
	done := make(chan struct{})
	wg.Go(func() {
		for i := 0; ; i++ {
			if err := c.TryApply(lab.Slice(name, inet.IPv4, i%100)); err != nil {
				t.Error(err)
			}
			select {
			case <-done:
				return
			case <-time.After(100 * time.Millisecond):
			}
		}
	})
	stop = sync.OnceFunc(func() { close(done); wg.Wait() })
	t.Cleanup(stop)
	return stop
}

func (r *rig) stays(d time.Duration, want func([]string, View) bool) {
	r.t.Helper()
	for end := time.Now().Add(d); time.Now().Before(end); time.Sleep(20 * time.Millisecond) {
		if _, v := r.Drain(); !want(nil, v) {
			r.t.Fatalf("view %+v", v)
		}
	}
}

// narrow hides the other tests' slices from the rig.
func (r *rig) narrow(service string) {
	r.inject(func(_ http.ResponseWriter, req *http.Request) bool {
		if q := req.URL.Query(); strings.HasSuffix(req.URL.Path, "/endpointslices") {
			q.Set("labelSelector", "kubernetes.io/service-name in (kubernetes,"+service+")")
			req.URL.RawQuery = q.Encode()
		}
		return false
	})
}

func failsWith(text string) func([]string, View) bool {
	return func(_ []string, v View) bool {
		return behind(nil, v) && v.Status.Err != nil && strings.Contains(v.Status.Err.Error(), text)
	}
}

func testDeaf(t *testing.T, c *lab.Cluster) {
	c.Apply(t, lab.Service("df-lost"))
	r := newRig(t, c, true)
	r.timing.quiet, r.timing.open = 2*time.Second, 5*time.Second
	r.start()
	hear := r.deafen()
	c.Apply(t, lab.Service("df"))
	_, first := r.until("", failsWith("watches deliver nothing"))
	r.cut() // new watches that open and last are no better
	r.stays(3*time.Second, func(_ []string, v View) bool {
		return behind(nil, v) && !v.BehindSince.After(first.BehindSince)
	})
	r.update(func() { delete(r.services.store.entries, named("df-lost")) }) // as if its event had been thrown away
	hear()
	got, _ := r.until("df", current)
	if len(got) != 2 || !slices.Contains(got, "df-lost listed") {
		t.Errorf("got %q, want both Services by the time that the view is current", got)
	}
}

// The watch of slices is never silent here, but falls further and further behind.
func testLate(t *testing.T, c *lab.Cluster) {
	r := newRig(t, c, true)
	r.timing.open = 5 * time.Second
	r.narrow("lt")
	r.start()
	r.set(func() { r.slowness = 700 * time.Millisecond })
	stop := churn(t, c, "lt")
	r.until("", failsWith("delivers its events late"))
	r.stays(3*time.Second, behind)
	stop()
	r.set(func() { r.slowness = 0 })
	r.until("", current)
}

// A server with nothing new may send no bookmark, so silence alone must not count.
func testIdle(t *testing.T, c *lab.Cluster) {
	r := newRig(t, c, true)
	r.timing.quiet = time.Second
	r.allowStalls()
	r.narrow("none")
	r.start()
	for tested := false; !tested; {
		r.stays(time.Second, current)
		r.update(func() { tested = !r.slices.delivery.tested.IsZero() })
	}
	if slices.ContainsFunc(r.seen()[3:], request.listsAll) || r.log() != "" {
		t.Errorf("requests %v", r.seen())
	}
}

func testBusy(t *testing.T, c *lab.Cluster) {
	r := newRig(t, c, true)
	r.timing.quiet = 5 * time.Second
	r.allowStalls()
	churn(t, c, "by")
	r.start()
	r.stays(r.timing.quiet+3*time.Second, current)
	forSlices := func(q request) bool { return strings.Contains(q.Get("labelSelector"), "headless") }
	if slices.ContainsFunc(r.seen()[3:], forSlices) {
		t.Errorf("a watch that delivers was tested: %v", r.seen())
	}
}
