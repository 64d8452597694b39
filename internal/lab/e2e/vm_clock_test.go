//go:build vm

package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/lab/vm"
	"proxyhealth_exporter/internal/node/inet"
)

// vmClockJumps runs in the guest, whose wall clock is the test's to set. A young
// mismatch is what a jump forwards would make overdue, and a jump back ageless.
func vmClockJumps(t *testing.T, c *lab.Cluster) {
	if !vm.Inside() {
		t.Fatal("refusing to set the clock of a real machine")
	}
	jump := func(d time.Duration) {
		to := unix.NsecToTimeval(time.Now().Add(d).UnixNano())
		if err := unix.Settimeofday(&to); err != nil {
			t.Fatal(err)
		}
	}
	c.Apply(t, lab.App("web", 3)...)
	proxy := c.StartProxy(t, lab.ProxyOptions{Backend: lab.NFTables})
	e := c.StartExporter(t, lab.ExporterOptions{StaleAfter: 5 * time.Minute})
	e.AwaitSynced(t)
	proxy.Freeze()
	c.Apply(t, lab.Slice("web", inet.IPv6, 0))
	awaitSum(t, e, 1, "proxyhealth_mismatches")
	changes, lag := strings.Count(e.Log(), "State changed"), 0.0
	for _, d := range []time.Duration{time.Hour, -2 * time.Hour, time.Hour} {
		jump(d)
		e.Hold(t, 3*time.Second, lab.Healthy, lab.Healthy)
		before := e.Health(t).Family(inet.IPv6).LagSeconds
		// The lag advances in steps of a few seconds.
		e.Eventually(t, func() error {
			if e.Health(t).Family(inet.IPv6).LagSeconds == before {
				return fmt.Errorf("after a jump of %v the lag stands at %v s", d, before)
			}
			return nil
		})
		now := e.Health(t).Family(inet.IPv6).LagSeconds
		if now <= lag || now > lag+60 {
			t.Errorf("after a jump of %v the lag went from %v s to %v s", d, lag, now)
		}
		lag = now
	}
	if strings.Count(e.Log(), "State changed") != changes {
		t.Error("a state changed")
	}
}
