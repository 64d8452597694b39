package service

import (
	"net/netip"
	"slices"
)

// Need is whether an origin's connections must be masqueraded.
type Need uint8

// The needs.
const (
	// Either is for what depends on a setting that is unknown.
	Either Need = iota
	Required
	Forbidden
)

// needs lists a need for the outside, pods, the node and localhost.
type needs = [FromLoopback + 1]Need

// Replies must come back through the node that translated the connection. Masquerading makes them, at the
// price of the client's address. The rules are those of syncProxyRules in
// https://github.com/kubernetes/kubernetes/blob/v1.34.0/pkg/proxy/iptables/proxier.go, and of its two siblings.

// internalNeeds returns the needs of a ClusterIP.
func (s *Site) internalNeeds() needs {
	n := needs{Required, Forbidden, Required}
	switch {
	case s.MasqueradeAll:
		return needs{Required, Required, Required}
	case s.Pods == PodsUnknown:
		n = needs{}
	case s.Pods == PodsByAddress && len(s.PodCIDRs) == 0: // nothing tells pods from the rest
		n = needs{Forbidden, Forbidden, Forbidden}
	case contains(s.PodCIDRs, s.NodeAddr):
		n[FromNode] = Either
	}
	if s.Mode == ModeIPVS {
		// The node sends from the ClusterIP itself. And that address is local, so a port
		// that has the number of some NodePort is masqueraded as one.
		for origin, need := range n {
			if need == Forbidden {
				n[origin] = Either
			}
		}
		n[FromNode] = Required
	}
	return n
}

// externalNeeds returns the needs of a NodePort, an external IP or a load balancer's address.
func (s *Site) externalNeeds(local bool) needs {
	switch {
	case !local:
		return needs{Required, Required, Required, Required}
	case s.Mode == ModeIPVS: // it can't tell where traffic comes from
		return needs{Forbidden, Forbidden, Either}
	case s.Pods == PodsUnknown || contains(s.PodCIDRs, s.NodeAddr): // the node may count as a pod
		return needs{Forbidden, Forbidden, Either, Required}
	}
	return needs{Forbidden, Forbidden, Required, Required}
}

// masquerades reports whether an outcome meets a need. No setting marks a packet and then ignores the mark.
func masquerades(got *Outcome, need Need) bool {
	return !got.MarkIgnored && (need != Required || !got.Unmasqueraded) && (need != Forbidden || !got.Masqueraded)
}

// brokenHairpin returns what a pod gets that can't reach itself through the frontend, or nil. Unmasqueraded,
// its own packet arrives from its own address, so the reply never leaves it.
func (w *Want) brokenHairpin(a *Actual) *Outcome {
	for _, e := range w.Local {
		if got := a.For(FromPod, e.Addr()); got.lacksHairpin(e) {
			return got
		}
	}
	return nil
}

// brokenHairpinOf reports whether one client is a local endpoint that can't reach itself.
func (w *Want) brokenHairpinOf(src netip.Addr, got *Outcome) bool {
	return slices.ContainsFunc(w.Local, func(e netip.AddrPort) bool { return e.Addr() == src && got.lacksHairpin(e) })
}
