package collector

import "proxyhealth_exporter/internal/show/report"

type conntrack struct{ entries, staleUDP metric }

func newConntrack(d *descs) *conntrack {
	return &conntrack{
		entries:  d.gauge("conntrack_entries", "Conntrack entries at the last background pass.", "protocol"),
		staleUDP: d.gauge("conntrack_stale_udp_flows", "UDP flows to a Service that are pinned to no current endpoint, or that bypass DNAT."),
	}
}

func (c *conntrack) collect(out sink, r *report.Report) {
	for family, f := range families(r) {
		if f.Conntrack == nil {
			continue
		}
		emit(out, c.entries, f.Conntrack.TCP, family, "tcp")
		emit(out, c.entries, f.Conntrack.UDP, family, "udp")
		emit(out, c.entries, f.Conntrack.SCTP, family, "sctp")
		emit(out, c.entries, f.Conntrack.ICMP, family, "icmp")
		emit(out, c.entries, f.Conntrack.Other, family, "other")
		emit(out, c.staleUDP, f.Conntrack.StaleUDP, family)
	}
}
