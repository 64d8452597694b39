package service

import (
	"iter"
	"net/netip"
	"strings"
	"unique"

	"proxyhealth_exporter/internal/node/inet"
)

// The names of nodes and pods decide no rule. They are kept to tell a person where an endpoint is, and a large cluster
// has 100,000 endpoints, so they are kept small.

// NodeName is the name of a node, which all of its endpoints share. The zero value is none.
type NodeName struct{ name unique.Handle[string] }

// NodeNamed returns the NodeName of a text, which is zero for an empty one.
func NodeNamed(name string) NodeName {
	if name == "" {
		return NodeName{}
	}
	return NodeName{unique.Make(name)}
}

func (n NodeName) String() string {
	if n == (NodeName{}) {
		return ""
	}
	return n.name.Value()
}

// PodNames holds the pod of each of a slice's endpoints, in their order, as one text.
type PodNames string

// podSeparator is in no object's name: https://kubernetes.io/docs/concepts/overview/working-with-objects/names/.
const podSeparator = "/"

// JoinPods packs names, of which any may be empty. The API checks nothing in a targetRef, so one that no pod can have
// is left out.
func JoinPods(names []string) PodNames {
	const maxName = 253
	valid := make([]string, len(names))
	for i, name := range names {
		if len(name) <= maxName && !strings.Contains(name, podSeparator) {
			valid[i] = name
		}
	}
	return PodNames(strings.TrimRight(strings.Join(valid, podSeparator), podSeparator))
}

// WithPods yields each endpoint, with the name of its pod or "".
func (s *Slice) WithPods() iter.Seq2[*Endpoint, string] {
	return func(yield func(*Endpoint, string) bool) {
		var pod string
		rest := string(s.Pods)
		for i := range s.Endpoints {
			pod, rest, _ = strings.Cut(rest, podSeparator)
			if !yield(&s.Endpoints[i], pod) {
				return
			}
		}
	}
}

// Place is where an endpoint is. Either name may be empty.
type Place struct {
	Pod, Node string
	Ready     bool
}

// Places returns the place of each of a Service's endpoints in a family. An address can be listed twice while a new
// pod takes it over from an old one, and is then the ready one's.
func (o *Objects) Places(f inet.Family) map[netip.Addr]Place {
	places := map[netip.Addr]Place{}
	for _, slice := range o.Slices[f] {
		for e, pod := range slice.WithPods() {
			if !places[e.Addr].Ready {
				places[e.Addr] = Place{Pod: pod, Node: e.Node.String(), Ready: e.Ready}
			}
		}
	}
	return places
}
