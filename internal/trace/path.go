package trace

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/ruleset"
	"proxyhealth_exporter/internal/service"
)

// stage is a base chain that a packet meets at a hook.
type stage struct {
	table ruleset.TableID
	chain string
	base  ruleset.Base
}

// entry is a stage in the current tables.
type entry struct {
	frame
	dep dep
}

func (t *Tracer) resolve(s stage) entry {
	table := t.tables[s.table]
	f := frame{table: table, chain: table.Chains.Get(s.chain), own: s.table.Role(s.chain) != ruleset.Foreign, nat: s.base.Redirects()}
	return entry{f, nameDep(s.table, s.chain)}
}

// stagesOf returns each hook's base chains in the kernel's order: the backend's
// own, and every destination NAT chain of another program.
func stagesOf(backend ruleset.Backend, tables map[ruleset.TableID]*ruleset.Table, bases map[ruleset.TableID][]string) [ruleset.HookCount][]stage {
	var hooks [ruleset.HookCount][]stage
	for id, t := range tables {
		for _, name := range bases[id] {
			base := *t.Chains.Get(name).Base
			foreignNAT := base.Redirects() && id.Role(name) == ruleset.Foreign
			if !t.Dormant && (id.Backend() == backend || foreignNAT) {
				hooks[base.Hook] = append(hooks[base.Hook], stage{id, name, base})
			}
		}
	}
	slot := func(s stage) int32 {
		if s.base.Redirects() {
			return ruleset.DNATPriority
		}
		return s.base.Priority
	}
	// The kernel doesn't say which of two equal priorities runs first, so the other program is not blamed.
	rank := func(s stage) int {
		if s.table.Backend() == backend {
			return 0
		}
		return 1
	}
	for _, stages := range hooks {
		slices.SortFunc(stages, func(a, b stage) int {
			return cmp.Or(cmp.Compare(slot(a), slot(b)), cmp.Compare(a.base.Priority, b.base.Priority), rank(a)-rank(b),
				cmp.Compare(a.table.Engine, b.table.Engine), cmp.Compare(a.table.Name, b.table.Name), cmp.Compare(a.chain, b.chain))
		})
	}
	return hooks
}

// position is a place on a packet's way through the hooks.
type position struct {
	hook  ruleset.Hook
	index int
	// looped is set once the node's packet to itself has come back in.
	looped bool
}

// next returns the start of the following hook, if there is one.
func (w *walker) next(at position, p packet) (position, bool) {
	local := w.isLocal(p.Dst)
	switch {
	case at.hook == ruleset.Prerouting && local:
		return position{hook: ruleset.Input, looped: at.looped}, true
	case at.hook == ruleset.Prerouting:
		return position{hook: ruleset.Forward}, true
	case at.hook == ruleset.Forward || at.hook == ruleset.Output:
		return position{hook: ruleset.Postrouting}, true
	case at.hook == ruleset.Postrouting && local:
		return position{hook: ruleset.Prerouting, looped: true}, true
	}
	return at, false
}

// travel takes a branch from a position to its end, and leaves in w.endings
// every way in which it can end.
func (w *walker) travel(at position, e ending) {
	for ok := true; ok; at, ok = w.next(at, e.packet) {
		for ; at.index < len(w.entries[at.hook]); at.index++ {
			s := &w.entries[at.hook][at.index]
			if s.chain.Base.NAT && (at.looped || e.translated && s.nat) {
				continue // a connection is translated once
			}
			if !w.pass(s, at, &e) {
				return
			}
		}
	}
	w.endings = append(w.endings, e)
}

// pass runs one stage, and reports whether any branch goes on as it came.
func (w *walker) pass(s *entry, at position, e *ending) (goesOn bool) {
	w.depend(s.dep)
	f, start := s.frame, len(w.endings)
	p := e.packet
	p.specific = false
	if p, returns := w.run(f, p); returns && f.chain.Base.Drops && (f.own || f.nat) {
		w.end(f, p, service.Drop)
	} else if returns {
		e.mark, goesOn = p.mark, true
	}
	if len(w.endings) == start {
		return goesOn
	}

	// What becomes of these branches is added after them, and then takes their place.
	end := len(w.endings)
	at.index++
	for i := start; i < end; i++ {
		switch b := w.endings[i]; {
		case b.verdict == service.Pass:
			e.mark, goesOn = b.mark, true
		case b.verdict == service.Forward && b.balance == nil:
			w.travel(at, b)
		case e.translated: // stopped on its way to the endpoint
			b.specific, b.takenBy = e.specific, e.takenBy
			fallthrough
		default:
			w.endings = append(w.endings, b)
		}
	}
	w.endings = w.endings[:start+copy(w.endings[start:], w.endings[end:])]
	return goesOn
}

