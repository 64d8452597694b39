package main

import (
	"fmt"
	"strings"

	"github.com/grafana/grafana-foundation-sdk/go/units"
)

// The queries here read every node, so each bounds what it returns.

const (
	family  = `ip_family=~"$ip_family"`
	lag     = `max by (node, ip_family) (proxyhealth_lag_seconds{` + family + `})`
	blocked = `proxyhealth_blocked_frontends{` + family + `}`
	up      = `max by (node) (up{job=~".*proxyhealth.*"})`
)

// state is 1 for each node's family that is in that state, and 0 for the others.
func state(name string) string {
	return fmt.Sprintf(`max by (node, ip_family) (proxyhealth_family_state{state=%q, %s})`, name, family)
}

func withLabel(expr, label, text string) string {
	return fmt.Sprintf(`label_replace(%s, %q, %q, "", "")`, expr, label, text)
}

// since gives, for each series of expr that is above zero, the last minute of the
// past hour at which it was zero, or else NaN.
func since(expr string) string {
	return fmt.Sprintf(`((max_over_time(timestamp((%[1]s) == 0)[1h:1m]) and (%[1]s) > 0) or ((%[1]s) > 0) * NaN)`, expr)
}

// because repeats each family of times for each of its reasons, which becomes the label why.
// A family with no reason is kept.
func because(times, reasons, label, wording string) string {
	return fmt.Sprintf(`label_replace(%[1]s * on (node, ip_family) group_right () `+
		`group by (node, ip_family, %[3]s) (%[2]s)`+
		` or on (node, ip_family) %[1]s, "why", %[4]q, %[3]q, "(.+)")`, times, reasons, label, wording)
}

// faults has a sample for each node, family and reason. Its value is when the fault
// began, in milliseconds as Grafana wants.
func faults() string {
	// A source that the kernel lacks is down with no error.
	const sources = `{source=~"api|nftables|iptables-legacy|ipvs|host"}`
	var parts []string
	for _, kind := range []struct{ state, expr string }{
		{"stale", because(`((time() - `+lag+`) and `+state("stale")+` == 1)`,
			`proxyhealth_mismatches_overdue > 0`, "reason", "$1")},
		{"blocked", `label_replace(` + since(`max by (node, ip_family, cause) (`+blocked+`)`) +
			`, "why", "$1", "cause", "(.+)")`},
		{"unknown", because(since(state("unknown")),
			`proxyhealth_source_up`+sources+` == 0 and proxyhealth_source_errors_total`+sources+` > 0`,
			"source", "cannot read $1")},
		{"unreachable", withLabel(since(`1 - `+up), "why", "scrapes fail")},
	} {
		oldest := `sort(bottomk(25, max by (node, ip_family, why) (` + kind.expr + `) * 1000))`
		parts = append(parts, withLabel(oldest, "state", kind.state))
	}
	return strings.Join(parts, "\nor ")
}

func faultPanels() []panel {
	return []panel{
		list("Nodes at fault",
			"Up to 25 rows for each state, oldest first. A stale family dates from its oldest mismatch; other faults are "+
				"dated to the minute, within the last hour. Click a node to show it below, or run: "+
				"kubectl proxyhealth explain NODE",
			faults(), nodeColumn(), familyColumn(), stateColumn(), measured("Since", units.DatetimeISO), plain("why", "Why"),
		).Span(24).Height(8).NoValue("-"),
		count("Nodes reporting", "Nodes whose exporter answered its last scrape. Compare it with the size of the cluster.",
			`count(group by (node) (proxyhealth_exporter_build_info))`, "text", "text"),
		count("Stale nodes",
			"Nodes where a family's Service rules have differed from the API for longer than --health.stale-after.",
			`sum(max by (node) (`+state("stale")+`))`, "green", "red"),
		count("Blocked nodes", "Nodes where something other than kube-proxy's rules certainly stops Service connections.",
			`sum(max by (node) (`+blocked+`) > bool 0)`, "green", "red"),
		count("Unknown nodes", "Nodes where the exporter cannot tell. They are not known to be healthy.",
			`sum(max by (node) (`+state("unknown")+`))`, "green", "orange"),
		count("Unreachable exporters", "Targets that Prometheus failed to scrape.", `sum(1 - `+up+`)`, "green", "orange"),
		count("Nodes with warnings", "Warnings never fail health. docs/reasons.md explains each.",
			`sum(max by (node) (proxyhealth_warnings{`+family+`}) > bool 0)`, "green", "yellow"),
	}
}

func fleetPanels() []panel {
	return []panel{
		list("Services wrong on most nodes",
			"Each node names only its five oldest overdue Services, so these counts are lower bounds.",
			`sort_desc(topk(25, count by (service_namespace, service_name, ip_family, reason) `+
				`(proxyhealth_mismatch_info{`+family+`})))`,
			plain("service_namespace", "Namespace"), plain("service_name", "Service"), familyColumn(),
			plain("reason", "Reason"), plain(value, "Nodes"),
		).Span(10).Height(8),
		list("Warnings", "How many nodes have each warning. docs/reasons.md explains them.",
			`sort_desc(count by (ip_family, reason) (proxyhealth_warnings{`+family+`} > 0))`,
			familyColumn(), plain("reason", "Warning"), plain(value, "Nodes"),
		).Span(7).Height(8),
		list("Most lag", "The ten families whose oldest mismatch is oldest, stale or not. Click a node to show it below.",
			`sort_desc(topk(10, `+lag+`))`, nodeColumn(), familyColumn(), measured("Lag", units.Seconds),
		).Span(7).Height(8),

		graph("Stale and unknown nodes", "Nodes in each state over time. Unknown is dashed.", units.Number,
			line{name: "stale", expr: `sum by (ip_family) (` + state("stale") + `)`},
			line{name: "unknown", expr: `sum by (ip_family) (` + state("unknown") + `)`, dashed: true}),
		graph("Blocked nodes by cause", "Nodes where something other than kube-proxy's rules stops Service connections.",
			units.Number, line{name: "{{cause}}", expr: `count by (ip_family, cause) (` + blocked + ` > 0)`}).NoValue("None"),
		graph("Worst lag", "The age of the oldest mismatch on any node.", units.Seconds,
			line{expr: `max by (ip_family) (proxyhealth_lag_seconds{` + family + `})`}),
	}
}
