package conntrack

import (
	"net/netip"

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

// entry is one connection. Its attributes are read in place, and last only as long as their message.
type entry struct {
	// Flow has no addresses unless the protocol has ports, and no Outcome until the entry has been dated.
	traffic.Flow
	family inet.Family

	status, protoInfo, timeout, id nfnl.Attrs
}

// decode reads a message without allocating. It reports false for one of a family that is not IP.
func (e *entry) decode(m nfnl.Message) (bool, error) {
	*e = entry{}
	switch m.Family {
	case unix.NFPROTO_IPV4:
		e.family = inet.IPv4
	case unix.NFPROTO_IPV6:
		e.family = inet.IPv6
	default:
		return false, nil
	}
	var original, reply tuple
	for typ, payload := range m.Attrs.All() {
		switch typ {
		case attrOriginal:
			original.decode(payload)
		case attrReply:
			reply.decode(payload)
		case attrStatus:
			e.status = payload
		case attrProtoInfo:
			e.protoInfo = payload
		case attrTimeout:
			e.timeout = payload
		case attrID:
			e.id = payload
		}
	}
	if len(original.protocol) != 1 {
		return false, nfnl.ErrMalformed
	}
	switch e.Protocol = inet.Protocol(original.protocol[0]); e.Protocol {
	case inet.TCP, inet.UDP, inet.SCTP:
	default:
		return true, nil
	}
	e.Client = original.src.Addr()
	e.To = netip.AddrPortFrom(original.dst.Addr(), uint16(original.dstPort.Uint()))
	e.Server = netip.AddrPortFrom(reply.src.Addr(), uint16(reply.srcPort.Uint()))
	if !e.family.Has(e.To.Addr()) || !e.family.Has(e.Server.Addr()) {
		return false, nfnl.ErrMalformed
	}
	return true, nil
}

// isTranslated goes by the addresses, since IPVS changes those without the status bit for DNAT.
func (e *entry) isTranslated() bool { return e.To != e.Server }

func (e *entry) has(status uint64) bool { return e.status.Uint()&status != 0 }

func (e *entry) tcpState() tcpState {
	return tcpState(e.protoInfo.Find(attrTCP).Find(attrTCPState).Uint())
}

// tuple is one direction of an entry.
type tuple struct{ src, dst, protocol, srcPort, dstPort nfnl.Attrs }

func (t *tuple) decode(attrs nfnl.Attrs) {
	for part, fields := range attrs.All() {
		for typ, payload := range fields.All() {
			switch {
			case part == attrIP && (typ == attrSrc4 || typ == attrSrc6):
				t.src = payload
			case part == attrIP && (typ == attrDst4 || typ == attrDst6):
				t.dst = payload
			case part == attrProto && typ == attrNumber:
				t.protocol = payload
			case part == attrProto && typ == attrSrcPort:
				t.srcPort = payload
			case part == attrProto && typ == attrDstPort:
				t.dstPort = payload
			}
		}
	}
}
