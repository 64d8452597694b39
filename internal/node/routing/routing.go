// Package routing holds what "ip link", "ip address", "ip rule" and "ip route" show of one IP family, with the
// settings that decide whether a packet is routed at all. It is a plain value, so a packet is routed alike on a
// running node and from a snapshot, which holds it as JSON.
//
// A value is immutable once published. The lookups here take addresses and have one answer. Which routing rules
// a packet passes may be uncertain, so package netfilter tests those.
package routing

import (
	"net/netip"

	"proxyhealth_exporter/internal/node/inet"
)

// State is one family's part of a node's network.
type State struct {
	// Links is sorted by index.
	Links []Link `json:"links"`
	// Addresses is in the kernel's order, which decides among equally good sources.
	Addresses []Address `json:"addresses,omitempty"`
	// Rules is in the order in which the kernel tries them.
	Rules []Rule `json:"rules,omitempty"`
	// Routes is sorted by [SortRoutes]. TooManyRoutes is set in its place if they were not read.
	Routes        []Route `json:"routes,omitempty"`
	TooManyRoutes bool    `json:"too_many_routes,omitempty"`
	// Neighbours holds only those that never expire, sorted by [SortNeighbours].
	Neighbours []Neighbour `json:"neighbours,omitempty"`
	// StrictTCP is set where conntrack takes up no connection that it did not see begin: nf_conntrack_tcp_loose=0.
	StrictTCP bool `json:"strict_tcp,omitempty"`
	// SettingsUnknown is set for a snapshot that did not save rp_filter, src_valid_mark, route_localnet,
	// accept_local, hairpin mode, programs, tunnels or neighbours. Their zero values then say nothing.
	SettingsUnknown bool `json:"settings_unknown,omitempty"`
}

// LinkIndex is the kernel's number for an interface. Zero is none.
type LinkIndex uint32

// Loopback is the index of "lo" in every network namespace.
const Loopback LinkIndex = 1

// FirstMadeUp is above every index of the kernel's. An interface
// whose index a snapshot did not save gets one from here on.
const FirstMadeUp LinkIndex = 1 << 31

// Link is an interface. Each setting is the one in effect, with that of "all" taken into account.
type Link struct {
	Index LinkIndex `json:"index"`
	Name  string    `json:"name"`
	// Kind is the driver's, such as "veth", "bridge", "vxlan" or "vrf". It is empty for hardware.
	Kind string `json:"kind,omitempty"`
	// Master is the bridge, bond or VRF that the interface is a port of.
	Master LinkIndex `json:"master,omitempty"`
	// Down is set when the interface is off, or has no carrier.
	Down bool `json:"down,omitempty"`
	// NoNeighbours is set when it needs neither ARP nor neighbour discovery.
	NoNeighbours bool `json:"no_neighbours,omitempty"`
	// Programs is set when a tc filter or a BPF program sees its arriving packets, and so could mark them.
	Programs bool `json:"programs,omitempty"`
	// PerPod is set when it leads to a single pod, so that a rule that names it in full singles that pod out.
	PerPod bool `json:"per_pod,omitempty"`

	// Forwards is set when packets that arrive by it may be forwarded.
	Forwards bool `json:"forwards,omitempty"`
	// These are IPv4's: https://docs.kernel.org/networking/ip-sysctl.html.
	RPFilter      RPFilter `json:"rp_filter,omitempty"`
	SrcValidMark  bool     `json:"src_valid_mark,omitempty"`
	AcceptLocal   bool     `json:"accept_local,omitempty"`
	RouteLocalnet bool     `json:"route_localnet,omitempty"`

	// CallsNetfilter is set for a bridge that passes the family's packets to the IP hooks.
	CallsNetfilter bool `json:"calls_netfilter,omitempty"`
	// Hairpin is set for a port that its bridge may send a packet back out of, and for a promiscuous bridge.
	Hairpin bool `json:"hairpin,omitempty"`
	// Tunnel is nil unless the interface wraps packets in VXLAN or IP-in-IP.
	Tunnel *Tunnel `json:"tunnel,omitempty"`
}

// RPFilter is a value of the setting rp_filter.
type RPFilter uint8

// The values.
const (
	RPFilterOff RPFilter = iota
	RPFilterStrict
	RPFilterLoose
)

// Tunnel is how an interface wraps its packets. The outer packet may be of the other family.
type Tunnel struct {
	// Protocol is UDP for VXLAN, with a Port. Otherwise it is the number of the wrapped family: 4 or 41.
	Protocol inet.Protocol `json:"protocol"`
	Port     uint16        `json:"port,omitempty"`
	// Local and Remote are zero unless the tunnel fixes them. Without Remote, IP-in-IP sends to the route's
	// gateway, and VXLAN to the [Neighbour.Remote] of that gateway.
	Local  netip.Addr `json:"local,omitzero"`
	Remote netip.Addr `json:"remote,omitzero"`
}

