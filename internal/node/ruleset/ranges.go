package ruleset

import (
	"cmp"
	"iter"
	"slices"
	"strings"
)

// KeyRange is the keys that an element holds: each field from its value in From to that in To.
type KeyRange struct {
	From, To string
	Element  *Element
}

// Ranges yields what each element holds, for keys of some number of fields. A catch-all comes last, with no keys.
func (s *Set) Ranges(fields int) iter.Seq[KeyRange] {
	return func(yield func(KeyRange) bool) {
		var edges []*Element
		var catchAll *Element
		for e := range s.Elements() {
			switch {
			case e.Key == "":
				catchAll = e
			case s.Interval && fields == 1 && e.Through == "":
				edges = append(edges, e)
			case !e.Except && !yield(KeyRange{e.Key, cmp.Or(e.Through, e.Key), e}):
				return
			}
		}
		sortEdges(edges)
		for i, e := range edges {
			last := strings.Repeat("\xff", len(e.Key))
			if i+1 < len(edges) {
				last = keyBefore(edges[i+1].Key)
			}
			if !e.Ends && !yield(KeyRange{e.Key, last, e}) {
				return
			}
		}
		if catchAll != nil {
			yield(KeyRange{Element: catchAll})
		}
	}
}

// sortEdges orders the elements of a set of plain intervals, in which a range lasts until the next key.
// The keys are big-endian, so that they sort. Where one range ends and another starts, the end comes first.
func sortEdges(edges []*Element) {
	slices.SortFunc(edges, func(a, b *Element) int {
		return cmp.Or(cmp.Compare(a.Key, b.Key), cmp.Compare(len(b.ID()), len(a.ID())))
	})
}

func keyBefore(key string) string {
	before := []byte(key)
	for i := range slices.Backward(before) {
		if before[i]--; before[i] != 0xff {
			break
		}
	}
	return string(before)
}

// narrowest returns the narrowest of an ipset's networks that holds a key, unless that is an exception.
// A set of networks and interfaces goes by the address alone, and only then looks at the interface: see "multi" in
// https://github.com/torvalds/linux/blob/v6.1/net/netfilter/ipset/ip_set_hash_gen.h.
func (s *Set) narrowest(fields []Field, key []byte) *Element {
	end, leading := len(key), fields
	if fields[len(fields)-1].IsName() {
		end, leading = end-FieldOutName.Size(0), fields[:len(fields)-1]
	}
	var best *Element
	for e := range s.Elements() {
		if len(e.Through) != len(key) {
			continue
		}
		if network := (Element{Key: e.Key[:end], Through: e.Through[:end]}); !network.Spans(leading, key[:end]) {
			continue
		}
		narrower := 1
		if best != nil {
			narrower = cmp.Or(cmp.Compare(e.Key[:end], best.Key[:end]),
				cmp.Compare(best.Through[:end], e.Through[:end]))
		}
		if narrower > 0 || narrower == 0 && e.Spans(fields, key) {
			best = e
		}
	}
	if best == nil || best.Except || !best.Spans(fields, key) {
		return nil
	}
	return best
}
