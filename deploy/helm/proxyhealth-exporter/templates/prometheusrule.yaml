{{- if .Values.prometheusRule.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "proxyhealth.name" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "proxyhealth.labelsWith" (list . .Values.prometheusRule.labels) | nindent 4 }}
spec:
  {{- .Files.Get "files/proxyhealth.yaml" | replace "docs/alerts.md#" (print .Values.prometheusRule.runbookURL "#") | nindent 2 }}
{{- end }}
