package whatif

import (
	"math"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/trace"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/routing"
)

// Traffic that is for no Service has no end of destinations, so it is sampled: the node, a pod on it, a pod elsewhere,
// a host outside, and the other addresses and the ports that rules name.
const maxOtherHosts, maxOtherPorts = 8, 32

// otherTraffic returns the questions about that sample, and about some further destinations.
func (c *comparison) otherTraffic(services []Target, also []service.Frontend) (questions []question) {
	taken := map[service.Frontend]bool{}
	for _, t := range services {
		taken[t.Frontend] = true
	}
	node := c.sides[0].Site.NodeAddr
	here, elsewhere := c.pods(services)
	destinations := slices.Clone(also)
	for _, host := range c.otherHosts(services, node, here, elsewhere) {
		for _, port := range c.otherPorts() {
			destinations = append(destinations,
				service.Frontend{Addr: host, Port: port, Protocol: inet.TCP}, service.Frontend{Addr: host, Port: port, Protocol: inet.UDP})
		}
	}
	for _, to := range destinations {
		if taken[to] {
			continue
		}
		target := []Target{{Frontend: to, Use: ForOther, OnNode: to.Addr == node}}
		questions = append(questions, c.questionsAbout(target)...)
		if elsewhere.IsValid() && (to.Addr == here || to.Addr == node) {
			questions = append(questions, question{Calls: Calls{Targets: target, From: service.FromPod, Client: elsewhere}})
		}
	}
	return questions
}

// pods returns the address of one on this node, and of one on another. Either may be zero.
func (c *comparison) pods(services []Target) (here, elsewhere netip.Addr) {
	before := c.sides[0]
	if clients := c.clientsOf(service.FromPod); clients != nil && before.Host != nil {
		here = before.tracer.Typical(service.FromPod, clients, before.Site.NodeAddr)
	}
	client := here
	for _, t := range services {
		if t.routes[0] == nil || t.routes[0].Actual == nil {
			continue
		}
		for _, e := range t.routes[0].Actual.Node.Endpoints {
			a := e.Addr()
			inRange := func(p netip.Prefix) bool { return p.Contains(a) }
			switch {
			case here == client && here.IsValid() && c.isClient(service.FromPod, a):
				here = a
			case !elsewhere.IsValid() && slices.ContainsFunc(before.Site.ClusterCIDRs, inRange) &&
				!c.isClient(service.FromPod, a):
				elsewhere = a
			}
			if elsewhere.IsValid() && here != client {
				return here, elsewhere
			}
		}
	}
	return here, elsewhere
}

// otherHosts returns some addresses that are valid, a host outside, and one of each class that rules name.
func (c *comparison) otherHosts(services []Target, hosts ...netip.Addr) []netip.Addr {
	hosts = slices.DeleteFunc(hosts, func(a netip.Addr) bool { return !a.IsValid() })
	outside := c.clientsOf(service.FromOutside)
	if outside == nil {
		return hosts
	}
	before := c.sides[0]
	classOf := func(a netip.Addr) uint64 { return before.kept.Of(netip.AddrPortFrom(a, 0)).Address }
	seen := map[uint64]bool{}
	// Nothing shows that anyone answers at an address that lies among the Services' own.
	var serviceAddrs netipx.IPSetBuilder
	for _, t := range services {
		serviceAddrs.Add(t.Addr)
	}
	for _, p := range c.sides[1].ServiceRanges {
		serviceAddrs.AddPrefix(p)
	}
	avoid, _ := serviceAddrs.IPSet()

	candidates := []netip.Addr{before.tracer.Typical(service.FromOutside, outside, before.Site.NodeAddr)}
	for _, r := range cutAt(outside, slices.Collect(before.kept.Addresses())) {
		candidates = append(candidates, trace.MiddleOf(r))
	}
	state := before.Host.Of(before.Site.Family).Routes()
	for _, a := range candidates {
		if len(seen) < maxOtherHosts && !seen[classOf(a)] && !avoid.Contains(a) &&
			netfilter.WayFromNode(state, a).Kind == routing.Unicast {
			seen[classOf(a)], hosts = true, append(hosts, a)
		}
	}
	return hosts
}

// otherPorts returns one port of each class.
func (c *comparison) otherPorts() (ports []uint16) {
	const typical = 443
	seen := map[[2]uint64]bool{}
	before, after := c.sides[0].kept, c.sides[1].kept
	for _, port := range slices.Concat([]uint32{typical}, slices.Collect(before.Ports()), slices.Collect(after.Ports())) {
		at := netip.AddrPortFrom(netip.Addr{}, uint16(port))
		class := [2]uint64{before.Of(at).Port, after.Of(at).Port}
		if port > 0 && port <= math.MaxUint16 && !seen[class] && len(ports) < maxOtherPorts {
			seen[class], ports = true, append(ports, at.Port())
		}
	}
	return ports
}
