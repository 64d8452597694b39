// Package legacy polls legacy iptables, which has no events. A checksum of the
// kernel's copy of each table says when to list it with iptables.
package legacy

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"runtime/debug"
	"slices"
	"sync"
	"time"

	"proxyhealth_exporter/internal/cow"
	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/iptsave"
	"proxyhealth_exporter/internal/ruleset"
	"proxyhealth_exporter/internal/source"
)

const (
	tick = time.Second
	// idleFactor spaces checksums by their CPU time, so that each family takes about 1% of a core.
	idleFactor = 90
	// busyFactor spaces listings by their duration.
	busyFactor = 30
	// usualGap caps both, so that a change shows within 20 s, unless reading would then take more than 1/minFactor of the time.
	usualGap  = 16 * time.Second
	minFactor = 10
	largeBlob = 4 << 20
)

// Poller keeps a snapshot of each family's nat and filter tables current.
type Poller struct {
	lister *lister
	// large is held while a large table is read, so that the families' buffers never add up.
	large  sync.Mutex
	beat   time.Duration
	notify func()
	latest inet.PerFamily[source.Latest[ruleset.Snapshot]]
}

// New returns a Poller that keeps its private xtables lock in lockDir, and calls
// notify, which must not block, when its tables or its error change. While a family
// has no tables, it looks for them only at each beat.
func New(beat time.Duration, lockDir string, notify func()) *Poller {
	return &Poller{beat: beat, lister: newLister(lockDir), notify: notify}
}

// Snapshot returns a family's tables.
func (p *Poller) Snapshot(f inet.Family) ruleset.Snapshot { return p.latest[f].Load() }

// Run polls until ctx ends. The families are apart, so that one's trouble spares the other.
func (p *Poller) Run(ctx context.Context) {
	defer p.lister.close()
	var wg sync.WaitGroup
	for _, f := range inet.Families() {
		wg.Go(func() {
			r := reader{family: f, abi: abiOf(f), lister: p.lister, large: &p.large, tables: map[string]known{}}
			for ok := true; ok; ok = source.Sleep(ctx, source.NextBeat(r.period(p.beat))) {
				before := r.snapshot
				r.poll(ctx)
				p.latest[f].Store(r.snapshot)
				if r.snapshot.Changed != before.Changed || r.snapshot.Status.Up() != before.Status.Up() || !before.Status.Tried {
					p.notify()
				}
			}
		})
	}
	wg.Wait()
}

// reader is one family's state.
type reader struct {
	family   inet.Family
	abi      abi
	lister   *lister
	large    *sync.Mutex
	tables   map[string]known
	snapshot ruleset.Snapshot
	// dropped is the drop rule's counter at the last poll.
	dropped ruleset.Count
	// No poll comes before rested. Until due, only a change of size brings one.
	rested, due time.Time
}

// known is a table and the digest that it matches. That is zero if the table
// changed while it was listed.
type known struct {
	digest digest
	table  *ruleset.Table
}

func (r *reader) period(beat time.Duration) time.Duration {
	if len(r.tables) == 0 && r.snapshot.Status.Err == nil || r.snapshot.Status.Absent() {
		return beat
	}
	return tick
}

func (r *reader) poll(ctx context.Context) {
	start := time.Now()
	if start.Before(r.rested) || start.Before(r.due) && !r.resized() {
		return
	}
	var c costs
	err := r.read(ctx, &c)
	r.snapshot.Status = r.snapshot.Status.Record(start, err)
	r.due, r.rested = start.Add(gap(c.digests, idleFactor)), start.Add(gap(c.listings, busyFactor))
	if err != nil {
		// A hung child has cost only time, and recovery should be seen soon.
		r.due, r.rested = time.Time{}, start.Add(max(minFactor*c.digests, min(minFactor*c.listings, 2*time.Since(start))))
	}
}

func gap(cost time.Duration, factor int) time.Duration {
	return max(min(time.Duration(factor)*cost, usualGap), minFactor*cost)
}

type costs struct{ digests, listings time.Duration }

func (r *reader) existing() ([]string, error) {
	names, err := r.abi.tables()
	return slices.DeleteFunc(names, func(n string) bool { return n != ruleset.NATTable && n != ruleset.FilterTable }), err
}

func (r *reader) resized() bool {
	names, err := r.existing()
	return err != nil || len(names) != len(r.tables) || slices.ContainsFunc(names, func(name string) bool {
		size, err := r.abi.extent(name)
		return err != nil || size != r.tables[name].digest.extent
	})
}

