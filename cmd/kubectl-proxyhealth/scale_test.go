package main

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"proxyhealth_exporter/internal/lab"
)

// fleetOf adds simulated nodes, of which the first 4% are stale and the last 70% hang. The API server with its pod
// proxy is real. waiting counts the requests that hang at the moment.
func fleetOf(t *testing.T, c *cluster, nodes int) (selector string, waiting *atomic.Int64) {
	distant := func(next http.HandlerFunc) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			time.Sleep(100 * time.Millisecond)
			w.Header().Set("Connection", "close") // real nodes share no connection
			next(w, r)
		}
	}
	waiting = new(atomic.Int64)
	c.simulate(t, 20201, distant(answers(http.StatusOK, healthyNode)))
	c.simulate(t, 20202, distant(answers(http.StatusServiceUnavailable, staleNode)))
	c.simulate(t, 20203, func(w http.ResponseWriter, r *http.Request) {
		waiting.Add(1)
		defer waiting.Add(-1)
		hangs(w, r)
	})
	var creating errgroup.Group
	creating.SetLimit(16)
	for i := range nodes {
		n, port := node(fmt.Sprintf("sim-%04d", i), "6.1"), 20201
		if i < nodes*4/100 {
			port = 20202
		} else if i >= nodes*30/100 {
			port = 20203
		}
		n.Labels["pool"] = "large"
		creating.Go(func() error { return cmp.Or(c.addNode(n), c.addPod(exporterPod(n.Name, port))) })
	}
	must(t, creating.Wait())
	return "pool=large", waiting
}

func testMostNodesHang(t *testing.T, c *cluster) {
	nodes, limit := 500, 20*time.Second
	if lab.Long() { // it takes minutes to create these
		nodes, limit = 5000, time.Minute
	}
	selector, waiting := fleetOf(t, c, nodes)
	stale, healthy, hanging := nodes*4/100, nodes*26/100, nodes*70/100

	// The nodes that answer come first, so they are done by the time that many hang.
	ctx, interrupt := context.WithCancel(t.Context())
	go func() {
		for waiting.Load() < 200 && ctx.Err() == nil {
			time.Sleep(10 * time.Millisecond)
		}
		interrupt()
	}()
	r := c.pluginUntil(ctx, "status", "-l", selector)
	want := fmt.Sprintf("\n%d nodes: %d stale, %d healthy, %d not waited for.\n", nodes, stale, healthy, hanging)
	if _, summary, _ := strings.Cut(r.stdout, "\n\n"); r.code != 1 || !strings.Contains(r.stdout, want) {
		t.Errorf("after Ctrl-C, got code %d and %s%s, want %s", r.code, summary, r.stderr, want)
	}

	began := time.Now()
	r = c.plugin(t, "status", "-l", selector)
	took := time.Since(began)
	_, summary, _ := strings.Cut(r.stdout, "\n\n")
	t.Logf("took %v:\n%s", took.Round(100*time.Millisecond), summary)
	want = fmt.Sprintf("%d stale, %d without an answer, %d healthy", stale, hanging, healthy)
	if r.code != 1 || took > limit || !strings.Contains(summary, want) {
		t.Errorf("code %d after %v: %s", r.code, took, r.stderr)
	}
}
