// Package trace works out where the kernel sends each frontend's traffic, by
// following an imaginary packet from the hooks through jumps, gotos and maps.
//
// Each trace records what it looked at, so after a change only the frontends
// that it can affect are traced again.
package trace

import (
	"iter"
	"maps"
	"slices"

	"proxyhealth_exporter/internal/cow"
	"proxyhealth_exporter/internal/ruleset"
	"proxyhealth_exporter/internal/service"
)

// Row is what is known of one frontend.
type Row struct {
	Actual *service.Actual
	// Declared is set when kube-proxy has a rule for the frontend, reachable or not.
	// Owner is then what its comment or chain name says.
	Declared bool
	Owner    service.Owner
	deps     []dep
}

// Tracer holds one backend's service table for one family.
type Tracer struct {
	backend ruleset.Backend
	site    service.Site
	tables  map[ruleset.TableID]*ruleset.Table
	// bases and fixed name each table's base chains, and kube-proxy's chains that serve every Service.
	bases, fixed map[ruleset.TableID][]string
	stages       [ruleset.HookCount][]stage
	entries      [ruleset.HookCount][]entry
	indexByChain map[*ruleset.Chain]*index
	rows         map[service.Frontend]*Row
	walker       walker
	// exhausted is the row of a trace that ran out of steps. Others in the same update get it too, to bound the work.
	exhausted *service.Actual
}

// New returns a Tracer that has seen no tables.
func New(backend ruleset.Backend, site service.Site) *Tracer {
	t := &Tracer{
		backend: backend, site: site,
		bases: map[ruleset.TableID][]string{}, fixed: map[ruleset.TableID][]string{},
		indexByChain: map[*ruleset.Chain]*index{}, rows: map[service.Frontend]*Row{},
	}
	t.walker.Tracer = t
	return t
}

// Rows yields every frontend that is declared, or was asked for and not forgotten.
func (t *Tracer) Rows() iter.Seq2[service.Frontend, *Row] { return maps.All(t.rows) }

// Peek returns a frontend's row, or nil.
func (t *Tracer) Peek(fe service.Frontend) *Row { return t.rows[fe] }

// Row returns a frontend's row. One that kube-proxy has no rule for is traced
// now, and kept up until Forget.
func (t *Tracer) Row(fe service.Frontend) *Row {
	row := t.rows[fe]
	if row == nil {
		row = &Row{}
		t.retrace(fe, row)
		t.rows[fe] = row
	}
	return row
}

// Forget drops a frontend's row unless it is declared.
func (t *Tracer) Forget(fe service.Frontend) {
	if row := t.rows[fe]; row != nil && !row.Declared {
		delete(t.rows, fe)
	}
}

func (t *Tracer) retrace(fe service.Frontend, row *Row) {
	if t.exhausted != nil {
		row.Actual, row.deps = t.exhausted, nil
		return
	}
	if row.Actual, row.deps = t.walker.trace(fe); t.walker.steps > maxSteps {
		t.exhausted = row.Actual
	}
}

// changes is what differs between two sets of tables.
type changes struct {
	deps map[dep]bool
	// sieve answers most questions about deps without hashing.
	sieve [64]uint64
	// everything is set when every trace is void, and declarations when frontends may have come or gone.
	everything, declarations bool
}

func (c *changes) add(d dep) {
	c.deps[d] = true
	c.sieve[d>>6%64] |= 1 << (d % 64)
}

func (c *changes) voids(row *Row) bool {
	return c.everything || row.Actual == nil || slices.ContainsFunc(row.deps, func(d dep) bool {
		return c.sieve[d>>6%64]&(1<<(d%64)) != 0 && c.deps[d]
	})
}

// Update moves to a new set of tables, of which it uses those of its family. It
// calls changed for each frontend whose row differs, and reports whether
// kube-proxy's own rules changed in effect.
func (t *Tracer) Update(all []*ruleset.Table, changed func(service.Frontend)) (inEffect bool) {
	tables := map[ruleset.TableID]*ruleset.Table{}
	for _, table := range all {
		if table.ID.Serves(t.site.Family) {
			tables[table.ID] = table
		}
	}
	if maps.Equal(tables, t.tables) {
		return false
	}
	c := t.absorb(tables)
	before := map[service.Frontend]Row{}
	if c.declarations {
		t.declare(before)
	}
	for fe, row := range t.rows {
		old, redeclared := before[fe]
		void := c.voids(row)
		if !redeclared && !void {
			continue
		}
		if !redeclared {
			old = *row
		}
		if void {
			t.retrace(fe, row)
		}
		if redeclared || !old.Actual.Equal(row.Actual) {
			inEffect = inEffect || changedInEffect(old, *row)
			changed(fe)
		}
	}
	return inEffect
}

