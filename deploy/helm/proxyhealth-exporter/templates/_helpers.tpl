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

{{/*
`helm upgrade --reuse-values` ignores values.yaml, so a section that the release
before lacked may be absent. Such sections are read as (.Values.web).key.
*/}}

{{/* These tell `kubectl proxyhealth` how to reach the exporter. */}}
{{- define "proxyhealth.podAnnotations" -}}
proxyhealth-exporter/port: {{ .Values.port | quote }}
{{- if (.Values.web).tlsSecret }}
proxyhealth-exporter/scheme: https
{{- end }}
{{- with (.Values.web).authSecret }}
proxyhealth-exporter/auth-secret: {{ quote . }}
{{- end }}
{{- end -}}

{{/* Takes the root context and a path. A password in a probe would be open to all who can list pods. */}}
{{- define "proxyhealth.probe" -}}
{{- $values := (first .).Values -}}
{{- if ($values.web).authSecret -}}
tcpSocket:
  port: {{ $values.port }}
{{- else -}}
httpGet:
  path: {{ last . }}
  port: {{ $values.port }}
  {{- if ($values.web).tlsSecret }}
  scheme: HTTPS
  {{- end }}
{{- end -}}
{{- end -}}

{{/*
The user's affinity, less Fargate nodes: those run no DaemonSet's pods, which would stay pending and stall a rollout.
A node may match any one term, so each term gets the requirement.
https://docs.aws.amazon.com/eks/latest/userguide/fargate.html
*/}}
{{- define "proxyhealth.affinity" -}}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" -}}
{{- $notFargate := dict "key" "eks.amazonaws.com/compute-type" "operator" "NotIn" "values" (list "fargate") -}}
{{- $affinity := .Values.affinity | default dict | deepCopy -}}
{{- $terms := dig "nodeAffinity" $required "nodeSelectorTerms" list $affinity | default (list dict) -}}
{{- range $terms -}}
{{- $_ := set . "matchExpressions" (append (.matchExpressions | default list) $notFargate) -}}
{{- end -}}
{{- mergeOverwrite $affinity (dict "nodeAffinity" (dict $required (dict "nodeSelectorTerms" $terms))) | toYaml -}}
{{- end -}}

{{/* Where the exporters' pods are. A sidecar is in kube-proxy's. */}}
{{- define "proxyhealth.podNamespace" -}}
{{ ternary .Release.Namespace "kube-system" .Values.daemonSet.enabled }}
{{- end }}
