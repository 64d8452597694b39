package netfilter

import (
	"net/netip"
	"strings"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/node/ruleset"
)

// Answer is whether a packet passes a test.
type Answer uint8

// The answers. Of several tests that must all pass, the lowest answer counts, and of alternatives the highest.
const (
	No Answer = iota
	Maybe
	Yes
)

// Is returns a certain answer.
func Is(b bool) Answer {
	if b {
		return Yes
	}
	return No
}

// unless inverts an answer if not is set.
func (a Answer) unless(not bool) Answer {
	if not {
		return Yes - a
	}
	return a
}

// tester answers every test that a rule can make of a packet.
type tester struct {
	*router
	source Source
	packet *Packet
	// table and hook are the rule's.
	table *ruleset.Table
	hook  ruleset.Hook
	// clients and returning are the question's. With example, the packet is taken to be just what it holds.
	clients            *netipx.IPSet
	returning, example bool

	// A test sets ordinary when its answer holds only for an ordinary client, and acts when it does more than test.
	ordinary, acts bool
	// readLabels is set by any test of what another chain could have changed.
	readLabels bool
	// found is the element that the last lookup came to, if that was certain.
	found *ruleset.Element
	key   []byte
}

func (t *tester) test(term ruleset.Term) Answer {
	p := t.packet
	switch term := term.(type) {
	case ruleset.AddrIn:
		return t.inPrefix(p.side(term.Side), term.Prefix()).unless(term.Not)
	case ruleset.AddrBetween:
		return t.inRange(p.side(term.Side), netipx.IPRangeFrom(term.From, term.To)).unless(term.Not)
	case ruleset.ProtocolIs:
		return Is(term.Protocol == p.Protocol).unless(term.Not)
	case ruleset.FamilyIs:
		return Is(term.Family == t.family).unless(term.Not)
	case ruleset.PortIn:
		return t.portIn(term)
	case ruleset.PortAmong:
		return t.portAmong(term)
	case ruleset.MarkIs:
		return t.numberIn(ruleset.FieldIn{
			Field: ruleset.FieldMark, Mask: term.Mask, From: term.Value, To: term.Value, Not: term.Not,
		})
	case ruleset.StateIn:
		return t.stateIn(term)
	case ruleset.FieldIn:
		return t.numberIn(term)
	case *ruleset.FieldBetween:
		return t.addressBetween(term)
	case ruleset.AddrLocal:
		e := p.side(term.Side)
		return Is(!e.Any && t.isLocal(e.Addr) == Yes).unless(term.Not)
	case ruleset.Unroutable:
		return t.isUnroutable(p.side(term.Side).Addr).unless(term.Not)
	case ruleset.OnInterface:
		return t.onInterface(term)
	case ruleset.FromBridge:
		return p.hasPort(p.In, p.InPort).unless(term.Not)
	case ruleset.OnBridgePort:
		return t.onBridgePort(term)
	case ruleset.ReversePath:
		t.readLabels = t.readLabels || term.Mark
		return t.leadsBack(p, term).unless(term.Not)
	case ruleset.ViaIPVS:
		return Is(p.ViaIPVS && term.Protocol == p.Protocol && term.To == p.Entry.Original.Dst.AddrPort())
	case *ruleset.InSet:
		return t.inSet(&term.Lookup, term.Not)
	case ruleset.InIPSet:
		return t.inIPSet(term).unless(term.Not)
	case *ruleset.AnyOf:
		return t.anyOf(term.Tests).unless(term.Not)
	case ruleset.Ordinary:
		t.ordinary = true
		return Is(term.Passes)
	case ruleset.Recall:
		return t.recall(term).unless(term.Not)
	case ruleset.Never:
		return No
	case ruleset.Comment, ruleset.Account:
		return Yes
	case ruleset.Chance, ruleset.SetMark, ruleset.Remember, ruleset.Track:
		t.acts = true
		return Yes
	case ruleset.Assign:
		t.acts = true
		_, has := t.number(term.From)
		return Is(has || !term.Fails)
	case *ruleset.AssignFromMap:
		t.acts = true
		return t.inSet(&term.Lookup, false)
	}
	return Maybe
}

func (t *tester) anyOf(tests []ruleset.Term) (best Answer) {
	for _, term := range tests {
		t.ordinary = t.ordinary && best != Yes
		if best = max(best, t.test(term)); best == Yes {
			break
		}
	}
	return best
}

func (p *Packet) side(s ruleset.Side) *End {
	if s == ruleset.Src {
		return &p.Src
	}
	return &p.Dst
}

func (t *tester) isExample(e *End) bool { return e.Any && !t.example }

func (t *tester) inPrefix(e *End, prefix netip.Prefix) Answer {
	if e.Addr.IsValid() && !t.isExample(e) {
		return Is(prefix.Contains(e.Addr))
	}
	return t.inRange(e, netipx.RangeOfPrefix(prefix))
}

func (t *tester) inRange(e *End, r netipx.IPRange) Answer {
	if e.Addr.IsValid() && !t.isExample(e) {
		return Is(r.Contains(e.Addr))
	}
	if !e.Addr.IsValid() {
		return max(Maybe, Is(r.From().IsUnspecified() && !r.To().Next().IsValid()))
	}
	return Among(t.clients, r)
}

