// Package host reads the node's addresses, routes and forwarding settings.
package host

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/kernel/nfnl"
)

// IPVSDevice is where kube-proxy's IPVS mode binds Service addresses.
const IPVSDevice = "kube-ipvs0"

// interfaceIndex returns 0 for an interface that doesn't exist. Unlike package
// net it does not list every interface, and a node has one for each pod.
func interfaceIndex(name string) uint32 {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0
	}
	defer func() { _ = unix.Close(fd) }()
	req, err := unix.NewIfreq(name)
	// Asking for an unknown name would make the kernel run modprobe.
	if err != nil || !HasInterface(name) || unix.IoctlIfreq(fd, unix.SIOCGIFINDEX, req) != nil {
		return 0
	}
	return req.Uint32()
}

// HasInterface reports whether a network interface exists.
func HasInterface(name string) bool {
	_, err := os.Stat("/proc/sys/net/ipv4/conf/" + name)
	return err == nil
}

// Addresses returns, sorted, the node's own addresses and those bound to
// [IPVSDevice]. Loopback and link-local addresses are left out.
func Addresses() (own, bound []netip.Addr, err error) {
	conn, err := netlink.Dial(unix.NETLINK_ROUTE, &netlink.Config{MessageBufferSize: 32 << 10})
	if err != nil {
		return nil, nil, fmt.Errorf("list addresses: %w", err)
	}
	defer func() { _ = conn.Close() }()
	messages, err := conn.Execute(netlink.Message{
		Header: netlink.Header{Type: unix.RTM_GETADDR, Flags: netlink.Request | netlink.Dump},
		Data:   make([]byte, unix.SizeofIfAddrmsg),
	})
	if err != nil {
		return nil, nil, fmt.Errorf("list addresses: %w", err)
	}
	device := interfaceIndex(IPVSDevice)
	for _, m := range messages {
		if len(m.Data) < unix.SizeofIfAddrmsg {
			continue
		}
		attrs := nfnl.Attrs(m.Data[unix.SizeofIfAddrmsg:])
		raw := attrs.Find(unix.IFA_LOCAL)
		if raw == nil {
			raw = attrs.Find(unix.IFA_ADDRESS)
		}
		switch addr, _ := netip.AddrFromSlice(raw); {
		case !addr.IsValid():
		case binary.NativeEndian.Uint32(m.Data[4:]) == device:
			bound = append(bound, addr)
		case addr.IsGlobalUnicast():
			own = append(own, addr)
		}
	}
	slices.SortFunc(own, netip.Addr.Compare)
	slices.SortFunc(bound, netip.Addr.Compare)
	return slices.Compact(own), bound, nil
}

// Unroutable reports whether the node has no route to an address. Connecting a
// UDP socket looks the route up and sends nothing.
func Unroutable(addr netip.Addr) bool {
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(addr, 9)))
	if err == nil {
		_ = conn.Close()
	}
	return errors.Is(err, unix.ENETUNREACH) || errors.Is(err, unix.EHOSTUNREACH) ||
		errors.Is(err, unix.EADDRNOTAVAIL) || errors.Is(err, unix.EAFNOSUPPORT)
}

// ForwardingOff reports whether forwarding is known to be off for a family.
func ForwardingOff(f inet.Family) bool {
	path := "/proc/sys/net/ipv4/ip_forward"
	if f == inet.IPv6 {
		path = "/proc/sys/net/ipv6/conf/all/forwarding"
	}
	text, err := os.ReadFile(path)
	return err == nil && strings.TrimSpace(string(text)) == "0"
}

// Disabled reports whether the kernel was built or booted without a family.
func Disabled(f inet.Family) bool {
	_, err := os.Stat("/proc/net/if_inet6")
	return f == inet.IPv6 && err != nil
}
