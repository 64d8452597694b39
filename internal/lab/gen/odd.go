package gen

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// Unroutable returns a range outside the cluster's, to which a test of [Odd] Services should leave no route.
func Unroutable(f inet.Family) netip.Prefix {
	return netip.MustParsePrefix(inet.PerFamily[string]{"100.127.0.0/16", "2001:db8:dead::/48"}[f])
}

// secondAddress returns the node's address on the link to the other node.
func secondAddress(f inet.Family) netip.Addr { return lab.BackendsIP(f).Prev() }

// OddNode returns the lab's Node, with its second addresses as external ones.
func OddNode() *corev1.Node {
	node := lab.Node(lab.NodeName)
	for _, f := range inet.Families() {
		node.Status.Addresses = append(node.Status.Addresses,
			corev1.NodeAddress{Type: corev1.NodeExternalIP, Address: secondAddress(f).String()})
	}
	return node
}

// Odd returns Services without selectors, and slices, that the API accepts from any namespace's owner although no
// controller would write them. Endpoints are frontends, the node itself, unroutable, or their own Service. External
// addresses are pods', the node's, or other Services'. Each Service keeps its name and ClusterIPs from seed to seed.
// There is room for 200.
func Odd(seed uint64, services int) []lab.Object {
	g := odd{Generator: &Generator{rng: rand.New(rand.NewPCG(seed, 1))}}
	for i := range services {
		g.services = append(g.services, g.blankService(i))
	}
	for _, svc := range g.services {
		g.expose(svc)
	}
	var objects []lab.Object
	for _, svc := range g.services {
		objects = append(objects, svc, g.slice(svc, inet.IPv4), g.slice(svc, inet.IPv6))
	}
	return objects
}

type odd struct {
	*Generator
	services []*corev1.Service
}

// Odd Services have NodePorts from firstOddNodePort on, two for each. The second is for the health check.
const firstOddNodePort = 32300

func (g odd) blankService(i int) *corev1.Service {
	svc := lab.Service(fmt.Sprint("odd-", i))
	spec, port := &svc.Spec, &svc.Spec.Ports[0]
	spec.ClusterIPs = []string{fmt.Sprint("10.96.200.", i+1), fmt.Sprintf("fd00:10:96::c8%02x", i+1)}
	spec.ClusterIP = spec.ClusterIPs[0]
	spec.Type = oneOf(g.Generator, corev1.ServiceTypeClusterIP, corev1.ServiceTypeNodePort, corev1.ServiceTypeLoadBalancer)
	port.Protocol = oneOf(g.Generator, corev1.ProtocolTCP, corev1.ProtocolTCP, corev1.ProtocolTCP, corev1.ProtocolUDP)
	port.Port = oneOf(g.Generator, lab.Port, lab.Port, lab.TargetPort, firstOddNodePort+g.rng.Int32N(16))
	if spec.Type != corev1.ServiceTypeClusterIP {
		port.NodePort = int32(firstOddNodePort + 2*i)
	}
	if g.chance(25) {
		spec.InternalTrafficPolicy = new(corev1.ServiceInternalTrafficPolicyLocal)
	}
	if g.chance(25) {
		spec.SessionAffinity = corev1.ServiceAffinityClientIP
		spec.SessionAffinityConfig = &corev1.SessionAffinityConfig{
			ClientIP: &corev1.ClientIPConfig{TimeoutSeconds: new(oneOf[int32](g.Generator, 1, 86400))},
		}
	}
	return svc
}

func (g odd) expose(svc *corev1.Service) {
	spec, port := &svc.Spec, svc.Spec.Ports[0]
	some := func() []string {
		return slices.Compact([]string{g.externalAddress(inet.IPv4), g.externalAddress(inet.IPv4), g.externalAddress(inet.IPv6)})
	}
	if g.chance(50) {
		spec.ExternalIPs = some()
	}
	if (spec.Type != corev1.ServiceTypeClusterIP || len(spec.ExternalIPs) > 0) && g.chance(50) {
		spec.ExternalTrafficPolicy = corev1.ServiceExternalTrafficPolicyLocal
	}
	if spec.Type != corev1.ServiceTypeLoadBalancer {
		return
	}
	if spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal {
		spec.HealthCheckNodePort = port.NodePort + 1
	}
	// Tunnels to a laptop give a load balancer the loopback address.
	for _, address := range append(some(), someOf(g.Generator, 10, "127.0.0.1", "::1")...) {
		svc.Status.LoadBalancer.Ingress = append(svc.Status.LoadBalancer.Ingress, corev1.LoadBalancerIngress{IP: address})
	}
	if g.chance(40) {
		spec.LoadBalancerSourceRanges = someOf(g.Generator, 40,
			"203.0.113.0/24", "192.0.2.10/32", "10.244.0.0/24", "10.96.0.0/16", "127.0.0.0/8", "224.0.0.0/4", "0.0.0.0/1",
			"::1/128", "fe80::/10", "2001:db8:f::/48", "2001:db8::/64")
	}
}

