# Only evidence of recovery resolves an alert. count_over_time counts the minutes
# for which it fired, so that a gap fails the test.
rule_files: [../proxyhealth.yaml]
evaluation_interval: 1m
tests:
  # The pod goes at 15m. The next is unknown from 18m, stale from 24m and healthy from 30m.
  - name: a node's alerts outlast an upgrade of the exporter
    interval: 1m
    input_series:
      - series: 'up{instance="a", node="a", job="proxyhealth-exporter", pod="old"}'
        values: 1x14 stale
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale", pod="old"}'
        values: 1x14 stale
      - series: 'proxyhealth_family_down{instance="a", node="a", ip_family="IPv6", pod="old"}'
        values: 1x14 stale
      - series: 'up{instance="a", node="a", job="proxyhealth-exporter", pod="new"}'
        values: _x18 1x30
      - series: 'process_start_time_seconds{instance="a", node="a", job="proxyhealth-exporter", pod="new"}'
        values: _x18 2000x30
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="unknown", pod="new"}'
        values: _x18 1x5 0x24
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale", pod="new"}'
        values: _x18 0x5 1x5 0x18
      - series: 'proxyhealth_family_down{instance="a", node="a", ip_family="IPv6", pod="new"}'
        values: _x18 0x5 1x5 0x18
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="healthy", pod="new"}'
        values: _x18 0x11 1x18
    promql_expr_test:
      - eval_time: 29m
        expr: sum by (alertname) (count_over_time(ALERTS{alertname="ProxyHealthFamilyDown", alertstate="firing"}[1h]))
        exp_samples:
          - {labels: '{alertname="ProxyHealthFamilyDown"}', value: 28}
      - eval_time: 29m
        expr: sum by (alertname) (count_over_time(ALERTS{alertname="ProxyHealthFamilyStale", alertstate="firing"}[1h]))
        exp_samples:
          - {labels: '{alertname="ProxyHealthFamilyStale"}', value: 20}
      - eval_time: 30m
        expr: ALERTS{alertname="ProxyHealthFamilyDown"}
        exp_samples: []
      - eval_time: 30m
        expr: ALERTS{alertname="ProxyHealthFamilyStale"}
        exp_samples: []

  - name: so does the fleet's
    interval: 1m
    input_series:
      - series: 'up{instance="a", node="a", job="proxyhealth-exporter", pod="old"}'
        values: 1x14 stale
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale", pod="old"}'
        values: 1x14 stale
      - series: 'proxyhealth_family_down{instance="a", node="a", ip_family="IPv6", pod="old"}'
        values: 1x14 stale
      - series: 'up{instance="a", node="a", job="proxyhealth-exporter", pod="new"}'
        values: _x18 1x30
      - series: 'process_start_time_seconds{instance="a", node="a", job="proxyhealth-exporter", pod="new"}'
        values: _x18 2000x30
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="unknown", pod="new"}'
        values: _x18 1x5 0x24
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale", pod="new"}'
        values: _x18 0x5 1x5 0x18
      - series: 'proxyhealth_family_down{instance="a", node="a", ip_family="IPv6", pod="new"}'
        values: _x18 0x5 1x5 0x18
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="healthy", pod="new"}'
        values: _x18 0x11 1x18
      - series: 'up{instance="b", node="b", job="proxyhealth-exporter", pod="old"}'
        values: 1x14 stale
      - series: 'proxyhealth_family_state{instance="b", node="b", ip_family="IPv6", state="stale", pod="old"}'
        values: 1x14 stale
      - series: 'proxyhealth_family_down{instance="b", node="b", ip_family="IPv6", pod="old"}'
        values: 1x14 stale
      - series: 'up{instance="b", node="b", job="proxyhealth-exporter", pod="new"}'
        values: _x18 1x30
      - series: 'process_start_time_seconds{instance="b", node="b", job="proxyhealth-exporter", pod="new"}'
        values: _x18 2000x30
      - series: 'proxyhealth_family_state{instance="b", node="b", ip_family="IPv6", state="unknown", pod="new"}'
        values: _x18 1x5 0x24
      - series: 'proxyhealth_family_state{instance="b", node="b", ip_family="IPv6", state="stale", pod="new"}'
        values: _x18 0x5 1x5 0x18
      - series: 'proxyhealth_family_down{instance="b", node="b", ip_family="IPv6", pod="new"}'
        values: _x18 0x5 1x5 0x18
      - series: 'proxyhealth_family_state{instance="b", node="b", ip_family="IPv6", state="healthy", pod="new"}'
        values: _x18 0x11 1x18
    promql_expr_test:
      - eval_time: 29m
        expr: sum by (alertname) (count_over_time(ALERTS{alertname="ProxyHealthFleetStale", alertstate="firing"}[1h]))
        exp_samples:
          - {labels: '{alertname="ProxyHealthFleetStale"}', value: 28}
      - eval_time: 30m
        expr: ALERTS{alertname="ProxyHealthFleetStale"}
        exp_samples: []
      - eval_time: 40m
        expr: count by (alertname) (last_over_time(ALERTS{alertstate="firing", severity="critical", ip_family="IPv6"}[1h]))
        exp_samples:
          - {labels: '{alertname="ProxyHealthFleetStale"}', value: 1}

  - name: a page outlasts failed scrapes
    interval: 1m
    input_series:
      - series: 'up{instance="a", node="a", job="proxyhealth-exporter"}'
        values: 1x4 0x40
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale"}'
        values: 1x4 stale
      - series: 'proxyhealth_family_down{instance="a", node="a", ip_family="IPv6"}'
        values: 1x4 stale
    promql_expr_test:
      - eval_time: 40m
        expr: sum by (alertname) (count_over_time(ALERTS{alertname="ProxyHealthFamilyDown", alertstate="firing"}[1h]))
        exp_samples:
          - {labels: '{alertname="ProxyHealthFamilyDown"}', value: 39}

  - name: it ends ten minutes after the node has left the cluster
    interval: 1m
    input_series:
      - series: 'up{instance="a", node="a", job="proxyhealth-exporter"}'
        values: 1x4 stale
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale"}'
        values: 1x4 stale
      - series: 'proxyhealth_family_down{instance="a", node="a", ip_family="IPv6"}'
        values: 1x4 stale
    promql_expr_test:
      - eval_time: 13m
        expr: count by (alertname) (ALERTS{alertstate="firing", severity="critical", ip_family="IPv6"})
        exp_samples:
          - {labels: '{alertname="ProxyHealthFamilyDown"}', value: 1}
      - eval_time: 15m
        expr: ALERTS{alertname="ProxyHealthFamilyDown"}
        exp_samples: []

  - name: a node's page stays when the fleet follows
    interval: 1m
    input_series:
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale"}'
        values: 1x20
      - series: 'proxyhealth_family_down{instance="a", node="a", ip_family="IPv6"}'
        values: 1x20
      - series: 'proxyhealth_family_state{instance="b", node="b", ip_family="IPv6", state="stale"}'
        values: 0x9 1x10
      - series: 'proxyhealth_family_down{instance="b", node="b", ip_family="IPv6"}'
        values: 0x9 1x10
    promql_expr_test:
      - eval_time: 20m
        expr: count by (alertname) (ALERTS{alertstate="firing", severity="critical", ip_family="IPv6"})
        exp_samples:
          - {labels: '{alertname="ProxyHealthFamilyDown"}', value: 1}
          - {labels: '{alertname="ProxyHealthFleetStale"}', value: 1}

  - name: a fault that has not paged does not page from memory
    interval: 1m
    input_series:
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale"}'
        values: 1 0x8
      - series: 'proxyhealth_family_down{instance="a", node="a", ip_family="IPv6"}'
        values: 1 0x8
      - series: 'proxyhealth_blocked_frontends{instance="a", node="a", ip_family="IPv6", cause="firewall"}'
        values: 1 0x8
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="unknown"}'
        values: 0 1x8
      - series: 'proxyhealth_family_state{instance="b", node="b", ip_family="IPv6", state="stale"}'
        values: 1 0x8
      - series: 'proxyhealth_family_down{instance="b", node="b", ip_family="IPv6"}'
        values: 1 0x8
      - series: 'proxyhealth_blocked_frontends{instance="b", node="b", ip_family="IPv6", cause="firewall"}'
        values: 1 0x8
      - series: 'proxyhealth_family_state{instance="b", node="b", ip_family="IPv6", state="unknown"}'
        values: 0 1x8
    promql_expr_test:
      - eval_time: 9m
        expr: count by (alertname) (last_over_time(ALERTS{alertstate="firing", severity="critical", ip_family="IPv6"}[1h]))
        exp_samples: []

  - name: a block outlasts a new exporter's first zeros
    interval: 1m
    input_series:
      - series: 'process_start_time_seconds{instance="a", node="a", job="proxyhealth-exporter"}'
        values: 1000x9 1600x20
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="healthy"}'
        values: 1x30
      - series: 'proxyhealth_blocked_frontends{instance="a", node="a", ip_family="IPv6", cause="firewall"}'
        values: 3x9 0 0 3x7 0x10
    promql_expr_test:
      - eval_time: 19m
        expr: sum by (alertname) (count_over_time(ALERTS{alertname="ProxyHealthTrafficBlocked", alertstate="firing"}[1h]))
        exp_samples:
          - {labels: '{alertname="ProxyHealthTrafficBlocked"}', value: 15}
      - eval_time: 20m
        expr: ALERTS{alertname="ProxyHealthTrafficBlocked"}
        exp_samples: []

  - name: the fleet's block outlasts an API outage
    interval: 1m
    input_series:
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="unknown"}'
        values: 0x9 1x4 0x5
      - series: 'proxyhealth_blocked_frontends{instance="a", node="a", ip_family="IPv6", cause="firewall"}'
        values: 3x9 0x10
      - series: 'proxyhealth_family_state{instance="b", node="b", ip_family="IPv6", state="unknown"}'
        values: 0x9 1x4 0x5
      - series: 'proxyhealth_blocked_frontends{instance="b", node="b", ip_family="IPv6", cause="firewall"}'
        values: 3x9 0x10
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="healthy"}'
        values: 1x9 0x4 1x5
      - series: 'proxyhealth_family_state{instance="b", node="b", ip_family="IPv6", state="healthy"}'
        values: 1x9 0x4 1x5
    promql_expr_test:
      - eval_time: 14m
        expr: sum by (alertname) (count_over_time(ALERTS{alertname="ProxyHealthFleetBlocked", alertstate="firing"}[1h]))
        exp_samples:
          - {labels: '{alertname="ProxyHealthFleetBlocked"}', value: 10}
      - eval_time: 15m
        expr: ALERTS{alertname="ProxyHealthFleetBlocked"}
        exp_samples: []

  - name: so does its leftover ruleset
    interval: 1m
    input_series:
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale"}'
        values: 1x9 0x9 0x5
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="unknown"}'
        values: 0x9 1x9 0x5
      - series: 'proxyhealth_mismatches{instance="a", node="a", ip_family="IPv6", reason="shadowed"}'
        values: 1x9 0x15
      - series: 'proxyhealth_family_state{instance="b", node="b", ip_family="IPv6", state="stale"}'
        values: 1x9 0x9 0x5
      - series: 'proxyhealth_family_state{instance="b", node="b", ip_family="IPv6", state="unknown"}'
        values: 0x9 1x9 0x5
      - series: 'proxyhealth_mismatches{instance="b", node="b", ip_family="IPv6", reason="shadowed"}'
        values: 1x9 0x15
    promql_expr_test:
      - eval_time: 19m
        expr: sum by (alertname) (count_over_time(ALERTS{alertname="ProxyHealthFleetShadowed", alertstate="firing"}[1h]))
        exp_samples:
          - {labels: '{alertname="ProxyHealthFleetShadowed"}', value: 12}
      - eval_time: 20m
        expr: ALERTS{alertname="ProxyHealthFleetShadowed"}
        exp_samples: []

  - name: an unknown family and stuck flows outlast failed scrapes
    interval: 1m
    input_series:
      - series: 'up{instance="a", node="a", job="proxyhealth-exporter"}'
        values: 1x19 0x9 1x5
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="unknown"}'
        values: 1x19 stale _x9 0x5
      - series: 'proxyhealth_conntrack_stale_udp_flows{instance="a", node="a", ip_family="IPv6"}'
        values: 4x19 stale _x9 0x5
    promql_expr_test:
      - eval_time: 29m
        expr: sum by (alertname) (count_over_time(ALERTS{alertname="ProxyHealthFamilyUnknown", alertstate="firing"}[1h]))
        exp_samples:
          - {labels: '{alertname="ProxyHealthFamilyUnknown"}', value: 15}
      - eval_time: 29m
        expr: sum by (alertname) (count_over_time(ALERTS{alertname="ProxyHealthStaleUDPFlows", alertstate="firing"}[1h]))
        exp_samples:
          - {labels: '{alertname="ProxyHealthStaleUDPFlows"}', value: 15}
      - eval_time: 30m
        expr: ALERTS{alertname="ProxyHealthFamilyUnknown"}
        exp_samples: []
      - eval_time: 30m
        expr: ALERTS{alertname="ProxyHealthStaleUDPFlows"}
        exp_samples: []

  - name: an unreachable exporter outlasts a new pod that is no better
    interval: 1m
    input_series:
      - series: 'up{instance="a", node="a", job="proxyhealth-exporter", pod="old"}'
        values: 0x19 stale
      - series: 'up{instance="a", node="a", job="proxyhealth-exporter", pod="new"}'
        values: _x21 0x8 1x5
    promql_expr_test:
      - eval_time: 29m
        expr: sum by (alertname) (count_over_time(ALERTS{alertname="ProxyHealthExporterDown", alertstate="firing"}[1h]))
        exp_samples:
          - {labels: '{alertname="ProxyHealthExporterDown"}', value: 15}
      - eval_time: 30m
        expr: ALERTS{alertname="ProxyHealthExporterDown"}
        exp_samples: []
