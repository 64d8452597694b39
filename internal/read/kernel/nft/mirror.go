// Package nft mirrors nf_tables, which holds the rules of the nftables and
// iptables-nft backends: one dump, and from then on the kernel's events.
//
// It subscribes first, and then reads the chains one by one. A chain that a commit touches meanwhile is read again, and
// a snapshot is published only when every chain is exact at one generation. So a dump ends however busy the node is. A
// gap in the generations, or an overflow of the queue, brings a new dump. An event doesn't always say where its rule
// was inserted, and that chain is then read again too.
//
// Expressions are decoded with google/nftables, but one at a time, because its own readers drop what they don't know.
//
// The running exporter keeps kube-proxy's chains, every base chain, and what those reach by jumps that don't pick
// single pods or clients. That keeps a policy engine's 100,000 rules out of memory. The trace command reads the rest on
// demand.
package nft

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kernel/nfnl"
	"proxyhealth_exporter/internal/read/source"
)

const (
	// defaultQueue holds several partial syncs of 5,000 Services in iptables mode.
	defaultQueue = 16 << 20
	// restFactor keeps dumps to a fifth of the time at most.
	restFactor    = 4
	maxRereadRest = 500 * time.Millisecond
	minRest       = 100 * time.Millisecond
	retryEvery    = 2 * time.Second
	// Asking a kernel that lacks nf_tables makes it run modprobe, so ask rarely.
	absentRetryEvery = time.Minute
)

// Mirror keeps a snapshot of nf_tables current.
type Mirror struct {
	logger *slog.Logger
	notify func()
	queue  int
	beat   time.Duration
	latest source.Latest[published]

	// These belong to Run.
	snapshot ruleset.Snapshot
	tally    tally
	commits  commitLog
	dumped   time.Time
	dumpCost time.Duration
}

// published is a snapshot and the commits that led to it.
type published struct {
	snapshot ruleset.Snapshot
	commits  []ruleset.Commit
}

// New returns a Mirror that calls notify, which must not block, when its tables
// or its error change. While idle it proves at each beat that it is current.
func New(beat time.Duration, logger *slog.Logger, notify func()) *Mirror {
	return &Mirror{beat: beat, logger: logger, notify: notify, queue: defaultQueue}
}

// Snapshot returns the latest whole generation, which is one for both families.
func (m *Mirror) Snapshot(inet.Family) ruleset.Snapshot { return m.latest.Load().snapshot }

// Latest returns the snapshot together with the last commits that led to it, oldest first.
func (m *Mirror) Latest() (ruleset.Snapshot, []ruleset.Commit) {
	p := m.latest.Load()
	return p.snapshot, p.commits
}

// Run follows the kernel until ctx ends.
func (m *Mirror) Run(ctx context.Context) {
	for {
		start := time.Now()
		err := m.follow(ctx)
		if ctx.Err() != nil {
			return
		}
		if m.dumped.Before(start) { // the dump itself failed
			m.dumped, m.dumpCost = time.Now(), time.Since(start)
		}
		rest := max(time.Until(m.dumped.Add(restFactor*m.dumpCost)), minRest)
		if errors.Is(err, errOutOfStep) {
			// A full sync of a large cluster does this. The snapshot just ages until the next dump.
			m.logger.Debug("Reading nf_tables afresh", "cause", err)
			m.snapshot.Status.Errors++
		} else {
			m.snapshot.Status = m.snapshot.Status.Record(start, err)
			if rest = max(rest, retryEvery); m.snapshot.Status.Absent() {
				rest = absentRetryEvery
			}
		}
		m.latest.Store(published{m.snapshot, m.latest.Load().commits})
		m.commits.lost(m.snapshot.Tables)
		m.notify()
		if !source.Sleep(ctx, rest) {
			return
		}
	}
}

// follow dumps, then applies events for as long as it can.
func (m *Mirror) follow(ctx context.Context) error {
	start := time.Now()
	c, err := connect(ctx, &m.tally, m.snapshot.Tables, m.queue)
	if err != nil {
		return err
	}
	defer c.close()
	c.commits = &m.commits
	at, err := c.dump()
	if err != nil {
		return err
	}
	m.dumped, m.dumpCost = time.Now(), time.Since(start)
	m.snapshot.Status = m.snapshot.Status.Record(start, nil)
	for {
		m.publish(c, at)
		if err := c.await(source.NextBeat(m.beat)); err != nil {
			return err
		}
		began := time.Now()
		rereading := c.unreadCount() > 0
		if at, err = c.refresh(); err != nil {
			return err
		}
		// Another program may keep inserting into a long chain.
		if rereading && !source.Sleep(ctx, min(restFactor*time.Since(began), maxRereadRest)) {
			return ctx.Err()
		}
	}
}

func (m *Mirror) publish(c *connection, at time.Time) {
	tables := c.freeze()
	changed := !slices.Equal(tables, m.snapshot.Tables) || m.snapshot.Changed.IsZero()
	if changed {
		m.snapshot.Tables, m.snapshot.Changed = tables, time.Now()
	}
	m.snapshot.Status.AsOf = at
	m.snapshot.Written, m.snapshot.Dropped = m.tally.written, m.tally.dropped
	m.latest.Store(published{m.snapshot, m.commits.done})
	if changed {
		m.notify()
	}
}

