package collector

import "proxyhealth_exporter/internal/show/report"

type services struct {
	queued, synced                                        metric
	portsExpected, portsProgrammed, clusterIPs            metric
	endpointsExpected, endpointsProgrammed, noLocal       metric
	servicesPending, endpointsPending, changes, endpoints metric
}

func newServices(d *descs) *services {
	return &services{
		queued:              d.gauge("last_queued_timestamp_seconds", "When the API last changed what the rules should be."),
		synced:              d.gauge("last_synced_timestamp_seconds", "A time such that every change queued until then is in the kernel."),
		portsExpected:       d.gauge("service_ports_expected", "Service ports that the API calls for."),
		portsProgrammed:     d.gauge("service_ports_programmed", "Service ports whose ClusterIP the kernel forwards, rejects or drops."),
		clusterIPs:          d.gauge("cluster_ips_programmed", "ClusterIPs with a programmed port."),
		endpointsExpected:   d.gauge("endpoints_expected", "Endpoints that the ClusterIPs should forward to, summed over service ports."),
		endpointsProgrammed: d.gauge("endpoints_programmed", "Endpoints that the ClusterIPs do forward to, summed over service ports."),
		noLocal:             d.gauge("no_local_endpoints", "Service ports with a Local policy that have endpoints, but none on this node.", "traffic_policy"),
		servicesPending:     d.gauge("service_changes_pending", "Services with a change of their own that is not yet in the kernel."),
		endpointsPending:    d.gauge("endpoint_changes_pending", "Services with an endpoint change that is not yet in the kernel."),
		changes:             d.counter("service_changes_total", "Changes to Services that have, or had, this family."),
		endpoints:           d.counter("endpoint_changes_total", "Changes to EndpointSlices of this family."),
	}
}

func (c *services) collect(out sink, r *report.Report) {
	for family, f := range families(r) {
		emit(out, c.queued, timestamp(f.Queued), family)
		emit(out, c.synced, timestamp(f.Synced), family)
		emit(out, c.portsExpected, f.PortsExpected, family)
		emit(out, c.portsProgrammed, f.PortsProgrammed, family)
		emit(out, c.clusterIPs, f.ClusterIPsProgrammed, family)
		emit(out, c.endpointsExpected, f.EndpointsExpected, family)
		emit(out, c.endpointsProgrammed, f.EndpointsProgrammed, family)
		emit(out, c.noLocal, f.NoLocalInternal, family, "internal")
		emit(out, c.noLocal, f.NoLocalExternal, family, "external")
		emit(out, c.servicesPending, f.ServicesPending, family)
		emit(out, c.endpointsPending, f.EndpointsPending, family)
		emit(out, c.changes, f.ServiceChanges, family)
		emit(out, c.endpoints, f.EndpointChanges, family)
	}
}
