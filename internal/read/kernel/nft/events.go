package nft

import (
	"errors"
	"fmt"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kernel/nfnl"
)

// errOutOfStep means that events can no longer keep the copy right, and only a new dump can.
var errOutOfStep = errors.New("lost track of nf_tables")

// Types newer than x/sys/unix. The kernel reports nft's "destroy" under these.
const (
	msgDestroyTable   = 26
	msgDestroyChain   = 27
	msgDestroyRule    = 28
	msgDestroySet     = 29
	msgDestroySetElem = 30
)

// Every message names its table in the first attribute.
const attrTable = 1

// state is a copy of the kernel's tables, kept up by events.
type state struct {
	tables map[ruleset.TableID]*table
	// previous holds what an earlier connection published, so that rules are shared with it.
	previous []*ruleset.Table
	tally    *tally
	commits  *commitLog
	// generation is that of the last whole commit, and midCommit is set when part of the next has come.
	generation uint32
	midCommit  bool
	// deletions counts events that shift the kernel's lists of tables, chains and sets.
	deletions int
	// last saves a lookup for each message of a run.
	last *table
}

// reached reports whether events have brought the copy to a generation. IDs wrap.
func (s *state) reached(generation uint32) bool {
	return !s.midCommit && int32(s.generation-generation) >= 0
}

func (s *state) table(m nfnl.Message) *table {
	name := m.Attrs.Find(attrTable).Text()
	if s.last == nil || protoOfTable(s.last.id) != m.Family || s.last.id.Name != string(name) {
		id, ok := tableID(m.Family, string(name))
		if !ok {
			return nil
		}
		s.last = s.tables[id]
	}
	return s.last
}

// event applies one notification.
func (s *state) event(m nfnl.Message) error {
	if m.Type == unix.NFT_MSG_NEWGEN {
		err := s.commit(uint32(m.Attrs.Find(unix.NFTA_GEN_ID).Uint()))
		s.commits.finish(m.Attrs, s.tables)
		return err
	}
	if m.Type == unix.NFT_MSG_NEWOBJ {
		return nil // also sent outside any commit, when a quota runs out
	}
	s.midCommit = true
	switch m.Type {
	case unix.NFT_MSG_DELTABLE, msgDestroyTable, unix.NFT_MSG_DELCHAIN, msgDestroyChain, unix.NFT_MSG_DELSET, msgDestroySet:
		s.deletions++
	}
	if t := s.table(m); t != nil {
		s.commits.note(t, m)
	}
	return s.apply(m, true)
}

func (s *state) commit(generation uint32) error {
	// The kernel skips ID 0.
	if step := int32(generation - s.generation); step > 1 && (step != 2 || generation != 1) {
		return fmt.Errorf("%w: generation %d follows %d", errOutOfStep, generation, s.generation)
	} else if step > 0 {
		s.generation = generation
	}
	s.midCommit = false
	s.seal()
	return nil
}

func (s *state) seal() {
	for _, t := range s.tables {
		t.seal()
		s.tally.wrote(t.id, t.written)
		t.written = 0
	}
}

// apply takes in an event, or an entry from a list of tables, chains or sets.
func (s *state) apply(m nfnl.Message, isEvent bool) error {
	if m.Type == unix.NFT_MSG_NEWTABLE {
		s.putTable(m)
		return nil
	}
	t := s.table(m)
	if t == nil {
		return nil
	}
	switch m.Type {
	case unix.NFT_MSG_DELTABLE, msgDestroyTable:
		delete(s.tables, t.id)
		s.last = nil
	case unix.NFT_MSG_NEWCHAIN:
		c := decodeChain(t.id, m.Attrs)
		if isEvent && t.renamed(c) {
			return fmt.Errorf("%w: a chain was renamed to %q", errOutOfStep, c.Name)
		}
		t.putChain(c, isEvent)
	case unix.NFT_MSG_DELCHAIN, msgDestroyChain:
		if c := decodeChain(t.id, m.Attrs); !t.detach(c) {
			t.deleteChain(c.Name)
		}
	case unix.NFT_MSG_NEWSET:
		name, set, anonymous := decodeSet(m.Attrs)
		t.putSet(name, set, anonymous, isEvent)
	case unix.NFT_MSG_DELSET, msgDestroySet:
		t.deleteSet(string(m.Attrs.Find(unix.NFTA_SET_NAME).Text()))
	case unix.NFT_MSG_NEWSETELEM:
		t.elementEvent(m.Attrs, true)
	case unix.NFT_MSG_DELSETELEM, msgDestroySetElem:
		t.elementEvent(m.Attrs, false)
	case unix.NFT_MSG_NEWRULE:
		t.ruleAdded(splitRule(m.Attrs), m.Flags)
	case unix.NFT_MSG_DELRULE, msgDestroyRule:
		rule := splitRule(m.Attrs)
		s.tally.deleted(t.id, rule)
		t.ruleDeleted(rule)
	}
	return nil
}

