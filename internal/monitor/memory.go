package monitor

import (
	"os"
	"runtime/debug"
)

// gcPercent trades a little CPU for memory. The heap is mostly long-lived rules
// and the steady state makes little garbage, so Go's default would only double it.
const gcPercent = 25

// TuneMemory sets the garbage collector's target, unless GOGC does.
func TuneMemory() {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(gcPercent)
	}
}
