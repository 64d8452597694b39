package ruleset

import (
	"encoding/binary"
	"iter"
	"net/netip"
	"slices"
	"time"
)

// Action is what a rule, or a map's element, does with a packet. Every Action
// is comparable.
type Action interface{ action() }

// Verdict is an Action with no argument.
type Verdict uint8

// The verdicts.
const (
	Continue Verdict = iota // as an element's value; a rule has a nil Action
	Accept
	Drop
	Reject
	Return
	// Queue hands the packet to a program, which accepts or drops it.
	Queue
)

type (
	// Jump runs a chain and comes back.
	Jump string
	// Goto runs a chain in place of the rest of this one.
	Goto string
	// DNAT rewrites the destination. Port 0 keeps the port, and the zero address means the node itself.
	DNAT netip.AddrPort
	// DNATRange is a DNAT to any address and port between those of From and To.
	DNATRange struct{ From, To netip.AddrPort }
	// SNAT rewrites the source to an address and port between those of From and To. The zero address is
	// that of the outgoing interface, which is masquerading. Port 0 keeps the port, unless Random is set.
	SNAT struct {
		From, To netip.AddrPort
		Random   bool
	}
	// Dispatch takes the action that a map holds for the packet, if any.
	Dispatch struct{ Lookup }
	// Pick takes the action that a map holds for a random number in [Offset, Offset+Modulus), if any.
	Pick struct {
		Modulus, Offset uint32
		// Fields is nil where the number is the whole key. Otherwise many frontends share the map, and its
		// key is some fields of the packet and then FieldNumber.
		Lookup
	}
	// Balance is an IPVS virtual server.
	Balance struct {
		Servers  []netip.AddrPort
		Affinity time.Duration
		// Weights follows Servers. It may be nil when they are all equal.
		Weights []uint32
		// Skewed is set when some server is not reached by NAT.
		Skewed bool
	}
)

func (Verdict) action()   {}
func (Jump) action()      {}
func (Goto) action()      {}
func (DNAT) action()      {}
func (DNATRange) action() {}
func (SNAT) action()      {}
func (*Dispatch) action() {}
func (*Pick) action()     {}
func (*Balance) action()  {}
func (Opaque) action()    {}

// Translation returns the action of a DNAT to a range, which may hold a single address and port.
func Translation(from, to netip.AddrPort) Action {
	if from == to {
		return DNAT(to)
	}
	return DNATRange{from, to}
}

// IsSNAT reports whether an action rewrites the source.
func IsSNAT(a Action) bool {
	_, is := a.(SNAT)
	return is
}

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

// Keys yields the key for each number of a Pick that has fields. Each is valid until the next.
func (p *Pick) Keys(packet Key) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		fields := packet.Append(nil, p.Fields)
		for n := range p.Modulus {
			if !yield(binary.NativeEndian.AppendUint32(fields, p.Offset+n)) {
				return
			}
		}
	}
}

// Choices yields each element that some numbers of a Pick without fields lead to, with how many do.
func (p *Pick) Choices(set *Set) iter.Seq2[*Element, uint32] {
	return func(yield func(*Element, uint32) bool) {
		if !set.Interval {
			for e := range set.Elements() {
				if n, ok := e.Number(); ok && len(e.Key) == 4 && n-p.Offset < p.Modulus && !yield(e, 1) {
					return
				}
			}
			return
		}
		edges := slices.Collect(set.Elements())
		sortEdges(edges)
		edges = slices.DeleteFunc(edges, func(e *Element) bool { return len(e.Key) != 4 })
		first, end := uint64(p.Offset), uint64(p.Offset)+uint64(p.Modulus)
		for i, e := range edges {
			from, to := max(first, uint64(binary.BigEndian.Uint32([]byte(e.Key)))), end
			if i+1 < len(edges) {
				to = min(end, uint64(binary.BigEndian.Uint32([]byte(edges[i+1].Key))))
			}
			if !e.Ends && from < to && !yield(e, uint32(to-from)) {
				return
			}
		}
	}
}
