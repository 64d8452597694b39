// Package network describes a node's addresses, routes and forwarding settings
// as a plain value, so that a connection is judged alike live and from a file.
//
// A value is immutable once published. Its reader keeps the pointer to a Host,
// and to each Stack, for as long as it is unchanged. A nil Host or Stack is one
// of which nothing is known: every method accepts it, and reports no obstacle.
package network

import (
	"net/netip"
	"slices"
	"strings"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/routing"
)

// Host is the network of one node.
type Host struct {
	IPv4 *Stack `json:"ipv4,omitempty"`
	IPv6 *Stack `json:"ipv6,omitempty"`
	// Replacement is a program on the node that can do kube-proxy's work, or
	// empty. It may also be running beside kube-proxy.
	Replacement Replacement `json:"replacement,omitempty"`
}

// Replacement names a program that can stand in for kube-proxy.
type Replacement string

// The replacements that a node can show.
const (
	Cilium        Replacement = "Cilium"
	OVNKubernetes Replacement = "OVN-Kubernetes"
)

// Stack is one IP family's part of a [Host].
type Stack struct {
	// Disabled is set when the kernel was built or booted without the family.
	Disabled bool `json:"disabled,omitempty"`
	// Own lists the node's addresses in order, without loopback and IPv6 link-local ones, or those in Bound.
	Own []Address `json:"own,omitempty"`
	// Bound lists, in order, the Service addresses that IPVS mode has bound to its dummy interface.
	Bound []netip.Addr `json:"bound,omitempty"`
	// Pods is nil on a node that shows no pods of its own, and Outside on one without an address.
	Pods    *Entrance `json:"pods,omitempty"`
	Outside *Entrance `json:"outside,omitempty"`
	// GlobalForwardingOff is the state of the sysctl that sets them all. Single interfaces may forward in spite of it.
	GlobalForwardingOff bool `json:"global_forwarding_off,omitempty"`

	// Routing is nil only where the family is Disabled.
	Routing *routing.State `json:"routing,omitempty"`
}

// Address is an address of the node.
type Address struct {
	Addr      netip.Addr `json:"address"`
	Interface string     `json:"interface"`
}

// Entrance is the interface by which a kind of client reaches the node.
type Entrance struct {
	// Interface is the name that netfilter sees: for pods on a bridge, the bridge's.
	Interface string `json:"interface"`
	// PerPod is set when each pod has its own interface. Interface is then one
	// of them, and a rule that names it in full singles out a pod.
	PerPod bool `json:"per_pod,omitempty"`
	// Client is an address behind Interface from which the kernel accepts packets. It may be zero.
	Client netip.Addr `json:"client,omitzero"`
	// ForwardingOff is the sysctl that keeps every such client's packets from being forwarded, or empty.
	ForwardingOff string `json:"forwarding_off,omitempty"`
	// Bridge is set when pods share a Linux bridge.
	Bridge bool `json:"bridge,omitempty"`
	// BridgeNetfilterOff is the sysctl that makes traffic across that bridge skip netfilter, or empty.
	BridgeNetfilterOff string `json:"bridge_netfilter_off,omitempty"`
}

// Of returns a family's stack, or nil.
func (h *Host) Of(f inet.Family) *Stack {
	switch {
	case h == nil:
		return nil
	case f == inet.IPv4:
		return h.IPv4
	}
	return h.IPv6
}

// WithRouting returns a copy of the host in which a function has changed one family's links, addresses or routes.
func (h *Host) WithRouting(f inet.Family, change func(*routing.State)) *Host {
	if h.Of(f).Routes() == nil {
		return h
	}
	host, stack, state := *h, *h.Of(f), *h.Of(f).Routing
	state.Links, state.Addresses, state.Routes = slices.Clone(state.Links), slices.Clone(state.Addresses), slices.Clone(state.Routes)
	change(&state)
	stack.Routing = &state
	*inet.PerFamily[**Stack]{&host.IPv4, &host.IPv6}[f] = &stack
	return &host
}

// Addresses returns the node's own addresses of both families, in order, without link-local ones.
func (h *Host) Addresses() []netip.Addr {
	var addrs []netip.Addr
	for _, f := range inet.Families() {
		for _, a := range h.Of(f).known().Own {
			if a.Addr.IsGlobalUnicast() {
				addrs = append(addrs, a.Addr)
			}
		}
	}
	return slices.Compact(addrs)
}

func (s *Stack) known() *Stack {
	if s == nil {
		return &Stack{}
	}
	return s
}

// IsDisabled reports whether the kernel is known to lack the family.
func (s *Stack) IsDisabled() bool { return s.known().Disabled }

// InterfaceOf returns the interface that holds one of the node's own addresses, or "".
func (s *Stack) InterfaceOf(a netip.Addr) string {
	own := s.known().Own
	if i, ok := slices.BinarySearchFunc(own, a, func(o Address, a netip.Addr) int { return o.Addr.Compare(a) }); ok {
		return own[i].Interface
	}
	return ""
}

// IsBound reports whether IPVS mode has bound an address.
func (s *Stack) IsBound(a netip.Addr) bool {
	_, ok := slices.BinarySearchFunc(s.known().Bound, a, netip.Addr.Compare)
	return ok
}

// Routes returns the stack's links, rules and routes, or nil.
func (s *Stack) Routes() *routing.State { return s.known().Routing }

// ForwardingIPv4 is the sysctl that sets forwarding for every interface.
const ForwardingIPv4 = "net.ipv4.ip_forward"

// ForwardingSetting returns the sysctl that is to blame when an interface doesn't forward.
func (s *Stack) ForwardingSetting(f inet.Family, name string) string {
	switch {
	case f == inet.IPv6:
		return "net.ipv6.conf.all.forwarding"
	case s.GlobalForwardingOff:
		return ForwardingIPv4
	}
	return InterfaceSetting(name, "forwarding")
}

// InterfaceSetting returns the name of one of an interface's IPv4 sysctls.
func InterfaceSetting(name, setting string) string {
	return "net.ipv4.conf." + strings.ReplaceAll(name, ".", "/") + "." + setting
}

// BridgeSetting returns the name of the sysctl that has bridges pass a family's packets to netfilter.
func BridgeSetting(f inet.Family) string {
	return "net.bridge." + inet.PerFamily[string]{"bridge-nf-call-iptables", "bridge-nf-call-ip6tables"}[f]
}

// ForwardingOff returns the sysctl that stops forwarding for pods or the outside, or "".
func (s *Stack) ForwardingOff() string {
	for _, e := range []*Entrance{s.known().Pods, s.known().Outside} {
		if e != nil && e.ForwardingOff != "" {
			return e.ForwardingOff
		}
	}
	return ""
}

// WithoutHairpin names the pods' ports of their bridge that it won't send a packet back out of. With bridge
// netfilter, that is how a pod's connection to itself goes. Without it the packet is routed, and needs no hairpin.
func (s *Stack) WithoutHairpin() (ports []string) {
	pods, state := s.known().Pods, s.Routes()
	if pods == nil || !pods.Bridge || state == nil || state.SettingsUnknown {
		return nil
	}
	bridge := state.LinkNamed(pods.Interface)
	if bridge == nil || !bridge.CallsNetfilter || bridge.Hairpin {
		return nil
	}
	for i := range state.Links {
		if port := &state.Links[i]; port.Master == bridge.Index && port.Kind == "veth" && !port.Down && !port.Hairpin {
			ports = append(ports, port.Name)
		}
	}
	return ports
}
