{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "proxyhealth.name" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "proxyhealth.labelsWith" (list . .Values.podMonitor.labels) | nindent 4 }}
spec:
  namespaceSelector:
    matchNames:
      - {{ include "proxyhealth.podNamespace" . }}
  selector:
    matchLabels:
      proxyhealth-exporter/scrape: "true"
  podMetricsEndpoints:
    - interval: {{ .Values.podMonitor.interval }}
      {{- with (.Values.web).tlsSecret }}
      scheme: https
      tlsConfig:
        serverName: {{ $.Values.web.serverName | default "proxyhealth-exporter" | quote }}
        ca:
          secret: {name: {{ quote . }}, key: ca.crt}
      {{- end }}
      {{- with (.Values.web).authSecret }}
      basicAuth:
        username: {name: {{ quote . }}, key: username}
        password: {name: {{ quote . }}, key: password}
      {{- end }}
      relabelings:
        - sourceLabels: [__meta_kubernetes_pod_container_name]
          regex: proxyhealth-exporter
          action: keep
        # The sidecar declares no port, so the address is built here: IPv4, then IPv6.
        - sourceLabels: [__meta_kubernetes_pod_ip]
          regex: ([^:]+)
          replacement: $1:{{ .Values.port }}
          targetLabel: __address__
        - sourceLabels: [__meta_kubernetes_pod_ip]
          regex: (.*:.*)
          replacement: "[$1]:{{ .Values.port }}"
          targetLabel: __address__
        - sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: node
        - replacement: proxyhealth-exporter
          targetLabel: job
{{- end }}
