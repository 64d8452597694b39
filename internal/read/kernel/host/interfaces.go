package host

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/network"
	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/read/kernel/nlsock"
)

// HasInterface reports whether a network interface exists. Unlike package net it
// doesn't list them all, and unlike an ioctl it doesn't make the kernel run modprobe.
func HasInterface(name string) bool {
	_, err := os.Stat("/proc/sys/net/ipv4/conf/" + name)
	return err == nil
}

// ifindex is the kernel's number for an interface.
type ifindex = routing.LinkIndex

type link struct {
	name, kind string
	master     ifindex
	up         bool
	loopback   bool
	// toContainer is set for one end of a pair whose other end is in another namespace.
	toContainer bool
	// callsNetfilter is a bridge's own option, which works even where the sysctl is off.
	callsNetfilter inet.PerFamily[bool]
	// These are as in [routing.Link].
	down, noNeighbours, programs, hairpin bool
	tunnel                                *routing.Tunnel
	// settings are the interface's own, whatever those of "all".
	settings ipv4Settings
}

type links map[ifindex]link

// list dumps one kind of object, whose messages start with a header of the given size, until it has a whole list.
func list[T any](
	conn *nlsock.Conn, typ uint16, request []byte, header int, decode func(head []byte, a nlsock.Attrs) T,
) ([]T, error) {
	return listSome(conn, typ, request, header, nil, func(head []byte, a nlsock.Attrs) (T, bool) {
		return decode(head, a), true
	})
}

// listSome is like [list], but keeps only the objects that decode wants. It fills the room that all has.
func listSome[T any](
	conn *nlsock.Conn, typ uint16, request []byte, header int,
	all []T, decode func(head []byte, a nlsock.Attrs) (_ T, wanted bool),
) ([]T, error) {
	err := nlsock.Retry(func() error {
		all = all[:0]
		return conn.Dump(typ, request, func(m nlsock.Message) error {
			switch {
			case len(m.Data) < header:
				return nlsock.ErrMalformed
			case len(all) == maxObjects:
				return errTooMany
			case request[0] == unix.AF_UNSPEC || m.Data[0] == request[0]: // for a family that it lacks, Linux lists all
				if object, wanted := decode(m.Data[:header], m.AttrsAfter(header)); wanted {
					all = append(all, object)
				}
			}
			return nil
		})
	})
	return all, err
}

// indexIn returns the interface in a header. It is in the same place for links, addresses, neighbours and qdiscs.
func indexIn(head []byte) ifindex { return ifindex(binary.NativeEndian.Uint32(head[4:])) }

// requestFor returns a zeroed header of the given size that names a family.
func requestFor(f inet.Family, size int) []byte {
	request := make([]byte, size)
	request[0] = inet.PerFamily[byte]{unix.AF_INET, unix.AF_INET6}[f]
	return request
}

func listLinks(conn *nlsock.Conn) (links, error) {
	const skipStatistics = 1 << 3 // RTEXT_FILTER_SKIP_STATS
	type numbered struct {
		index ifindex
		link
	}
	request := nlsock.Attrs(make([]byte, unix.SizeofIfInfomsg)).AppendNative32(unix.IFLA_EXT_MASK, skipStatistics)
	all, err := list(conn, unix.RTM_GETLINK, request, unix.SizeofIfInfomsg, func(head []byte, a nlsock.Attrs) numbered {
		return numbered{indexIn(head), decodeLink(binary.NativeEndian.Uint32(head[8:]), a)}
	})
	if err != nil {
		return nil, fmt.Errorf("list interfaces: %w", err)
	}
	byIndex := make(links, len(all))
	for _, l := range all {
		byIndex[l.index] = l.link
	}
	return byIndex, byIndex.findPrograms(conn)
}

func decodeLink(flags uint32, a nlsock.Attrs) link {
	info := a.Find(unix.IFLA_LINKINFO)
	l := link{
		name: string(a.Find(unix.IFLA_IFNAME).Text()), kind: string(info.Find(unix.IFLA_INFO_KIND).Text()),
		master: ifindex(a.Find(unix.IFLA_MASTER).Native32()),
		up:     flags&unix.IFF_UP != 0, loopback: flags&unix.IFF_LOOPBACK != 0,
		down:         flags&unix.IFF_UP == 0 || flags&unix.IFF_LOWER_UP == 0,
		noNeighbours: flags&(unix.IFF_NOARP|unix.IFF_LOOPBACK|unix.IFF_POINTOPOINT) != 0,
		settings:     decodeSettings(a.Find(unix.IFLA_AF_SPEC).Find(unix.AF_INET).Find(unix.IFLA_INET_CONF)),
	}
	if string(info.Find(unix.IFLA_INFO_SLAVE_KIND).Text()) == "bridge" {
		l.hairpin = info.Find(unix.IFLA_INFO_SLAVE_DATA).Find(unix.IFLA_BRPORT_MODE).Uint() != 0
	}
	options := info.Find(unix.IFLA_INFO_DATA)
	elsewhere := a.Find(unix.IFLA_LINK_NETNSID) != nil
	if !elsewhere { // or else the outer packets are another namespace's
		l.tunnel = decodeTunnel(l.kind, options)
	}
	switch l.kind {
	case "veth", "netkit":
		l.toContainer = elsewhere
	case "bridge":
		// The flag shows only what "ip link" has set. The count includes a packet capture.
		l.hairpin = a.Find(unix.IFLA_PROMISCUITY).Native32() > 0
		l.callsNetfilter[inet.IPv4] = options.Find(unix.IFLA_BR_NF_CALL_IPTABLES).Uint() != 0
		l.callsNetfilter[inet.IPv6] = options.Find(unix.IFLA_BR_NF_CALL_IP6TABLES).Uint() != 0
	}
	return l
}

