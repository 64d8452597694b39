package netfilter

import (
	"net/netip"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/routing"
)

// Packet is a packet as the rules see it at some point of its way.
type Packet struct {
	Tuple
	Protocol inet.Protocol
	Role     Role
	// ICMPType is set for neighbour discovery.
	ICMPType uint8
	// InPort and OutPort are set when it came by a port of a bridge, and when it leaves by another.
	InPort, OutPort bool
	// FromSocket is set for what the node itself sends, and ViaIPVS for what IPVS has translated.
	FromSocket, ViaIPVS bool
	// Returns is set when conntrack has the packet in the reply direction of Entry.
	Returns bool
	In, Out Interface
	// Tunnel is nil unless this is the outer packet in which an interface has wrapped another.
	Tunnel *routing.Link
	// Entry is meaningless unless conntrack tracks the packet.
	Entry Entry
	labels
}

// IsTranslated reports whether a DNAT or IPVS has taken the packet's connection, even to the address that it had.
func (p *Packet) IsTranslated() bool { return p.ViaIPVS || p.tracking == tracked && p.Entry.redirected }

// Role is which of a connection's packets one is.
type Role uint8

// The roles.
const (
	Request Role = iota
	Reply
	Ack
	// Discovery is IPv6's neighbour discovery, without which the others aren't sent.
	Discovery
)

// Tuple is where a packet comes from and goes to.
type Tuple struct{ Dst, Src End }

func (t Tuple) reversed() Tuple { return Tuple{Dst: t.Src, Src: t.Dst} }

// End is one side of a packet.
type End struct {
	// Addr is zero if it is not known, as after masquerading on an unknown interface.
	Addr netip.Addr
	// Ports holds the port. It is a range for one that the kernel picks.
	Ports Ports
	// Any is set when Addr is only an example of [Question.Clients].
	Any bool
	// repicked is set for a port that NAT or a tunnel has picked anew for a later packet. It is not the first packet's.
	repicked bool
}

// Ports is an inclusive range.
type Ports struct{ From, To uint16 }

// ephemeral is Linux's default for ip_local_port_range.
func ephemeral() Ports { return Ports{32768, 60999} }

func endAt(a netip.AddrPort) End { return End{Addr: a.Addr(), Ports: Ports{a.Port(), a.Port()}} }

// AddrPort returns the address with its lowest port.
func (e End) AddrPort() netip.AddrPort { return netip.AddrPortFrom(e.Addr, e.Ports.From) }

// Interface is what is known of an interface. The zero value is none at all.
type Interface struct {
	Link    *routing.Link
	Unknown bool
}

// InterfaceOf returns an interface that exists, and that is unknown if link is nil.
func InterfaceOf(link *routing.Link) Interface { return Interface{Link: link, Unknown: link == nil} }

func (i Interface) isLoopback() bool { return i.Link != nil && i.Link.Index == routing.Loopback }

func (i Interface) isBridge() bool { return i.Link != nil && i.Link.Kind == "bridge" }

// Bits is a mark. Value is zero in the bits that are Unknown.
type Bits struct{ Value, Unknown uint32 }

func unknownBits() Bits { return Bits{Unknown: ^uint32(0)} }

func (b Bits) and(mask uint32) Bits { return Bits{b.Value & mask, b.Unknown & mask} }

func (b Bits) xor(c Bits) Bits {
	unknown := b.Unknown | c.Unknown
	return Bits{(b.Value ^ c.Value) &^ unknown, unknown}
}

// either returns what is known of a mark that is one of two.
func (b Bits) either(c Bits) Bits {
	unknown := b.Unknown | c.Unknown | (b.Value ^ c.Value)
	return Bits{b.Value &^ unknown, unknown}
}

// labels is all that rules can change about a packet without ending their chain.
// Forks within a chain differ in nothing else.
type labels struct {
	Mark, connMark Bits
	lists          *listing
	tracking       tracking
	// returning is set on the fork of a client that some list remembers, to keep it from joining a new client's.
	returning bool
	// split is set once the fork has taken a way that only one [part] follows.
	split bool
	// zone is the one that a rule has chosen, until conntrack has seen the packet.
	zone uint16
}

// lasting returns the labels that the connection's next packet starts with.
func (l *labels) lasting() labels {
	return labels{lists: l.lists, returning: l.returning, split: l.split}
}

// tracking is what conntrack makes of a packet.
type tracking uint8

const (
	// invalid is also a packet that conntrack has yet to see.
	invalid tracking = iota
	untracked
	// A rule that chooses a zone or a helper attaches a template, which passes for a new connection's entry.
	template
	templateWithUnknownZone
	tracked
)
