package nft

import (
	"slices"

	"proxyhealth_exporter/internal/cow"
	"proxyhealth_exporter/internal/kernel/nfnl"
	"proxyhealth_exporter/internal/ruleset"
)

// table is the working copy of one kernel table.
//
// It holds only the chains and elements that can bear on a verdict:
// kube-proxy's own, the base chains on their path, and whatever a destination
// NAT chain can reach. The rest is loaded if a rule comes to refer to it.
type table struct {
	id             ruleset.TableID
	dormant, owned bool
	chains         cow.Builder[*ruleset.Chain]
	sets           cow.Builder[*ruleset.Set]
	// loadedSets names another program's sets whose elements are mirrored.
	loadedSets map[string]bool
	// intervals names the anonymous sets that hold ranges, which their elements don't show.
	intervals map[string]bool
	// lastHandle is the highest chain handle seen. A lower one is no new chain.
	lastHandle uint64
	// previous is the last published form, perhaps by an earlier connection.
	previous *ruleset.Table
	changed  bool
	decoder  decoder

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
		loadedSets: map[string]bool{}, intervals: map[string]bool{},
		drafts: map[string]*draft{}, elements: map[string]*cow.Builder[*ruleset.Element]{}, anonymous: map[string]*ruleset.Set{},
		unread: map[object]bool{}, unsettled: map[object]bool{},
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
	isNew = isNew && c.Handle > t.lastHandle
	t.lastHandle = max(t.lastHandle, c.Handle)
	if old := t.chains.Get(c.Name); old != nil {
		t.exact(object{name: c.Name})
		if c.Base != nil && (old.Base == nil || *old.Base != *c.Base) || old.Handle != c.Handle {
			c.Name, c.Rules, c.Handles = old.Name, old.Rules, old.Handles
			t.setChain(&c)
		}
		return
	}
	if t.id.Role(c.Name) != ruleset.Foreign || c.Base.Redirects() || c.Base != nil && t.id.Backend() != ruleset.BackendNone {
		t.setChain(&c)
		if !isNew {
			t.unread[object{name: c.Name}] = true
		}
	}
}

// renamed reports whether c is a mirrored chain under a new name.
func (t *table) renamed(c ruleset.Chain) bool {
	if c.Handle > t.lastHandle || t.chains.Get(c.Name) != nil {
		return false
	}
	for _, other := range t.chains.All() {
		// A chain loaded on demand has no known handle, so it may be the one.
		if other.Handle == c.Handle || other.Handle == 0 && c.Base == nil {
			return true
		}
	}
	return false
}

func (t *table) setChain(c *ruleset.Chain) {
	t.chains.Set(c.Name, c)
	t.changed = true
}

func (t *table) deleteChain(name string) {
	delete(t.drafts, name)
	delete(t.unread, object{name: name})
	if t.chains.Get(name) != nil {
		t.chains.Set(name, nil)
		t.changed = true
	}
}

func (t *table) mirrorsSet(name string) bool {
	s := t.sets.Get(name)
	return s != nil && !s.Dynamic && (t.id.Name == ruleset.ProxyTable || t.loadedSets[name])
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
		if old.Timeout == s.Timeout && old.KeyLen == s.KeyLen && old.Dynamic == s.Dynamic && old.Interval == s.Interval {
			return
		}
		s.Keyed = old.Keyed
	}
	t.sets.Set(name, &s)
	t.changed = true
	if !isNew && t.mirrorsSet(name) {
		t.unread[object{name, true}] = true
	}
}

