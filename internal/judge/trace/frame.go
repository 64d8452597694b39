package trace

import (
	"slices"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/ruleset"
)

// frame is the chain being run.
type frame struct {
	table *ruleset.Table
	chain *ruleset.Chain
	// index is the chain's index for kube-proxy's rules, if that is at hand.
	index *index
	// at is the position of the current rule, as in [ruleset.RuleRef].
	at int
	// keyed is set when the index found the current rule by the packet's destination.
	keyed bool
	depth int
	// job and hook are the base chain's.
	job  job
	hook ruleset.Hook
	// own is set in the traced backend's chains, and in whatever they lead to.
	own  bool
	role dataplane.Role
}

// callee is the target of a jump.
type callee struct {
	table *ruleset.Table
	name  string
	// chain is nil if there is none of the name.
	chain *ruleset.Chain
	index *index
	role  dataplane.Role
	own   bool
	// onlyMarks is set for one of kube-proxy's shared chains that leaves every packet to its caller.
	onlyMarks         bool
	nameDep, orderDep dep
}

// maxCallees is about twice the number of kube-proxy's shared chains.
const maxCallees = 32

// callee looks a chain up. Every branch of every frontend runs kube-proxy's shared chains, so those are remembered.
func (t *Tracer) callee(table *ruleset.Table, name string) callee {
	for i := range t.callees {
		if c := &t.callees[i]; c.table == table && c.name == name {
			return *c
		}
	}
	id := table.ID
	c := callee{table: table, name: name, chain: table.Chains.Get(name), role: dataplane.RoleOf(id, name)}
	if c.own, c.orderDep = t.ownership.Owns(id, name, c.role), orderDep(id, name); c.role == dataplane.PerService {
		return c
	}
	if c.nameDep = nameDep(id, name); !c.own {
		return c
	}
	c.onlyMarks = c.chain == nil || !slices.ContainsFunc(c.chain.Rules, func(r ruleset.Rule) bool {
		return r.Action != nil
	})
	if c.chain != nil {
		c.index = t.indexOf(id, c.chain, forProxy)
	}
	if len(t.callees) < maxCallees {
		t.callees = append(t.callees, c)
	}
	return c
}

// call runs a chain, unless that is absent or no business of this trace, and reports whether some branch comes back.
func (w *walker) call(from *frame, name string, p *packet) bool {
	c := w.callee(from.table, name)
	switch {
	case c.role == dataplane.Foreign && from.own:
		// Names change between versions. A chain that kube-proxy's rules lead to is taken for a Service's.
		c.own, c.role = true, dataplane.PerService
	case !c.own && (c.role != dataplane.Foreign || from.job == filters):
		return true // another backend's chain has a trace of its own, and other programs' filters are screened
	}
	if c.role == dataplane.PerService {
		w.depend(c.orderDep)
	} else {
		w.depend(c.nameDep)
	}
	if c.chain == nil {
		return true
	}
	w.enteredOwn = w.enteredOwn || c.own
	f := frame{
		table: c.table, chain: c.chain, index: c.index, own: c.own, role: c.role,
		depth: from.depth + 1, job: from.job, hook: from.hook,
	}
	return w.run(&f, p)
}

func (w *walker) depend(d dep) {
	// This catches most repeats, and the rest are removed at the end.
	if seen := &w.seen[int(d)%len(w.seen)]; *seen != d || d == 0 {
		*seen, w.deps = d, append(w.deps, d)
	}
}
