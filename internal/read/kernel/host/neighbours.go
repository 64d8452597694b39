package host

import (
	"cmp"
	"context"
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/network"
	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/read/kernel/nlsock"
)

const (
	// stateAt is the offset of ndm_state in struct ndmsg.
	stateAt = 8
	// neighbourQueue has room for hundreds of events that prove not to matter.
	neighbourQueue = 256 << 10
)

// entry is a line of "ip neighbour", or of "bridge fdb", whose addr is where a VXLAN interface sends to.
type entry struct {
	link  ifindex
	addr  netip.Addr
	mac   [6]byte
	state uint16
}

func decodeEntry(head []byte, a nlsock.Attrs) entry {
	e := entry{link: indexIn(head), addr: a.Find(unix.NDA_DST).Addr()}
	e.state = binary.NativeEndian.Uint16(head[stateAt:])
	copy(e.mac[:], a.Find(unix.NDA_LLADDR))
	return e
}

func (e entry) fixed() bool {
	return e.addr.IsValid() && e.state&(unix.NUD_PERMANENT|unix.NUD_NOARP) != 0
}

// written tells a neighbour that someone has fixed from those that the kernel makes and drops as traffic
// flows. It gives the state NOARP to multicast and broadcast addresses, and to all on a link without neighbours.
func (e entry) written(noNeighbours bool) bool {
	automatic := e.state&unix.NUD_NOARP != 0 && (noNeighbours || e.mac[0]&1 != 0)
	return e.fixed() && !automatic
}

func listNeighbours(conn *nlsock.Conn, f inet.Family, ls links) ([]routing.Neighbour, error) {
	entries, err := listSome(conn, unix.RTM_GETNEIGH, requestFor(f, unix.SizeofNdMsg), unix.SizeofNdMsg, nil,
		func(head []byte, a nlsock.Attrs) (entry, bool) {
			e := decodeEntry(head, a)
			return e, e.written(ls[e.link].noNeighbours)
		})
	if err != nil {
		return nil, err
	}
	neighbours := make([]routing.Neighbour, len(entries))
	remotes := map[ifindex]map[[6]byte]netip.Addr{}
	for i, e := range entries {
		if ls[e.link].kind == "vxlan" && remotes[e.link] == nil {
			if remotes[e.link], err = listRemotes(conn, e.link); err != nil {
				return nil, err
			}
		}
		// The entry for the zero address is the default.
		remote := cmp.Or(remotes[e.link][e.mac], remotes[e.link][[6]byte{}])
		neighbours[i] = routing.Neighbour{Link: e.link, Addr: e.addr, Remote: remote}
	}
	routing.SortNeighbours(neighbours)
	return neighbours, nil
}

// listRemotes returns a VXLAN interface's fixed forwarding entries, by hardware address.
func listRemotes(conn *nlsock.Conn, link ifindex) (map[[6]byte]netip.Addr, error) {
	// Only with a link's header does the kernel keep to one interface.
	request := make([]byte, unix.SizeofIfInfomsg)
	request[0] = unix.AF_BRIDGE
	binary.NativeEndian.PutUint32(request[4:], uint32(link))
	entries, err := list(conn, unix.RTM_GETNEIGH, request, unix.SizeofNdMsg, decodeEntry)
	remotes := make(map[[6]byte]netip.Addr, len(entries))
	for _, e := range entries {
		if e.link == link && e.fixed() {
			remotes[e.mac] = e.addr
		}
	}
	return remotes, err
}

// followNeighbours subscribes to neighbours' events. Those of ARP's daily work would overflow the queue, so the
// kernel passes only an entry that is fixed, has failed (as a deleted one has), or was changed by some program.
func followNeighbours(ctx context.Context) (*nlsock.Conn, error) {
	const (
		senderAt = 12 // nlmsg_pid
		states   = unix.NUD_PERMANENT | unix.NUD_NOARP | unix.NUD_FAILED
	)
	conn, err := nlsock.Dial(ctx, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, err
	}
	err = conn.Filter([]unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_H | unix.BPF_ABS, K: unix.NLMSG_HDRLEN + stateAt},
		{Code: unix.BPF_JMP | unix.BPF_JSET, K: states<<8 | states, Jt: 2}, // in either byte order
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: senderAt},
		{Code: unix.BPF_JMP | unix.BPF_JEQ, K: 0, Jt: 1},
		{Code: unix.BPF_RET, K: neighbourQueue},
		{Code: unix.BPF_RET, K: 0},
	})
	if err := cmp.Or(err, conn.Subscribe(unix.RTNLGRP_NEIGH, neighbourQueue)); err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}

// changesNeighbours reports whether an event bears on the fixed neighbours of h.
func changesNeighbours(m nlsock.Message, h *network.Host) bool {
	if len(m.Data) < unix.SizeofNdMsg {
		return true
	}
	e := decodeEntry(m.Data, m.AttrsAfter(unix.SizeofNdMsg))
	if m.Data[0] == unix.AF_BRIDGE {
		return e.fixed()
	}
	s := routingOf(h, inet.FamilyOf(e.addr))
	link := s.Link(e.link)
	_, known := s.Neighbour(e.link, e.addr)
	return known || link != nil && e.written(link.NoNeighbours)
}
