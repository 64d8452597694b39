package trace

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/network"
	"proxyhealth_exporter/internal/node/routing"
)

// origins knows where each origin's clients are.
type origins struct {
	site  *service.Site
	stack *network.Stack
	// podRanges holds the known ranges that hold the node's pods, the narrowest first.
	podRanges []netipx.IPRange
	// everyone is the family's whole address space. clients holds those that the outside and the pods can have.
	everyone *netipx.IPSet
	clients  [service.FromPod + 1]*netipx.IPSet
	// examples holds each origin's last answer from [origins.exampleOn], since most frontends share an interface.
	examples [service.FromPod + 1]exampleClient
}

type exampleClient struct {
	by     *routing.Link
	addr   netip.Addr
	routed bool
}

func newOrigins(site *service.Site, stack *network.Stack) origins {
	o := origins{site: site, stack: stack}
	// A CNI may ignore the Node's range, and kube-proxy may have been given a wrong one,
	// so one that lacks a known pod's address is left out.
	for _, p := range slices.Concat(site.NodeCIDRs, site.PodCIDRs) {
		if pods := o.entrance(service.FromPod); pods == nil || !pods.Client.IsValid() || p.Contains(pods.Client) {
			o.podRanges = append(o.podRanges, netipx.RangeOfPrefix(p))
		}
	}
	var others netipx.IPSetBuilder
	others.AddPrefix(netip.PrefixFrom(site.Family.First(), 0))
	o.everyone, _ = others.IPSet()
	const noClients = "0.0.0.0/8 127.0.0.0/8 169.254.0.0/16 224.0.0.0/3 ::/8 fe80::/10 ff00::/8"
	for p := range strings.FieldsSeq(noClients) {
		others.RemovePrefix(netip.MustParsePrefix(p))
	}
	for _, a := range site.Local {
		others.Remove(a)
	}
	pods := others.Clone()
	if len(o.podRanges) > 0 {
		pods = &netipx.IPSetBuilder{}
		pods.AddRange(o.podRanges[0])
	}
	for _, r := range o.podRanges {
		others.RemoveRange(r)
	}
	o.clients[service.FromPod], _ = pods.IPSet()
	o.clients[service.FromOutside], _ = others.IPSet()
	return o
}

// entrance returns where an origin's packets arrive, or nil.
func (o *origins) entrance(from service.Origin) *network.Entrance {
	switch {
	case o.stack == nil:
	case from == service.FromPod:
		return o.stack.Pods
	case from == service.FromOutside:
		return o.stack.Outside
	}
	return nil
}

// hasClients reports whether an origin exists, as far as is known. A node may have no pods.
func (o *origins) hasClients(from service.Origin) bool {
	return from != service.FromPod || o.stack == nil || o.entrance(from) != nil
}

// arrival returns the interface by which an origin's packets for a frontend come.
func (o *origins) arrival(from service.Origin, to netip.Addr) netfilter.Interface {
	e, state := o.entrance(from), o.stack.Routes()
	switch {
	case from == service.FromNode:
		return netfilter.Interface{}
	case e == nil || state == nil:
		return netfilter.InterfaceOf(nil)
	}
	link := state.LinkNamed(e.Interface)
	if from == service.FromOutside {
		link = cmp.Or(o.uplinkOf(to), link)
	}
	return netfilter.InterfaceOf(link)
}

// uplinkOf returns the interface that holds an address of the node's, if packets can arrive by it.
func (o *origins) uplinkOf(a netip.Addr) *routing.Link {
	link := o.stack.Routes().LinkNamed(o.stack.InterfaceOf(a))
	if link == nil || link.Index == routing.Loopback || link.Kind == "dummy" || link.Tunnel != nil {
		return nil
	}
	return link
}

// example returns an address that a client of the outside, or a pod, may have.
func (o *origins) example(from service.Origin) netip.Addr {
	pods := o.entrance(service.FromPod)
	switch {
	case from == service.FromPod && pods != nil && pods.Client.IsValid():
		return pods.Client
	case from == service.FromPod && len(o.podRanges) > 0:
		return o.podRanges[0].From().Next().Next() // the first two are the network's and its gateway's
	}
	// These are from the ranges for documentation, RFC 5737 and RFC 3849.
	return netip.MustParseAddr(inet.PerFamily[string]{"198.51.100.254", "2001:db8:ffff::fe"}[o.site.Family])
}

// exampleOn is example for a client whose packets really arrive by an interface: the route back to it leaves by that.
// It returns false if no such address is found.
func (o *origins) exampleOn(from service.Origin, by netfilter.Interface) (_ netip.Addr, routed bool) {
	if by.Link == nil {
		return o.example(from), false
	}
	e := &o.examples[from]
	if e.by != by.Link {
		*e = exampleClient{by: by.Link, addr: o.example(from)}
		for _, a := range [...]netip.Addr{e.addr, o.entrance(from).Client} {
			if a.IsValid() && netfilter.WayFromNode(o.stack.Routes(), a).Hop.Link == by.Link.Index {
				e.addr, e.routed = a, true
				break
			}
		}
	}
	return e.addr, e.routed
}

// coversPods reports whether a range is so wide that it singles out no pod.
func (o *origins) coversPods(r netipx.IPRange) bool {
	return netfilter.Among(o.clients[service.FromPod], r) == netfilter.Yes ||
		netfilter.Among(o.everyone, r) == netfilter.Yes
}
