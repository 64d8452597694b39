package shiptest

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/lab"
)

// TestDashboardIsCurrent runs the tests of the generator, which is a module of its own.
func TestDashboardIsCurrent(t *testing.T) {
	t.Parallel()
	run(t, root+"/grafana/generate", "env", "CGO_ENABLED=0", "go", "test", "-trimpath", "-vet=off", "-count=1", ".")
}

// dashboardQueries returns the queries of the variables and then of the panels, in order,
// as Grafana would send them for the lab's node.
func dashboardQueries(t *testing.T) (variables, panels []string) {
	t.Helper()
	dashboard := parse[struct {
		Templating struct {
			List []struct{ Type, Query string }
		}
		Panels []struct{ Targets []struct{ Expr string } }
	}](t, read(t, root+"/grafana/proxyhealth.json"))
	labelValues := regexp.MustCompile(`^label_values\((\w+), (\w+)\)$`)
	for _, v := range dashboard.Templating.List {
		if v.Type == "query" {
			variables = append(variables, labelValues.ReplaceAllString(v.Query, `$1{$2!=""}`))
		}
	}
	values := strings.NewReplacer("$node", lab.NodeName, "$ip_family", "(IPv4|IPv6)", "$__rate_interval", "5m")
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			panels = append(panels, values.Replace(target.Expr))
		}
	}
	return variables, panels
}

// The first panel says which nodes, which family, since when (here in minutes) and why.
func TestDashboardListsFaults(t *testing.T) {
	const test = `evaluation_interval: 1m
tests:
- interval: 1m
  input_series:
  - {series: 'proxyhealth_family_state{node="a", ip_family="IPv6", state="stale"}', values: 0x5 1x15}
  - {series: 'proxyhealth_lag_seconds{node="a", ip_family="IPv6"}', values: 0x4 0+60x15}
  - {series: 'proxyhealth_mismatches_overdue{node="a", ip_family="IPv6", reason="unhooked"}', values: 0x5 3x15}
  - {series: 'proxyhealth_mismatches_overdue{node="a", ip_family="IPv6", reason="forward"}', values: 0x5 1x15}
  - {series: 'proxyhealth_mismatches_overdue{node="a", ip_family="IPv6", reason="affinity"}', values: 0x20}
  - {series: 'proxyhealth_family_state{node="a", ip_family="IPv4", state="stale"}', values: 0x20}
  - {series: 'proxyhealth_lag_seconds{node="a", ip_family="IPv4"}', values: 3x20}
  - {series: 'proxyhealth_blocked_frontends{node="b", ip_family="IPv4", cause="firewall"}', values: 0 4 4 0x9 4x10}
  - {series: 'proxyhealth_blocked_frontends{node="b", ip_family="IPv4", cause="no_route"}', values: 4 0x20}
  - {series: 'proxyhealth_family_state{node="c", ip_family="IPv4", state="unknown"}', values: 0x7 1x15}
  - {series: 'proxyhealth_source_up{node="c", ip_family="IPv4", source="api"}', values: 0x20}
  - {series: 'proxyhealth_source_errors_total{node="c", ip_family="IPv4", source="api"}', values: 9x20}
  - {series: 'proxyhealth_source_up{node="c", ip_family="IPv4", source="iptables-legacy"}', values: 0x20}
  - {series: 'proxyhealth_source_errors_total{node="c", ip_family="IPv4", source="iptables-legacy"}', values: 0x20}
  - {series: 'proxyhealth_family_state{node="d", ip_family="IPv4", state="unknown"}', values: 1x20}
  - {series: 'up{node="e", job="proxyhealth-exporter"}', values: 1x9 0x15}
  promql_expr_test:
  - eval_time: 20m
    # promtool can't compare NaN, which Grafana shows as "not known".
    expr: %q
    exp_samples:
    - {labels: '{node="a", ip_family="IPv6", state="stale", why="unhooked"}', value: 5}
    - {labels: '{node="a", ip_family="IPv6", state="stale", why="forward"}', value: 5}
    - {labels: '{node="b", ip_family="IPv4", state="blocked", why="firewall"}', value: 12}
    - {labels: '{node="c", ip_family="IPv4", state="unknown", why="cannot read api"}', value: 7}
    - {labels: '{node="d", ip_family="IPv4", state="unknown"}', value: -1}
    - {labels: '{node="e", state="unreachable", why="scrapes fail"}', value: 9}
`
	_, panels := dashboardQueries(t)
	expr := fmt.Sprintf("(%[1]s) / 60000 >= 0 or -group without () (%[1]s)", panels[0])
	run(t, ".", lab.Tool(t, "promtool"), "test", "rules", write(t, t.TempDir()+"/test.yaml", fmt.Sprintf(test, expr)))
}
