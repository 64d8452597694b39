package cluster

import (
	"net/netip"
	"strings"
	"time"
	"unique"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	netutils "k8s.io/utils/net"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
)

const labelProxyName = "service.kubernetes.io/service-proxy-name"

// SliceController is how Kubernetes' own controller labels the slices that it manages:
// https://kubernetes.io/docs/concepts/services-networking/endpoint-slices/#management.
const SliceController = "endpointslice-controller.k8s.io"

// KindPod is the kind in the targetRef of an endpoint that is a pod.
const KindPod = "Pod"

// Service returns the part of s that decides rules, or nil if it calls for none.
func Service(s *corev1.Service) *service.Service {
	spec := &s.Spec
	if has(s.Labels, labelProxyName) || spec.Type == corev1.ServiceTypeExternalName {
		return nil
	}
	ips := clusterIPs(spec)
	if ips == (inet.PerFamily[netip.Addr]{}) {
		return nil
	}
	out := &service.Service{
		Name:          service.Name{Namespace: intern(s.Namespace), Name: s.Name},
		ClusterIPs:    ips,
		SourceRanges:  parsePrefixes(spec.LoadBalancerSourceRanges),
		Affinity:      affinity(spec),
		InternalLocal: valueOr(spec.InternalTrafficPolicy, "") == corev1.ServiceInternalTrafficPolicyLocal,
		ExternalLocal: spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal,
		Exposed:       spec.Type == corev1.ServiceTypeNodePort || spec.Type == corev1.ServiceTypeLoadBalancer,
		HintsEnabled:  hintsEnabled(s.Annotations),
		HeadlessLabel: has(s.Labels, corev1.IsHeadlessService),
		HasSelector:   len(spec.Selector) > 0,
	}
	if spec.Type == corev1.ServiceTypeLoadBalancer && out.ExternalLocal {
		out.HealthCheckNodePort = portNumber(spec.HealthCheckNodePort)
	}
	for _, p := range spec.Ports {
		if port, ok := newPort(p.Name, p.Protocol, p.Port); ok {
			port.NodePort = portNumber(p.NodePort)
			out.Ports = append(out.Ports, port)
		}
	}
	for _, text := range spec.ExternalIPs {
		if a := parseAddr(text); a.IsValid() {
			out.ExternalIPs = append(out.ExternalIPs, a)
		}
	}
	for _, in := range s.Status.LoadBalancer.Ingress {
		if a := parseAddr(in.IP); a.IsValid() {
			proxied := valueOr(in.IPMode, "") == corev1.LoadBalancerIPModeProxy
			out.Ingress = append(out.Ingress, service.Ingress{Addr: a, Proxied: proxied})
		}
	}
	return out
}

func clusterIPs(spec *corev1.ServiceSpec) (ips inet.PerFamily[netip.Addr]) {
	primary := parseAddr(spec.ClusterIP)
	if !primary.IsValid() {
		return ips
	}
	if len(spec.IPFamilies) == 0 {
		ips[inet.FamilyOf(primary)] = primary
	}
	for i := range min(len(spec.IPFamilies), len(spec.ClusterIPs)) {
		f, ok := inet.ParseFamily(string(spec.IPFamilies[i]))
		if a := parseAddr(spec.ClusterIPs[i]); ok && f.Has(a) {
			ips[f] = a
		}
	}
	return ips
}

func affinity(spec *corev1.ServiceSpec) time.Duration {
	if spec.SessionAffinity != corev1.ServiceAffinityClientIP {
		return 0
	}
	seconds := corev1.DefaultClientIPServiceAffinitySeconds
	if c := spec.SessionAffinityConfig; c != nil && c.ClientIP != nil {
		seconds = valueOr(c.ClientIP.TimeoutSeconds, seconds)
	}
	return time.Duration(seconds) * time.Second
}

func hintsEnabled(annotations map[string]string) bool {
	mode, ok := annotations[corev1.DeprecatedAnnotationTopologyAwareHints]
	if !ok {
		mode = annotations[corev1.AnnotationTopologyMode]
	}
	return mode != "" && mode != "disabled" && mode != "Disabled"
}

