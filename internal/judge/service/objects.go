// Package service says what the API calls for at each of a Service's addresses, and whether the kernel does that.
//
// A [Frontend] is one address, port and protocol that clients connect to. [Derive] turns a Service and its
// EndpointSlices into a [Want] for each of its frontends, by kube-proxy's logic for one [Site]: this node, with
// kube-proxy's version and settings. Tracing the kernel's rules gives an [Actual] for the same frontend, and [Compare]
// returns the difference:
//
//	Want     10.96.0.1:80/TCP goes to 10.0.0.1:8080 or 10.0.0.2:8080
//	Actual   10.96.0.1:80/TCP goes to 10.0.0.1:8080
//	Diff     missing_endpoint
//
// Where kube-proxy is free to choose, a Want holds every right outcome. It never comes from the rules under test.
//
// The package does no I/O and reads no clock. Only a [Log] has state: it adds the API's changes up to a [Cluster].
package service

import (
	"cmp"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"proxyhealth_exporter/internal/node/inet"
)

// Name identifies a Service or an EndpointSlice.
type Name struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
}

// ParseName reads "namespace/name".
func ParseName(s string) (Name, error) {
	ns, name, _ := strings.Cut(s, "/")
	if !isLabel(ns) || !isLabel(name) {
		return Name{}, fmt.Errorf("%q is not a Service name of the form namespace/name", s)
	}
	return Name{ns, name}, nil
}

func isLabel(s string) bool {
	return s != "" && len(s) <= 63 && !strings.ContainsFunc(s, func(r rune) bool {
		return r != '-' && (r < 'a' || r > 'z') && (r < '0' || r > '9')
	})
}

// Compare orders names by namespace, and then by name.
func (n Name) Compare(m Name) int {
	return cmp.Or(cmp.Compare(n.Namespace, m.Namespace), cmp.Compare(n.Name, m.Name))
}

// IsZero reports whether the name is unknown.
func (n Name) IsZero() bool { return n == Name{} }

func (n Name) String() string {
	if n.IsZero() {
		return ""
	}
	return n.Namespace + "/" + n.Name
}

// Service is the part of an API Service that decides its rules. Headless and
// ExternalName Services, and those of another proxy, have no Service value.
type Service struct {
	Name Name
	// ClusterIPs has the zero address for a family that the Service lacks.
	ClusterIPs   inet.PerFamily[netip.Addr]
	Ports        []Port
	ExternalIPs  []netip.Addr
	Ingress      []Ingress
	SourceRanges []netip.Prefix // masked, of both families
	// Affinity is the ClientIP timeout, or zero for none.
	Affinity      time.Duration
	InternalLocal bool
	ExternalLocal bool
	// HealthCheckNodePort is zero unless the Service is a LoadBalancer with the external policy Local.
	HealthCheckNodePort uint16
	// Exposed is set for the types NodePort and LoadBalancer.
	Exposed bool
	// HintsEnabled is set when a topology annotation asks for hints.
	HintsEnabled bool
	// HeadlessLabel is set when the label service.kubernetes.io/headless is present.
	HeadlessLabel bool
	// HasSelector is set when the Service picks its pods by their labels.
	HasSelector bool
}

// Port is one port of a Service.
type Port struct {
	Name     string
	Protocol inet.Protocol
	Port     uint16
	NodePort uint16 // zero for none
}

// Ingress is a load balancer's address.
type Ingress struct {
	Addr    netip.Addr
	Proxied bool // ipMode is Proxy
}

// Slice is the part of an EndpointSlice that decides rules. FQDN slices, those
// labelled headless and those that name no Service have no Slice value.
type Slice struct {
	Name    string
	Service Name
	Family  inet.Family
	// Ports holds target ports. Those without a name field or a number are left out.
	Ports     []Port
	Endpoints []Endpoint
	Pods      PodNames
	// Triggered is the last-change-trigger-time annotation, or zero.
	Triggered time.Time
	// OtherProxyLabel is set when the label service.kubernetes.io/service-proxy-name is present.
	OtherProxyLabel bool
	// Managed is set when its label names Kubernetes' own controller as its manager.
	Managed bool
}

// Endpoint is one backend, as seen from one node.
type Endpoint struct {
	Addr                        netip.Addr
	Ready, Serving, Terminating bool
	// HasNode is set when the endpoint names a node, and Local when that is this one.
	HasNode, Local bool
	// HasNodeHints is set when forNodes is not empty, and ForThisNode when it names this node.
	HasNodeHints, ForThisNode bool
	// Zones is the forZones hint.
	Zones Zones
	// Node is zero too where an old snapshot has not kept the name.
	Node NodeName
}

// Zones is a list of zone names, joined by commas so that endpoints stay small
// and comparable. A zone name is a label value, so it holds no comma.
type Zones string

// Has reports whether the list names zone.
func (z Zones) Has(zone string) bool {
	for name := range strings.SplitSeq(string(z), ",") {
		if name == zone && zone != "" {
			return true
		}
	}
	return false
}

// Node is the part of this node's object that decides rules.
type Node struct {
	Name string
	Zone string
	// Addresses lists the InternalIPs and then the ExternalIPs, so the first
	// of a family is the node's primary address.
	Addresses []netip.Addr
	PodCIDRs  []netip.Prefix
}
