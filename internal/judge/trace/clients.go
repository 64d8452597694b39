package trace

import (
	"net/netip"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/routing"
)

// Clients returns the addresses that the outside, or the node's pods, can have. It is nil on a node without pods.
func (o *origins) Clients(from service.Origin) *netipx.IPSet {
	if !o.hasClients(from) {
		return nil
	}
	return o.clients[from]
}

// IsClient reports whether an address is among an origin's, and its packets would come by that origin's way.
func (o *origins) IsClient(from service.Origin, a netip.Addr) bool {
	if clients := o.Clients(from); clients == nil || !clients.Contains(a) {
		return false
	}
	state := o.stack.Routes()
	way := netfilter.WayFromNode(state, a)
	switch {
	case state == nil:
		return true
	case from == service.FromPod:
		return way.Kind == routing.Unicast && o.leadsToPods(way)
	}
	outside := o.entrance(from)
	link := state.Link(way.Hop.Link)
	return way.Kind == routing.Unicast && outside != nil && link != nil && link.Name == outside.Interface
}

func (o *origins) leadsToPods(way netfilter.Way) bool {
	state, pods := o.stack.Routes(), o.entrance(service.FromPod)
	if state == nil || pods == nil {
		return false
	}
	link := state.Link(way.Hop.Link)
	return link != nil && (link.PerPod || link.Name == pods.Interface)
}

// Typical returns one of some clients of an origin, which would come by the right interface to call an address.
func (o *origins) Typical(from service.Origin, among *netipx.IPSet, to netip.Addr) netip.Addr {
	by := o.arrival(from, to)
	example, routed := o.exampleOn(from, by)
	if !routed && by.Link != nil { // a second interface often has no route but that to its own subnet
		for _, own := range o.stack.Routes().Addresses {
			neighbour := netipx.PrefixLastIP(own.Prefix).Prev()
			if own.Link == by.Link.Index && own.Prefix.Contains(neighbour) && among.Contains(neighbour) {
				return neighbour
			}
		}
	}
	if among.Contains(example) {
		return example
	}
	return MiddleOf(among.Ranges()[0])
}
