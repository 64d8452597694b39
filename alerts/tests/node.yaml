rule_files: [../proxyhealth.yaml]
evaluation_interval: 1m
tests:
  - name: one stale family on a one-node cluster warns, and clears
    interval: 1m
    input_series:
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale"}'
        values: 1x20 0x10
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv4", state="healthy"}'
        values: 1x60
      - series: 'proxyhealth_service_ports_programmed{instance="a", node="a", ip_family="IPv6"}'
        values: 9x60
      - series: 'proxyhealth_service_ports_expected{instance="a", node="a", ip_family="IPv6"}'
        values: 10x60
    alert_rule_test:
      - {eval_time: 9m, alertname: ProxyHealthFamilyStale, exp_alerts: []}
      - eval_time: 10m
        alertname: ProxyHealthFamilyStale
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, node: a, ip_family: IPv6, state: stale}
            exp_annotations:
              summary: Service rules are out of date on a node.
              description: "IPv6 Service rules on a do not match the API. Run: kubectl proxyhealth explain a"
              runbook_url: docs/alerts.md#proxyhealthfamilystale
      - {eval_time: 20m, alertname: ProxyHealthFamilyDown, exp_alerts: []}
      - {eval_time: 20m, alertname: ProxyHealthFleetStale, exp_alerts: []}
      - {eval_time: 21m, alertname: ProxyHealthFamilyStale, exp_alerts: []}

  - name: an IPv4-only node behaves the same
    interval: 1m
    input_series:
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv4", state="stale"}'
        values: 1x60
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="unused"}'
        values: 1x60
    alert_rule_test:
      - eval_time: 10m
        alertname: ProxyHealthFamilyStale
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, node: a, ip_family: IPv4, state: stale}
            exp_annotations:
              summary: Service rules are out of date on a node.
              description: "IPv4 Service rules on a do not match the API. Run: kubectl proxyhealth explain a"
              runbook_url: docs/alerts.md#proxyhealthfamilystale

  - name: a failed scrape and a new pod do not restart the hold
    interval: 1m
    input_series:
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale", pod="old"}'
        values: 1 1 1 stale 1 1 stale
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale", pod="new"}'
        values: _x6 1x20
    alert_rule_test:
      - eval_time: 10m
        alertname: ProxyHealthFamilyStale
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, node: a, ip_family: IPv6, state: stale}
            exp_annotations:
              summary: Service rules are out of date on a node.
              description: "IPv6 Service rules on a do not match the API. Run: kubectl proxyhealth explain a"
              runbook_url: docs/alerts.md#proxyhealthfamilystale

  - name: nothing programmed pages
    interval: 1m
    input_series:
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale"}'
        values: 1x60
      - series: 'proxyhealth_service_ports_programmed{instance="a", node="a", ip_family="IPv6"}'
        values: 0x60
      - series: 'proxyhealth_service_ports_expected{instance="a", node="a", ip_family="IPv6"}'
        values: 10x60
    alert_rule_test:
      - {eval_time: 1m, alertname: ProxyHealthFamilyDown, exp_alerts: []}
      - eval_time: 2m
        alertname: ProxyHealthFamilyDown
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, node: a, ip_family: IPv6, state: stale}
            exp_annotations:
              summary: No Service of one IP family works on a node.
              description: "IPv6 Service rules on a are missing or not hooked in. Run: kubectl proxyhealth explain a"
              runbook_url: docs/alerts.md#proxyhealthfamilydown

  - name: only reject rules left pages
    interval: 1m
    input_series:
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale"}'
        values: 1x60
      - series: 'proxyhealth_service_ports_programmed{instance="a", node="a", ip_family="IPv6"}'
        values: 1x60
      - series: 'proxyhealth_service_ports_expected{instance="a", node="a", ip_family="IPv6"}'
        values: 10x60
      - series: 'proxyhealth_endpoints_programmed{instance="a", node="a", ip_family="IPv6"}'
        values: 0x60
      - series: 'proxyhealth_endpoints_expected{instance="a", node="a", ip_family="IPv6"}'
        values: 20x60
    alert_rule_test:
      - eval_time: 2m
        alertname: ProxyHealthFamilyDown
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, node: a, ip_family: IPv6, state: stale}
            exp_annotations:
              summary: No Service of one IP family works on a node.
              description: "IPv6 Service rules on a are missing or not hooked in. Run: kubectl proxyhealth explain a"
              runbook_url: docs/alerts.md#proxyhealthfamilydown

  - name: every Service unhooked pages
    interval: 1m
    input_series:
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale"}'
        values: 1x60
      - series: 'proxyhealth_mismatches_overdue{instance="a", node="a", ip_family="IPv6", reason="unhooked"}'
        values: 12x60
      - series: 'proxyhealth_service_ports_programmed{instance="a", node="a", ip_family="IPv6"}'
        values: 10x60
      - series: 'proxyhealth_service_ports_expected{instance="a", node="a", ip_family="IPv6"}'
        values: 10x60
    alert_rule_test:
      - eval_time: 2m
        alertname: ProxyHealthFamilyDown
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, node: a, ip_family: IPv6, state: stale}
            exp_annotations:
              summary: No Service of one IP family works on a node.
              description: "IPv6 Service rules on a are missing or not hooked in. Run: kubectl proxyhealth explain a"
              runbook_url: docs/alerts.md#proxyhealthfamilydown

  - name: unhooked with no API to count Services pages
    interval: 1m
    input_series:
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale"}'
        values: 1x60
      - series: 'proxyhealth_mismatches_overdue{instance="a", node="a", ip_family="IPv6", reason="unhooked"}'
        values: 1x60
    alert_rule_test:
      - eval_time: 2m
        alertname: ProxyHealthFamilyDown
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, node: a, ip_family: IPv6, state: stale}
            exp_annotations:
              summary: No Service of one IP family works on a node.
              description: "IPv6 Service rules on a are missing or not hooked in. Run: kubectl proxyhealth explain a"
              runbook_url: docs/alerts.md#proxyhealthfamilydown

  - name: a few Services unhooked do not page
    interval: 1m
    input_series:
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale"}'
        values: 1x60
      - series: 'proxyhealth_mismatches_overdue{instance="a", node="a", ip_family="IPv6", reason="unhooked"}'
        values: 1x60
      - series: 'proxyhealth_service_ports_programmed{instance="a", node="a", ip_family="IPv6"}'
        values: 9x60
      - series: 'proxyhealth_service_ports_expected{instance="a", node="a", ip_family="IPv6"}'
        values: 10x60
    alert_rule_test:
      - {eval_time: 20m, alertname: ProxyHealthFamilyDown, exp_alerts: []}

  - name: an unused family is quiet
    interval: 1m
    input_series:
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="unused"}'
        values: 1x60
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale"}'
        values: 0x60
      - series: 'proxyhealth_service_ports_programmed{instance="a", node="a", ip_family="IPv6"}'
        values: 0x60
      - series: 'proxyhealth_service_ports_expected{instance="a", node="a", ip_family="IPv6"}'
        values: 0x60
    alert_rule_test:
      - {eval_time: 30m, alertname: ProxyHealthFamilyDown, exp_alerts: []}
      - {eval_time: 30m, alertname: ProxyHealthFamilyStale, exp_alerts: []}
      - {eval_time: 30m, alertname: ProxyHealthFamilyUnknown, exp_alerts: []}

  - name: shadowed alone never pages
    interval: 1m
    input_series:
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale"}'
        values: 1x60
      - series: 'proxyhealth_mismatches{instance="a", node="a", ip_family="IPv6", reason="shadowed"}'
        values: 3x60
      - series: 'proxyhealth_mismatches_overdue{instance="a", node="a", ip_family="IPv6", reason="shadowed"}'
        values: 3x60
      - series: 'proxyhealth_service_ports_programmed{instance="a", node="a", ip_family="IPv6"}'
        values: 0x60
      - series: 'proxyhealth_service_ports_expected{instance="a", node="a", ip_family="IPv6"}'
        values: 10x60
    alert_rule_test:
      - {eval_time: 20m, alertname: ProxyHealthFamilyDown, exp_alerts: []}
      - {eval_time: 20m, alertname: ProxyHealthFleetShadowed, exp_alerts: []}
      - eval_time: 20m
        alertname: ProxyHealthFamilyStale
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, node: a, ip_family: IPv6, state: stale}
            exp_annotations:
              summary: Service rules are out of date on a node.
              description: "IPv6 Service rules on a do not match the API. Run: kubectl proxyhealth explain a"
              runbook_url: docs/alerts.md#proxyhealthfamilystale

  - name: shadowed does not hide another reason
    interval: 1m
    input_series:
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale"}'
        values: 1x60
      - series: 'proxyhealth_mismatches_overdue{instance="a", node="a", ip_family="IPv6", reason="missing_service"}'
        values: 10x60
      - series: 'proxyhealth_mismatches{instance="a", node="a", ip_family="IPv6", reason="shadowed"}'
        values: 3x60
      - series: 'proxyhealth_mismatches_overdue{instance="a", node="a", ip_family="IPv6", reason="shadowed"}'
        values: 3x60
      - series: 'proxyhealth_service_ports_programmed{instance="a", node="a", ip_family="IPv6"}'
        values: 0x60
      - series: 'proxyhealth_service_ports_expected{instance="a", node="a", ip_family="IPv6"}'
        values: 10x60
    alert_rule_test:
      - eval_time: 2m
        alertname: ProxyHealthFamilyDown
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, node: a, ip_family: IPv6, state: stale}
            exp_annotations:
              summary: No Service of one IP family works on a node.
              description: "IPv6 Service rules on a are missing or not hooked in. Run: kubectl proxyhealth explain a"
              runbook_url: docs/alerts.md#proxyhealthfamilydown
