package cluster

import (
	"cmp"
	"reflect"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"proxyhealth_exporter/internal/judge/service"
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
	// written is when a server last recorded a change to the object's fields, in Unix seconds by that server's clock.
	written int64
}

// item is a trimmed object. It is what the Reflector handles in place of the whole one.
type item struct {
	key service.Name
	entry
}

func (it item) GetObjectKind() schema.ObjectKind { return schema.EmptyObjectKind }
func (it item) DeepCopyObject() runtime.Object   { return it } // nothing that it points to ever changes

func (it item) GetObjectMeta() metav1.Object {
	return &metav1.ObjectMeta{Namespace: it.key.Namespace, Name: it.key.Name, ResourceVersion: string(it.version)}
}

// store holds the objects of one kind that call for rules. Its methods add
// the changes that they cause to a log.
type store struct {
	entries map[service.Name]entry
	// departed, while a confirmation is under way, holds the version at which
	// each object left the store or its Service.
	departed map[service.Name]revision
}

// put records an object's new state; a zero value removes it. stamp gives the
// changes their At and Listed.
func (s *store) put(log *service.Log, it item, stamp service.Change) {
	emit := func(v value, deleted bool) {
		stamp.Service, stamp.Slice, stamp.Node, stamp.Deleted = v.service, v.slice, v.node, deleted
		log.Apply(stamp)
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
		return
	case reflect.DeepEqual(old.value, it.value):
		it.value = old.value // the log holds this copy
	default:
		emit(it.value, false)
	}
	s.entries[it.key] = it.entry
}

// moved reports whether a slice now feeds another Service or, having been
// recreated between two lists, another family.
func moved(old, next value) bool {
	return old.slice != nil && (old.slice.Service != next.slice.Service || old.slice.Family != next.slice.Family)
}

// replace makes the store equal to a list.
func (s *store) replace(log *service.Log, l listing) {
	stamp := service.Change{At: time.Now(), Listed: true}
	listed := l.versions()
	for key := range s.entries {
		if _, ok := listed[key]; !ok {
			s.put(log, item{key, entry{version: l.version}}, stamp)
		}
	}
	for _, it := range l.items {
		s.put(log, it, stamp)
	}
}

// listing is the answer to a list.
type listing struct {
	items   []item
	version revision
	next    string // the token for the next page, if there is one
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