// Slice returns the part of s that decides rules on the named node, or nil if it calls for none.
func Slice(s *discoveryv1.EndpointSlice, nodeName string) *service.Slice {
	owner := s.Labels[discoveryv1.LabelServiceName]
	family, ok := inet.ParseFamily(string(s.AddressType))
	if !ok || owner == "" || has(s.Labels, corev1.IsHeadlessService) {
		return nil
	}
	out := &service.Slice{
		Name:            s.Name,
		Service:         service.Name{Namespace: intern(s.Namespace), Name: owner},
		Family:          family,
		OtherProxyLabel: has(s.Labels, labelProxyName),
		Managed:         s.Labels[discoveryv1.LabelManagedBy] == SliceController,
	}
	if text, ok := s.Annotations[corev1.EndpointsLastChangeTriggerTime]; ok {
		if t, err := time.Parse(time.RFC3339Nano, text); err == nil {
			out.Triggered = t.UTC()
		}
	}
	for _, p := range s.Ports {
		if p.Name == nil {
			continue
		}
		if port, ok := newPort(*p.Name, valueOr(p.Protocol, ""), valueOr(p.Port, 0)); ok {
			out.Ports = append(out.Ports, port)
		}
	}
	if len(s.Endpoints) > 0 {
		out.Endpoints = make([]service.Endpoint, 0, len(s.Endpoints))
	}
	pods := make([]string, 0, len(s.Endpoints))
	for i := range s.Endpoints {
		if e := endpoint(&s.Endpoints[i], nodeName); family.Has(e.Addr) {
			out.Endpoints, pods = append(out.Endpoints, e), append(pods, podOf(&s.Endpoints[i]))
		}
	}
	out.Pods = service.JoinPods(pods)
	return out
}

func podOf(e *discoveryv1.Endpoint) string {
	if e.TargetRef == nil || e.TargetRef.Kind != KindPod {
		return ""
	}
	return e.TargetRef.Name
}

func endpoint(e *discoveryv1.Endpoint, nodeName string) service.Endpoint {
	out := service.Endpoint{
		Ready:       valueOr(e.Conditions.Ready, true),
		Serving:     valueOr(e.Conditions.Serving, true),
		Terminating: valueOr(e.Conditions.Terminating, false),
		HasNode:     valueOr(e.NodeName, "") != "",
		Local:       nodeName != "" && valueOr(e.NodeName, "") == nodeName,
		Node:        service.NodeNamed(valueOr(e.NodeName, "")),
	}
	if len(e.Addresses) > 0 {
		out.Addr = parseAddr(e.Addresses[0])
	}
	if e.Hints == nil {
		return out
	}
	for _, n := range e.Hints.ForNodes {
		out.HasNodeHints = true
		out.ForThisNode = out.ForThisNode || n.Name == nodeName
	}
	zones := make([]string, 0, len(e.Hints.ForZones))
	for _, z := range e.Hints.ForZones {
		zones = append(zones, z.Name)
	}
	out.Zones = service.Zones(intern(strings.Join(zones, ",")))
	return out
}

// Node returns the part of n that decides rules.
func Node(n *corev1.Node) *service.Node {
	out := &service.Node{Name: n.Name, Zone: n.Labels[corev1.LabelTopologyZone], PodCIDRs: parsePrefixes(n.Spec.PodCIDRs)}
	if len(out.PodCIDRs) == 0 {
		out.PodCIDRs = parsePrefixes([]string{n.Spec.PodCIDR})
	}
	for _, kind := range [...]corev1.NodeAddressType{corev1.NodeInternalIP, corev1.NodeExternalIP} {
		for _, address := range n.Status.Addresses {
			if a := parseAddr(address.Address); address.Type == kind && a.IsValid() {
				out.Addresses = append(out.Addresses, a)
			}
		}
	}
	return out
}

func newPort(name string, protocol corev1.Protocol, number int32) (service.Port, bool) {
	if protocol == "" {
		protocol = corev1.ProtocolTCP
	}
	p, ok := inet.ParseProtocol(string(protocol))
	port := service.Port{Name: intern(name), Protocol: p, Port: portNumber(number)}
	return port, ok && port.Port != 0
}

func portNumber(n int32) uint16 {
	if n < 0 || n > 0xffff {
		return 0
	}
	return uint16(n)
}

// parseAddr reads an address as kube-proxy does: leading zeros are decimal, and
// an IPv4-mapped address is IPv4. Anything else gives the zero address.
func parseAddr(s string) netip.Addr {
	a, _ := netip.AddrFromSlice(netutils.ParseIPSloppy(s))
	return a.Unmap()
}

func parsePrefixes(texts []string) []netip.Prefix {
	var out []netip.Prefix
	for _, text := range texts {
		// IPNet prints masked, and an IPv4-mapped range as IPv4.
		if _, network, err := netutils.ParseCIDRSloppy(strings.TrimSpace(text)); err == nil {
			if p, err := netip.ParsePrefix(network.String()); err == nil {
				out = append(out, p)
			}
		}
	}
	return out
}

// intern shares one copy of a string among the objects that arrive together.
func intern(s string) string { return unique.Make(s).Value() }

func has(labels map[string]string, key string) bool {
	_, ok := labels[key]
	return ok
}

func valueOr[T any](p *T, fallback T) T {
	if p == nil {
		return fallback
	}
	return *p
}
