package shiptest

import (
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/lab"
)

type rule struct {
	Record, Alert, Expr, For string
	Labels, Annotations      map[string]string
}

type ruleFile struct{ Groups []struct{ Rules []rule } }

func rules(t *testing.T) (all []rule) {
	t.Helper()
	for _, g := range parse[ruleFile](t, read(t, rulesFile)).Groups {
		all = append(all, g.Rules...)
	}
	return all
}

func TestRuleUnitTests(t *testing.T) {
	files, err := filepath.Glob(root + "/alerts/tests/*.yaml")
	must(t, err)
	run(t, ".", lab.Tool(t, "promtool"), "check", "rules", "--lint-fatal", rulesFile)
	run(t, ".", lab.Tool(t, "promtool"), append([]string{"test", "rules"}, files...)...)

	type unitTests struct {
		Tests []struct {
			Checks []struct {
				Alertname string
				Expected  []struct{} `json:"exp_alerts"`
			} `json:"alert_rule_test"`
		}
	}
	fires, quiet := map[string]bool{}, map[string]bool{}
	for _, file := range files {
		for _, test := range parse[unitTests](t, read(t, file)).Tests {
			for _, check := range test.Checks {
				if len(check.Expected) > 0 {
					fires[check.Alertname] = true
				} else {
					quiet[check.Alertname] = true
				}
			}
		}
	}
	for _, r := range rules(t) {
		if r.Alert != "" && (!fires[r.Alert] || !quiet[r.Alert]) {
			t.Errorf("%s needs a test where it fires and one where it does not", r.Alert)
		}
	}
}

// The unit tests are repeated with targets that have a namespace, which every alert must then have too.
func TestAlertsKeepTheNamespace(t *testing.T) {
	t.Parallel()
	files, err := filepath.Glob(root + "/alerts/tests/*.yaml")
	must(t, err)
	path, err := filepath.Abs(rulesFile)
	must(t, err)
	inNamespace := strings.NewReplacer("../proxyhealth.yaml", path, ", namespace: kube-system", "",
		"exp_labels: {", "exp_labels: {namespace: kube-system, ", "'ALERTS{", `'ALERTS{namespace="kube-system", `)
	series := regexp.MustCompile(`series: '\w+\{`)
	for i, file := range files {
		text := series.ReplaceAllString(inNamespace.Replace(read(t, file)), `${0}namespace="kube-system", `)
		files[i] = write(t, filepath.Join(t.TempDir(), filepath.Base(file)), text)
	}
	run(t, ".", lab.Tool(t, "promtool"), append([]string{"test", "rules"}, files...)...)
}

func TestAlertsHoldAndHaveRunbooks(t *testing.T) {
	runbooks := read(t, root+"/docs/alerts.md")
	for _, r := range rules(t) {
		if r.Alert == "" {
			continue
		}
		if r.For == "" {
			t.Errorf("%s is not held, so one scrape could fire it", r.Alert)
		}
		if got, want := r.Annotations["runbook_url"], "docs/alerts.md#"+strings.ToLower(r.Alert); got != want {
			t.Errorf("%s links to %q, want %q", r.Alert, got, want)
		}
		row := fmt.Sprintf("[%s](#%s) | %s |", r.Alert, strings.ToLower(r.Alert), r.Labels["severity"])
		if !strings.Contains(runbooks, row) {
			t.Errorf("the table in docs/alerts.md lacks %q", row)
		}
		_, section, _ := strings.Cut(runbooks, "\n## "+r.Alert+"\n")
		section, _, _ = strings.Cut(section, "\n## ")
		for _, heading := range []string{"Meaning", "Impact", "Diagnosis", "Mitigation"} {
			if !strings.Contains(section, "**"+heading+".**") {
				t.Errorf("the runbook of %s lacks %s", r.Alert, heading)
			}
		}
		// A pager shows the description, and can't open a relative link.
		_, command, _ := strings.Cut(r.Annotations["description"], " Run: ")
		_, block, _ := strings.Cut(section, "```sh\n")
		first, _, _ := strings.Cut(block, "\n")
		if command == "" || strings.ReplaceAll(command, "{{ $labels.node }}", "$NODE") != first {
			t.Errorf("%s says to run %q, and its runbook starts with %q", r.Alert, command, first)
		}
	}
}

// A family that is down would page by itself, if the fleet's alert did not cover it.
func TestAlertsInALargeCluster(t *testing.T) {
	t.Parallel()
	const nodes, minutes = 1000, 11 // promtool allows a query 10,000 samples.
	for _, tc := range []struct {
		name  string
		down  bool
		stale func(node, minute int) bool
		want  map[string]int
	}{
		{"a few nodes", true, func(n, _ int) bool { return n < 24 }, map[string]int{"FamilyDown": 24, "FamilyStale": 24}},
		{"a rack", true, func(n, _ int) bool { return n < 25 }, map[string]int{"FleetStale": 1}},
		{"every node", true, func(int, int) bool { return true }, map[string]int{"FleetStale": 1}},
		{"a rollout with a gap in the rules", true, func(n, m int) bool { return m == n/100 }, nil},
		{"a slow rollout", false, func(n, m int) bool { return m >= n/100 && m < n/100+3 }, nil},
	} {
		t.Run(tc.name, func(t *testing.T) {
			path, err := filepath.Abs(rulesFile)
			must(t, err)
			var b strings.Builder
			fmt.Fprintf(&b, "rule_files: [%q]\nevaluation_interval: 1m\ntests:\n- interval: 1m\n  input_series:\n", path)
			for n := range nodes {
				series := func(metric, more, values string) {
					fmt.Fprintf(&b, "  - {series: 'proxyhealth_%s{instance=\"%d\",node=\"%[2]d\",%s}', values: %s}\n",
						metric, n, more, values)
				}
				values := slices.Repeat([]string{"0"}, minutes)
				for m := range values {
					if tc.stale(n, m) {
						values[m] = "1"
					}
				}
				stale := strings.Join(values, " ")
				series("family_state", `ip_family="IPv4",state="healthy"`, "1x10")
				if strings.Contains(stale, "1") {
					series("family_state", `ip_family="IPv6",state="stale"`, stale)
					if tc.down {
						series("family_down", `ip_family="IPv6"`, stale)
					}
				}
			}
			// The window also catches an alert that fired and then gave way.
			b.WriteString("  promql_expr_test:\n  - eval_time: 10m\n" +
				`    expr: count by (alertname) (last_over_time(ALERTS{alertstate="firing"}[11m]))` + "\n    exp_samples:\n")
			for alert, n := range tc.want {
				fmt.Fprintf(&b, "    - {labels: '{alertname=\"ProxyHealth%s\"}', value: %d}\n", alert, n)
			}
			run(t, ".", lab.Tool(t, "promtool"), "test", "rules", write(t, filepath.Join(t.TempDir(), "test.yaml"), b.String()))
		})
	}
}
