rule_files: [../proxyhealth.yaml]
evaluation_interval: 1m
tests:
  - name: one blocked node pages, and clears
    interval: 1m
    input_series:
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="healthy"}'
        values: 1x30
      - series: 'proxyhealth_blocked_frontends{instance="a", node="a", ip_family="IPv6", cause="firewall"}'
        values: 12x19 0x10
      - series: 'proxyhealth_blocked_frontends{instance="a", node="a", ip_family="IPv6", cause="no_route"}'
        values: 0x30
      - series: 'proxyhealth_family_state{instance="b", node="b", ip_family="IPv6", state="healthy"}'
        values: 1x30
      - series: 'proxyhealth_blocked_frontends{instance="b", node="b", ip_family="IPv6", cause="firewall"}'
        values: 0x30
    alert_rule_test:
      - {eval_time: 4m, alertname: ProxyHealthTrafficBlocked, exp_alerts: []}
      - eval_time: 5m
        alertname: ProxyHealthTrafficBlocked
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, node: a, ip_family: IPv6, cause: firewall}
            exp_annotations:
              summary: A node blocks Service traffic.
              description: "a blocks connections to 12 IPv6 frontends (firewall). Restarting kube-proxy won't help. Run: kubectl proxyhealth explain a"
              runbook_url: docs/alerts.md#proxyhealthtrafficblocked
    promql_expr_test:
      - eval_time: 20m
        expr: count by (alertname) (last_over_time(ALERTS{alertstate="firing", severity="critical", ip_family="IPv6"}[1h]))
        exp_samples:
          - {labels: '{alertname="ProxyHealthTrafficBlocked"}', value: 1}
      - eval_time: 20m
        expr: ALERTS{alertname="ProxyHealthTrafficBlocked"}
        exp_samples: []

  - name: many blocked nodes page once
    interval: 1m
    input_series:
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="healthy"}'
        values: 1x30
      - series: 'proxyhealth_blocked_frontends{instance="a", node="a", ip_family="IPv6", cause="firewall"}'
        values: 12x30
      - series: 'proxyhealth_family_state{instance="b", node="b", ip_family="IPv6", state="healthy"}'
        values: 1x30
      - series: 'proxyhealth_blocked_frontends{instance="b", node="b", ip_family="IPv6", cause="firewall"}'
        values: 12x30
    alert_rule_test:
      - {eval_time: 4m, alertname: ProxyHealthFleetBlocked, exp_alerts: []}
      - eval_time: 5m
        alertname: ProxyHealthFleetBlocked
        exp_alerts:
          - exp_labels: {severity: critical, ip_family: IPv6, cause: firewall}
            exp_annotations:
              summary: Many nodes block Service traffic.
              description: "IPv6 Service connections are blocked on 2 nodes (firewall). Restarting kube-proxy won't help. Run: kubectl proxyhealth status"
              runbook_url: docs/alerts.md#proxyhealthfleetblocked
    promql_expr_test:
      - eval_time: 30m
        expr: count by (alertname) (last_over_time(ALERTS{alertstate="firing", severity="critical", ip_family="IPv6"}[1h]))
        exp_samples:
          - {labels: '{alertname="ProxyHealthFleetBlocked"}', value: 1}

  - name: also when one follows the other by two minutes
    interval: 1m
    input_series:
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="healthy"}'
        values: 1x30
      - series: 'proxyhealth_blocked_frontends{instance="a", node="a", ip_family="IPv6", cause="firewall"}'
        values: 12x30
      - series: 'proxyhealth_family_state{instance="b", node="b", ip_family="IPv6", state="healthy"}'
        values: 1x30
      - series: 'proxyhealth_blocked_frontends{instance="b", node="b", ip_family="IPv6", cause="firewall"}'
        values: 0 0 12x28
    promql_expr_test:
      - eval_time: 30m
        expr: count by (alertname) (last_over_time(ALERTS{alertstate="firing", severity="critical", ip_family="IPv6"}[1h]))
        exp_samples:
          - {labels: '{alertname="ProxyHealthFleetBlocked"}', value: 1}

  - name: different causes are different faults
    interval: 1m
    input_series:
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="healthy"}'
        values: 1x30
      - series: 'proxyhealth_blocked_frontends{instance="a", node="a", ip_family="IPv6", cause="firewall"}'
        values: 12x30
      - series: 'proxyhealth_family_state{instance="b", node="b", ip_family="IPv6", state="healthy"}'
        values: 1x30
      - series: 'proxyhealth_blocked_frontends{instance="b", node="b", ip_family="IPv6", cause="forwarding_off"}'
        values: 12x30
    promql_expr_test:
      - eval_time: 30m
        expr: count by (alertname) (last_over_time(ALERTS{alertstate="firing", severity="critical", ip_family="IPv6"}[1h]))
        exp_samples:
          - {labels: '{alertname="ProxyHealthTrafficBlocked"}', value: 2}

  - name: new nodes that wait for their routes are quiet
    interval: 1m
    input_series:
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="healthy"}'
        values: 1x30
      - series: 'proxyhealth_blocked_frontends{instance="a", node="a", ip_family="IPv6", cause="no_route"}'
        values: 5x3 0x20
      - series: 'proxyhealth_family_state{instance="b", node="b", ip_family="IPv6", state="healthy"}'
        values: 1x30
      - series: 'proxyhealth_blocked_frontends{instance="b", node="b", ip_family="IPv6", cause="no_route"}'
        values: 5x3 0x20
      - series: 'proxyhealth_family_state{instance="c", node="c", ip_family="IPv6", state="healthy"}'
        values: 1x30
      - series: 'proxyhealth_blocked_frontends{instance="c", node="c", ip_family="IPv6", cause="no_route"}'
        values: 0x3 5x3 0x20
      - series: 'proxyhealth_family_state{instance="d", node="d", ip_family="IPv6", state="healthy"}'
        values: 1x30
      - series: 'proxyhealth_blocked_frontends{instance="d", node="d", ip_family="IPv6", cause="no_route"}'
        values: 0x3 5x3 0x20
    promql_expr_test:
      - eval_time: 20m
        expr: count by (alertname) (last_over_time(ALERTS{alertstate="firing", severity="critical", ip_family="IPv6"}[1h]))
        exp_samples: []
