{{- if .Values.daemonSet.enabled }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "proxyhealth.name" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "proxyhealth.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "proxyhealth.name" . }}
  labels:
    {{- include "proxyhealth.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes, services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  # Only the commands preflight and snapshot ask for these.
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "proxyhealth.name" . }}
  labels:
    {{- include "proxyhealth.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "proxyhealth.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "proxyhealth.name" . }}
    namespace: {{ .Release.Namespace }}
{{- end }}
