package service

import (
	"iter"
	"net/netip"
	"slices"
)

// backend is one slice's word on one address and port.
type backend struct {
	addr netip.AddrPort
	*Endpoint
	// vouched is set when Kubernetes itself keeps the slice up.
	vouched bool
}

// backends is sorted by address, so that the copies of a duplicate are adjacent.
type backends []backend

func gather(service *Service, port Port, from []*Slice, b behaviour) backends {
	var all backends
	for _, s := range from {
		if s.OtherProxyLabel && b.bothLabels {
			continue
		}
		for _, p := range s.Ports {
			if p.Name != port.Name || p.Protocol != port.Protocol {
				continue
			}
			all = slices.Grow(all, len(s.Endpoints))
			vouched := service.vouchesFor(s)
			for i := range s.Endpoints {
				all = append(all, backend{netip.AddrPortFrom(s.Endpoints[i].Addr, p.Port), &s.Endpoints[i], vouched})
			}
		}
	}
	slices.SortFunc(all, func(x, y backend) int { return x.addr.Compare(y.addr) })
	return all
}

// tally yields each distinct address with how many of its copies pass a test, and how many there are.
func (bs backends) tally(test func(*Endpoint) bool) iter.Seq2[netip.AddrPort, [2]int] {
	return func(yield func(netip.AddrPort, [2]int) bool) {
		for i := 0; i < len(bs); {
			var count [2]int
			addr := bs[i].addr
			for ; i < len(bs) && bs[i].addr == addr; i++ {
				if count[1]++; test(bs[i].Endpoint) {
					count[0]++
				}
			}
			if !yield(addr, count) {
				return
			}
		}
	}
}

// selection is the endpoints that pass a test whichever copy of a duplicate
// kube-proxy keeps, and those that pass for some copy.
type selection struct{ surely, possibly []netip.AddrPort }

func (bs backends) where(test func(*Endpoint) bool) selection {
	// The lists may be kept for long, so they are counted first, and are one list unless some copies disagree.
	surely, possibly := 0, 0
	for _, count := range bs.tally(test) {
		surely, possibly = surely+count[0]/count[1], possibly+min(count[0], 1)
	}
	list := func(n int, passes func(count [2]int) bool) []netip.AddrPort {
		addrs := slices.Grow([]netip.AddrPort(nil), n)
		for addr, count := range bs.tally(test) {
			if passes(count) {
				addrs = append(addrs, addr)
			}
		}
		return addrs
	}
	s := selection{surely: list(surely, func(count [2]int) bool { return count[0] == count[1] })}
	if s.possibly = s.surely; possibly > surely {
		s.possibly = list(possibly, func(count [2]int) bool { return count[0] > 0 })
	}
	return s
}

// all reports whether every endpoint passes a test, surely and possibly.
func (bs backends) all(test func(*Endpoint) bool) (surely, possibly bool) {
	surely = true
	for _, count := range bs.tally(test) {
		if count[0] == 0 {
			return false, false
		}
		surely = surely && count[0] == count[1]
	}
	return surely, true
}

// add appends the choice of forwarding to a selection, if it can have any endpoint.
func (p Policy) add(s selection, ignoresHints bool) Policy {
	if len(s.possibly) == 0 {
		return p
	}
	c := Choice{Verdict: Forward, Endpoints: s.surely, sum: SumOf(s.surely), IgnoresHints: ignoresHints}
	if len(s.possibly) > len(s.surely) {
		c.AtMost = s.possibly
	}
	return append(p, c)
}

// usable adds the choices among endpoints that pass a test: the ready ones, or
// failing those the ones that serve while they terminate. It reports whether there may be none.
func (p Policy) usable(bs backends, test func(*Endpoint) bool, ignoresHints bool) (_ Policy, mayBeNone bool) {
	ready := bs.where(func(e *Endpoint) bool { return e.Ready && test(e) })
	if p = p.add(ready, ignoresHints); len(ready.surely) > 0 {
		return p, false
	}
	draining := bs.where(func(e *Endpoint) bool { return e.Serving && e.Terminating && test(e) })
	return p.add(draining, false), len(draining.surely) == 0
}

// clusterPolicy returns the choices for the traffic policy Cluster.
func clusterPolicy(bs backends, b behaviour, zone string) Policy {
	var p Policy
	settled := false // by hints that surely apply
	hints := func(enabled bool, has, forUs func(*Endpoint) bool) {
		if !enabled || settled {
			return
		}
		if surely, possibly := bs.all(func(e *Endpoint) bool { return !e.Ready || has(e) }); possibly {
			near := bs.where(func(e *Endpoint) bool { return e.Ready && forUs(e) })
			p, settled = p.add(near, false), surely && len(near.surely) > 0
		}
	}
	hints(b.nodeHints,
		func(e *Endpoint) bool { return e.HasNodeHints }, func(e *Endpoint) bool { return e.ForThisNode })
	hints(b.zoneHints,
		func(e *Endpoint) bool { return e.Zones != "" }, func(e *Endpoint) bool { return e.Zones.Has(zone) })

	// Ignoring hints still reaches valid endpoints, and some versions do it by mistake.
	p, mayBeNone := p.usable(bs, func(*Endpoint) bool { return true }, settled)
	if mayBeNone {
		p = append(p, Choice{Verdict: Reject})
	}
	return p
}

// forIPVS leaves out the endpoints that the kernel refuses as real servers, though kube-proxy picks them: see
// ip_vs_new_dest in https://github.com/torvalds/linux/blob/v6.1/net/netfilter/ipvs/ip_vs_ctl.c.
func (p Policy) forIPVS(site Site) (taken Policy) {
	without := func(endpoints []netip.AddrPort) []netip.AddrPort {
		return slices.DeleteFunc(slices.Clone(endpoints), func(e netip.AddrPort) bool { return !site.isOneHost(e.Addr()) })
	}
	for _, c := range p {
		if c.Verdict != Forward {
			taken = append(taken, c)
			continue
		}
		s := selection{surely: without(c.Endpoints), possibly: without(c.AtMost)}
		if c.AtMost == nil {
			s.possibly = s.surely
		}
		refused := len(s.surely) < len(c.Endpoints) || len(s.possibly) < len(c.AtMost)
		if taken = taken.add(s, c.IgnoresHints); refused && len(s.surely) == 0 {
			taken = append(taken, Choice{Verdict: Reject})
		}
	}
	return taken
}

// can reports whether some choice has a verdict.
func (p Policy) can(v Verdicts) bool {
	return slices.ContainsFunc(p, func(c Choice) bool { return c.Verdict == v })
}

// localPolicy returns the choices for the traffic policy Local, and whether the
// port has endpoints but none here. IPVS mode then uses fallback.
func localPolicy(bs backends, cluster, fallback Policy, mode Mode) (_ Policy, noneLocal bool) {
	p, mayBeNone := Policy(nil).usable(bs, func(e *Endpoint) bool { return e.Local }, false)
	noneLocal = len(p) == 0 && cluster.can(Forward)
	switch {
	case !mayBeNone:
		return p, false
	case mode == ModeIPVS:
		return append(p, fallback...), noneLocal
	case cluster.can(Forward):
		p = append(p, Choice{Verdict: Drop})
	}
	if cluster.can(Reject) {
		p = append(p, Choice{Verdict: Reject})
	}
	return p, noneLocal
}
