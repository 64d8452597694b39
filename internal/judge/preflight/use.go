package preflight

import (
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/whatif"
	"proxyhealth_exporter/internal/node/inet"
)

// Use is the evidence that something is in use.
type Use struct {
	// Looked is set if conntrack was read. Connections counts those that it holds, from any client,
	// and Services names whose they are.
	Looked      bool
	Connections int
	Services    []service.Name
	// Counter names an nfacct object of kube-proxy's, or is empty. Packets is its count since the node booted.
	Counter string
	Packets uint64
}

func (u *Use) addCounter(counters map[string]uint64, name string) {
	if packets, exists := counters[name]; exists {
		u.Counter, u.Packets = name, packets
	}
}

func (m *move) useOf(targets []whatif.Target) (u Use) {
	byFrontend := make(map[service.Frontend]*whatif.Target, len(targets))
	for i, t := range targets {
		// Of other traffic, only that to the Service range has been counted.
		u.Looked = u.Looked || m.Details.Flows != nil && t.Use != whatif.ForOther
		byFrontend[t.Frontend] = &targets[i]
	}
	var used whatif.Calls
	for _, flows := range m.Details.Flows {
		to := service.Frontend(flows.Destination)
		if to.Addr.Is4() && to.Addr.IsLoopback() {
			to.Addr = inet.Localhost()
		}
		t, n := byFrontend[to], flows.Translated
		if t == nil {
			continue
		}
		if t.Use != whatif.ToService {
			n += flows.Direct
		}
		if n > 0 {
			u.Looked, u.Connections, used.Targets = true, u.Connections+n, append(used.Targets, *t)
		}
	}
	u.Services = used.Services()
	return u
}

// inUseInServiceRange returns the destinations that have answered although they are a ClusterIP's other ports,
// or no Service's address in its range. nftables mode stops those.
func (m *move) inUseInServiceRange() (found []service.Frontend) {
	const enough = 64
	clusterIPs := map[netip.Addr]bool{}
	for _, r := range m.After.Frontends {
		clusterIPs[r.Frontend.Addr] = clusterIPs[r.Frontend.Addr] || r.Kind == service.ClusterIP
	}
	for _, flows := range m.Details.Flows {
		inRange := slices.ContainsFunc(m.After.ServiceRanges, func(p netip.Prefix) bool { return p.Contains(flows.Addr) })
		if flows.Direct > 0 && (inRange || clusterIPs[flows.Addr]) && len(found) < enough {
			found = append(found, service.Frontend(flows.Destination))
		}
	}
	return found
}
