package gen

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

const (
	proxyNameLabel = "service.kubernetes.io/service-proxy-name"
	// nodePortsPerSlot leaves one for the health check.
	nodePortsPerSlot = 5
)

// namedPorts has the ports that a Service chooses from. Two share a number.
func namedPorts() []corev1.ServicePort {
	return []corev1.ServicePort{
		{Name: "http", Protocol: corev1.ProtocolTCP, Port: 80},
		{Name: "dns", Protocol: corev1.ProtocolUDP, Port: 53},
		{Name: "dns-tcp", Protocol: corev1.ProtocolTCP, Port: 53},
		{Name: "diameter", Protocol: corev1.ProtocolSCTP, Port: 3868},
	}
}

// address returns the slot's address in one of several ranges, each given by its prefix in both families.
func (a *app) address(f inet.Family, v4, v6 string) string {
	if f == inet.IPv4 {
		return fmt.Sprintf("%s.%d.%d", v4, 1+a.slot/250, 1+a.slot%250)
	}
	return fmt.Sprintf("%s:%x", v6, 0x101+a.slot)
}

func (a *app) addresses(v4, v6 string) []string {
	return []string{a.address(inet.IPv4, v4, v6), a.address(inet.IPv6, v4, v6)}
}

func (a *app) nodePort(i int) int32 { return int32(30200 + a.slot*nodePortsPerSlot + i) }

func (g *Generator) newService(a *app) *corev1.Service {
	switch n := g.rng.IntN(25); n {
	case 0:
		svc := a.blank(g.ports())
		svc.Spec.Type, svc.Spec.ExternalName = corev1.ServiceTypeExternalName, "db.example.org"
		return svc
	case 1:
		svc := a.blank(g.ports())
		svc.Spec.ClusterIP = corev1.ClusterIPNone
		return svc
	}
	return g.proxied(a, oneOf(g, inet.IPv4, inet.IPv6), g.ports())
}

// reconfigure changes all that the API lets change. Mostly it keeps the ports, which the slices name.
func (g *Generator) reconfigure(a *app) *corev1.Service {
	old := a.service.Spec
	if len(old.IPFamilies) == 0 {
		svc := a.service.DeepCopy()
		svc.Spec.Ports = g.ports()
		return svc
	}
	ports := slices.Clone(old.Ports)
	if g.chance(25) {
		ports = g.ports()
	}
	primary, _ := inet.ParseFamily(string(old.IPFamilies[0]))
	return g.proxied(a, primary, ports)
}

func (a *app) blank(ports []corev1.ServicePort) *corev1.Service {
	return &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: a.namespace(), Name: a.name},
		Spec:       corev1.ServiceSpec{Ports: ports},
	}
}

func (a *app) namespace() string {
	if a.slot%4 == 3 {
		return metav1.NamespaceSystem
	}
	return metav1.NamespaceDefault
}

func (g *Generator) ports() []corev1.ServicePort {
	if ports := someOf(g, 35, namedPorts()...); len(ports) > 0 {
		return ports
	}
	port := oneOf(g, namedPorts()...)
	port.Name = ""
	return []corev1.ServicePort{port}
}

