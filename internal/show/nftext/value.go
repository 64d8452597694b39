package nftext

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"fmt"
	"math/big"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// kind says how an operand's values are printed.
type kind uint8

const (
	raw kind = iota
	number
	address
	protocol
	family
	etherType
	tcpFlags
	icmpType
	icmpv6Type
	packetType
	direction
	interfaceName

	// From here on the kernel keeps values in the host's byte order.
	hostNumber
	mark
	interfaceIndex
	connectionState
	connectionStatus
	addressType
	presence
)

// integer reads a value as a number. Numbers also give the order in which nft lists a set.
func (k kind) integer(b []byte) *big.Int {
	if k >= hostNumber && len(b) == 4 {
		return big.NewInt(int64(binary.NativeEndian.Uint32(b)))
	}
	return new(big.Int).SetBytes(b)
}

// flagNames lists the names of a kind's bits, from the lowest. It is empty for a kind that is not made of flags.
func (k kind) flagNames() []string {
	switch k {
	case tcpFlags:
		return strings.Fields("fin syn rst psh ack urg ecn cwr")
	case connectionState:
		return []string{"invalid", "established", "related", "new", "", "", "untracked"}
	case connectionStatus:
		return []string{"expected", "seen-reply", "assured", "confirmed", "snat", "dnat", "", "", "", "dying"}
	default:
		return nil
	}
}

// value prints a constant of a kind as nft does.
func (l *line) value(k kind, b []byte) string {
	n := k.integer(b)
	small := int(n.Int64())
	switch k {
	case number, hostNumber:
		return n.String()
	case mark:
		return fmt.Sprintf("0x%08x", n)
	case address:
		if a, ok := netip.AddrFromSlice(b); ok {
			return a.String()
		}
	case protocol:
		return protocolName(uint8(small))
	case family:
		return cmp.Or(map[int]string{unix.NFPROTO_IPV4: "ipv4", unix.NFPROTO_IPV6: "ipv6"}[small], n.String())
	case etherType:
		names := map[int]string{unix.ETH_P_IP: "ip", unix.ETH_P_IPV6: "ip6", unix.ETH_P_ARP: "arp"}
		return cmp.Or(names[small], fmt.Sprintf("0x%04x", n))
	case tcpFlags, connectionState, connectionStatus:
		return flags(uint64(small), ",", k.flagNames()...)
	case icmpType:
		return pick(small, "echo-reply", "", "", "destination-unreachable", "source-quench", "redirect", "", "",
			"echo-request", "router-advertisement", "router-solicitation", "time-exceeded", "parameter-problem",
			"timestamp-request", "timestamp-reply")
	case icmpv6Type:
		return icmpv6Name(small)
	case packetType:
		return pick(small, "host", "broadcast", "multicast", "other")
	case direction:
		return pick(small, "original", "reply")
	case addressType:
		return pick(small, "unspec", "unicast", "local", "broadcast", "anycast", "multicast", "blackhole",
			"unreachable",
			"prohibit")
	case presence:
		return pick(small, "missing", "exists")
	case interfaceIndex:
		if name := nameOf(l.Interface, small); name != "" {
			return `"` + name + `"`
		}
		return n.String()
	case interfaceName:
		return `"` + interfacePattern(b, "*") + `"`
	case raw:
	}
	return fmt.Sprintf("0x%x", n)
}

// interfacePattern prints an interface's name. Without its terminator it is a prefix.
func interfacePattern(b []byte, wildcard string) string {
	name, _, exact := bytes.Cut(b, []byte{0})
	return string(name) + when(!exact, wildcard)
}

// pick returns the name for a number, or the number.
func pick(i int, names ...string) string {
	if i >= 0 && i < len(names) && names[i] != "" {
		return names[i]
	}
	return strconv.Itoa(i)
}

// flags names the bits that are set, given their names from the lowest.
func flags(bits uint64, separator string, names ...string) string {
	var set []string
	for i, name := range names {
		if name != "" && bits&(1<<i) != 0 {
			set, bits = append(set, name), bits&^(1<<i)
		}
	}
	if bits != 0 || len(set) == 0 {
		set = append(set, fmt.Sprintf("%#x", bits))
	}
	return strings.Join(set, separator)
}

// protocolName follows /etc/protocols.
func protocolName(p uint8) string {
	return cmp.Or(map[uint8]string{
		1: "icmp", 2: "igmp", 4: "ipencap", 6: "tcp", 17: "udp", 41: "ipv6", 47: "gre", 50: "esp", 51: "ah",
		58: "ipv6-icmp", 112: "vrrp", 132: "sctp", 136: "udplite",
	}[p], strconv.Itoa(int(p)))
}

func icmpv6Name(t int) string {
	informational := []string{
		"echo-request", "echo-reply", "mld-listener-query", "mld-listener-report", "mld-listener-done",
		"nd-router-solicit", "nd-router-advert", "nd-neighbor-solicit", "nd-neighbor-advert", "nd-redirect",
	}
	if t >= 128 && t-128 < len(informational) {
		return informational[t-128]
	}
	return pick(t, "", "destination-unreachable", "packet-too-big", "time-exceeded", "parameter-problem")
}

// prefix returns the addresses that a comparison of o with data selects, if they are a prefix.
func prefix(o operand, data []byte) (netip.Prefix, bool) {
	full := make([]byte, net.IPv4len)
	if strings.Contains(o.name, "ip6 ") {
		full = make([]byte, net.IPv6len)
	}
	bits, size := 8*len(data), 8*len(data)
	if o.mask != nil {
		bits, size = net.IPMask(o.mask).Size()
	}
	copy(full, data)
	a, _ := netip.AddrFromSlice(full)
	p := netip.PrefixFrom(a, bits)
	return p, o.kind == address && size > 0 && isZero(o.xor) && p.IsValid() && p == p.Masked()
}

func isZero(b []byte) bool { return !slices.ContainsFunc(b, func(c byte) bool { return c != 0 }) }
