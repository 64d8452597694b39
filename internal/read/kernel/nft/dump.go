package nft

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/cow"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kernel/nfnl"
	"proxyhealth_exporter/internal/read/source"
)

const (
	// A round of reads is short, so that events don't pile up behind it.
	roundLength = 50 * time.Millisecond
	// maxSetbacks bounds how often commits may undo a read's progress.
	maxSetbacks = 50
	// eventWait is how long the events of a commit that is known to have happened may take.
	eventWait = 10 * time.Second
)

var errTooBusy = errors.New("the rules change faster than they can be read")

// request accepts an interrupted dump. Any commit interrupts one, while settle learns from the events what it spoilt.
func request(typ int, family uint8, attrs nfnl.Attrs) nfnl.Request {
	return nfnl.Request{
		Subsystem: unix.NFNL_SUBSYS_NFTABLES, Type: uint8(typ), Family: family, Attrs: attrs, FollowsEvents: true,
	}
}

func (c *connection) kernelGeneration() (generation uint32, err error) {
	err = c.queries.Get(request(unix.NFT_MSG_GETGEN, unix.NFPROTO_UNSPEC, nil), func(m nfnl.Message) error {
		generation = uint32(m.Attrs.Find(unix.NFTA_GEN_ID).Uint())
		return nil
	})
	switch {
	case errors.Is(err, unix.EINVAL), errors.Is(err, unix.EOPNOTSUPP):
		return 0, fmt.Errorf("nf_tables: %w", source.ErrAbsent)
	case err != nil:
		return 0, fmt.Errorf("read the nf_tables generation: %w", err)
	}
	return generation, nil
}

// settle applies events until the copy has every commit made so far, and
// returns a time at which that was so. Whatever was read before the call and is
// not unread after it is then exact.
func (c *connection) settle() (time.Time, error) {
	at := time.Now()
	generation, err := c.kernelGeneration()
	if err != nil {
		return at, err
	}
	for !c.reached(generation) {
		got, err := c.receive(time.Now().Add(eventWait))
		if err != nil {
			return at, err
		}
		if !got {
			return at, fmt.Errorf("%w: no events for generation %d", errOutOfStep, generation)
		}
	}
	for _, t := range c.tables {
		t.unsettled = reset(t.unsettled)
	}
	return at, nil
}

// list learns the tables, chains and sets. The kernel resumes a long list by
// position, so a deletion meanwhile can hide an entry; additions come as events.
func (c *connection) list() error {
	for range maxSetbacks {
		c.deletions = 0
		if err := c.listAll(unix.NFT_MSG_GETTABLE); err != nil {
			return fmt.Errorf("list nf_tables tables: %w", err)
		}
		if err := c.listAll(unix.NFT_MSG_GETCHAIN); err != nil {
			return fmt.Errorf("list nf_tables chains: %w", err)
		}
		if err := c.listAll(unix.NFT_MSG_GETSET); err != nil {
			return fmt.Errorf("list nf_tables sets: %w", err)
		}
		if _, err := c.settle(); err != nil || c.deletions == 0 {
			return err
		}
	}
	return errTooBusy
}

