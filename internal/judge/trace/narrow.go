package trace

import (
	"net/netip"
	"slices"
	"strings"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/node/ruleset"
)

// Another program's chain may hold a rule for each of 50,000 clients, or for each of a thousand interfaces. They are
// the same for every frontend, so what is left of them for one origin is worked out once, and not for each.

// fewRules is the length up to which a chain is just run.
const fewRules = 32

// passage is all that is the same for every frontend about a packet in some chain.
type passage struct {
	// in and out name the interfaces, where they are known and stand for no others.
	in, out string
	// The client is on one side of the packet. It is any of clients or, if that is nil, at addr.
	side    ruleset.Side
	clients *netipx.IPSet
	addr    netip.Addr
}

func passageOf(p *netfilter.Packet, clients *netipx.IPSet) passage {
	name := func(link *routing.Link) string {
		if link == nil || link.PerPod && clients != nil {
			return ""
		}
		return link.Name
	}
	by, client := passage{in: name(p.In.Link), out: name(p.Out.Link), side: ruleset.Src}, p.Src
	if p.Role == netfilter.Reply && p.Tunnel == nil {
		by.side, client = ruleset.Dst, p.Dst
	}
	if client.Any {
		by.clients = clients
	} else {
		by.addr = client.Addr
	}
	return by
}

// narrowing is what [index.narrow] is asked.
type narrowing struct {
	passage
	withKeyed bool
}

// narrow returns those of the wild rules, or of all, that can bear on a packet.
func (x *index) narrow(by passage, withKeyed bool) []int32 {
	const mostPassages = 512
	if rules, ok := x.narrowed[narrowing{by, withKeyed}]; ok {
		return rules
	}
	rules := []int32{}
	// A rule that is for some of the clients leads where an earlier one does that differs only in its address.
	var earlier []*ruleset.Rule
	wild := x.wild
	for at := range int32(len(x.chain.Rules)) {
		r := &x.chain.Rules[at]
		isWild := len(wild) > 0 && wild[0] == at
		if isWild {
			wild = wild[1:]
		}
		answer := by.passes(r)
		repeats := func(e *ruleset.Rule) bool { return by.alikeButForClient(e, r) }
		if answer == netfilter.No || answer == netfilter.Maybe && slices.ContainsFunc(earlier, repeats) {
			continue
		}
		// That holds only while nothing in between can have changed the packet.
		if _, ends := r.Action.(ruleset.Verdict); !ends || slices.ContainsFunc(r.Terms, changesPacket) {
			earlier = earlier[:0]
		}
		if !isWild && !withKeyed {
			continue
		}
		rules = append(rules, at)
		if answer == netfilter.Maybe && len(earlier) < fewRules {
			earlier = append(earlier, r)
		}
	}
	if x.narrowed == nil || len(x.narrowed) >= mostPassages {
		x.narrowed = map[narrowing][]int32{}
	}
	x.narrowed[narrowing{by, withKeyed}] = rules
	return rules
}

// passes returns No for a rule that is for other interfaces or clients, and Maybe for one that is for some of these.
func (by passage) passes(r *ruleset.Rule) netfilter.Answer {
	answer := netfilter.Yes
	for _, term := range r.Terms {
		if changesPacket(term) {
			break
		}
		if t, ok := term.(ruleset.OnInterface); ok && !t.Not && t.Name != "" {
			name := by.in
			if t.Out {
				name = by.out
			}
			if name != "" && name != t.Name && (!t.Prefix || !strings.HasPrefix(name, t.Name)) {
				return netfilter.No
			}
		}
		switch addresses, ok := by.clientRange(term); {
		case ok && by.clients != nil:
			answer = min(answer, netfilter.Among(by.clients, addresses))
		case ok && by.addr.IsValid() && !addresses.Contains(by.addr):
			return netfilter.No
		}
	}
	return answer
}

// clientRange returns the addresses that a term requires the client to be among.
func (by passage) clientRange(term ruleset.Term) (netipx.IPRange, bool) {
	r, side, not, ok := rangeOf(term)
	return r, ok && side == by.side && !not
}

// rangeOf returns what a test of an address is for.
func rangeOf(term ruleset.Term) (_ netipx.IPRange, _ ruleset.Side, not, ok bool) {
	switch t := term.(type) {
	case ruleset.AddrIn:
		return netipx.RangeOfPrefix(t.Prefix()), t.Side, t.Not, true
	case ruleset.AddrBetween:
		return netipx.IPRangeFrom(t.From, t.To), t.Side, t.Not, true
	}
	return netipx.IPRange{}, 0, false, false
}

func (by passage) alikeButForClient(a, b *ruleset.Rule) bool {
	return a.Action == b.Action && slices.EqualFunc(a.Terms, b.Terms, func(s, t ruleset.Term) bool {
		_, first := by.clientRange(s)
		_, second := by.clientRange(t)
		return first && second || sameTerm(s, t)
	})
}

// sameTerm reports whether two terms have one effect. It may miss that they do.
func sameTerm(s, t ruleset.Term) bool {
	switch s := s.(type) {
	case ruleset.Comment:
		_, ok := t.(ruleset.Comment)
		return ok
	case ruleset.PortAmong:
		t, ok := t.(ruleset.PortAmong)
		return ok && s.Not == t.Not && slices.Equal(s.Ranges, t.Ranges)
	}
	return s == t
}
