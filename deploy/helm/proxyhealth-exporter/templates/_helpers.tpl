{{- define "proxyhealth.name" -}}
{{- if contains "proxyhealth" .Release.Name -}}
{{- .Release.Name -}}
{{- else -}}
{{- printf "%s-%s" .Release.Name .Chart.Name | trunc 63 | trimSuffix "-" -}}
{{- end -}}
{{- end -}}

{{/* These are also the DaemonSet's selector, so they can never change. */}}
{{- define "proxyhealth.labels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* Takes the root context and more labels. */}}
{{- define "proxyhealth.labelsWith" -}}
{{- merge (include "proxyhealth.labels" (first .) | fromYaml) (last .) | toYaml -}}
{{- end -}}
