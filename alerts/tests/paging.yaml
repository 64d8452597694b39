# How soon a family that is down pages, and what must not page.
rule_files: [../proxyhealth.yaml]
evaluation_interval: 20s
tests:
  # The rules go at 9m58s. The family is stale 63 s later, just after a scrape.
  - name: a wiped family pages within four minutes
    interval: 30s
    input_series:
      - series: 'process_start_time_seconds{instance="a", node="a", job="proxyhealth-exporter"}'
        values: 1000x60
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale"}'
        values: 0x22 1x30
      - series: 'proxyhealth_family_down{instance="a", node="a", ip_family="IPv6"}'
        values: 0x22 1x30
    promql_expr_test:
      - eval_time: 13m20s
        expr: count by (alertname) (last_over_time(ALERTS{alertstate="firing", severity="critical", ip_family="IPv6"}[1h]))
        exp_samples: []
      - eval_time: 13m40s
        expr: count by (alertname) (ALERTS{alertstate="firing", severity="critical", ip_family="IPv6"})
        exp_samples:
          - {labels: '{alertname="ProxyHealthFamilyDown"}', value: 1}

  # The rules go at 10m on a and b.
  - name: nodes that are scraped at different moments are one page, as soon
    interval: 30s
    input_series:
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale"}'
        values: 0x22 1x30
      - series: 'proxyhealth_family_down{instance="a", node="a", ip_family="IPv6"}'
        values: 0x22 1x30
      - series: 'proxyhealth_family_state{instance="b", node="b", ip_family="IPv6", state="stale"}'
        values: 0x23 1x30
      - series: 'proxyhealth_family_down{instance="b", node="b", ip_family="IPv6"}'
        values: 0x23 1x30
      - series: 'proxyhealth_family_state{instance="c", node="c", ip_family="IPv6", state="healthy"}'
        values: 1x60
    promql_expr_test:
      - eval_time: 14m
        expr: count by (alertname) (ALERTS{alertstate="firing", severity="critical", ip_family="IPv6"})
        exp_samples:
          - {labels: '{alertname="ProxyHealthFleetStale"}', value: 1}
      - eval_time: 25m
        expr: count by (alertname) (last_over_time(ALERTS{alertstate="firing", severity="critical", ip_family="IPv6"}[1h]))
        exp_samples:
          - {labels: '{alertname="ProxyHealthFleetStale"}', value: 1}

  - name: many nodes that are stale, but not down, page after five minutes
    interval: 1m
    input_series:
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale"}'
        values: 1x10
      - series: 'proxyhealth_family_state{instance="b", node="b", ip_family="IPv6", state="stale"}'
        values: 1x10
    promql_expr_test:
      - eval_time: 4m40s
        expr: count by (alertname) (last_over_time(ALERTS{alertstate="firing", severity="critical", ip_family="IPv6"}[1h]))
        exp_samples: []
      - eval_time: 5m
        expr: count by (alertname) (ALERTS{alertstate="firing", severity="critical", ip_family="IPv6"})
        exp_samples:
          - {labels: '{alertname="ProxyHealthFleetStale"}', value: 1}

  - name: an exporter that starts on a dead node, with no API, pages
    interval: 1m
    input_series:
      - series: 'process_start_time_seconds{instance="a", node="a", job="proxyhealth-exporter"}'
        values: 1000x10
      - series: 'proxyhealth_kube_proxy_sync_duration_seconds_count{instance="a", node="a", ip_family="IPv6"}'
        values: 50x10
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="unknown"}'
        values: 1 0x9
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale"}'
        values: 0 1x9
      - series: 'proxyhealth_service_ports_programmed{instance="a", node="a", ip_family="IPv6"}'
        values: 0x10
      - series: 'proxyhealth_service_ports_expected{instance="a", node="a", ip_family="IPv6"}'
        values: 0x10
    promql_expr_test:
      - eval_time: 3m
        expr: count by (alertname) (ALERTS{alertstate="firing", severity="critical", ip_family="IPv6"})
        exp_samples:
          - {labels: '{alertname="ProxyHealthFamilyDown"}', value: 1}

  - name: it pages later if kube-proxy has never synced
    interval: 1m
    input_series:
      - series: 'process_start_time_seconds{instance="a", node="a", job="proxyhealth-exporter"}'
        values: 1000x10
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale"}'
        values: 0 1x9
      - series: 'proxyhealth_family_down{instance="a", node="a", ip_family="IPv6"}'
        values: 0 1x9
    promql_expr_test:
      - eval_time: 5m40s
        expr: count by (alertname) (last_over_time(ALERTS{alertstate="firing", severity="critical", ip_family="IPv6"}[1h]))
        exp_samples: []
      - eval_time: 6m
        expr: count by (alertname) (ALERTS{alertstate="firing", severity="critical", ip_family="IPv6"})
        exp_samples:
          - {labels: '{alertname="ProxyHealthFamilyDown"}', value: 1}

  - name: leftovers of a family that has no Service any more do not page
    interval: 1m
    input_series:
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale"}'
        values: 1x20
      - series: 'proxyhealth_service_ports_programmed{instance="a", node="a", ip_family="IPv6"}'
        values: 0x20
      - series: 'proxyhealth_service_ports_expected{instance="a", node="a", ip_family="IPv6"}'
        values: 0x20
      - series: 'proxyhealth_mismatches_overdue{instance="a", node="a", ip_family="IPv6", reason="stale_service"}'
        values: 1x20
    promql_expr_test:
      - eval_time: 20m
        expr: count by (alertname) (last_over_time(ALERTS{alertstate="firing", severity="critical", ip_family="IPv6"}[1h]))
        exp_samples: []

  - name: a new node whose first sync takes five minutes is quiet
    interval: 1m
    input_series:
      - series: 'process_start_time_seconds{instance="a", node="a", job="proxyhealth-exporter"}'
        values: 1000x20
      - series: 'proxyhealth_kube_proxy_sync_duration_seconds_count{instance="a", node="a", ip_family="IPv6"}'
        values: 0x4 1x15
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale"}'
        values: 0 1x3 0x15
      - series: 'proxyhealth_family_down{instance="a", node="a", ip_family="IPv6"}'
        values: 0 1x3 0x15
    promql_expr_test:
      - eval_time: 20m
        expr: count by (alertname) (last_over_time(ALERTS{alertstate="firing", severity="critical", ip_family="IPv6"}[1h]))
        exp_samples: []

  - name: so are two nodes that reboot together
    interval: 1m
    input_series:
      - series: 'process_start_time_seconds{instance="a", node="a", job="proxyhealth-exporter"}'
        values: 1000x9 stale 1660x15
      - series: 'proxyhealth_kube_proxy_sync_duration_seconds_count{instance="a", node="a", ip_family="IPv6"}'
        values: 50x9 stale _x5 1x10
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale"}'
        values: 0x9 stale 0 1x3 0x10
      - series: 'proxyhealth_family_down{instance="a", node="a", ip_family="IPv6"}'
        values: 0x9 stale 0 1x3 0x10
      - series: 'process_start_time_seconds{instance="b", node="b", job="proxyhealth-exporter"}'
        values: 1000x9 stale 1660x15
      - series: 'proxyhealth_kube_proxy_sync_duration_seconds_count{instance="b", node="b", ip_family="IPv6"}'
        values: 50x9 stale _x5 1x10
      - series: 'proxyhealth_family_state{instance="b", node="b", ip_family="IPv6", state="stale"}'
        values: 0x9 stale 0 1x3 0x10
      - series: 'proxyhealth_family_down{instance="b", node="b", ip_family="IPv6"}'
        values: 0x9 stale 0 1x3 0x10
    promql_expr_test:
      - eval_time: 25m
        expr: count by (alertname) (last_over_time(ALERTS{alertstate="firing", severity="critical", ip_family="IPv6"}[1h]))
        exp_samples: []

  - name: a restart of kube-proxy and its sidecar is quiet
    interval: 1m
    input_series:
      - series: 'process_start_time_seconds{instance="a", node="a", job="proxyhealth-exporter", pod="old"}'
        values: 1000x9 stale
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="healthy", pod="old"}'
        values: 1x9 stale
      - series: 'process_start_time_seconds{instance="a", node="a", job="proxyhealth-exporter", pod="new"}'
        values: _x10 1600x10
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="unknown", pod="new"}'
        values: _x10 1 0x9
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale", pod="new"}'
        values: _x10 0 1 0x8
      - series: 'proxyhealth_family_down{instance="a", node="a", ip_family="IPv6", pod="new"}'
        values: _x10 0 1 0x8
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="healthy", pod="new"}'
        values: _x10 0 0 1x8
    promql_expr_test:
      - eval_time: 20m
        expr: count by (alertname) (last_over_time(ALERTS{alertstate="firing", severity="critical", ip_family="IPv6"}[1h]))
        exp_samples: []

  - name: a restart that mends the node before the page is quiet
    interval: 1m
    input_series:
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="stale", pod="old"}'
        values: 1 1 stale
      - series: 'proxyhealth_family_down{instance="a", node="a", ip_family="IPv6", pod="old"}'
        values: 1 1 stale
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="healthy", pod="new"}'
        values: _x2 1x10
    promql_expr_test:
      - eval_time: 10m
        expr: count by (alertname) (last_over_time(ALERTS{alertstate="firing", severity="critical", ip_family="IPv6"}[1h]))
        exp_samples: []
