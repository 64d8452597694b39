package service

import (
	"net/netip"
	"slices"
)

// A namespace's owner can write any address into an EndpointSlice. That such an endpoint can't be reached is no fault
// of the node's, and must not page for every one. So the endpoints that are pods are told from the rest.

// standing is whether an endpoint is a pod, or else the API server.
type standing uint8

const (
	noPod standing = iota
	maybePod
	surePod
)

// vouchesFor reports whether Kubernetes itself keeps a slice up. Its controller undoes anyone else's edit to one.
func (s *Service) vouchesFor(slice *Slice) bool {
	return s.HasSelector && slice.Managed || s.Name == Name{"default", "kubernetes"}
}

func (s *Site) standingOf(b backend) standing {
	switch a := b.Addr; {
	case b.vouched:
		return surePod
	case !b.HasNode: // every pod has one
		return noPod
	case contains(s.NodeCIDRs, a) || slices.Contains(s.Local, a):
		if b.Local {
			return surePod
		}
		return noPod
	case len(s.ClusterCIDRs) == 0:
		return maybePod
	case contains(s.ClusterCIDRs, a):
		return surePod
	}
	return noPod
}

// below returns, sorted, the endpoints of which no copy has a standing.
func (s *Site) below(least standing, bs backends) (endpoints []netip.AddrPort) {
	for i := 0; i < len(bs); {
		addr, best := bs[i].addr, noPod
		for ; i < len(bs) && bs[i].addr == addr; i++ {
			best = max(best, s.standingOf(bs[i]))
		}
		if best < least {
			endpoints = append(endpoints, addr)
		}
	}
	return endpoints
}

// MayBePod reports whether an endpoint may be a pod. With no wants, as without the API, only its address can tell.
func (s *Site) MayBePod(endpoint netip.AddrPort, wants []*Want) bool {
	if a := endpoint.Addr(); len(wants) == 0 {
		return len(s.ClusterCIDRs) == 0 || contains(s.ClusterCIDRs, a) || slices.Contains(s.Local, a)
	}
	return !slices.ContainsFunc(wants, func(w *Want) bool { return has(w.NoPods, endpoint) })
}

func has(sorted []netip.AddrPort, endpoint netip.AddrPort) bool {
	_, found := slices.BinarySearchFunc(sorted, endpoint, netip.AddrPort.Compare)
	return found
}

// Why is the reason that an endpoint can't be reached from this node.
type Why uint8

// The reasons. The zero value is none.
const (
	// IsFrontend is an endpoint that kube-proxy's rule for a frontend at the same address and port stops.
	IsFrontend Why = iota + 1
	// InServiceRange is one that kube-proxy's rule for all other traffic to the Service range stops.
	InServiceRange
	// IsClusterIP is one that leaves the node for a ClusterIP, since a connection is translated only once.
	IsClusterIP
	HasNoRoute
	// HostStopsIt is one that is no pod, and that the node's firewall or settings stop.
	HostStopsIt
)

// Unreachable is an endpoint that kube-proxy's rules translate to, but that no connection gets to.
type Unreachable struct {
	Endpoint netip.AddrPort
	Why      Why
}

// stopsPod reports whether kube-proxy's rule for the Service range stops a real pod, which no Service calls for.
func (w *Want) stopsPod(got *Outcome) bool {
	return slices.ContainsFunc(got.Unreachable, func(u Unreachable) bool {
		return u.Why == InServiceRange && !has(w.Unproven, u.Endpoint)
	})
}
