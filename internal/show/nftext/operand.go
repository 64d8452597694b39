package nftext

import (
	"fmt"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/read/kernel/nfnl"
)

// operand is what a register holds: a field of the packet, or a constant.
type operand struct {
	// name is nft's, such as "ip daddr". It is empty for a constant.
	name string
	kind kind
	size int
	// constant is the value of a constant.
	constant []byte
	// payload is set for a field of a header.
	payload *expr.Payload
	// mask and xor are set once a bitwise expression has been applied.
	mask, xor []byte
	// mapping is set for the result of a map. It words the lookup once its user knows what the values mean.
	mapping func(values ...operand) string
}

// registers holds operands by the number of their first 32-bit word.
type registers map[uint32]operand

// word numbers a register. The four old 128-bit registers overlay the sixteen 32-bit ones.
func word(register uint32) uint32 {
	if register >= unix.NFT_REG32_00 {
		return register - unix.NFT_REG32_00
	}
	return (register - 1) * 4
}

func padded(size int) int { return (size + 3) &^ 3 }

func (r registers) store(register uint32, o operand) {
	for i := range uint32(min(padded(o.size)/4, 16)) {
		delete(r, word(register)+i)
	}
	r[word(register)] = o
}

func (l *line) operand(register uint32) operand { return l.operandAt(word(register)) }

func (l *line) operandAt(word uint32) operand {
	o, ok := l.registers[word]
	if !ok {
		return operand{name: l.unknown("a value"), size: 4}
	}
	return o
}

// load runs an expression that only fills a register, and reports whether it was one.
func (l *line) load(name string, data nfnl.Attrs) bool {
	store := func(register uint32, o operand) bool {
		if o.size > 0 && o.size <= 64 {
			l.registers.store(register, o)
			return true
		}
		return false
	}
	switch name {
	case "payload":
		return with(data, func(e *expr.Payload) bool {
			return e.OperationType == expr.PayloadLoad && store(e.DestRegister, l.header(e))
		})
	case "meta":
		return with(data, func(e *expr.Meta) bool {
			return !e.SourceRegister && store(e.Register, meta(uint32(e.Key)))
		})
	case "ct": // the library fails on a direction
		register := data.Find(unix.NFTA_CT_DREG)
		return register != nil && store(uint32(register.Uint()), conntrack(data))
	case "fib":
		return with(data, func(e *expr.Fib) bool { return store(e.Register, fib(e)) })
	case "numgen":
		return with(data, func(e *expr.Numgen) bool { return store(e.Register, numgen(e)) })
	case "immediate":
		value := data.Find(unix.NFTA_IMMEDIATE_DATA).Find(unix.NFTA_DATA_VALUE)
		return store(uint32(data.Find(unix.NFTA_IMMEDIATE_DREG).Uint()), operand{constant: value, size: len(value)})
	case "byteorder": // nft asks for it before a lookup among ranges, even for a single byte
		o := l.registers[word(uint32(data.Find(unix.NFTA_BYTEORDER_SREG).Uint()))]
		return o.size == 1 && store(uint32(data.Find(unix.NFTA_BYTEORDER_DREG).Uint()), o)
	case "bitwise":
		return with(data, func(e *expr.Bitwise) bool {
			o := l.operand(e.SourceRegister)
			// A shift, and an operation on two registers, come without a mask.
			if o.mask != nil || o.name == "" || len(e.Mask) < o.size || len(e.Xor) != len(e.Mask) {
				return false
			}
			o.mask, o.xor = e.Mask[:o.size], e.Xor[:o.size]
			return store(e.DestRegister, o)
		})
	}
	return false
}

// headerField is a field of a protocol's header.
type headerField struct {
	offset, size uint32
	name         string
	kind         kind
}

// headerOf names the header at a base, and lists its usual fields.
func (l *line) headerOf(base expr.PayloadBase) (string, []headerField) {
	ports := []headerField{{0, 2, "sport", number}, {2, 2, "dport", number}}
	switch {
	case base == expr.PayloadBaseNetworkHeader && l.layer3 == unix.NFPROTO_IPV4:
		return "ip", []headerField{
			{8, 1, "ttl", number}, {9, 1, "protocol", protocol}, {12, 4, "saddr", address}, {16, 4, "daddr", address},
		}
	case base == expr.PayloadBaseNetworkHeader && l.layer3 == unix.NFPROTO_IPV6:
		return "ip6", []headerField{
			{6, 1, "nexthdr", protocol}, {7, 1, "hoplimit", number}, {8, 16, "saddr", address},
			{24, 16, "daddr", address},
		}
	case base != expr.PayloadBaseTransportHeader:
		return "", nil
	}
	switch l.layer4 {
	case unix.IPPROTO_TCP:
		return "tcp", append(ports, headerField{13, 1, "flags", tcpFlags})
	case unix.IPPROTO_UDP, unix.IPPROTO_SCTP:
		return protocolName(l.layer4), ports
	case unix.IPPROTO_ICMP:
		return "icmp", []headerField{{0, 1, "type", icmpType}}
	case unix.IPPROTO_ICMPV6:
		return "icmpv6", []headerField{{0, 1, "type", icmpv6Type}}
	}
	return "th", ports
}

