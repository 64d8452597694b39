package trace

import (
	"bytes"
	"slices"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/ruleset"
)

// reads is what the trace of one frontend has looked at.
type reads struct {
	deps []dep
	// questions is what it has asked about the frontend's address.
	questions []question
	// seen catches most repeats among deps, and the rest are removed at the end.
	seen [256]dep
}

func (r *reads) forget() {
	r.deps, r.questions = r.deps[:0], r.questions[:0]
	clear(r.seen[:])
}

func (r *reads) depend(d dep) {
	if seen := &r.seen[int(d)%len(r.seen)]; *seen != d || d == 0 {
		*seen, r.deps = d, append(r.deps, d)
	}
}

func (r *reads) sortedDeps() []dep {
	slices.Sort(r.deps)
	return slices.Clone(slices.Compact(r.deps))
}

func (r *reads) ask(q question) {
	if len(r.questions) <= maxQuestions && !slices.ContainsFunc(r.questions, q.equal) {
		r.questions = append(r.questions, q)
	}
}

func (v *view) isToFrontend(p *netfilter.Packet) bool { return p.Dst.Addr == v.to.Addr }

// noteRules notes what the rules that are about to run look at, beside the sets that they search by a key.
func (v *view) noteRules(f *netfilter.Frame, p *netfilter.Packet) {
	if v.purpose != forProxy {
		return
	}
	toFrontend := v.isToFrontend(p)
	note := func(r *ruleset.Rule, keyed bool) {
		if name := wholeMap(r); name != "" {
			v.depend(setDep(f.Table.ID, name))
		}
		for _, term := range r.Terms {
			if mayReadOriginal(term) {
				v.askExactAddress()
			}
			if !toFrontend || !testsDestination(term) {
				continue
			}
			// The index has already asked about the one address that a keyed rule is for.
			if _, named := namesAddress(term); !named || !keyed {
				addresses, _, _, _ := rangeOf(term)
				v.ask(question{addresses: addresses})
			}
		}
	}
	if f.Only == nil {
		for i := range f.Chain.Rules {
			note(&f.Chain.Rules[i], false)
		}
	}
	for _, at := range f.Only {
		note(&f.Chain.Rules[at], true)
	}
}

// wholeMap names the map among all of whose elements a rule picks, or returns "".
func wholeMap(r *ruleset.Rule) string {
	if pick, ok := r.Action.(*ruleset.Pick); ok && pick.Fields == nil {
		return pick.Set.Name
	}
	return ""
}

// mayReadOriginal reports whether a term can test conntrack's copy of the frontend's address.
func mayReadOriginal(term ruleset.Term) bool {
	switch term.(type) {
	case *ruleset.FieldBetween, *ruleset.AnyOf:
		return true
	}
	return false
}

func testsDestination(term ruleset.Term) bool {
	switch t := term.(type) {
	case ruleset.AddrIn:
		return t.Side == ruleset.Dst
	case ruleset.AddrBetween:
		return t.Side == ruleset.Dst
	}
	return false
}

func (v *view) askExactAddress() {
	v.ask(question{addresses: netipx.IPRangeFrom(v.to.Addr, v.to.Addr)})
}

// noteLookup notes the search of a set for a key.
func (v *view) noteLookup(set *ruleset.Set, fields []ruleset.Field, key []byte) {
	if set.Name != "" && !set.Interval {
		v.depend(elementDep(key))
	}
	if v.notesSources && slices.Contains(fields, ruleset.FieldSrc) {
		if set.Name != "" {
			v.depend(v.set)
		}
		v.noteSources(set, fields, key)
	}
	v.key, _ = v.to.Addr.AppendBinary(v.key[:0])
	if !bytes.Contains(key, v.key) {
		return
	}
	byFrontend := func(f ruleset.Field) bool {
		return f == ruleset.FieldDst || f == ruleset.FieldProtocol || f == ruleset.FieldPort
	}
	if slices.IndexFunc(fields, func(f ruleset.Field) bool { return !byFrontend(f) }) < 0 {
		v.ask(question{set: set, fields: fields})
	} else {
		v.askExactAddress()
	}
}

// noteSources notes the ranges of clients that a set holds for a key's other fields.
func (v *view) noteSources(set *ruleset.Set, fields []ruleset.Field, key []byte) {
	at := ruleset.Layout(fields, len(key))[slices.Index(fields, ruleset.FieldSrc)]
	for r := range set.Ranges(len(fields)) {
		if len(r.From) != len(key) {
			continue
		}
		v.key = append(v.key[:0], key...)
		copy(v.key[at.From:at.To], r.From[at.From:at.To])
		if (&ruleset.Element{Key: r.From, Through: r.To}).Spans(fields, v.key) {
			v.noteSourceRange(netipx.IPRangeFrom(ruleset.ParseKey(fields, r.From).Src, ruleset.ParseKey(fields, r.To).Src))
		}
	}
}

func (v *view) noteSourceRange(r netipx.IPRange) {
	if n := len(v.sourceRanges); v.site.Family.Has(r.From()) && (n == 0 || v.sourceRanges[n-1] != r) {
		v.sourceRanges = append(v.sourceRanges, r)
	}
}
