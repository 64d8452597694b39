package probe

import (
	"testing"
	"time"
)

func TestOnlyPassesThatStayCostlyAreSlowed(t *testing.T) {
	const limit = 3 * time.Second
	var b budget
	now := time.Now()
	// run makes passes of one cost for a minute, as often as it may, and returns the first and the last rest.
	run := func(cost, every time.Duration) (first, last time.Duration) {
		first = b.restAfter(now, cost, limit)
		for end := now.Add(time.Minute); now.Before(end); {
			now = now.Add(max(last, every))
			last = b.restAfter(now, cost, limit)
		}
		return first.Round(time.Millisecond), last.Round(time.Millisecond)
	}
	if first, last := run(10*time.Millisecond, time.Second); first != 0 || last != 0 {
		t.Errorf("1%% of a core: rests of %v and %v", first, last)
	}
	if first, last := run(30*time.Millisecond, 300*time.Millisecond); first != 0 || last != 2*time.Second {
		t.Errorf("10%% of a core: rests of %v and %v", first, last)
	}
	if _, last := run(time.Second, time.Second); last != limit {
		t.Errorf("a whole core: a rest of %v", last)
	}
	if now = now.Add(limit + time.Second); b.restAfter(now, 10*time.Millisecond, limit) != 0 {
		t.Error("a pass after the costly ones must wait")
	}
}
