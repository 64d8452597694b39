package ruleset

import (
	"net/netip"
	"time"

	"proxyhealth_exporter/internal/inet"
)

// Rule applies its Action to a packet that passes all its Terms, in order.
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

// Term is a test of a packet, or a side effect that always passes.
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
		addr netip.Addr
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
	// StateIn tests the state of a connection's first packet, which is NEW,
	// and DNAT too once it has been translated.
	StateIn struct{ New, DNAT, Not bool }
	// MarkIs tests mark&Mask == Value.
	MarkIs struct {
		Mask, Value uint32
		Not         bool
	}
	// FromInterface tests the incoming interface, whose name is not kept.
	// kube-proxy uses it only to recognise pods.
	FromInterface struct{ Not bool }
	// InSet tests membership of a set.
	InSet struct {
		Lookup
		Not bool
	}
	// Chance passes some packets at random.
	Chance struct{}
	// Never passes nothing.
	Never struct{}
	// Recall passes a client that List remembers. Within is zero when the list has its own timeout.
	Recall struct {
		List   string
		Within time.Duration
	}
	// Remember adds the client to List. For is zero when the list or its reader has the timeout.
	Remember struct {
		List string
		For  time.Duration
	}
	// SetMark sets the mark to mark&Keep ^ Flip.
	SetMark struct{ Keep, Flip uint32 }
	// Account counts the packet in an nfacct object.
	Account struct{ Object string }
	// Comment passes everything. It is a term so that the many rules without one pay nothing for it.
	Comment string
	// Opaque stands for a test or an action that could not be decoded.
	Opaque struct{ What string }
)

func (AddrIn) term()        {}
func (AddrBetween) term()   {}
func (AddrLocal) term()     {}
func (FamilyIs) term()      {}
func (ProtocolIs) term()    {}
func (PortIn) term()        {}
func (PortAmong) term()     {}
func (StateIn) term()       {}
func (MarkIs) term()        {}
func (FromInterface) term() {}
func (*InSet) term()        {}
func (Chance) term()        {}
func (Never) term()         {}
func (Recall) term()        {}
func (Remember) term()      {}
func (SetMark) term()       {}
func (Account) term()       {}
func (Comment) term()       {}
func (Opaque) term()        {}

// NewAddrIn returns the test for a valid prefix.
func NewAddrIn(p netip.Prefix, side Side, not bool) AddrIn {
	return AddrIn{p.Masked().Addr(), uint8(p.Bits()), side, not}
}

// Prefix returns the prefix that is tested for.
func (t AddrIn) Prefix() netip.Prefix { return netip.PrefixFrom(t.addr, int(t.bits)) }

// Probability returns the term that passes a share p of packets, or nil for all.
func Probability(p float64) Term {
	switch {
	case p <= 0:
		return Never{}
	case p >= 1:
		return nil
	}
	return Chance{}
}

// Action is what a rule, or a map's element, does with a packet. Every Action
// is comparable.
type Action interface{ action() }

// Verdict is an Action with no argument.
type Verdict uint8

// The verdicts. Source NAT ends a chain as Accept does.
const (
	Continue Verdict = iota // as an element's value; a rule has a nil Action
	Accept
	Drop
	Reject
	Return
)

type (
	// Jump runs a chain and comes back.
	Jump string
	// Goto runs a chain in place of the rest of this one.
	Goto string
	// DNAT rewrites the destination. Port 0 keeps the port, and the zero address means the node itself.
	DNAT netip.AddrPort
	// Dispatch takes the action that a map holds for the packet, if any.
	Dispatch struct{ Lookup }
	// Pick takes the action that a map holds for a random number in [Offset, Offset+Modulus), if any.
	Pick struct {
		Modulus, Offset uint32
		Set             SetRef
	}
	// Balance is an IPVS virtual server.
	Balance struct {
		Servers  []netip.AddrPort
		Affinity time.Duration
		// Skewed is set when the servers differ in weight, or one is not reached by NAT.
		Skewed bool
	}
)

func (Verdict) action()   {}
func (Jump) action()      {}
func (Goto) action()      {}
func (DNAT) action()      {}
func (*Dispatch) action() {}
func (*Pick) action()     {}
func (*Balance) action()  {}
func (Opaque) action()    {}

// Target returns the chain that a Jump or Goto leads to.
func Target(a Action) (string, bool) {
	switch a := a.(type) {
	case Jump:
		return string(a), true
	case Goto:
		return string(a), true
	}
	return "", false
}

// Extension returns the action of an iptables target whose arguments don't
// bear on where a packet goes.
func Extension(name string) Action {
	switch name {
	case "REJECT":
		return Reject
	case "MASQUERADE", "SNAT":
		return Accept
	case "LOG", "NFLOG", "ULOG", "AUDIT", "TRACE", "CONNMARK", "CT", "NOTRACK", "TCPMSS", "SET",
		"CHECKSUM", "CLASSIFY", "DSCP", "TOS", "TEE", "SECMARK", "CONNSECMARK", "IDLETIMER", "RATEEST":
		return nil
	}
	return Opaque{What: "target " + name}
}
