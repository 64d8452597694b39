package netfilter

import (
	"cmp"
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/node/ruleset"
)

// The priorities of the kernel's own stages. See nf_ip_hook_priorities in
// https://github.com/torvalds/linux/blob/v6.1/include/uapi/linux/netfilter_ipv4.h, and ip_vs_ops4 in
// https://github.com/torvalds/linux/blob/v6.1/net/netfilter/ipvs/ip_vs_core.c.
const (
	conntrackPriority   = -200
	ipvsInputPriority   = ruleset.SNATPriority - 1
	ipvsForwardPriority = 100
	// IPVSOutputPriority is where IPVS takes a packet that the node sends.
	IPVSOutputPriority = ruleset.DNATPriority + 2
)

// stage is something that a packet meets at a hook.
type stage struct {
	kind     stageKind
	priority int64
	hook     ruleset.Hook
	// chain is set for a base chain and for IPVS. chains holds those that the NAT stage runs.
	chain  BaseChain
	chains []stage
}

type stageKind uint8

const (
	chainStage stageKind = iota
	conntrackStage
	natStage
	ipvsStage
)

// hooks holds the stages of each hook in the kernel's order.
type hooks struct {
	ip, bridge [ruleset.HookCount][]stage
	// Each chain of these is only for some interfaces.
	ingress, egress []stage
}

func hooksOf(chains []BaseChain) (h hooks) {
	var nat [ruleset.HookCount][]stage
	for _, c := range chains {
		base := c.Chain.Base
		s := stage{priority: int64(base.Priority), hook: base.Hook, chain: c}
		switch {
		case base.Hook == ruleset.Ingress:
			h.ingress = append(h.ingress, s)
		case base.Hook == ruleset.Egress:
			h.egress = append(h.egress, s)
		case c.Table.ID.Layer == ruleset.LayerBridge:
			h.bridge[s.hook] = append(h.bridge[s.hook], s)
		case c.Table.ID.Engine == ruleset.IPVS && base.Hook == ruleset.Output:
			h.add(stage{kind: ipvsStage, priority: IPVSOutputPriority, hook: ruleset.Output, chain: c})
		case c.Table.ID.Engine == ruleset.IPVS:
			h.add(stage{kind: ipvsStage, priority: ipvsInputPriority, hook: ruleset.Input, chain: c})
			h.add(stage{kind: ipvsStage, priority: ipvsForwardPriority, hook: ruleset.Forward})
		case base.NAT:
			s.priority = 3*s.priority + int64(cmp.Compare(base.Turn, 0))
			nat[s.hook] = append(nat[s.hook], s)
		default:
			h.add(s)
		}
	}
	for hook := range ruleset.HookCount {
		switch {
		case hook == ruleset.Forward:
		case natSide(hook) == ruleset.Dst:
			h.add(stage{kind: conntrackStage, priority: conntrackPriority, hook: hook})
			h.add(stage{kind: natStage, priority: ruleset.DNATPriority, hook: hook, chains: nat[hook]})
		default:
			h.add(stage{kind: natStage, priority: ruleset.SNATPriority, hook: hook, chains: nat[hook]})
		}
	}
	for _, stages := range slices.Concat(h.ip[:], h.bridge[:], nat[:], [][]stage{h.ingress, h.egress}) {
		slices.SortStableFunc(stages, func(a, b stage) int { return cmp.Compare(a.priority, b.priority) })
	}
	return h
}

func (h *hooks) add(s stage) { h.ip[s.hook] = append(h.ip[s.hook], s) }

// onward is what happens next to a fork.
type onward func(*walk, *flow)

// hook takes a fork through some stages, and each that comes out of them onward.
func (w *walk) hook(stages []stage, f *flow, next onward) {
	if len(stages) == 0 {
		next(w, f)
		return
	}
	from := w.flows.push(f)
	w.pass(stages, from)
	for i, end := from, len(w.flows.stack); i < end && !w.record.ended; i++ {
		next(w, w.flows.stack[i])
	}
	w.flows.stack = w.flows.stack[:from]
}

