package trace

import (
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/ruleset"
	"proxyhealth_exporter/internal/service"
)

// answer is whether a packet passes a test.
type answer uint8

const (
	no answer = iota
	// sometimes means that both outcomes occur.
	sometimes
	// unjudged means that the test can't be decided.
	unjudged
	yes
)

func is(b, not bool) answer {
	if b != not {
		return yes
	}
	return no
}

// matches tests a rule and applies its side effects to p. It never answers unjudged.
func (w *walker) matches(f frame, rule *ruleset.Rule, p *packet) answer {
	name, jumps := ruleset.Target(rule.Action)
	intoOwn := jumps && f.table.ID.Backend() == w.backend && f.table.ID.Role(name) != ruleset.Foreign
	if !f.own && !f.nat && !intoOwn {
		return no // policy
	}
	// A hook's jump into kube-proxy's chains is judged as strictly as they are.
	strict := f.own || intoOwn
	until, result, specific, puzzle := w.until, yes, false, ""
	for _, term := range rule.Terms {
		a := w.test(f, strict, term, p)
		switch {
		case a == no:
			w.keepSpan(f, rule, until)
			return no
		case a == unjudged || a == sometimes && !strict:
			result, puzzle = unjudged, "a test"
			if o, ok := term.(ruleset.Opaque); ok {
				puzzle = o.What
			}
		case a == sometimes && result == yes:
			result = sometimes
		}
		if port, ok := term.(ruleset.PortIn); ok && port.From == port.To && !port.Not {
			specific = true
		}
	}
	w.keepSpan(f, rule, until)
	if result == unjudged {
		if strict && !w.onlyMarks(f, rule.Action) {
			w.stop(f, rule, puzzle)
		}
		return is(!strict && exempts(f, rule.Action), false)
	}
	if specific && f.own && !p.translated && !w.onlyMarks(f, rule.Action) {
		p.specific, w.dispatched = true, true
	}
	return result
}

// exempts reports whether another program's rule takes packets out of the way of
// its later rules. If it can't be judged then neither can those, so it is taken to match.
func exempts(f frame, action ruleset.Action) bool {
	sharedTable := f.table.ID.Backend() != ruleset.BackendNone
	return action == ruleset.Return && (!sharedTable || f.chain.Base == nil) || action == ruleset.Accept && !sharedTable
}

// keepSpan undoes a rule's narrowing of the source span if the rule only marks
// packets. Each endpoint has such a rule for its own address, and a span for
// each would make a trace quadratic.
func (w *walker) keepSpan(f frame, rule *ruleset.Rule, until netip.Addr) {
	if w.until != until && w.onlyMarks(f, rule.Action) {
		w.until = until
	}
}

func (w *walker) onlyMarks(f frame, action ruleset.Action) bool {
	name, ok := action.(ruleset.Jump)
	if !ok {
		return action == nil
	}
	if f.table.ID.Role(string(name)) != ruleset.Fixed {
		return false
	}
	target, ok := w.enter(f, string(name))
	if ok {
		w.depend(orderDep(f.table.ID, string(name)))
	}
	return !ok || !slices.ContainsFunc(target.chain.Rules, func(r ruleset.Rule) bool { return r.Action != nil })
}

func (w *walker) test(f frame, strict bool, term ruleset.Term, p *packet) answer {
	switch t := term.(type) {
	case ruleset.AddrIn:
		prefix := t.Prefix()
		if t.Side == ruleset.Dst {
			return is(prefix.Contains(p.Dst), t.Not)
		}
		return w.source(strict, *p, prefix.Addr(), inet.Last(prefix), t.Not)
	case ruleset.AddrBetween:
		if t.Side == ruleset.Dst {
			return is(between(p.Dst, t.From, t.To), t.Not)
		}
		return w.source(strict, *p, t.From, t.To, t.Not)
	case ruleset.AddrLocal:
		if t.Side == ruleset.Dst {
			return is(w.isLocal(p.Dst), t.Not)
		}
		return is(w.origin == service.FromNode, t.Not)
	case ruleset.FamilyIs:
		return is(t.Family == w.site.Family, t.Not)
	case ruleset.ProtocolIs:
		return is(t.Protocol == p.Protocol, t.Not)
	case ruleset.PortIn:
		return is(t.From <= p.Port && p.Port <= t.To, t.Not)
	case ruleset.PortAmong:
		return is(slices.ContainsFunc(t.Ranges, func(r ruleset.PortIn) bool { return r.From <= p.Port && p.Port <= r.To }), t.Not)
	case ruleset.StateIn:
		return is(t.New || t.DNAT && p.translated, t.Not)
	case *ruleset.InSet:
		if strict || !slices.Contains(t.Fields, ruleset.FieldSrc) {
			return is(w.lookup(f, t.Lookup, *p) != nil, t.Not)
		}
	case ruleset.Never:
		return no
	case ruleset.SetMark:
		p.mark = p.mark&t.Keep ^ t.Flip
		return yes
	case ruleset.Remember:
		p.remembered = sticky{t.List, t.For}
		return yes
	case ruleset.Account, ruleset.Comment:
		return yes
	default:
		if strict {
			return w.testOwn(f, term, p)
		}
	}
	return unjudged
}

// testOwn decides the tests whose meaning is known only in kube-proxy's own rules.
func (w *walker) testOwn(f frame, term ruleset.Term, p *packet) answer {
	switch t := term.(type) {
	case ruleset.MarkIs:
		return is(p.mark&t.Mask == t.Value, t.Not)
	case ruleset.FromInterface:
		if f.own {
			w.podsDiffer = true
			return is(w.origin == service.FromPod, t.Not)
		}
	case ruleset.Chance:
		return sometimes
	case ruleset.Recall:
		p.recalled = sticky{t.List, t.Within}
		if t.Within == 0 {
			if set := w.wholeSet(f, ruleset.SetRef{Name: t.List}); set != nil {
				p.recalled.timeout = set.Timeout
			}
		}
		return sometimes
	}
	return unjudged
}

// source tests the source against a range. kube-proxy's rules are judged for
// every address. Another program's counts only if it holds for a whole origin:
// an exception for one client is policy, not staleness.
func (w *walker) source(strict bool, p packet, from, to netip.Addr, not bool) answer {
	switch {
	case w.origin == service.FromNode:
	case strict:
		w.edge(p, from)
		w.edge(p, to.Next())
	case !from.Prev().IsValid() && !to.Next().IsValid():
	case w.origin == service.FromOutside:
		w.podsDiffer = true
		return is(false, not)
	case len(w.site.PodCIDRs) == 0:
		return unjudged
	default:
		first, last := w.site.PodCIDRs[0].Addr(), inet.Last(w.site.PodCIDRs[0])
		if inside := between(first, from, to) && between(last, from, to); inside || to.Less(first) || last.Less(from) {
			return is(inside, not)
		}
		return unjudged
	}
	return is(between(p.Src, from, to), not)
}

func between(a, from, to netip.Addr) bool { return !a.Less(from) && !to.Less(a) }

func (t *Tracer) isLocal(a netip.Addr) bool {
	return a.IsLoopback() || slices.Contains(t.site.Local, a)
}
