package gen

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// podsPerSlot is small, so that a Service's slices often repeat an endpoint, and disagree about it.
const podsPerSlot = 10

func (g *Generator) addSlice(a *app, family discoveryv1.AddressType) *discoveryv1.EndpointSlice {
	a.serial++
	slice := &discoveryv1.EndpointSlice{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: a.namespace(),
			Name:      fmt.Sprintf("%s-%d", a.name, a.serial),
			Labels:    map[string]string{discoveryv1.LabelServiceName: a.name},
		},
		AddressType: family,
		Ports:       g.slicePorts(a),
	}
	if a.service.Spec.ClusterIP == corev1.ClusterIPNone {
		slice.Labels[corev1.IsHeadlessService] = ""
	}
	for range oneOf(g, 0, 1, 2, 3, 3, 4, 5) {
		g.addEndpoint(a, slice)
	}
	if g.chance(10) {
		drain(slice)
	}
	if g.chance(35) {
		g.hint(slice)
	}
	a.slices = append(a.slices, slice)
	return slice
}

func (g *Generator) slicePorts(a *app) []discoveryv1.EndpointPort {
	var ports []discoveryv1.EndpointPort
	offset := oneOf[int32](g, 8000, 8000, 9000)
	for _, p := range someOf(g, 95, a.service.Spec.Ports...) {
		port := discoveryv1.EndpointPort{Name: new(p.Name), Protocol: new(p.Protocol), Port: new(offset + p.Port)}
		switch g.rng.IntN(40) {
		case 0:
			// Beside another port, this crashes kube-proxy 1.29.
			if len(a.service.Spec.Ports) == 1 {
				port.Port = nil
			}
		case 1:
			port.Protocol = new(oneOf(g, corev1.ProtocolTCP, corev1.ProtocolUDP))
		}
		ports = append(ports, port)
	}
	return ports
}

func (g *Generator) addEndpoint(a *app, slice *discoveryv1.EndpointSlice) {
	address := func() string {
		pod := a.slot*podsPerSlot + g.rng.IntN(podsPerSlot)
		if f, ok := inet.ParseFamily(string(slice.AddressType)); ok {
			return lab.EndpointIP(f, pod).String()
		}
		return fmt.Sprintf("pod-%d.example.org", pod)
	}
	e := discoveryv1.Endpoint{Addresses: []string{address()}, Conditions: g.conditions()}
	if slices.ContainsFunc(slice.Endpoints, func(o discoveryv1.Endpoint) bool { return o.Addresses[0] == e.Addresses[0] }) {
		return
	}
	if second := address(); g.chance(5) && second != e.Addresses[0] {
		e.Addresses = append(e.Addresses, second) // Only the first counts.
	}
	if g.chance(95) {
		e.NodeName = new(g.node())
	}
	if len(slice.Endpoints) > 0 && g.chance(80) {
		e.Hints = slice.Endpoints[0].Hints.DeepCopy()
	}
	slice.Endpoints = append(slice.Endpoints, e)
}

func (g *Generator) node() string {
	if len(g.nodes) == 0 || g.chance(30) {
		return "elsewhere"
	}
	// Favouring one node gives it several local endpoints, however many nodes there are.
	return oneOf(g, g.nodes[0], oneOf(g, g.nodes...), oneOf(g, g.nodes...))
}

func (g *Generator) conditions() discoveryv1.EndpointConditions {
	switch n := g.rng.IntN(10); n {
	case 0:
		return terminating()
	case 1, 2:
		maybe := func() *bool { return oneOf(g, nil, new(true), new(false)) }
		return discoveryv1.EndpointConditions{Ready: maybe(), Serving: maybe(), Terminating: maybe()}
	}
	return discoveryv1.EndpointConditions{Ready: new(true), Serving: new(true), Terminating: new(false)}
}

func terminating() discoveryv1.EndpointConditions {
	return discoveryv1.EndpointConditions{Ready: new(false), Serving: new(true), Terminating: new(true)}
}

func drain(slice *discoveryv1.EndpointSlice) {
	for i := range slice.Endpoints {
		slice.Endpoints[i].Conditions = terminating()
	}
}

// hint gives every endpoint zone hints, node hints or both.
func (g *Generator) hint(slice *discoveryv1.EndpointSlice) {
	kind := oneOf(g, "zone", "zone", "node", "both")
	for i := range slice.Endpoints {
		hints := new(discoveryv1.EndpointHints)
		if kind != "node" {
			hints.ForZones = []discoveryv1.ForZone{{Name: oneOf(g, lab.Zone, "zone-b")}}
		}
		if kind != "zone" {
			hints.ForNodes = []discoveryv1.ForNode{{Name: g.node()}}
		}
		slice.Endpoints[i].Hints = hints
	}
}

// edit changes a slice, and says how.
func (g *Generator) edit(a *app, slice *discoveryv1.EndpointSlice) string {
	n := g.rng.IntN(12)
	if n < 4 || len(slice.Endpoints) == 0 {
		g.addEndpoint(a, slice)
		return "add an endpoint"
	}
	i := g.rng.IntN(len(slice.Endpoints))
	switch n {
	case 4, 5:
		slice.Endpoints = slices.Delete(slice.Endpoints, i, i+1)
		return "remove an endpoint"
	case 6, 7:
		slice.Endpoints[i].Conditions = g.conditions()
		return "change conditions"
	case 8:
		slice.Endpoints[i].NodeName = new(g.node())
		return "move an endpoint"
	case 9:
		g.hint(slice)
		return "change hints"
	case 10:
		drain(slice)
		return "terminate every endpoint"
	}
	slice.Ports = g.slicePorts(a)
	return "change ports"
}
