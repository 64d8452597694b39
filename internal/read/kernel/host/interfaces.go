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
	"proxyhealth_exporter/internal/read/kernel/nlsock"
)

// HasInterface reports whether a network interface exists. Unlike package net it
// doesn't list them all, and unlike an ioctl it doesn't make the kernel run modprobe.
func HasInterface(name string) bool {
	_, err := os.Stat("/proc/sys/net/ipv4/conf/" + name)
	return err == nil
}

// ifindex is the kernel's number for an interface.
type ifindex uint32

type link struct {
	name, kind string
	master     ifindex
	up         bool
	loopback   bool
	// toContainer is set for one end of a pair whose other end is in another namespace.
	toContainer bool
	// callsNetfilter is a bridge's own option, which works even where the sysctl is off.
	callsNetfilter inet.PerFamily[bool]
}

type links map[ifindex]link

// list dumps one kind of object, whose messages start with a header of the given size, until it has a whole list.
func list[T any](
	conn *nlsock.Conn, typ uint16, request []byte, header int, decode func(head []byte, a nlsock.Attrs) T,
) ([]T, error) {
	var all []T
	err := nlsock.Retry(func() error {
		all = all[:0]
		return conn.Dump(typ, request, func(m nlsock.Message) error {
			switch {
			case len(m.Data) < header:
				return nlsock.ErrMalformed
			case len(all) == maxObjects:
				return errTooMany
			case request[0] == unix.AF_UNSPEC || m.Data[0] == request[0]: // for a family that it lacks, Linux lists all
				all = append(all, decode(m.Data[:header], m.AttrsAfter(header)))
			}
			return nil
		})
	})
	return all, err
}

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
		index, flags := binary.NativeEndian.Uint32(head[4:]), binary.NativeEndian.Uint32(head[8:])
		return numbered{ifindex(index), decodeLink(flags, a)}
	})
	if err != nil {
		return nil, fmt.Errorf("list interfaces: %w", err)
	}
	byIndex := make(links, len(all))
	for _, l := range all {
		byIndex[l.index] = l.link
	}
	return byIndex, nil
}

func decodeLink(flags uint32, a nlsock.Attrs) link {
	info := a.Find(unix.IFLA_LINKINFO)
	l := link{
		name: string(a.Find(unix.IFLA_IFNAME).Text()), kind: string(info.Find(unix.IFLA_INFO_KIND).Text()),
		master: ifindex(a.Find(unix.IFLA_MASTER).Native32()),
		up:     flags&unix.IFF_UP != 0, loopback: flags&unix.IFF_LOOPBACK != 0,
	}
	switch l.kind {
	case "veth", "netkit":
		l.toContainer = a.Find(unix.IFLA_LINK_NETNSID) != nil
	case "bridge":
		options := info.Find(unix.IFLA_INFO_DATA)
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
	state uint8
}

// listAddresses returns a family's addresses in order, without loopback and IPv6 link-local ones.
func listAddresses(conn *nlsock.Conn, f inet.Family) ([]address, error) {
	request := requestFor(f, unix.SizeofIfAddrmsg)
	all, err := list(conn, unix.RTM_GETADDR, request, len(request), func(head []byte, a nlsock.Attrs) address {
		// On a point-to-point link IFA_ADDRESS is the peer's.
		addr := cmp.Or(a.Find(unix.IFA_LOCAL).Addr(), a.Find(unix.IFA_ADDRESS).Addr())
		return address{
			Prefix: netip.PrefixFrom(addr, int(head[1])), link: ifindex(binary.NativeEndian.Uint32(head[4:])),
			state: head[2] & (unix.IFA_F_TENTATIVE | unix.IFA_F_DEPRECATED),
		}
	})
	if err != nil {
		return nil, fmt.Errorf("list addresses: %w", err)
	}
	all = slices.DeleteFunc(all, func(a address) bool {
		return !a.Addr().IsGlobalUnicast() && (f == inet.IPv6 || !a.Addr().IsLinkLocalUnicast())
	})
	slices.SortFunc(all, func(a, b address) int {
		return cmp.Or(a.Addr().Compare(b.Addr()), cmp.Compare(a.link, b.link))
	})
	return all, nil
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
		for _, a := range all {
			addrs = append(addrs, a.Addr())
		}
	}
	return slices.Compact(addrs), nil
}