// read publishes both tables or neither.
func (r *reader) read(ctx context.Context, c *costs) error {
	names, err := r.existing()
	if err != nil && !errors.Is(err, source.ErrAbsent) {
		return err
	}
	slices.Sort(names)
	next := map[string]known{}
	var tables []*ruleset.Table
	var dropped ruleset.Count
	for _, name := range names {
		k, count, err := r.readTable(ctx, name, c)
		if err != nil {
			return fmt.Errorf("read table %s with %s: %w", name, r.abi.program, err)
		}
		if next[name], dropped = k, dropped.Plus(count); k.table != nil {
			tables = append(tables, k.table)
		}
	}

	s := &r.snapshot
	if !s.Changed.IsZero() {
		s.Dropped[r.family] = s.Dropped[r.family].Plus(dropped.Since(r.dropped))
		r.countWritten(tables)
	}
	if !slices.Equal(tables, s.Tables) || s.Changed.IsZero() {
		s.Tables, s.Changed = tables, time.Now()
	}
	r.tables, r.dropped = next, dropped
	return err
}

// readTable returns a table as it is now, and the counter of its drop rule.
func (r *reader) readTable(ctx context.Context, name string, c *costs) (k known, dropped ruleset.Count, err error) {
	size, err := r.abi.extent(name)
	if err != nil {
		return k, dropped, err
	}
	// At the first read the heap is still small, and the verdict is waiting.
	if size.bytes > largeBlob && !r.snapshot.Changed.IsZero() {
		r.large.Lock()
		defer r.large.Unlock()
		defer func(before time.Duration) {
			if c.listings > before {
				debug.FreeOSMemory() // or the listing's buffers would stay resident under the next blob
			}
		}(c.listings)
	}
	var d digest
	if c.digests += source.CPUTime(func() { d, err = r.abi.digest(name) }); err != nil {
		return k, dropped, err
	}
	dropped, d.dropped = d.dropped, ruleset.Count{}
	k, err = r.refresh(ctx, name, d, c)
	return k, dropped, err
}

func (r *reader) refresh(ctx context.Context, name string, d digest, c *costs) (known, error) {
	const bareNAT = 5 // four policies and the end marker
	old := r.tables[name]
	switch {
	case old.digest == d:
		return old, nil
	case !d.proxied && (name == ruleset.FilterTable || d.entries <= bareNAT):
		return known{digest: d}, nil // nothing in it can matter, so no child is needed
	}
	if err := r.lister.acquire(ctx); err != nil {
		return old, err
	}
	start := time.Now()
	defer func() { c.listings += time.Since(start) }()
	lines, err := r.lister.list(ctx, r.abi, name, d.bytes)
	if err != nil {
		return old, err
	}
	steady, err := r.steady(name, d)
	if err != nil {
		return old, err
	}
	listing, err := iptsave.ParseListing(lines)
	switch {
	case err != nil:
		return old, err
	case listing.Entries() != d.entries && (steady || listing.Entries() <= 1):
		return old, fmt.Errorf("the listing has %d entries, but the kernel's table has %d", listing.Entries(), d.entries)
	case !steady:
		d = digest{}
	}
	table, err := listing.Table(ruleset.TableID{Engine: ruleset.XTables, Family: r.family, Name: name}, old.table)
	return known{d, table}, err
}

// steady reports whether a table is still as d has it. For a large one the size
// has to do: kube-proxy shuffles its rules, so that one never returns to an old sum.
func (r *reader) steady(name string, d digest) (bool, error) {
	if d.bytes > largeBlob {
		size, err := r.abi.extent(name)
		return size == d.extent, err
	}
	now, err := r.abi.digest(name)
	return now.sum == d.sum, err
}

// countWritten counts the rules of kube-proxy's chains that differ from the last poll's.
func (r *reader) countWritten(tables []*ruleset.Table) {
	written := map[ruleset.TableID]uint64{}
	maps.Copy(written, r.snapshot.Written)
	for _, t := range tables {
		var before cow.Map[*ruleset.Chain]
		if old := r.tables[t.ID.Name].table; old != nil {
			before = old.Chains
		}
		cow.Diff(before, t.Chains, func(name string, _, c *ruleset.Chain) {
			if c != nil && t.ID.Role(name) != ruleset.Foreign {
				written[t.ID] += uint64(len(c.Rules))
			}
		})
	}
	r.snapshot.Written = written
}
