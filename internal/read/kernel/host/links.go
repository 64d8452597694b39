package host

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/read/kernel/nlsock"
)

// routingLinks returns the interfaces as the view's family sees them.
func (v *view) routingLinks() []routing.Link {
	all := make([]routing.Link, 0, len(v.links))
	for _, index := range slices.Sorted(maps.Keys(v.links)) {
		l := v.links[index]
		link := routing.Link{
			Index: index, Name: l.name, Kind: l.kind, Master: l.master,
			Down: l.down, NoNeighbours: l.noNeighbours, Programs: l.programs, Hairpin: l.hairpin,
			PerPod: v.podLinks[index], Forwards: !v.forwardingOff[index],
			CallsNetfilter: l.kind == "bridge" && v.bridgeSetting(index) == "",
		}
		if v.family == inet.IPv4 {
			l.settings.apply(v.globals.all, &link)
		}
		if l.tunnel != nil {
			link.Tunnel = new(*l.tunnel)
			wrapped := inet.PerFamily[inet.Protocol]{unix.IPPROTO_IPIP, unix.IPPROTO_IPV6}[v.family]
			link.Tunnel.Protocol = cmp.Or(l.tunnel.Protocol, wrapped)
		}
		all = append(all, link)
	}
	return all
}

// decodeTunnel returns nil for any other kind of interface. It leaves
// the protocol of IP-in-IP zero, since that depends on the wrapped family.
func decodeTunnel(kind string, options nlsock.Attrs) *routing.Tunnel {
	const local, remote, encapsulation = 2, 3, 15 // IFLA_IPTUN_*, from linux/if_tunnel.h
	end := func(typ uint16) netip.Addr {
		if addr := options.Find(typ).Addr(); !addr.IsUnspecified() {
			return addr
		}
		return netip.Addr{}
	}
	switch kind {
	case "vxlan":
		return &routing.Tunnel{
			Protocol: inet.UDP, Port: uint16(options.Find(unix.IFLA_VXLAN_PORT).Uint()),
			Local:  cmp.Or(end(unix.IFLA_VXLAN_LOCAL), end(unix.IFLA_VXLAN_LOCAL6)),
			Remote: cmp.Or(end(unix.IFLA_VXLAN_GROUP), end(unix.IFLA_VXLAN_GROUP6)),
		}
	case "ipip", "sit", "ip6tnl":
		if options.Find(encapsulation).Uint() == 0 { // FOU and GUE add a UDP header
			return &routing.Tunnel{Local: end(local), Remote: end(remote)}
		}
	}
	return nil
}

// findPrograms notes the interfaces that have a tc filter for arriving packets.
//
// Programs of tcx and netkit show only through bpf(2), which a container's default seccomp profile
// refuses, and a stricter one may kill for. A netkit interface exists to run them, so it counts.
func (ls links) findPrograms(conn *nlsock.Conn) error {
	const (
		header, parentAt = 20, 12 // struct tcmsg
		// From linux/pkt_sched.h. The qdiscs ingress and clsact have the same parent.
		ingressQdisc, ingressFilters = 0xfffffff1, 0xfffffff2
	)
	request := make([]byte, header)
	withQdisc, err := listSome(conn, unix.RTM_GETQDISC, request, header, nil,
		func(head []byte, _ nlsock.Attrs) (ifindex, bool) {
			return indexIn(head), binary.NativeEndian.Uint32(head[parentAt:]) == ingressQdisc
		})
	if err != nil && !errors.Is(err, unix.EOPNOTSUPP) { // a kernel can be built without tc
		return fmt.Errorf("list qdiscs: %w", err)
	}
	filtered := map[ifindex]bool{}
	binary.NativeEndian.PutUint32(request[parentAt:], ingressFilters)
	for _, index := range withQdisc {
		// A chain exists while it has filters, and is one message however many they are.
		binary.NativeEndian.PutUint32(request[4:], uint32(index))
		chains, err := list(conn, unix.RTM_GETCHAIN, request, header, func([]byte, nlsock.Attrs) bool { return true })
		if err != nil && !errors.Is(err, unix.EOPNOTSUPP) { // Linux lists them from 4.19
			return fmt.Errorf("list tc chains: %w", err)
		}
		filtered[index] = err != nil || len(chains) > 0
	}
	for index, l := range ls {
		l.programs = filtered[index] || l.kind == "netkit"
		ls[index] = l
	}
	return nil
}
