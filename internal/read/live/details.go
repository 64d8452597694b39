package live

import (
	"context"
	"errors"
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/snapshot"
	"proxyhealth_exporter/internal/read/kernel/conntrack"
	"proxyhealth_exporter/internal/read/kernel/host"
	"proxyhealth_exporter/internal/read/kernel/ipvs"
	"proxyhealth_exporter/internal/read/kernel/nfacct"
	"proxyhealth_exporter/internal/read/source"
)

// Details reads, once, what goes with a snapshot for preflight. A part that fails stays nil, which preflight tells of.
func (n *Node) Details(ctx context.Context, s *snapshot.Snapshot, withFlows bool) snapshot.Details {
	d := snapshot.Details{
		Kernel:        host.KernelRelease(),
		KernelOptions: host.KernelOptions(append(dataplane.NFTablesNeeds(inet.IPv4, inet.IPv6), dataplane.IPVSOption)),
	}
	if n.watcher != nil {
		d.ServiceRanges, _ = n.watcher.ServiceRanges(ctx)
	}
	if servers, err := ipvs.List(ctx); err == nil || errors.Is(err, source.ErrAbsent) {
		d.VirtualServers = make([]snapshot.Destination, len(servers))
		for i, server := range servers {
			d.VirtualServers[i] = snapshot.Destination(server)
		}
	}
	// Only iptables mode has nfacct objects, and asking for them can load a module.
	hasRules := func(b dataplane.Backend) bool {
		return b.IPTables() && dataplane.Find(b, inet.IPv4, s.Tables(inet.IPv4)).Present()
	}
	if backends := dataplane.Backends(); slices.ContainsFunc(backends[:], hasRules) {
		objects, _ := nfacct.Read()
		d.Counters = map[string]uint64{}
		for _, name := range []string{dataplane.LocalhostObject, dataplane.InvalidDropObject} {
			if count, exists := objects[name]; exists {
				d.Counters[name] = count.Packets
			}
		}
	}
	if withFlows {
		d.Flows, _ = conntrack.Destinations(ctx, concernsServices(s, d.ServiceRanges))
	}
	return d
}

// concernsServices returns the test of whether a destination is a Service's, or lies in the Services' range. Without
// the API that is any port of the node's own.
func concernsServices(s *snapshot.Snapshot, ranges []netip.Prefix) func(service.Frontend) bool {
	clusterIPs, nodePorts, external := map[netip.Addr]bool{}, map[uint16]bool{}, map[netip.AddrPort]bool{}
	services, _ := s.API.Lists()
	for _, svc := range services {
		for _, a := range svc.ClusterIPs {
			clusterIPs[a] = true
		}
		nodePorts[svc.HealthCheckNodePort] = true
		for _, port := range svc.Ports {
			nodePorts[port.NodePort] = true
			for _, a := range svc.ExternalIPs {
				external[netip.AddrPortFrom(a, port.Port)] = true
			}
			for _, in := range svc.Ingress {
				external[netip.AddrPortFrom(in.Addr, port.Port)] = true
			}
		}
	}
	return func(to service.Frontend) bool {
		onNode := to.Addr.IsLoopback() || s.Host.Of(inet.FamilyOf(to.Addr)).InterfaceOf(to.Addr) != ""
		return onNode && (nodePorts[to.Port] || !s.API.Synced) || clusterIPs[to.Addr] ||
			external[netip.AddrPortFrom(to.Addr, to.Port)] ||
			slices.ContainsFunc(ranges, func(p netip.Prefix) bool { return p.Contains(to.Addr) })
	}
}