// listAll asks for one family at a time, since the kernel's work grows with the square of a list's length.
func (c *connection) listAll(typ int) error {
	for _, family := range slices.Sorted(maps.Keys(savedFamilies())) {
		err := c.queries.Dump(request(typ, family, nil), func(m nfnl.Message) error {
			c.observe(m)
			return c.apply(m, false)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *connection) unreadCount() (n int) {
	for _, t := range c.tables {
		n += len(t.unread)
	}
	return n
}

// catchUp reads what is unread, and again what changed meanwhile, until the
// copy is one whole generation. It returns a time at which that was current.
// Reading chain by chain is faster than a table dump, and a commit then spoils
// only the chains that it touched.
func (c *connection) catchUp() (time.Time, error) {
	for setbacks := 0; setbacks < maxSetbacks; {
		if err := c.readRound(); err != nil {
			return time.Time{}, err
		}
		left := c.unreadCount()
		at, err := c.settle()
		switch now := c.unreadCount(); {
		case err != nil || now == 0:
			return at, err
		case left == 0:
			setbacks++
		}
	}
	return time.Time{}, errTooBusy
}

// lane is the sockets that read one family's tables. A rule's anonymous sets are
// read while its chain is, so each use takes the socket that the other leaves.
type lane struct {
	// short is for the many chains of single Services, and long for the few others.
	short, long dumper
}

// dumper answers requests for rules and elements: a socket, or a saved ruleset.
type dumper interface {
	Dump(nfnl.Request, func(nfnl.Message) error) error
}

// readRound reads the families side by side. Their tables share nothing.
func (c *connection) readRound() error {
	defer c.seal()
	end := time.Now().Add(roundLength)
	var g errgroup.Group
	for _, f := range inet.Families() {
		g.Go(func() error {
			for id, t := range c.tables {
				if id.Family != f {
					continue
				}
				if err := c.lane(f).read(t, end); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return g.Wait()
}

// read reads what is unread in a table, until a time.
func (l lane) read(t *table, end time.Time) error {
	for o := range t.unread {
		read := l.readChain
		if o.isSet {
			read = l.readSet
		}
		delete(t.unread, o)
		t.unsettled[o] = true
		// What has just been deleted is absent; its event follows.
		if err := read(t, o.name); err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("read %q in nf_tables table %q: %w", o.name, t.id.Name, err)
		}
		if time.Now().After(end) {
			return nil
		}
	}
	t.unread = maybeShrink(t.unread)
	return nil
}

// maybeShrink lets go of the room that a whole table's names took.
func maybeShrink(m map[object]bool) map[object]bool {
	if len(m) == 0 {
		return map[object]bool{}
	}
	return m
}

// dumpAll returns a copy of each message, which frees the socket for the questions that they raise.
func dumpAll(conn dumper, r nfnl.Request) (messages []nfnl.Attrs, err error) {
	err = conn.Dump(r, func(m nfnl.Message) error {
		messages = append(messages, bytes.Clone(m.Attrs))
		return nil
	})
	return messages, err
}

// getOne returns the answer to a request, or nil.
func getOne(conn *nfnl.Conn, r nfnl.Request) (answer nfnl.Attrs) {
	_ = conn.Get(r, func(m nfnl.Message) error {
		answer = bytes.Clone(m.Attrs)
		return nil
	})
	return answer
}

func rulesRequest(id ruleset.TableID, chain string) nfnl.Request {
	filter := nfnl.Attrs{}.AppendString(unix.NFTA_RULE_TABLE, id.Name).AppendString(unix.NFTA_RULE_CHAIN, chain)
	return request(unix.NFT_MSG_GETRULE, protoOfTable(id), filter)
}

func dumpRules(conn dumper, id ruleset.TableID, chain string, fn func(ruleMessage)) error {
	return conn.Dump(rulesRequest(id, chain), func(m nfnl.Message) error {
		fn(splitRule(m.Attrs))
		return nil
	})
}

func (l lane) readChain(t *table, name string) error {
	chain := t.chains.Get(name)
	if chain == nil {
		return nil
	}
	delete(t.drafts, name)
	d := &t.reading
	*d = draft{rules: d.rules[:0], handles: d.handles[:0], former: t.formerRules(chain), private: true}
	defer func() {
		if t.adopt(name, d); cap(d.rules) >= longChain {
			*d = draft{}
		}
	}()
	d.rules = slices.Grow(d.rules, len(d.former))
	conn, setConn := l.long, l.short
	if dataplane.RoleOf(t.id, name) == dataplane.PerService {
		conn, setConn = setConn, conn
	}
	var setErr error
	sets := func(name string) (*ruleset.Set, bool) {
		if s := t.sets.Get(name); s != nil || !strings.HasPrefix(name, "__") || setErr != nil {
			return s, false
		}
		s := &ruleset.Set{Interval: t.intervals[name], List: make([]ruleset.Element, 0, 8)}
		setErr = dumpElements(setConn, t.id, name, func(attrs nfnl.Attrs) {
			for e := range decodeElements(attrs) {
				e.Action = t.shareName(e.Action)
				s.List = append(s.List, e)
			}
		})
		return sealAnonymous(s), true
	}
	if err := dumpRules(conn, t.id, name, func(m ruleMessage) { t.insertRule(d, len(d.rules), m, sets) }); err != nil {
		return err
	}
	return setErr
}

func dumpElements(conn dumper, id ruleset.TableID, set string, fn func(nfnl.Attrs)) error {
	filter := nfnl.Attrs{}.AppendString(unix.NFTA_SET_ELEM_LIST_TABLE, id.Name).AppendString(unix.NFTA_SET_ELEM_LIST_SET, set)
	return conn.Dump(request(unix.NFT_MSG_GETSETELEM, protoOfTable(id), filter), func(m nfnl.Message) error {
		fn(m.Attrs)
		return nil
	})
}

// readSet reads a named set until two reads agree on its size. A hash set goes on
// growing in the background after a commit, and a dump then skips or repeats elements.
func (l lane) readSet(t *table, name string) error {
	if !t.mirrorsSet(name) {
		return nil
	}
	for range maxSetbacks {
		b := &cow.Builder[*ruleset.Element]{}
		t.elements[name] = b
		first, second := 0, 0
		count := func(n *int) func(nfnl.Attrs) {
			return func(attrs nfnl.Attrs) {
				for range attrs.Find(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
					*n++
				}
				t.putElements(b, attrs, true)
			}
		}
		if err := dumpElements(l.long, t.id, name, count(&first)); err != nil {
			return err
		}
		if err := dumpElements(l.long, t.id, name, count(&second)); err != nil {
			return err
		}
		if first == b.Len() && second == b.Len() {
			return nil
		}
	}
	return errTooBusy
}

// readElements returns the messages that hold a set's elements. See [lane.readSet] for why
// one read of a named set is not enough.
func readElements(conn dumper, a address, anonymous bool) ([]nfnl.Attrs, error) {
	before := -1
	for range maxSetbacks {
		var messages []nfnl.Attrs
		count, distinct := 0, map[string]bool{}
		err := dumpElements(conn, a.table, a.name, func(attrs nfnl.Attrs) {
			messages = append(messages, bytes.Clone(attrs))
			for e := range decodeElements(attrs) {
				count++
				distinct[e.ID()] = true
			}
		})
		if err != nil || anonymous || count == before && count == len(distinct) {
			return messages, err
		}
		before = count
	}
	return nil, errTooBusy
}
