package capture

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/snapshot"
	"proxyhealth_exporter/internal/read/cluster"
)

// kubernetesService is the Service that every cluster has.
func kubernetesService() service.Name {
	return service.Name{Namespace: metav1.NamespaceDefault, Name: "kubernetes"}
}

// pickNode returns the Node of a name, which may be empty if there is only one.
// It is an error for any of the three kinds to be missing.
func (o *objects) pickNode(name string) (*service.Node, error) {
	switch {
	case len(o.services) == 0:
		return nil, errors.New("it has no Services; " + giveObjects)
	case len(o.slices) == 0 && o.lookalike != "":
		return nil, fmt.Errorf("it has %s objects, but no EndpointSlices of discovery.k8s.io/v1; %s",
			o.lookalike, giveObjects)
	case len(o.slices) == 0:
		return nil, errors.New("it has no EndpointSlices; " + giveObjects)
	case len(o.nodes) == 0:
		return nil, errors.New("it has no Nodes; " + giveObjects)
	case name == "" && len(o.nodes) > 1:
		return nil, fmt.Errorf("it has %d Nodes; say with --node-name whose rules these are", len(o.nodes))
	case name == "":
		return slices.Collect(maps.Values(o.nodes))[0], nil
	case o.nodes[name] == nil:
		return nil, fmt.Errorf("it has no Node named %q", name)
	}
	return o.nodes[name], nil
}

// seenFrom returns the objects that call for rules on a node.
func (o *objects) seenFrom(nodeName string) service.Cluster {
	var log service.Log
	log.Apply(service.Change{Node: o.nodes[nodeName]})
	for _, s := range o.services {
		if s != nil {
			log.Apply(service.Change{Service: s})
		}
	}
	// A Service's slices keep the order in which they came, which must not differ between runs.
	for _, name := range slices.SortedFunc(maps.Keys(o.slices), service.Name.Compare) {
		if s := cluster.Slice(o.slices[name], nodeName); s != nil {
			log.Apply(service.Change{Slice: s})
		}
	}
	return log.Cluster()
}

// notePartial looks for signs that kubectl was asked for only some objects, as it is without -A.
// servesSystem says whether the rules name a Service in kube-system.
func (o *objects) notePartial(saved *snapshot.Saved, servesSystem bool) {
	note := func(sign string) {
		saved.PartialObjects = true
		saved.Notes = append(saved.Notes, sign+", so it looks partial; "+giveObjects)
	}
	if _, ok := o.services[kubernetesService()]; !ok {
		note("the list of objects lacks the Service default/kubernetes")
	} else if soleNamespace(o.services) != "" && servesSystem {
		note("the list of objects has only the namespace default, while the rules serve kube-system too")
	}

	namespace := soleNamespace(o.slices)
	if namespace == "" {
		return
	}
	// A Service whose slices were left out would seem to have no endpoints.
	before := len(o.services)
	maps.DeleteFunc(o.services, func(n service.Name, _ *service.Service) bool {
		return o.managed[n] && n.Namespace != namespace
	})
	if len(o.services) < before {
		note(fmt.Sprintf("the list of objects has the EndpointSlices of only the namespace %.63q", namespace))
	}
}

// soleNamespace returns the namespace that all the objects are in, if there is one.
func soleNamespace[T any](objects map[service.Name]T) (namespace string) {
	for name := range objects {
		if namespace != "" && name.Namespace != namespace {
			return ""
		}
		namespace = name.Namespace
	}
	return namespace
}
