# Adds TLS and authentication to the sidecar. Make the two Secrets as
# docs/deploy.md shows, apply patch.yaml, and then:
#
#   kubectl -n kube-system patch daemonset kube-proxy --patch-file deploy/sidecar/secure.yaml
spec:
  template:
    metadata:
      # These tell `kubectl proxyhealth` how to reach the exporter.
      annotations:
        proxyhealth-exporter/scheme: https
        proxyhealth-exporter/auth-secret: proxyhealth-exporter-auth
    spec:
      containers:
        - name: proxyhealth-exporter
          env:
            - name: PROXYHEALTH_WEB_CONFIG_FILE
              value: /etc/proxyhealth/web.yaml
          # A password in a probe would be open to all who can list pods.
          livenessProbe:
            httpGet: null
            tcpSocket:
              port: 19249
          volumeMounts:
            - name: proxyhealth-web
              mountPath: /etc/proxyhealth
              readOnly: true
      volumes:
        # Optional, or a missing Secret would keep kube-proxy from starting. The exporter alone then fails.
        - name: proxyhealth-web
          projected:
            defaultMode: 0400
            sources:
              - secret:
                  name: proxyhealth-exporter-tls
                  optional: true
                  items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]
              - secret:
                  name: proxyhealth-exporter-auth
                  optional: true
                  items: [{key: web.yaml, path: web.yaml}]