// pass takes the forks on the stack, from one on, through some stages. Those that come out take their place.
func (w *walk) pass(stages []stage, from int) {
	for len(stages) > 0 && len(w.flows.stack) > from {
		tied := 1
		for tied < len(stages) && stages[tied].priority == stages[0].priority {
			tied++
		}
		end, forks := len(w.flows.stack), w.record.forks
		for i := from; i < end; i++ {
			if tied == 1 {
				w.stage(&stages[0], w.flows.stack[i])
			} else {
				w.inAnyOrder(stages[:tied], w.flows.stack[i])
			}
		}
		w.flows.drop(from, end)
		if w.record.forks != forks {
			w.flows.join(from, &w.record)
		}
		stages = stages[tied:]
	}
}

// stage takes one fork through one stage, and pushes what comes out.
func (w *walk) stage(s *stage, f *flow) {
	switch {
	case f.skipsHook:
		w.flows.push(f)
	case s.kind == conntrackStage && f.tracking == templateWithUnknownZone:
		w.giveUp(f, "a conntrack zone")
	case s.kind == conntrackStage:
		f.findEntry(w.state.StrictTCP)
		w.flows.push(f)
	case s.kind == natStage:
		w.nat(s, f)
	case s.kind == ipvsStage:
		w.ipvs(s, f)
	case s.chain.Chain.Base.NAT && !f.wantsNAT(s.hook):
		w.flows.push(f)
	default:
		w.runChain(s, f)
	}
}

func (w *walk) nat(s *stage, f *flow) {
	if s.hook == ruleset.Postrouting && w.stops(f, Is(f.changesExit()), NoRoute, f.Out.Link, "") {
		return
	}
	from := w.flows.push(f)
	if f.wantsNAT(s.hook) {
		w.pass(s.chains, from)
	}
	end := len(w.flows.stack)
	for i := from; i < end; i++ {
		f := w.flows.stack[i]
		before := f.Dst.Addr
		f.applyNAT(natSide(s.hook))
		switch {
		case f.Dst.Addr == before:
			w.flows.push(f)
		case s.hook == ruleset.Output:
			w.routeAgain(f)
		default:
			f.routed = false
			w.flows.push(f)
		}
	}
	w.flows.drop(from, end)
}

// runChain runs a base chain, and pushes the forks that it lets pass.
func (w *walk) runChain(s *stage, f *flow) {
	w.chains.translated = f.translated
	exits, mark := w.chains.run(s.chain, &f.Packet, f.path), f.Mark
	for i := range exits {
		e, next := &exits[i], f
		if i < len(exits)-1 {
			next = w.flows.copy(f)
		}
		next.path, next.split = e.path, e.split
		if cause := causeOf(e.action); cause != Completed {
			w.end(next, cause, nil)
			continue
		}
		next.labels = e.labels
		switch {
		case !w.takeExit(s, next, e.action):
		case s.chain.Chain.Base.Reroutes && next.Mark != mark:
			w.routeAgain(next)
		default:
			w.flows.push(next)
		}
	}
}

func causeOf(a ruleset.Action) Cause {
	switch a := a.(type) {
	case ruleset.Verdict:
		if a == ruleset.Reject {
			return Rejected
		}
		return Dropped
	case ruleset.Opaque:
		return Unknown
	}
	return Completed
}

// takeExit carries out the translation that a chain ended with, if any, and reports whether the fork goes on.
func (w *walk) takeExit(s *stage, f *flow, action ruleset.Action) bool {
	switch to := action.(type) {
	case ruleset.DNAT:
		if s.kind == ipvsStage {
			f.balanceTo(to)
		} else if s.chain.Chain.Base.Redirects() && !w.translate(f, s.hook, netip.AddrPort(to)) {
			w.end(f, NoRoute, f.In.Link)
			return false
		}
	case ruleset.SNAT:
		if s.chain.Chain.Base.NAT && natSide(s.hook) == ruleset.Src && !w.masquerade(f, to) {
			w.end(f, NoRoute, f.Out.Link)
			return false
		}
	}
	return true
}
