package dataplane

import (
	"net/netip"
	"strings"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/ruleset"
)

// OwnerOf reads whose a rule or map element in one of kube-proxy's shared chains is, from its comment and
// the name of its target. That only labels a frontend that the API doesn't know; no verdict rests on it.
func OwnerOf(table *ruleset.Table, chain string, action ruleset.Action, comment string, dst netip.Addr) service.Owner {
	var owner service.Owner
	target, _ := ruleset.Target(action)
	// In nftables a chain is named KIND-HASH-namespace/name/protocol/port.
	if kind, rest, _ := strings.Cut(target, "-"); strings.Count(rest, "/") == 3 {
		_, rest, _ = strings.Cut(rest, "-")
		protocolAt := strings.LastIndexByte(rest[:max(strings.LastIndexByte(rest, '/'), 0)], '/')
		owner.Service, _ = service.ParseName(rest[:max(protocolAt, 0)])
		owner.PortName = rest[strings.LastIndexByte(rest, '/')+1:]
		if kind != "service" && kind != "local" {
			owner.Kind = service.ExternalIP
		}
		return owner
	}
	// A comment starts with namespace/name or namespace/name:port.
	word, rest, _ := strings.Cut(comment, " ")
	name, port, _ := strings.Cut(word, ":")
	if parsed, err := service.ParseName(name); err == nil {
		owner.Service, owner.PortName = parsed, port
	}
	clusterIPs := table.Sets.Get("cluster-ips")
	switch {
	case strings.HasPrefix(rest, "loadbalancer") || chain == proxyFirewallChain:
		owner.Kind = service.LoadBalancer
	case strings.HasPrefix(target, "KUBE-EXT-") || strings.HasPrefix(rest, "external") ||
		chain == externalServicesChain,
		clusterIPs != nil && clusterIPs.Keyed.GetBytes(dst.AsSlice()) == nil:
		owner.Kind = service.ExternalIP
	}
	return owner
}
