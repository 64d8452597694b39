package ipvs

import (
	"context"
	"encoding/binary"
	"net/netip"

	"github.com/cloudflare/ipvs"
	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/read/kernel/nlsock"
)

// From https://github.com/torvalds/linux/blob/v6.1/include/uapi/linux/ip_vs.h.
const (
	genlName, genlVersion = "IPVS", 1
	cmdGetDest            = 8

	attrService, attrDest = 1, 2

	serviceFamily, serviceProtocol, serviceAddr, servicePort = 1, 2, 3, 4
	destAddr, destPort, destMethod, destWeight, destFamily   = 1, 2, 3, 4, 11
)

// socket is a [client]. It asks for real servers itself: each poll makes a request for every
// virtual server, and the library would copy and decode twenty statistics of each real one.
type socket struct {
	serverLister
	conn *nlsock.Conn
	// id is generic netlink's number for IPVS.
	id           uint16
	destinations []ipvs.DestinationExtended
}

// dial returns a client. To release it, close it and end ctx.
func dial(ctx context.Context) (client, error) {
	conn, err := nlsock.Dial(ctx, unix.NETLINK_GENERIC)
	if err != nil {
		return nil, err
	}
	conn.ExpectShortAnswers()
	s := &socket{conn: conn}
	request := nlsock.Attrs{unix.CTRL_CMD_GETFAMILY, genlVersion, 0, 0}.AppendString(unix.CTRL_ATTR_FAMILY_NAME, genlName)
	err = conn.Get(unix.GENL_ID_CTRL, request, func(m nlsock.Message) error {
		_, err := binary.Decode(m.AttrsAfter(unix.GENL_HDRLEN).Find(unix.CTRL_ATTR_FAMILY_ID), binary.NativeEndian, &s.id)
		return err
	})
	if err != nil {
		return nil, err
	}
	library, err := ipvs.New()
	if err != nil {
		return nil, err
	}
	s.serverLister = library.(serverLister)
	return s, nil
}

// Destinations returns a slice that the next call overwrites. A virtual server that has gone has none.
func (s *socket) Destinations(v ipvs.Service) ([]ipvs.DestinationExtended, error) {
	service := make(nlsock.Attrs, 0, 48).
		Append(serviceFamily, binary.NativeEndian.AppendUint16(nil, uint16(v.Family))).
		Append(serviceProtocol, binary.NativeEndian.AppendUint16(nil, uint16(v.Protocol))).
		Append(serviceAddr, v.Address.AsSlice()).
		Append(servicePort, binary.BigEndian.AppendUint16(nil, v.Port))
	s.destinations = s.destinations[:0]
	request := nlsock.Attrs{cmdGetDest, genlVersion, 0, 0}.Append(attrService, service)
	err := s.conn.Dump(s.id, request, func(m nlsock.Message) error {
		d, err := decodeDestination(m.AttrsAfter(unix.GENL_HDRLEN).Find(attrDest))
		s.destinations = append(s.destinations, ipvs.DestinationExtended{Destination: d})
		return err
	})
	return s.destinations, err
}

func decodeDestination(attrs nlsock.Attrs) (d ipvs.Destination, _ error) {
	// Either family's address comes in 16 bytes.
	addr, family := attrs.Find(destAddr), attrs.Find(destFamily)
	if len(addr) != 16 || len(family) != 2 {
		return d, nlsock.ErrMalformed
	}
	if d.Address = addr.Addr(); binary.NativeEndian.Uint16(family) == unix.AF_INET {
		d.Address = netip.AddrFrom4([4]byte(addr))
	}
	d.Port, d.Weight = uint16(attrs.Find(destPort).Uint()), attrs.Find(destWeight).Native32()
	d.FwdMethod = ipvs.ForwardType(attrs.Find(destMethod).Native32())
	return d, nil
}
