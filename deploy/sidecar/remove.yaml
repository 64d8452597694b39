# Undoes patch.yaml and secure.yaml:
#
#   kubectl -n kube-system patch daemonset kube-proxy --patch-file deploy/sidecar/remove.yaml
spec:
  template:
    metadata:
      labels:
        proxyhealth-exporter/scrape: null
      annotations:
        kubectl.kubernetes.io/default-container: null
        proxyhealth-exporter/port: null
        proxyhealth-exporter/scheme: null
        proxyhealth-exporter/auth-secret: null
    spec:
      containers:
        - name: proxyhealth-exporter
          $patch: delete
      volumes:
        - name: proxyhealth-tmp
          $patch: delete
        - name: proxyhealth-web
          $patch: delete
