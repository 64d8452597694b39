package remedy

import (
	"fmt"
	"slices"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/network"
	"proxyhealth_exporter/internal/show/shell"
)

// unblock turns on a setting that Kubernetes needs. A firewall or a route gets no command: an accept also admits
// what was closed on purpose, and a blackhole or a missing default route may be what keeps a VPN from leaking.
func (p *planner) unblock(b compare.Block) []string {
	turnOn := shell.Command("sysctl", "-w", b.Setting+"=1")
	switch {
	case b.Cause == service.CauseBridgeNetfilterOff:
		// The setting exists only while its module is loaded.
		return []string{"test -d /proc/sys/net/bridge || modprobe br_netfilter", turnOn}
	case b.Cause != service.CauseForwardingOff:
		return nil
	case p.f.IPFamily == inet.IPv6:
		// An interface with accept_ra=1 would lose its default route:
		// https://docs.kernel.org/networking/ip-sysctl.html#proc-sys-net-ipv6-variables.
		return nil
	case forwardsByInterface(p.r.Host.Of(p.f.IPFamily)):
		return nil
	}
	return []string{turnOn}
}

// forwardsByInterface reports whether someone has picked the interfaces that forward. The global setting would
// overwrite that choice.
func forwardsByInterface(s *network.Stack) bool {
	return s != nil && s.GlobalForwardingOff &&
		slices.ContainsFunc(s.Own, func(a network.Address) bool {
			link := s.Routing.LinkNamed(a.Interface)
			return link != nil && link.Forwards
		})
}

func showListener(port uint16) string { return fmt.Sprintf("ss -ltnp sport = :%d", port) }
