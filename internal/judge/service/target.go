package service

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"proxyhealth_exporter/internal/node/inet"
)

// Target is what a person asks about: a Service or an address, perhaps narrowed to a port and a protocol.
type Target struct {
	// Either Service or Addr is set.
	Service Name
	Addr    netip.Addr
	// At most one of Port and PortName is set.
	Port     uint16
	PortName string
	Protocol inet.Protocol
}

// ParseTarget reads namespace/name[:port] or address[:port][/protocol]. A Service's port may be given by name.
func ParseTarget(s string) (Target, error) {
	s = strings.TrimSpace(s)
	var t Target
	host, suffix, _ := strings.Cut(s, "/")
	t.Protocol, _ = inet.ParseProtocol(strings.ToUpper(suffix))
	if suffix == "" || t.Protocol != 0 {
		// Programs with dual-stack sockets log an IPv4 peer as ::ffff:10.96.0.1.
		if a, err := netip.ParseAddrPort(host); err == nil && a.Port() != 0 {
			t.Addr, t.Port = a.Addr().Unmap().WithZone(""), a.Port()
			return t, nil
		}
		if a, err := netip.ParseAddr(strings.Trim(host, "[]")); err == nil {
			t.Addr = a.Unmap().WithZone("")
			return t, nil
		}
	}

	name, port, hasPort := strings.Cut(s, ":")
	service, err := ParseName(name)
	if err != nil {
		return Target{}, fmt.Errorf(
			"%q is neither namespace/name[:port] nor an address such as 10.96.0.1:443 or [fd00::1]:443", s)
	}
	t = Target{Service: service}
	switch n, err := strconv.ParseUint(port, 10, 16); {
	case !hasPort:
	case err == nil && n > 0:
		t.Port = uint16(n)
	case isLabel(port) && strings.Trim(port, "0123456789-") != "":
		t.PortName = port
	default:
		return Target{}, fmt.Errorf("%q is neither a port's name nor a number from 1 to 65535", port)
	}
	return t, nil
}

// IsZero reports whether nothing is asked about.
func (t Target) IsZero() bool { return t == Target{} }

// Matches reports whether a frontend is among those asked about.
func (t Target) Matches(fe Frontend, o Owner) bool {
	return (t.Addr.IsValid() && t.Addr == fe.Addr || !t.Service.IsZero() && t.Service == o.Service) &&
		(t.Port == 0 || t.Port == fe.Port) && (t.PortName == "" || t.PortName == o.PortName) &&
		(t.Protocol == 0 || t.Protocol == fe.Protocol)
}

func (t Target) String() string {
	text := t.Service.String()
	switch {
	case t.Addr.IsValid() && t.Port != 0:
		text = netip.AddrPortFrom(t.Addr, t.Port).String()
	case t.Addr.IsValid():
		text = t.Addr.String()
	case t.Port != 0:
		text += ":" + strconv.Itoa(int(t.Port))
	case t.PortName != "":
		text += ":" + t.PortName
	}
	if t.Protocol != 0 {
		text += "/" + t.Protocol.String()
	}
	return text
}

// Client is where a connection comes from: an origin, or an address, from which the origin follows.
type Client struct {
	Origin Origin
	Addr   netip.Addr
}

// ParseClient reads outside, pod, node or an address. An address may keep the port that a log shows with it.
func ParseClient(s string) (Client, error) {
	if origin, ok := map[string]Origin{"outside": FromOutside, "pod": FromPod, "node": FromNode}[s]; ok {
		return Client{Origin: origin}, nil
	}
	if t, err := ParseTarget(s); err == nil && t.Addr.IsValid() {
		return Client{Addr: t.Addr}, nil
	}
	return Client{}, fmt.Errorf("%q is none of outside, pod, node or an address", s)
}