func (t *table) deleteSet(name string) {
	delete(t.elements, name)
	delete(t.loadedSets, name)
	delete(t.unread, object{name, true})
	if t.sets.Get(name) != nil {
		t.sets.Set(name, nil)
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
			b.Set(e.ID(), nil)
			continue
		}
		t.need(e.Action)
		b.Set(e.ID(), &e)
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
		if name, ok := ruleset.Target(a); ok && t.chains.Get(name) == nil && t.id.Matters(name) {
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
	if s := t.sets.Get(ref.Name); s != nil && !s.Dynamic && !t.mirrorsSet(ref.Name) {
		t.loadedSets[ref.Name] = true
		t.unread[object{ref.Name, true}] = true
	}
}

// draft is a chain's rules while they change. It shares the published slices
// for as long as rules only leave from the front, which is how a flush arrives.
type draft struct {
	chain   *ruleset.Chain
	rules   []ruleset.Rule
	handles []uint64
	private bool
	// added counts the rules that this commit has appended.
	added int
	// known finds the chain's former rules by Sum. iptables mode rewrites its
	// dispatch chain at every sync, and only what is new needs decoding.
	former []ruleset.Rule
	known  map[uint64]int
}

func (t *table) draft(c *ruleset.Chain) *draft {
	d := t.drafts[c.Name]
	if d == nil {
		d = &draft{chain: c, rules: c.Rules, handles: c.Handles, former: c.Rules}
		if d.former == nil && t.previous != nil {
			if p := t.previous.Chains.Get(c.Name); p != nil {
				d.former = p.Rules
			}
		}
		t.drafts[c.Name] = d
	}
	return d
}

func (d *draft) own(room int) {
	if !d.private {
		d.rules = append(make([]ruleset.Rule, 0, len(d.rules)+room), d.rules...)
		d.handles = append(make([]uint64, 0, len(d.handles)+room), d.handles...)
		d.private = true
	}
}

func (d *draft) remove(handle uint64) bool {
	switch i := slices.Index(d.handles, handle); {
	case i < 0:
		return false
	case i == 0:
		d.rules, d.handles = d.rules[1:], d.handles[1:]
	default:
		d.own(0)
		d.rules, d.handles = slices.Delete(d.rules, i, i+1), slices.Delete(d.handles, i, i+1)
	}
	return true
}

func (d *draft) find(sum uint64) (ruleset.Rule, bool) {
	if at := len(d.rules); at < len(d.former) && d.former[at].Sum == sum {
		return d.former[at], true
	}
	if d.known == nil && len(d.former) > 16 {
		d.known = make(map[uint64]int, len(d.former))
		for i := range d.former {
			d.known[d.former[i].Sum] = i
		}
	}
	if i, ok := d.known[sum]; ok {
		return d.former[i], true
	}
	return ruleset.Rule{}, false
}

// appendRule decodes a rule onto the end of a draft.
func (t *table) appendRule(d *draft, m ruleMessage, sets setFinder) {
	sum, usesSet := m.sum()
	rule, ok := d.find(sum)
	if !ok || usesSet {
		rule = t.decoder.decode(t.id, m, sum, sets)
		rule.Action = t.shareName(rule.Action)
	}
	// Source NAT leads to chains that can't matter.
	if base := d.chain.Base; base == nil || !base.NAT || base.Redirects() {
		t.need(rule.Action)
		for _, term := range rule.Terms {
			if in, ok := term.(*ruleset.InSet); ok {
				t.needSet(in.Set)
			}
		}
	}
	d.own(max(len(d.former)-len(d.rules), 0) + 1)
	d.rules, d.handles = append(d.rules, rule), append(d.handles, m.handle)
	d.added++
}

// shareName makes a jump use its target's copy of the name.
func (t *table) shareName(a ruleset.Action) ruleset.Action {
	if name, ok := a.(ruleset.Jump); ok {
		if c := t.chains.Get(string(name)); c != nil {
			return ruleset.Jump(c.Name)
		}
	}
	return a
}

// seal moves the commit's drafts into the table.
func (t *table) seal() {
	for name, d := range t.drafts {
		c := *t.chains.Get(name)
		c.Rules, c.Handles = d.former, slices.Clone(d.handles)
		if !ruleset.SameRules(d.former, d.rules) {
			c.Rules = slices.Clone(d.rules)
		}
		t.setChain(&c)
	}
	for name, b := range t.elements {
		s := *t.sets.Get(name)
		s.Keyed = b.Freeze()
		t.sets.Set(name, &s)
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
		t.previous = &ruleset.Table{ID: t.id, Dormant: t.dormant, Chains: t.chains.Freeze(), Sets: t.sets.Freeze()}
		t.changed = false
	}
	return t.previous
}
