# Two clients on node-1, and three servers on node-2. One of each is on the host's network. pay has IPv6 alone.
apiVersion: v1
kind: List
items:
  - {apiVersion: v1, kind: Namespace, metadata: {name: shop}}
  - {apiVersion: v1, kind: ServiceAccount, metadata: {namespace: shop, name: shop}}
  - apiVersion: v1
    kind: Pod
    metadata: {namespace: shop, name: web-1}
    spec: &client
      serviceAccountName: shop
      terminationGracePeriodSeconds: 0
      nodeName: node-1
      containers: [{name: main, image: "localhost/busybox:test"}]
  - apiVersion: v1
    kind: Pod
    metadata: {namespace: shop, name: agent}
    spec: {<<: *client, hostNetwork: true}
  - apiVersion: v1
    kind: Pod
    metadata: {namespace: shop, name: cart-1, labels: {app: cart}}
    spec: &server
      serviceAccountName: shop
      terminationGracePeriodSeconds: 0
      nodeName: node-2
      containers: [{name: main, image: "localhost/busybox:test", command: [/busybox, httpd, -f, -p, "8080", -h, /etc]}]
  - apiVersion: v1
    kind: Pod
    metadata: {namespace: shop, name: pay-1, labels: {app: pay}}
    spec: *server
  - apiVersion: v1
    kind: Pod
    metadata: {namespace: shop, name: edge-1, labels: {app: edge}}
    spec: {<<: *server, hostNetwork: true}
  - apiVersion: v1
    kind: Service
    metadata: {namespace: shop, name: cart}
    spec: {type: NodePort, ipFamilyPolicy: RequireDualStack, selector: {app: cart}, ports: [{port: 80, targetPort: 8080}]}
  - apiVersion: v1
    kind: Service
    metadata: {namespace: shop, name: pay}
    spec: {ipFamilies: [IPv6], selector: {app: pay}, ports: [{port: 80, targetPort: 8080}]}
  - apiVersion: v1
    kind: Service
    metadata: {namespace: shop, name: edge}
    spec: {ipFamilyPolicy: RequireDualStack, selector: {app: edge}, ports: [{port: 80, targetPort: 8080}]}
  - apiVersion: v1
    kind: Service
    metadata: {namespace: shop, name: empty}
    spec: {selector: {app: none}, ports: [{port: 80}]}
