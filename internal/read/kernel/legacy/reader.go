package legacy

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/cow"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/poll"
	"proxyhealth_exporter/internal/read/source"
)

const (
	// restFactor spaces reads by their CPU time, so that each family takes 0.4% of a core until usualGap is reached.
	restFactor = 250
	// usualGap lets a change show within 5 s, unless reading would then take more than 1/minFactor of the time.
	usualGap  = 3500 * time.Millisecond
	minFactor = 30
	// After a read that found no change, a family takes about 1% of a core, unless a change would then hide for over quietGap.
	quietFactor = 100
	quietGap    = 17 * time.Second
	largeBlob   = 4 << 20
)

// reader is one family's state.
type reader struct {
	*Poller
	conn   conn
	tables map[string]known
	// dropped is the drop rule's counter at the last poll.
	dropped ruleset.Count
	// No read comes before rested. Until due, only a change of size brings one.
	rested, due time.Time
}

// known is a table and the digest that it matches. The table is nil if nothing in it matters.
type known struct {
	digest digest
	table  *ruleset.Table
}

func (r *reader) poll(_ context.Context, last ruleset.Snapshot) (s ruleset.Snapshot, err error) {
	defer r.conn.close()
	start := time.Now()
	if start.Before(r.rested) || start.Before(r.due) && !r.resized() {
		return last, poll.ErrSkipped
	}
	cost := source.CPUTime(func() { s, err = r.read(last) })
	changed := s.Changed != last.Changed || err != nil
	gap := gapAfter(cost, changed)
	if r.MaxRest > 0 {
		gap = min(gap, r.MaxRest-tick) // the read starts at the tick that follows
	}
	// A first change is read at once, and those that keep coming at the usual pace.
	if r.due, r.rested = start.Add(gap), start; changed {
		r.rested = r.due
	}
	return s, err
}

// gapAfter returns the time from one read to the next, if no table changes size meanwhile.
func gapAfter(cost time.Duration, changed bool) time.Duration {
	gap := poll.ByCost(cost, restFactor, minFactor*cost, usualGap)
	if changed {
		return gap
	}
	return max(gap, min(quietFactor*cost, quietGap))
}

func (r *reader) resized() bool {
	names, err := r.conn.tables()
	return err != nil || len(names) != len(r.tables) || slices.ContainsFunc(names, func(name string) bool {
		size, err := r.conn.extent(name)
		return err != nil || size != r.tables[name].digest.extent
	})
}

// read gives every table or none.
func (r *reader) read(s ruleset.Snapshot) (ruleset.Snapshot, error) {
	names, err := r.conn.tables()
	if err != nil && !errors.Is(err, source.ErrAbsent) {
		return s, err
	}
	slices.Sort(names)
	first, next := s.Changed.IsZero(), map[string]known{}
	var tables []*ruleset.Table
	var dropped ruleset.Count
	for _, name := range names {
		k, count, err := r.readTable(name)
		if err != nil {
			return s, fmt.Errorf("read the legacy %v table %s: %w", r.conn.family, name, err)
		}
		if next[name], dropped = k, dropped.Plus(count); k.table != nil {
			tables = append(tables, k.table)
		}
	}

	if !first {
		s.Dropped[r.conn.family] = s.Dropped[r.conn.family].Plus(dropped.Since(r.dropped))
		s.Written = r.countWritten(s.Written, tables)
	}
	if first || !slices.Equal(tables, s.Tables) {
		s.Tables, s.Changed = tables, time.Now()
	}
	r.tables, r.dropped = next, dropped
	return s, err
}

// readTable returns a table as it is now, and the counter of its drop rule.
func (r *reader) readTable(name string) (k known, dropped ruleset.Count, err error) {
	old := r.tables[name]
	// At the first read the heap is still small, and the verdict is waiting.
	if old.digest.Bytes > largeBlob {
		r.large.Lock()
		defer r.large.Unlock()
	}
	err = r.conn.withBlob(name, func(b blob) (err error) {
		switch k.digest, dropped, err = b.digest(); {
		case err != nil || !k.digest.matters:
			return err
		case k.digest == old.digest:
			k.table = old.table
			return nil
		}
		l := r.layouts.Get().(*layout)
		defer func() { l.forgetBlob(); r.layouts.Put(l) }()
		if err = l.divide(&b, old.table); err == nil {
			id := ruleset.TableID{Engine: ruleset.XTables, Family: b.family, Name: name}
			k.table = dataplane.Assemble(id, l.byName(), old.table)
		}
		return err
	})
	return k, dropped, err
}

// countWritten adds the rules of kube-proxy's chains that differ from the last poll's.
func (r *reader) countWritten(before map[ruleset.TableID]uint64, tables []*ruleset.Table) map[ruleset.TableID]uint64 {
	written := map[ruleset.TableID]uint64{}
	maps.Copy(written, before)
	for _, t := range tables {
		var chains cow.Map[*ruleset.Chain]
		if old := r.tables[t.ID.Name].table; old != nil {
			chains = old.Chains
		}
		cow.Diff(chains, t.Chains, func(name string, _, c *ruleset.Chain) {
			if c != nil && dataplane.RoleOf(t.ID, name) != dataplane.Foreign {
				written[t.ID] += uint64(len(c.Rules))
			}
		})
	}
	return written
}
