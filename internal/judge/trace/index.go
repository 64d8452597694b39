package trace

import (
	"slices"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/ruleset"
)

// purpose is what an index is for.
type purpose uint8

const (
	// forProxy leaves out other programs' rules that can't bear on what kube-proxy's do.
	forProxy purpose = iota
	forBlocks
)

type indexKey struct {
	chain *ruleset.Chain
	purpose
}

// index finds the rules of a chain that can match a destination, so that a
// trace does not run every other Service's.
type index struct {
	chain *ruleset.Chain
	// whole stands for the rules that have no key, and order for any change.
	whole, order dep
	// wild lists the rules that every packet must be tested against, and narrowed what is left of them for some packets.
	wild     []int32
	narrowed map[narrowing][]int32
	// keyed is sorted by key, and then by position.
	keyed []keyedRule
	// shapes starts with the two that kube-proxy uses, so that a chain's first such rule voids only its own key.
	shapes []shape
	counts []int
	// toProxy lists the rules of another program's chain that jump to one with a name of kube-proxy's.
	toProxy []int32
	// readsMore is set when some rule looks at more than its key shows, even of a translated packet.
	readsMore bool
	// partial is set when it leaves out some rule, and so serves only its own purpose.
	partial bool
}

// keyedRule is a key above a rule's index. As one number it sorts several times faster than a struct would.
type keyedRule uint64

func (k keyedRule) key() dep { return dep(k >> 32) }

func (k keyedRule) at() int32 { return int32(k) }

// wildBefore places a keyed rule among the wild ones.
func (x *index) wildBefore(k keyedRule) int {
	before, _ := slices.BinarySearch(x.wild, k.at())
	return before
}

func (t *Tracer) indexOf(id ruleset.TableID, c *ruleset.Chain, purpose purpose) *index {
	key := indexKey{c, purpose}
	x := t.indexes[key]
	if x != nil {
		return x
	}
	if x = t.indexes[indexKey{c, forProxy}]; x != nil && !x.partial {
		return x
	}
	x = &index{
		chain: c, whole: nameDep(id, c.Name), order: orderDep(id, c.Name),
		shapes: []shape{{bits: int16(t.site.NodeAddr.BitLen()), port: true}, {port: true}}, counts: []int{0, 0},
		toProxy: []int32{},
	}
	if dataplane.RoleOf(id, c.Name) == dataplane.Fixed {
		x.keyed = make([]keyedRule, 0, len(c.Rules))
	}
	x.addRules(0, len(c.Rules), id, purpose)
	t.indexes[key] = x
	return x
}

// spliced returns the index, for kube-proxy's rules, of a chain that is this one's with some rules put in at one place.
// It returns nil for any other change.
func (x *index) spliced(id ruleset.TableID, c *ruleset.Chain) *index {
	old, at := x.chain.Rules, 0
	for at < min(len(old), len(c.Rules)) && old[at].Sum == c.Rules[at].Sum {
		at++
	}
	added := len(c.Rules) - len(old)
	if added <= 0 || !ruleset.SameRules(old[at:], c.Rules[at+added:]) {
		return nil
	}
	y := *x
	y.chain, y.narrowed, y.shapes, y.counts = c, nil, slices.Clip(x.shapes), slices.Clone(x.counts)
	y.wild, y.keyed, y.toProxy = nil, nil, []int32{}
	y.addRules(at, at+added, id, forProxy)
	y.wild, y.toProxy = merged(x.wild, y.wild, at, added), merged(x.toProxy, y.toProxy, at, added)
	y.keyed = merged(x.keyed, y.keyed, at, added)
	return &y
}

// merged joins two sorted lists whose lower 32 bits are places in a chain. Those of old from at on move back.
func merged[T int32 | keyedRule](old, added []T, at, back int) []T {
	all := make([]T, 0, len(old)+len(added))
	for _, entry := range old {
		if int32(entry) >= int32(at) {
			entry += T(back)
		}
		for len(added) > 0 && added[0] < entry {
			all, added = append(all, added[0]), added[1:]
		}
		all = append(all, entry)
	}
	return append(all, added...)
}

func (x *index) addRules(first, end int, id ruleset.TableID, purpose purpose) {
	c, role := x.chain, dataplane.RoleOf(id, x.chain.Name)
	for i := first; i < end; i++ {
		r := &c.Rules[i]
		name, jumps := ruleset.Target(r.Action)
		switch {
		case role != dataplane.Foreign || purpose == forBlocks:
		case jumps && dataplane.RoleOf(id, name) != dataplane.Foreign:
			x.toProxy = append(x.toProxy, int32(i))
		case !bearsOnNAT(id, c, r):
			x.partial = true
			continue
		}
		x.add(i)
	}
	slices.Sort(x.keyed)
}

