package fleet

import (
	"cmp"
	"slices"
)

// A trait is reported when more than half of a group has it, and at most a quarter of the healthy nodes.
const minGroupShare, maxHealthyShare = 0.5, 0.25

// Shared is something that the nodes of a group have in common, and the healthy ones mostly lack.
type Shared struct {
	// Group is "failing" or "no_answer". They are apart, since nodes without an exporter would hide a fault's pattern.
	Group string `json:"group"`
	trait
	Nodes     int `json:"nodes"`
	Of        int `json:"of"`
	Healthy   int `json:"healthy_nodes"`
	HealthyOf int `json:"healthy_of"`
}

const groupFailing, groupNoAnswer = "failing", "no_answer"

type trait struct {
	Kind  string `json:"kind"`
	Value string `json:"value"`
}

func traitKinds() []string {
	return []string{"family", "reason", "blocked", "backend", "kube_proxy_version", "kernel", "zone"}
}

func (n *Node) traits() map[trait]bool {
	set := map[trait]bool{}
	add := func(kind string, values ...string) {
		for _, v := range values {
			if v != "" {
				set[trait{kind, v}] = true
			}
		}
	}
	for name, f := range n.health.Families {
		if c := f.condition(); c != fine {
			add("family", name+" "+c.String())
			add("reason", f.Reasons...)
			add("blocked", f.Blocked...)
		}
	}
	add("backend", n.backends()...)
	add("kube_proxy_version", n.ProxyVersion)
	add("kernel", n.Kernel)
	add("zone", n.Zone)
	return set
}

// backends returns those that hold the node's rules.
func (n *Node) backends() []string {
	var all []string
	for _, name := range familyNames() {
		if b := n.health.Families[name].Backend; b != "" && b != "none" {
			all = append(all, b)
		}
	}
	return slices.Compact(all)
}

// tally counts the traits of some nodes.
type tally struct {
	nodes int
	with  map[trait]int
}

func tallyOf(rows []*Node, conditions ...condition) tally {
	t := tally{with: map[trait]int{}}
	for _, n := range rows {
		if slices.Contains(conditions, n.condition()) {
			t.nodes++
			for trait := range n.traits() {
				t.with[trait]++
			}
		}
	}
	return t
}

func common(rows []*Node) []Shared {
	healthy := tallyOf(rows, fine)
	all := tallyOf(rows, unknown, blocked, stale).against(healthy, groupFailing)
	return append(all, tallyOf(rows, noAnswer).against(healthy, groupNoAnswer)...)
}

func (t tally) against(healthy tally, group string) []Shared {
	shared := []Shared{}
	for trait, n := range t.with {
		if n > 1 && float64(n) > minGroupShare*float64(t.nodes) &&
			float64(healthy.with[trait]) <= maxHealthyShare*float64(healthy.nodes) {
			shared = append(shared, Shared{group, trait, n, t.nodes, healthy.with[trait], healthy.nodes})
		}
	}
	slices.SortFunc(shared, func(a, b Shared) int {
		return cmp.Or(cmp.Compare(slices.Index(traitKinds(), a.Kind), slices.Index(traitKinds(), b.Kind)),
			cmp.Compare(a.Value, b.Value))
	})
	return shared
}
