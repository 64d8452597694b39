package host

import (
	"net/netip"
	"slices"
	"sort"

	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/inet"
)

// piece is the addresses from first up to the next piece's. The same routes and rules cover them all.
type piece struct {
	first netip.Addr
	cover
}

// cover adds up the routes and rules over a piece.
type cover struct {
	sum uint64
	// special counts the ranges that no Service uses, and that the kernel treats apart.
	special int32
	// blackholes and shared count the routes that discard, and those that use several interfaces.
	blackholes, shared int32
	// byFlow counts the routes that only some protocols, ports or users get, and byClient
	// those that only some sources or marks get. A lookup can't tell whether a connection does.
	byFlow, byClient int32
}

func (c *cover) add(d cover, sign int32) {
	c.sum += uint64(int64(sign)) * d.sum
	c.special += sign * d.special
	c.blackholes += sign * d.blackholes
	c.shared += sign * d.shared
	c.byFlow += sign * d.byFlow
	c.byClient += sign * d.byClient
}

func count(b bool) int32 {
	if b {
		return 1
	}
	return 0
}

func specialRanges(f inet.Family) []string {
	return inet.PerFamily[[]string]{
		{"0.0.0.0/8", "127.0.0.0/8", "224.0.0.0/4", "255.255.255.255/32"},
		{"::/80", "fe80::/10", "ff00::/8"},
	}[f]
}

// cut divides the family's addresses at both ends of every prefix.
func (v *view) cut() []piece {
	type edge struct {
		at   netip.Addr
		sign int32
		cover
	}
	edges := make([]edge, 0, 2*(len(v.routes)+len(v.rules)+4))
	add := func(p netip.Prefix, c cover) {
		edges = append(edges, edge{p.Addr(), 1, c})
		if after := netipx.PrefixLastIP(p).Next(); after.IsValid() {
			edges = append(edges, edge{after, -1, c})
		}
	}
	for _, text := range specialRanges(v.family) {
		add(netip.MustParsePrefix(text), cover{special: 1})
	}
	byFlow, byClient := map[uint32]bool{}, map[uint32]bool{}
	for _, r := range v.rules {
		c := cover{sum: r.sum, blackholes: count(r.discards)}
		if add(r.to, c); r.inverted {
			add(netip.PrefixFrom(v.family.First(), 0), c)
		}
		// Every packet gets to the standard tables in the end, and no client has the node's address.
		if r.table < unix.RT_TABLE_DEFAULT || r.table > unix.RT_TABLE_LOCAL {
			bySource := r.from.Bits() > 0 && (!r.from.IsSingleIP() || !v.isLocal(r.from.Addr()))
			byFlow[r.table], byClient[r.table] = byFlow[r.table] || r.byFlow, byClient[r.table] || r.byMark || bySource
		}
	}
	for _, r := range v.routes {
		usable := r.typ == unix.RTN_UNICAST
		add(r.to, cover{
			sum: r.sum, blackholes: count(r.typ == unix.RTN_BLACKHOLE), shared: count(r.shared != nil),
			byFlow: count(usable && byFlow[r.table]), byClient: count(usable && byClient[r.table]),
		})
	}

	slices.SortFunc(edges, func(a, b edge) int { return a.at.Compare(b.at) })
	var pieces []piece
	var over cover
	for i, e := range edges {
		if over.add(e.cover, e.sign); i+1 == len(edges) || edges[i+1].at != e.at {
			pieces = append(pieces, piece{e.at, over})
		}
	}
	return pieces
}

// pieceOf needs pieces that start at the family's first address, as a special range makes them.
func pieceOf(pieces []piece, a netip.Addr) piece {
	return pieces[sort.Search(len(pieces), func(i int) bool { return a.Less(pieces[i].first) })-1]
}
