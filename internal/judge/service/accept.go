package service

import (
	"cmp"
	"net/netip"
	"slices"

	"go4.org/netipx"
)

// point is a source that stands for all those treated alike, by the kernel and by every want.
type point struct {
	origin Origin
	src    netip.Addr
	got    *Outcome
	// unsure is set when the source may be either a pod or outside.
	unsure bool
	// barred is set when the source may be dropped, whatever its address.
	barred bool
	// Services that share a frontend share its entries in kube-proxy's sets, whichever of them it sends to.
	// admitted is set when some claim's firewall lets the source in, and masqueradeFits when some
	// claim calls for the masquerading that it gets.
	admitted, masqueradeFits bool
}

// points is small enough to be inlined, which keeps the usual few on the caller's stack.
func points(q Question, site Site) []point { return appendPoints(make([]point, 0, 8), q, site) }

func appendPoints(all []point, q Question, site Site) []point {
	edges := make([]netip.Addr, 0, 8)
	edge := func(p netip.Prefix) {
		edges = append(edges, p.Addr())
		if after := netipx.PrefixLastIP(p).Next(); after.IsValid() {
			edges = append(edges, after)
		}
	}
	for _, p := range site.PodCIDRs {
		edge(p)
	}
	for _, w := range q.Wants {
		if w.Firewall != nil {
			for _, p := range w.Firewall.Allowed {
				edge(p)
			}
			for _, a := range w.Firewall.Exempt {
				edge(netip.PrefixFrom(a, a.BitLen()))
			}
		}
	}

	for origin, spans := range [...][]Span{FromOutside: q.Actual.Outside, FromPod: q.Actual.Pod} {
		for i, span := range spans {
			add := func(src netip.Addr) {
				if site.Pods == PodsByAddress && contains(site.PodCIDRs, src) != (Origin(origin) == FromPod) {
					return
				}
				// IPVS mode binds a load balancer's address, and bars the node's clients by it: see nodePoint.
				if site.Mode == ModeIPVS && slices.ContainsFunc(q.Wants, func(w *Want) bool { return w.exempts(src) }) {
					return
				}
				// An unknown pod range is still known to touch neither end of the address space.
				unsure := site.Pods == PodsUnknown && (Origin(origin) == FromPod || i > 0 && i < len(spans)-1)
				all = append(all, point{origin: Origin(origin), src: src, got: span.Outcome, unsure: unsure})
			}
			add(span.From)
			for _, e := range edges {
				if span.From.Less(e) && (i == len(spans)-1 || e.Less(spans[i+1].From)) {
					add(e)
				}
			}
		}
	}
	if q.Actual.Loopback != nil && !slices.ContainsFunc(q.Wants, func(w *Want) bool { return w.Kind != NodePort }) {
		all = append(all, point{origin: FromLoopback, src: site.NodeAddr, got: q.Actual.Loopback})
	}
	return append(all, q.nodePoint(q.Actual.Node, site))
}

// nodePoint stands for the node's own clients. In IPVS mode they send from a load balancer's
// address, and not every version then bars them.
func (q Question) nodePoint(got *Outcome, site Site) point {
	p := point{origin: FromNode, src: site.NodeAddr, got: got}
	for _, w := range q.Wants {
		if site.Mode == ModeIPVS && w.bars(site.NodeAddr) && len(w.Firewall.Exempt) > 0 {
			p.src = w.Firewall.Exempt[0]
			p.barred = true
		}
	}
	return p
}

func (q Question) accepts(p point) (ok, ignoresHints bool) {
	// A leftover's late reject matches a destination that the primary ruleset has rewritten by then.
	if !p.got.Handled && (len(q.Wants) == 0 || q.Leftover) || q.Leftover && p.got.Late {
		return true, false
	}
	for _, w := range q.Wants {
		p.admitted = p.admitted || w.Firewall != nil && !w.bars(p.src) || w.exempts(p.src)
		p.masqueradeFits = p.masqueradeFits || masquerades(p.got, w.Masquerade[p.origin])
	}
	for _, w := range q.Wants {
		accepted, ignores := w.accepts(p, q.Leftover)
		if accepted && !ignores {
			return true, false
		}
		ok = ok || accepted
	}
	return ok, ok
}

func (w *Want) accepts(p point, leftover bool) (ok, ignoresHints bool) {
	if w.Optional && !p.got.Handled || w.Unreachable || p.barred && p.got.Verdicts == Drop {
		return true, false
	}
	// What kube-proxy would only refuse has nothing to lose, as when a hostPort shares a load
	// balancer's address, or an external IP is the node's at some healthCheckNodePort.
	takenByOther := p.got.TakenBy != nil && !p.got.Displaced || p.got.HealthPort && w.Kind.External()
	if policy := w.policy(p.origin); takenByOther &&
		(policy.can(Reject) || policy.can(Drop) || w.bars(p.src) || p.unsure && w.Outside.can(Drop)) {
		return true, false
	}
	if p.origin == FromNode && p.got.Verdicts == w.NodeMayGet {
		return true, false
	}
	if w.bars(p.src) {
		// With no endpoints, iptables mode rejects every source alike.
		if p.got.Verdicts == Drop || p.got.Verdicts == Reject && w.Inside.can(Reject) {
			return true, false
		}
		if !p.admitted {
			return false, false
		}
	}
	c := w.choice(p)
	if c == nil || c.Verdict == Forward && w.flaw(p, leftover) != "" {
		return false, false
	}
	return true, c.IgnoresHints
}

// choice returns the right choice that has the verdict and endpoints that a source gets, or nil.
func (w *Want) choice(p point) *Choice {
	if c := w.policy(p.origin).find(p.got); c != nil || !p.unsure {
		return c
	}
	return cmp.Or(w.Inside.find(p.got), w.Outside.find(p.got))
}

// flaw returns what is wrong with connections that reach the right endpoints, or "".
func (w *Want) flaw(p point, leftover bool) Reason {
	switch {
	case !leftover && w.stopsPod(p.got):
		return Forwarding
	case p.got.Affinity != w.Affinity:
		return Affinity
	case p.got.Skewed:
		return WrongVerdict
	case p.got.Uneven:
		return Weights
	case !leftover && !p.masqueradeFits && !masquerades(p.got, w.Masquerade[p.origin]):
		return Masquerade
	}
	return ""
}

func (w *Want) bars(src netip.Addr) bool {
	return w.Firewall != nil && !contains(w.Firewall.Allowed, src)
}

func (w *Want) exempts(src netip.Addr) bool {
	return w.Firewall != nil && slices.Contains(w.Firewall.Exempt, src)
}

func (w *Want) policy(o Origin) Policy {
	if o == FromOutside {
		return w.Outside
	}
	return w.Inside
}

// find returns the first choice that has an outcome's verdict and endpoints, or nil.
func (p Policy) find(got *Outcome) *Choice {
	for i := range p {
		c := &p[i]
		if c.Verdict == got.Verdicts && (c.sum == got.Sum ||
			c.AtMost != nil && without(c.Endpoints, got.Endpoints) == nil && without(got.Endpoints, c.AtMost) == nil) {
			return c
		}
	}
	return nil
}
