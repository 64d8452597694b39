{{- if .Values.daemonSet.enabled }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "proxyhealth.name" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "proxyhealth.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "proxyhealth.labels" . | nindent 6 }}
  # The exporter is ready before its jitter has passed, so this paces a rollout.
  minReadySeconds: 30
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels:
        {{- include "proxyhealth.labelsWith" (list . (merge (dict "proxyhealth-exporter/scrape" "true") .Values.podLabels)) | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "proxyhealth.name" . }}
      hostNetwork: true
      # The node's resolver: cluster DNS is reached through the rules being watched.
      dnsPolicy: Default
      enableServiceLinks: false
      {{- with pick .Values "priorityClassName" "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- range $key, $value := . }}
      {{- if $value }}
      {{- dict $key $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- end }}
      containers:
        - name: proxyhealth-exporter
          image: {{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - --web.listen-address=:{{ .Values.port }}
            - --kubernetes.startup-jitter={{ .Values.startupJitter }}
          # Connection settings are in the environment, where `check` finds them too.
          env:
            - name: PROXYHEALTH_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            {{- with .Values.apiServer }}
            - name: PROXYHEALTH_KUBERNETES_API_SERVER
              value: {{ quote . }}
            {{- end }}
            {{- range $name, $value := .Values.env }}
            - name: {{ quote $name }}
              value: {{ quote $value }}
            {{- end }}
          envFrom:
            - configMapRef:
                name: {{ include "proxyhealth.name" . }}
                optional: true
          ports:
            - name: metrics
              containerPort: {{ .Values.port }}
          # Never /healthz: stale rules are no reason to restart their witness.
          livenessProbe:
            httpGet:
              path: /-/healthy
              port: {{ .Values.port }}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 5
          readinessProbe:
            httpGet:
              path: /-/ready
              port: {{ .Values.port }}
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            runAsUser: 0
            privileged: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN{{ if .Values.legacyIPTables }}, NET_RAW{{ end }}]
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
{{- end }}
