package host

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/network"
	"proxyhealth_exporter/internal/node/routing"
)

// arrival is an interface, and the source address of a packet that comes in by it.
type arrival struct {
	link   ifindex
	client netip.Addr
}

func (v *view) findEntrances(s *network.Stack) {
	outside := v.outsideLink()
	if outside != 0 {
		s.Outside = v.entrance(s, outside, v.neighbour(outside), remoteClient(v.family))
	}
	perPod, bridges := v.podInterfaces(outside), v.podBridges(outside)
	v.podLinks = map[ifindex]bool{}
	for _, d := range perPod {
		v.podLinks[d.link] = true
	}
	arrivals := slices.Concat(perPod, bridges)
	if len(arrivals) == 0 {
		return
	}
	// The Node's own range is the best sign of pods, though many network plugins ignore it.
	// Pods are cut off only if all are, and the oldest interface is the least likely to go.
	best := slices.MinFunc(arrivals, func(a, b arrival) int {
		return cmp.Or(
			prefer(v.inPodRange(a.client), v.inPodRange(b.client)),
			prefer(v.podLinks[a.link], v.podLinks[b.link]),
			prefer(!v.forwardingOff[a.link], !v.forwardingOff[b.link]),
			cmp.Compare(a.link, b.link))
	})
	s.Pods = v.entrance(s, best.link, best.client)
	if s.Pods.PerPod = v.podLinks[best.link]; !s.Pods.PerPod {
		s.Pods.Bridge, s.Pods.BridgeNetfilterOff = true, v.bridgeSetting(best.link)
	}
}

// prefer orders true before false.
func prefer(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	}
	return 1
}

// entrance takes the first client whose packets the kernel accepts there. The reverse-path filter can refuse any.
func (v *view) entrance(s *network.Stack, index ifindex, clients ...netip.Addr) *network.Entrance {
	name := v.links[index].name
	e := &network.Entrance{Interface: name}
	if v.forwardingOff[index] {
		e.ForwardingOff = s.ForwardingSetting(v.family, name)
	}
	for _, client := range clients {
		if !client.IsValid() || len(v.addresses) == 0 || v.isLocal(client) {
			continue
		}
		if kind, _ := v.ask(v.addresses[0].Addr(), arrival{index, client}); kind == unix.RTN_LOCAL {
			e.Client = client
			break
		}
	}
	return e
}

// remoteClient is an address for documentation (RFC 5737, RFC 3849), which the default route should cover.
func remoteClient(f inet.Family) netip.Addr {
	return netip.MustParseAddr(inet.PerFamily[string]{"203.0.113.254", "2001:db8:ffff::fe"}[f])
}

func (v *view) isLocal(a netip.Addr) bool {
	_, ok := slices.BinarySearchFunc(v.addresses, a, func(o address, a netip.Addr) int { return o.Addr().Compare(a) })
	return ok
}

func (v *view) inPodRange(a netip.Addr) bool {
	return slices.ContainsFunc(v.node.PodCIDRs, func(p netip.Prefix) bool { return p.Contains(a) })
}

// neighbour returns an address in one of an interface's subnets that isn't the node's, or zero.
func (v *view) neighbour(index ifindex) (found netip.Addr) {
	const tries = 8
	for _, a := range v.addresses {
		if a.link != index || !a.Addr().IsGlobalUnicast() {
			continue
		}
		// The first address is the subnet's own, and the last is IPv4's broadcast.
		client := a.Masked().Addr().Next()
		for i := 0; i < tries && v.isLocal(client); i++ {
			client = client.Next()
		}
		if a.Contains(client.Next()) && (!found.IsValid() || v.inPodRange(client)) {
			found = client
		}
	}
	return found
}

// outsideLink returns the interface with the node's address, or 0. No packet arrives by a loopback
// or dummy interface, where routed fabrics keep that address, so the default route then decides.
func (v *view) outsideLink() ifindex {
	carries := func(index ifindex) bool { return !v.links[index].loopback && v.links[index].kind != "dummy" }
	for _, want := range v.node.Addresses {
		for _, a := range v.addresses {
			if a.Addr() == want && carries(a.link) {
				return a.link
			}
		}
	}
	if kind, link := v.ask(remoteClient(v.family), arrival{}); kind == unix.RTN_UNICAST {
		return link
	}
	// Without a default route, a node with one plain interface still shows which it is.
	var only ifindex
	for _, a := range v.addresses {
		if carries(a.link) && v.links[a.link].kind != "bridge" && a.Addr().IsGlobalUnicast() && !a.IsSingleIP() {
			if only != 0 && only != a.link {
				return 0
			}
			only = a.link
		}
	}
	return only
}

// podInterfaces returns the interfaces that the node routes a pod's address to. One that also leads
// to other networks is an uplink, as on a node that is itself a container.
func (v *view) podInterfaces(outside ifindex) []arrival {
	var arrivals []arrival
	uplinks := map[ifindex]bool{outside: true}
	for _, r := range v.state.Routes {
		if r.Kind != routing.Unicast || len(r.Hops) == 0 {
			continue
		}
		hop := r.Hops[0]
		switch l := v.links[hop.Link]; {
		case !l.toContainer || !l.up || l.master != 0:
		case hop.Gateway.IsGlobalUnicast() && hop.Gateway != r.To.Addr():
			uplinks[hop.Link] = true
		case r.To.IsSingleIP() && r.To.Addr().IsGlobalUnicast():
			arrivals = append(arrivals, arrival{hop.Link, r.To.Addr()})
		case hop.Gateway.IsValid() || len(r.Hops) > 1:
			uplinks[hop.Link] = true
		case v.inPodRange(r.To.Addr()):
			arrivals = append(arrivals, arrival{hop.Link, v.neighbour(hop.Link)})
		}
	}
	return slices.DeleteFunc(arrivals, func(d arrival) bool { return uplinks[d.link] })
}

// podBridges returns the bridges that have a container as a port and an address of the node.
func (v *view) podBridges(outside ifindex) (arrivals []arrival) {
	seen := map[ifindex]bool{}
	for _, port := range v.links {
		bridge := v.links[port.master]
		if !port.toContainer || !port.up || bridge.kind != "bridge" || seen[port.master] {
			continue
		}
		seen[port.master] = true
		client := v.neighbour(port.master)
		if v.inPodRange(client) || client.IsValid() && port.master != outside && !isEngineBridge(bridge.name) {
			arrivals = append(arrivals, arrival{port.master, client})
		}
	}
	return arrivals
}

// isEngineBridge knows the default names of the bridges for containers that are no pods.
func isEngineBridge(name string) bool {
	prefixes := []string{"docker", "br-", "podman", "cni-podman", "nerdctl", "lxcbr", "lxdbr", "incusbr"}
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
}
