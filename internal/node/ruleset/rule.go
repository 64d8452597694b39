package ruleset

import (
	"net/netip"
	"time"

	"proxyhealth_exporter/internal/node/inet"
)

// Rule applies its Action to a packet that passes all its Terms. They run in order until one fails, so a term
// that changes the packet does so even if a later one fails.
type Rule struct {
	// Sum is equal for two rules from one reader when they were written alike.
	Sum   uint64
	Terms []Term
	// Action is nil for a rule that lets every packet go on.
	Action Action
}

// Comment returns the rule's comment, if it was kept.
func (r *Rule) Comment() string {
	for _, t := range r.Terms {
		if c, ok := t.(Comment); ok {
			return string(c)
		}
	}
	return ""
}

// Term is a test of a packet, or a change to it that always passes.
type Term interface{ term() }

// Side picks a packet's source or destination.
type Side uint8

// The sides.
const (
	Dst Side = iota
	Src
)

type (
	// AddrIn tests an address against a prefix. Every endpoint has one, so it is packed.
	AddrIn struct {
		addr [16]byte
		is4  bool
		bits uint8
		Side Side
		Not  bool
	}
	// AddrBetween tests an address against an inclusive range.
	AddrBetween struct {
		From, To netip.Addr
		Side     Side
		Not      bool
	}
	// AddrLocal tests whether an address belongs to the node.
	AddrLocal struct {
		Side Side
		Not  bool
	}
	// Unroutable passes an address to which the node has no route.
	Unroutable struct {
		Side Side
		Not  bool
	}
	// FamilyIs tests the family, in a table that serves both.
	FamilyIs struct {
		Family inet.Family
		Not    bool
	}
	// ProtocolIs tests the transport protocol.
	ProtocolIs struct {
		Protocol inet.Protocol
		Not      bool
	}
	// PortIn tests the destination port against an inclusive range.
	PortIn struct {
		From, To uint16
		Not      bool
	}
	// PortAmong tests the destination port against several ranges.
	PortAmong struct {
		Ranges []PortIn
		Not    bool
	}
	// StateIn passes a packet that is in any of the states that are set. No packet of a handshake is RELATED.
	StateIn struct{ New, Established, Invalid, Untracked, DNAT, SNAT, Not bool }
	// FieldIn tests From <= field&Mask <= To, for a number that has no term of its own.
	FieldIn struct {
		Field          Field
		Not            bool
		Mask, From, To uint32
	}
	// FieldBetween tests From <= field&Mask <= To, for conntrack's addresses and for masks that are no prefix.
	// A zero Mask keeps every bit.
	FieldBetween struct {
		Field          Field
		Not            bool
		Mask, From, To netip.Addr
	}
	// AnyOf passes a packet that passes one of some tests. With Not, it passes one that passes none.
	AnyOf struct {
		Tests []Term
		Not   bool
	}
	// ReversePath tests whether the route back to a packet's source leaves by the interface that the packet came by.
	ReversePath struct {
		// Loose takes any interface. Mark routes with the packet's mark, and AcceptLocal lets the node's own address pass.
		Loose, Mark, AcceptLocal, Not bool
		// FIB is set for nftables' expression, whose lookup differs a little from that of iptables' match.
		FIB bool
	}
	// Ordinary is a test whose answer follows from the client being an ordinary, first one: it is under
	// every limit of rate, bytes and connections, and on no list of recent clients. What names the test.
	Ordinary struct {
		What   string
		Passes bool
	}
	// MarkIs tests mark&Mask == Value.
	MarkIs struct {
		Mask, Value uint32
		Not         bool
	}
	// OnInterface tests the interface by which a packet arrives or, with Out, leaves.
	OnInterface struct {
		// Name is empty where the rule holds an Index instead. With Prefix it is the start of a name.
		Name             string
		Index            uint32
		Prefix, Out, Not bool
	}
	// FromBridge tests whether the packet arrived by a port of a bridge.
	FromBridge struct{ Not bool }
	// OnBridgePort tests the name of that port or, with Out, of the port by which the packet crosses its bridge.
	// A packet without such a port has no name to match.
	OnBridgePort struct {
		Name             string
		Prefix, Out, Not bool
	}
	// ViaIPVS passes a packet that IPVS has taken for a virtual server.
	ViaIPVS struct {
		To       netip.AddrPort
		Protocol inet.Protocol
	}
	// InSet tests membership of a set.
	InSet struct {
		Lookup
		Not bool
	}
	// Chance passes a share of the packets, at random or by turns.
	Chance struct{ Share float32 }
	// Never passes nothing.
	Never struct{}
	// Recall passes a packet whose source List remembers. Within is zero when the list has its own timeout.
	Recall struct {
		List   string
		Within time.Duration
		// Hits is how often it must have been remembered, if that is more than once.
		Hits uint32
		// ByDst takes the destination for the source. With Update, a packet that is found counts as one more hit.
		// With Remove, it is taken off the list.
		ByDst, Update, Remove, Not bool
	}
	// Remember adds a packet's source, or with ByDst its destination, to List. For is zero when the list or its
	// reader has the timeout.
	Remember struct {
		List  string
		For   time.Duration
		ByDst bool
	}
	// SetMark sets the mark to mark&Keep ^ Flip.
	SetMark struct{ Keep, Flip uint32 }
	// Assign sets To, which is FieldMark or FieldConnMark, to To&Keep ^ From&Take ^ Flip. From may be any number.
	// It does nothing if the packet lacks To. If the packet lacks From it does nothing either, and with
	// Fails it then fails as a test does.
	Assign struct {
		To, From         Field
		Fails            bool
		Keep, Take, Flip uint32
	}
	// AssignFromMap sets To to the [Element.Word] that a map holds for the packet. It fails if there is none.
	AssignFromMap struct {
		To Field
		Lookup
	}
	// Track tells conntrack what to do with a packet that it has not seen yet. The first that a packet meets holds.
	// With no field set it stands for a choice of helper or timeout, which also keeps a later one from holding.
	Track struct {
		// Skip is NOTRACK. Zone holds in both directions, and Unknown is set for any other kind of zone.
		Skip, Unknown bool
		Zone          uint16
		// EndsSkip is set for nftables' zone, which holds even after a NOTRACK.
		EndsSkip bool
	}
	// Account counts the packet in an nfacct object.
	Account struct{ Object string }
	// Comment passes everything. It is a term so that the many rules without one pay nothing for it.
	Comment string
	// Opaque stands for a test or an action that could not be decoded.
	Opaque struct{ What string }
)

