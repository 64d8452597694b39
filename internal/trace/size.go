package trace

import (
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
	table   *ruleset.Table
	reached map[string]reached
}

// reached is a Service's chain as it was counted, and how many counted rules jump to it.
type reached struct {
	chain *ruleset.Chain
	jumps int
}

// Update moves to the table's next form, which is nil if it is gone.
func (c *Census) Update(table *ruleset.Table) {
	if table == nil {
		*c = Census{}
		return
	}
	var before cow.Map[*ruleset.Chain]
	if c.table != nil {
		before = c.table.Chains
	} else {
		c.reached = map[string]reached{}
	}
	c.table = table
	cow.Diff(before, table.Chains, func(name string, old, chain *ruleset.Chain) {
		switch role := table.ID.Role(name); {
		case role == ruleset.Foreign:
		case !table.ID.Backend().IPTables():
			c.add(chain, 1)
			c.add(old, -1)
		case role == ruleset.Fixed:
			c.count(chain, 1)
			c.count(old, -1)
		default:
			if r, ok := c.reached[name]; ok && r.chain != chain {
				c.reached[name] = reached{chain, r.jumps}
				c.count(chain, 1)
				c.count(r.chain, -1)
			}
		}
	})
}

// count adds or removes a chain, and those that only it leads to.
func (c *Census) count(chain *ruleset.Chain, sign int) {
	if chain == nil {
		return
	}
	c.add(chain, sign)
	for i := range chain.Rules {
		name, ok := ruleset.Target(chain.Rules[i].Action)
		if !ok || c.table.ID.Role(name) != ruleset.PerService {
			continue
		}
		r, known := c.reached[name]
		r.jumps += sign
		switch {
		case !known:
			r.chain = c.table.Chains.Get(name)
			c.reached[name] = r
			c.count(r.chain, 1)
		case r.jumps == 0:
			delete(c.reached, name)
			c.count(r.chain, -1)
		default:
			c.reached[name] = r
		}
	}
}
