package dataplane

import (
	"slices"
	"strings"

	"proxyhealth_exporter/internal/node/ruleset"
)

// Pool lets rules share what tens of thousands of them have alike. The zero value is ready to use.
type Pool struct {
	lists map[ruleset.Term][]ruleset.Term
}

// Finish returns a rule in its lasting form, which holds on to none of its
// arguments' memory. Most of a large ruleset's bytes are comments, so one is
// kept only where it can name a Service or explain an obstacle.
func (p *Pool) Finish(r ruleset.Rule, comment string) ruleset.Rule {
	_, keep := r.Action.(ruleset.Opaque)
	for _, t := range r.Terms {
		switch t.(type) {
		case ruleset.PortIn, ruleset.Opaque:
			keep = r.Action != nil
		}
	}
	// Each endpoint has such a jump, and a constant needs no allocation.
	switch r.Action {
	case ruleset.Jump(markMasquerade):
		r.Action, keep = ruleset.Jump(markMasquerade), false
	case ruleset.Jump(nftMarkMasquerade):
		r.Action = ruleset.Jump(nftMarkMasquerade)
	}
	if keep && comment != "" {
		r.Terms = append(r.Terms, ruleset.Comment(strings.Clone(comment)))
	}
	r.Terms = p.share(r.Terms)
	return r
}

func (p *Pool) share(terms []ruleset.Term) []ruleset.Term {
	switch len(terms) {
	case 0:
		return nil
	case 1:
		switch t := terms[0].(type) {
		case ruleset.ProtocolIs, ruleset.Chance:
			if p.lists == nil {
				p.lists = map[ruleset.Term][]ruleset.Term{}
			}
			if p.lists[t] == nil {
				p.lists[t] = []ruleset.Term{t}
			}
			return p.lists[t]
		}
	}
	return slices.Clone(terms)
}
