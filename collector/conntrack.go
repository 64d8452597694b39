package collector

import "proxyhealth_exporter/internal/show/report"

// maxNamedPeers bounds the series of a node that is cut off, and finds every peer silent.
const maxNamedPeers = 5

type conntrack struct{ entries, staleUDP, recent, unanswered, silent, silentInfo metric }

func newConntrack(d *descs) *conntrack {
	return &conntrack{
		entries:    d.gauge("conntrack_entries", "Conntrack entries at the last background pass.", "protocol"),
		staleUDP:   d.gauge("conntrack_stale_udp_flows", "UDP flows to a Service that are pinned to no current endpoint, or that bypass DNAT."),
		recent:     d.gauge("recent_connections", "TCP connections and DNS flows to Services in the 30 s before the last background pass."),
		unanswered: d.gauge("recent_connections_unanswered", "Recent connections that had no reply for several seconds."),
		silent:     d.gauge("silent_peers", "Nodes that left recent connections to several Services unanswered, and answered none."),
		silentInfo: d.gauge("silent_peer_info", "1 for each of the five peers that have been silent longest.", "peer"),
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
		emit(out, c.staleUDP, f.Traffic.StaleUDP, family)
		if !f.Traffic.Counted {
			continue
		}
		emit(out, c.recent, f.Traffic.Total(), family)
		emit(out, c.unanswered, f.Traffic.Unanswered, family)
		emit(out, c.silent, len(f.Traffic.Silent), family)
		for _, peer := range f.Traffic.Silent[:min(len(f.Traffic.Silent), maxNamedPeers)] {
			emit(out, c.silentInfo, 1, family, peer.Node)
		}
	}
}
