rule_files: [../proxyhealth.yaml]
evaluation_interval: 1m
tests:
  - name: one of three nodes is not the fleet
    interval: 1m
    input_series:
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale"}'
        values: 1x60
      - series: 'proxyhealth_family_state{instance="b", node="b", ip_family="IPv6", state="healthy"}'
        values: 1x60
      - series: 'proxyhealth_family_state{instance="c", node="c", ip_family="IPv6", state="healthy"}'
        values: 1x60
    alert_rule_test:
      - {eval_time: 20m, alertname: ProxyHealthFleetStale, exp_alerts: []}
      - eval_time: 20m
        alertname: ProxyHealthFamilyStale
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, node: a, ip_family: IPv6, state: stale}
            exp_annotations:
              summary: Service rules are out of date on a node.
              description: "IPv6 Service rules on a do not match the API. Run: kubectl proxyhealth explain a"
              runbook_url: docs/alerts.md#proxyhealthfamilystale

  - name: two of three nodes page once
    interval: 1m
    input_series:
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale"}'
        values: 1x60
      - series: 'proxyhealth_family_state{instance="b", node="b", ip_family="IPv6", state="stale"}'
        values: 1x60
      - series: 'proxyhealth_family_state{instance="c", node="c", ip_family="IPv6", state="healthy"}'
        values: 1x60
      - series: 'proxyhealth_service_ports_programmed{instance="a", node="a", ip_family="IPv6"}'
        values: 0x60
      - series: 'proxyhealth_service_ports_expected{instance="a", node="a", ip_family="IPv6"}'
        values: 10x60
      - series: 'proxyhealth_service_ports_programmed{instance="b", node="b", ip_family="IPv6"}'
        values: 0x60
      - series: 'proxyhealth_service_ports_expected{instance="b", node="b", ip_family="IPv6"}'
        values: 10x60
    alert_rule_test:
      - {eval_time: 1m, alertname: ProxyHealthFleetStale, exp_alerts: []}
      - eval_time: 2m
        alertname: ProxyHealthFleetStale
        exp_alerts:
          - exp_labels: {severity: critical, ip_family: IPv6}
            exp_annotations:
              summary: Service rules are out of date on many nodes.
              description: "IPv6 Service rules do not match the API on 2 nodes. Run: kubectl proxyhealth status"
              runbook_url: docs/alerts.md#proxyhealthfleetstale
      - {eval_time: 2m, alertname: ProxyHealthFamilyDown, exp_alerts: []}
      - {eval_time: 20m, alertname: ProxyHealthFamilyDown, exp_alerts: []}
      - {eval_time: 20m, alertname: ProxyHealthFamilyStale, exp_alerts: []}

  - name: a node that stays broken is reported once the fleet recovers
    interval: 1m
    input_series:
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale"}'
        values: 1x60
      - series: 'proxyhealth_family_state{instance="b", node="b", ip_family="IPv6", state="stale"}'
        values: 1x9 0x50
    alert_rule_test:
      - {eval_time: 10m, alertname: ProxyHealthFleetStale, exp_alerts: []}
      - eval_time: 20m
        alertname: ProxyHealthFamilyStale
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, node: a, ip_family: IPv6, state: stale}
            exp_annotations:
              summary: Service rules are out of date on a node.
              description: "IPv6 Service rules on a do not match the API. Run: kubectl proxyhealth explain a"
              runbook_url: docs/alerts.md#proxyhealthfamilystale

  - name: a rollout passing over the nodes is quiet
    interval: 1m
    input_series:
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale"}'
        values: 1x2 0x20
      - series: 'proxyhealth_family_state{instance="b", node="b", ip_family="IPv6", state="stale"}'
        values: 1x2 0x20
      - series: 'proxyhealth_family_state{instance="c", node="c", ip_family="IPv6", state="stale"}'
        values: 0x2 1x2 0x20
      - series: 'proxyhealth_family_state{instance="d", node="d", ip_family="IPv6", state="stale"}'
        values: 0x2 1x2 0x20
      - series: 'proxyhealth_family_state{instance="e", node="e", ip_family="IPv6", state="stale"}'
        values: 0x5 1x2 0x20
      - series: 'proxyhealth_family_state{instance="f", node="f", ip_family="IPv6", state="stale"}'
        values: 0x5 1x2 0x20
    alert_rule_test:
      - {eval_time: 5m, alertname: ProxyHealthFleetStale, exp_alerts: []}
      - {eval_time: 8m, alertname: ProxyHealthFleetStale, exp_alerts: []}

  - name: clusters are counted apart
    interval: 1m
    input_series:
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale", cluster="east"}'
        values: 1x60
      - series: 'proxyhealth_family_state{instance="b", node="b", ip_family="IPv6", state="stale", cluster="west"}'
        values: 1x60
    alert_rule_test:
      - {eval_time: 20m, alertname: ProxyHealthFleetStale, exp_alerts: []}

  - name: a shadowed fleet warns once and never pages
    interval: 1m
    input_series:
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale"}'
        values: 1x60
      - series: 'proxyhealth_family_state{instance="b", node="b", ip_family="IPv6", state="stale"}'
        values: 1x60
      - series: 'proxyhealth_mismatches{instance="a", node="a", ip_family="IPv6", reason="shadowed"}'
        values: 3x60
      - series: 'proxyhealth_mismatches_overdue{instance="a", node="a", ip_family="IPv6", reason="shadowed"}'
        values: 3x60
      - series: 'proxyhealth_mismatches{instance="b", node="b", ip_family="IPv6", reason="shadowed"}'
        values: 3x60
      - series: 'proxyhealth_mismatches_overdue{instance="b", node="b", ip_family="IPv6", reason="shadowed"}'
        values: 3x60
    alert_rule_test:
      - {eval_time: 7m, alertname: ProxyHealthFleetShadowed, exp_alerts: []}
      - eval_time: 8m
        alertname: ProxyHealthFleetShadowed
        exp_alerts:
          - exp_labels: {severity: warning, ip_family: IPv6}
            exp_annotations:
              summary: Many nodes hold a second kube-proxy ruleset that disagrees.
              description: "Leftover IPv6 rules in another backend may be taking Service traffic on 2 nodes. Run: kubectl proxyhealth status"
              runbook_url: docs/alerts.md#proxyhealthfleetshadowed
      - {eval_time: 20m, alertname: ProxyHealthFleetStale, exp_alerts: []}
      - {eval_time: 20m, alertname: ProxyHealthFamilyStale, exp_alerts: []}
