# Written by `make generate` from deploy/helm/proxyhealth-exporter. Do not edit.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: proxyhealth-exporter
  namespace: kube-system
  labels:
    app.kubernetes.io/name: proxyhealth-exporter
    app.kubernetes.io/instance: "proxyhealth-exporter"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: proxyhealth-exporter
  labels:
    app.kubernetes.io/name: proxyhealth-exporter
    app.kubernetes.io/instance: "proxyhealth-exporter"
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
  name: proxyhealth-exporter
  labels:
    app.kubernetes.io/name: proxyhealth-exporter
    app.kubernetes.io/instance: "proxyhealth-exporter"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: proxyhealth-exporter
subjects:
  - kind: ServiceAccount
    name: proxyhealth-exporter
    namespace: kube-system
