package trace

import (
	"cmp"
	"slices"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/ruleset"
)

// purpose is what an index is for. Each leaves out the rules that can't matter to it.
type purpose uint8

const (
	forProxy purpose = iota
	forFirewall
)

type indexKey struct {
	chain *ruleset.Chain
	purpose
}

// index finds the rules of a chain that can match a destination, so that a
// trace does not walk past every other Service's.
type index struct {
	chain   *ruleset.Chain
	purpose purpose
	order   dep
	// wild lists the rules that every packet must be tested against.
	wild      []int32
	byPassage map[passage][]int32
	// keyed is sorted by key, and then by position.
	keyed []keyedRule
	// shapes starts with the two that kube-proxy uses, so that a chain's first such rule voids only its own key.
	shapes []shape
	counts []int
	// targets names the chains that another program's chain leads to: for the firewall all that are
	// followed, and otherwise kube-proxy's.
	targets []string

	// These are for the firewall. A reply's destination is not known, so forReplies lists every rule that may pass it.
	powers
	forReplies []int32
	unfollowed map[int32]bool
}

type keyedRule struct {
	key dep
	at  int32
	// wildBefore places the rule among the wild ones.
	wildBefore int32
}

func (t *Tracer) indexOf(id ruleset.TableID, c *ruleset.Chain, purpose purpose) *index {
	key := indexKey{c, purpose}
	x := t.indexes[key]
	if x != nil {
		return x
	}
	x = &index{chain: c, shapes: []shape{{bits: int16(t.site.NodeAddr.BitLen()), port: true}, {port: true}}}
	x.counts, x.purpose, x.order = []int{0, 0}, purpose, orderDep(id, c.Name)
	if purpose == forProxy {
		if dataplane.RoleOf(id, c.Name) == dataplane.Fixed {
			x.keyed = make([]keyedRule, 0, len(c.Rules))
		}
		t.indexForProxy(id, x)
	} else {
		t.indexForFirewall(id, x)
	}
	slices.SortFunc(x.keyed, func(a, b keyedRule) int {
		return cmp.Compare(uint64(a.key)<<32|uint64(a.at), uint64(b.key)<<32|uint64(b.at))
	})
	t.indexes[key] = x
	return x
}

// add indexes a rule, and reports whether its key holds a port.
func (x *index) add(at int) bool {
	r := &x.chain.Rules[at]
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
	if s == (shape{}) {
		x.wild = append(x.wild, int32(at))
		return false
	}
	n := slices.Index(x.shapes, s)
	if n < 0 {
		n, x.shapes, x.counts = len(x.shapes), append(x.shapes, s), append(x.counts, 0)
	}
	x.counts[n]++
	for _, port := range ports {
		x.keyed = append(x.keyed, keyedRule{s.key(d.Prefix.Addr(), d.Protocol, port), int32(at), int32(len(x.wild))})
	}
	return s.port
}

func (t *Tracer) indexForProxy(id ruleset.TableID, x *index) {
	f := &frame{table: &ruleset.Table{ID: id}, chain: x.chain, role: dataplane.RoleOf(id, x.chain.Name)}
	for i := range x.chain.Rules {
		r := &x.chain.Rules[i]
		name, jumps := ruleset.Target(r.Action)
		switch {
		case f.role != dataplane.Foreign:
		case jumps && dataplane.RoleOf(id, name) != dataplane.Foreign:
			x.targets = append(x.targets, name)
		case t.irrelevant(f, r):
			continue
		}
		x.add(i)
	}
}

