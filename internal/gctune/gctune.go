// Package gctune keeps the garbage collector from doubling a heap that is mostly long-lived rules.
//
// Go collects when the heap has grown by a fixed share, so by default 40 MiB of rules would take 80 MiB on every node.
// After each collection this package sets that share anew, to allow about 6 MiB of garbage, or a tenth of a large heap.
package gctune

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
)

const (
	// gcHeadroom is about how much garbage may pile up. The heap is mostly
	// long-lived rules, so Go's default of doubling it would only waste memory.
	gcHeadroom = 6 << 20
	// The lower bound keeps collections cheap in a very large cluster.
	minGCPercent, maxGCPercent = 10, 100
)

// Start sets the garbage collector's target after each collection, unless GOGC does.
func Start() {
	if os.Getenv("GOGC") == "" {
		retune(struct{}{})
	}
}

func retune(struct{}) {
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(live)
	debug.SetGCPercent(int(min(max(100*gcHeadroom/(live[0].Value.Uint64()+1), minGCPercent), maxGCPercent)))
	// The next collection finds this object unreachable. A smaller one could share its fate with a neighbour.
	runtime.AddCleanup(new([32]byte), retune, struct{}{})
}
