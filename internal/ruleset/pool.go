package ruleset

import (
	"slices"
	"strings"
)

// Pool lets rules share what tens of thousands of them have alike. The zero value is ready to use.
type Pool struct{ lists map[Term][]Term }

// Finish returns a rule in its lasting form, which holds on to none of its
// arguments' memory. Most of a large ruleset's bytes are comments, so one is
// kept only where it can name a Service or explain an obstacle.
func (p *Pool) Finish(r Rule, comment string) Rule {
	_, keep := r.Action.(Opaque)
	for _, t := range r.Terms {
		switch t.(type) {
		case PortIn, Opaque:
			keep = r.Action != nil
		}
	}
	if r.Action == Jump(markMasquerade) {
		r.Action, keep = Jump(markMasquerade), false // the constant needs no allocation
	}
	if keep && comment != "" {
		r.Terms = append(r.Terms, Comment(strings.Clone(comment)))
	}
	r.Terms = p.share(r.Terms)
	return r
}

func (p *Pool) share(terms []Term) []Term {
	switch len(terms) {
	case 0:
		return nil
	case 1:
		switch t := terms[0].(type) {
		case ProtocolIs, Chance:
			if p.lists == nil {
				p.lists = map[Term][]Term{}
			}
			if p.lists[t] == nil {
				p.lists[t] = []Term{t}
			}
			return p.lists[t]
		}
	}
	return slices.Clone(terms)
}
