package cluster

import (
	"cmp"
	"net/url"
	"reflect"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"proxyhealth_exporter/internal/service"
)

// revision is a resourceVersion: a decimal number of any length.
type revision string

func (r revision) after(other revision) bool {
	return cmp.Or(cmp.Compare(len(r), len(other)), cmp.Compare(r, other)) > 0
}

// value is a compact object. The zero value stands for one that calls for no rules.
type value struct {
	service *service.Service
	slice   *service.Slice
	node    *service.Node
}

func (v value) isZero() bool { return v == value{} }

// owner returns the Service that the object is, or belongs to.
func (v value) owner() service.Name {
	switch {
	case v.service != nil:
		return v.service.Name
	case v.slice != nil:
		return v.slice.Service
	}
	return service.Name{}
}

type entry struct {
	value
	version revision
}

// item is an object as it came from the server.
type item struct {
	key service.Name
	entry
}

func newItem(meta *metav1.ObjectMeta, v value) item {
	return item{service.Name{Namespace: intern(meta.Namespace), Name: meta.Name}, entry{v, revision(meta.ResourceVersion)}}
}

// kind says how to ask for one type of object, and how to read it.
type kind struct {
	group, plural  string
	labels, fields string
	decode         func(decoder) (item, *metav1.ObjectMeta, error)
}

func serviceKind() kind {
	return kind{group: "api/v1", plural: "services", labels: "!" + labelProxyName,
		decode: func(decode decoder) (item, *metav1.ObjectMeta, error) {
			var s corev1.Service
			err := decode(&s)
			return newItem(&s.ObjectMeta, value{service: Service(&s)}), &s.ObjectMeta, err
		}}
}

func sliceKind(nodeName string) kind {
	return kind{group: "apis/discovery.k8s.io/v1", plural: "endpointslices", labels: "!" + corev1.IsHeadlessService,
		decode: func(decode decoder) (item, *metav1.ObjectMeta, error) {
			var s discoveryv1.EndpointSlice
			err := decode(&s)
			return newItem(&s.ObjectMeta, value{slice: Slice(&s, nodeName)}), &s.ObjectMeta, err
		}}
}

func nodeKind(name string) kind {
	return kind{group: "api/v1", plural: "nodes", fields: nameSelector(name),
		decode: func(decode decoder) (item, *metav1.ObjectMeta, error) {
			var n corev1.Node
			err := decode(&n)
			return newItem(&n.ObjectMeta, value{node: Node(&n)}), &n.ObjectMeta, err
		}}
}

func nameSelector(name string) string { return "metadata.name=" + name }

func (k kind) path(namespace string) string {
	if namespace == "" {
		return k.group + "/" + k.plural
	}
	return k.group + "/namespaces/" + url.PathEscape(namespace) + "/" + k.plural
}

func (k kind) query() url.Values {
	q := url.Values{}
	if k.labels != "" {
		q.Set("labelSelector", k.labels)
	}
	if k.fields != "" {
		q.Set("fieldSelector", k.fields)
	}
	return q
}

// store holds the objects of one kind that call for rules. Its methods append
// the changes that they cause to a queue.
type store struct {
	entries map[service.Name]entry
	// departed, while a confirmation is under way, holds the version at which
	// each object left the store or its Service.
	departed map[service.Name]revision
}

// put records an object's new state; a zero value removes it. stamp gives the
// changes their At and Listed.
func (s *store) put(queue []service.Change, it item, stamp service.Change) []service.Change {
	emit := func(v value, deleted bool) {
		stamp.Service, stamp.Slice, stamp.Node, stamp.Deleted = v.service, v.slice, v.node, deleted
		queue = append(queue, stamp)
	}
	old, known := s.entries[it.key]
	if known && (it.isZero() || moved(old.value, it.value)) {
		emit(old.value, true)
		delete(s.entries, it.key)
		if s.departed != nil {
			s.departed[it.key] = it.version
		}
	}
	switch {
	case it.isZero():
		return queue
	case reflect.DeepEqual(old.value, it.value):
		it.value = old.value // the consumer holds this copy
	default:
		emit(it.value, false)
	}
	s.entries[it.key] = it.entry
	return queue
}

// moved reports whether a slice now feeds another Service or, having been
// recreated between two lists, another family.
func moved(old, next value) bool {
	return old.slice != nil && (old.slice.Service != next.slice.Service || old.slice.Family != next.slice.Family)
}

// replace makes the store equal to a list.
func (s *store) replace(queue []service.Change, l listing) []service.Change {
	stamp := service.Change{At: time.Now(), Listed: true}
	listed := l.versions()
	for key := range s.entries {
		if _, ok := listed[key]; !ok {
			queue = s.put(queue, item{key, entry{version: l.version}}, stamp)
		}
	}
	for _, it := range l.items {
		queue = s.put(queue, it, stamp)
	}
	return queue
}

// listing is the answer to a list.
type listing struct {
	items   []item
	version revision
}

// versions returns the version of each listed object that calls for rules.
func (l listing) versions() map[service.Name]revision {
	m := make(map[service.Name]revision, len(l.items))
	for _, it := range l.items {
		if it.isZero() {
			delete(m, it.key)
		} else {
			m[it.key] = it.version
		}
	}
	return m
}
