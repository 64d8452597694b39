package ipset

import (
	"net/netip"
	"slices"
	"strings"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kernel/nfnl"
)

// From linux/netfilter/ipset/ip_set.h.
const (
	// In a set's header.
	attrBitmask, attrNetmask = 12, 20

	// In a member.
	attrIP, attrBits, attrPort, attrProtocol, attrFlags = 1, 3, 4, 7, 8
	attrSet, attrIP2, attrBits2, attrInterface          = 18, 20, 21, 23

	flagPhysdev, flagNoMatch, flagWildcard = 1 << 1, 1 << 2, 1 << 7
)

// decoder puts a set together from the messages that list it.
type decoder struct {
	set *ruleset.IPSet
	// netmask is nil unless the set cuts every address to one length.
	netmask       *uint8
	inexpressible bool
}

// add takes in one message. Only the first of a set has its type, index and header.
func (d *decoder) add(message nfnl.Attrs) {
	if typ := message.Find(attrType); typ != nil {
		d.begin(string(typ.Text()), message.Find(attrHeader))
	}
	if index := message.Find(attrIndex); index != nil {
		d.set.Index = new(uint16(index.Uint()))
	}
	for _, a := range message.Find(attrMembers).All() {
		if a.Find(attrFlags).Uint()&(flagPhysdev|flagWildcard) != 0 {
			d.inexpressible = true
		}
		if d.inexpressible {
			return
		}
		d.set.Members = append(d.set.Members, d.member(a))
	}
}

func (d *decoder) begin(typ string, header nfnl.Attrs) {
	d.set.Type = typ
	if bits := header.Find(attrNetmask); bits != nil {
		d.netmask = new(uint8(bits.Uint()))
	}
	_, dimensions, _ := strings.Cut(typ, ":")
	foreign := slices.ContainsFunc(strings.Split(dimensions, ","), func(dimension string) bool {
		return !slices.Contains([]string{"ip", "net", "port", "iface", "set"}, dimension)
	})
	// A netmask on networks cuts the packet's addresses before their prefixes are tried.
	maskedTwice := d.netmask != nil && strings.Contains(dimensions, "net")
	d.inexpressible = foreign || maskedTwice || header.Find(attrBitmask) != nil
}

func (d *decoder) member(a nfnl.Attrs) ruleset.IPSetMember {
	m := ruleset.IPSetMember{
		Addr: address(a.Find(attrIP)), Bits: d.netmask,
		Protocol: inet.Protocol(a.Find(attrProtocol).Uint()), Port: uint16(a.Find(attrPort).Uint()),
		Interface: string(a.Find(attrInterface).Text()), Set: string(a.Find(attrSet).Text()),
		Except: a.Find(attrFlags).Uint()&flagNoMatch != 0,
	}
	if bits := a.Find(attrBits); bits != nil && int(bits.Uint()) < m.Addr.BitLen() {
		m.Bits = new(uint8(bits.Uint()))
	}
	if second := address(a.Find(attrIP2)); second.IsValid() {
		m.Second = netip.PrefixFrom(second, second.BitLen())
		if bits := a.Find(attrBits2); bits != nil {
			m.Second = netip.PrefixFrom(second, int(bits.Uint()))
		}
	}
	return m
}

// address unwraps an attribute that holds one address of either family.
func address(a nfnl.Attrs) netip.Addr {
	for _, payload := range a.All() {
		return payload.Addr()
	}
	return netip.Addr{}
}
