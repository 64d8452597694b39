# Alerts for proxyhealth_exporter. Runbooks: docs/alerts.md. Tests: alerts/tests.
#
# Targets need a node label, and a job whose name contains "proxyhealth".
# Aggregating drops the pod label, so that an exporter's rollout does not rename
# alerts. It keeps cluster and namespace, either of which may be absent. An
# AlertmanagerConfig routes by namespace, so that is never matched on: the chart
# can then replace it.
#
# An alert needs current evidence to start, and evidence of recovery to end. So
# most have the form
#
#   last known fault  and  (current fault  or  this alert is firing)
#
# which, unlike keep_firing_for, waits for as long as it takes and loads on
# Prometheus 2.34.
groups:
  # One group, because each rule reads what those above it have just written.
  - name: proxyhealth
    # Stale-after (60s), a scrape (30s), this and a hold of 2m stay under four minutes.
    interval: 20s
    rules:
      # last_over_time keeps one failed scrape from restarting every hold. It
      # also remembers a pod that has been replaced, so good news comes first.
      - record: node_family:proxyhealth_family_state:current
        expr: |
          max by (cluster, namespace, instance, node, ip_family, state) (
            proxyhealth_family_state{state=~"healthy|unused"} == 1
            or on (cluster, instance, ip_family) last_over_time(proxyhealth_family_state[2m]) == 1
          )

      # Stale, unless a second ruleset that may or may not win is the only reason.
      - record: node_family:proxyhealth_family_state:broken
        expr: |
          node_family:proxyhealth_family_state:current{state="stale"}
          unless on (cluster, instance, ip_family) (
            last_over_time(proxyhealth_mismatches{reason="shadowed"}[2m]) > 0
            unless on (cluster, instance, ip_family)
            last_over_time(proxyhealth_mismatches_overdue{reason!="shadowed"}[2m]) > 0
          )

      # A node that has been no target for ten minutes has left the cluster.
      - record: node:proxyhealth_exporter:present
        expr: |
          group by (cluster, instance) (
            last_over_time(up{job=~".*proxyhealth.*"}[10m]) or node_family:proxyhealth_family_state:current
          )

      # Started in the last four minutes. This does not trust the node's clock.
      - record: node:proxyhealth_exporter:starting
        expr: |
          group by (cluster, instance) (
            process_start_time_seconds{job=~".*proxyhealth.*"}
            unless abs(
              process_start_time_seconds{job=~".*proxyhealth.*"} - process_start_time_seconds{job=~".*proxyhealth.*"} offset 4m
            ) < 10
          )

      # A new exporter beside a kube-proxy that has yet to finish a sync.
      - record: node:proxyhealth_exporter:booting
        expr: |
          node:proxyhealth_exporter:starting
          unless on (cluster, instance) proxyhealth_kube_proxy_sync_duration_seconds_count > 0

      # How many nodes make a fault the fleet's: a tenth, but from 2 to 25.
      - record: cluster:proxyhealth_nodes:fleet_threshold
        expr: clamp(count by (cluster) (node:proxyhealth_exporter:present) / 10, 2, 25)

      - record: node_family:proxyhealth_fault:current
        labels: {fault: broken}
        expr: node_family:proxyhealth_family_state:broken

      - record: node_family:proxyhealth_fault:current
        labels: {fault: shadowed}
        expr: node_family:proxyhealth_family_state:current{state="stale"} unless node_family:proxyhealth_family_state:broken

      # No Service works. The counts cover what proxyhealth_family_down does not:
      # only reject rules left, and exporters that predate it. With no API nothing
      # is expected; with one, a family that expects nothing has stale Services.
      - record: node_family:proxyhealth_fault:current
        labels: {fault: down}
        expr: |
          node_family:proxyhealth_family_state:broken
          and on (cluster, instance, ip_family) (
            last_over_time(proxyhealth_family_down[2m]) == 1
            or (
              last_over_time(proxyhealth_service_ports_programmed[2m]) == 0
              unless (
                last_over_time(proxyhealth_service_ports_expected[2m]) == 0
                and ignoring (reason) last_over_time(proxyhealth_mismatches_overdue{reason="stale_service"}[2m]) > 0
              )
            )
            or (last_over_time(proxyhealth_endpoints_programmed[2m]) == 0 and last_over_time(proxyhealth_endpoints_expected[2m]) > 0)
            or (
              last_over_time(proxyhealth_mismatches_overdue{reason="unhooked"}[2m]) > 0
              unless
              last_over_time(proxyhealth_mismatches_overdue{reason="unhooked"}[2m])
              < ignoring (reason) group_left () last_over_time(proxyhealth_service_ports_expected[2m])
            )
          )

      - record: node_family:proxyhealth_fault:current
        labels: {fault: blocked}
        expr: max by (cluster, namespace, instance, node, ip_family, cause) (last_over_time(proxyhealth_blocked_frontends[2m]) > 0)

      - record: node_family:proxyhealth_fault:current
        labels: {fault: unknown}
        expr: node_family:proxyhealth_family_state:current{state="unknown"}

      - record: node_family:proxyhealth_fault:current
        labels: {fault: stale_udp_flows}
        expr: max by (cluster, namespace, instance, node, ip_family) (last_over_time(proxyhealth_conntrack_stale_udp_flows[2m]) > 0)

      # Reads its own last result, to remember a fault while the exporter is away
      # or cannot tell. A new exporter counts a block only after stale-after, so
      # its first zeros prove nothing.
      - record: node_family:proxyhealth_fault:last_known
        expr: |
          node_family:proxyhealth_fault:current
          or (
            node_family:proxyhealth_fault:last_known
            and on (cluster, instance) node:proxyhealth_exporter:present
            unless on (cluster, instance, ip_family) (
              proxyhealth_family_state
              unless on (cluster, instance, ip_family) node_family:proxyhealth_family_state:current{state="unknown"}
            )
          )
          or (
            node_family:proxyhealth_fault:last_known{fault=~"blocked|stale_udp_flows"}
            and on (cluster, instance) node:proxyhealth_exporter:starting
          )

      - record: family:proxyhealth_broken_nodes:over_threshold
        expr: |
          count by (cluster, namespace, ip_family) (node_family:proxyhealth_fault:last_known{fault="broken"})
          >= on (cluster) group_left () cluster:proxyhealth_nodes:fleet_threshold

      # A rollout or a scale-up keeps many nodes at fault, but each only briefly.
      # So a fleet alert starts from the nodes that were at fault earlier too.
      - record: family:proxyhealth_down_nodes:over_threshold
        expr: |
          count by (cluster, namespace, ip_family) (
            node_family:proxyhealth_fault:current{fault="down"}
            and node_family:proxyhealth_fault:current{fault="down"} offset 1m
            unless on (cluster, instance) node:proxyhealth_exporter:booting
          ) >= on (cluster) group_left () cluster:proxyhealth_nodes:fleet_threshold

      - record: family_cause:proxyhealth_blocked_nodes:over_threshold
        expr: |
          count by (cluster, namespace, ip_family, cause) (
            node_family:proxyhealth_fault:current{fault="blocked"}
            and node_family:proxyhealth_fault:current{fault="blocked"} offset 3m
          ) >= on (cluster) group_left () cluster:proxyhealth_nodes:fleet_threshold

      - record: node_family:proxyhealth_invalid_drops:rate5m
        expr: max by (cluster, namespace, instance, node, ip_family) (rate(proxyhealth_nfacct_packets_total{counter="ct_state_invalid_dropped_pkts"}[5m]))

      # With the offsets, this takes two minutes for nodes that are down and five for the rest.
      - alert: ProxyHealthFleetStale
        expr: |
          family:proxyhealth_broken_nodes:over_threshold
          and on (cluster, ip_family) (
            family:proxyhealth_down_nodes:over_threshold
            or
            count by (cluster, namespace, ip_family) (
              node_family:proxyhealth_family_state:broken
              and node_family:proxyhealth_family_state:broken offset 2m
              and node_family:proxyhealth_family_state:broken offset 4m
            ) >= on (cluster) group_left () cluster:proxyhealth_nodes:fleet_threshold
            or ALERTS{alertname="ProxyHealthFleetStale", alertstate="firing"}
          )
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: Service rules are out of date on many nodes.
          description: "{{ $labels.ip_family }} Service rules do not match the API on {{ $value }} nodes. Run: kubectl proxyhealth status"
          runbook_url: docs/alerts.md#proxyhealthfleetstale

      - alert: ProxyHealthFleetShadowed
        expr: |
          count by (cluster, namespace, ip_family) (node_family:proxyhealth_fault:last_known{fault="shadowed"})
          >= on (cluster) group_left () cluster:proxyhealth_nodes:fleet_threshold
          and on (cluster, ip_family) (
            count by (cluster, namespace, ip_family) (node_family:proxyhealth_fault:current{fault="shadowed"})
            >= on (cluster) group_left () cluster:proxyhealth_nodes:fleet_threshold
            or ALERTS{alertname="ProxyHealthFleetShadowed", alertstate="firing"}
          )
        for: 8m
        labels:
          severity: warning
        annotations:
          summary: Many nodes hold a second kube-proxy ruleset that disagrees.
          description: "Leftover {{ $labels.ip_family }} rules in another backend may be taking Service traffic on {{ $value }} nodes. Run: kubectl proxyhealth status"
          runbook_url: docs/alerts.md#proxyhealthfleetshadowed

      # A node's alert gives way to the fleet's before its own hold ends, so that an
      # outage is one page although the nodes are scraped at different moments.
      - alert: ProxyHealthFamilyDown
        expr: |
          max without (fault) (node_family:proxyhealth_fault:last_known{fault="down"})
          and on (cluster, instance, ip_family) (
            node_family:proxyhealth_fault:current{fault="down"}
            unless on (cluster, instance) node:proxyhealth_exporter:booting
            unless on (cluster, ip_family) family:proxyhealth_down_nodes:over_threshold
            unless on (cluster, ip_family) ALERTS{alertname="ProxyHealthFleetStale", alertstate="firing"}
            or ALERTS{alertname="ProxyHealthFamilyDown", alertstate="firing"}
          )
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No Service of one IP family works on a node.
          description: "{{ $labels.ip_family }} Service rules on {{ $labels.node }} are missing or not hooked in. Run: kubectl proxyhealth explain {{ $labels.node }}"
          runbook_url: docs/alerts.md#proxyhealthfamilydown

      - alert: ProxyHealthFamilyStale
        expr: |
          max without (fault) (node_family:proxyhealth_fault:last_known{fault=~"broken|shadowed"})
          and on (cluster, instance, ip_family) (
            (
              node_family:proxyhealth_fault:current{fault="broken"}
              or node_family:proxyhealth_fault:current{fault="shadowed"}
              unless on (cluster, ip_family) ALERTS{alertname="ProxyHealthFleetShadowed", alertstate="firing"}
            )
            unless on (cluster, ip_family) ALERTS{alertname="ProxyHealthFleetStale", alertstate="firing"}
            or ALERTS{alertname="ProxyHealthFamilyStale", alertstate="firing"}
          )
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Service rules are out of date on a node.
          description: "{{ $labels.ip_family }} Service rules on {{ $labels.node }} do not match the API. Run: kubectl proxyhealth explain {{ $labels.node }}"
          runbook_url: docs/alerts.md#proxyhealthfamilystale

      # With the offset, this takes five minutes.
      - alert: ProxyHealthFleetBlocked
        expr: |
          count by (cluster, namespace, ip_family, cause) (node_family:proxyhealth_fault:last_known{fault="blocked"})
          >= on (cluster) group_left () cluster:proxyhealth_nodes:fleet_threshold
          and on (cluster, ip_family, cause) (
            family_cause:proxyhealth_blocked_nodes:over_threshold
            or ALERTS{alertname="ProxyHealthFleetBlocked", alertstate="firing"}
          )
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Many nodes block Service traffic.
          description: "{{ $labels.ip_family }} Service connections are blocked on {{ $value }} nodes ({{ $labels.cause }}). Restarting kube-proxy won't help. Run: kubectl proxyhealth status"
          runbook_url: docs/alerts.md#proxyhealthfleetblocked

      # The hold outlasts a new node's wait for its routes.
      - alert: ProxyHealthTrafficBlocked
        expr: |
          max without (fault) (node_family:proxyhealth_fault:last_known{fault="blocked"})
          and on (cluster, instance, ip_family, cause) (
            node_family:proxyhealth_fault:current{fault="blocked"}
            unless on (cluster, ip_family, cause) family_cause:proxyhealth_blocked_nodes:over_threshold
            unless on (cluster, ip_family, cause) ALERTS{alertname="ProxyHealthFleetBlocked", alertstate="firing"}
            or ALERTS{alertname="ProxyHealthTrafficBlocked", alertstate="firing"}
          )
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: A node blocks Service traffic.
          description: "{{ $labels.node }} blocks connections to {{ $value }} {{ $labels.ip_family }} frontends ({{ $labels.cause }}). Restarting kube-proxy won't help. Run: kubectl proxyhealth explain {{ $labels.node }}"
          runbook_url: docs/alerts.md#proxyhealthtrafficblocked

      - alert: ProxyHealthFleetBlind
        expr: |
          count by (cluster, namespace) (group by (cluster, namespace, instance) (
            node_family:proxyhealth_family_state:current{state="unknown"}
            or max by (cluster, namespace, instance) (up{job=~".*proxyhealth.*"}) == 0
          )) >= on (cluster) group_left ()
          clamp_min(count by (cluster) (group by (cluster, instance) (up{job=~".*proxyhealth.*"})) / 2, 2)
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: Service rules cannot be checked on half of the nodes or more.
          description: "The exporter is unreachable or cannot tell on {{ $value }} nodes. Run: kubectl proxyhealth status"
          runbook_url: docs/alerts.md#proxyhealthfleetblind

      - alert: ProxyHealthFamilyUnknown
        expr: |
          max without (fault) (node_family:proxyhealth_fault:last_known{fault="unknown"})
          and on (cluster, instance, ip_family) (
            node_family:proxyhealth_fault:current{fault="unknown"}
            unless on (cluster) ALERTS{alertname="ProxyHealthFleetBlind", alertstate="firing"}
            or ALERTS{alertname="ProxyHealthFamilyUnknown", alertstate="firing"}
          )
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Service rules cannot be checked on a node.
          description: "The exporter on {{ $labels.node }} cannot tell whether the {{ $labels.ip_family }} Service rules are right. Run: kubectl proxyhealth explain {{ $labels.node }}"
          runbook_url: docs/alerts.md#proxyhealthfamilyunknown

      - alert: ProxyHealthExporterDown
        expr: |
          max by (cluster, namespace, instance, node) (last_over_time(up{job=~".*proxyhealth.*"}[2m])) == 0
          unless on (cluster, instance) (
            node:proxyhealth_exporter:present
            and on (cluster) ALERTS{alertname="ProxyHealthFleetBlind", alertstate="firing"}
            unless on (cluster, instance) ALERTS{alertname="ProxyHealthExporterDown", alertstate="firing"}
          )
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: An exporter cannot be scraped.
          description: "Prometheus cannot scrape the exporter on {{ $labels.node }}. Run: kubectl proxyhealth status {{ $labels.node }}"
          runbook_url: docs/alerts.md#proxyhealthexporterdown

      - alert: ProxyHealthExporterAbsent
        expr: absent(up{job=~".*proxyhealth.*"})
        for: 15m
        labels:
          # There is no target to take it from.
          namespace: kube-system
          severity: critical
        annotations:
          summary: No exporter is left to scrape.
          description: "Prometheus has no proxyhealth_exporter target, so no node's Service rules are being checked. Run: kubectl get pod -A -l proxyhealth-exporter/scrape"
          runbook_url: docs/alerts.md#proxyhealthexporterabsent

      - alert: ProxyHealthRepeatedWipes
        expr: round(max by (cluster, namespace, instance, node, ip_family) (increase(proxyhealth_drift_events_total[1h]))) >= 3
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Something keeps damaging a node's Service rules.
          description: "Correct {{ $labels.ip_family }} rules on {{ $labels.node }} went wrong {{ $value }} times in an hour with no API change. Run: kubectl proxyhealth explain {{ $labels.node }}"
          runbook_url: docs/alerts.md#proxyhealthrepeatedwipes

      # For the whole cluster: a slow control plane is slow for every node. The
      # window is shorter than the hold, so one slow burst cannot fire it.
      # Prometheus may store the histogram as classic buckets, as a native one, or both.
      - alert: ProxyHealthSlowProgramming
        expr: |
          (
            histogram_quantile(0.9, sum by (cluster, namespace, ip_family) (rate(proxyhealth_network_programming_duration_seconds[10m])))
            or
            histogram_quantile(0.9, sum by (cluster, namespace, ip_family, le) (rate(proxyhealth_network_programming_duration_seconds_bucket[10m])))
          ) > 30
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Endpoint changes are slow to reach the kernel.
          description: "A tenth of {{ $labels.ip_family }} endpoint changes take over {{ $value | humanizeDuration }} to be programmed. Run: kubectl proxyhealth status"
          runbook_url: docs/alerts.md#proxyhealthslowprogramming

      # An unused family may fail freely. Before 1.33 failures have no family, so
      # they are put down to an unused one unless the node is also stale.
      - alert: ProxyHealthSyncFailures
        expr: |
          sum by (cluster, namespace, instance, node, ip_family) (rate(proxyhealth_kube_proxy_sync_failures_total{kind!="cleanup"}[5m])) > 0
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
          description: "kube-proxy on {{ $labels.node }} keeps failing to sync (IP family: {{ $labels.ip_family }}). Run: kubectl proxyhealth explain {{ $labels.node }}"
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
          description: "{{ $labels.node }} drops {{ $value | humanize }} packets a second as INVALID to conntrack (IP family: {{ $labels.ip_family }}). Run: kubectl proxyhealth explain {{ $labels.node }}"
          runbook_url: docs/alerts.md#proxyhealthinvaliddropsrising

      - alert: ProxyHealthStaleUDPFlows
        expr: |
          max without (fault) (node_family:proxyhealth_fault:last_known{fault="stale_udp_flows"})
          and on (cluster, instance, ip_family) (
            node_family:proxyhealth_fault:current{fault="stale_udp_flows"}
            or ALERTS{alertname="ProxyHealthStaleUDPFlows", alertstate="firing"}
          )
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: UDP flows to a Service are stuck on the wrong destination.
          description: "{{ $value }} {{ $labels.ip_family }} UDP flows on {{ $labels.node }} go to something that is not an endpoint. Run: kubectl proxyhealth explain {{ $labels.node }}"
          runbook_url: docs/alerts.md#proxyhealthstaleudpflows

      # Sparse traffic makes a silent peer come and go, so it counts for two more minutes.
      - record: node_family_peer:proxyhealth_silent_peer:recent
        expr: group by (cluster, namespace, instance, node, ip_family, peer) (last_over_time(proxyhealth_silent_peer_info[2m]))

      - record: node_family:proxyhealth_silent_peers:recent
        expr: max by (cluster, namespace, instance, node, ip_family) (max_over_time(proxyhealth_silent_peers[2m]) > 0)

      # A silence has two ends. It is put down to the peer unless the node finds
      # more peers silent than there are nodes that find this peer so. So one
      # node that is cut off raises no alert for the many at the other end.
      - record: node_family_peer:proxyhealth_silent_peer:at_fault
        expr: |
          node_family_peer:proxyhealth_silent_peer:recent
          unless
            node_family_peer:proxyhealth_silent_peer:recent
            * on (cluster, ip_family, peer) group_left ()
            count by (cluster, ip_family, peer) (node_family_peer:proxyhealth_silent_peer:recent)
            < on (cluster, instance, ip_family) group_left ()
            max by (cluster, instance, ip_family) (node_family:proxyhealth_silent_peers:recent)

      # The hold outlasts a node that is shut down while its endpoints are still listed.
      - alert: ProxyHealthPeerSilent
        expr: count by (cluster, namespace, ip_family, peer) (node_family_peer:proxyhealth_silent_peer:at_fault) >= 2
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Several nodes get no answer from the pods of one node.
          description: "{{ $value }} nodes get no answer to their {{ $labels.ip_family }} connections to pods on {{ $labels.peer }}. Run: kubectl proxyhealth status"
          runbook_url: docs/alerts.md#proxyhealthpeersilent

      # A node names only five peers, so those stand for the rest.
      - alert: ProxyHealthFamilyIsolated
        expr: |
          node_family:proxyhealth_silent_peers:recent >= 2
          unless
            count by (cluster, namespace, instance, node, ip_family) (node_family_peer:proxyhealth_silent_peer:recent)
            - count by (cluster, namespace, instance, node, ip_family) (node_family_peer:proxyhealth_silent_peer:at_fault)
            < 2
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A node gets no answer from the pods of several nodes.
          description: "{{ $labels.node }} gets no answer to its {{ $labels.ip_family }} connections to pods on {{ $value }} nodes. Run: kubectl proxyhealth explain {{ $labels.node }}"
          runbook_url: docs/alerts.md#proxyhealthfamilyisolated
