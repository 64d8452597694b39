package netfilter

import (
	"net/netip"

	"proxyhealth_exporter/internal/node/ruleset"
)

// listing is the last change that a connection's own packets have made to the lists of recent clients. Nil is none.
// Forks that have made the same changes share one, so they can be compared and joined.
type listing struct {
	before *listing
	list   string
	addr   netip.Addr
	// hits counts how often the address has been added since it was last removed.
	hits uint32
	// lost is set in the place of changes that are not known.
	lost bool
}

// count returns the hits of an address on a list, and whether they are known.
func (l *listing) count(list string, addr netip.Addr) (hits uint32, known bool) {
	for ; l != nil && !l.lost; l = l.before {
		if l.list == list && l.addr == addr {
			return l.hits, true
		}
	}
	return 0, l == nil
}

// shared returns the one pointer for a listing.
func (in *interpreter) shared(l listing) *listing {
	if in.listings == nil {
		in.listings = map[listing]*listing{}
	}
	if in.listings[l] == nil {
		in.listings[l] = new(l)
	}
	return in.listings[l]
}

// remember adds an address of the packet to a list or, with remove, takes it off.
func (in *interpreter) remember(list string, byDst, remove bool) {
	const mostHits = 255 // that a rule can ask for
	p := in.packet
	addr := p.listed(byDst)
	switch hits, _ := p.lists.count(list, addr); {
	case remove:
		p.lists = in.shared(listing{before: p.lists, list: list, addr: addr})
	case hits < mostHits:
		p.lists = in.shared(listing{before: p.lists, list: list, addr: addr, hits: hits + 1})
	}
}

func (p *Packet) listed(byDst bool) netip.Addr {
	if byDst {
		return p.Dst.Addr
	}
	return p.Src.Addr
}

// recall finds an ordinary client only where this very connection has put it.
func (t *tester) recall(term ruleset.Recall) Answer {
	t.readLabels = true
	hits, known := t.packet.lists.count(term.List, t.packet.listed(term.ByDst))
	switch {
	case known && hits >= max(term.Hits, 1):
		t.acts = term.Update || term.Remove
		return Yes
	case !known || t.returning:
		return Maybe
	}
	t.ordinary = true
	return No
}
