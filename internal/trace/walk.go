package trace

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"proxyhealth_exporter/internal/ruleset"
	"proxyhealth_exporter/internal/service"
)

const (
	// The kernel allows 16 nested jumps in nf_tables, and no loop anywhere. Dumps in files can hold anything.
	maxDepth = 64
	maxSteps = 5_000_000
)

// packet is the first packet of a connection, on one branch of its way.
type packet struct {
	ruleset.Key
	mark uint32
	// translated is set after a DNAT.
	translated bool
	// specific is set within a rule of kube-proxy's for this very frontend.
	specific bool
	// recalled is the affinity list that chose this branch, and remembered the one that the client was added to.
	recalled, remembered sticky
}

type sticky struct {
	list    string
	timeout time.Duration
}

// ending is where one branch leaves a base chain for good.
type ending struct {
	packet
	// verdict is Forward for a DNAT, and Pass for an accept.
	verdict service.Verdicts
	takenBy string
	balance *ruleset.Balance
}

// walker follows one frontend's traffic from one source. Where a rule acts at
// random it follows both branches.
type walker struct {
	*Tracer
	origin service.Origin
	// until is the last source address, from the packet's upwards, for which every test so far gives the same answer.
	until netip.Addr
	// podsDiffer is set when a test was met that can tell pods from outside by more than their address.
	podsDiffer bool
	dispatched bool
	obstacle   string
	steps      int
	deps       []dep
	endings    []ending
	key        []byte
}

// frame is the chain being run.
type frame struct {
	table *ruleset.Table
	chain *ruleset.Chain
	// own is set in the traced backend's chains, and nat below a destination NAT chain.
	own, nat bool
	depth    int
}

func (w *walker) stop(f frame, rule *ruleset.Rule, what string) {
	if w.obstacle != "" {
		return
	}
	w.obstacle = fmt.Sprintf("%s in chain %s of table %s", what, f.chain.Name, f.table.ID.Name)
	for i := range f.chain.Rules {
		if &f.chain.Rules[i] == rule {
			w.obstacle = fmt.Sprintf("%s in rule %d of chain %s, table %s", what, i+1, f.chain.Name, f.table.ID.Name)
		}
	}
	if rule != nil && rule.Comment() != "" {
		w.obstacle += fmt.Sprintf(" (comment %q)", rule.Comment())
	}
}

// run takes a packet through a chain. It reports whether some branch comes
// back, and the packet on that branch; the others are added to w.endings.
func (w *walker) run(f frame, p packet) (_ packet, returns bool) {
	if f.depth > maxDepth {
		w.stop(f, nil, "a loop of jumps")
		w.steps = maxSteps
	}
	var returned packet
	for rule := range w.candidates(f, p) {
		if w.steps++; w.steps > maxSteps {
			w.stop(f, nil, "too many rules to follow")
			return p, false
		}
		taken := p
		match := w.matches(f, rule, &taken)
		if match == no {
			continue
		}
		next := w.act(f, rule, rule.Action, taken)
		if next.returns {
			returned, returns = next.packet, true
		}
		if match == yes {
			if !next.continues {
				return returned, returns
			}
			p.mark, p.remembered = next.mark, next.remembered
		}
	}
	return p, true
}

// sequel is what follows an action: some branch may go on with the next rule,
// and some may return from the chain.
type sequel struct {
	packet
	continues, returns bool
}

func (s *sequel) join(t sequel) {
	if !s.continues && (t.continues || t.returns) {
		s.packet = t.packet
	}
	s.continues, s.returns = s.continues || t.continues, s.returns || t.returns
}

func (w *walker) end(f frame, p packet, verdict service.Verdicts) sequel {
	e := ending{packet: p, verdict: verdict}
	if f.nat && verdict != service.Pass {
		// Whatever stops a packet on the NAT path is no catch-all.
		if e.specific = f.own; !f.own {
			e.takenBy = fmt.Sprintf("chain %s of table %s", f.chain.Name, f.table.ID.Name)
		}
	}
	w.endings = append(w.endings, e)
	return sequel{}
}

func (w *walker) act(f frame, rule *ruleset.Rule, action ruleset.Action, p packet) sequel {
	switch a := action.(type) {
	case ruleset.Verdict:
		return w.verdict(f, a, p)
	case ruleset.Jump:
		p, back := w.call(f, string(a), p)
		return sequel{packet: p, continues: back}
	case ruleset.Goto:
		p, back := w.call(f, string(a), p)
		return sequel{packet: p, returns: back}
	case ruleset.DNAT:
		if f.nat {
			return w.end(f, w.translate(p, netip.AddrPort(a)), service.Forward)
		}
	case *ruleset.Balance:
		return w.balance(f, a, p)
	case *ruleset.Dispatch:
		if e := w.lookup(f, a.Lookup, p); e != nil {
			if f.own && slices.Contains(a.Fields, ruleset.FieldPort) && !p.translated {
				p.specific, w.dispatched = true, true
			}
			return w.act(f, rule, e.Action, p)
		}
	case *ruleset.Pick:
		return w.pick(f, rule, a, p)
	case ruleset.Opaque:
		if f.own {
			w.stop(f, rule, a.What)
		}
	}
	return sequel{packet: p, continues: true}
}

