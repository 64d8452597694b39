package lab

import (
	"net/netip"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"proxyhealth_exporter/internal/node/inet"
)

// The one TCP port of [Service] and [Slice].
const (
	PortName   = "http"
	Port       = 80
	TargetPort = 8080
)

// Service returns a ClusterIP Service in the default namespace. With no
// families it is dual-stack. Set its fields for anything else.
func Service(name string, families ...inet.Family) *corev1.Service {
	if len(families) == 0 {
		families = []inet.Family{inet.IPv4, inet.IPv6}
	}
	svc := &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: metav1.NamespaceDefault, Name: name},
		Spec: corev1.ServiceSpec{
			Ports:          []corev1.ServicePort{{Name: PortName, Protocol: corev1.ProtocolTCP, Port: Port}},
			IPFamilyPolicy: new(corev1.IPFamilyPolicySingleStack),
		},
	}
	for _, f := range families {
		svc.Spec.IPFamilies = append(svc.Spec.IPFamilies, corev1.IPFamily(f.String()))
	}
	if len(families) > 1 {
		svc.Spec.IPFamilyPolicy = new(corev1.IPFamilyPolicyRequireDualStack)
	}
	return svc
}

// Slice returns a Service's slice for one family, with a ready endpoint on
// another node at each numbered [EndpointIP].
func Slice(service string, f inet.Family, endpoints ...int) *discoveryv1.EndpointSlice {
	slice := &discoveryv1.EndpointSlice{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: metav1.NamespaceDefault,
			Name:      service + "-" + strings.ToLower(f.String()),
			Labels:    map[string]string{discoveryv1.LabelServiceName: service},
		},
		AddressType: discoveryv1.AddressType(f.String()),
		Ports: []discoveryv1.EndpointPort{
			{Name: new(PortName), Protocol: new(corev1.ProtocolTCP), Port: new(int32(TargetPort))},
		},
	}
	for _, i := range endpoints {
		slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{
			Addresses:  []string{EndpointIP(f, i).String()},
			Conditions: discoveryv1.EndpointConditions{Ready: new(true)},
			NodeName:   new("elsewhere"),
		})
	}
	return slice
}

// App returns a dual-stack Service and its two slices, with endpoints 0 to n-1.
func App(name string, n int) []Object {
	endpoints := make([]int, n)
	for i := range endpoints {
		endpoints[i] = i
	}
	return []Object{Slice(name, inet.IPv4, endpoints...), Slice(name, inet.IPv6, endpoints...), Service(name)}
}

// Frontend returns the ClusterIP and first port of a Service in the default namespace.
func (a *API) Frontend(t TB, service string, f inet.Family) netip.AddrPort {
	t.Helper()
	svc := Service(service)
	must(t, a.Request("GET", resource(svc), nil, svc))
	for _, ip := range svc.Spec.ClusterIPs {
		if addr, err := netip.ParseAddr(ip); err == nil && f.Has(addr) {
			return netip.AddrPortFrom(addr, uint16(svc.Spec.Ports[0].Port))
		}
	}
	t.Fatalf("Service %s has no %v ClusterIP", service, f)
	return netip.AddrPort{}
}
