package host

import (
	"slices"

	"proxyhealth_exporter/internal/node/network"
)

// indexesIn returns the indexes of a stack's shared interfaces. nft's iif and oif tests hold an index, not a name.
func (l links) indexesIn(s *network.Stack) map[string]uint32 {
	named := map[string]bool{}
	for _, a := range s.Own {
		named[a.Interface] = true
	}
	for _, e := range []*network.Entrance{s.Pods, s.Outside} {
		if e != nil && !e.PerPod {
			named[e.Interface] = true
		}
	}
	for _, span := range slices.Concat(s.FromNode, s.FromPods, s.FromOutside) {
		if !span.PerPod {
			named[span.Interface] = true
		}
	}
	var indexes map[string]uint32
	for index, link := range l {
		if !named[link.name] {
			continue
		}
		if indexes == nil {
			indexes = map[string]uint32{}
		}
		indexes[link.name] = uint32(index)
	}
	return indexes
}
