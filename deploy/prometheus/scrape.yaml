# For a Prometheus that runs in the cluster without the operator. It finds both
# the sidecar and the standalone DaemonSet, and needs list and watch on pods in
# kube-system.
scrape_configs:
  - job_name: proxyhealth-exporter
    scrape_interval: 30s
    kubernetes_sd_configs:
      - role: pod
        namespaces:
          names: [kube-system]
        selectors:
          - role: pod
            label: proxyhealth-exporter/scrape=true
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_container_name]
        regex: proxyhealth-exporter
        action: keep
      # The sidecar declares no port, so the address is built here: IPv4, then IPv6.
      - source_labels: [__meta_kubernetes_pod_ip]
        regex: ([^:]+)
        replacement: $1:19249
        target_label: __address__
      - source_labels: [__meta_kubernetes_pod_ip]
        regex: (.*:.*)
        replacement: "[$1]:19249"
        target_label: __address__
      - source_labels: [__meta_kubernetes_pod_node_name]
        target_label: node
      - source_labels: [__meta_kubernetes_namespace]
        target_label: namespace