// outcome traces a frontend from one source.
func (w *walker) outcome(fe service.Frontend, src netip.Addr) *service.Outcome {
	start := position{hook: ruleset.Prerouting}
	if w.origin == service.FromNode {
		start.hook = ruleset.Output
	}
	w.endings, w.dispatched = w.endings[:0], false
	w.travel(start, ending{packet: packet{Key: ruleset.Key{Dst: fe.Addr, Src: src, Protocol: fe.Protocol, Port: fe.Port}}, verdict: service.Pass})

	o := &service.Outcome{Dispatched: w.dispatched, Endpoints: make([]netip.AddrPort, 0, len(w.endings))}
	sticks := false
	for _, e := range w.endings {
		if sticks = sticks || e.recalled.list != ""; e.recalled.list != "" {
			continue // not a new client
		}
		o.Verdicts |= e.verdict
		o.Handled = o.Handled || e.specific && e.verdict != service.Pass
		o.TakenBy = cmp.Or(o.TakenBy, e.takenBy)
		if e.verdict == service.Forward {
			o.Endpoints = append(o.Endpoints, netip.AddrPortFrom(e.Dst, e.Port))
		}
		if e.balance != nil {
			o.Affinity, o.Skewed = e.balance.Affinity, e.balance.Skewed
		}
	}
	slices.SortFunc(o.Endpoints, netip.AddrPort.Compare)
	o.Endpoints = slices.Compact(o.Endpoints)
	o.Sum = service.SumOf(o.Endpoints)
	if sticks && o.Verdicts&service.Forward != 0 {
		o.Affinity = affinityOf(w.endings)
	}
	return o
}

// affinityOf returns how long a client keeps its endpoint. For that, each
// endpoint must add its new clients to a list that leads back to it alone.
func affinityOf(endings []ending) time.Duration {
	recalls := map[string][]ending{}
	for _, e := range endings {
		if e.recalled.list != "" {
			recalls[e.recalled.list] = append(recalls[e.recalled.list], e)
		}
	}
	var timeout time.Duration
	used := map[string]bool{}
	for _, e := range endings {
		if e.recalled.list != "" || e.verdict != service.Forward {
			continue
		}
		back := recalls[e.remembered.list]
		if len(back) == 0 || slices.ContainsFunc(back, func(b ending) bool { return b.Key != e.Key || b.verdict != service.Forward }) {
			return service.PartialAffinity
		}
		d := cmp.Or(e.remembered.timeout, back[0].recalled.timeout)
		if d == 0 || timeout != 0 && d != timeout {
			return service.PartialAffinity
		}
		timeout, used[e.remembered.list] = d, true
	}
	if len(used) < len(recalls) { // old clients still go to an endpoint that new ones don't
		return service.PartialAffinity
	}
	return timeout
}

// sweep traces a frontend from every source address, in as few steps as the rules allow.
func (w *walker) sweep(fe service.Frontend, origin service.Origin) []service.Span {
	w.origin = origin
	var spans []service.Span
	last := inet.Last(netip.PrefixFrom(w.site.Family.First(), 0))
	for src := w.site.Family.First(); src.IsValid() && w.steps <= maxSteps; src = w.until.Next() {
		w.until = last
		o := w.outcome(fe, src)
		if len(spans) == 0 || !spans[len(spans)-1].Equal(o) {
			spans = append(spans, service.Span{From: src, Outcome: o})
		}
	}
	return slices.Clip(spans)
}

// trace returns a frontend's row, and what it depends on.
func (w *walker) trace(fe service.Frontend) (*service.Actual, []dep) {
	w.deps, w.obstacle, w.steps, w.podsDiffer = w.deps[:0], "", 0, false
	a := &service.Actual{Outside: w.sweep(fe, service.FromOutside)}
	if a.Pod = a.Outside; w.podsDiffer && w.obstacle == "" {
		a.Pod = w.sweep(fe, service.FromPod)
	}
	w.origin = service.FromNode
	if a.Node = w.outcome(fe, w.site.NodeAddr); a.Node.Equal(a.Outside[0].Outcome) {
		a.Node = a.Outside[0].Outcome
	}
	if !a.Any(func(o *service.Outcome) bool { return o.Verdicts != service.Reject }) {
		a.Redundant = w.outcome(service.Frontend{Addr: fe.Addr, Protocol: fe.Protocol}, w.site.NodeAddr).Verdicts == service.Reject
	}
	if fe.Addr == w.site.LoopbackTwin {
		fe.Addr = inet.Localhost()
		a.Loopback = w.outcome(fe, fe.Addr)
	}
	a.Obstacle = w.obstacle
	slices.Sort(w.deps)
	return a, slices.Clone(slices.Compact(w.deps))
}