func (l *line) header(e *expr.Payload) operand {
	o := operand{size: int(e.Len), payload: e}
	header, fields := l.headerOf(e.Base)
	for _, f := range fields {
		// A prefix of whole bytes is tested by loading only those.
		if f.offset == e.Offset && (f.size == e.Len || f.kind == address && e.Len < f.size) {
			o.name, o.kind = header+" "+f.name, f.kind
			return o
		}
	}
	o.name = fmt.Sprintf("@%s,%d,%d", pick(int(e.Base), "ll", "nh", "th", "ih"), e.Offset*8, e.Len*8)
	return o
}

// split undoes the merging of tests of neighbouring fields, such as both ports, into one comparison.
func (l *line) split(o operand, data []byte) (parts []operand, values [][]byte) {
	if o.payload != nil && o.kind == raw && o.mask == nil && len(data) == o.size {
		_, fields := l.headerOf(o.payload.Base)
		at, rest := o.payload.Offset, data
		for _, f := range fields {
			if f.offset == at && int(f.size) <= len(rest) {
				parts = append(parts, l.header(&expr.Payload{Base: o.payload.Base, Offset: at, Len: f.size}))
				values, rest, at = append(values, rest[:f.size]), rest[f.size:], at+f.size
			}
		}
		if len(rest) == 0 {
			return parts, values
		}
	}
	return []operand{o}, [][]byte{data}
}

// meta returns a key's operand, whose size is zero if the key is unknown.
func meta(key uint32) operand {
	return map[uint32]operand{
		unix.NFT_META_LEN:      {name: "meta length", kind: hostNumber, size: 4},
		unix.NFT_META_MARK:     {name: "meta mark", kind: mark, size: 4},
		unix.NFT_META_IIF:      {name: "iif", kind: interfaceIndex, size: 4},
		unix.NFT_META_OIF:      {name: "oif", kind: interfaceIndex, size: 4},
		unix.NFT_META_IIFNAME:  {name: "iifname", kind: interfaceName, size: unix.IFNAMSIZ},
		unix.NFT_META_OIFNAME:  {name: "oifname", kind: interfaceName, size: unix.IFNAMSIZ},
		unix.NFT_META_SKUID:    {name: "meta skuid", kind: hostNumber, size: 4},
		unix.NFT_META_SKGID:    {name: "meta skgid", kind: hostNumber, size: 4},
		unix.NFT_META_NFTRACE:  {name: "meta nftrace", kind: number, size: 1},
		unix.NFT_META_NFPROTO:  {name: "meta nfproto", kind: family, size: 1},
		unix.NFT_META_PROTOCOL: {name: "meta protocol", kind: etherType, size: 2},
		unix.NFT_META_L4PROTO:  {name: "meta l4proto", kind: protocol, size: 1},
		unix.NFT_META_PKTTYPE:  {name: "meta pkttype", kind: packetType, size: 1},
	}[key]
}

func conntrack(data nfnl.Attrs) operand {
	const sourceIP, destinationIP, sourceIP6, destinationIP6 = 19, 20, 21, 22 // NFT_CT_SRC_IP and so on
	o := map[uint64]operand{
		unix.NFT_CT_STATE:     {name: "state", kind: connectionState, size: 4},
		unix.NFT_CT_DIRECTION: {name: "direction", kind: direction, size: 1},
		unix.NFT_CT_STATUS:    {name: "status", kind: connectionStatus, size: 4},
		unix.NFT_CT_MARK:      {name: "mark", kind: mark, size: 4},
		unix.NFT_CT_PROTO_SRC: {name: "proto-src", kind: number, size: 2},
		unix.NFT_CT_PROTO_DST: {name: "proto-dst", kind: number, size: 2},
		sourceIP:              {name: "ip saddr", kind: address, size: 4},
		destinationIP:         {name: "ip daddr", kind: address, size: 4},
		sourceIP6:             {name: "ip6 saddr", kind: address, size: 16},
		destinationIP6:        {name: "ip6 daddr", kind: address, size: 16},
	}[data.Find(unix.NFTA_CT_KEY).Uint()]
	side := data.Find(unix.NFTA_CT_DIRECTION)
	o.name = join("ct", when(side != nil, pick(int(side.Uint()), "original", "reply")), o.name)
	return o
}

func fib(e *expr.Fib) operand {
	key := join(when(e.FlagSADDR, ". saddr"), when(e.FlagDADDR, ". daddr"), when(e.FlagMARK, ". mark"),
		when(e.FlagIIF, ". iif"), when(e.FlagOIF, ". oif"))
	switch name := "fib" + key[min(1, len(key)):]; {
	case e.ResultADDRTYPE:
		return operand{name: name + " type", kind: addressType, size: 4}
	case e.ResultOIF && e.FlagPRESENT:
		return operand{name: name + " oif", kind: presence, size: 4}
	case e.ResultOIF:
		return operand{name: name + " oif", kind: interfaceIndex, size: 4}
	}
	return operand{}
}

func numgen(e *expr.Numgen) operand {
	name := fmt.Sprintf("numgen %s mod %d", pick(int(e.Type), "inc", "random"), e.Modulus)
	return operand{name: join(name, when(e.Offset != 0, fmt.Sprint("offset ", e.Offset))), kind: hostNumber, size: 4}
}
