package main

import (
	"cmp"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"proxyhealth_exporter/internal/lab"
)

// The nodes are simulated, and the API server with its pod proxy is real. The nodes that hang come last in its lists,
// which is the worst case.
func TestLargeFleet(t *testing.T) {
	if !lab.Long() {
		t.Skip("it takes minutes to create the nodes; set LAB_LONG")
	}
	const nodes, failing, hanging = 5000, 200, 50
	c := newCluster(t)
	distant := func(next http.HandlerFunc) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			time.Sleep(100 * time.Millisecond)
			w.Header().Set("Connection", "close") // real nodes share no connection
			next(w, r)
		}
	}
	c.simulate(t, 20001, distant(answers(http.StatusOK, healthyNode)))
	c.simulate(t, 20002, distant(answers(http.StatusServiceUnavailable, staleNode)))
	c.simulate(t, 20003, hangs)
	var creating errgroup.Group
	creating.SetLimit(16)
	for i := range nodes {
		name, kernel, port := fmt.Sprintf("sim-%04d", i), "6.1", 20001
		if i < failing {
			kernel, port = "6.8", 20002
		} else if i >= nodes-hanging {
			port = 20003
		}
		creating.Go(func() error { return cmp.Or(c.addNode(node(name, kernel)), c.addPod(exporterPod(name, port))) })
	}
	must(t, creating.Wait())

	began := time.Now()
	r := c.plugin(t, "status", "-l", "kubernetes.io/hostname!="+lab.NodeName)
	took := time.Since(began)
	_, summary, _ := strings.Cut(r.stdout, "\n\n")
	t.Logf("took %v:\n%s", took.Round(100*time.Millisecond), summary)
	if r.code != 1 || took > time.Minute || !strings.Contains(summary, "200 stale, 50 without an answer, 4750 healthy") {
		t.Errorf("code %d after %v: %s", r.code, took, r.stderr)
	}
}
