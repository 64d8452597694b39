rule_files: [../proxyhealth.yaml]
evaluation_interval: 1m
tests:
  - name: one unknown node warns
    interval: 1m
    input_series:
      - series: 'up{instance="a", node="a", job="proxyhealth-exporter"}'
        values: 1x60
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="unknown"}'
        values: 1x60
    alert_rule_test:
      - {eval_time: 14m, alertname: ProxyHealthFamilyUnknown, exp_alerts: []}
      - eval_time: 15m
        alertname: ProxyHealthFamilyUnknown
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, node: a, ip_family: IPv6, state: unknown}
            exp_annotations:
              summary: Service rules cannot be checked on a node.
              description: "The exporter on a cannot tell whether the IPv6 Service rules are right. Run: kubectl proxyhealth explain a"
              runbook_url: docs/alerts.md#proxyhealthfamilyunknown
      - {eval_time: 30m, alertname: ProxyHealthFleetBlind, exp_alerts: []}
      - {eval_time: 30m, alertname: ProxyHealthExporterDown, exp_alerts: []}
      - {eval_time: 30m, alertname: ProxyHealthExporterAbsent, exp_alerts: []}

  - name: one unreachable exporter of three warns
    interval: 1m
    input_series:
      - series: 'up{instance="a", node="a", job="proxyhealth-exporter"}'
        values: 0x60
      - series: 'up{instance="b", node="b", job="proxyhealth-exporter"}'
        values: 1x60
      - series: 'up{instance="c", node="c", job="proxyhealth-exporter"}'
        values: 1x60
    alert_rule_test:
      - {eval_time: 14m, alertname: ProxyHealthExporterDown, exp_alerts: []}
      - eval_time: 15m
        alertname: ProxyHealthExporterDown
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, node: a}
            exp_annotations:
              summary: An exporter cannot be scraped.
              description: "Prometheus cannot scrape the exporter on a. Run: kubectl proxyhealth status a"
              runbook_url: docs/alerts.md#proxyhealthexporterdown
      - {eval_time: 30m, alertname: ProxyHealthFleetBlind, exp_alerts: []}

  - name: a blind fleet pages once
    interval: 1m
    input_series:
      - series: 'up{instance="a", node="a", job="proxyhealth-exporter"}'
        values: 0x60
      - series: 'up{instance="b", node="b", job="proxyhealth-exporter"}'
        values: 1x60
      - series: 'up{instance="c", node="c", job="proxyhealth-exporter"}'
        values: 1x60
      - series: 'proxyhealth_family_state{instance="b", node="b", ip_family="IPv6", state="unknown"}'
        values: 1x60
      - series: 'proxyhealth_family_state{instance="b", node="b", ip_family="IPv4", state="unknown"}'
        values: 1x60
    alert_rule_test:
      - {eval_time: 9m, alertname: ProxyHealthFleetBlind, exp_alerts: []}
      - eval_time: 10m
        alertname: ProxyHealthFleetBlind
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Service rules cannot be checked on half of the nodes or more.
              description: "The exporter is unreachable or cannot tell on 2 nodes. Run: kubectl proxyhealth status"
              runbook_url: docs/alerts.md#proxyhealthfleetblind
      - {eval_time: 30m, alertname: ProxyHealthFamilyUnknown, exp_alerts: []}
      - {eval_time: 30m, alertname: ProxyHealthExporterDown, exp_alerts: []}

  - name: restarting every exporter is quiet
    interval: 1m
    input_series:
      - series: 'up{instance="a", node="a", job="proxyhealth-exporter"}'
        values: 0 0 1x30
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="unknown"}'
        values: _ _ 1x3 0x30
      - series: 'up{instance="b", node="b", job="proxyhealth-exporter"}'
        values: 0 0 1x30
      - series: 'proxyhealth_family_state{instance="b", node="b", ip_family="IPv6", state="unknown"}'
        values: _ _ 1x3 0x30
    alert_rule_test:
      - {eval_time: 10m, alertname: ProxyHealthFleetBlind, exp_alerts: []}
      - {eval_time: 17m, alertname: ProxyHealthFamilyUnknown, exp_alerts: []}
      - {eval_time: 17m, alertname: ProxyHealthExporterDown, exp_alerts: []}

  - name: no target at all pages
    interval: 1m
    input_series:
      - series: 'up{instance="a", node="a", job="node-exporter"}'
        values: 1x60
    alert_rule_test:
      - {eval_time: 14m, alertname: ProxyHealthExporterAbsent, exp_alerts: []}
      - eval_time: 15m
        alertname: ProxyHealthExporterAbsent
        exp_alerts:
          - exp_labels: {severity: critical, namespace: kube-system}
            exp_annotations:
              summary: No exporter is left to scrape.
              description: "Prometheus has no proxyhealth_exporter target, so no node's Service rules are being checked. Run: kubectl get pod -A -l proxyhealth-exporter/scrape"
              runbook_url: docs/alerts.md#proxyhealthexporterabsent
