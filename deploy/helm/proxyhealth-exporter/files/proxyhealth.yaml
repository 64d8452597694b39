# Alerts for proxyhealth_exporter. Runbooks: docs/alerts.md. Tests: alerts/tests.
#
# Targets need a node label, and a job whose name contains "proxyhealth".
# Aggregating by (cluster, instance, node) drops the pod label, so that an
# exporter's rollout does not rename alerts. The cluster label may be absent.
groups:
  # One group, because each rule reads what those above it have just written.
  - name: proxyhealth
    rules:
      # last_over_time keeps one failed scrape from restarting every hold.
      - record: node_family:proxyhealth_family_state:current
        expr: max by (cluster, instance, node, ip_family, state) (last_over_time(proxyhealth_family_state[2m])) == 1

      # Stale, unless a second ruleset that may or may not win is the only reason.
      - record: node_family:proxyhealth_family_state:broken
        expr: |
          node_family:proxyhealth_family_state:current{state="stale"}
          unless on (cluster, instance, ip_family) (
            last_over_time(proxyhealth_mismatches{reason="shadowed"}[2m]) > 0
            unless on (cluster, instance, ip_family)
            last_over_time(proxyhealth_mismatches_overdue{reason!="shadowed"}[2m]) > 0
          )

      # How many nodes make a fault the fleet's: a tenth, but from 2 to 25.
      - record: cluster:proxyhealth_nodes:fleet_threshold
        expr: clamp(count by (cluster) (group by (cluster, instance) (node_family:proxyhealth_family_state:current)) / 10, 2, 25)

      - record: family:proxyhealth_broken_nodes:over_threshold
        expr: |
          count by (cluster, ip_family) (node_family:proxyhealth_family_state:broken)
          >= on (cluster) group_left () cluster:proxyhealth_nodes:fleet_threshold

      - record: node_family:proxyhealth_invalid_drops:rate5m
        expr: max by (cluster, instance, node, ip_family) (rate(proxyhealth_nfacct_packets_total{counter="ct_state_invalid_dropped_pkts"}[5m]))

      # A rollout or a scale-up keeps many nodes stale, but each only briefly. So
      # once the count has been high for four minutes, the hold goes on only if
      # enough of the nodes are still the same ones.
      - alert: ProxyHealthFleetStale
        expr: |
          family:proxyhealth_broken_nodes:over_threshold
          unless (
            family:proxyhealth_broken_nodes:over_threshold offset 4m
            unless
            count by (cluster, ip_family) (
              node_family:proxyhealth_family_state:broken and node_family:proxyhealth_family_state:broken offset 4m
            ) >= on (cluster) group_left () cluster:proxyhealth_nodes:fleet_threshold
          )
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Service rules are out of date on many nodes.
          description: "{{ $labels.ip_family }} Service rules do not match the API on {{ $value }} nodes."
          runbook_url: docs/alerts.md#proxyhealthfleetstale

      - alert: ProxyHealthFleetShadowed
        expr: |
          count by (cluster, ip_family) (
            node_family:proxyhealth_family_state:current{state="stale"} unless node_family:proxyhealth_family_state:broken
          ) >= on (cluster) group_left () cluster:proxyhealth_nodes:fleet_threshold
        for: 8m
        labels:
          severity: warning
        annotations:
          summary: Many nodes hold a second kube-proxy ruleset that disagrees.
          description: "Leftover {{ $labels.ip_family }} rules in another backend may be taking Service traffic on {{ $value }} nodes."
          runbook_url: docs/alerts.md#proxyhealthfleetshadowed

      # Node alerts are held for longer than the fleet alert that silences them,
      # so that it fires first.
      - alert: ProxyHealthFamilyDown
        expr: |
          node_family:proxyhealth_family_state:broken
          and on (cluster, instance, ip_family) (
            (last_over_time(proxyhealth_service_ports_programmed[2m]) == 0 and last_over_time(proxyhealth_service_ports_expected[2m]) > 0)
            or
            (last_over_time(proxyhealth_endpoints_programmed[2m]) == 0 and last_over_time(proxyhealth_endpoints_expected[2m]) > 0)
            or (
              last_over_time(proxyhealth_mismatches_overdue{reason="unhooked"}[2m]) > 0
              unless
              last_over_time(proxyhealth_mismatches_overdue{reason="unhooked"}[2m])
              < ignoring (reason) group_left () last_over_time(proxyhealth_service_ports_expected[2m])
            )
          )
          unless on (cluster, ip_family) ALERTS{alertname="ProxyHealthFleetStale", alertstate="firing"}
        for: 7m
        labels:
          severity: critical
        annotations:
          summary: No Service of one IP family works on a node.
          description: "{{ $labels.ip_family }} Service rules on {{ $labels.node }} are missing or not hooked in."
          runbook_url: docs/alerts.md#proxyhealthfamilydown

      - alert: ProxyHealthFamilyStale
        expr: |
          node_family:proxyhealth_family_state:current{state="stale"}
          unless on (cluster, ip_family) ALERTS{alertname="ProxyHealthFleetStale", alertstate="firing"}
          unless (
            (node_family:proxyhealth_family_state:current{state="stale"} unless node_family:proxyhealth_family_state:broken)
            and on (cluster, ip_family) ALERTS{alertname="ProxyHealthFleetShadowed", alertstate="firing"}
          )
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Service rules are out of date on a node.
          description: "{{ $labels.ip_family }} Service rules on {{ $labels.node }} do not match the API."
          runbook_url: docs/alerts.md#proxyhealthfamilystale

      - alert: ProxyHealthFleetBlind
        expr: |
          count by (cluster) (group by (cluster, instance) (
            node_family:proxyhealth_family_state:current{state="unknown"}
            or max by (cluster, instance) (up{job=~".*proxyhealth.*"}) == 0
          )) >= clamp_min(count by (cluster) (group by (cluster, instance) (up{job=~".*proxyhealth.*"})) / 2, 2)
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: Service rules cannot be checked on half of the nodes or more.
          description: "The exporter is unreachable or cannot tell on {{ $value }} nodes."
          runbook_url: docs/alerts.md#proxyhealthfleetblind

      - alert: ProxyHealthFamilyUnknown
        expr: |
          node_family:proxyhealth_family_state:current{state="unknown"}
          unless on (cluster) ALERTS{alertname="ProxyHealthFleetBlind", alertstate="firing"}
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Service rules cannot be checked on a node.
          description: "The exporter on {{ $labels.node }} cannot tell whether the {{ $labels.ip_family }} Service rules are right."
          runbook_url: docs/alerts.md#proxyhealthfamilyunknown

      - alert: ProxyHealthExporterDown
        expr: |
          max by (cluster, instance, node) (up{job=~".*proxyhealth.*"}) == 0
          unless on (cluster) ALERTS{alertname="ProxyHealthFleetBlind", alertstate="firing"}
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: An exporter cannot be scraped.
          description: "Prometheus cannot scrape the exporter on {{ $labels.node }}."
          runbook_url: docs/alerts.md#proxyhealthexporterdown

      - alert: ProxyHealthExporterAbsent
        expr: absent(up{job=~".*proxyhealth.*"})
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: No exporter is left to scrape.
          description: Prometheus has no proxyhealth_exporter target, so no node's Service rules are being checked.
          runbook_url: docs/alerts.md#proxyhealthexporterabsent

      - alert: ProxyHealthRepeatedWipes
        expr: round(max by (cluster, instance, node, ip_family) (increase(proxyhealth_drift_events_total[1h]))) >= 3
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Something keeps damaging a node's Service rules.
          description: "Correct {{ $labels.ip_family }} rules on {{ $labels.node }} went wrong {{ $value }} times in an hour with no API change."
          runbook_url: docs/alerts.md#proxyhealthrepeatedwipes

      # For the whole cluster: a slow control plane is slow for every node. The
      # window is shorter than the hold, so one slow burst cannot fire it.
      - alert: ProxyHealthSlowProgramming
        expr: |
          histogram_quantile(0.9, sum by (cluster, ip_family, le) (rate(proxyhealth_network_programming_duration_seconds_bucket[10m]))) > 30
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Endpoint changes are slow to reach the kernel.
          description: "A tenth of {{ $labels.ip_family }} endpoint changes take over {{ $value | humanizeDuration }} to be programmed."
          runbook_url: docs/alerts.md#proxyhealthslowprogramming

      # An unused family may fail freely. Before 1.33 failures have no family, so
      # they are put down to an unused one unless the node is also stale.
      - alert: ProxyHealthSyncFailures
        expr: |
          sum by (cluster, instance, node, ip_family) (rate(proxyhealth_kube_proxy_sync_failures_total{kind!="cleanup"}[5m])) > 0
          unless on (cluster, instance, ip_family) node_family:proxyhealth_family_state:current{state="unused"}
          unless on (cluster, instance, ip_family) label_replace(
            group by (cluster, instance) (node_family:proxyhealth_family_state:current{state="unused"})
            unless on (cluster, instance) node_family:proxyhealth_family_state:current{state="stale"},
            "ip_family", "unknown", "", ""
          )
          unless on (cluster) ALERTS{alertname="ProxyHealthFleetStale", alertstate="firing"}
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: kube-proxy keeps failing to write its rules.
          description: "kube-proxy on {{ $labels.node }} keeps failing to sync (IP family: {{ $labels.ip_family }})."
          runbook_url: docs/alerts.md#proxyhealthsyncfailures

      # Some INVALID packets are normal, so a node is compared with its own past.
      - alert: ProxyHealthInvalidDropsRising
        expr: |
          node_family:proxyhealth_invalid_drops:rate5m > 1
          and
          node_family:proxyhealth_invalid_drops:rate5m > 3 * avg_over_time(node_family:proxyhealth_invalid_drops:rate5m[3h] offset 20m)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: A node drops far more INVALID packets than it used to.
          description: "{{ $labels.node }} drops {{ $value | humanize }} packets a second as INVALID to conntrack (IP family: {{ $labels.ip_family }})."
          runbook_url: docs/alerts.md#proxyhealthinvaliddropsrising

      - alert: ProxyHealthStaleUDPFlows
        expr: max by (cluster, instance, node, ip_family) (last_over_time(proxyhealth_conntrack_stale_udp_flows[2m])) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: UDP flows to a Service are stuck on the wrong destination.
          description: "{{ $value }} {{ $labels.ip_family }} UDP flows on {{ $labels.node }} go to something that is not an endpoint."
          runbook_url: docs/alerts.md#proxyhealthstaleudpflows
