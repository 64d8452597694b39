package capture

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/snapshot"
	"proxyhealth_exporter/internal/read/cluster"
)

// A snapshot keeps objects in the API's form, which Kubernetes keeps stable. They are built up from
// the fields that the verdict uses, so no other label or annotation can get in.

// otherNode stands for a node that is not this one, where its name is not kept. It is no valid name.
const otherNode = "(another node)"

// saveObjects returns objects.json: a List as kubectl prints it, with one object a line.
func saveObjects(api snapshot.API, nodeName string) ([]byte, error) {
	services, endpointSlices := api.Lists()
	var (
		out       = bytes.NewBufferString(`{"apiVersion":"v1","kind":"List","items":[`)
		separator = "\n"
		failure   error
	)
	add := func(object metav1.Object) {
		data, err := json.Marshal(object)
		if err != nil {
			failure = err
		}
		out.WriteString(separator)
		out.Write(data)
		separator = ",\n"
	}
	if api.Node != nil {
		add(apiNode(api.Node))
	}
	for _, s := range services {
		add(apiService(s))
	}
	for _, s := range endpointSlices {
		add(apiSlice(s, nodeName))
	}
	out.WriteString("\n]}\n")
	return out.Bytes(), failure
}

func texts[T fmt.Stringer](values []T) (out []string) {
	for _, v := range values {
		out = append(out, v.String())
	}
	return out
}

func apiNode(n *service.Node) *corev1.Node {
	out := &corev1.Node{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Node"}}
	out.Name, out.Spec.PodCIDRs = n.Name, texts(n.PodCIDRs)
	if n.Zone != "" {
		out.Labels = map[string]string{corev1.LabelTopologyZone: n.Zone}
	}
	// Only their order counts, not their type.
	for _, a := range n.Addresses {
		out.Status.Addresses = append(out.Status.Addresses,
			corev1.NodeAddress{Type: corev1.NodeInternalIP, Address: a.String()})
	}
	return out
}

func apiService(s *service.Service) *corev1.Service {
	out := &corev1.Service{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Service"}}
	out.Namespace, out.Name = s.Name.Namespace, s.Name.Name
	if s.HintsEnabled {
		out.Annotations = map[string]string{corev1.AnnotationTopologyMode: "Auto"}
	}
	if s.HeadlessLabel {
		out.Labels = map[string]string{corev1.IsHeadlessService: ""}
	}
	spec := &out.Spec
	if s.HasSelector {
		spec.Selector = map[string]string{"(some labels)": ""}
	}
	for _, f := range inet.Families() {
		if a := s.ClusterIPs[f]; a.IsValid() {
			spec.ClusterIPs = append(spec.ClusterIPs, a.String())
			spec.IPFamilies = append(spec.IPFamilies, corev1.IPFamily(f.String()))
			spec.ClusterIP = spec.ClusterIPs[0]
		}
	}
	for _, p := range s.Ports {
		spec.Ports = append(spec.Ports, corev1.ServicePort{
			Name: p.Name, Protocol: corev1.Protocol(p.Protocol.String()),
			Port: int32(p.Port), NodePort: int32(p.NodePort),
		})
	}
	spec.ExternalIPs, spec.LoadBalancerSourceRanges = texts(s.ExternalIPs), texts(s.SourceRanges)
	spec.HealthCheckNodePort = int32(s.HealthCheckNodePort)
	switch {
	case !s.Exposed:
		spec.Type = corev1.ServiceTypeClusterIP
	case len(s.Ingress)+len(s.SourceRanges) > 0 || s.HealthCheckNodePort != 0:
		spec.Type = corev1.ServiceTypeLoadBalancer
	default:
		spec.Type = corev1.ServiceTypeNodePort
	}
	if s.Affinity > 0 {
		spec.SessionAffinity = corev1.ServiceAffinityClientIP
		spec.SessionAffinityConfig = &corev1.SessionAffinityConfig{
			ClientIP: &corev1.ClientIPConfig{TimeoutSeconds: new(int32(s.Affinity / time.Second))},
		}
	}
	if s.InternalLocal {
		spec.InternalTrafficPolicy = new(corev1.ServiceInternalTrafficPolicyLocal)
	}
	if s.ExternalLocal {
		spec.ExternalTrafficPolicy = corev1.ServiceExternalTrafficPolicyLocal
	}
	for _, in := range s.Ingress {
		ingress := corev1.LoadBalancerIngress{IP: in.Addr.String()}
		if in.Proxied {
			ingress.IPMode = new(corev1.LoadBalancerIPModeProxy)
		}
		out.Status.LoadBalancer.Ingress = append(out.Status.LoadBalancer.Ingress, ingress)
	}
	return out
}

func apiSlice(s *service.Slice, nodeName string) *discoveryv1.EndpointSlice {
	out := &discoveryv1.EndpointSlice{}
	out.APIVersion, out.Kind = "discovery.k8s.io/v1", "EndpointSlice"
	out.Namespace, out.Name, out.AddressType = s.Service.Namespace, s.Name, discoveryv1.AddressType(s.Family.String())
	out.Labels = map[string]string{discoveryv1.LabelServiceName: s.Service.Name}
	if s.OtherProxyLabel {
		out.Labels["service.kubernetes.io/service-proxy-name"] = ""
	}
	if s.Managed {
		out.Labels[discoveryv1.LabelManagedBy] = cluster.SliceController
	}
	if !s.Triggered.IsZero() {
		out.Annotations = map[string]string{corev1.EndpointsLastChangeTriggerTime: s.Triggered.Format(time.RFC3339Nano)}
	}
	for _, p := range s.Ports {
		out.Ports = append(out.Ports, discoveryv1.EndpointPort{
			Name: &p.Name, Protocol: new(corev1.Protocol(p.Protocol.String())), Port: new(int32(p.Port)),
		})
	}
	for e, pod := range s.WithPods() {
		out.Endpoints = append(out.Endpoints, apiEndpoint(e, pod, nodeName))
	}
	return out
}

func apiEndpoint(e *service.Endpoint, pod, nodeName string) discoveryv1.Endpoint {
	out := discoveryv1.Endpoint{
		Addresses:  []string{e.Addr.String()},
		Conditions: discoveryv1.EndpointConditions{Ready: &e.Ready, Serving: &e.Serving, Terminating: &e.Terminating},
	}
	if e.HasNode {
		out.NodeName = new(cmp.Or(e.Node.String(), otherNode))
	}
	if pod != "" {
		out.TargetRef = &corev1.ObjectReference{Kind: cluster.KindPod, Name: pod}
	}
	if e.HasNodeHints || e.Zones != "" {
		out.Hints = &discoveryv1.EndpointHints{}
	}
	if e.ForThisNode {
		out.Hints.ForNodes = []discoveryv1.ForNode{{Name: nodeName}}
	} else if e.HasNodeHints {
		out.Hints.ForNodes = []discoveryv1.ForNode{{Name: otherNode}}
	}
	for zone := range strings.FieldsFuncSeq(string(e.Zones), func(r rune) bool { return r == ',' }) {
		out.Hints.ForZones = append(out.Hints.ForZones, discoveryv1.ForZone{Name: zone})
	}
	return out
}
