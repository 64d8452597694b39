package nft

import (
	"math/bits"
	"slices"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/ruleset"
)

// longChain is the number of rules from which a chain is worth sparing a search or a copy.
const longChain = 64

// draft is a chain's rules while they change. It shares the published rules
// for as long as they only leave from the front, which is how a flush arrives.
type draft struct {
	rules   []ruleset.Rule
	handles []uint64
	private bool
	// added counts the rules that this commit has added.
	added int
	// removed is set once this commit has deleted a rule, and unlessRemoved if that would leave the order in doubt.
	removed, unlessRemoved bool
	// iptables mode rewrites its dispatch chain at every sync, and only what is new needs decoding.
	// So known is a hash table, by Sum, of positions in former. They count from 1.
	former []ruleset.Rule
	known  []int32
}

// draft returns the chain as the commit in progress has left it.
func (t *table) draft(c *ruleset.Chain) *draft {
	d := t.drafts[c.Name]
	if d == nil {
		d = &draft{rules: c.Rules, handles: c.Handles.Rules(), former: t.formerRules(c)}
		t.drafts[c.Name] = d
	}
	return d
}

func (t *table) formerRules(c *ruleset.Chain) []ruleset.Rule {
	if c.Rules == nil && t.previous != nil {
		if p := t.previous.Chains.Get(c.Name); p != nil {
			return p.Rules
		}
	}
	return c.Rules
}

func (d *draft) own(room int) {
	if !d.private {
		d.rules, d.private = append(make([]ruleset.Rule, 0, len(d.rules)+room), d.rules...), true
		d.handles = slices.Grow(d.handles, room)
	}
}

func (d *draft) remove(handle uint64) bool {
	d.removed = true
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

// slot returns the place in known that has a sum, or is free for it.
func (d *draft) slot(sum uint64) *int32 {
	for at := sum; ; at++ {
		if slot := &d.known[at&uint64(len(d.known)-1)]; *slot == 0 || d.former[*slot-1].Sum == sum {
			return slot
		}
	}
}

// find may take the room for known from spare.
func (d *draft) find(sum uint64, spare *[]int32) (ruleset.Rule, bool) {
	if at := len(d.rules); at < len(d.former) && d.former[at].Sum == sum {
		return d.former[at], true
	}
	if len(d.former) < longChain {
		return ruleset.Rule{}, false
	}
	if d.known == nil {
		size := 2 << bits.Len(uint(len(d.former)))
		d.known, *spare = slices.Grow((*spare)[:0], size)[:size], nil
		clear(d.known)
		for i := range d.former {
			*d.slot(d.former[i].Sum) = int32(i + 1)
		}
	}
	if position := *d.slot(sum); position > 0 {
		return d.former[position-1], true
	}
	return ruleset.Rule{}, false
}

// insertRule decodes a rule into a draft, at an index. If sets is nil, the rule's sets came as events.
func (t *table) insertRule(d *draft, at int, m ruleMessage, sets setFinder) {
	sum, usesSet := m.sum()
	rule, ok := d.find(sum, &t.spareKnown)
	if !ok || usesSet {
		if sets == nil {
			sets = t.setFromEvents
		}
		rule = t.decoder.decode(t.id, m, sum, sets)
		rule.Action = t.shareName(rule.Action)
	}
	d.own(max(len(d.former)-len(d.rules), 0) + 1)
	d.rules, d.handles = slices.Insert(d.rules, at, rule), slices.Insert(d.handles, at, m.handle)
	d.added++
}

// shareName makes a jump to a Service's chain use that chain's copy of the name.
func (t *table) shareName(a ruleset.Action) ruleset.Action {
	name, ok := ruleset.Target(a)
	if !ok || dataplane.RoleOf(t.id, name) != dataplane.PerService {
		return a
	}
	c := t.chains.Get(name)
	switch _, comesBack := a.(ruleset.Jump); {
	case c == nil:
		return a
	case comesBack:
		return ruleset.Jump(c.Name)
	}
	return ruleset.Goto(c.Name)
}

// adopt makes a draft the chain's rules. It takes the draft's own slice only if that is long, and nearly full.
func (t *table) adopt(name string, d *draft) {
	c := *t.chains.Get(name)
	c.Handles = ruleset.NewHandles(c.Handles.Chain(), d.handles)
	switch n := len(d.rules); {
	case ruleset.SameRules(d.former, d.rules):
		c.Rules = d.former
	case d.private && n >= longChain && cap(d.rules) < n+n/8:
		c.Rules = slices.Clip(d.rules)
	default:
		c.Rules = slices.Clone(d.rules)
	}
	if cap(d.known) > cap(t.spareKnown) {
		t.spareKnown = d.known
	}
	t.setChain(&c)
	t.needAll(&c)
}
