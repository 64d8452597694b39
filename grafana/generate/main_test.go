package main

import (
	"os"
	"strings"
	"testing"
)

func TestCommittedDashboardIsCurrent(t *testing.T) {
	committed, err := os.ReadFile("../proxyhealth.json")
	if err != nil {
		t.Fatal(err)
	}
	var generated strings.Builder
	if err := write(&generated); err != nil {
		t.Fatal(err)
	}
	if generated.String() != string(committed) {
		t.Error("grafana/proxyhealth.json is out of date; run `make generate`")
	}
}

// The SDK places panels side by side without checking that they fit.
func TestPanelsFillTheGrid(t *testing.T) {
	d, err := build()
	if err != nil {
		t.Fatal(err)
	}
	if *d.Uid != "proxyhealth" {
		t.Errorf("the uid is %q, which breaks users' links", *d.Uid)
	}
	widths := map[uint32]uint32{}
	for _, p := range d.Panels {
		if p.Panel != nil {
			widths[p.Panel.GridPos.Y] += p.Panel.GridPos.W
		}
	}
	for y, width := range widths {
		if width != 24 {
			t.Errorf("the panels at y=%d are %d wide, want 24", y, width)
		}
	}
}
