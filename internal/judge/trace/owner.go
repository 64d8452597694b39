package trace

import (
	"slices"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/ruleset"
)

// owner says whose a chain is. It is the label of the evaluator's frames and steps.
type owner uint8

const (
	otherProgram owner = iota
	// otherBackend is kube-proxy's chain in a ruleset that has a trace of its own.
	otherBackend
	// allServices is the traced backend's chain that serves every Service, and oneService one that doesn't.
	allServices
	oneService
)

func (o owner) isProxy() bool { return o >= allServices }

func stepOwner(s *netfilter.Step) owner { return owner(s.Label) }

// ownerOf returns whose a chain is by its name, given whose the chain is that jumps to it.
func (t *Tracer) ownerOf(id ruleset.TableID, name string, caller owner) owner {
	role := dataplane.RoleOf(id, name)
	switch own := t.ownership.Owns(id, name, role); {
	case role == dataplane.Foreign && caller.isProxy():
		// Names change between versions. A chain that kube-proxy's rules lead to is taken for a Service's.
		return oneService
	case role == dataplane.Foreign:
		return otherProgram
	case !own:
		return otherBackend
	case role == dataplane.PerService:
		return oneService
	}
	return allServices
}

// callee is the target of a jump.
type callee struct {
	table *ruleset.Table
	name  string
	// chain is nil if the table has none of the name.
	chain *ruleset.Chain
	owner owner
	// onlyMarks is set for one of kube-proxy's shared chains that leaves every packet to its caller.
	onlyMarks bool
	index     *index
}

// maxCallees is about twice the number of chains that every frontend's packets pass.
const maxCallees = 48

// callee looks a chain up. Every branch of every frontend runs the base chains and kube-proxy's shared ones,
// so those are remembered.
func (t *Tracer) callee(table *ruleset.Table, name string, caller owner) callee {
	for i := range t.callees {
		if c := &t.callees[i]; c.table == table && c.name == name {
			return *c
		}
	}
	c := callee{table: table, name: name, chain: table.Chains.Get(name), owner: t.ownerOf(table.ID, name, caller)}
	if c.owner != allServices && (c.chain == nil || c.chain.Base == nil) {
		return c
	}
	c.onlyMarks = c.owner == allServices && (c.chain == nil || !slices.ContainsFunc(c.chain.Rules, func(r ruleset.Rule) bool {
		return r.Action != nil
	}))
	if c.chain != nil {
		c.index = t.indexOf(table.ID, c.chain, forProxy)
	}
	if len(t.callees) < maxCallees {
		t.callees = append(t.callees, c)
	}
	return c
}

// jumpsTo reports whether another program's chain has a jump to one of kube-proxy's, or with a name to that one.
func (t *Tracer) jumpsTo(table *ruleset.Table, chain *ruleset.Chain, name string) bool {
	return slices.ContainsFunc(t.indexOf(table.ID, chain, forProxy).toProxy, func(at int32) bool {
		target, _ := ruleset.Target(chain.Rules[at].Action)
		return (name == "" || target == name) && t.ownerOf(table.ID, target, otherProgram).isProxy()
	})
}

// callers yields a step and then each jump that has led to it, down to the one in the base chain.
func callers(r *netfilter.Result, at netfilter.StepIndex) func(func(*netfilter.Step) bool) {
	return func(yield func(*netfilter.Step) bool) {
		for at != 0 && yield(&r.Steps[at]) {
			at = r.Steps[at].Caller
		}
	}
}

// baseOf returns the base chain below which a step is.
func baseOf(r *netfilter.Result, at netfilter.StepIndex) (base *ruleset.Chain) {
	for s := range callers(r, at) {
		base = s.Chain
	}
	return base
}

// lastStep returns a fate's last step that is no join.
func lastStep(r *netfilter.Result, f *netfilter.Fate) netfilter.StepIndex {
	at := f.Last
	for r.Steps[at].IsJoin() {
		at = r.Steps[at].Before
	}
	return at
}
