package cluster

import (
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"proxyhealth_exporter/internal/judge/service"
)

// object is a Service, an EndpointSlice or a Node.
type object interface {
	metav1.Object
	message
	Reset()
}

// reset empties an object for the next of a list. It keeps the room for endpoints, which is most of a list's garbage.
func reset(o object) {
	if slice, ok := o.(*discoveryv1.EndpointSlice); ok {
		clear(slice.Endpoints)
		*slice = discoveryv1.EndpointSlice{Endpoints: slice.Endpoints[:0]}
	} else {
		o.Reset()
	}
}

// kind says how to ask for one type of object.
type kind struct {
	group, plural             string
	namespace, labels, fields string
	newObject                 func() object
	// nodeName decides which endpoints are local.
	nodeName string
}

func serviceKind() kind {
	return kind{group: "api/v1", plural: "services", labels: "!" + labelProxyName,
		newObject: func() object { return new(corev1.Service) }}
}

func sliceKind(nodeName string) kind {
	return kind{group: "apis/discovery.k8s.io/v1", plural: "endpointslices", labels: "!" + corev1.IsHeadlessService,
		newObject: func() object { return new(discoveryv1.EndpointSlice) }, nodeName: nodeName}
}

func nodeKind(name string) kind {
	k := kind{group: "api/v1", plural: "nodes", newObject: func() object { return new(corev1.Node) }}
	return k.only(service.Name{Name: name})
}

// only narrows the kind to one object.
func (k kind) only(name service.Name) kind {
	k.namespace, k.fields = name.Namespace, fields.OneTermEqualSelector(metav1.ObjectNameField, name.Name).String()
	return k
}

// trim keeps the part of an object that decides rules.
func (k kind) trim(o metav1.Object) item {
	it := item{key: service.Name{Namespace: intern(o.GetNamespace()), Name: o.GetName()}}
	it.version = revision(o.GetResourceVersion())
	for _, m := range o.GetManagedFields() {
		if m.Time != nil {
			it.written = max(it.written, m.Time.Unix())
		}
	}
	switch o := o.(type) {
	case *corev1.Service:
		it.service = Service(o)
	case *discoveryv1.EndpointSlice:
		it.slice = Slice(o, k.nodeName)
	case *corev1.Node:
		it.node = Node(o)
	}
	return it
}
