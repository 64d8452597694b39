package trace

import (
	"cmp"
	"encoding/binary"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/ruleset"
)

// wholeSet returns a set, and makes the trace depend on all of it.
func (w *walker) wholeSet(f *frame, ref ruleset.SetRef) *ruleset.Set {
	if ref.Inline != nil {
		return ref.Inline
	}
	w.depend(setDep(f.table.ID, ref.Name))
	return f.table.Sets.Get(ref.Name)
}

// find looks a packet up in a set of its table, and reports whether that can be judged.
func (w *walker) find(f *frame, l ruleset.Lookup, p *packet) (_ *ruleset.Element, judged bool) {
	switch {
	case slices.Contains(l.Fields, ruleset.FieldState):
		const established, isNew = 1 << 1, 1 << 3 // NF_CT_STATE_BIT
		state := uint32(isNew)
		if p.reply {
			state = established
		}
		return l.Set.Inline.Find(l.Fields, binary.NativeEndian.AppendUint32(w.key[:0], state)), true
	case l.ByInterface():
		link := w.link(f, p, l.Fields[0] == ruleset.FieldOutName)
		if !link.known || link.perPod || f.job == translates {
			return nil, false
		}
		key := make([]byte, l.Set.Inline.KeyLen)
		copy(key, link.name)
		return l.Set.Inline.Find(l.Fields, key), true
	case !f.own && w.unknownField(l.Fields, p):
		return nil, false
	}
	set := l.Set.Inline
	if set == nil {
		set = f.table.Sets.Get(l.Set.Name)
	}
	if set == nil || set.Interval {
		w.wholeSet(f, l.Set)
	}
	if set == nil {
		return nil, true
	}
	return w.search(f.table.ID, l.Set.Name, set, l.Fields, p.Key, p), true
}

// sharedChoices returns the element for each number of a pick among a map that many frontends share.
// The trace depends only on its own keys, so one Service's change retraces no other.
func (w *walker) sharedChoices(f *frame, a *ruleset.Pick, p *packet) (elements []*ruleset.Element) {
	// No other address has these elements.
	w.ask(p, question{addresses: netipx.IPRangeFrom(p.Dst, p.Dst)})
	set := cmp.Or(a.Set.Inline, f.table.Sets.Get(a.Set.Name))
	if set == nil {
		w.wholeSet(f, a.Set)
		return nil
	}
	for key := range a.Keys(p.Key) {
		if w.steps++; w.steps > maxSteps {
			w.giveUp(f, "too many choices to follow")
			return nil
		}
		w.depend(elementDep(key))
		if e := set.Find(a.Fields, key); e != nil {
			elements = append(elements, e)
		}
	}
	return elements
}

// unknownField reports whether a key holds the client's address or port, when those aren't known.
func (w *walker) unknownField(fields []ruleset.Field, p *packet) bool {
	if p.reply {
		return slices.Contains(fields, ruleset.FieldPort) || slices.Contains(fields, ruleset.FieldDst)
	}
	return slices.Contains(fields, ruleset.FieldSrc) && !w.exact
}

// search finds a key in a set, where FieldSrc is the client's address.
func (w *walker) search(
	id ruleset.TableID, name string, set *ruleset.Set, fields []ruleset.Field, key ruleset.Key, p *packet,
) *ruleset.Element {
	if !w.exact && !p.reply && slices.Contains(fields, ruleset.FieldSrc) {
		if p.translated != untranslated && !set.Interval {
			return nil // a set of hairpins, which are traced apart
		}
		w.depend(setDep(id, name))
		w.noteSources(set, fields, key)
	}
	if slices.Contains(fields, ruleset.FieldDst) {
		w.ask(p, question{set: set, fields: fields})
	}
	if w.key = key.Append(w.key[:0], fields); name != "" && !set.Interval {
		w.depend(elementDep(w.key))
	}
	return set.Find(fields, w.key)
}

// noteSources notes the ranges of clients that a set holds for a key's other fields.
func (w *walker) noteSources(set *ruleset.Set, fields []ruleset.Field, key ruleset.Key) {
	for e := range set.Elements() {
		first, last := ruleset.ParseKey(fields, e.Key), ruleset.ParseKey(fields, e.Through)
		if !first.Src.IsValid() {
			continue
		}
		key.Src = first.Src
		w.key = key.Append(w.key[:0], fields)
		switch {
		case len(fields) == 1 && set.Interval: // each element starts a range or ends one
			w.noteRange(netipx.IPRangeFrom(first.Src, w.everyone.To()))
		case e.Through == "" && e.Key == string(w.key):
			w.noteRange(netipx.IPRangeFrom(first.Src, first.Src))
		case e.Through != "" && e.Spans(fields, w.key):
			w.noteRange(netipx.IPRangeFrom(first.Src, last.Src))
		}
	}
}

// inIPSet tests one of kube-proxy's ipsets.
func (w *walker) inIPSet(t ruleset.InIPSet, p *packet) answer {
	set := w.ipvsSet(t.Set)
	if set == nil {
		return unjudged
	}
	if set.Interval {
		w.depend(setDep(w.ipvsID, t.Set))
	}
	// A set's dimensions are its address, its port and its second address, as far as it has them.
	key, sources := ruleset.Key{Protocol: p.Protocol, Port: p.Port}, t.Sources
	for _, field := range set.Fields {
		bySource := sources&1 != 0
		switch {
		case field == ruleset.FieldProtocol:
			continue
		case field == ruleset.FieldPort && bySource, field == ruleset.FieldSrc && !bySource:
			return unjudged
		case field == ruleset.FieldSrc:
			key.Src = p.Src
		case field == ruleset.FieldDst && !bySource:
			key.Dst = p.Dst
		case field == ruleset.FieldDst && w.exact:
			key.Dst = p.Src
		case field == ruleset.FieldDst: // only the node itself sends from a Service's address
			return is(false, t.Not)
		}
		sources >>= 1
	}
	return is(w.search(w.ipvsID, t.Set, set, set.Fields, key, p) != nil, t.Not)
}

// ipvsSet returns a set of the table that stands for IPVS, or nil.
func (w *walker) ipvsSet(name string) (set *ruleset.Set) {
	if w.ipvs != nil {
		set = w.ipvs.Sets.Get(name)
	}
	if set == nil {
		w.depend(setDep(w.ipvsID, name))
	}
	return set
}

func (w *walker) inIPVSSet(name string, key ruleset.Key, fields ...ruleset.Field) bool {
	set := w.ipvsSet(name)
	w.key = key.Append(w.key[:0], fields)
	w.depend(elementDep(w.key))
	return set != nil && set.Find(fields, w.key) != nil
}

func (w *walker) hasVirtualServer(key ruleset.Key) bool {
	return w.inIPVSSet(dataplane.IPVSServers, key, ruleset.FieldDst, ruleset.FieldProtocol, ruleset.FieldPort)
}

// isBound reports whether an address is the node's in IPVS mode, which binds each Service's.
func (w *walker) isBound(a netip.Addr) bool {
	return w.site.Mode == service.ModeIPVS &&
		w.inIPVSSet(dataplane.IPVSAddresses, ruleset.Key{Dst: a}, ruleset.FieldDst)
}