// irrelevant reports whether another program's rule can't bear on NAT.
func (t *Tracer) irrelevant(f *frame, r *ruleset.Rule) bool {
	if f.chain.Base != nil && !f.chain.Base.NAT {
		return true
	}
	marks := slices.ContainsFunc(r.Terms, func(term ruleset.Term) bool { _, ok := term.(ruleset.SetMark); return ok })
	return r.Action == nil && !marks || slices.ContainsFunc(r.Terms, func(term ruleset.Term) bool {
		switch term := term.(type) {
		case ruleset.Never:
			return true
		case ruleset.AddrIn: // such a rule counts only if it covers the node, every pod or everything
			return term.Side == ruleset.Src && !exempts(f, r.Action) &&
				t.singlesOut(term) && !term.Prefix().Contains(t.site.NodeAddr)
		case ruleset.OnInterface:
			return !term.Out && !exempts(f, r.Action)
		case ruleset.MarkIs:
			return !exempts(f, r.Action)
		}
		return neverJudged(term) && !exempts(f, r.Action)
	})
}

func (t *Tracer) indexForFirewall(id ruleset.TableID, x *index) {
	rules, proxyChain := x.chain.Rules, dataplane.RoleOf(id, x.chain.Name) != dataplane.Foreign
	followed := slices.Collect(dataplane.Followed(id, x.chain))
	x.unfollowed = map[int32]bool{}
	for i := range rules {
		r := &rules[i]
		isFollowed := len(followed) > 0 && followed[0] == r
		if isFollowed {
			followed = followed[1:]
			x.targets = appendTargets(x.targets, r.Action)
		}
		drops := r.Action == ruleset.Drop || r.Action == ruleset.Reject
		if !isFollowed && (!drops || slices.ContainsFunc(r.Terms, usesNamedSet)) {
			x.unfollowed[int32(i)] = true
		}
		can, matters := t.weigh(r, proxyChain, isFollowed)
		if !matters {
			continue
		}
		x.powers.add(can)
		if byPort := x.add(i); !byPort || !drops {
			x.forReplies = append(x.forReplies, int32(i))
		}
	}
}

func usesNamedSet(term ruleset.Term) bool {
	in, ok := term.(*ruleset.InSet)
	return ok && in.Set.Inline == nil
}

func appendTargets(targets []string, a ruleset.Action) []string {
	if name, ok := ruleset.Target(a); ok {
		return append(targets, name)
	}
	if m, ok := a.(*ruleset.Dispatch); ok && m.Set.Inline != nil {
		for _, e := range m.Set.Inline.List {
			targets = appendTargets(targets, e.Action)
		}
	}
	return targets
}

func (x *index) find(key dep) []keyedRule {
	from, _ := slices.BinarySearchFunc(x.keyed, key, func(r keyedRule, key dep) int { return cmp.Compare(r.key, key) })
	to := from
	for to < len(x.keyed) && x.keyed[to].key == key {
		to++
	}
	return x.keyed[from:to]
}

// differences calls changed for what traces would see differently in y than in x.
// kube-proxy shuffles its dispatch chain at each sync, which changes nothing.
// whole stands for the rules that have no key.
func differences(x, y *index, whole dep, changed func(dep)) {
	same := func(i, j int32) bool {
		return x.chain.Rules[i].Sum == y.chain.Rules[j].Sum && x.unfollowed[i] == y.unfollowed[j]
	}
	if !slices.EqualFunc(x.wild, y.wild, same) || !slices.EqualFunc(x.forReplies, y.forReplies, same) ||
		slices.ContainsFunc(y.shapes, func(s shape) bool { return !slices.Contains(x.shapes, s) }) {
		changed(whole)
	}
	for a, b := x.keyed, y.keyed; len(a) > 0 || len(b) > 0; {
		switch {
		case len(b) == 0 || len(a) > 0 && a[0].key < b[0].key:
			changed(a[0].key)
			a = a[1:]
		case len(a) == 0 || b[0].key < a[0].key:
			changed(b[0].key)
			b = b[1:]
		default:
			if a[0].wildBefore != b[0].wildBefore || !same(a[0].at, b[0].at) {
				changed(a[0].key)
			}
			a, b = a[1:], b[1:]
		}
	}
}
