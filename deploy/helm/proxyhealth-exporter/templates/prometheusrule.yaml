{{- if .Values.prometheusRule.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "proxyhealth.name" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "proxyhealth.labelsWith" (list . .Values.prometheusRule.labels) | nindent 4 }}
spec:
  {{- $file := .Files.Get "files/proxyhealth.yaml" | replace "docs/alerts.md#" (print .Values.prometheusRule.runbookURL "#") | fromYaml }}
  {{- range $file.groups }}
  {{- range .rules }}
  {{- if .alert }}
  {{- if .labels.namespace }}
  {{- $_ := set .labels "namespace" (include "proxyhealth.podNamespace" $) }}
  {{- end }}
  {{- $_ := mergeOverwrite .labels ($.Values.prometheusRule.additionalRuleLabels | default dict) }}
  {{- end }}
  {{- end }}
  {{- end }}
  {{- toYaml $file | nindent 2 }}
{{- end }}
