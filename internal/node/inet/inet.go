// Package inet names the IP families and transport protocols.
//
// IPv4 and IPv6 can fail apart, so nearly everything is kept once for each, in a [PerFamily]:
//
//	var wrong inet.PerFamily[int]
//	wrong[inet.FamilyOf(addr)]++
package inet

import (
	"fmt"
	"net/netip"
	"strings"
)

// Family is an IP family. Its values index a [PerFamily].
type Family uint8

// The two families.
const (
	IPv4 Family = iota
	IPv6
)

// PerFamily holds one value for each family.
type PerFamily[T any] [2]T

// Families returns both families in display order.
func Families() [2]Family { return [2]Family{IPv4, IPv6} }

// FamilyOf returns the family of a valid address.
func FamilyOf(a netip.Addr) Family {
	if a.Is4() {
		return IPv4
	}
	return IPv6
}

// ParseFamily reads the spelling that Kubernetes uses, in any case.
func ParseFamily(s string) (Family, bool) {
	for _, f := range Families() {
		if strings.EqualFold(s, f.String()) {
			return f, true
		}
	}
	return 0, false
}

func (f Family) String() string {
	if f == IPv4 {
		return "IPv4"
	}
	return "IPv6"
}

// MarshalText lets a Family be a JSON value or key.
func (f Family) MarshalText() ([]byte, error) { return []byte(f.String()), nil }

// Other returns the opposite family.
func (f Family) Other() Family { return 1 - f }

// Has reports whether a is a valid address of this family.
func (f Family) Has(a netip.Addr) bool { return a.IsValid() && FamilyOf(a) == f }

// First returns the family's lowest address.
func (f Family) First() netip.Addr {
	if f == IPv4 {
		return netip.IPv4Unspecified()
	}
	return netip.IPv6Unspecified()
}

// Localhost returns 127.0.0.1.
func Localhost() netip.Addr { return netip.AddrFrom4([4]byte{127, 0, 0, 1}) }

// Protocol is an IP protocol number.
type Protocol uint8

// The protocols that a Service can use.
const (
	TCP  Protocol = 6
	UDP  Protocol = 17
	SCTP Protocol = 132
)

// ParseProtocol reads the name of a Service protocol, in any case.
func ParseProtocol(s string) (Protocol, bool) {
	for _, p := range [...]Protocol{TCP, UDP, SCTP} {
		if strings.EqualFold(s, p.String()) {
			return p, true
		}
	}
	return 0, false
}

func (p Protocol) String() string {
	switch p {
	case TCP:
		return "TCP"
	case UDP:
		return "UDP"
	case SCTP:
		return "SCTP"
	}
	return fmt.Sprintf("protocol %d", uint8(p))
}
