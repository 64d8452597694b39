package trace

import (
	"cmp"
	"encoding/binary"
	"iter"
	"net/netip"
	"slices"

	"github.com/cespare/xxhash/v2"

	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/ruleset"
)

// dep is a digest of something that a trace looked at. When that changes the
// trace is repeated, so a collision costs only time.
type dep uint32

func tableDep(id ruleset.TableID, kind uint64, name string) dep {
	return dep((xxhash.Sum64String(name) + xxhash.Sum64String(id.Name)*(2*(kind<<2|uint64(id.Engine))+1)) >> 32)
}

// nameDep stands for a chain, or for the rules of an indexed one that have no key.
func nameDep(id ruleset.TableID, chain string) dep { return tableDep(id, 0, chain) }

// orderDep stands for any change at all to an indexed chain.
func orderDep(id ruleset.TableID, chain string) dep { return tableDep(id, 1, chain) }

// setDep stands for any change to a set.
func setDep(id ruleset.TableID, set string) dep { return tableDep(id, 2, set) }

// elementDep stands for one key, in every set.
func elementDep(key string) dep { return dep(xxhash.Sum64String(key)) }

// shape is which parts of the destination a rule fixes.
type shape struct {
	bits int16
	port bool // and protocol
}

// key is a digest of a destination, cut down to a shape.
func (s shape) key(dst netip.Addr, protocol inet.Protocol, port uint16) dep {
	prefix, _ := dst.Prefix(int(s.bits))
	var b [20]byte
	if s.bits > 0 {
		*(*[16]byte)(b[:]) = prefix.Addr().As16()
	}
	if b[16] = byte(s.bits); s.port {
		b[17] = byte(protocol)
		binary.BigEndian.PutUint16(b[18:], port)
	}
	return dep(xxhash.Sum64(b[:]))
}

// destination is what a rule requires of a packet's destination.
type destination struct {
	prefix   netip.Prefix
	protocol inet.Protocol
	port     uint16
}

func destinationOf(r *ruleset.Rule) destination {
	var d destination
	for _, term := range r.Terms {
		switch t := term.(type) {
		case ruleset.AddrIn:
			if t.Side == ruleset.Dst && !t.Not {
				d.prefix = t.Prefix()
			}
		case ruleset.ProtocolIs:
			if !t.Not {
				d.protocol = t.Protocol
			}
		case ruleset.PortIn:
			if t.From == t.To && !t.Not {
				d.port = t.From
			}
		}
	}
	return d
}

func (d destination) shape() shape {
	return shape{bits: int16(max(d.prefix.Bits(), 0)), port: d.port != 0 && d.protocol != 0}
}

// index finds the rules of a chain that can match a destination, so that a
// trace does not walk past every other Service's.
type index struct {
	chain *ruleset.Chain
	// wild lists the rules that every packet must be tested against.
	wild []int32
	// keyed is sorted by key, and then by position.
	keyed []keyedRule
	// shapes always has the two that kube-proxy uses, so that a chain's first such rule invalidates no more than its own key.
	shapes []shape
	counts []int
}

type keyedRule struct {
	key dep
	at  int32
	// wildBefore places the rule among the wild ones.
	wildBefore int32
}

func (t *Tracer) newIndex(id ruleset.TableID, c *ruleset.Chain) *index {
	x := &index{chain: c, shapes: []shape{{int16(t.site.NodeAddr.BitLen()), true}, {0, true}}, counts: []int{0, 0}}
	f := frame{table: &ruleset.Table{ID: id}, chain: c, own: id.Role(c.Name) != ruleset.Foreign}
	for i := range c.Rules {
		r := &c.Rules[i]
		if !f.own && t.irrelevant(f, r) {
			continue
		}
		d := destinationOf(r)
		s := d.shape()
		if s == (shape{}) {
			x.wild = append(x.wild, int32(i))
			continue
		}
		n := slices.Index(x.shapes, s)
		if n < 0 {
			n, x.shapes, x.counts = len(x.shapes), append(x.shapes, s), append(x.counts, 0)
		}
		x.counts[n]++
		x.keyed = append(x.keyed, keyedRule{s.key(d.prefix.Addr(), d.protocol, d.port), int32(i), int32(len(x.wild))})
	}
	slices.SortFunc(x.keyed, func(a, b keyedRule) int { return cmp.Or(cmp.Compare(a.key, b.key), cmp.Compare(a.at, b.at)) })
	return x
}

