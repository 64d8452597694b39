package nft

import (
	"slices"
	"strings"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/cow"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kernel/nfnl"
)

// table is the working copy of one kernel table.
//
// It holds only the chains and elements that can bear on a verdict: kube-proxy's
// own, every base chain, and what those lead to by rules that can be judged.
// The rest is loaded if such a rule comes to refer to it.
type table struct {
	id             ruleset.TableID
	dormant, owned bool
	// translates is set once the table has had a destination NAT chain.
	translates bool
	chains     cow.Builder[*ruleset.Chain]
	sets       cow.Builder[*ruleset.Set]
	// intervals names the anonymous sets that hold ranges, which their elements don't show.
	intervals map[string]bool
	// lastHandle is the highest chain handle seen. A lower one is no new chain.
	lastHandle uint64
	// previous is the last published form, perhaps by an earlier connection.
	previous *ruleset.Table
	changed  bool
	decoder  decoder
	// reading is the draft of the chain that is being read. Its slices are used again for the next.
	reading draft
	// spareKnown is the longest [draft.known] that no draft uses now.
	spareKnown []int32

	// What the commit in progress has touched.
	drafts    map[string]*draft
	elements  map[string]*cow.Builder[*ruleset.Element]
	anonymous map[string]*ruleset.Set
	written   uint64

	// unread holds what must be read from the kernel before the next snapshot.
	// unsettled holds what was read at a moment that events have not reached yet.
	unread, unsettled map[object]bool
}

// object names a chain or a set.
type object struct {
	name  string
	isSet bool
}

func newTable(id ruleset.TableID, previous *ruleset.Table) *table {
	return &table{
		id: id, previous: previous, changed: true,
		intervals: map[string]bool{},
		drafts:    map[string]*draft{}, elements: map[string]*cow.Builder[*ruleset.Element]{},
		anonymous: map[string]*ruleset.Set{},
		unread:    map[object]bool{}, unsettled: map[object]bool{},
	}
}

// exact reports whether an event can be applied to o. If o was read from the
// kernel at a moment that may be before or after the event, it is read again.
func (t *table) exact(o object) bool {
	if t.unsettled[o] {
		t.unread[o] = true
	}
	return !t.unread[o]
}

// putChain takes note of a chain. Unless isNew, it may have rules already.
func (t *table) putChain(c ruleset.Chain, isNew bool) {
	handle := c.Handles.Chain()
	isNew = isNew && handle > t.lastHandle
	t.lastHandle = max(t.lastHandle, handle)
	if old := t.chains.Get(c.Name); old != nil {
		t.exact(object{name: c.Name})
		// The event for a chain that gains interfaces lists only those.
		if c.Base != nil && old.Base != nil && old.Handles.Chain() == handle {
			c.Base.Devices = joinDevices(strings.Fields(old.Base.Devices + " " + c.Base.Devices))
		}
		if c.Base != nil && (old.Base == nil || *old.Base != *c.Base) || old.Handles.Chain() != handle {
			c.Name, c.Rules, c.Handles = old.Name, old.Rules, ruleset.NewHandles(handle, old.Handles.Rules())
			t.setChain(new(c))
		}
		return
	}
	if dataplane.RoleOf(t.id, c.Name) != dataplane.Foreign || c.Base != nil {
		t.setChain(new(c))
		if !isNew {
			t.unread[object{name: c.Name}] = true
		}
	}
	if c.Base.Redirects() && !t.translates {
		t.translates = true
		for _, known := range t.chains.Freeze().All() {
			t.needAll(known)
		}
	}
}

// renamed reports whether c is a mirrored chain under a new name.
func (t *table) renamed(c ruleset.Chain) bool {
	handle := c.Handles.Chain()
	if handle > t.lastHandle || t.chains.Get(c.Name) != nil {
		return false
	}
	for _, other := range t.chains.All() {
		// A chain loaded on demand has no known handle, so it may be the one.
		if known := other.Handles.Chain(); known == handle || known == 0 && c.Base == nil {
			return true
		}
	}
	return false
}

func (t *table) setChain(c *ruleset.Chain) {
	t.chains.Put(c)
	t.changed = true
}

// detach applies the deletion of a chain that lists only some of its interfaces, and reports whether c is one.
// The chain then stays on the others.
func (t *table) detach(c ruleset.Chain) bool {
	old := t.chains.Get(c.Name)
	if old == nil || old.Base == nil || c.Base == nil || c.Base.Devices == "" {
		return false
	}
	gone := strings.Fields(c.Base.Devices)
	left := slices.DeleteFunc(strings.Fields(old.Base.Devices), func(name string) bool {
		return slices.Contains(gone, name)
	})
	if len(left) == 0 {
		return false
	}
	kept := *old
	kept.Base = new(*old.Base)
	kept.Base.Devices = joinDevices(left)
	t.setChain(&kept)
	return true
}

