{{- if (.Values.flowSchema).enabled }}
{{- if not .Values.daemonSet.enabled }}
{{- fail "flowSchema.enabled needs daemonSet.enabled: the sidecar uses kube-proxy's account, so the API server can't tell their requests apart" }}
{{- end }}
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
metadata:
  name: {{ include "proxyhealth.name" . }}
  labels:
    {{- include "proxyhealth.labels" . | nindent 4 }}
spec:
  type: Limited
  limited:
    nominalConcurrencyShares: {{ .Values.flowSchema.shares | default 10 }}
    lendablePercent: 50
    limitResponse:
      type: Queue
      # The exporters share an account, so they are one flow and more queues would add no fairness.
      queuing: {queues: 1, handSize: 1, queueLengthLimit: 500}
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: {{ include "proxyhealth.name" . }}
  labels:
    {{- include "proxyhealth.labels" . | nindent 4 }}
spec:
  priorityLevelConfiguration:
    name: {{ include "proxyhealth.name" . }}
  # Ahead of kube-system-service-accounts, at 900, which would give the exporter kube-proxy's level.
  # https://kubernetes.io/docs/concepts/cluster-administration/flow-control/#defaults
  matchingPrecedence: 850
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount:
            name: {{ include "proxyhealth.name" . }}
            namespace: {{ .Release.Namespace }}
      resourceRules:
        - {verbs: ["*"], apiGroups: ["*"], resources: ["*"], clusterScope: true, namespaces: ["*"]}
      nonResourceRules:
        - {verbs: ["*"], nonResourceURLs: ["*"]}
{{- end }}