func (AddrIn) term()         {}
func (AddrBetween) term()    {}
func (AddrLocal) term()      {}
func (Unroutable) term()     {}
func (FamilyIs) term()       {}
func (ProtocolIs) term()     {}
func (PortIn) term()         {}
func (PortAmong) term()      {}
func (StateIn) term()        {}
func (MarkIs) term()         {}
func (OnInterface) term()    {}
func (FromBridge) term()     {}
func (ViaIPVS) term()        {}
func (FieldIn) term()        {}
func (*FieldBetween) term()  {}
func (*AnyOf) term()         {}
func (ReversePath) term()    {}
func (Ordinary) term()       {}
func (OnBridgePort) term()   {}
func (Assign) term()         {}
func (*AssignFromMap) term() {}
func (Track) term()          {}
func (*InSet) term()         {}
func (Chance) term()         {}
func (Never) term()          {}
func (Recall) term()         {}
func (Remember) term()       {}
func (SetMark) term()        {}
func (Account) term()        {}
func (Comment) term()        {}
func (Opaque) term()         {}

// LoseMark returns the term that sets the mark to a value that can't be known.
func LoseMark() Assign { return Assign{To: FieldMark, From: FieldUnknown, Take: ^uint32(0)} }

// NewAddrIn returns the test for a valid prefix.
func NewAddrIn(p netip.Prefix, side Side, not bool) AddrIn {
	return AddrIn{p.Masked().Addr().As16(), p.Addr().Is4(), uint8(p.Bits()), side, not}
}

// Prefix returns the prefix that is tested for.
func (t AddrIn) Prefix() netip.Prefix {
	addr := netip.AddrFrom16(t.addr)
	if t.is4 {
		addr = addr.Unmap()
	}
	return netip.PrefixFrom(addr, int(t.bits))
}

// Probability returns the term that passes a share p of packets, or nil for all.
func Probability(p float64) Term {
	switch {
	case p <= 0:
		return Never{}
	case p >= 1:
		return nil
	}
	return Chance{float32(p)}
}

// Destination is what a rule requires of a packet's destination. A part that it leaves open is zero.
type Destination struct {
	Prefix   netip.Prefix
	Protocol inet.Protocol
	Port     uint16
}

// Destination returns the one prefix, protocol and port that the rule is for.
func (r *Rule) Destination() Destination {
	var d Destination
	for _, term := range r.Terms {
		switch t := term.(type) {
		case AddrIn:
			if t.Side == Dst && !t.Not {
				d.Prefix = t.Prefix()
			}
		case ProtocolIs:
			if !t.Not {
				d.Protocol = t.Protocol
			}
		case PortIn:
			if t.From == t.To && !t.Not {
				d.Port = t.From
			}
		}
	}
	return d
}
