package trace

import (
	"net/netip"
	"slices"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/ruleset"
)

// answer is whether a packet passes a test.
type answer uint8

const (
	no answer = iota
	// unjudged means that the test can't be decided.
	unjudged
	yes
)

func is(b, not bool) answer {
	if b != not {
		return yes
	}
	return no
}

// test decides one term. kube-proxy's rules are strict: they are judged for every client.
// Another program's rule is judged for a whole origin, or not at all.
func (w *walker) test(f *frame, strict bool, term ruleset.Term, p *packet) answer {
	switch t := term.(type) {
	case ruleset.AddrIn:
		// The index has already asked about the one address that a keyed rule is for.
		_, named := namesAddress(term)
		if t.Side == ruleset.Dst && p.translated == untranslated && (!named || !f.keyed) {
			w.ask(p, question{addresses: netipx.RangeOfPrefix(t.Prefix())})
		}
		if !p.isClient(t.Side) || w.exact {
			return is(t.Prefix().Contains(p.addr(t.Side)), t.Not)
		}
		return w.address(f, strict, p, t.Side, netipx.RangeOfPrefix(t.Prefix()), t.Not)
	case ruleset.AddrBetween:
		if t.Side == ruleset.Dst {
			w.ask(p, question{addresses: netipx.IPRangeFrom(t.From, t.To)})
		}
		return w.address(f, strict, p, t.Side, netipx.IPRangeFrom(t.From, t.To), t.Not)
	case ruleset.AddrLocal:
		if p.isClient(t.Side) {
			return is(w.origin == service.FromNode, t.Not)
		}
		return is(w.isLocal(p), t.Not)
	case ruleset.FamilyIs:
		return is(t.Family == w.site.Family, t.Not)
	case ruleset.ProtocolIs:
		return is(t.Protocol == p.Protocol, t.Not)
	case ruleset.PortIn:
		return p.portIn(strict, t.Not, t)
	case ruleset.PortAmong:
		return p.portIn(strict, t.Not, t.Ranges...)
	case ruleset.StateIn:
		return is(t.New && !p.reply || t.Established && p.reply || t.DNAT && p.translated == byDNAT ||
			t.SNAT && p.masquerade != nobody, t.Not)
	case ruleset.ViaIPVS:
		return is(p.translated == byIPVS && !p.reply && t.Protocol == w.to.Protocol &&
			t.To == netip.AddrPortFrom(w.to.Addr, w.to.Port), false)
	case ruleset.MarkIs:
		if strict || f.job == filters && p.unknown&t.Mask == 0 {
			return is(p.mark&t.Mask == t.Value, t.Not)
		}
	case ruleset.OnInterface:
		if f.own && !t.Out && f.job == translates { // kube-proxy recognises pods so
			return is(w.origin == service.FromPod, t.Not)
		}
		if f.job != translates {
			return w.link(f, p, t.Out).is(t)
		}
	case ruleset.FromBridge:
		if f.own {
			pods := w.entrance()
			return is(w.origin == service.FromPod && pods != nil && pods.Bridge, t.Not)
		}
	case *ruleset.InSet:
		if e, judged := w.find(f, t.Lookup, p); judged {
			return is(e != nil, t.Not)
		}
	case ruleset.InIPSet:
		if strict {
			return w.inIPSet(t, p)
		}
	case ruleset.Never:
		return no
	case ruleset.SetMark, ruleset.Assign, ruleset.Remember, ruleset.Account, ruleset.Comment:
		return yes
	}
	return unjudged
}

// isClient reports whether a side of the packet holds the client's address.
func (p *packet) isClient(side ruleset.Side) bool { return (side == ruleset.Src) != p.reply }

func (p *packet) addr(side ruleset.Side) netip.Addr {
	if side == ruleset.Src {
		return p.Src
	}
	return p.Dst
}

func (p *packet) portIn(strict, not bool, ranges ...ruleset.PortIn) answer {
	if p.reply && !strict {
		return unjudged
	}
	holds := func(r ruleset.PortIn) bool { return r.From <= p.Port && p.Port <= r.To }
	return is(slices.ContainsFunc(ranges, holds), not)
}

// nameOf names a test that could not be judged.
func nameOf(term ruleset.Term) string {
	switch t := term.(type) {
	case ruleset.Opaque:
		return t.What
	case ruleset.AddrIn, ruleset.AddrBetween:
		return "the client's address"
	case ruleset.PortIn, ruleset.PortAmong:
		return "the client's port"
	case ruleset.OnInterface, ruleset.FromBridge:
		return "an interface"
	case ruleset.MarkIs:
		return "a mark"
	case ruleset.InIPSet:
		return "match set"
	case *ruleset.InSet:
		return "a lookup in a set"
	case ruleset.Chance:
		return "a random choice"
	case ruleset.Recall:
		return "a new client"
	}
	return "a test"
}
