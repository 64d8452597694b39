package nft

import (
	"fmt"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kernel/nfnl"
	"proxyhealth_exporter/internal/read/xtables"
)

// header is a protocol's header, as far as the rule has established which it is.
type header uint8

const (
	headerUnknown header = iota
	headerEthernet
	headerIPv4
	headerIPv6
	headerPorts // of any transport protocol, as nft's "th"
	headerTCP
	headerICMP
)

// place is an offset in a header.
type place struct {
	header header
	offset uint32
}

func (d *decoder) headerAt(base expr.PayloadBase) header {
	switch {
	case base == expr.PayloadBaseLLHeader:
		return headerEthernet
	case base == expr.PayloadBaseNetworkHeader && d.familyKnown:
		return inet.PerFamily[header]{headerIPv4, headerIPv6}[d.Family]
	case base != expr.PayloadBaseTransportHeader:
		return headerUnknown
	case d.protocol == inet.TCP:
		return headerTCP
	case d.protocol == unix.IPPROTO_ICMP || d.protocol == unix.IPPROTO_ICMPV6:
		return headerICMP
	}
	return headerPorts
}

// fieldAt returns the field that starts at a place, or FieldUnknown.
func (d *decoder) fieldAt(p place) ruleset.Field {
	switch p {
	case place{headerIPv4, 2}:
		return ruleset.FieldLength
	case place{headerIPv4, 8}, place{headerIPv6, 7}:
		return ruleset.FieldHopLimit
	case place{headerIPv4, 9}, place{headerIPv6, 6}:
		return ruleset.FieldProtocol
	case place{headerIPv4, 12}, place{headerIPv6, 8}:
		return ruleset.FieldSrc
	case place{headerIPv4, 16}, place{headerIPv6, 24}:
		return ruleset.FieldDst
	case place{headerPorts, 0}, place{headerTCP, 0}:
		return ruleset.FieldSrcPort
	case place{headerPorts, 2}, place{headerTCP, 2}:
		return ruleset.FieldPort
	case place{headerTCP, 13}:
		return ruleset.FieldTCPFlags
	case place{headerICMP, 0}:
		return ruleset.FieldICMPType
	case place{headerICMP, 1}:
		return ruleset.FieldICMPCode
	case place{headerEthernet, 12}:
		if d.layer == ruleset.LayerBridge { // elsewhere a packet may have no such header
			return ruleset.FieldEtherType
		}
	}
	return ruleset.FieldUnknown
}

// firstField returns the field with which some bytes of a header start, unless they hold only part of a number.
func (d *decoder) firstField(p place, size int) (v value, ok bool) {
	v = d.fieldOf(d.fieldAt(p))
	if v.field.IsAddress() {
		v.size = min(v.size, size)
	}
	return v, v.field != ruleset.FieldUnknown && v.size <= size
}

func (d *decoder) payload(e *expr.Payload) {
	const plainIPv4 = 0x45 // the version, and the length of a header without options
	at := place{d.headerAt(e.Base), e.Offset}
	size := int(min(e.Len, 64))
	if e.OperationType == expr.PayloadWrite {
		if !d.harmlessWrite(at, size, d.regs.load(e.SourceRegister)) {
			d.Act(ruleset.Opaque{What: "a packet rewrite"})
		}
		return
	}
	v, ok := d.firstField(at, size)
	switch {
	case ok && v.size == size:
	case ok:
		v = value{kind: kindFields, from: at, size: size}
	case at == place{headerIPv4, 0} && size == 1:
		v = constantOf([]byte{plainIPv4})
	case at == place{headerIPv4, 6} && size == 2:
		d.unknown = "ip frag-off"
		v = value{kind: kindFragment, size: size}
	default:
		v = d.unknownOf(payloadName(at, e), size)
	}
	d.regs.store(e.DestRegister, v)
}

// payloadName words a part of a packet as nft does.
func payloadName(at place, e *expr.Payload) string {
	names := map[place]string{
		{headerEthernet, 0}: "ether daddr", {headerEthernet, 6}: "ether saddr", {headerEthernet, 12}: "ether type",
		{headerEthernet, 14}: "vlan id", {headerIPv4, 1}: "ip dscp", {headerIPv4, 4}: "ip id",
		{headerIPv6, 0}: "ip6 dscp", {headerIPv6, 4}: "ip6 length", {headerTCP, 14}: "tcp window",
	}
	if name, ok := names[at]; ok {
		return name
	}
	return fmt.Sprintf("@%s,%d,%d", [...]string{"ll", "nh", "th", "ih"}[min(e.Base, 3)], 8*e.Offset, 8*e.Len)
}

// harmlessWrite reports whether a write leaves a packet's fate alone. nft widens a write to whole 16-bit words.
func (d *decoder) harmlessWrite(at place, size int, v value) bool {
	switch at {
	case place{headerIPv4, 0}, place{headerIPv4, 4}, place{headerIPv4, 10}, place{headerTCP, 16}: // dscp, id, checksums
		return size <= 2
	case place{headerPorts, 6}:
		return size == 2 && d.protocol == inet.UDP
	case place{headerIPv4, 1}:
		return size == 1
	case place{headerIPv6, 0}, place{headerIPv6, 1}: // dscp and the flow label
		return int(at.offset)+size <= 4
	case place{headerIPv4, 8}, place{headerIPv6, 7}:
		if v.kind == kindConstant {
			return size == 1 && v.size == 1 && xtables.SparesPacket(v.data[0])
		}
		keepsProtocol := v.kind == kindFields && size == 2 && string(v.mask) == "\x00\xff" && v.xor[1] == 0
		return keepsProtocol && xtables.SparesPacket(v.xor[0])
	}
	return false
}

// option reads an expression on an IPv6 extension header, or on an option of IPv4 or TCP.
// See https://github.com/torvalds/linux/blob/v6.1/net/netfilter/nft_exthdr.c.
func (d *decoder) option(data nfnl.Attrs) {
	const opIPv4 = 2 // NFT_EXTHDR_OP_IPV4
	if data.Find(unix.NFTA_EXTHDR_DREG) == nil {
		return // it sets or strips a TCP option
	}
	op := data.Find(unix.NFTA_EXTHDR_OP).Uint()
	size := int(min(data.Find(unix.NFTA_EXTHDR_LEN).Uint(), 64))
	presence := data.Find(unix.NFTA_EXTHDR_FLAGS).Uint()&unix.NFT_EXTHDR_F_PRESENT != 0
	isMSS := op == unix.NFT_EXTHDR_OP_TCPOPT && data.Find(unix.NFTA_EXTHDR_TYPE).Uint() == xtables.OptionMSS
	var v value
	switch {
	case op == unix.NFT_EXTHDR_OP_IPV6 || op == opIPv4:
		d.Always(presence)
		v = constantOf(make([]byte, size))
	case isMSS && presence:
		v = value{kind: kindPresence, size: size, source: xtables.Has(ruleset.FieldMSS)}
	case isMSS && size == 2 && data.Find(unix.NFTA_EXTHDR_OFFSET).Uint() == 2:
		v = d.fieldOf(ruleset.FieldMSS)
	case op == unix.NFT_EXTHDR_OP_TCPOPT:
		v = d.unknownOf("tcp option", size)
	default:
		v = d.unknownOf("sctp chunk or dccp option", size)
	}
	d.regs.store(register(data, unix.NFTA_EXTHDR_DREG), v)
}
