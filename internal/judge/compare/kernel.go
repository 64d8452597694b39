package compare

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/trace"
	"proxyhealth_exporter/internal/node/ruleset"
)

// kernel is the traced side of a comparison.
type kernel struct {
	// primary is the backend that kube-proxy is taken to be writing. It stays
	// in installs when its rules vanish; any other there is a leftover.
	primary  dataplane.Backend
	installs map[dataplane.Backend]*install
	// sharedSite is a copy of site that earlier states can keep.
	site       service.Site
	sharedSite *service.Site
	mode       service.Mode // as kube-proxy last gave it
	// gates is what NodePortGates gave for gatesFrom. Finding it reads the whole dispatch chain.
	gates     []netip.Addr
	gatesFrom []*ruleset.Table
	// seen is set once the primary has had rules.
	seen bool
	// tables is every reader's, and moved is set when they differ from the last pass's.
	tables []*ruleset.Table
	moved  bool

	// generation counts the changes in effect to the Service rules, of which the last was at changedAt.
	generation uint64
	changedAt  time.Time
}

// install is one backend's ruleset.
type install struct {
	dataplane.Installation
	tracer *trace.Tracer
	census []trace.Census
	// changedAt is when its reader last saw any table change.
	changedAt time.Time
	// changed is set when the latest update changed its Service rules in effect.
	changed bool
	// moved is set when the latest update brought any new table of its own.
	moved bool
	// fault is what is wrong with its hooks or its dispatch chain.
	fault trace.Fault
}

func newKernel() kernel { return kernel{installs: map[dataplane.Backend]*install{}} }

func (k *kernel) inUse() *install { return k.installs[k.primary] }

func (k *kernel) setSite(site service.Site) { k.site, k.sharedSite = site, &site }

// found is every backend's tables, whether or not they hold rules of kube-proxy's.
type found map[dataplane.Backend]dataplane.Installation

// follow takes in the kernel's tables and the site. It reports whether the backend in use, or the site, changed.
func (c *Comparison) follow(p *pass, first bool) (restarted bool) {
	k, mode, all := &c.kernel, p.KubeProxy.Proxy.Mode, found{}
	tables := p.Tables(c.family)
	k.tables, k.moved = tables, !slices.Equal(tables, k.tables)
	for _, b := range dataplane.Backends() {
		all[b] = dataplane.Find(b, c.family, tables)
	}
	if k.primary == "" {
		k.primary = all.likeliest(mode)
		k.setSite(c.siteOf(p, all))
	}
	choose := first || k.mode != mode
	k.mode = mode
	for b, installation := range all {
		choose = c.update(b, installation, p) || choose
	}
	if restarted = c.followSite(p, all); first && !restarted {
		c.deriveAll(p, nil)
	}
	if choose && c.chooseBackend(p) {
		k.seen, c.drift.events, restarted = false, nil, true
		for b, installation := range all { // lets go of a former primary that has no rules
			if !installation.Present() && b != k.primary {
				delete(k.installs, b)
			}
		}
		c.followSite(p, all)
		c.frontends.touchAll()
	}
	primary := k.inUse()
	if k.seen = k.seen || primary.Present(); primary.changed {
		k.generation, k.changedAt = k.generation+1, primary.changedAt
	}
	return restarted
}

// likeliest guesses the backend in use, before any rules have been traced.
func (all found) likeliest(mode service.Mode) dataplane.Backend {
	var candidates []dataplane.Candidate
	for _, b := range dataplane.Backends() {
		candidates = append(candidates, dataplane.Candidate{Installation: all[b]})
	}
	return dataplane.Likeliest(candidates, mode)
}

// update traces one backend's changes, and reports whether the backend in use must be chosen again.
func (c *Comparison) update(b dataplane.Backend, installation dataplane.Installation, p *pass) (choose bool) {
	k := &c.kernel
	in := k.installs[b]
	if b != k.primary && !installation.Present() {
		if in != nil {
			delete(k.installs, b)
			c.frontends.touchAll()
		}
		return false
	}
	isNew := in == nil
	if isNew {
		in = &install{tracer: trace.New(b, k.site), census: make([]trace.Census, len(installation.Tables))}
		k.installs[b] = in
	}
	in.moved = !slices.Equal(in.Tables, installation.Tables)
	in.Installation, in.changedAt = installation, p.RulesOf(c.family, b).Changed
	in.changed = c.retrace(in, p)
	if in.moved {
		for i, table := range installation.Tables {
			in.census[i].Update(table)
		}
		in.fault = in.tracer.Fault(installation, true)
	}
	if b == k.primary {
		return in.moved && (c.totals.served == 0 || in.fault != trace.Fault{})
	}
	return isNew || in.changed
}

func (c *Comparison) retrace(in *install, p *pass) (changedInEffect bool) {
	in.tracer.UseHost(p.Host, c.frontends.touch)
	return in.tracer.Update(c.kernel.tables, c.frontends.touch)
}

func (c *Comparison) siteOf(p *pass, all found) service.Site {
	primary, facts := c.kernel.primary, p.Facts()
	facts.Earlier[c.family] = c.kernel.sharedSite
	if k, in := &c.kernel, all[primary]; !slices.Equal(k.gatesFrom, in.Tables) {
		k.gates, k.gatesFrom = in.NodePortGates(), in.Tables
	}
	return service.NewSite(c.family, primary.Mode(), facts, slices.Clone(c.kernel.gates))
}

// followSite starts both sides afresh if the site has changed, and reports whether it has.
func (c *Comparison) followSite(p *pass, all found) bool {
	k := &c.kernel
	site, old := c.siteOf(p, all), k.sharedSite
	if site.Equal(k.site) {
		return false
	}
	k.setSite(site)
	for b, in := range k.installs {
		in.tracer = trace.New(b, site)
		c.retrace(in, p)
	}
	c.deriveAll(p, old)
	return true
}

// chooseBackend picks the primary among several rulesets, and reports whether it changed.
func (c *Comparison) chooseBackend(p *pass) bool {
	k := &c.kernel
	if len(k.installs) < 2 {
		return false
	}
	var candidates []dataplane.Candidate
	for _, b := range dataplane.Backends() {
		if in := k.installs[b]; in != nil {
			candidates = append(candidates, dataplane.Candidate{Installation: in.Installation, Right: c.rightFrontends(in, p)})
		}
	}
	best := dataplane.InUse(candidates, k.mode, k.primary)
	changed := best != k.primary
	k.primary = best
	return changed
}

// rightFrontends counts those that a ruleset serves as wanted or, without the API, at all.
func (c *Comparison) rightFrontends(in *install, p *pass) (n int) {
	for fe, row := range in.tracer.Rows() {
		if !row.Actual.Handled() {
			continue
		}
		fr := c.frontends.all[fe]
		if p.view != Listed || fr != nil && service.Satisfied(service.Question{Wants: fr.wants, Actual: row.Actual}, c.kernel.site) {
			n++
		}
	}
	return n
}

// Tracer returns the tracer of the backend in use, and its site. Both hold until the next call of Compare.
func (c *Comparison) Tracer() (*trace.Tracer, service.Site) {
	return c.kernel.inUse().tracer, c.kernel.site
}

// Question returns what a frontend is judged by, whether or not either side has it.
func (c *Comparison) Question(fe service.Frontend) service.Question {
	fr := cmp.Or(c.frontends.all[fe], &frontend{Frontend: fe})
	return c.question(fr, c.kernel.inUse().tracer.Row(fe))
}
