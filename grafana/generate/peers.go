package main

import "github.com/grafana/grafana-foundation-sdk/go/units"

// peerPanels tells a fault of one node, which tops a table, from that of a family, whose line rises for all.
func peerPanels() []panel {
	const (
		silent     = `max by (node, ip_family) (proxyhealth_silent_peers{` + family + `})`
		recent     = `proxyhealth_recent_connections{` + family + `}`
		unanswered = `proxyhealth_recent_connections_unanswered{` + family + `}`
	)
	peer := nodeColumn()
	peer.label, peer.heading = "peer", "Peer"
	return []panel{
		list("Peers that nodes find silent",
			"One peer far above the rest is at fault. Each node names only five, so these counts are lower bounds.",
			`sort_desc(topk(25, count by (peer, ip_family) (group by (node, peer, ip_family) `+
				`(proxyhealth_silent_peer_info{`+family+`}))))`,
			peer, familyColumn(), plain(value, "Nodes"),
		).Span(6).Height(7),
		list("Nodes that find peers silent", "One node far above the rest is cut off. Click it to show it below.",
			`sort_desc(topk(25, `+silent+` > 0))`, nodeColumn(), familyColumn(), plain(value, "Peers"),
		).Span(6).Height(7),
		graph("Nodes with a silent peer", "If one family's line nears the size of the cluster, that family is at fault.",
			units.Number, line{expr: `sum by (ip_family) (` + silent + ` > bool 0)`}).Span(6),
		graph("Unanswered connections",
			"The share of recent connections to Services that had no reply. NetworkPolicies cause some. "+
				"For the endpoints, run: kubectl proxyhealth explain NODE",
			units.PercentUnit, line{expr: total(unanswered) + ` / (` + total(recent) + ` > 0)`}).Span(6),
	}
}
