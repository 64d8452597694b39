apiVersion: v2
name: proxyhealth-exporter
description: Tells, for each IP family, whether a node's Service rules match the Kubernetes API
type: application
version: 0.1.0
appVersion: dev
keywords: [kube-proxy, dual-stack, prometheus]