// changedInEffect leaves out what other programs did, and rules that no packet reaches.
func changedInEffect(before, after Row) bool {
	taken := func(r Row) bool {
		return r.Actual != nil && r.Actual.Any(func(o *service.Outcome) bool { return o.TakenBy != "" })
	}
	served := func(r Row) bool { return r.Actual != nil && r.Actual.Handled() }
	if taken(before) || taken(after) || !served(before) && !served(after) {
		return false
	}
	return before.Actual == nil || !before.Actual.Equal(after.Actual)
}

// absorb adopts the tables, and returns how they differ from the last.
func (t *Tracer) absorb(tables map[ruleset.TableID]*ruleset.Table) *changes {
	c := &changes{deps: map[dep]bool{}, everything: t.exhausted != nil}
	for id, table := range tables {
		if old := t.tables[id]; old == nil {
			t.diffTable(&ruleset.Table{ID: id}, table, c)
		} else if old != table {
			t.diffTable(old, table, c)
		}
	}
	for id, old := range t.tables {
		if tables[id] == nil {
			t.diffTable(old, &ruleset.Table{ID: id}, c)
			delete(t.bases, id)
			delete(t.fixed, id)
		}
	}
	stages := stagesOf(t.backend, tables, t.bases)
	for hook := range stages {
		c.everything = c.everything || !slices.Equal(stages[hook], t.stages[hook])
	}
	t.tables, t.stages, t.exhausted = tables, stages, nil
	for hook := range stages {
		t.entries[hook] = nil
		for _, s := range stages[hook] {
			t.entries[hook] = append(t.entries[hook], t.resolve(s))
		}
	}
	return c
}

func toggle(names []string, name string, present bool) []string {
	switch i := slices.Index(names, name); {
	case present && i < 0:
		return append(names, name)
	case !present && i >= 0:
		return slices.Delete(names, i, i+1)
	}
	return names
}

func (t *Tracer) diffTable(before, after *ruleset.Table, c *changes) {
	id := after.ID
	own := id.Backend() == t.backend
	// With no rows there is nothing to void, and the first update brings every chain.
	add := c.add
	if len(t.rows) == 0 {
		add = func(dep) {}
	}
	cow.Diff(before.Chains, after.Chains, func(name string, old, chain *ruleset.Chain) {
		fixed := own && id.Role(name) == ruleset.Fixed
		t.bases[id] = toggle(t.bases[id], name, chain != nil && chain.Base != nil)
		if fixed {
			t.fixed[id] = toggle(t.fixed[id], name, chain != nil)
		}
		x := t.indexByChain[old]
		delete(t.indexByChain, old)
		switch {
		case old != nil && chain != nil && ruleset.SameRules(old.Rules, chain.Rules):
			if x != nil {
				x.chain, t.indexByChain[chain] = chain, x
			}
		case x != nil && chain != nil:
			y := t.newIndex(id, chain)
			t.indexByChain[chain] = y
			differences(id, x, y, func(d dep) {
				add(d)
				c.declarations = c.declarations || fixed && d != orderDep(id, name)
			})
		default:
			add(nameDep(id, name))
			c.declarations = c.declarations || fixed
		}
	})
	cow.Diff(before.Sets, after.Sets, func(name string, old, set *ruleset.Set) {
		add(setDep(id, name))
		var was, is cow.Map[*ruleset.Element]
		if old != nil {
			was = old.Keyed
		}
		if set != nil {
			is = set.Keyed
			c.everything = c.everything || old != nil && old.Interval != set.Interval
		}
		cow.Diff(was, is, func(key string, _, _ *ruleset.Element) {
			add(elementDep(key))
			c.everything = c.everything || key == "" // a catch-all
			c.declarations = c.declarations || own
		})
	})
}
