package service

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"proxyhealth_exporter/internal/node/inet"
)

// Frontend is a destination that clients use. A NodePort is one frontend for
// each node address that serves NodePorts.
type Frontend struct {
	Addr     netip.Addr
	Port     uint16
	Protocol inet.Protocol
}

func (f Frontend) String() string {
	return fmt.Sprintf("%v/%v", netip.AddrPortFrom(f.Addr, f.Port), f.Protocol)
}

// Compare orders frontends by address, port and protocol.
func (f Frontend) Compare(g Frontend) int {
	return cmp.Or(f.Addr.Compare(g.Addr), cmp.Compare(f.Port, g.Port), cmp.Compare(f.Protocol, g.Protocol))
}

// Kind is the sort of address that a frontend has.
type Kind uint8

// The kinds. Rules alone don't always tell an external IP from a load balancer's.
const (
	ClusterIP Kind = iota
	NodePort
	ExternalIP
	LoadBalancer
)

func (k Kind) String() string {
	return [...]string{"ClusterIP", "NodePort", "ExternalIP", "LoadBalancer"}[k]
}

// External reports whether the address is one that the Service's owner or its load balancer chose, and not the cluster.
func (k Kind) External() bool { return k == ExternalIP || k == LoadBalancer }

// Owner is the service port that a frontend belongs to. Service is zero if that is unknown.
type Owner struct {
	Service  Name
	PortName string
	Kind     Kind
}

// Origin is where a packet comes from.
type Origin uint8

// The origins.
const (
	FromOutside Origin = iota
	FromPod
	FromNode
	// FromLoopback is the node's own traffic to a NodePort on 127.0.0.1.
	FromLoopback
)

func (o Origin) String() string { return [...]string{"outside", "pods", "the node", "localhost"}[o] }

// Verdicts is a set of things that can happen to a connection's first packet.
type Verdicts uint8

// The verdicts.
const (
	Forward Verdicts = 1 << iota
	Reject
	Drop
	// Pass means that nothing takes the packet.
	Pass
)

// Choice is one right thing to do with a frontend's traffic.
type Choice struct {
	// Endpoints is sorted. Where slices disagree about an endpoint kube-proxy's
	// pick is arbitrary: any non-empty set from Endpoints up to AtMost is then right.
	Endpoints, AtMost []netip.AddrPort
	sum               uint64
	Verdict           Verdicts
	// IgnoresHints marks the use of every endpoint although topology hints apply.
	IgnoresHints bool
}

// Policy lists the right choices, the best first.
type Policy []Choice

// Want is what one Service calls for at one frontend.
type Want struct {
	Owner
	// Inside is for pods and the node, and Outside for everything else.
	Inside, Outside Policy
	// Firewall is nil when every source is allowed.
	Firewall *Firewall
	Affinity time.Duration
	// Serving lists every serving endpoint of a UDP port, to which old flows may stay pinned.
	Serving []netip.AddrPort
	// Local lists, sorted, the endpoints on this node. Only they can connect to themselves through its rules.
	Local []netip.AddrPort
	// Unproven lists, sorted, the endpoints that are not known to be pods, and NoPods those that are known not to be.
	Unproven, NoPods []netip.AddrPort
	// Masquerade is what each origin's connections need.
	Masquerade [FromLoopback + 1]Need
	// Unreachable is set when the frontend is a by-product that no client is meant to use, so any rules will do.
	Unreachable bool
	// Optional is set when it is also right to program nothing.
	Optional bool
	// NodeMayGet is a verdict, if any, that kube-proxy's design gives the node's own traffic in place of Inside's.
	NodeMayGet Verdicts
}

// Firewall is a load balancer's source ranges.
type Firewall struct {
	Allowed []netip.Prefix
	// Exempt holds the load balancer's own addresses, which may be allowed too.
	Exempt []netip.Addr
}

// Equal reports whether two wants call for the same rules.
func (w *Want) Equal(v *Want) bool {
	same := func(c, d Choice) bool {
		return c.Verdict == d.Verdict && c.sum == d.sum && c.IgnoresHints == d.IgnoresHints &&
			slices.Equal(c.AtMost, d.AtMost)
	}
	sameFirewall := w.Firewall == v.Firewall || w.Firewall != nil && v.Firewall != nil &&
		slices.Equal(w.Firewall.Allowed, v.Firewall.Allowed) && slices.Equal(w.Firewall.Exempt, v.Firewall.Exempt)
	return w.Owner == v.Owner && w.Affinity == v.Affinity && w.Optional == v.Optional && w.NodeMayGet == v.NodeMayGet &&
		w.Masquerade == v.Masquerade && w.Unreachable == v.Unreachable && slices.Equal(w.Local, v.Local) &&
		slices.Equal(w.Unproven, v.Unproven) && slices.Equal(w.NoPods, v.NoPods) &&
		sameFirewall && slices.EqualFunc(w.Inside, v.Inside, same) && slices.EqualFunc(w.Outside, v.Outside, same)
}
