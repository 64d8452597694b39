package host

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/cespare/xxhash/v2"
	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/read/kernel/nlsock"
)

// spanInputs is what only the spans of [view.fillRoutes] need.
type spanInputs struct {
	rules []rule
	// routes is nil if there are too many. Every route is then unknown.
	routes []route
	// sharedLinks holds the interfaces that share some route's traffic with others.
	sharedLinks map[ifindex]bool
}

func (v *view) listSpanInputs(ctx context.Context) (err error) {
	request := requestFor(v.family, unix.SizeofRtMsg) // a rule's header has the same layout
	v.rules, err = list(v.conn, unix.RTM_GETRULE, request, len(request), v.decodeRule)
	// A kernel can be built without policy routing.
	if err != nil && !errors.Is(err, unix.EOPNOTSUPP) && !errors.Is(err, unix.EAFNOSUPPORT) {
		return fmt.Errorf("list routing rules: %w", err)
	}

	// This dump may be left unfinished, so it has its own socket.
	conn, err := nlsock.Dial(ctx, unix.NETLINK_ROUTE)
	if err != nil {
		return fmt.Errorf("open rtnetlink: %w", err)
	}
	defer conn.Close()
	routes, err := list(conn, unix.RTM_GETROUTE, request, len(request), v.decodeRoute)
	switch {
	case errors.Is(err, errTooMany):
	case err != nil:
		return fmt.Errorf("list routes: %w", err)
	default:
		v.routes = slices.DeleteFunc(routes, func(r route) bool { return r.cached })
	}
	v.sharedLinks = map[ifindex]bool{}
	for _, r := range v.routes {
		for _, index := range r.shared {
			v.sharedLinks[index] = true
		}
	}
	return nil
}

func (v *view) prefix(addr nlsock.Attrs, bits byte) netip.Prefix {
	if addr == nil {
		return netip.PrefixFrom(v.family.First(), 0)
	}
	return netip.PrefixFrom(addr.Addr(), int(bits)).Masked()
}

type route struct {
	to    netip.Prefix
	table uint32
	typ   uint8 // RTN_*
	link  ifindex
	// shared lists the interfaces of a route that spreads its traffic over several.
	shared []ifindex
	// cached marks what the kernel has learnt of one destination, such as its MTU.
	cached bool
	// sum changes with anything that can change the route's effect.
	sum uint64
}

func (v *view) decodeRoute(head []byte, attrs nlsock.Attrs) route {
	r := route{
		to: v.prefix(attrs.Find(unix.RTA_DST), head[headDstLen]), typ: head[headType],
		cached: binary.NativeEndian.Uint32(head[headFlags:])&unix.RTM_F_CLONED != 0,
	}
	sum := xxhash.New()
	_, _ = sum.Write(head)
	for typ, payload := range attrs.All() {
		switch typ {
		case unix.RTA_CACHEINFO, unix.RTA_EXPIRES:
			continue // they count down
		case unix.RTA_TABLE:
			r.table = payload.Native32()
		case unix.RTA_OIF:
			r.link = ifindex(payload.Native32())
		case unix.RTA_MULTIPATH:
			hops := nextHops(payload)
			if len(hops) > 0 {
				r.link = hops[0]
			}
			if len(hops) > 1 {
				r.shared = hops
			}
		}
		_, _ = sum.Write(payload)
	}
	r.sum = sum.Sum64()
	return r
}

// nextHops returns the distinct interfaces in a run of struct rtnexthop.
func nextHops(b []byte) (hops []ifindex) {
	for len(b) >= unix.SizeofRtNexthop {
		hops = append(hops, ifindex(binary.NativeEndian.Uint32(b[4:])))
		b = b[min(max(int(binary.NativeEndian.Uint16(b)), unix.SizeofRtNexthop), len(b)):]
	}
	slices.Sort(hops)
	return slices.Compact(hops)
}

type rule struct {
	from, to netip.Prefix
	table    uint32
	discards bool
	// inverted rules apply outside their prefixes.
	inverted bool
	// byMark and byFlow are set when the rule tests the mark, or the protocol and ports.
	// A lookup here leaves those at zero.
	byMark, byFlow bool
	sum            uint64
}

func (v *view) decodeRule(head []byte, attrs nlsock.Attrs) rule {
	return rule{
		from:     v.prefix(attrs.Find(unix.FRA_SRC), head[headSrcLen]),
		to:       v.prefix(attrs.Find(unix.FRA_DST), head[headDstLen]),
		table:    attrs.Find(unix.FRA_TABLE).Native32(),
		discards: head[headType] == unix.FR_ACT_BLACKHOLE,
		inverted: binary.NativeEndian.Uint32(head[headFlags:])&unix.FIB_RULE_INVERT != 0,
		byMark:   attrs.Find(unix.FRA_FWMASK) != nil,
		byFlow: head[headTOS] != 0 || attrs.Find(unix.FRA_IP_PROTO) != nil || attrs.Find(unix.FRA_UID_RANGE) != nil ||
			attrs.Find(unix.FRA_SPORT_RANGE) != nil || attrs.Find(unix.FRA_DPORT_RANGE) != nil,
		sum: xxhash.Sum64(slices.Concat(head, attrs)),
	}
}
