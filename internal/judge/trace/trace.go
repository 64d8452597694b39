package trace

import (
	"iter"
	"maps"
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/network"
	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/node/ruleset"
)

// Row is what is known of one frontend.
type Row struct {
	// Actual is the answer to both questions, and rules that to the first alone. They are usually the same.
	Actual, rules *service.Actual
	// findings is the last answer to the second question, or nil for none. unchecked is set while it is out of date.
	findings  *findings
	unchecked bool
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
	origins
	// sources holds the address that the node sends from by each route.
	sources map[*routing.Route]netip.Addr

	tables map[ruleset.TableID]*ruleset.Table
	// ipvs is the table that stands for IPVS and its ipsets, or nil.
	ipvs   *ruleset.Table
	ipvsID ruleset.TableID
	// bases and fixed name each table's base chains, and kube-proxy's chains that serve every Service.
	bases, fixed map[ruleset.TableID][]string
	hooked       hooked
	indexes      map[indexKey]*index
	callees      []callee

	rows     map[service.Frontend]*Row
	surveyor surveyor
	checker  checker
	// single serves the questions about one connection. It is nil until the first.
	single *view
	// exhausted is the row of a trace that ran out of work. Others in the same update get it too, to bound the work.
	exhausted *service.Actual
}

// New returns a Tracer that has seen no tables. Once done is closed it stops working, and finds everything untraceable.
func New(backend dataplane.Backend, site service.Site, done <-chan struct{}) *Tracer {
	t := &Tracer{
		backend: backend, site: site, ipvsID: dataplane.BackendIPVS.Tables(site.Family)[0],
		bases: map[ruleset.TableID][]string{}, fixed: map[ruleset.TableID][]string{},
		indexes: map[indexKey]*index{}, rows: map[service.Frontend]*Row{}, sources: map[*routing.Route]netip.Addr{},
	}
	t.origins = newOrigins(&t.site, nil)
	t.surveyor.Tracer, t.surveyor.assumption, t.surveyor.evaluator.Done = t, t.surveyor.assume, done
	t.checker.Tracer, t.checker.purpose, t.checker.evaluator.Done = t, forBlocks, done
	t.useEvaluators()
	return t
}

// Of returns a Tracer for [Tracer.Fate] and [Tracer.Classes] alone. It spares the work of tracing every frontend.
func Of(
	backend dataplane.Backend, site service.Site, host *network.Host, tables []*ruleset.Table, done <-chan struct{},
) *Tracer {
	t := New(backend, site, done)
	t.UseHost(host, nil)
	t.absorb(t.ofFamily(tables))
	return t
}

func (t *Tracer) ofFamily(all []*ruleset.Table) map[ruleset.TableID]*ruleset.Table {
	tables := map[ruleset.TableID]*ruleset.Table{}
	for _, table := range all {
		if table.ID.Dual || table.ID.Family == t.site.Family {
			tables[table.ID] = table
		}
	}
	return tables
}

func (t *Tracer) useEvaluators() {
	node := netfilter.Node{Family: t.site.Family, Routing: t.stack.Routes(), Chains: t.hooked.proxy, Source: &t.surveyor.view}
	t.surveyor.evaluator.Use(node)
	node.Chains, node.Source = t.hooked.all, &t.checker.view
	t.checker.evaluator.Use(node)
	t.checker.passes = map[likeness]bool{}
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
		t.checker.check(fe, row)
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

// retrace answers the first question again. The last findings stand until the second has been asked again too.
func (t *Tracer) retrace(fe service.Frontend, row *Row) {
	switch s := &t.surveyor; {
	case t.exhausted != nil:
		row.rules, row.deps = t.exhausted, nil
	case !s.share(fe, row):
		row.rules, row.deps = s.survey(fe), s.sortedDeps()
		if s.work > maxWork {
			t.exhausted = row.rules
		}
		s.offer(fe, row)
	}
	row.Actual = row.findings.applyTo(row.rules)
	t.checker.expect(fe, row)
}

// UseHost moves to a new reading of the node's network, and calls changed for each frontend whose row differs.
// A pod that comes or goes changes one route, so only the frontends that lead to its address are traced again.
func (t *Tracer) UseHost(host *network.Host, changed func(service.Frontend)) {
	stack := host.Of(t.site.Family)
	if stack == t.stack {
		return
	}
	change := stack.Since(t.stack)
	if next := newOrigins(&t.site, stack); !slices.Equal(next.podRanges, t.podRanges) {
		t.origins, change.All, change.AnyFate = next, true, true
	}
	t.stack, t.checker.classes = stack, nil
	clear(t.sources)
	clear(t.examples[:])
	t.useEvaluators()
	if change.None() {
		return
	}
	touched := func(o *service.Outcome) bool {
		return o.StoppedBy != nil || slices.ContainsFunc(o.Endpoints, func(e netip.AddrPort) bool {
			return change.Touches(e.Addr())
		})
	}
	defer t.surveyor.startSharing()()
	for fe, row := range t.rows {
		old := row.Actual
		if change.Touches(fe.Addr) || row.rules.Any(touched) {
			t.retrace(fe, row)
		} else if change.AnyFate {
			t.checker.expect(fe, row)
		}
		if old != row.Actual && !old.Identical(row.Actual) {
			changed(fe)
		}
	}
}

// Update moves to a new set of tables, of which it uses those of its family. It
// calls changed for each frontend whose row differs, and reports whether
// kube-proxy's own rules changed in effect.
func (t *Tracer) Update(all []*ruleset.Table, changed func(service.Frontend)) (inEffect bool) {
	tables := t.ofFamily(all)
	if maps.Equal(tables, t.tables) {
		return false
	}
	c := t.absorb(tables)
	t.useEvaluators()
	t.checker.noteChanges(c)
	defer t.surveyor.startSharing()()
	before := map[service.Frontend]Row{}
	if c.declarations {
		t.declare(before)
	}
	for fe, row := range t.rows {
		old, redeclared := before[fe]
		void := c.voids(row)
		if !void && (c.others || c.rewritten && row.findings != nil) {
			t.checker.expect(fe, row)
		}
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
