package host

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/read/kernel/nlsock"
)

// ask has the kernel look up the route of a packet that arrives, or that the node sends if from is zero. It
// returns the route's type, such as RTN_LOCAL, and its interface, or zero for a refusal. No packet is sent.
func (v *view) ask(to netip.Addr, from arrival) (kind uint8, link ifindex) {
	request := nlsock.Attrs(requestFor(v.family, unix.SizeofRtMsg)).Append(unix.RTA_DST, to.AsSlice())
	request[headDstLen] = byte(to.BitLen())
	if from.link != 0 {
		request = request.Append(unix.RTA_SRC, from.client.AsSlice()).AppendNative32(unix.RTA_IIF, uint32(from.link))
		request[headSrcLen] = byte(to.BitLen())
	}
	_ = v.conn.Get(unix.RTM_GETROUTE, request, func(m nlsock.Message) error {
		if len(m.Data) >= unix.SizeofRtMsg {
			kind, link = m.Data[headType], ifindex(m.AttrsAfter(unix.SizeofRtMsg).Find(unix.RTA_OIF).Native32())
		}
		return nil
	})
	return kind, link
}
