package e2e

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// only returns a guard that allows each family these states and no other.
func only(states ...lab.State) func(lab.Health) error {
	return func(h lab.Health) error {
		for _, f := range inet.Families() {
			if !slices.Contains(states, h.Family(f).State) {
				return fmt.Errorf("want only %v, got %s", states, h.Body)
			}
		}
		return nil
	}
}

// failing reports whether a family makes /healthz answer 503.
func failing(h lab.FamilyHealth) bool { return h.State == lab.Stale || h.State == lab.Unknown }

// awaitSum waits until the series with a name and labels exist, and add up to want.
func awaitSum(t *testing.T, e *lab.Exporter, want int, name string, labels ...string) {
	t.Helper()
	e.Eventually(t, func() error { return e.Metrics(t).Want(float64(want), name, labels...) })
}

// awaitSource waits until a source is up (1) or down (0) in each family.
func awaitSource(t *testing.T, e *lab.Exporter, source string, v4, v6 float64) {
	t.Helper()
	e.Eventually(t, func() error {
		m := e.Metrics(t)
		return errors.Join(
			m.Want(v4, "proxyhealth_source_up", "source", source, "ip_family", "IPv4"),
			m.Want(v6, "proxyhealth_source_up", "source", source, "ip_family", "IPv6"))
	})
}

// inFamilies runs a test in IPv4 and IPv6 by turns, or in both in a long run.
func inFamilies(t *testing.T, turn int, name string, test func(*testing.T, inet.Family)) {
	for _, f := range inet.Families() {
		if lab.Long() || int(f) == turn%2 {
			t.Run(name+"/"+f.String(), func(t *testing.T) { test(t, f) })
		}
	}
}

// awaitFault waits until f is stale for a reason and no other, while the other family is healthy.
func (g group) awaitFault(t *testing.T, f inet.Family, reason string) {
	t.Helper()
	g.await(t, func(n *node) error {
		h := n.exporter.Health(t)
		if h.Family(f).State != lab.Stale || !slices.Equal(h.Family(f).Reasons, []string{reason}) ||
			h.Family(f.Other()).State != lab.Healthy {
			return fmt.Errorf("want %v alone stale, with %s alone, got %s", f, reason, h.Body)
		}
		m := n.exporter.Metrics(t)
		if m.Sum(t, "proxyhealth_mismatches_overdue", "ip_family", f.String(), "reason", reason) == 0 {
			return fmt.Errorf("no %s is overdue:\n%v", reason, m.Select("proxyhealth_mismatches_overdue"))
		}
		return m.Want(0, "proxyhealth_mismatches", "ip_family", f.Other().String())
	})
}

// failWrites fails a family's writes on every node, until the returned function is called.
func (g group) failWrites(t *testing.T, f inet.Family) (allow func()) {
	for _, n := range g {
		n.proxy.FailWrites(t, f)
	}
	return func() {
		for _, n := range g {
			n.proxy.AllowWrites(t, f)
		}
	}
}

// save returns a function that puts a family's rules back as they are now.
func (g group) save(t *testing.T, f inet.Family) (restore func()) {
	var dumps []string
	for _, n := range g {
		dumps = append(dumps, n.rules(t, f))
	}
	return func() {
		for i, n := range g {
			n.load(t, n.backend, f, dumps[i])
		}
	}
}

// awaitWarning waits until the nodes are clean, and f has this warning and no
// family any other. An empty reason means no warning at all.
func (g group) awaitWarning(t *testing.T, f inet.Family, reason string) {
	t.Helper()
	g.await(t, func(n *node) error {
		warnings, wanted := n.exporter.Metrics(t).Select("proxyhealth_warnings"), 0.0
		if reason != "" {
			wanted = warnings.Sum(t, "proxyhealth_warnings", "ip_family", f.String(), "reason", reason)
		}
		if wanted == 0 && reason != "" || warnings.Sum(t, "proxyhealth_warnings") != wanted {
			return fmt.Errorf("want only the %v warning %q, got:\n%v", f, reason, warnings)
		}
		return clean(t)(n)
	})
}

// shortStaleAfter is for tests that wait for many blocks, and blockDelay is how long one then takes to show.
const (
	shortStaleAfter = 2 * time.Second
	blockDelay      = shortStaleAfter + 1500*time.Millisecond
)

// nothingFound passes when a node has no mismatch of any age, no block and no warning.
func nothingFound(t *testing.T) func(*node) error {
	return func(n *node) error {
		m := n.exporter.Metrics(t)
		return errors.Join(
			m.Want(0, "proxyhealth_mismatches"),
			m.Want(0, "proxyhealth_blocked_frontends"),
			m.Want(0, "proxyhealth_warnings"))
	}
}

// allClear passes when nothing is found, and both families are healthy.
func allClear(t *testing.T) func(*node) error {
	return func(n *node) error {
		return errors.Join(n.exporter.Health(t).Is(lab.Healthy, lab.Healthy), nothingFound(t)(n))
	}
}
