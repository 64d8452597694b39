package main

import (
	"fmt"

	"github.com/grafana/grafana-foundation-sdk/go/units"
)

const (
	node = `{node="$node", ` + family + `}`
	// Some series can't be put down to a family.
	nodeWithUnknown = `{node="$node", ip_family=~"$ip_family|unknown"}`
)

func total(series string) string { return `sum by (ip_family) (` + series + `)` }

func perSecond(series string) string { return total(`rate(` + series + `[$__rate_interval])`) }

// quantile reads a native histogram, or classic buckets where Prometheus stores only those.
func quantile(q float64, histogram, selector string) string {
	return fmt.Sprintf("histogram_quantile(%[1]v, %[2]s)\n"+
		"or histogram_quantile(%[1]v, sum by (ip_family, le) (rate(%[3]s_bucket%[4]s[$__rate_interval])))",
		q, perSecond(histogram+selector), histogram, selector)
}

// nonZero lists a metric's series that are above zero, by one more label.
func nonZero(metric, label string) string {
	return fmt.Sprintf(`sort_desc(max by (ip_family, %s) (%s%s) > 0)`, label, metric, node)
}

func nodeTables() []panel {
	return []panel{
		list("State", "Each family's verdict, and the backend that holds its rules.",
			`(max by (ip_family, state) (proxyhealth_family_state`+node+`) == 1) `+
				`* on (ip_family) group_left (backend) topk by (ip_family) (1, proxyhealth_backend_info`+node+`)`,
			familyColumn(), stateColumn(), plain("backend", "Backend"),
		).NoValue("No data"),
		list("Blocks", "Frontends whose connections something other than kube-proxy's rules stops. "+
			"Restarting kube-proxy won't help.", nonZero("proxyhealth_blocked_frontends", "cause"),
			familyColumn(), plain("cause", "Cause"), plain(value, "Frontends")),
		list("Warnings", "How many things each warning applies to. docs/reasons.md explains them.",
			nonZero("proxyhealth_warnings", "reason"), familyColumn(), plain("reason", "Warning"), plain(value, "Count")),

		list("Mismatches by reason",
			"Frontends that differ from the API now, of any age. docs/reasons.md explains each reason.",
			nonZero("proxyhealth_mismatches", "reason"), familyColumn(), plain("reason", "Reason"), plain(value, "Frontends"),
		).Span(12),
		list("Oldest overdue Services", "The five oldest in each family. kubectl proxyhealth explain has the rest.",
			`max by (ip_family, service_namespace, service_name, reason) (proxyhealth_mismatch_info`+node+`)`,
			familyColumn(), plain("service_namespace", "Namespace"), plain("service_name", "Service"), plain("reason", "Reason"),
		).Span(12),
	}
}

func nodeGraphs() []panel {
	const (
		latency = "proxyhealth_network_programming_duration_seconds"
		unsplit = " Before 1.33 it does not split families, and the line is grey."
	)
	gauge := func(metric string) string { return `max by (ip_family) (` + metric + node + `)` }
	return []panel{
		graph("Lag", "The age of the oldest mismatch. A few seconds during a rollout is normal.", units.Seconds,
			line{expr: gauge("proxyhealth_lag_seconds")}),
		graph("Mismatches",
			"Frontends that differ from the API. Overdue ones (solid) make the family stale; dashed includes changes in flight.",
			units.Number,
			line{name: "overdue", expr: total("proxyhealth_mismatches_overdue" + node)},
			line{name: "all", expr: total("proxyhealth_mismatches" + node), dashed: true}),
		graph("Programming latency",
			"From an EndpointSlice's trigger time until the kernel holds the change. Blank while nothing changes.",
			units.Seconds,
			line{name: "p99", expr: quantile(0.99, latency, node)},
			line{name: "p50", expr: quantile(0.5, latency, node), dashed: true}),

		graph("Rules", "Rules in kube-proxy's chains, over all tables and backends.", units.Short,
			line{expr: total("proxyhealth_rules" + node)}),
		graph("Endpoints", "What the kernel forwards to (solid) and what the API calls for (dashed).", units.Short,
			line{name: "programmed", expr: gauge("proxyhealth_endpoints_programmed")},
			line{name: "expected", expr: gauge("proxyhealth_endpoints_expected"), dashed: true}),
		graph("Rule changes",
			"Changes in effect each second. Drift (dashed) is correct rules going wrong with no API change.",
			units.OpsPerSecond,
			line{name: "changes", expr: perSecond("proxyhealth_rule_generations_total" + node)},
			line{name: "drift", expr: perSecond("proxyhealth_drift_events_total" + node), dashed: true}),

		graph("INVALID drops (nfacct)", "Forwarded packets that kube-proxy's rule dropped as INVALID to conntrack. "+
			"Only iptables mode from 1.31 counts them. Grey could not be put down to a family.", units.PacketsPerSecond,
			line{expr: perSecond(`proxyhealth_nfacct_packets_total` +
				`{node="$node", ip_family=~"$ip_family|unknown", counter="ct_state_invalid_dropped_pkts"}`)}),
		graph("Conntrack entries", "Tracked flows of all protocols.", units.Short,
			line{expr: total("proxyhealth_conntrack_entries" + node)}),
		graph("Stale UDP flows", "UDP flows to a Service that are pinned to something that is not an endpoint: "+
			"the usual cause of DNS failures under correct rules.", units.Number,
			line{expr: gauge("proxyhealth_conntrack_stale_udp_flows")}),

		graph("kube-proxy sync duration", "As kube-proxy reports it."+unsplit, units.Seconds,
			line{name: "p99", expr: quantile(0.99, "proxyhealth_kube_proxy_sync_duration_seconds", nodeWithUnknown)}),
		graph("kube-proxy sync failures", "As kube-proxy reports them."+unsplit, units.OpsPerSecond,
			line{expr: perSecond("proxyhealth_kube_proxy_sync_failures_total" + nodeWithUnknown)}),
		graph("Exporter read errors",
			"Failed reads of the kernel, the API or kube-proxy. Look here when a family is unknown.",
			units.OpsPerSecond, line{expr: perSecond("proxyhealth_source_errors_total" + node)}),
	}
}
