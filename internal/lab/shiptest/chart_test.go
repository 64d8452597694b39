package shiptest

import (
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"

	"proxyhealth_exporter/internal/lab"
)

func TestGeneratedFilesAreCurrent(t *testing.T) {
	dir := t.TempDir()
	run(t, root, "cp", "-R", "alerts", "deploy", "grafana", dir)
	run(t, dir, "make", "-f", "deploy/build.mk", "generate", "HELM="+lab.Tool(t, "helm"))
	if out, err := exec.Command("diff", "-ru", root+"/deploy", filepath.Join(dir, "deploy")).CombinedOutput(); err != nil {
		t.Errorf("run `make generate`: %v\n%s", err, out)
	}
}

func TestChartCarriesRulesAndDashboard(t *testing.T) {
	run(t, ".", lab.Tool(t, "helm"), "lint", "--strict", chart)

	const url = "https://wiki.example/alerts"
	got := parse[struct{ Spec ruleFile }](t, render(t, "-s", "templates/prometheusrule.yaml",
		"--set=prometheusRule.enabled=true,prometheusRule.runbookURL="+url))
	want := parse[ruleFile](t, strings.ReplaceAll(read(t, rulesFile), "docs/alerts.md#", url+"#"))
	if diff := cmp.Diff(want, got.Spec); diff != "" {
		t.Errorf("PrometheusRule (-want +got):\n%s", diff)
	}

	dashboard := parse[corev1.ConfigMap](t, render(t, "-s", "templates/dashboard.yaml", "--set=dashboard.enabled=true"))
	if dashboard.Data["proxyhealth.json"] != read(t, root+"/grafana/proxyhealth.json") {
		t.Error("the ConfigMap does not hold grafana/proxyhealth.json")
	}
	if dashboard.Labels["grafana_dashboard"] != "1" {
		t.Errorf("Grafana's sidecar would not select the labels %v", dashboard.Labels)
	}
}

func TestChartLabelsAlerts(t *testing.T) {
	for values, namespace := range map[string]string{
		"daemonSet.enabled=true": "network", "daemonSet.enabled=false": "kube-system",
		"prometheusRule.additionalRuleLabels.namespace=monitoring": "monitoring",
	} {
		got := parse[struct{ Spec ruleFile }](t, render(t, "-s", "templates/prometheusrule.yaml", "--namespace=network",
			"--set=prometheusRule.enabled=true,prometheusRule.additionalRuleLabels.team=sre,"+values))
		for _, r := range got.Spec.Groups[0].Rules {
			if isAlert := r.Alert != ""; (r.Labels["team"] == "sre") != isAlert || (r.Labels["severity"] != "") != isAlert {
				t.Errorf("%s%s has the labels %v", r.Alert, r.Record, r.Labels)
			}
			if r.Alert == "ProxyHealthExporterAbsent" && r.Labels["namespace"] != namespace {
				t.Errorf("with %s, %s has the labels %v", values, r.Alert, r.Labels)
			}
		}
	}
}

// The scrape configuration is run by a real Prometheus, and this carries the result over.
func TestPodMonitorRelabelsLikeTheScrapeConfig(t *testing.T) {
	type relabel struct {
		SourceLabels                            []string
		TargetLabel, Regex, Replacement, Action string
	}
	type scrapeFile struct {
		ScrapeConfigs []struct {
			JobName        string
			RelabelConfigs []relabel
		}
	}
	type podMonitor struct {
		Spec struct {
			PodMetricsEndpoints []struct{ Relabelings []relabel }
		}
	}
	camel := strings.NewReplacer("scrape_configs", "scrapeConfigs", "job_name", "jobName", "relabel_configs", "relabelConfigs",
		"source_labels", "sourceLabels", "target_label", "targetLabel")
	job := parse[scrapeFile](t, camel.Replace(read(t, root+"/deploy/prometheus/scrape.yaml"))).ScrapeConfigs[0]
	monitor := parse[podMonitor](t, render(t, "-s", "templates/podmonitor.yaml", "--set=podMonitor.enabled=true"))
	// The operator sets the namespace itself, and would name the job after the monitor.
	job.RelabelConfigs = slices.DeleteFunc(job.RelabelConfigs, func(r relabel) bool { return r.TargetLabel == "namespace" })
	job.RelabelConfigs = append(job.RelabelConfigs, relabel{TargetLabel: "job", Replacement: job.JobName})
	if diff := cmp.Diff(job.RelabelConfigs, monitor.Spec.PodMetricsEndpoints[0].Relabelings); diff != "" {
		t.Errorf("(-scrape.yaml +PodMonitor):\n%s", diff)
	}
}

func TestChartRefusesBadValues(t *testing.T) {
	for key, value := range map[string]string{
		"apiserver": "apiserver=https://api.example", "apiServer": "apiServer=api.example:6443",
		"port": "port=70000", "startupJitter": "startupJitter=30", "pullPolicy": "image.pullPolicy=Sometimes",
		"maxUnavailable": "maxUnavailable=0", "interval": "podMonitor.interval=5m",
		"tlsSecret": "web.tlsSecret=default/tls", "shares": "flowSchema.shares=0",
		"additionalRuleLabels":     "prometheusRule.additionalRuleLabels.cluster=a",
		"flowSchema.enabled needs": "flowSchema.enabled=true,daemonSet.enabled=false",
	} {
		out, err := exec.Command(lab.Tool(t, "helm"), "template", chart, "--set="+value).CombinedOutput()
		if err == nil || !strings.Contains(string(out), key) {
			t.Errorf("--set %s: want an error that names %s, got %v: %.300s", value, key, err, out)
		}
	}
}
