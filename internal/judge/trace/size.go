package trace

import (
	"slices"

	"github.com/cespare/xxhash/v2"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/cow"
	"proxyhealth_exporter/internal/node/ruleset"
)

// Size is how many chains and rules kube-proxy has in a table.
type Size struct{ Chains, Rules int }

// SizeOf returns the size of one chain, which may be nil.
func SizeOf(c *ruleset.Chain) (s Size) {
	s.add(c, 1)
	return s
}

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
	// jumps holds a digest of the name for each counted rule that jumps to a Service's chain.
	jumps *digests
}

// digests is a multiset, in sorted parts. It takes a quarter of the memory of a map of counts.
type digests [256][]uint64

func (d *digests) has(key uint64) bool {
	_, found := slices.BinarySearch(d[key%256], key)
	return found
}

// add adds one copy, or with a negative sign removes one, and reports whether that was the only one.
func (d *digests) add(key uint64, sign int) (only bool) {
	part := &d[key%256]
	at, found := slices.BinarySearch(*part, key)
	if sign > 0 {
		*part = slices.Insert(*part, at, key)
		return !found
	}
	if found {
		*part = slices.Delete(*part, at, at+1)
	}
	return found && !d.has(key)
}

// recount is one update. Each counted chain is counted in its old form until it is adopted.
type recount struct {
	*Census
	before cow.Map[*ruleset.Chain]
	// adopted is nil in the first update, when no chain has an old form.
	adopted map[uint64]bool
}

func (r recount) adopt(key uint64) {
	if r.adopted != nil {
		r.adopted[key] = true
	}
}

// Update moves to the table's next form, which is nil if it is gone.
func (c *Census) Update(table *ruleset.Table) {
	if table == nil {
		*c = Census{}
		return
	}
	r := recount{Census: c}
	if c.table != nil {
		r.before, r.adopted = c.table.Chains, map[uint64]bool{}
	} else {
		c.jumps = &digests{}
	}
	c.table = table
	cow.Diff(r.before, table.Chains, func(name string, old, chain *ruleset.Chain) {
		switch key, role := xxhash.Sum64String(name), dataplane.RoleOf(table.ID, name); {
		case role == dataplane.Foreign || role == dataplane.ForIPVS:
		case !dataplane.BackendOf(table.ID).IPTables():
			c.add(chain, 1)
			c.add(old, -1)
		case old != nil && chain != nil && len(old.Rules) == len(chain.Rules) && sameJumps(old, chain):
		case role == dataplane.Fixed || r.adopted != nil && !r.adopted[key] && c.jumps.has(key):
			r.adopt(key)
			r.count(chain, 1)
			r.count(old, -1)
		}
	})
}

// sameJumps reports whether two chains jump to the same places in any order, as the dispatch chain does after most syncs.
func sameJumps(a, b *ruleset.Chain) bool {
	sum := func(c *ruleset.Chain) (sum uint64) {
		for i := range c.Rules {
			name, _ := ruleset.Target(c.Rules[i].Action)
			sum += xxhash.Sum64String(name)
		}
		return sum
	}
	return sum(a) == sum(b)
}

// count adds or removes a chain, and those that only it leads to.
func (r recount) count(chain *ruleset.Chain, sign int) {
	if chain == nil {
		return
	}
	r.add(chain, sign)
	for i := range chain.Rules {
		name, ok := ruleset.Target(chain.Rules[i].Action)
		if !ok || dataplane.RoleOf(r.table.ID, name) != dataplane.PerService {
			continue
		}
		switch key := xxhash.Sum64String(name); {
		case !r.jumps.add(key, sign):
		case sign > 0:
			r.adopt(key)
			r.count(r.table.Chains.Get(name), 1)
		case r.adopted[key]:
			r.count(r.table.Chains.Get(name), -1)
		default:
			r.count(r.before.Get(name), -1)
		}
	}
}
