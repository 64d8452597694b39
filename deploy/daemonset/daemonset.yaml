# Written by `make generate` from deploy/helm/proxyhealth-exporter. Do not edit.
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: proxyhealth-exporter
  namespace: kube-system
  labels:
    app.kubernetes.io/name: proxyhealth-exporter
    app.kubernetes.io/instance: "proxyhealth-exporter"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: proxyhealth-exporter
      app.kubernetes.io/instance: "proxyhealth-exporter"
  # The exporter is ready before its jitter has passed, so this paces a rollout.
  minReadySeconds: 30
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: proxyhealth-exporter
        app.kubernetes.io/name: proxyhealth-exporter
        proxyhealth-exporter/scrape: "true"
      annotations:
        proxyhealth-exporter/port: "19249"
    spec:
      serviceAccountName: proxyhealth-exporter
      hostNetwork: true
      # The node's resolver: cluster DNS is reached through the rules being watched.
      dnsPolicy: Default
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
      - operator: Exists
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: eks.amazonaws.com/compute-type
                operator: NotIn
                values:
                - fargate
      containers:
        - name: proxyhealth-exporter
          image: localhost/proxyhealth-exporter:dev
          imagePullPolicy: IfNotPresent
          args:
            - --web.listen-address=:19249
            - --kubernetes.startup-jitter=30s
          # Connection settings are in the environment, where `check` finds them too.
          env:
            - name: PROXYHEALTH_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          envFrom:
            - configMapRef:
                name: proxyhealth-exporter
                optional: true
          ports:
            - name: metrics
              containerPort: 19249
          # Never /healthz: stale rules are no reason to restart their witness.
          livenessProbe:
            httpGet:
              path: /-/healthy
              port: 19249
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 5
          readinessProbe:
            httpGet:
              path: /-/ready
              port: 19249
            timeoutSeconds: 5
          resources:
            limits:
              memory: 512Mi
            requests:
              cpu: 10m
              memory: 64Mi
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
            - name: tmp
              mountPath: /tmp
      volumes:
        # Holds the private xtables lock.
        - name: tmp
          emptyDir:
            medium: Memory