func (s *state) putTable(m nfnl.Message) {
	id, ok := tableID(m.Family, string(m.Attrs.Find(attrTable).Text()))
	if !ok {
		return
	}
	t := s.tables[id]
	if t == nil {
		var previous *ruleset.Table
		for _, p := range s.previous {
			if p.ID == id {
				previous = p
			}
		}
		t = newTable(id, previous)
		s.tables[id] = t
	}
	flags := m.Attrs.Find(unix.NFTA_TABLE_FLAGS).Uint()
	dormant := flags&unix.NFT_TABLE_F_DORMANT != 0
	t.changed = t.changed || dormant != t.dormant
	t.dormant, t.owned = dormant, flags&tableFlagOwner != 0
}

// maxInsertions bounds the rules of one commit that are put between others, since each costs a search and a move.
const maxInsertions = 64

// ruleAdded puts a rule in its place if the event gives that beyond doubt, and otherwise has the chain read again.
// An event names the rule ahead, unless the new one is first or last. From 5.15 it also repeats the request's flags;
// before that it may have neither.
// See nf_tables_rule_notify in https://github.com/torvalds/linux/blob/v6.1/net/netfilter/nf_tables_api.c.
func (t *table) ruleAdded(m ruleMessage, flags netlink.HeaderFlags) {
	c := t.chains.GetBytes(m.chain)
	if c == nil {
		return
	}
	if dataplane.RoleOf(t.id, c.Name) != dataplane.Foreign {
		t.written++
	}
	if !t.exact(object{name: c.Name}) {
		return
	}
	d := t.draft(c)
	n, appended := len(d.handles), flags&netlink.Append != 0
	at := n
	switch {
	case n == 0:
	case m.position == d.handles[n-1]:
	// With no older rule left, this is no replacement of the first, which is also flagged as appended.
	case m.position == 0 && appended && n == d.added:
	// Otherwise it is the last, unless the same commit deletes a rule.
	case m.position == 0 && appended && !d.removed:
		d.unlessRemoved = true
	// What is inserted has a rule behind it, unless that has been deleted. So it is not the last.
	case m.position == 0 && flags&netlink.Create != 0 && !d.removed && d.added < maxInsertions:
		at = 0
	case d.added < maxInsertions && slices.Contains(d.handles, m.position):
		at = slices.Index(d.handles, m.position) + 1
	default:
		t.unread[object{name: c.Name}] = true
		return
	}
	t.insertRule(d, at, m, nil)
}

func (t *table) setFromEvents(name string) (*ruleset.Set, bool) {
	if s := t.anonymous[name]; s != nil {
		return sealAnonymous(s), true
	}
	return t.sets.Get(name), false
}

func (t *table) ruleDeleted(m ruleMessage) {
	c := t.chains.GetBytes(m.chain)
	if c == nil || !t.exact(object{name: c.Name}) {
		return
	}
	if d := t.draft(c); !d.remove(m.handle) || d.unlessRemoved {
		t.unread[object{name: c.Name}] = true
	}
}

func (t *table) elementEvent(attrs nfnl.Attrs, added bool) {
	name := string(attrs.Find(unix.NFTA_SET_ELEM_LIST_SET).Text())
	if s := t.anonymous[name]; s != nil && added {
		for e := range decodeElements(attrs) {
			e.Action = t.shareName(e.Action)
			s.List = append(s.List, e)
		}
		return
	}
	if t.mirrorsSet(name) && t.exact(object{name, true}) {
		t.putElements(t.editSet(name), attrs, added)
	}
}
