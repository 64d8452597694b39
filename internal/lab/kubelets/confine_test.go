//go:build cluster

package kubelets

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"
	"time"

	"proxyhealth_exporter/internal/lab"
)

func TestClusterStopsWhenForgotten(t *testing.T) {
	cgroups := makeCgroups(t)
	forgotten := exec.Command("sleep", "150")
	must(t, forgotten.Start())
	for _, dir := range cgroups {
		moveBelow(t, dir, forgotten.Process.Pid)
	}
	if got := processesIn(t, cgroups); len(got) != len(cgroups) {
		t.Errorf("want one process in each of %d hierarchies, got %v", len(cgroups), got)
	}
	t.Cleanup(guard(t, cgroups, time.Second))

	if forgotten.Wait() == nil {
		t.Error("the process ran to its end")
	}
	lab.Eventually(t, func() error {
		for _, dir := range cgroups {
			if exists(t, dir) {
				return fmt.Errorf("%s is left", dir)
			}
		}
		return nil
	})
}

func TestClusterMayLeaveNoProcess(t *testing.T) {
	left := exec.Command("sleep", "150")
	must(t, left.Start())
	code := lab.Run(func(t lab.TB) {
		Confine(t, func(env string) {
			_, cgroups, _ := strings.Cut(env, "=")
			moveBelow(t, strings.Fields(cgroups)[0], left.Process.Pid)
		})
	})
	if code == 0 {
		t.Error("Confine did not notice the process")
	}
	if left.Wait() == nil {
		t.Error("Confine did not end the process")
	}
}