func (w *walker) verdict(f frame, v ruleset.Verdict, p packet) sequel {
	switch v {
	case ruleset.Accept:
		return w.end(f, p, service.Pass)
	case ruleset.Drop:
		return w.end(f, p, service.Drop)
	case ruleset.Reject:
		return w.end(f, p, service.Reject)
	case ruleset.Return:
		return sequel{packet: p, returns: true}
	default:
		return sequel{packet: p, continues: true}
	}
}

func (w *walker) translate(p packet, to netip.AddrPort) packet {
	p.Dst, p.translated = to.Addr(), true
	if !p.Dst.IsValid() {
		p.Dst = w.site.NodeAddr
	}
	if to.Port() != 0 {
		p.Port = to.Port()
	}
	return p
}

func (w *walker) balance(f frame, b *ruleset.Balance, p packet) sequel {
	if len(b.Servers) == 0 {
		return w.end(f, p, service.Reject)
	}
	for _, server := range b.Servers {
		w.end(f, w.translate(p, server), service.Forward)
		w.endings[len(w.endings)-1].balance = b
	}
	return sequel{}
}

func (w *walker) pick(f frame, rule *ruleset.Rule, a *ruleset.Pick, p packet) sequel {
	var next sequel
	covered := uint32(0)
	if set := w.wholeSet(f, a.Set); set != nil {
		for e := range set.Elements() {
			if n, ok := e.Number(); ok && n-a.Offset < a.Modulus {
				covered++
				next.join(w.act(f, rule, e.Action, p))
			}
		}
	}
	if covered < a.Modulus {
		next.join(sequel{packet: p, continues: true})
	}
	return next
}

// enter returns the frame for a chain, unless that is absent or no business of this trace.
func (w *walker) enter(from frame, name string) (frame, bool) {
	role := from.table.ID.Role(name)
	own := role != ruleset.Foreign
	// Another backend's chains have a trace of their own, and off the NAT path other programs' chains are policy.
	if own && from.table.ID.Backend() != w.backend || !own && !from.nat {
		return frame{}, false
	}
	w.depend(nameDep(from.table.ID, name))
	chain := from.table.Chains.Get(name)
	return frame{table: from.table, chain: chain, own: own, nat: from.nat, depth: from.depth + 1}, chain != nil
}

func (w *walker) call(from frame, name string, p packet) (packet, bool) {
	f, ok := w.enter(from, name)
	if !ok {
		return p, true
	}
	return w.run(f, p)
}

// wholeSet returns a set, and makes the trace depend on all of it.
func (w *walker) wholeSet(f frame, ref ruleset.SetRef) *ruleset.Set {
	if ref.Inline != nil {
		return ref.Inline
	}
	w.depend(setDep(f.table.ID, ref.Name))
	return f.table.Sets.Get(ref.Name)
}

func (w *walker) lookup(f frame, l ruleset.Lookup, p packet) *ruleset.Element {
	w.key = p.Append(w.key[:0], l.Fields)
	set := l.Set.Inline
	if set == nil {
		set = f.table.Sets.Get(l.Set.Name)
	}
	bySource := slices.Contains(l.Fields, ruleset.FieldSrc)
	if set == nil || set.Interval || bySource {
		w.wholeSet(f, l.Set)
	} else if l.Set.Inline == nil {
		w.depend(elementDep(string(w.key)))
	}
	if set == nil {
		return nil
	}
	if bySource && f.own && w.origin != service.FromNode {
		for e := range set.Elements() {
			from := ruleset.ParseKey(l.Fields, e.Key).Src
			if w.edge(p, from); e.Through != "" {
				from = ruleset.ParseKey(l.Fields, e.Through).Src
			}
			w.edge(p, from.Next())
		}
	}
	return set.Find(l.Fields, w.key)
}

// edge notes that sources from an address on may be treated differently.
func (w *walker) edge(p packet, from netip.Addr) {
	if from.BitLen() == p.Src.BitLen() && p.Src.Less(from) && from.Prev().Less(w.until) {
		w.until = from.Prev()
	}
}

func (w *walker) depend(d dep) {
	// Runs of one dependency are common, and the rest is removed at the end.
	if n := len(w.deps); n == 0 || w.deps[n-1] != d {
		w.deps = append(w.deps, d)
	}
}