// irrelevant reports whether another program's rule can't affect any trace.
func (t *Tracer) irrelevant(f frame, r *ruleset.Rule) bool {
	id := f.table.ID
	if name, ok := ruleset.Target(r.Action); ok && id.Role(name) != ruleset.Foreign {
		return false
	}
	if r.Action == nil || id.Name == ruleset.FilterTable && id.Backend() != ruleset.BackendNone && f.chain.Base != nil && !f.chain.Base.NAT {
		return true
	}
	return slices.ContainsFunc(r.Terms, func(term ruleset.Term) bool {
		switch term := term.(type) {
		case ruleset.Never:
			return true
		case ruleset.AddrIn:
			// Such a rule counts only if it covers the node, every pod or everything.
			covers := func(p netip.Prefix) bool { return term.Prefix().Bits() <= p.Bits() && term.Prefix().Overlaps(p) }
			return term.Side == ruleset.Src && !term.Not && !exempts(f, r.Action) &&
				!term.Prefix().Contains(t.site.NodeAddr) && !slices.ContainsFunc(t.site.PodCIDRs, covers)
		case ruleset.Opaque, ruleset.FromInterface, ruleset.MarkIs, ruleset.Chance, ruleset.Recall:
			return !exempts(f, r.Action)
		}
		return false
	})
}

func (x *index) find(key dep) []keyedRule {
	from, _ := slices.BinarySearchFunc(x.keyed, key, func(r keyedRule, key dep) int { return cmp.Compare(r.key, key) })
	to := from
	for to < len(x.keyed) && x.keyed[to].key == key {
		to++
	}
	return x.keyed[from:to]
}

// candidates yields, in order, the rules that a packet must be tested against.
func (w *walker) candidates(f frame, p packet) iter.Seq[*ruleset.Rule] {
	return func(yield func(*ruleset.Rule) bool) {
		rules := f.chain.Rules
		x := w.indexOf(f)
		if x == nil {
			for i := range rules {
				if !yield(&rules[i]) {
					return
				}
			}
			return
		}
		keyed, wild := w.keyedFor(f, x, p), x.wild
		for len(keyed) > 0 || len(wild) > 0 {
			var at int32
			if len(wild) == 0 || len(keyed) > 0 && keyed[0].at < wild[0] {
				at, keyed = keyed[0].at, keyed[1:]
			} else {
				at, wild = wild[0], wild[1:]
			}
			if !yield(&rules[at]) {
				return
			}
		}
	}
}

func (w *walker) keyedFor(f frame, x *index, p packet) []keyedRule {
	var keyed []keyedRule
	for i, s := range x.shapes {
		key := s.key(p.Dst, p.Protocol, p.Port)
		if w.depend(key); x.counts[i] == 0 {
			continue
		}
		switch found := x.find(key); {
		case len(keyed) == 0:
			keyed = found
		case len(found) > 0:
			// The order between keys is in no key's digest.
			w.depend(orderDep(f.table.ID, f.chain.Name))
			keyed = slices.Concat(keyed, found)
			slices.SortFunc(keyed, func(a, b keyedRule) int { return cmp.Compare(a.at, b.at) })
		}
	}
	return keyed
}

// indexOf returns nil for a chain that serves one Service, which is read whole.
func (t *Tracer) indexOf(f frame) *index {
	x := t.indexByChain[f.chain]
	if x == nil && f.table.ID.Role(f.chain.Name) != ruleset.PerService {
		x = t.newIndex(f.table.ID, f.chain)
		t.indexByChain[f.chain] = x
	}
	return x
}

// differences calls changed for what traces would see differently in y than in x.
// kube-proxy shuffles its dispatch chain at each sync, which changes nothing.
func differences(id ruleset.TableID, x, y *index, changed func(dep)) {
	changed(orderDep(id, x.chain.Name))
	sameWild := slices.EqualFunc(x.wild, y.wild, func(i, j int32) bool { return x.chain.Rules[i].Sum == y.chain.Rules[j].Sum })
	if !sameWild || slices.ContainsFunc(y.shapes, func(s shape) bool { return !slices.Contains(x.shapes, s) }) {
		changed(nameDep(id, x.chain.Name))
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
			if a[0].wildBefore != b[0].wildBefore || x.chain.Rules[a[0].at].Sum != y.chain.Rules[b[0].at].Sum {
				changed(a[0].key)
			}
			a, b = a[1:], b[1:]
		}
	}
}