// Address is an address of the node. Loopback and link-local ones are among them.
type Address struct {
	// Prefix holds the address itself, and the length of its subnet.
	Prefix netip.Prefix `json:"prefix"`
	Link   LinkIndex    `json:"link"`
	Scope  Scope        `json:"scope,omitempty"`
	// An IPv4 address that is Secondary and an IPv6 one that is Tentative are never chosen as a source.
	// A Deprecated one is chosen last.
	Secondary  bool `json:"secondary,omitempty"`
	Tentative  bool `json:"tentative,omitempty"`
	Deprecated bool `json:"deprecated,omitempty"`
}

// Scope is how far an address or a route reaches, as RT_SCOPE_* numbers it. A higher one reaches less far.
type Scope uint8

// The usual scopes.
const (
	ScopeGlobal Scope = 0
	ScopeLink   Scope = 253
	ScopeHost   Scope = 254
)

// Neighbour is an address on a link whose hardware address is fixed.
type Neighbour struct {
	Link LinkIndex  `json:"link"`
	Addr netip.Addr `json:"address"`
	// Remote is where a VXLAN interface sends packets for that hardware address, or zero.
	Remote netip.Addr `json:"remote,omitzero"`
}

// Kind is what a route or a rule does with a packet, in the words of "ip route".
type Kind string

// The kinds. Only a rule can be a Goto or a Nop, and one that looks a table up has no kind.
const (
	Unicast     Kind = "unicast"
	Local       Kind = "local"
	Broadcast   Kind = "broadcast"
	Anycast     Kind = "anycast"
	Multicast   Kind = "multicast"
	Blackhole   Kind = "blackhole"
	Unreachable Kind = "unreachable"
	Prohibit    Kind = "prohibit"
	Throw       Kind = "throw"
	Goto        Kind = "goto"
	Nop         Kind = "nop"
)

// The tables that every node has.
const (
	MainTable  = 254
	LocalTable = 255
)

// Rule is a routing rule. A test that is zero passes every packet.
type Rule struct {
	Priority uint32 `json:"priority"`
	// Not inverts the tests as a whole.
	Not  bool         `json:"not,omitempty"`
	From netip.Prefix `json:"from,omitzero"`
	To   netip.Prefix `json:"to,omitzero"`
	// In is "lo" for the packets that the node sends. Out is for sockets that are bound to an interface.
	In       string        `json:"iif,omitempty"`
	Out      string        `json:"oif,omitempty"`
	Mark     uint32        `json:"mark,omitempty"`
	MarkMask uint32        `json:"mark_mask,omitempty"`
	Protocol inet.Protocol `json:"protocol,omitempty"`
	SrcPorts *Range        `json:"sports,omitempty"`
	DstPorts *Range        `json:"dports,omitempty"`
	Users    *Range        `json:"uids,omitempty"`
	// VRF is set for the rule that sends a VRF's packets to its table.
	VRF bool `json:"vrf,omitempty"`
	// Other names a test that has no field here, such as "tos".
	Other string `json:"other,omitempty"`

	// Kind is empty for a rule that looks Table up. Target is the priority that a Goto leads to.
	Kind   Kind   `json:"kind,omitempty"`
	Table  uint32 `json:"table,omitempty"`
	Target uint32 `json:"goto,omitempty"`
	// SuppressUpTo passes over a route that the table gives if its prefix has at most that many bits.
	SuppressUpTo *int `json:"suppress_prefixlength,omitempty"`
}

// Range is inclusive.
type Range struct {
	From uint32 `json:"from"`
	To   uint32 `json:"to"`
}

// Route is an entry of a routing table. Those that the kernel would pass over are left out: cached ones,
// those whose every hop is dead, and those for one type of service.
type Route struct {
	Table uint32       `json:"table"`
	To    netip.Prefix `json:"to"`
	// From is zero except in IPv6's routes for some sources.
	From   netip.Prefix `json:"from,omitzero"`
	Metric uint32       `json:"metric,omitempty"`
	Kind   Kind         `json:"kind"`
	Scope  Scope        `json:"scope,omitempty"`
	// Source is the address that the node prefers to send from, or zero.
	Source netip.Addr `json:"source,omitzero"`
	// Hops holds the live next hops. A Unicast route has none if they are not known, or wrap the packet.
	// Routes with the same hops may share the slice.
	Hops []Hop `json:"hops,omitempty"`
}

// Hop is where a route sends a packet. Gateway is zero for a destination on the link.
type Hop struct {
	Link    LinkIndex  `json:"link"`
	Gateway netip.Addr `json:"gateway,omitzero"`
}