func (t *table) deleteChain(name string) {
	delete(t.drafts, name)
	delete(t.unread, object{name: name})
	if t.chains.Get(name) != nil {
		t.chains.Delete(name)
		t.changed = true
	}
}

func (t *table) mirrorsSet(name string) bool {
	s := t.sets.Get(name)
	return s != nil && !s.Unread
}

func (t *table) putSet(name string, s ruleset.Set, anonymous, isNew bool) {
	if anonymous {
		if delete(t.intervals, name); s.Interval {
			t.intervals[name] = true
		}
		if isNew {
			t.anonymous[name] = &s
		}
		return
	}
	old := t.sets.Get(name)
	if old != nil {
		t.exact(object{name, true})
		if old.Timeout == s.Timeout && old.KeyLen == s.KeyLen && old.Dynamic == s.Dynamic &&
			old.Interval == s.Interval {
			return
		}
		s.Keyed = old.Keyed
	}
	s.Name = name
	s.Unread = s.Dynamic || t.id.Name != dataplane.ProxyTable && (old == nil || old.Unread)
	t.sets.Put(&s)
	t.changed = true
	if !isNew && t.mirrorsSet(name) {
		t.unread[object{name, true}] = true
	}
}

func (t *table) deleteSet(name string) {
	delete(t.elements, name)
	delete(t.unread, object{name, true})
	if t.sets.Get(name) != nil {
		t.sets.Delete(name)
		t.changed = true
	}
}

// editSet returns the elements of a mirrored set, for changing.
func (t *table) editSet(name string) *cow.Builder[*ruleset.Element] {
	b := t.elements[name]
	if b == nil {
		edit := t.sets.Get(name).Keyed.Edit()
		b = &edit
		t.elements[name] = b
	}
	return b
}

// putElements adds or removes the elements of a message.
func (t *table) putElements(b *cow.Builder[*ruleset.Element], attrs nfnl.Attrs, added bool) {
	for e := range decodeElements(attrs) {
		if !added {
			b.Delete(e.ID())
			continue
		}
		e.Action = t.shareName(e.Action)
		t.need(e.Action)
		b.Put(new(e))
	}
}

// needAll makes sure that a trace can follow a chain's rules.
func (t *table) needAll(c *ruleset.Chain) {
	rules := dataplane.Followed(t.id, c)
	if t.translates {
		rules = dataplane.FollowedInNAT(t.id, c)
	}
	for rule := range rules {
		t.need(rule.Action)
		for _, term := range rule.Terms {
			switch term := term.(type) {
			case *ruleset.InSet:
				t.needSet(term.Set)
			case *ruleset.AssignFromMap:
				t.needSet(term.Set)
			}
		}
	}
}

// need makes sure that what an action refers to is mirrored.
func (t *table) need(a ruleset.Action) {
	switch a := a.(type) {
	case *ruleset.Dispatch:
		t.needSet(a.Set)
	case *ruleset.Pick:
		t.needSet(a.Set)
	default:
		if name, ok := ruleset.Target(a); ok && t.chains.Get(name) == nil {
			t.setChain(&ruleset.Chain{Name: name})
			t.unread[object{name: name}] = true
		}
	}
}

func (t *table) needSet(ref ruleset.SetRef) {
	if ref.Inline != nil {
		for _, e := range ref.Inline.List {
			t.need(e.Action)
		}
		return
	}
	if s := t.sets.Get(ref.Name); s != nil && !s.Dynamic && s.Unread {
		loaded := *s
		loaded.Unread = false
		t.sets.Put(&loaded)
		t.changed = true
		t.unread[object{ref.Name, true}] = true
	}
}

// seal moves the commit's drafts into the table.
func (t *table) seal() {
	for name, d := range t.drafts {
		t.adopt(name, d)
	}
	for name, b := range t.elements {
		s := *t.sets.Get(name)
		s.Keyed = b.Freeze()
		t.sets.Put(&s)
		t.changed = true
	}
	// New maps, since an emptied one keeps the memory of the largest commit.
	t.drafts, t.anonymous = reset(t.drafts), reset(t.anonymous)
	clear(t.elements)
}

func reset[K comparable, V any](m map[K]V) map[K]V {
	if len(m) == 0 {
		return m
	}
	return map[K]V{}
}

// freeze returns the table in its published form, the same value while nothing changes.
func (t *table) freeze() *ruleset.Table {
	if t.changed {
		t.previous = &ruleset.Table{
			ID: t.id, Dormant: t.dormant, Owned: t.owned, Chains: t.chains.Freeze(), Sets: t.sets.Freeze(),
		}
		t.changed = false
	}
	return t.previous
}
