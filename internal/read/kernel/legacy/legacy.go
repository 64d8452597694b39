// Package legacy polls legacy iptables, which has no events.
//
// It copies each table in the kernel's own form, and decodes the chains that have
// changed. The iptables program runs only when someone asks for a rule's text.
//
// Each second it asks for the tables' sizes. It copies a table when that changes, and otherwise at an interval that
// follows from the cost. Tables are committed separately, so a snapshot can fall between two. The mismatch is then
// young, and clears.
package legacy

import (
	"context"
	"errors"
	"sync"
	"time"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/poll"
	"proxyhealth_exporter/internal/read/source"
)

const (
	tick = time.Second
	// deadline is far above the read of the largest table seen.
	deadline = 30 * time.Second
)

// Poller keeps a snapshot of each family's tables current.
type Poller struct {
	// MaxRest, if set before Run, limits the time between reads, however much they cost.
	MaxRest time.Duration

	lister *lister
	// large is held while a large table is read, so that the families' buffers never add up.
	large sync.Mutex
	// layouts spares each read of a changed table megabytes of garbage.
	layouts sync.Pool
	// The families are apart, so that one's trouble spares the other.
	loops inet.PerFamily[*poll.Loop[ruleset.Snapshot]]
}

// New returns a Poller that keeps its private xtables lock in lockDir, and calls
// notify, which must not block, when its tables or its error change. While a family
// has no tables, it looks for them only at each beat.
func New(beat time.Duration, lockDir string, notify func()) *Poller {
	p := &Poller{lister: newLister(lockDir), layouts: sync.Pool{New: func() any { return new(layout) }}}
	for _, f := range inet.Families() {
		r := &reader{Poller: p, conn: conn{abi: abiOf(f)}}
		p.loops[f] = poll.New(poll.Options[ruleset.Snapshot]{
			Read: r.poll, Deadline: deadline, Notify: notify,
			Changed: func(before, after ruleset.Snapshot) bool { return before.Changed != after.Changed },
			Rest: func(round poll.Round) time.Duration {
				if len(r.tables) == 0 && (round.Err == nil || errors.Is(round.Err, source.ErrAbsent)) {
					return source.NextBeat(beat)
				}
				return source.NextBeat(tick)
			},
		})
	}
	return p
}

// Read reads a family's tables once, in the calling thread's network namespace.
func Read(f inet.Family) ([]*ruleset.Table, error) {
	r := &reader{Poller: New(tick, "", nil), conn: conn{abi: abiOf(f)}}
	defer r.conn.close()
	s, err := r.read(ruleset.Snapshot{})
	return s.Tables, err
}

// Snapshot returns a family's tables.
func (p *Poller) Snapshot(f inet.Family) ruleset.Snapshot {
	latest := p.loops[f].Latest()
	latest.Value.Status = latest.Status
	return latest.Value
}

// Run polls until ctx ends.
func (p *Poller) Run(ctx context.Context) {
	defer p.lister.close()
	var wg sync.WaitGroup
	for _, loop := range p.loops {
		wg.Go(func() { loop.Run(ctx) })
	}
	wg.Wait()
}