// connection is the sockets and the copy that they keep up.
type connection struct {
	state
	events, queries *nfnl.Conn
	short, long     inet.PerFamily[*nfnl.Conn]
	// observe sees each event, and each entry of the lists of tables, chains and sets.
	observe func(nfnl.Message)
}

func (c *connection) lane(f inet.Family) lane { return lane{c.short[f], c.long[f]} }

func (c *connection) sockets() []**nfnl.Conn {
	all := []**nfnl.Conn{&c.events, &c.queries}
	for _, f := range inet.Families() {
		all = append(all, &c.short[f], &c.long[f])
	}
	return all
}

func connect(ctx context.Context, tally *tally, previous []*ruleset.Table, queue int) (_ *connection, err error) {
	c := &connection{state: state{tables: map[ruleset.TableID]*table{}, previous: previous, tally: tally}}
	c.observe = func(nfnl.Message) {}
	defer func() {
		if err != nil {
			c.close()
		}
	}()
	for _, conn := range c.sockets() {
		if *conn, err = nfnl.Dial(ctx); err != nil {
			return nil, err
		}
	}
	for _, conn := range c.short {
		conn.ExpectShortAnswers()
	}
	if _, err = c.kernelGeneration(); err != nil {
		return nil, err
	}
	for _, f := range inet.Families() {
		if err = tally.poll(c.queries, f, true); err != nil {
			return nil, fmt.Errorf("read rule counters: %w", err)
		}
	}
	if err = c.events.Subscribe(unix.NFNLGRP_NFTABLES, queue); err != nil {
		return nil, fmt.Errorf("subscribe to nf_tables events: %w", err)
	}
	if c.generation, err = c.kernelGeneration(); err != nil {
		return nil, err
	}
	return c, nil
}

func (c *connection) close() {
	for _, conn := range c.sockets() {
		if *conn != nil {
			(*conn).Close()
		}
	}
}

func (c *connection) dump() (time.Time, error) {
	if err := c.list(); err != nil {
		return time.Time{}, err
	}
	defer func() { c.previous = nil }()
	return c.catchUp()
}

// receive applies one datagram of events, and reports whether one came in time.
func (c *connection) receive(deadline time.Time) (bool, error) {
	err := c.events.SetEventDeadline(deadline)
	if err == nil {
		err = c.events.Events(func(m nfnl.Message) error {
			c.observe(m)
			return c.event(m)
		})
	}
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		return false, nil
	case errors.Is(err, unix.ENOBUFS):
		return false, fmt.Errorf("%w: the event queue overflowed", errOutOfStep)
	case err != nil && !errors.Is(err, errOutOfStep):
		return false, fmt.Errorf("receive nf_tables events: %w", err)
	}
	return err == nil, err
}

// await returns when a commit has come in, or it is time to check that none was missed.
func (c *connection) await(limit time.Duration) error {
	next, deadline := c.generation+1, time.Now().Add(limit)
	for !c.reached(next) {
		got, err := c.receive(deadline)
		if !got {
			return err
		}
	}
	return nil
}

// refresh brings the copy and the counters up to now.
func (c *connection) refresh() (time.Time, error) {
	at := time.Now()
	for _, f := range inet.Families() {
		if t := c.tables[filterTable(f)]; t != nil && t.chains.Get(dataplane.ForwardChain) != nil {
			if err := c.tally.poll(c.queries, f, false); err != nil {
				return at, fmt.Errorf("read rule counters: %w", err)
			}
		}
	}
	if err := c.dropOrphans(); err != nil {
		return at, err
	}
	if _, err := c.settle(); err != nil || c.unreadCount() == 0 {
		return at, err
	}
	_, err := c.catchUp()
	return at, err
}

// dropOrphans forgets tables that went with their owner's socket, for which the kernel sends no event.
func (c *connection) dropOrphans() error {
	for id, t := range c.tables {
		if !t.owned {
			continue
		}
		name := nfnl.Attrs{}.AppendString(attrTable, id.Name)
		err := c.queries.Get(request(unix.NFT_MSG_GETTABLE, protoOfTable(id), name), func(nfnl.Message) error { return nil })
		if errors.Is(err, unix.ENOENT) {
			delete(c.tables, id)
			c.last = nil
		} else if err != nil {
			return fmt.Errorf("look up nf_tables table %q: %w", id.Name, err)
		}
	}
	return nil
}

// freeze returns the tables that hold anything mirrored, in a fixed order.
func (s *state) freeze() []*ruleset.Table {
	var tables []*ruleset.Table
	for _, t := range s.tables {
		if t.chains.Len() > 0 {
			tables = append(tables, t.freeze())
		}
	}
	slices.SortFunc(tables, func(a, b *ruleset.Table) int {
		return cmp.Or(cmp.Compare(a.ID.Name, b.ID.Name), cmp.Compare(protoOfTable(a.ID), protoOfTable(b.ID)))
	})
	return tables
}
