package legacy

import (
	"testing"
	"time"
)

func TestGapAfter(t *testing.T) {
	const ms = time.Millisecond
	for _, c := range []struct{ cost, afterChange, afterNone time.Duration }{
		{4 * ms, time.Second, time.Second},
		{20 * ms, 3500 * ms, 3500 * ms},
		{100 * ms, 3500 * ms, 10 * time.Second},
		{400 * ms, 12 * time.Second, 17 * time.Second},
		{2 * time.Second, time.Minute, time.Minute},
	} {
		if busy, quiet := gapAfter(c.cost, true), gapAfter(c.cost, false); busy != c.afterChange || quiet != c.afterNone {
			t.Errorf("a read of %v: got %v and %v, want %v and %v", c.cost, busy, quiet, c.afterChange, c.afterNone)
		}
	}
}
