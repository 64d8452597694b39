package conntrack

import (
	"encoding/binary"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/judge/traffic"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/read/kernel/nfnl"
)

// From linux/netfilter/nfnetlink_conntrack.h.
const (
	attrOriginal, attrReply, attrStatus = 1, 2, 3  // in an entry
	attrProtoInfo, attrTimeout, attrID  = 4, 7, 12 // likewise
	attrIP, attrProto                   = 1, 2     // in a tuple

	attrSrc4, attrDst4, attrSrc6, attrDst6 = 1, 2, 3, 4 // in attrIP
	attrNumber, attrSrcPort, attrDstPort   = 1, 2, 3    // in attrProto
	attrTCP, attrTCPState                  = 1, 1       // in attrProtoInfo, and in that
)

// entry is one connection.
type entry struct {
	// Flow has no addresses unless the protocol has ports, and no Outcome until the entry has been dated.
	traffic.Flow
	family inet.Family
	// state is zero unless the protocol is TCP.
	state      tcpState
	status, id uint32
	// left is what remains on its timer.
	left time.Duration
}

// decode reads a message without allocating. It reports false for one of a family that is not IP.
// It runs a million times a pass, so it visits each attribute once, and without an iterator's calls.
func (e *entry) decode(m nfnl.Message) (bool, error) {
	switch *e = (entry{}); m.Family {
	case unix.NFPROTO_IPV4:
		e.family = inet.IPv4
	case unix.NFPROTO_IPV6:
		e.family = inet.IPv6
	default:
		return false, nil
	}
	var original, reply tuple
	for typ, payload, rest, ok := m.Attrs.Next(); ok; typ, payload, rest, ok = rest.Next() {
		switch typ {
		case attrOriginal:
			original.decode(payload)
		case attrReply:
			reply.decode(payload)
		case attrStatus:
			e.status = uint32(payload.Uint())
		case attrProtoInfo:
			e.state = tcpState(payload.Find(attrTCP).Find(attrTCPState).Uint())
		case attrTimeout:
			e.left = time.Duration(uint32(payload.Uint())) * time.Second
		case attrID:
			e.id = uint32(payload.Uint())
		}
	}
	switch e.Protocol = original.protocol; {
	case !original.hasProtocol:
		return false, nfnl.ErrMalformed
	case e.Protocol != inet.TCP && e.Protocol != inet.UDP && e.Protocol != inet.SCTP:
		return true, nil
	case !e.family.Has(original.dst) || !e.family.Has(reply.src):
		return false, nfnl.ErrMalformed
	}
	e.Client = original.src
	e.To, e.Server = netip.AddrPortFrom(original.dst, original.dstPort), netip.AddrPortFrom(reply.src, reply.srcPort)
	return true, nil
}

// isTranslated goes by the addresses, since IPVS changes those without the status bit for DNAT.
func (e *entry) isTranslated() bool { return e.To != e.Server }

func (e *entry) has(status uint32) bool { return e.status&status != 0 }

// tuple is one direction of an entry.
type tuple struct {
	src, dst         netip.Addr
	srcPort, dstPort uint16
	protocol         inet.Protocol
	hasProtocol      bool
}

func (t *tuple) decode(attrs nfnl.Attrs) {
	for part, fields, parts, ok := attrs.Next(); ok; part, fields, parts, ok = parts.Next() {
		for typ, payload, rest, ok := fields.Next(); ok; typ, payload, rest, ok = rest.Next() {
			switch {
			case part == attrIP && (typ == attrSrc4 || typ == attrSrc6):
				t.src = payload.Addr()
			case part == attrIP && (typ == attrDst4 || typ == attrDst6):
				t.dst = payload.Addr()
			case part != attrProto:
			case typ == attrNumber && len(payload) == 1:
				t.protocol, t.hasProtocol = inet.Protocol(payload[0]), true
			case typ == attrSrcPort && len(payload) == 2:
				t.srcPort = binary.BigEndian.Uint16(payload)
			case typ == attrDstPort && len(payload) == 2:
				t.dstPort = binary.BigEndian.Uint16(payload)
			}
		}
	}
}
