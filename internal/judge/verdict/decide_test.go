package verdict

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

// A mismatch that begins with a change in the API can't be older than that change, however rarely the kernel is read.
func TestMissedChangeGoesStraightToStale(t *testing.T) {
	const gap = limit / 3 // the longest that a poller rests
	for changeAt := limit; changeAt < limit+gap; changeAt++ {
		r := rand.New(rand.NewPCG(1, 0))
		api, kernel := []states{{1, 1, 1}}, []states{{1, 1, 1}}
		e := newExporter(r, time.Minute, api[0])
		e.kernel.gap, e.kernel.takes, e.api.delay, e.confirm.slowest = gap, 0, 0, 1

		var seen []State
		for tick := 1; tick < 4*limit; tick++ {
			api, kernel = append(api, api[tick-1]), append(kernel, kernel[0])
			if tick == changeAt {
				api[tick][0] = 2
			}
			if e.step(r, tick, api, kernel); tick >= changeAt {
				seen = append(seen, e.family.State())
			}
		}
		if got, want := slices.Compact(seen), []State{Healthy, Stale}; !slices.Equal(got, want) {
			t.Errorf("with a change at tick %d the states are %v, want %v", changeAt, got, want)
		}
	}
}
