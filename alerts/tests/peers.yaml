rule_files: [../proxyhealth.yaml]
evaluation_interval: 1m
tests:
  - name: a node that is cut off is named from both ends, until it is mended
    interval: 30s
    input_series:
      - series: 'proxyhealth_silent_peer_info{instance="a", node="a", ip_family="IPv6", peer="x"}'
        values: 1x19 stale
      - series: 'proxyhealth_silent_peers{instance="a", node="a", ip_family="IPv6"}'
        values: 1x19 0
      - series: 'proxyhealth_silent_peer_info{instance="b", node="b", ip_family="IPv6", peer="x"}'
        values: 1x19 stale
      - series: 'proxyhealth_silent_peers{instance="b", node="b", ip_family="IPv6"}'
        values: 1x19 0
      - series: 'proxyhealth_silent_peer_info{instance="x", node="x", ip_family="IPv6", peer="a"}'
        values: 1x19 stale
      - series: 'proxyhealth_silent_peer_info{instance="x", node="x", ip_family="IPv6", peer="b"}'
        values: 1x19 stale
      - series: 'proxyhealth_silent_peers{instance="x", node="x", ip_family="IPv6"}'
        values: 40x19 0
    alert_rule_test:
      - {eval_time: 4m, alertname: ProxyHealthPeerSilent, exp_alerts: []}
      - {eval_time: 4m, alertname: ProxyHealthFamilyIsolated, exp_alerts: []}
      - eval_time: 6m
        alertname: ProxyHealthPeerSilent
        exp_alerts:
          - exp_labels: {severity: warning, peer: x, ip_family: IPv6}
            exp_annotations:
              summary: Several nodes get no answer from the pods of one node.
              description: "2 nodes get no answer to their IPv6 connections to pods on x. Run: kubectl proxyhealth status"
              runbook_url: docs/alerts.md#proxyhealthpeersilent
      - eval_time: 6m
        alertname: ProxyHealthFamilyIsolated
        exp_alerts:
          - exp_labels: {severity: warning, instance: x, node: x, ip_family: IPv6}
            exp_annotations:
              summary: A node gets no answer from the pods of several nodes.
              description: "x gets no answer to its IPv6 connections to pods on 40 nodes. Run: kubectl proxyhealth explain x"
              runbook_url: docs/alerts.md#proxyhealthfamilyisolated
      - {eval_time: 12m, alertname: ProxyHealthPeerSilent, exp_alerts: []}
      - {eval_time: 12m, alertname: ProxyHealthFamilyIsolated, exp_alerts: []}

  - name: two peers that are broken make no other node isolated
    interval: 30s
    input_series:
      - series: 'proxyhealth_silent_peer_info{instance="a", node="a", ip_family="IPv6", peer="x"}'
        values: 1x40
      - series: 'proxyhealth_silent_peer_info{instance="a", node="a", ip_family="IPv6", peer="y"}'
        values: 1x40
      - series: 'proxyhealth_silent_peers{instance="a", node="a", ip_family="IPv6"}'
        values: 2x40
      - series: 'proxyhealth_silent_peer_info{instance="b", node="b", ip_family="IPv6", peer="x"}'
        values: 1x40
      - series: 'proxyhealth_silent_peer_info{instance="b", node="b", ip_family="IPv6", peer="y"}'
        values: 1x40
      - series: 'proxyhealth_silent_peers{instance="b", node="b", ip_family="IPv6"}'
        values: 2x40
      - series: 'proxyhealth_silent_peer_info{instance="c", node="c", ip_family="IPv6", peer="x"}'
        values: 1x40
      - series: 'proxyhealth_silent_peer_info{instance="c", node="c", ip_family="IPv6", peer="y"}'
        values: 1x40
      - series: 'proxyhealth_silent_peers{instance="c", node="c", ip_family="IPv6"}'
        values: 2x40
    promql_expr_test:
      - eval_time: 20m
        expr: group by (alertname, node, peer) (last_over_time(ALERTS{alertstate="firing", alertname=~".*Silent|.*Isolated"}[20m]))
        exp_samples:
          - {labels: '{alertname="ProxyHealthPeerSilent", peer="x"}', value: 1}
          - {labels: '{alertname="ProxyHealthPeerSilent", peer="y"}', value: 1}

  - name: two nodes that are cut off make no other peer silent
    interval: 30s
    input_series:
      - series: 'proxyhealth_silent_peer_info{instance="x", node="x", ip_family="IPv6", peer="a"}'
        values: 1x40
      - series: 'proxyhealth_silent_peer_info{instance="x", node="x", ip_family="IPv6", peer="b"}'
        values: 1x40
      - series: 'proxyhealth_silent_peers{instance="x", node="x", ip_family="IPv6"}'
        values: 9x40
      - series: 'proxyhealth_silent_peer_info{instance="y", node="y", ip_family="IPv6", peer="a"}'
        values: 1x40
      - series: 'proxyhealth_silent_peer_info{instance="y", node="y", ip_family="IPv6", peer="b"}'
        values: 1x40
      - series: 'proxyhealth_silent_peers{instance="y", node="y", ip_family="IPv6"}'
        values: 9x40
    promql_expr_test:
      - eval_time: 20m
        expr: group by (alertname, node, peer) (last_over_time(ALERTS{alertstate="firing", alertname=~".*Silent|.*Isolated"}[20m]))
        exp_samples:
          - {labels: '{alertname="ProxyHealthFamilyIsolated", node="x"}', value: 1}
          - {labels: '{alertname="ProxyHealthFamilyIsolated", node="y"}', value: 1}

  - name: one node alone, or one in each family, is not several
    interval: 30s
    input_series:
      - series: 'proxyhealth_silent_peer_info{instance="a", node="a", ip_family="IPv6", peer="x"}'
        values: 1x40
      - series: 'proxyhealth_silent_peers{instance="a", node="a", ip_family="IPv6"}'
        values: 1x40
      - series: 'proxyhealth_silent_peer_info{instance="b", node="b", ip_family="IPv4", peer="x"}'
        values: 1x40
      - series: 'proxyhealth_silent_peers{instance="b", node="b", ip_family="IPv4"}'
        values: 1x40
    promql_expr_test:
      - eval_time: 20m
        expr: group by (alertname, node, peer) (last_over_time(ALERTS{alertstate="firing", alertname=~".*Silent|.*Isolated"}[20m]))
        exp_samples: []

  - name: sparse traffic does not restart the hold
    interval: 30s
    input_series:
      - series: 'proxyhealth_silent_peer_info{instance="a", node="a", ip_family="IPv6", peer="x"}'
        values: 1 stale _ 1 stale _ 1 stale _ 1 stale _ 1 stale
      - series: 'proxyhealth_silent_peers{instance="a", node="a", ip_family="IPv6"}'
        values: 1 0 0 1 0 0 1 0 0 1 0 0 1 0
      - series: 'proxyhealth_silent_peer_info{instance="b", node="b", ip_family="IPv6", peer="x"}'
        values: 1 stale _ 1 stale _ 1 stale _ 1 stale _ 1 stale
      - series: 'proxyhealth_silent_peers{instance="b", node="b", ip_family="IPv6"}'
        values: 1 0 0 1 0 0 1 0 0 1 0 0 1 0
    promql_expr_test:
      - eval_time: 20m
        expr: group by (alertname, node, peer) (last_over_time(ALERTS{alertstate="firing", alertname=~".*Silent|.*Isolated"}[20m]))
        exp_samples:
          - {labels: '{alertname="ProxyHealthPeerSilent", peer="x"}', value: 1}

  - name: nodes that are shut down one after another, each listed for two more minutes, are quiet
    interval: 30s
    input_series:
      - series: 'proxyhealth_silent_peer_info{instance="a", node="a", ip_family="IPv6", peer="w"}'
        values: 1x4 stale
      - series: 'proxyhealth_silent_peer_info{instance="a", node="a", ip_family="IPv6", peer="x"}'
        values: _x5 1x4 stale
      - series: 'proxyhealth_silent_peer_info{instance="a", node="a", ip_family="IPv6", peer="y"}'
        values: _x10 1x4 stale
      - series: 'proxyhealth_silent_peer_info{instance="a", node="a", ip_family="IPv6", peer="z"}'
        values: _x15 1x4 stale
      - series: 'proxyhealth_silent_peers{instance="a", node="a", ip_family="IPv6"}'
        values: 1x19 0x20
      - series: 'proxyhealth_silent_peer_info{instance="b", node="b", ip_family="IPv6", peer="w"}'
        values: 1x4 stale
      - series: 'proxyhealth_silent_peer_info{instance="b", node="b", ip_family="IPv6", peer="x"}'
        values: _x5 1x4 stale
      - series: 'proxyhealth_silent_peer_info{instance="b", node="b", ip_family="IPv6", peer="y"}'
        values: _x10 1x4 stale
      - series: 'proxyhealth_silent_peer_info{instance="b", node="b", ip_family="IPv6", peer="z"}'
        values: _x15 1x4 stale
      - series: 'proxyhealth_silent_peers{instance="b", node="b", ip_family="IPv6"}'
        values: 1x19 0x20
    promql_expr_test:
      - eval_time: 20m
        expr: group by (alertname, node, peer) (last_over_time(ALERTS{alertstate="firing", alertname=~".*Silent|.*Isolated"}[20m]))
        exp_samples: []

  - name: a rack of more peers than a node names makes no other node isolated
    interval: 30s
    input_series:
      - series: 'proxyhealth_silent_peer_info{instance="a", node="a", ip_family="IPv6", peer="x"}'
        values: 1x40
      - series: 'proxyhealth_silent_peers{instance="a", node="a", ip_family="IPv6"}'
        values: 3x40
      - series: 'proxyhealth_silent_peer_info{instance="b", node="b", ip_family="IPv6", peer="x"}'
        values: 1x40
      - series: 'proxyhealth_silent_peers{instance="b", node="b", ip_family="IPv6"}'
        values: 3x40
      - series: 'proxyhealth_silent_peer_info{instance="c", node="c", ip_family="IPv6", peer="x"}'
        values: 1x40
      - series: 'proxyhealth_silent_peers{instance="c", node="c", ip_family="IPv6"}'
        values: 3x40
    promql_expr_test:
      - eval_time: 20m
        expr: group by (alertname, node, peer) (last_over_time(ALERTS{alertstate="firing", alertname=~".*Silent|.*Isolated"}[20m]))
        exp_samples:
          - {labels: '{alertname="ProxyHealthPeerSilent", peer="x"}', value: 1}