func (x *index) add(at int) {
	r := &x.chain.Rules[at]
	x.readsMore = x.readsMore || wholeMap(r) != "" || slices.ContainsFunc(r.Terms, mayReadOriginal)
	d := r.Destination()
	if !d.Prefix.IsValid() {
		d.Prefix = rangePrefix(r)
	}
	s, ports := shapeOf(d), []uint16{d.Port}
	if !s.port && d.Protocol != 0 {
		if several, coarse := portsOf(r); several != nil {
			s.port, s.coarse, ports = true, coarse, several
		}
	}
	if s == (shape{}) || actsBeforeTests(r) {
		x.wild = append(x.wild, int32(at))
		return
	}
	n := slices.Index(x.shapes, s)
	if n < 0 {
		n, x.shapes, x.counts = len(x.shapes), append(x.shapes, s), append(x.counts, 0)
	}
	x.counts[n]++
	for _, port := range ports {
		x.keyed = append(x.keyed, keyedRule(s.key(d.Prefix.Addr(), d.Protocol, port))<<32|keyedRule(at))
	}
}

// changesPacket reports whether a term does more than test.
func changesPacket(term ruleset.Term) bool {
	switch t := term.(type) {
	case ruleset.SetMark, ruleset.Assign, *ruleset.AssignFromMap, ruleset.Remember, ruleset.Track:
		return true
	case ruleset.Recall:
		return t.Update || t.Remove
	}
	return false
}

// actsBeforeTests reports whether a rule may change a packet that it doesn't match, so that it can't be skipped.
func actsBeforeTests(r *ruleset.Rule) bool {
	first := slices.IndexFunc(r.Terms, changesPacket)
	return first >= 0 && slices.ContainsFunc(r.Terms[first:], func(term ruleset.Term) bool {
		_, isComment := term.(ruleset.Comment)
		return !isComment && !changesPacket(term)
	})
}

// bearsOnNAT reports whether another program's rule can change what becomes of a whole origin's translation.
// One that depends on the interface or the mark that a packet comes with is taken not to, unless it exempts.
func bearsOnNAT(id ruleset.TableID, c *ruleset.Chain, r *ruleset.Rule) bool {
	if c.Base != nil && !c.Base.NAT || r.Action == nil && !slices.ContainsFunc(r.Terms, changesPacket) {
		return false
	}
	return !slices.ContainsFunc(r.Terms, func(term ruleset.Term) bool {
		switch term := term.(type) {
		case ruleset.Never:
			return true
		case ruleset.OnInterface:
			return !term.Out && !exempts(id, c, r.Action)
		case ruleset.MarkIs, ruleset.Opaque, ruleset.InIPSet, ruleset.Chance:
			return !exempts(id, c, r.Action)
		}
		return false
	})
}

// exempts reports whether another program's rule takes packets out of the way of
// its later rules. If it can't be judged then neither can those, so it is taken to match.
func exempts(id ruleset.TableID, c *ruleset.Chain, action ruleset.Action) bool {
	sharedTable := dataplane.BackendOf(id) != dataplane.BackendNone
	return action == ruleset.Return && (!sharedTable || c.Base == nil) || action == ruleset.Accept && !sharedTable
}

func (x *index) find(key dep) []keyedRule {
	from, _ := slices.BinarySearch(x.keyed, keyedRule(key)<<32)
	to := from
	for to < len(x.keyed) && x.keyed[to].key() == key {
		to++
	}
	return x.keyed[from:to]
}

// differences calls changed for what traces would see differently in y than in x.
// kube-proxy shuffles its dispatch chain at each sync, which changes nothing.
func differences(x, y *index, changed func(dep)) {
	same := func(i, j int32) bool { return x.chain.Rules[i].Sum == y.chain.Rules[j].Sum }
	if !slices.EqualFunc(x.wild, y.wild, same) ||
		slices.ContainsFunc(y.shapes, func(s shape) bool { return !slices.Contains(x.shapes, s) }) {
		changed(x.whole)
	}
	for a, b := x.keyed, y.keyed; len(a) > 0 || len(b) > 0; {
		switch {
		case len(b) == 0 || len(a) > 0 && a[0].key() < b[0].key():
			changed(a[0].key())
			a = a[1:]
		case len(a) == 0 || b[0].key() < a[0].key():
			changed(b[0].key())
			b = b[1:]
		default:
			if x.wildBefore(a[0]) != y.wildBefore(b[0]) || !same(a[0].at(), b[0].at()) {
				changed(a[0].key())
			}
			a, b = a[1:], b[1:]
		}
	}
}
