package e2e

import (
	"fmt"
	"net/netip"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// A shape is a Service that makes kube-proxy write one kind of rules.
type shape struct {
	name     string
	protocol corev1.Protocol
	// The endpoints: numbered lab.LocalIP and lab.EndpointIP, and the node's own address.
	local, remote []int
	onHost        bool
	options       []func(*corev1.Service)
}

// shapes lists the Services that real connections call. No two share an endpoint.
func shapes() []shape {
	type options = []func(*corev1.Service)
	const tcp, udp = corev1.ProtocolTCP, corev1.ProtocolUDP
	nodePort := func(s *corev1.Service) { s.Spec.Type = corev1.ServiceTypeNodePort }
	balanced := func(s *corev1.Service) { s.Spec.Type = corev1.ServiceTypeLoadBalancer }
	external := func(s *corev1.Service) { s.Spec.ExternalIPs = []string{"198.18.0.1", "2001:db8:e::1"} }
	sticky := func(s *corev1.Service) { s.Spec.SessionAffinity = corev1.ServiceAffinityClientIP }
	externalLocal := func(s *corev1.Service) { s.Spec.ExternalTrafficPolicy = corev1.ServiceExternalTrafficPolicyLocal }
	internalLocal := func(s *corev1.Service) {
		s.Spec.InternalTrafficPolicy = new(corev1.ServiceInternalTrafficPolicyLocal)
	}
	fenced := func(s *corev1.Service) {
		for _, f := range inet.Families() {
			s.Spec.LoadBalancerSourceRanges = append(s.Spec.LoadBalancerSourceRanges,
				outsideRange(f, 0).String(), outsideRange(f, 1).String())
		}
	}
	return []shape{
		{name: "web", protocol: tcp, remote: []int{0, 1, 2}},
		{name: "near", protocol: tcp, local: []int{0, 1}, options: options{nodePort}},
		{name: "far", protocol: udp, remote: []int{3, 4}, options: options{nodePort}},
		{name: "fenced", protocol: tcp, remote: []int{5, 6}, options: options{balanced, fenced}},
		{
			name: "local", protocol: udp, local: []int{2, 3}, remote: []int{7},
			options: options{balanced, external, externalLocal},
		},
		{name: "not-here", protocol: tcp, remote: []int{8}, options: options{balanced, externalLocal, internalLocal}},
		{name: "internal", protocol: udp, local: []int{4}, remote: []int{9}, options: options{internalLocal}},
		{name: "empty", protocol: tcp, options: options{balanced}},
		{name: "sticky", protocol: tcp, remote: []int{10, 11, 12}, options: options{nodePort, sticky}},
		{name: "host", protocol: tcp, onHost: true},
	}
}

// service returns the i-th shape's Service. Its addresses and ports are fixed, so
// that a seed means the same every time.
func (s shape) service(i int) *corev1.Service {
	svc := lab.Service(s.name)
	svc.Spec.Ports[0].Protocol = s.protocol
	svc.Spec.ClusterIPs = []string{fmt.Sprintf("10.96.1.%d", i+1), fmt.Sprintf("fd00:10:96::a%02d", i+1)}
	svc.Spec.ClusterIP = svc.Spec.ClusterIPs[0]
	for _, option := range s.options {
		option(svc)
	}
	if svc.Spec.Type != "" {
		svc.Spec.Ports[0].NodePort = int32(30100 + i)
	}
	if svc.Spec.Type == corev1.ServiceTypeLoadBalancer {
		svc.Status.LoadBalancer.Ingress = []corev1.LoadBalancerIngress{
			{IP: fmt.Sprintf("198.19.0.%d", i+1)}, {IP: fmt.Sprintf("2001:db8:b::%d", i+1)},
		}
		if svc.Spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal {
			svc.Spec.HealthCheckNodePort = int32(30200 + i)
		}
	}
	return svc
}

// serviceShapes returns the API objects of every shape.
func serviceShapes() []lab.Object {
	var objects []lab.Object
	for i, s := range shapes() {
		objects = append(objects, s.service(i))
		for _, f := range inet.Families() {
			slice := lab.Slice(s.name, f, s.remote...)
			slice.Ports[0].Protocol = &s.protocol
			for _, i := range s.local {
				lab.WithLocal(slice, lab.LocalIP(f, i))
			}
			if s.onHost {
				lab.WithLocal(slice, lab.NodeIP(f))
			}
			objects = append(objects, slice)
		}
	}
	return objects
}

// outsideRange returns one of three ranges of clients beyond the cluster. "fenced" admits the first two.
func outsideRange(f inet.Family, i int) netip.Prefix {
	return netip.MustParsePrefix(fmt.Sprintf(pick(f, "10.%d.0.0/16", "fd00:%d::/64"), 2*i+1))
}

func podRange(f inet.Family) string { return strings.Split(lab.PodCIDRs, ",")[f] }

func serviceRange(f inet.Family) string { return strings.Split(lab.ServiceCIDRs, ",")[f] }
