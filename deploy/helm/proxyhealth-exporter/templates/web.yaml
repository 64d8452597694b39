{{- if and .Values.daemonSet.enabled (.Values.web).tlsSecret (not (.Values.web).authSecret) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "proxyhealth.name" . }}-web
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "proxyhealth.labels" . | nindent 4 }}
data:
  web.yaml: |
    tls_server_config: {cert_file: tls.crt, key_file: tls.key}
{{- end }}
