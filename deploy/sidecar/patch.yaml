# Adds the exporter to kubeadm's kube-proxy DaemonSet:
#
#   kubectl -n kube-system patch daemonset kube-proxy --patch-file deploy/sidecar/patch.yaml
#
# Nothing here may hold up kube-proxy. So there is no readiness or startup
# probe, and no containerPort, which on the host network would become a
# hostPort that can keep the pod from being scheduled.
spec:
  template:
    metadata:
      labels:
        proxyhealth-exporter/scrape: "true"
      annotations:
        kubectl.kubernetes.io/default-container: kube-proxy
        # This tells `kubectl proxyhealth` where the exporter listens.
        proxyhealth-exporter/port: "19249"
    spec:
      # The kubelet pulls and starts containers in order, and a patch would
      # otherwise put the new one first.
      $setElementOrder/containers:
        - name: kube-proxy
        - name: proxyhealth-exporter
      containers:
        - name: proxyhealth-exporter
          image: localhost/proxyhealth-exporter:dev
          imagePullPolicy: IfNotPresent
          args:
            - --kubernetes.startup-jitter=30s
          # Connection settings are in the environment, where `check` finds them too.
          env:
            - name: PROXYHEALTH_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            # It names the control plane's own address, not a ClusterIP.
            - name: PROXYHEALTH_KUBECONFIG
              value: /var/lib/kube-proxy/kubeconfig.conf
          envFrom:
            - configMapRef:
                name: proxyhealth-exporter
                optional: true
          livenessProbe:
            httpGet:
              path: /-/healthy
              port: 19249
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 5
          resources:
            requests:
              cpu: 10m
              memory: 64Mi
            limits:
              memory: 512Mi
          securityContext:
            runAsUser: 0
            privileged: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN, NET_RAW]
            seccompProfile:
              type: RuntimeDefault
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: kube-proxy
              mountPath: /var/lib/kube-proxy
              readOnly: true
            - name: proxyhealth-tmp
              mountPath: /tmp
      volumes:
        # Holds the private xtables lock. A sizeLimit would be a way to get the pod evicted.
        - name: proxyhealth-tmp
          emptyDir:
            medium: Memory
