package host

import (
	"encoding/binary"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/read/kernel/nlsock"
)

type nextHop struct {
	routing.Hop
	// The kernel calls a hop without a carrier dead only under ignore_routes_with_linkdown.
	dead bool
	// wraps is set for a lightweight tunnel, such as MPLS or SRv6.
	wraps bool
}

// liveHops returns the hops of a [routing.Route], and whether the kernel would use that route.
func liveHops(hops []nextHop) (live []routing.Hop, usable bool) {
	for _, h := range hops {
		switch {
		case h.dead:
		case h.wraps:
			return nil, true
		default:
			live = append(live, h.Hop)
		}
	}
	return live, len(live) > 0 || len(hops) == 0
}

// routeHops returns the hops that a route's own message has.
func routeHops(flags uint32, attrs nlsock.Attrs) (hops []nextHop) {
	paths := attrs.Find(unix.RTA_MULTIPATH)
	if link := ifindex(attrs.Find(unix.RTA_OIF).Native32()); link != 0 && paths == nil {
		return []nextHop{decodeHop(link, flags, attrs)}
	}
	for len(paths) >= unix.SizeofRtNexthop {
		size := min(max(int(binary.NativeEndian.Uint16(paths)), unix.SizeofRtNexthop), len(paths))
		hops = append(hops, decodeHop(indexIn(paths), uint32(paths[2]), paths[unix.SizeofRtNexthop:size]))
		paths = paths[size:]
	}
	return hops
}

func decodeHop(link ifindex, flags uint32, attrs nlsock.Attrs) nextHop {
	gateway := attrs.Find(unix.RTA_GATEWAY)
	if via := attrs.Find(unix.RTA_VIA); len(via) > 2 {
		gateway = via[2:] // after its family
	}
	return nextHop{
		Hop:  routing.Hop{Link: link, Gateway: gateway.Addr()},
		dead: flags&unix.RTNH_F_DEAD != 0, wraps: attrs.Find(unix.RTA_ENCAP) != nil,
	}
}

// listNextHops returns the hops of each nexthop object, by its ID.
func listNextHops(conn *nlsock.Conn) (map[uint32][]nextHop, error) {
	const header, memberSize = 8, 8 // struct nhmsg and struct nexthop_grp
	type object struct {
		id      uint32
		hop     nextHop
		members []uint32
	}
	all, err := list(conn, unix.RTM_GETNEXTHOP, make([]byte, header), header, func(head []byte, a nlsock.Attrs) object {
		o := object{id: a.Find(unix.NHA_ID).Native32()}
		o.hop.Link = ifindex(a.Find(unix.NHA_OIF).Native32())
		o.hop.Gateway = a.Find(unix.NHA_GATEWAY).Addr()
		o.hop.dead = binary.NativeEndian.Uint32(head[4:])&unix.RTNH_F_DEAD != 0
		o.hop.wraps = a.Find(unix.NHA_ENCAP) != nil
		for group := a.Find(unix.NHA_GROUP); len(group) >= memberSize; group = group[memberSize:] {
			o.members = append(o.members, group[:4].Native32())
		}
		return o
	})
	hops := make(map[uint32][]nextHop, len(all))
	for _, o := range all {
		if o.members == nil {
			hops[o.id] = []nextHop{o.hop}
		}
	}
	for _, o := range all { // a group holds no groups
		for _, member := range o.members {
			hops[o.id] = append(hops[o.id], hops[member]...)
		}
	}
	return hops, err
}
