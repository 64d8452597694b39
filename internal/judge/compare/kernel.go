package compare

import (
	"net/netip"
	"slices"
	"time"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/trace"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

// kernel is the traced side of a comparison.
type kernel struct {
	family inet.Family
	// frontends is told of each one whose trace changes.
	frontends *frontends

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
	// tables is every reader's.
	tables []*ruleset.Table

	budget budget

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

func (k *kernel) inUse() *install { return k.installs[k.primary] }

func (k *kernel) setSite(site service.Site) { k.site, k.sharedSite = site, &site }

// found is every backend's tables, whether or not they hold rules of kube-proxy's.
type found map[dataplane.Backend]dataplane.Installation

func findBackends(family inet.Family, tables []*ruleset.Table) found {
	all := found{}
	for _, b := range dataplane.Backends() {
		all[b] = dataplane.Find(b, family, tables)
	}
	return all
}

// update takes in the tables, and reports whether the backend in use must be chosen again.
func (k *kernel) update(p *pass, all found) (choose bool) {
	tables, mode := p.Tables(k.family), p.KubeProxy.Proxy.Mode
	k.tables, p.rulesMoved = tables, !slices.Equal(tables, k.tables)
	if k.primary == "" {
		k.primary = all.likeliest(mode)
		k.setSite(k.siteOf(p, all))
	}
	choose = k.mode != mode
	k.mode = mode
	for b, installation := range all {
		choose = k.updateBackend(b, installation, p) || choose
	}
	return choose
}

// noteGeneration comes once the backend in use is settled.
func (k *kernel) noteGeneration() {
	primary := k.inUse()
	k.seen = k.seen || primary.Present()
	if primary.changed {
		k.generation, k.changedAt = k.generation+1, primary.changedAt
	}
}

// checkBlocks comes once the backend in use is settled, too.
func (k *kernel) checkBlocks(p *pass) {
	work := k.budget.at(p)
	k.budget.left = work - k.inUse().tracer.Check(work, k.frontends.touch)
}

// likeliest guesses the backend in use, before any rules have been traced.
func (all found) likeliest(mode service.Mode) dataplane.Backend {
	var candidates []dataplane.Candidate
	for _, b := range dataplane.Backends() {
		candidates = append(candidates, dataplane.Candidate{Installation: all[b]})
	}
	return dataplane.Likeliest(candidates, mode)
}

// updateBackend traces one backend's changes, and reports whether the backend in use must be chosen again.
func (k *kernel) updateBackend(b dataplane.Backend, installation dataplane.Installation, p *pass) (choose bool) {
	in := k.installs[b]
	if b != k.primary && !installation.Present() {
		if in != nil {
			delete(k.installs, b)
			k.frontends.touchAll()
		}
		return false
	}
	isNew := in == nil
	if isNew {
		in = &install{tracer: trace.New(b, k.site, p.Done), census: make([]trace.Census, len(installation.Tables))}
		k.installs[b] = in
	}
	in.moved = !slices.Equal(in.Tables, installation.Tables)
	in.Installation, in.changedAt = installation, p.RulesOf(k.family, b).Changed
	in.changed = k.retrace(in, p)
	if in.moved {
		for i, table := range installation.Tables {
			in.census[i].Update(table)
		}
		in.fault = in.tracer.Fault(installation, true)
	}
	if b == k.primary {
		return in.moved && (k.frontends.totals.served == 0 || in.fault != trace.Fault{})
	}
	return isNew || in.changed
}

func (k *kernel) retrace(in *install, p *pass) (changedInEffect bool) {
	in.tracer.UseHost(p.Host, k.frontends.touch)
	return in.tracer.Update(k.tables, k.frontends.touch)
}

func (k *kernel) siteOf(p *pass, all found) service.Site {
	primary, facts := k.primary, p.Facts()
	facts.Earlier[k.family] = k.sharedSite
	if in := all[primary]; !slices.Equal(k.gatesFrom, in.Tables) {
		k.gates, k.gatesFrom = in.NodePortGates(), in.Tables
	}
	return service.NewSite(k.family, primary.Mode(), facts, slices.Clone(k.gates))
}

// updateSite traces everything afresh if the site has changed, and reports whether it has.
func (k *kernel) updateSite(p *pass, all found) bool {
	site := k.siteOf(p, all)
	if site.Equal(k.site) {
		return false
	}
	k.setSite(site)
	for b, in := range k.installs {
		in.tracer = trace.New(b, site, p.Done)
		k.retrace(in, p)
	}
	return true
}

// chooseBackend picks the primary among several rulesets, and reports whether it changed.
func (k *kernel) chooseBackend(p *pass, all found) bool {
	if len(k.installs) < 2 {
		return false
	}
	var candidates []dataplane.Candidate
	for _, b := range dataplane.Backends() {
		if in := k.installs[b]; in != nil {
			right := k.rightFrontends(in, p)
			candidates = append(candidates, dataplane.Candidate{Installation: in.Installation, Right: right})
		}
	}
	best := dataplane.InUse(candidates, k.mode, k.primary)
	if best == k.primary {
		return false
	}
	k.primary, k.seen = best, false
	for b, installation := range all { // lets go of a former primary that has no rules
		if !installation.Present() && b != k.primary {
			delete(k.installs, b)
		}
	}
	return true
}

// rightFrontends counts those that a ruleset serves as wanted or, without the API, at all.
func (k *kernel) rightFrontends(in *install, p *pass) (n int) {
	for fe, row := range in.tracer.Rows() {
		if !row.Actual.Handled() {
			continue
		}
		fr := k.frontends.all[fe]
		if p.view != Listed ||
			fr != nil && service.Satisfied(service.Question{Wants: fr.wants, Actual: row.Actual}, k.site) {
			n++
		}
	}
	return n
}

// release drops a frontend that neither side has any more.
func (k *kernel) release(fr *frontend) {
	if len(fr.wants) > 0 || len(fr.former) > 0 || k.frontends.mismatched[fr] || fr.dirty {
		return
	}
	declared := false
	for _, in := range k.installs {
		in.tracer.Forget(fr.Frontend)
		declared = declared || in.tracer.Peek(fr.Frontend) != nil
	}
	if !declared {
		k.frontends.totals.replace(fr, counts{})
		k.frontends.blocks.forget(fr)
		delete(k.frontends.all, fr.Frontend)
	}
}

func (k *kernel) question(fr *frontend, row *trace.Row) service.Question {
	unhooked := k.inUse().fault.Reason == service.Unhooked
	return service.Question{Wants: fr.wants, Actual: row.Actual, Declared: row.Declared, Unhooked: unhooked}
}