// Among tests every address of a set against a range.
func Among(clients *netipx.IPSet, r netipx.IPRange) Answer {
	if !clients.OverlapsRange(r) {
		return No
	}
	// The set is sorted, so it lies within the range if nothing is below or above.
	below := netipx.IPRangeFrom(netip.PrefixFrom(r.From(), 0).Masked().Addr(), r.From().Prev())
	above := netipx.IPRangeFrom(r.To().Next(), netipx.PrefixLastIP(netip.PrefixFrom(r.To(), 0)))
	if below.IsValid() && clients.OverlapsRange(below) || above.IsValid() && clients.OverlapsRange(above) {
		return Maybe
	}
	return Yes
}

func (t *tester) addressBetween(term *ruleset.FieldBetween) Answer {
	e := t.address(term.Field)
	switch {
	case e == nil:
		return No
	case !term.Mask.IsValid():
		return t.inRange(e, netipx.IPRangeFrom(term.From, term.To)).unless(term.Not)
	case !e.Addr.IsValid() || t.isExample(e):
		return Maybe
	}
	masked, mask := e.Addr.AsSlice(), term.Mask.AsSlice()
	for i := range min(len(masked), len(mask)) {
		masked[i] &= mask[i]
	}
	addr, _ := netip.AddrFromSlice(masked)
	return Is(netipx.IPRangeFrom(term.From, term.To).Contains(addr)).unless(term.Not)
}

func (t *tester) portIn(term ruleset.PortIn) Answer {
	return t.numberIn(ruleset.FieldIn{
		Field: ruleset.FieldPort, Mask: ^uint32(0), From: uint32(term.From), To: uint32(term.To), Not: term.Not,
	})
}

func (t *tester) portAmong(term ruleset.PortAmong) (best Answer) {
	if _, has := t.number(ruleset.FieldPort); !has {
		return No
	}
	for _, r := range term.Ranges {
		best = max(best, t.portIn(r))
	}
	return best.unless(term.Not)
}

func (t *tester) stateIn(term ruleset.StateIn) Answer {
	t.readLabels = true
	if t.table.ID.Layer == ruleset.LayerBridge {
		return Maybe
	}
	// Kernels differ on whether a zone's template counts as an entry, which is what this pair of states tests.
	isTemplate := t.packet.tracking == template || t.packet.tracking == templateWithUnknownZone
	if isTemplate && term == (ruleset.StateIn{Invalid: true, Untracked: true, Not: term.Not}) {
		return Maybe
	}
	state, status := t.packet.state(), uint32(0)
	if t.packet.tracking == tracked {
		status = t.packet.Entry.Status
	}
	return Is(term.New && state == ruleset.StateNew || term.Established && state == ruleset.StateEstablished ||
		term.Invalid && state == ruleset.StateInvalid || term.Untracked && state == ruleset.StateUntracked ||
		term.DNAT && status&ruleset.StatusDNAT != 0 || term.SNAT && status&ruleset.StatusSNAT != 0).unless(term.Not)
}

func (t *tester) onInterface(term ruleset.OnInterface) Answer {
	i := t.packet.In
	if term.Out {
		i = t.packet.Out
	}
	if term.Index != 0 {
		return t.hasIndex(i, term.Index).unless(term.Not)
	}
	return t.hasName(i, term.Name, term.Prefix).unless(term.Not)
}

// standsForAllPods reports whether an interface is only an example of those that each lead to one pod.
func (t *tester) standsForAllPods(i Interface) bool {
	return i.Link != nil && i.Link.PerPod && t.clients != nil && !t.example
}

func (t *tester) hasIndex(i Interface, index uint32) Answer {
	switch {
	case i == Interface{}:
		return No
	case i.Unknown, t.standsForAllPods(i), i.Link.Index >= routing.FirstMadeUp:
		return Maybe
	}
	return Is(uint32(i.Link.Index) == index)
}

func (t *tester) hasName(i Interface, name string, prefix bool) Answer {
	// CNIs name pods' interfaces by a short stem, such as cali, eni or veth, and a hash.
	const shortestStem, longestStem = 3, 4
	own := ""
	if i.Link != nil {
		own = i.Link.Name
	}
	matches := own == name || prefix && strings.HasPrefix(own, name)
	switch {
	case prefix && name == "":
		return Yes
	case i.Unknown && name == "lo" && !prefix: // the way by loopback is always known
		return No
	case i.Unknown:
		return Maybe
	case !t.standsForAllPods(i), matches && prefix && len(name) <= longestStem:
		return Is(matches)
	case strings.HasPrefix(name, own[:min(len(own), shortestStem)]):
		return Maybe
	}
	return No
}

// hasPort tests whether a packet has a port of a bridge on one side.
func (*Packet) hasPort(i Interface, has bool) Answer {
	if i.Unknown {
		return Maybe
	}
	return Is(has)
}

// onBridgePort doesn't know which port a host is behind, so it is certain only of what holds for all.
func (t *tester) onBridgePort(term ruleset.OnBridgePort) Answer {
	p := t.packet
	bridge, has := p.In, p.hasPort(p.In, p.InPort)
	if term.Out {
		bridge, has = p.Out, min(p.hasPort(p.Out, p.OutPort), has)
	}
	if has != Yes || term.Prefix && term.Name == "" {
		return has.unless(term.Not)
	}
	return t.ofEveryPort(bridge.Link, func(port Interface) Answer {
		return t.hasName(port, term.Name, term.Prefix)
	}).unless(term.Not)
}
