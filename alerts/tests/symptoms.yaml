rule_files: [../proxyhealth.yaml]
evaluation_interval: 1m
tests:
  - name: three wipes in an hour warn, two do not
    interval: 1m
    input_series:
      - series: 'proxyhealth_drift_events_total{instance="a", node="a", ip_family="IPv6"}'
        values: 0x60 1x9 2x9 3x30
      - series: 'proxyhealth_drift_events_total{instance="b", node="b", ip_family="IPv6"}'
        values: 0x60 1x9 2x40
    alert_rule_test:
      - {eval_time: 85m, alertname: ProxyHealthRepeatedWipes, exp_alerts: []}
      - eval_time: 86m
        alertname: ProxyHealthRepeatedWipes
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, node: a, ip_family: IPv6}
            exp_annotations:
              summary: Something keeps damaging a node's Service rules.
              description: "Correct IPv6 rules on a went wrong 3 times in an hour with no API change. Run: kubectl proxyhealth explain a"
              runbook_url: docs/alerts.md#proxyhealthrepeatedwipes

  - name: slow programming warns for the slow family
    interval: 1m
    input_series:
      - series: 'proxyhealth_network_programming_duration_seconds_bucket{instance="a", node="a", ip_family="IPv6", le="30"}'
        values: 0x60
      - series: 'proxyhealth_network_programming_duration_seconds_bucket{instance="a", node="a", ip_family="IPv6", le="60"}'
        values: 0+10x60
      - series: 'proxyhealth_network_programming_duration_seconds_bucket{instance="a", node="a", ip_family="IPv6", le="+Inf"}'
        values: 0+10x60
      - series: 'proxyhealth_network_programming_duration_seconds_bucket{instance="a", node="a", ip_family="IPv4", le="30"}'
        values: 0+10x60
      - series: 'proxyhealth_network_programming_duration_seconds_bucket{instance="a", node="a", ip_family="IPv4", le="60"}'
        values: 0+10x60
      - series: 'proxyhealth_network_programming_duration_seconds_bucket{instance="a", node="a", ip_family="IPv4", le="+Inf"}'
        values: 0+10x60
    alert_rule_test:
      - {eval_time: 15m, alertname: ProxyHealthSlowProgramming, exp_alerts: []}
      - eval_time: 20m
        alertname: ProxyHealthSlowProgramming
        exp_alerts:
          - exp_labels: {severity: warning, ip_family: IPv6}
            exp_annotations:
              summary: Endpoint changes are slow to reach the kernel.
              description: "A tenth of IPv6 endpoint changes take over 57s to be programmed. Run: kubectl proxyhealth status"
              runbook_url: docs/alerts.md#proxyhealthslowprogramming

  - name: one slow burst in an idle cluster is quiet
    interval: 1m
    input_series:
      - series: 'proxyhealth_network_programming_duration_seconds_bucket{instance="a", node="a", ip_family="IPv6", le="30"}'
        values: 0x60
      - series: 'proxyhealth_network_programming_duration_seconds_bucket{instance="a", node="a", ip_family="IPv6", le="60"}'
        values: 0 50x60
      - series: 'proxyhealth_network_programming_duration_seconds_bucket{instance="a", node="a", ip_family="IPv6", le="+Inf"}'
        values: 0 50x60
    alert_rule_test:
      - {eval_time: 16m, alertname: ProxyHealthSlowProgramming, exp_alerts: []}
      - {eval_time: 30m, alertname: ProxyHealthSlowProgramming, exp_alerts: []}

  - name: steady sync failures warn; one failure and failed cleanups do not
    interval: 1m
    input_series:
      - series: 'proxyhealth_kube_proxy_sync_failures_total{instance="a", node="a", ip_family="IPv6", kind="full"}'
        values: 0+2x60
      - series: 'proxyhealth_kube_proxy_sync_failures_total{instance="b", node="b", ip_family="IPv6", kind="full"}'
        values: 0 1x60
      - series: 'proxyhealth_kube_proxy_sync_failures_total{instance="c", node="c", ip_family="IPv6", kind="cleanup"}'
        values: 0+2x60
    alert_rule_test:
      - {eval_time: 15m, alertname: ProxyHealthSyncFailures, exp_alerts: []}
      - eval_time: 16m
        alertname: ProxyHealthSyncFailures
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, node: a, ip_family: IPv6}
            exp_annotations:
              summary: kube-proxy keeps failing to write its rules.
              description: "kube-proxy on a keeps failing to sync (IP family: IPv6). Run: kubectl proxyhealth explain a"
              runbook_url: docs/alerts.md#proxyhealthsyncfailures

  - name: an unused family may fail, named or not
    interval: 1m
    input_series:
      - series: 'proxyhealth_kube_proxy_sync_failures_total{instance="a", node="a", ip_family="IPv6", kind="full"}'
        values: 0+2x60
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="unused"}'
        values: 1x60
      - series: 'proxyhealth_kube_proxy_sync_failures_total{instance="b", node="b", ip_family="unknown", kind="full"}'
        values: 0+2x60
      - series: 'proxyhealth_family_state{instance="b", node="b", ip_family="IPv6", state="unused"}'
        values: 1x60
    alert_rule_test:
      - {eval_time: 30m, alertname: ProxyHealthSyncFailures, exp_alerts: []}

  - name: failures with no family warn on a stale node
    interval: 1m
    input_series:
      - series: 'proxyhealth_kube_proxy_sync_failures_total{instance="a", node="a", ip_family="unknown", kind="full"}'
        values: 0+2x60
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv6", state="unused"}'
        values: 1x60
      - series: 'proxyhealth_family_state{instance="a", node="a", ip_family="IPv4", state="stale"}'
        values: 1x60
    alert_rule_test:
      - eval_time: 30m
        alertname: ProxyHealthSyncFailures
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, node: a, ip_family: unknown}
            exp_annotations:
              summary: kube-proxy keeps failing to write its rules.
              description: "kube-proxy on a keeps failing to sync (IP family: unknown). Run: kubectl proxyhealth explain a"
              runbook_url: docs/alerts.md#proxyhealthsyncfailures

  - name: a rise in INVALID drops warns; a steady rate, a trickle, a new node and another counter do not
    interval: 1m
    input_series:
      - series: 'proxyhealth_nfacct_packets_total{instance="a", node="a", ip_family="IPv6", counter="ct_state_invalid_dropped_pkts"}'
        values: 0+60x60 4200+600x40
      - series: 'proxyhealth_nfacct_packets_total{instance="b", node="b", ip_family="IPv6", counter="ct_state_invalid_dropped_pkts"}'
        values: 0+600x100
      - series: 'proxyhealth_nfacct_packets_total{instance="c", node="c", ip_family="IPv6", counter="ct_state_invalid_dropped_pkts"}'
        values: 0x60 30+30x40
      - series: 'proxyhealth_nfacct_packets_total{instance="d", node="d", ip_family="IPv6", counter="ct_state_invalid_dropped_pkts"}'
        values: _x55 0+600x45
      - series: 'proxyhealth_nfacct_packets_total{instance="e", node="e", ip_family="IPv6", counter="localhost_nps_accepted_pkts"}'
        values: 0x60 600+600x40
    alert_rule_test:
      - {eval_time: 70m, alertname: ProxyHealthInvalidDropsRising, exp_alerts: []}
      - eval_time: 82m
        alertname: ProxyHealthInvalidDropsRising
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, node: a, ip_family: IPv6}
            exp_annotations:
              summary: A node drops far more INVALID packets than it used to.
              description: "a drops 10 packets a second as INVALID to conntrack (IP family: IPv6). Run: kubectl proxyhealth explain a"
              runbook_url: docs/alerts.md#proxyhealthinvaliddropsrising

  - name: UDP flows that stay stale warn; those that clear do not
    interval: 1m
    input_series:
      - series: 'proxyhealth_conntrack_stale_udp_flows{instance="a", node="a", ip_family="IPv6"}'
        values: 4x60
      - series: 'proxyhealth_conntrack_stale_udp_flows{instance="b", node="b", ip_family="IPv6"}'
        values: 9x5 0x50
    alert_rule_test:
      - {eval_time: 14m, alertname: ProxyHealthStaleUDPFlows, exp_alerts: []}
      - eval_time: 15m
        alertname: ProxyHealthStaleUDPFlows
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, node: a, ip_family: IPv6}
            exp_annotations:
              summary: UDP flows to a Service are stuck on the wrong destination.
              description: "4 IPv6 UDP flows on a go to something that is not an endpoint. Run: kubectl proxyhealth explain a"
              runbook_url: docs/alerts.md#proxyhealthstaleudpflows
