package probe

import "time"

// Passes that stay costly, as in the rollout of a Service with thousands of frontends, get cpuShare of one core once
// they have used up cpuBurst. The API's changes are dated as they arrive, so no mismatch gets younger by waiting.
const (
	cpuShare = 0.015
	cpuBurst = 100 * time.Millisecond
)

// budget counts what the passes have cost beyond their share. The zero value has the whole burst left.
type budget struct {
	used time.Duration
	at   time.Time
}

// restAfter takes in the cost of a pass, and returns how long the next must wait, which is limit at most.
func (b *budget) restAfter(at time.Time, cost, limit time.Duration) time.Duration {
	shareOf := func(d time.Duration) time.Duration { return time.Duration(cpuShare * float64(d)) }
	// What the longest rest can't make up for is forgiven, or else a long rollout would slow what follows it.
	b.used = min(max(b.used-shareOf(at.Sub(b.at)), 0)+cost, cpuBurst+shareOf(limit))
	b.at = at
	return time.Duration(float64(max(b.used-cpuBurst, 0)) / cpuShare)
}
