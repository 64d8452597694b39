# Undoes patch.yaml:
#
#   kubectl -n kube-system patch daemonset kube-proxy --patch-file deploy/sidecar/remove.yaml
spec:
  template:
    metadata:
      labels:
        proxyhealth-exporter/scrape: null
      annotations:
        kubectl.kubernetes.io/default-container: null
    spec:
      containers:
        - name: proxyhealth-exporter
          $patch: delete
      volumes:
        - name: proxyhealth-tmp
          $patch: delete
