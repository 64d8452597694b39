package nft

import (
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kernel/nfnl"
)

const (
	// maxCommits is more than come between two comparisons, unless the node is flooded with them.
	maxCommits = 64
	// maxWrites bounds one commit's list. Chains of single Services may take half of it.
	maxWrites = 64
)

// commitLog records which process wrote which chains. A nil log records nothing.
type commitLog struct {
	// done is oldest first. It is replaced, never changed, since snapshots share it.
	done   []ruleset.Commit
	writes []ruleset.Write
	// last is the latest write, listed or not. A commit has long runs of events about one chain.
	last ruleset.Write
}

// note takes in one event of the commit in progress, before its table does.
func (l *commitLog) note(t *table, m nfnl.Message) {
	if l == nil {
		return
	}
	// A deletion of rules or elements counts as emptying until finish sees what is left.
	var name []byte
	id, kind := t.id, ruleset.Changed
	switch m.Type {
	case unix.NFT_MSG_NEWTABLE:
	case unix.NFT_MSG_DELTABLE, msgDestroyTable:
		kind = ruleset.Deleted
	case unix.NFT_MSG_NEWCHAIN:
		name = m.Attrs.Find(unix.NFTA_CHAIN_NAME).Text()
		// iptables makes a built-in chain on its first use, which to its users is no new chain.
		if m.Attrs.Find(unix.NFTA_CHAIN_HANDLE).Uint() > t.lastHandle && !slices.Contains(dataplane.BuiltInChains(), string(name)) {
			kind = ruleset.Added
		}
	case unix.NFT_MSG_DELCHAIN, msgDestroyChain:
		name, kind = m.Attrs.Find(unix.NFTA_CHAIN_NAME).Text(), ruleset.Deleted
	case unix.NFT_MSG_NEWRULE:
		name = m.Attrs.Find(unix.NFTA_RULE_CHAIN).Text()
	case unix.NFT_MSG_DELRULE, msgDestroyRule:
		name, kind = m.Attrs.Find(unix.NFTA_RULE_CHAIN).Text(), ruleset.Emptied
	case unix.NFT_MSG_NEWSETELEM, unix.NFT_MSG_DELSETELEM, msgDestroySetElem:
		if name = m.Attrs.Find(unix.NFTA_SET_ELEM_LIST_SET).Text(); len(name) > 1 && string(name[:2]) == "__" {
			return // an anonymous set, whose rule has an event of its own
		}
		if m.Type != unix.NFT_MSG_NEWSETELEM {
			kind = ruleset.Emptied
		}
	default:
		return
	}
	if l.writes != nil && l.last.Name == string(name) && l.last.Table == id && l.last.Kind == kind {
		return
	}
	l.last = ruleset.Write{Table: id, Name: string(name), Kind: kind}
	switch i := slices.IndexFunc(l.writes, func(w ruleset.Write) bool { return w.Name == l.last.Name && w.Table == id }); {
	case i >= 0 && l.writes[i].Kind == ruleset.Added && kind == ruleset.Changed: // a new chain gets its rules
	case i >= 0:
		l.writes[i].Kind = kind
	case len(l.writes) < maxWrites/2,
		len(l.writes) < maxWrites && dataplane.RoleOf(id, l.last.Name) != dataplane.PerService:
		l.writes = append(l.writes, l.last)
	}
}

// finish ends the commit in progress, given its NEWGEN event and the tables that it left.
func (l *commitLog) finish(attrs nfnl.Attrs, tables map[ruleset.TableID]*table) {
	if l == nil || l.writes == nil {
		return
	}
	for i, w := range l.writes {
		if t := tables[w.Table]; t != nil && w.Kind == ruleset.Emptied && !t.isEmpty(w.Name) {
			l.writes[i].Kind = ruleset.Changed
		}
	}
	l.add(ruleset.Commit{
		Process: string(attrs.Find(unix.NFTA_GEN_PROC_NAME).Text()), PID: uint32(attrs.Find(unix.NFTA_GEN_PROC_PID).Uint()),
		Writes: l.writes,
	})
}

// lost records that events were missed, so that no earlier commit is blamed for what a new dump shows.
func (l *commitLog) lost(tables []*ruleset.Table) {
	var c ruleset.Commit
	for _, t := range tables {
		c.Writes = append(c.Writes, ruleset.Write{Table: t.ID})
	}
	l.add(c)
}

func (l *commitLog) add(c ruleset.Commit) {
	c.Number, c.Time = 1, time.Now()
	if n := len(l.done); n > 0 {
		c.Number += l.done[n-1].Number
	}
	l.done, l.writes = append(slices.Clone(l.done[max(len(l.done)+1-maxCommits, 0):]), c), nil
}

// isEmpty reports whether a chain or set is known to have nothing in it.
func (t *table) isEmpty(name string) bool {
	if c := t.chains.Get(name); c != nil {
		return len(c.Rules) == 0 && !t.unread[object{name: name}]
	}
	return t.mirrorsSet(name) && t.sets.Get(name).Keyed.Len() == 0 && !t.unread[object{name, true}]
}
