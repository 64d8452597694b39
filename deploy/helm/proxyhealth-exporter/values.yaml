daemonSet:
  # Turn off where the exporter runs as kube-proxy's sidecar, to install only
  # the PodMonitor, the rules and the dashboard.
  enabled: true

# No registry hosts the image: build and push it (docs/install.md).
image:
  repository: localhost/proxyhealth-exporter
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The control plane's own URL, as in kube-proxy's kubeconfig. If empty, each
# exporter finds the API servers through the kubernetes Service's ClusterIP,
# which must then work when it starts.
apiServer: ""

# The exporter listens on this port of each node.
port: 19249

# TLS and authentication, from Secrets in the release's namespace. docs/deploy.md shows how to make them.
web:
  # Has tls.crt, tls.key and ca.crt, as cert-manager writes them.
  tlsSecret: ""
  # A name in that certificate. Prometheus checks it in place of each node's address.
  serverName: proxyhealth-exporter
  # Has username and password for the clients, and web.yaml for the exporter.
  authSecret: ""

# Gives the exporters a priority level of their own on the API server (Kubernetes 1.29 or later).
flowSchema:
  enabled: false
  # Its part of the server's capacity. By default kubelets have 30 shares and kube-proxy's level has 40.
  shares: 10

# Each exporter waits a random time up to this before its first list.
startupJitter: 30s

# Any other flag, by its environment variable, so that `check` sees it too:
#   PROXYHEALTH_HEALTH_STALE_AFTER: 2m
env: {}

# NET_RAW is needed only to read legacy iptables tables.
legacyIPTables: true

# Sized for 500 Services; docs/performance.md has figures for more. A CPU limit would only delay verdicts.
resources:
  requests:
    cpu: 10m
    memory: 64Mi
  limits:
    memory: 512Mi

# With none, the exporter never preempts a workload, and waits on a full node.
priorityClassName: ""
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
# Fargate nodes are left out whatever this says.
affinity: {}
podLabels: {}
podAnnotations: {}
maxUnavailable: 10%

# kube-prometheus-stack selects monitors and rules by the label
# `release: <its release name>`: put that in both `labels` below.
podMonitor:
  enabled: false
  labels: {}
  interval: 30s

prometheusRule:
  enabled: false
  labels: {}
  # Labels for every alert, such as `team: network`. Alerts have the exporters' namespace; set `namespace` here if your
  # AlertmanagerConfig is in another. Labels that the rules match on, such as `cluster` and `node`, are refused.
  additionalRuleLabels: {}
  # Where you publish docs/alerts.md. Each alert's runbook_url is this and an anchor.
  runbookURL: docs/alerts.md

dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
  annotations: {}
  # Empty means the release's namespace.
  namespace: ""
