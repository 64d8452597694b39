package service

import (
	"cmp"
	"iter"
	"slices"
	"time"

	"proxyhealth_exporter/internal/node/cow"
	"proxyhealth_exporter/internal/node/inet"
)

// Objects is all that the API holds under one Service's name. It is replaced, never changed.
type Objects struct {
	Name Name
	// Service is nil while there are only slices.
	Service *Service
	Slices  inet.PerFamily[[]*Slice]
}

// ID is the key in a [cow.Map].
func (o *Objects) ID() string { return o.Name.String() }

// Change is one step in the API's history. Exactly one of Service, Slice and Node is set.
type Change struct {
	// At is when the change arrived.
	At time.Time
	// Listed is set when a list showed the change, so its true time is unknown.
	Listed bool
	// Deleted is set when the object, given in its last form, is gone or no longer calls for rules.
	Deleted bool

	Service *Service
	Slice   *Slice
	Node    *Node
}

// Cluster is the API's objects at one moment. It is immutable, and the zero value is empty.
//
// It also marks a place in the [Log] that it came from. Whoever holds it keeps every later change
// in memory, so a running exporter must not hold one for long.
type Cluster struct {
	// Node is this node's last known form, or nil. It outlasts a deletion, as kube-proxy's copy does.
	Node *Node

	objects cow.Map[*Objects]
	last    *step
}

// step is one entry of a log. Steps link forwards, so those that every reader has passed are garbage.
type step struct {
	change Change
	// after is what the change left of its Service's objects. It is nil for a Node.
	after *Objects
	next  *step
}

// Detached returns the same objects without their place in the log. That may be held for any time.
func (c Cluster) Detached() Cluster {
	c.last = nil
	return c
}

// ObjectsOf returns the objects of one Service. It is never nil.
func (c Cluster) ObjectsOf(name Name) *Objects {
	return cmp.Or(c.objects.Get(name.String()), &Objects{Name: name})
}

// AllObjects yields the objects of every Service, in no useful order.
func (c Cluster) AllObjects() iter.Seq2[string, *Objects] { return c.objects.All() }

// Lists returns the Services and the slices, each in the order of their namespaces and names.
func (c Cluster) Lists() (services []*Service, endpointSlices []*Slice) {
	for _, o := range c.AllObjects() {
		if o.Service != nil {
			services = append(services, o.Service)
		}
		endpointSlices = append(endpointSlices, slices.Concat(o.Slices[:]...)...)
	}
	slices.SortFunc(services, func(a, b *Service) int { return a.Name.Compare(b.Name) })
	slices.SortFunc(endpointSlices, func(a, b *Slice) int {
		return cmp.Or(cmp.Compare(a.Service.Namespace, b.Service.Namespace), cmp.Compare(a.Name, b.Name))
	})
	return services, endpointSlices
}

// ChangesSince yields, in order, the changes that led here from an earlier state of the same log.
// With each comes what it left of its Service's objects, which is nil for a change to the Node.
func (c Cluster) ChangesSince(earlier Cluster) iter.Seq2[Change, *Objects] {
	return func(yield func(Change, *Objects) bool) {
		// The link out of c.last is never read, since the log may be writing it.
		for s := earlier.last; s != c.last; {
			s = s.next
			if !yield(s.change, s.after) {
				return
			}
		}
	}
}

// Log adds up the API's changes. It is for one goroutine at a time, but any may use the states
// that it returns. The zero value is empty.
type Log struct {
	node    *Node
	objects cow.Builder[*Objects]
	last    *step
	length  int
}

// Len counts the changes so far.
func (l *Log) Len() int { return l.length }

// Node is the Node of the current state.
func (l *Log) Node() *Node { return l.node }

// Cluster returns the current state. Later changes leave it alone.
func (l *Log) Cluster() Cluster {
	if l.last == nil {
		l.last = &step{} // an empty state needs a place in the log too
	}
	return Cluster{Node: l.node, objects: l.objects.Freeze(), last: l.last}
}

// Apply takes in the next change.
func (l *Log) Apply(change Change) {
	s := &step{change: change}
	switch {
	case change.Service != nil:
		s.after = l.copyOf(change.Service.Name)
		s.after.Service = change.Service
		if change.Deleted {
			s.after.Service = nil
		}
		l.store(s.after)
	case change.Slice != nil:
		s.after = l.copyOf(change.Slice.Service)
		list := &s.after.Slices[change.Slice.Family]
		*list = slices.DeleteFunc(slices.Clone(*list), func(old *Slice) bool { return old.Name == change.Slice.Name })
		if !change.Deleted {
			*list = append(*list, change.Slice)
		}
		l.store(s.after)
	default:
		l.node = change.Node
	}
	if l.last != nil {
		l.last.next = s
	}
	l.last = s
	l.length++
}

func (l *Log) copyOf(name Name) *Objects {
	return new(*Cluster{objects: l.objects.Map}.ObjectsOf(name))
}

func (l *Log) store(o *Objects) {
	if o.Service == nil && len(o.Slices[inet.IPv4])+len(o.Slices[inet.IPv6]) == 0 {
		l.objects.Delete(o.ID())
	} else {
		l.objects.Put(o)
	}
}
