package host

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/network"
	"proxyhealth_exporter/internal/read/kernel/nlsock"
)

// From linux/netconf.h.
const (
	netconfHeader     = 4
	netconfIndex      = 1
	netconfForwarding = 2
	// netconfAll stands for conf/all.
	netconfAll ifindex = math.MaxUint32
)

// disabled reports whether the kernel was built or booted without a family.
func disabled(f inet.Family) bool {
	_, err := os.Stat("/proc/thread-self/net/if_inet6")
	return f == inet.IPv6 && err != nil
}

// sysctl reads a short setting of the calling thread's namespace. Hundreds
// are read at each beat, and os.ReadFile would make three times the system calls.
func sysctl(path string) (string, error) {
	fd, err := unix.Open("/proc/sys/"+path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return "", err
	}
	defer func() { _ = unix.Close(fd) }()
	var text [16]byte
	n, err := unix.Read(fd, text[:])
	return strings.TrimSpace(string(text[:max(n, 0)])), err
}

// listForwardingOff returns the interfaces whose arriving packets are not forwarded, and perhaps netconfAll.
func listForwardingOff(conn *nlsock.Conn, f inet.Family, ls links) (map[ifindex]bool, error) {
	type setting struct {
		link ifindex
		on   bool
	}
	settings, err := list(conn, unix.RTM_GETNETCONF, requestFor(f, netconfHeader), netconfHeader,
		func(_ []byte, a nlsock.Attrs) setting {
			return setting{ifindex(a.Find(netconfIndex).Native32()), a.Find(netconfForwarding).Native32() != 0}
		})
	if err != nil {
		return nil, fmt.Errorf("list forwarding settings: %w", err)
	}
	off := map[ifindex]bool{}
	for _, s := range settings {
		// An interface's own IPv6 setting only makes it act as a router or as a host:
		// https://docs.kernel.org/networking/ip-sysctl.html#proc-sys-net-ipv6-variables.
		if !s.on && (f == inet.IPv4 || s.link == netconfAll) {
			off[s.link] = true
		}
	}
	if f == inet.IPv6 && off[netconfAll] {
		for index, l := range ls {
			forced, _ := sysctl("net/ipv6/conf/" + l.name + "/force_forwarding") // Linux has it from 6.17
			off[index] = forced != "1"
		}
	}
	return off, nil
}

// bridgeNetfilter says whether one family's bridged traffic passes netfilter.
type bridgeNetfilter uint8

const (
	bridgeNetfilterOn bridgeNetfilter = iota // or unknown
	// bridgeNetfilterOptIn leaves it to each bridge's own option.
	bridgeNetfilterOptIn
	bridgeNetfilterNotLoaded
)

func readBridgeNetfilter() (states inet.PerFamily[bridgeNetfilter]) {
	for _, f := range inet.Families() {
		switch value, err := sysctl(strings.ReplaceAll(network.BridgeSetting(f), ".", "/")); {
		case value == "0":
			states[f] = bridgeNetfilterOptIn
		case errors.Is(err, fs.ErrNotExist):
			// Before Linux 5.3 only the first network namespace has the sysctl.
			if _, err := os.Stat("/sys/module/br_netfilter"); err != nil {
				states[f] = bridgeNetfilterNotLoaded
			}
		}
	}
	return states
}

// bridgeSetting returns the sysctl that makes a bridge's traffic skip netfilter, or "".
func (v *view) bridgeSetting(bridge ifindex) string {
	bridging := v.globals.bridging[v.family]
	if bridging == bridgeNetfilterOn || bridging == bridgeNetfilterOptIn && v.links[bridge].callsNetfilter[v.family] {
		return ""
	}
	return network.BridgeSetting(v.family)
}
