// Package trace works out what the kernel does with each frontend's connections. It follows an imaginary
// first packet from the hooks through jumps, gotos and maps to its endpoint, and the reply back.
//
// kube-proxy's rules, and other programs' NAT, are walked: every branch is followed, for every client.
// Other programs' filter rules are only screened for a drop that is certain. Routes and forwarding come
// from the kernel's own answers.
//
// Each trace records what it looked at, so after a change only the frontends
// that it can affect are traced again.
package trace

import (
	"iter"
	"maps"
	"net/netip"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/network"
	"proxyhealth_exporter/internal/node/ruleset"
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
	backend   dataplane.Backend
	ownership dataplane.Ownership
	site      service.Site
	stack     *network.Stack
	// everyone is the family's whole address space, and podRanges the known ranges that hold the node's pods.
	everyone  netipx.IPRange
	podRanges []netipx.IPRange

	tables map[ruleset.TableID]*ruleset.Table
	// ipvs is the table that stands for IPVS and its ipsets, or nil.
	ipvs   *ruleset.Table
	ipvsID ruleset.TableID
	// bases and fixed name each table's base chains, and kube-proxy's chains that serve every Service.
	bases, fixed map[ruleset.TableID][]string
	stages       [ruleset.HookCount][]stage
	entries      [ruleset.HookCount][]entry
	// firewalled is set when some stage may block a frontend.
	firewalled bool
	indexes    map[indexKey]*index
	callees    []callee

	rows   map[service.Frontend]*Row
	walker walker
	// exhausted is the row of a trace that ran out of steps. Others in the same update get it too, to bound the work.
	exhausted *service.Actual
}

// New returns a Tracer that has seen no tables.
func New(backend dataplane.Backend, site service.Site) *Tracer {
	t := &Tracer{
		backend: backend, site: site,
		bases: map[ruleset.TableID][]string{}, fixed: map[ruleset.TableID][]string{},
		everyone: netipx.RangeOfPrefix(netip.PrefixFrom(site.Family.First(), 0)),
		ipvsID:   dataplane.BackendIPVS.Tables(site.Family)[0],
		indexes:  map[indexKey]*index{}, rows: map[service.Frontend]*Row{},
	}
	t.walker.Tracer, t.podRanges = t, t.findPodRanges()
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
	if t.walker.copyTwin(fe, row) {
		return
	}
	if row.Actual, row.deps = t.walker.trace(fe); t.walker.steps > maxSteps {
		t.exhausted = row.Actual
	}
	t.walker.keepModel(fe, row)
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
	t.walker.models = map[service.Frontend][]model{}
	defer func() { t.walker.models = nil }()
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
		if redeclared || !old.Actual.Identical(row.Actual) {
			inEffect = inEffect || changedInEffect(old, *row)
			changed(fe)
		}
	}
	return inEffect
}

// changedInEffect leaves out what other programs did, and rules that no packet reaches.
func changedInEffect(before, after Row) bool {
	taken := func(r Row) bool {
		return r.Actual != nil && r.Actual.Any(func(o *service.Outcome) bool { return o.TakenBy != nil })
	}
	served := func(r Row) bool { return r.Actual != nil && r.Actual.Handled() }
	if taken(before) || taken(after) || !served(before) && !served(after) {
		return false
	}
	return before.Actual == nil || !before.Actual.Equal(after.Actual)
}
