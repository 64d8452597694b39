{{- if .Values.daemonSet.enabled }}
{{- $web := .Values.web | default dict }}
{{- $secured := or $web.tlsSecret $web.authSecret }}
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
      annotations:
        {{- merge (include "proxyhealth.podAnnotations" . | fromYaml) (.Values.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "proxyhealth.name" . }}
      hostNetwork: true
      # The node's resolver: cluster DNS is reached through the rules being watched.
      dnsPolicy: Default
      enableServiceLinks: false
      {{- with pick .Values "priorityClassName" "imagePullSecrets" "nodeSelector" "tolerations" }}
      {{- range $key, $value := . }}
      {{- if $value }}
      {{- dict $key $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- end }}
      affinity:
        {{- include "proxyhealth.affinity" . | nindent 8 }}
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
            {{- if $secured }}
            - name: PROXYHEALTH_WEB_CONFIG_FILE
              value: /etc/proxyhealth/web.yaml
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
            {{- include "proxyhealth.probe" (list . "/-/healthy") | nindent 12 }}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 5
          readinessProbe:
            {{- include "proxyhealth.probe" (list . "/-/ready") | nindent 12 }}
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
            {{- if $secured }}
            - name: web
              mountPath: /etc/proxyhealth
              readOnly: true
            {{- end }}
      volumes:
        # Holds the private xtables lock.
        - name: tmp
          emptyDir:
            medium: Memory
        {{- if $secured }}
        - name: web
          projected:
            defaultMode: 0400
            sources:
              {{- with $web.tlsSecret }}
              - secret:
                  name: {{ quote . }}
                  items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]
              {{- end }}
              {{- if $web.authSecret }}
              - secret:
                  name: {{ quote $web.authSecret }}
                  items: [{key: web.yaml, path: web.yaml}]
              {{- else }}
              - configMap:
                  name: {{ include "proxyhealth.name" . }}-web
              {{- end }}
        {{- end }}
{{- end }}
