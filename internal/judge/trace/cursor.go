package trace

import (
	"cmp"
	"slices"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/ruleset"
)

// cursor steps, in order, through the rules that a packet must be tested against.
type cursor struct {
	wild  []int32
	keyed []keyedRule
	// whole is set when every rule is one.
	whole bool
	at    int
}

// next moves a frame to the next rule, and reports whether there is one.
func (c *cursor) next(f *frame) bool {
	switch f.keyed = false; {
	case c.whole && c.at < len(f.chain.Rules):
		c.at++
	case len(c.keyed) > 0 && (len(c.wild) == 0 || c.keyed[0].at < c.wild[0]):
		c.at, c.keyed, f.keyed = int(c.keyed[0].at)+1, c.keyed[1:], true
	case len(c.wild) > 0:
		c.at, c.wild = int(c.wild[0])+1, c.wild[1:]
	default:
		return false
	}
	f.at = c.at
	return true
}

// candidates returns the rules to walk. A chain that serves one Service is read whole.
func (w *walker) candidates(f *frame, p *packet) cursor {
	if f.role == dataplane.PerService || w.record != nil && !f.own {
		return cursor{whole: true}
	}
	x := f.index
	if x == nil {
		x = w.indexOf(f.table.ID, f.chain, forProxy)
	}
	w.ask(p, question{index: x})
	return cursor{wild: w.wildFor(f, x, p), keyed: w.keyedFor(x, p.Key)}
}

// screened returns the rules to screen.
func (w *walker) screened(f *frame, x *index, p *packet) cursor {
	switch {
	case w.record != nil:
		return cursor{whole: true}
	case p.reply:
		return cursor{wild: w.wildFor(f, x, p)}
	}
	w.ask(p, question{index: x})
	return cursor{wild: w.wildFor(f, x, p), keyed: w.keyedFor(x, p.Key)}
}

// passage is the interfaces that a packet passes by.
type passage struct {
	in, out link
	reply   bool
}

// wildFor returns the rules without a key, less those for other interfaces, of which a chain may have thousands.
func (w *walker) wildFor(f *frame, x *index, p *packet) []int32 {
	const fewRules, mostPassages = 32, 512
	all := x.wild
	if p.reply && x.purpose == forFirewall {
		all = x.forReplies
	}
	if len(all) <= fewRules || f.job == translates {
		return all
	}
	by := passage{w.link(f, p, false), w.link(f, p, true), p.reply}
	rules, ok := x.byPassage[by]
	if ok {
		return rules
	}
	elsewhere := func(term ruleset.Term) bool {
		t, ok := term.(ruleset.OnInterface)
		return ok && (t.Out && by.out.is(t) == no || !t.Out && by.in.is(t) == no)
	}
	for _, at := range all {
		if !slices.ContainsFunc(x.chain.Rules[at].Terms, elsewhere) {
			rules = append(rules, at)
		}
	}
	if len(rules) == len(all) {
		rules = all
	}
	if x.byPassage == nil || len(x.byPassage) >= mostPassages {
		x.byPassage = map[passage][]int32{}
	}
	x.byPassage[by] = rules
	return rules
}

func (w *walker) keyedFor(x *index, p ruleset.Key) []keyedRule {
	if last := &w.shapeKeys; last.of != p {
		last.of = p
		for i := range last.keys {
			last.keys[i] = x.shapes[i].key(p.Dst, p.Protocol, p.Port)
		}
	}
	var keyed []keyedRule
	for i, s := range x.shapes {
		var key dep
		if i < len(w.shapeKeys.keys) {
			key = w.shapeKeys.keys[i]
		} else {
			key = s.key(p.Dst, p.Protocol, p.Port)
		}
		if w.depend(key); x.counts[i] == 0 {
			continue
		}
		switch found := x.find(key); {
		case len(keyed) == 0:
			keyed = found
		case len(found) > 0:
			// The order between keys is in no key's digest.
			w.depend(x.order)
			keyed = slices.Concat(keyed, found)
			slices.SortFunc(keyed, func(a, b keyedRule) int { return cmp.Compare(a.at, b.at) })
		}
	}
	return keyed
}
