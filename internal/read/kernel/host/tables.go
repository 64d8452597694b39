package host

import (
	"cmp"
	"context"
	"encoding/binary"
	"net/netip"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/read/kernel/nlsock"
)

// routeNextHopID is RTA_NH_ID, from linux/rtnetlink.h.
const routeNextHopID = 30

// routeDecoder decodes one dump of routes.
type routeDecoder struct {
	family inet.Family
	// objects lists the nexthop objects when it is first called. err is the error of that.
	objects func() (map[uint32][]nextHop, error)
	err     error
	// shared lets routes with the same single hop share it, as the local routes of IPVS mode's addresses do.
	shared map[routing.Hop][]routing.Hop
	// ranks holds the router preferences other than "medium".
	ranks map[rankKey]int
}

// rankKey tells apart the routes that tie but for their router preference.
type rankKey struct {
	table, metric uint32
	to, from      netip.Prefix
	hop           routing.Hop
}

func rankKeyOf(r routing.Route) rankKey {
	key := rankKey{table: r.Table, metric: r.Metric, to: r.To, from: r.From}
	if len(r.Hops) > 0 {
		key.hop = r.Hops[0]
	}
	return key
}

// listRoutes returns the sorted routes of every table. It expects about as many as there were before.
func listRoutes(ctx context.Context, conn *nlsock.Conn, f inet.Family, before int) ([]routing.Route, error) {
	// This dump may be left unfinished, so it has its own socket.
	own, err := nlsock.Dial(ctx, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, err
	}
	defer own.Close()
	d := &routeDecoder{
		family: f, shared: map[routing.Hop][]routing.Hop{}, ranks: map[rankKey]int{},
		objects: sync.OnceValues(func() (map[uint32][]nextHop, error) { return listNextHops(conn) }),
	}
	request := requestFor(f, unix.SizeofRtMsg)
	room := make([]routing.Route, 0, before+before/32)
	routes, err := listSome(own, unix.RTM_GETROUTE, request, len(request), room, d.decode)
	if err := cmp.Or(err, d.err); err != nil {
		return nil, err
	}
	if len(d.ranks) > 0 {
		slices.SortStableFunc(routes, func(a, b routing.Route) int {
			return d.ranks[rankKeyOf(b)] - d.ranks[rankKeyOf(a)]
		})
	}
	routing.SortRoutes(routes)
	return routes, nil
}

// decode doesn't want a route that the kernel would pass over.
func (d *routeDecoder) decode(head []byte, attrs nlsock.Attrs) (_ routing.Route, wanted bool) {
	flags := binary.NativeEndian.Uint32(head[headFlags:])
	to := cmp.Or(attrs.Find(unix.RTA_DST).Addr(), d.family.First())
	r := routing.Route{
		Table: attrs.Find(unix.RTA_TABLE).Native32(), Metric: attrs.Find(unix.RTA_PRIORITY).Native32(),
		To:   netip.PrefixFrom(to, int(head[headDstLen])).Masked(),
		From: netip.PrefixFrom(attrs.Find(unix.RTA_SRC).Addr(), int(head[headSrcLen])).Masked(),
		Kind: routeKind(head[headType]), Scope: routing.Scope(head[headScope]),
		Source: attrs.Find(unix.RTA_PREFSRC).Addr(),
	}
	hopless := []routing.Kind{routing.Blackhole, routing.Unreachable, routing.Prohibit, routing.Throw}
	switch {
	case flags&unix.RTM_F_CLONED != 0 || head[headTOS] != 0:
		return r, false
	case slices.Contains(hopless, r.Kind):
		return r, true
	}
	hops := routeHops(flags, attrs)
	// With nexthop_compat_mode=0 a route only names its nexthop object.
	if id := attrs.Find(routeNextHopID); id != nil && len(hops) == 0 {
		var objects map[uint32][]nextHop
		objects, d.err = d.objects()
		hops = objects[id.Native32()]
	}
	if r.Hops, wanted = liveHops(hops); len(r.Hops) == 1 {
		if d.shared[r.Hops[0]] == nil {
			d.shared[r.Hops[0]] = r.Hops
		}
		r.Hops = d.shared[r.Hops[0]]
	}
	// The preference is a signed number of two bits: https://www.rfc-editor.org/rfc/rfc4191#section-2.1.
	if rank := int8(attrs.Find(unix.RTA_PREF).Uint()<<6) >> 6; rank != 0 {
		d.ranks[rankKeyOf(r)] = int(rank)
	}
	return r, wanted
}

// routeKind follows fib_props, in https://github.com/torvalds/linux/blob/master/net/ipv4/fib_semantics.c.
func routeKind(typ byte) routing.Kind {
	kinds := [...]routing.Kind{
		unix.RTN_UNSPEC: routing.Unicast, unix.RTN_UNICAST: routing.Unicast, unix.RTN_LOCAL: routing.Local,
		unix.RTN_BROADCAST: routing.Broadcast, unix.RTN_ANYCAST: routing.Anycast, unix.RTN_MULTICAST: routing.Multicast,
		unix.RTN_BLACKHOLE: routing.Blackhole, unix.RTN_UNREACHABLE: routing.Unreachable,
		unix.RTN_PROHIBIT: routing.Prohibit, unix.RTN_THROW: routing.Throw,
	}
	if int(typ) < len(kinds) {
		return kinds[typ]
	}
	return routing.Blackhole
}