func (g odd) externalAddress(f inet.Family) string {
	ordinary := inet.PerFamily[string]{"198.20.0.", "2001:db8:0dd::"}[f] + fmt.Sprint(1+g.rng.IntN(20))
	return oneOf(g.Generator,
		netip.MustParseAddr(ordinary), lab.NodeIP(f), lab.OutsideIP(f), lab.BackendsIP(f), secondAddress(f),
		lab.LocalIP(f, 6+g.rng.IntN(2)), lab.EndpointIP(f, 100+g.rng.IntN(2)), Unroutable(f).Addr().Next(),
		netip.MustParseAddr(oneOf(g.Generator, inet.PerFamily[[]string]{{"239.1.1.1", "192.0.2.255"}, {"ff0e::1"}}[f]...)),
		netip.MustParseAddr(oneOf(g.Generator, g.services...).Spec.ClusterIPs[f]),
	).String()
}

func (g odd) slice(svc *corev1.Service, f inet.Family) *discoveryv1.EndpointSlice {
	slice := lab.Slice(svc.Name, f)
	// One Service's frontends are the likeliest to meet a rule of kube-proxy's, if the port is right too.
	target := oneOf(g.Generator, svc, oneOf(g.Generator, g.services...), oneOf(g.Generator, g.services...))
	port := target.Spec.Ports[0]
	slice.Ports[0].Protocol = new(svc.Spec.Ports[0].Protocol)
	slice.Ports[0].Port = new(oneOf(g.Generator, port.Port, port.Port, max(port.NodePort, 1), lab.TargetPort))

	frontends := slices.Concat(target.Spec.ClusterIPs, target.Spec.ExternalIPs)
	for _, in := range target.Status.LoadBalancer.Ingress {
		frontends = append(frontends, in.IP)
	}
	frontends = slices.DeleteFunc(frontends, func(address string) bool {
		a := netip.MustParseAddr(address)
		return !f.Has(a) || a.IsLoopback() // which the API refuses as an endpoint
	})
	for range oneOf(g.Generator, 0, 1, 1, 1, 2, 3) {
		address := oneOf(g.Generator, frontends...)
		if g.chance(50) {
			address = g.endpointAddress(f)
		}
		e := discoveryv1.Endpoint{
			Addresses: []string{address}, NodeName: oneOf(g.Generator, nil, new("elsewhere"), new(lab.NodeName)),
		}
		if !slices.ContainsFunc(slice.Endpoints, func(o discoveryv1.Endpoint) bool { return o.Addresses[0] == address }) {
			slice.Endpoints = append(slice.Endpoints, e)
		}
	}
	return slice
}

func (g odd) endpointAddress(f inet.Family) string {
	// An unallocated Service address, a multicast group, and broadcast or unassigned addresses.
	special := inet.PerFamily[[]string]{
		{"10.96.250.250", "239.1.1.1", "255.255.255.255", "192.0.2.255", "0.0.0.1"},
		{"fd00:10:96::fafa", "ff0e::1", "100::1", "2001:db8::"},
	}[f]
	return oneOf(g.Generator,
		netip.MustParseAddr(oneOf(g.Generator, special...)), netip.MustParseAddr(special[0]),
		lab.NodeIP(f), lab.NodeIP(f), lab.OutsideIP(f), secondAddress(f), Unroutable(f).Addr().Next(),
		lab.LocalIP(f, 6+g.rng.IntN(2)), lab.EndpointIP(f, 100+g.rng.IntN(2)),
	).String()
}
