package compare

import (
	"math"
	"time"
)

// The search for blocks runs every other program's rules, which may be many and may change each second. So it has
// a budget, in the evaluator's units of work, each of which takes about 50 ns. A small cluster never uses it up.
// A block only counts after stale-after, so finding it some seconds late costs little.
const (
	// workPerSecond is about 2% of a core. Each family has its own.
	workPerSecond = 400_000
	// firstWork is all that may come ahead of the first verdict, and mostWork all that may come ahead of a later one.
	firstWork, mostWork = 500_000, 10_000_000
)

type budget struct {
	left int
	// filled is when left was last added to.
	filled time.Time
}

// at returns the work that a pass may do.
func (b *budget) at(p *pass) int {
	switch {
	case p.Unhurried || p.Saved != nil:
		b.left = math.MaxInt / 2
	case b.filled.IsZero():
		b.left = firstWork
	default:
		b.left = min(b.left+int(max(p.At.Sub(b.filled), 0).Seconds()*workPerSecond), mostWork)
	}
	b.filled = p.At
	return b.left
}
