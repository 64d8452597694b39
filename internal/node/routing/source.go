package routing

import (
	"cmp"
	"math/bits"
	"net/netip"
)

// SourceFor returns the address that the node sends from by a hop, or zero if it has none.
// scope is that of the route. It is also the address that masquerading gives a packet, with [ScopeGlobal].
func (s *State) SourceFor(hop Hop, to netip.Addr, scope Scope) netip.Addr {
	if to.Is4() {
		return s.sourceIPv4(hop.Link, cmp.Or(hop.Gateway, to), scope)
	}
	return s.sourceIPv6(hop.Link, to)
}

// sourceIPv4 takes an address in the next hop's subnet, or else the link's first, or else any link's.
// See inet_select_addr in https://github.com/torvalds/linux/blob/v6.1/net/ipv4/devinet.c.
func (s *State) sourceIPv4(link LinkIndex, next netip.Addr, scope Scope) netip.Addr {
	var onLink, elsewhere netip.Addr
	for _, a := range s.Addresses {
		switch {
		case a.Secondary || a.Scope > scope:
		case a.Link == link && a.Prefix.Contains(next):
			return a.Prefix.Addr()
		case a.Link == link:
			onLink = cmp.Or(onLink, a.Prefix.Addr())
		case a.Scope != ScopeLink:
			elsewhere = cmp.Or(elsewhere, a.Prefix.Addr())
		}
	}
	return cmp.Or(onLink, elsewhere)
}

// sourceIPv6 follows RFC 6724, section 5, with its default labels. A tie goes to the first address.
func (s *State) sourceIPv6(link LinkIndex, to netip.Addr) (best netip.Addr) {
	bestScore := -1
	for _, a := range s.Addresses {
		addr := a.Prefix.Addr()
		if a.Tentative || a.Link != link && !to.IsGlobalUnicast() {
			continue
		}
		score := 0
		for _, preferred := range [...]bool{
			addr == to, addr.IsGlobalUnicast() == to.IsGlobalUnicast(), !addr.IsLoopback(), !a.Deprecated,
			a.Link == link, addr.IsPrivate() == to.IsPrivate(),
		} {
			if score *= 2; preferred {
				score++
			}
		}
		if score = score<<8 + min(commonBits(addr, to), a.Prefix.Bits()); score > bestScore {
			best, bestScore = addr, score
		}
	}
	return best
}

func commonBits(a, b netip.Addr) (n int) {
	x, y := a.As16(), b.As16()
	for i := 0; i < len(x) && n == 8*i; i++ {
		n += bits.LeadingZeros8(x[i] ^ y[i])
	}
	return n
}
