package trace

import (
	"github.com/cespare/xxhash/v2"

	"proxyhealth_exporter/internal/cow"
	"proxyhealth_exporter/internal/ruleset"
)

// Size is how many chains and rules kube-proxy has in a table.
type Size struct{ Chains, Rules int }

func (s *Size) add(c *ruleset.Chain, sign int) {
	if c != nil {
		s.Chains, s.Rules = s.Chains+sign, s.Rules+sign*len(c.Rules)
	}
}

// Census counts kube-proxy's chains and rules in one table, as it changes.
//
// In iptables a Service's chain counts only while something jumps to it: in a
// large cluster unreferenced ones linger, and kube-proxy's own count leaves them out.
type Census struct {
	Size
	table *ruleset.Table
	// jumps holds, by a digest of its name, how many counted rules jump to a Service's chain.
	jumps map[uint64]int32
}

// recount is one update. Each counted chain is counted in its old form until it is adopted.
type recount struct {
	*Census
	before  cow.Map[*ruleset.Chain]
	adopted map[uint64]bool
}

// Update moves to the table's next form, which is nil if it is gone.
func (c *Census) Update(table *ruleset.Table) {
	if table == nil {
		*c = Census{}
		return
	}
	r := recount{Census: c, adopted: map[uint64]bool{}}
	if c.table != nil {
		r.before = c.table.Chains
	} else {
		c.jumps = map[uint64]int32{}
	}
	c.table = table
	cow.Diff(r.before, table.Chains, func(name string, old, chain *ruleset.Chain) {
		switch key, role := xxhash.Sum64String(name), table.ID.Role(name); {
		case role == ruleset.Foreign:
		case !table.ID.Backend().IPTables():
			c.add(chain, 1)
			c.add(old, -1)
		case role == ruleset.Fixed || c.jumps[key] > 0 && !r.adopted[key]:
			r.adopted[key] = true
			r.count(chain, 1)
			r.count(old, -1)
		}
	})
}

// count adds or removes a chain, and those that only it leads to.
func (r recount) count(chain *ruleset.Chain, sign int) {
	if chain == nil {
		return
	}
	r.add(chain, sign)
	for i := range chain.Rules {
		name, ok := ruleset.Target(chain.Rules[i].Action)
		if !ok || r.table.ID.Role(name) != ruleset.PerService {
			continue
		}
		key := xxhash.Sum64String(name)
		jumps := r.jumps[key] + int32(sign)
		switch r.jumps[key] = jumps; {
		case jumps == 1 && sign > 0:
			r.adopted[key] = true
			r.count(r.table.Chains.Get(name), 1)
		case jumps == 0 && r.adopted[key]:
			delete(r.jumps, key)
			r.count(r.table.Chains.Get(name), -1)
		case jumps == 0:
			delete(r.jumps, key)
			r.count(r.before.Get(name), -1)
		}
	}
}
