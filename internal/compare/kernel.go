package compare

import (
	"cmp"
	"slices"
	"time"

	"proxyhealth_exporter/internal/ruleset"
	"proxyhealth_exporter/internal/service"
	"proxyhealth_exporter/internal/trace"
)

// kernel is the traced side of a comparison.
type kernel struct {
	// primary is the backend that kube-proxy is taken to be writing. It stays
	// in installs when its rules vanish; any other there is a leftover.
	primary  ruleset.Backend
	installs map[ruleset.Backend]*install
	site     service.Site
	mode     service.Mode // as kube-proxy last gave it
	// seen is set once the primary has had rules.
	seen bool
}

type install struct {
	trace.Installation
	tracer *trace.Tracer
	census []trace.Census
	// changed is set when the latest update changed its Service rules in effect.
	changed bool
	// moved is set when the latest update brought any new table of its own.
	moved bool
	// fault is what is wrong with its hooks or its dispatch chain.
	fault trace.Fault
}

func modeOf(b ruleset.Backend) service.Mode {
	switch b {
	case ruleset.BackendNFTables:
		return service.ModeNFTables
	case ruleset.BackendIPVS:
		return service.ModeIPVS
	default:
		return service.ModeIPTables
	}
}

// follow takes in the kernel's tables and the site. It reports whether the
// ground of the comparison moved: the primary backend, or the site.
func (f *Family) follow(in Input, first bool) (moved bool) {
	found := map[ruleset.Backend]trace.Installation{}
	for _, b := range ruleset.Backends() {
		found[b] = trace.Find(b, f.family, in.Tables)
	}
	if f.primary == "" {
		f.primary = firstPrimary(found, in.Facts.Proxy.Mode)
		f.site = f.siteOf(in, found)
	}
	vote := first || f.mode != in.Facts.Proxy.Mode
	f.mode = in.Facts.Proxy.Mode
	for b, installation := range found {
		vote = f.update(b, installation, in) || vote
	}
	if moved = f.resite(in, found); first && !moved {
		f.rederive(in.Now, false)
	}
	if vote && f.elect() {
		f.seen, f.suspects, moved = false, nil, true
		for b, installation := range found { // lets go of a former primary that has no rules
			if !installation.Present() && b != f.primary {
				delete(f.installs, b)
			}
		}
		f.resite(in, found)
		f.touchAll()
	}
	primary := f.installs[f.primary]
	f.seen = f.seen || primary.Present()
	if primary.changed {
		f.summary.Generation++
		f.summary.RulesChanged = in.Changed[f.primary]
	}
	return moved
}

func firstPrimary(found map[ruleset.Backend]trace.Installation, mode service.Mode) ruleset.Backend {
	backends := ruleset.Backends()
	return slices.MinFunc(backends[:], func(a, b ruleset.Backend) int {
		return cmp.Or(falseLast(modeOf(a) == mode, modeOf(b) == mode), falseLast(found[a].Present(), found[b].Present()))
	})
}

func falseLast(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	}
	return 1
}

// update traces one backend's changes, and reports whether they call for an election.
func (f *Family) update(b ruleset.Backend, found trace.Installation, in Input) (vote bool) {
	current := f.installs[b]
	if b != f.primary && !found.Present() {
		if current != nil {
			delete(f.installs, b)
			f.touchAll()
		}
		return false
	}
	isNew := current == nil
	if isNew {
		current = &install{tracer: trace.New(b, f.site), census: make([]trace.Census, len(found.Tables))}
		f.installs[b] = current
	}
	current.moved = !slices.Equal(current.Tables, found.Tables)
	current.Installation = found
	current.changed = current.tracer.Update(in.Tables, f.touch)
	for i, table := range found.Tables {
		current.census[i].Update(table)
	}
	if current.moved {
		current.fault = current.tracer.Fault(found, true)
	}
	if b == f.primary {
		return current.moved && (f.served == 0 || current.fault != trace.Fault{})
	}
	return isNew || current.changed
}

func (f *Family) siteOf(in Input, found map[ruleset.Backend]trace.Installation) service.Site {
	return service.NewSite(f.family, modeOf(f.primary), in.Facts, found[f.primary].NodePortGates())
}

// resite starts both tables afresh if the site has changed.
func (f *Family) resite(in Input, found map[ruleset.Backend]trace.Installation) bool {
	site := f.siteOf(in, found)
	if site.Equal(f.site) {
		return false
	}
	f.site = site
	for b, current := range f.installs {
		current.tracer = trace.New(b, site)
		current.tracer.Update(in.Tables, f.touch)
	}
	f.rederive(in.Now, f.derived)
	return true
}

func (f *Family) touchAll() {
	for _, fr := range f.fronts {
		f.dirty[fr] = true
	}
}

// elect picks the primary among several rulesets, and reports whether it changed.
// kube-proxy names its mode but not its iptables backend, so within a mode the
// ruleset nearest to the API is taken to be the one that is kept up.
func (f *Family) elect() bool {
	if len(f.installs) < 2 {
		return false
	}
	var backends []ruleset.Backend
	faults := map[ruleset.Backend]int{}
	for _, b := range ruleset.Backends() {
		if in := f.installs[b]; in != nil {
			backends, faults[b] = append(backends, b), f.distance(in)
		}
	}
	named := func(b ruleset.Backend) bool { return modeOf(b) == f.mode }
	present := func(b ruleset.Backend) bool { return f.installs[b].Present() }
	best := slices.MinFunc(backends, func(a, b ruleset.Backend) int {
		return cmp.Or(falseLast(named(a) && present(a), named(b) && present(b)), cmp.Compare(faults[a], faults[b]),
			falseLast(named(a), named(b)), falseLast(present(a), present(b)), falseLast(a == f.primary, b == f.primary))
	})
	changed := best != f.primary
	f.primary = best
	return changed
}

// distance is lower for a ruleset that does more of what is wanted, or without the API, that does more.
func (f *Family) distance(in *install) (distance int) {
	for fe, row := range in.tracer.Rows() {
		if !row.Actual.Handled() {
			continue
		}
		if f.view != Listed {
			distance--
		} else if fr := f.fronts[fe]; fr != nil && service.Satisfied(service.Question{Wants: fr.wants, Actual: row.Actual}, f.site) {
			distance--
		}
	}
	return distance
}

// Fault is damage to the primary ruleset that shows without the API.
type Fault struct {
	trace.Fault
	Since     time.Time
	Inherited bool
}

// checkStructure runs after the frontends were judged.
func (f *Family) checkStructure(p *pass) {
	primary := f.installs[f.primary]
	if primary.moved || p.blameless || primary.changed {
		f.damage = primary.tracer.Fault(primary.Installation, f.forwarded > 0)
		f.wasServed = f.served > 0 || f.damage != trace.Fault{} && (f.wasServed || primary.HasServiceChains())
	}
	// Damage matters only in a family that is used, and when the API is known, only where it shows.
	matters := f.wasServed
	if f.view == Listed {
		matters = f.ownMismatches > 0
	}
	switch old := f.summary.Fault; {
	case f.damage == trace.Fault{} || !matters:
		f.summary.Fault = nil
	case old == nil:
		f.summary.Fault = &Fault{Fault: f.damage, Since: p.Now, Inherited: p.inherited}
		if !p.blameless && primary.changed {
			f.suspect(p).certain = true
		}
	case old.Fault != f.damage:
		f.summary.Fault = &Fault{Fault: f.damage, Since: old.Since, Inherited: old.Inherited}
	}
}