// named returns 0 for an interface that doesn't exist.
func (ls links) named(name string) ifindex {
	for index, l := range ls {
		if l.name == name {
			return index
		}
	}
	return 0
}

// replacement goes by the interface that each program makes on every node.
func (ls links) replacement() network.Replacement {
	switch {
	case ls.named("cilium_host") != 0:
		return network.Cilium
	case ls.named("ovn-k8s-mp0") != 0:
		return network.OVNKubernetes
	}
	return ""
}

type address struct {
	// Prefix holds the address itself, and the length of its subnet.
	netip.Prefix
	link ifindex
	// state holds the flags that keep an IPv6 address from being chosen as a source.
	state [2]bool
}

// listAddresses returns a family's addresses in the kernel's order.
func listAddresses(conn *nlsock.Conn, f inet.Family) ([]routing.Address, error) {
	request := requestFor(f, unix.SizeofIfAddrmsg)
	all, err := list(conn, unix.RTM_GETADDR, request, len(request), func(head []byte, a nlsock.Attrs) routing.Address {
		// On a point-to-point link IFA_ADDRESS is the peer's.
		addr := cmp.Or(a.Find(unix.IFA_LOCAL).Addr(), a.Find(unix.IFA_ADDRESS).Addr())
		flags := head[2]
		return routing.Address{
			Prefix: netip.PrefixFrom(addr, int(head[1])), Link: indexIn(head), Scope: routing.Scope(head[3]),
			Secondary:  f == inet.IPv4 && flags&unix.IFA_F_SECONDARY != 0, // in IPv6 the bit means "temporary"
			Tentative:  flags&(unix.IFA_F_TENTATIVE|unix.IFA_F_OPTIMISTIC) == unix.IFA_F_TENTATIVE,
			Deprecated: flags&(unix.IFA_F_DEPRECATED|unix.IFA_F_OPTIMISTIC) != 0,
		}
	})
	if err != nil {
		return nil, fmt.Errorf("list addresses: %w", err)
	}
	return all, nil
}

// reachable returns addresses in order, without loopback and IPv6 link-local ones.
func reachable(addresses []routing.Address) []address {
	all := make([]address, 0, len(addresses))
	for _, a := range addresses {
		if addr := a.Prefix.Addr(); addr.IsGlobalUnicast() || addr.Is4() && addr.IsLinkLocalUnicast() {
			all = append(all, address{a.Prefix, a.Link, [2]bool{a.Tentative, a.Deprecated}})
		}
	}
	slices.SortFunc(all, func(a, b address) int {
		return cmp.Or(a.Addr().Compare(b.Addr()), cmp.Compare(a.link, b.link))
	})
	return all
}

// ownAndBound lists an address that is on every pod's interface once, with the oldest of them.
func (v *view) ownAndBound() (own []network.Address, bound []netip.Addr) {
	for _, a := range v.addresses {
		switch name := v.links[a.link].name; {
		case name == dataplane.IPVSDevice:
			bound = append(bound, a.Addr())
		case len(own) == 0 || own[len(own)-1].Addr != a.Addr():
			own = append(own, network.Address{Addr: a.Addr(), Interface: name})
		}
	}
	return own, bound
}

// LocalAddresses returns the addresses of every interface, [dataplane.IPVSDevice] included,
// in order and without loopback and IPv6 link-local ones.
func LocalAddresses(ctx context.Context) ([]netip.Addr, error) {
	conn, err := nlsock.Dial(ctx, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, fmt.Errorf("open rtnetlink: %w", err)
	}
	defer conn.Close()
	var addrs []netip.Addr
	for _, f := range inet.Families() {
		all, err := listAddresses(conn, f)
		if err != nil {
			return nil, err
		}
		for _, a := range reachable(all) {
			addrs = append(addrs, a.Addr())
		}
	}
	return slices.Compact(addrs), nil
}