func (g *Generator) proxied(a *app, primary inet.Family, ports []corev1.ServicePort) *corev1.Service {
	svc := a.blank(ports)
	spec := &svc.Spec
	families := []inet.Family{primary}
	spec.IPFamilyPolicy = new(corev1.IPFamilyPolicySingleStack)
	if g.chance(70) {
		families = append(families, primary.Other())
		spec.IPFamilyPolicy = new(corev1.IPFamilyPolicyRequireDualStack)
	}
	for _, f := range families {
		spec.IPFamilies = append(spec.IPFamilies, corev1.IPFamily(f.String()))
		spec.ClusterIPs = append(spec.ClusterIPs, a.address(f, "10.96", "fd00:10:96:"))
	}
	spec.ClusterIP = spec.ClusterIPs[0]

	spec.Type = oneOf(g, corev1.ServiceTypeClusterIP, corev1.ServiceTypeNodePort, corev1.ServiceTypeLoadBalancer)
	if g.chance(30) {
		spec.ExternalIPs = someOf(g, 70, a.addresses("198.18", "2001:db8:e:")...)
	}
	if g.chance(25) {
		spec.InternalTrafficPolicy = new(corev1.ServiceInternalTrafficPolicyLocal)
	}
	if spec.Type != corev1.ServiceTypeClusterIP || len(spec.ExternalIPs) > 0 {
		spec.ExternalTrafficPolicy = oneOf(g, corev1.ServiceExternalTrafficPolicyCluster, corev1.ServiceExternalTrafficPolicyLocal)
	}
	if spec.Type == corev1.ServiceTypeLoadBalancer {
		g.loadBalancer(a, svc)
	}
	allocate := spec.Type == corev1.ServiceTypeNodePort || spec.AllocateLoadBalancerNodePorts != nil && *spec.AllocateLoadBalancerNodePorts
	for i := range spec.Ports {
		spec.Ports[i].NodePort = 0
		if allocate {
			spec.Ports[i].NodePort = a.nodePort(i)
		}
	}
	if g.chance(25) {
		spec.SessionAffinity = corev1.ServiceAffinityClientIP
		spec.SessionAffinityConfig = &corev1.SessionAffinityConfig{
			ClientIP: &corev1.ClientIPConfig{TimeoutSeconds: new(oneOf[int32](g, 600, 10800, 86400))},
		}
	}

	// Through 1.30 hints count only with an annotation, and the older one prevails.
	svc.Annotations = map[string]string{}
	if g.chance(50) {
		svc.Annotations[corev1.AnnotationTopologyMode] = oneOf(g, "Auto", "Auto", "Disabled")
	} else if g.chance(30) {
		svc.Annotations[corev1.DeprecatedAnnotationTopologyAwareHints] = oneOf(g, "auto", "disabled")
	}
	if g.chance(15) {
		spec.TrafficDistribution = new("PreferClose")
	}
	if g.chance(5) {
		svc.Labels = map[string]string{proxyNameLabel: oneOf(g, "another-proxy", "")}
	}
	return svc
}

func (g *Generator) loadBalancer(a *app, svc *corev1.Service) {
	svc.Spec.AllocateLoadBalancerNodePorts = new(g.chance(75))
	if svc.Spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal {
		svc.Spec.HealthCheckNodePort = a.nodePort(nodePortsPerSlot - 1)
	}
	ingress := &svc.Status.LoadBalancer.Ingress
	for _, ip := range append(someOf(g, 85, a.addresses("198.19", "2001:db8:b:")...), someOf(g, 15, a.addresses("172.20", "2001:db8:c:")...)...) {
		mode := oneOf(g, corev1.LoadBalancerIPModeVIP, corev1.LoadBalancerIPModeVIP, corev1.LoadBalancerIPModeVIP, corev1.LoadBalancerIPModeProxy)
		*ingress = append(*ingress, corev1.LoadBalancerIngress{IP: ip, IPMode: &mode})
	}
	if g.chance(15) {
		*ingress = append(*ingress, corev1.LoadBalancerIngress{Hostname: "lb.example.org"})
	}
	if g.chance(60) {
		svc.Spec.LoadBalancerSourceRanges = someOf(g, 25,
			// The node's own network, which lets in the load balancer's address too.
			"192.0.2.0/24", "2001:db8::/64",
			lab.OutsideIP(inet.IPv4).String()+"/32", lab.OutsideIP(inet.IPv6).String()+"/128",
			// Adjacent, overlapping, and padded as the API allows.
			"203.0.113.0/25", "203.0.113.128/25", " 203.0.113.64/26 ", "2001:db8:f::/48", "2001:db8:f:1::/64",
			"10.244.0.0/16", "fd00:10:244::/56",
		)
		svc.Spec.LoadBalancerSourceRanges = append(svc.Spec.LoadBalancerSourceRanges, someOf(g, 8, "0.0.0.0/0", "::/0")...)
	}
}
