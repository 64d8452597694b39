package cluster

import (
	"net/netip"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"sigs.k8s.io/yaml"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
)

var addr, prefix = netip.MustParseAddr, netip.MustParsePrefix

func parse[T any](t *testing.T, text string) *T {
	t.Helper()
	var object T
	if err := yaml.UnmarshalStrict([]byte(text), &object); err != nil {
		t.Fatal(err)
	}
	return &object
}

func same[T any](t *testing.T, want, got T) {
	t.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateComparable(netip.Addr{}, netip.Prefix{}, service.NodeName{})); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestService(t *testing.T) {
	same(t, &service.Service{
		Name:         service.Name{Namespace: "shop", Name: "cart"},
		ClusterIPs:   inet.PerFamily[netip.Addr]{addr("10.96.0.9"), addr("fd00::9")},
		Ports:        []service.Port{{Name: "web", Protocol: inet.TCP, Port: 80, NodePort: 30080}, {Name: "sig", Protocol: inet.SCTP, Port: 9}},
		ExternalIPs:  []netip.Addr{addr("192.0.2.10"), addr("192.0.2.2")},
		Ingress:      []service.Ingress{{Addr: addr("192.0.2.3")}, {Addr: addr("2001:db8::3"), Proxied: true}},
		SourceRanges: []netip.Prefix{prefix("10.0.0.0/8"), prefix("2001:db8::/32"), prefix("192.0.2.0/24")},
		Affinity:     3 * time.Hour, InternalLocal: true, ExternalLocal: true, Exposed: true, HintsEnabled: true, HeadlessLabel: true,
		HasSelector: true,
	}, Service(parse[corev1.Service](t, `
metadata:
  namespace: shop
  name: cart
  labels: {service.kubernetes.io/headless: ""}
  annotations: {service.kubernetes.io/topology-mode: Auto}
spec:
  selector: {app: cart}
  type: LoadBalancer
  clusterIP: fd00::9
  clusterIPs: ["fd00::9", 10.96.0.9]
  ipFamilies: [IPv6, IPv4]
  ports: [{name: web, port: 80, nodePort: 30080}, {name: sig, port: 9, protocol: SCTP}]
  externalIPs: ["192.000.002.010", "::ffff:192.0.2.2", junk, "fe80::1%eth0"]
  loadBalancerSourceRanges: [" 010.1.2.3/8 ", "2001:db8::1/32", "::ffff:192.0.2.0/120", junk]
  sessionAffinity: ClientIP
  internalTrafficPolicy: Local
  externalTrafficPolicy: Local
status:
  loadBalancer:
    ingress: [{ip: 192.0.2.3}, {hostname: lb.example.com}, {ip: "2001:db8::3", ipMode: Proxy}]`)))

	same(t, &service.Service{ClusterIPs: inet.PerFamily[netip.Addr]{inet.IPv6: addr("fd00::9")}, Affinity: time.Minute},
		Service(parse[corev1.Service](t, `
metadata:
  annotations: {service.kubernetes.io/topology-mode: Auto, service.kubernetes.io/topology-aware-hints: disabled}
spec: {clusterIP: "fd00::9", sessionAffinity: ClientIP, sessionAffinityConfig: {clientIP: {timeoutSeconds: 60}}}`)))

	for _, text := range []string{
		`spec: {clusterIP: None}`,
		`spec: {}`,
		`spec: {type: ExternalName, clusterIP: 10.96.0.9}`,
		`{metadata: {labels: {service.kubernetes.io/service-proxy-name: ""}}, spec: {clusterIP: 10.96.0.9}}`,
	} {
		same(t, nil, Service(parse[corev1.Service](t, text)))
	}
}

func TestSlice(t *testing.T) {
	same(t, &service.Slice{
		Name: "cart-1", Service: service.Name{Namespace: "shop", Name: "cart"}, Family: inet.IPv4,
		Ports: []service.Port{{Protocol: inet.TCP, Port: 8080}, {Name: "dns", Protocol: inet.UDP, Port: 53}},
		Endpoints: []service.Endpoint{
			{Addr: addr("10.0.0.1"), Ready: true, Serving: true, HasNode: true, Local: true, HasNodeHints: true, ForThisNode: true, Zones: "a,b",
				Node: service.NodeNamed("here")},
			{Addr: addr("10.0.0.10"), Serving: true, HasNode: true, HasNodeHints: true, Node: service.NodeNamed("there")},
			{Addr: addr("10.0.0.3"), Terminating: true},
		},
		Triggered: time.Date(2025, 1, 2, 2, 4, 5, 5e8, time.UTC), OtherProxyLabel: true, Managed: true,
	}, Slice(parse[discoveryv1.EndpointSlice](t, `
metadata:
  namespace: shop
  name: cart-1
  labels:
    kubernetes.io/service-name: cart
    service.kubernetes.io/service-proxy-name: other
    endpointslice.kubernetes.io/managed-by: endpointslice-controller.k8s.io
  annotations: {endpoints.kubernetes.io/last-change-trigger-time: "2025-01-02T03:04:05.5+01:00"}
addressType: IPv4
ports: [{name: "", port: 8080}, {name: dns, port: 53, protocol: UDP}, {port: 1}, {name: nil}, {name: zero, port: 0}]
endpoints:
- {addresses: [10.0.0.1, 10.0.0.99], nodeName: here, hints: {forZones: [{name: a}, {name: b}], forNodes: [{name: here}, {name: there}]}}
- {addresses: ["10.0.0.010"], nodeName: there, conditions: {ready: false}, hints: {forNodes: [{name: there}]}}
- {addresses: [10.0.0.3], conditions: {ready: false, serving: false, terminating: true}}
- {addresses: []}
- {addresses: ["fd00::1"]}`), "here"))

	for _, text := range []string{
		`{addressType: FQDN, metadata: {labels: {kubernetes.io/service-name: cart}}}`,
		`{addressType: IPv4}`,
		`{addressType: IPv4, metadata: {labels: {kubernetes.io/service-name: cart, service.kubernetes.io/headless: ""}}}`,
	} {
		same(t, nil, Slice(parse[discoveryv1.EndpointSlice](t, text), "here"))
	}
}

func TestNode(t *testing.T) {
	same(t, &service.Node{
		Name: "here", Zone: "a", PodCIDRs: []netip.Prefix{prefix("10.244.1.0/24")},
		Addresses: []netip.Addr{addr("10.0.0.1"), addr("192.0.2.1")},
	}, Node(parse[corev1.Node](t, `
metadata: {name: here, labels: {topology.kubernetes.io/zone: a}}
spec: {podCIDR: 10.244.1.0/24}
status:
  addresses: [{type: ExternalIP, address: 192.0.2.1}, {type: Hostname, address: 10.9.9.9}, {type: InternalIP, address: 10.0.0.1}]`)))
}
