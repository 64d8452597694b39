apiVersion: v1
items:
- apiVersion: v1
  kind: Node
  metadata:
    creationTimestamp: "2026-12-25T10:07:31Z"
    labels:
      kubernetes.io/hostname: node-1
      topology.kubernetes.io/zone: zone-a
    name: node-1
    resourceVersion: "203"
    uid: 888ae676-5f07-4f9e-bef6-b3220a754587
  spec:
    podCIDR: 10.244.0.0/24
    podCIDRs:
    - 10.244.0.0/24
    - fd00:10:244::/64
    taints:
    - effect: NoSchedule
      key: node.kubernetes.io/not-ready
  status:
    addresses:
    - address: 192.0.2.10
      type: InternalIP
    - address: 2001:db8::10
      type: InternalIP
    daemonEndpoints:
      kubeletEndpoint:
        Port: 0
    nodeInfo:
      architecture: ""
      bootID: ""
      containerRuntimeVersion: ""
      kernelVersion: ""
      kubeProxyVersion: ""
      kubeletVersion: ""
      machineID: ""
      operatingSystem: ""
      osImage: ""
      systemUUID: ""
- apiVersion: v1
  kind: Service
  metadata:
    creationTimestamp: "2026-12-25T10:07:32Z"
    name: web
    namespace: default
    resourceVersion: "209"
    uid: 9174fdf8-11ed-4cd4-a2a8-cfe2edf5ab7f
  spec:
    clusterIP: 10.96.68.35
    clusterIPs:
    - 10.96.68.35
    - fd00:10:96::b531
    internalTrafficPolicy: Cluster
    ipFamilies:
    - IPv4
    - IPv6
    ipFamilyPolicy: RequireDualStack
    ports:
    - name: http
      port: 80
      protocol: TCP
      targetPort: 80
    sessionAffinity: None
    type: ClusterIP
  status:
    loadBalancer: {}
- addressType: IPv6
  apiVersion: discovery.k8s.io/v1
  endpoints:
  - addresses:
    - fd00:10:244:1::1
    conditions:
      ready: true
    nodeName: elsewhere
  - addresses:
    - fd00:10:244:1::2
    conditions:
      ready: true
    nodeName: elsewhere
  - addresses:
    - fd00:10:244:1::3
    conditions:
      ready: true
    nodeName: elsewhere
  - addresses:
    - fd00:10:244:1::4
    conditions:
      ready: true
    nodeName: elsewhere
  kind: EndpointSlice
  metadata:
    creationTimestamp: "2026-12-25T10:07:32Z"
    generation: 48
    labels:
      kubernetes.io/service-name: web
    name: web-ipv6
    namespace: default
    resourceVersion: "331"
    uid: 73af31ee-c3e6-40cf-bc53-d2964e4f0e16
  ports:
  - name: http
    port: 8080
    protocol: TCP
kind: List
metadata:
  resourceVersion: ""
