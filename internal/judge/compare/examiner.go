package compare

import (
	"cmp"
	"slices"
	"time"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
)

// examiner compares the two sides of each frontend, and records in the frontend what it finds.
type examiner struct {
	frontends *frontends
	kernel    *kernel
	wanted    *wanted
	drift     *drift
}

// judgeChanged judges each frontend that changed on either side since the last pass.
func (e *examiner) judgeChanged(p *pass) {
	if len(e.frontends.dirty) == 0 {
		return
	}
	dirty := e.frontends.dirty
	e.frontends.dirty = nil

	// Those that differ wait, so that each Service's history is searched once for all of its frontends.
	type pair struct{ own, shadow *finding } // shadow is nil where no leftover has, or had, a say
	var waiting []pair
	var differing []*finding
	compare := shared(service.Compare, e.kernel.site)
	for _, fr := range dirty {
		fr.dirty = false
		own, shadow := e.examine(fr, compare, p), e.examineLeftovers(fr, p)
		if own.diff.Reason == "" && shadow.diff.Reason == "" {
			e.conclude(&own, &shadow, p)
			continue
		}
		both := pair{own: new(own)}
		if shadow.diff.Reason != "" || shadow.old != nil {
			both.shadow = new(shadow)
		}
		waiting = append(waiting, both)
		for _, f := range [...]*finding{both.own, both.shadow} {
			if f != nil && f.diff.Reason != "" {
				differing = append(differing, f)
			}
		}
	}
	e.wanted.searchHistory(differing)
	for _, both := range waiting {
		e.conclude(both.own, cmp.Or(both.shadow, &finding{frontend: both.own.frontend}), p)
	}
}

// examine compares a frontend's row in the backend in use with what is wanted.
func (e *examiner) examine(fr *frontend, compare func(service.Question) service.Diff, p *pass) finding {
	primary := e.kernel.inUse()
	row := primary.tracer.Row(fr.Frontend)
	f := finding{frontend: fr, old: fr.mismatch, first: fr.actual == nil}
	f.rewritten = f.first || !fr.actual.Equal(row.Actual)
	if fr.actual = row.Actual; f.rewritten {
		fr.written = primary.changedAt
	}
	switch named := !row.Owner.Service.IsZero(); {
	case len(fr.wants) > 0:
		fr.owner = fr.wants[0].Owner
	case row.Declared && (named && row.Owner.Service != fr.owner.Service || fr.owner.Service.IsZero()):
		fr.owner = row.Owner
	}
	f.question = e.kernel.question(fr, row)

	switch {
	case p.exempt(fr) || row.Actual.Untraceable != nil || e.meetsNodePort(fr):
	case len(fr.wants) == 0 && row.Actual.Redundant && e.wanted.clusterIPs[fr.Addr] > 0:
		// nftables mode rejects every other port of a ClusterIP anyway.
	case p.view == Listed:
		f.diff = compare(f.question)
	case p.view == NoAPI && row.Declared:
		f.diff = service.Inspect(row.Actual, row.Owner.Kind)
	}
	return f
}

// meetsNodePort reports whether a NodePort's rules may take a frontend's traffic, on an address of the node where
// NodePorts aren't checked. On the others the NodePort has a claim of its own, and either Service's rules are right.
func (e *examiner) meetsNodePort(fr *frontend) bool {
	site := &e.kernel.site
	if len(site.NodePortAddrs) == 0 || slices.Contains(site.NodePortAddrs, fr.Addr) ||
		!fr.Addr.IsLoopback() && !slices.Contains(site.Local, fr.Addr) {
		return false
	}
	nodePort := service.Frontend{Addr: site.NodePortAddrs[0], Port: fr.Port, Protocol: fr.Protocol}
	row := e.kernel.inUse().tracer.Peek(nodePort)
	return row != nil && row.Declared && row.Owner.Kind == service.NodePort
}

// examineLeftovers looks for a second ruleset that would take the frontend's traffic elsewhere.
func (e *examiner) examineLeftovers(fr *frontend, p *pass) finding {
	f := finding{frontend: fr, old: fr.shadow}
	if f.old != nil {
		in := e.kernel.installs[f.old.Leftover]
		f.rewritten = in == nil || in.changed || f.old.Leftover == e.kernel.primary
	}
	if len(e.kernel.installs) == 1 || p.view == Listing || p.exempt(fr) {
		return f
	}
	for _, b := range dataplane.Backends() {
		in := e.kernel.installs[b]
		if in == nil || b == e.kernel.primary {
			continue
		}
		row := in.tracer.Peek(fr.Frontend)
		if row == nil || !row.Declared {
			continue
		}
		q := service.Question{Wants: fr.wants, Actual: row.Actual, Leftover: true}
		if p.view == NoAPI {
			q.Wants = service.Imitate(fr.actual)
		}
		if diff := service.Compare(q, e.kernel.site); diff.Reason != "" {
			if diff.Reason = service.Shadowed; fr.owner.Service.IsZero() {
				fr.owner = row.Owner
			}
			f.question, f.diff, f.leftover, f.rewritten = q, diff, b, f.rewritten || in.changed
			break
		}
	}
	return f
}

// conclude records a frontend's findings.
func (e *examiner) conclude(own, shadow *finding, p *pass) {
	fr, wasWrong := own.frontend, own.wrong()
	m := own.next(p)
	wrong := own.diff.Reason != ""
	switch {
	case wrong && own.held.known():
		e.drift.explained(fr)
	case wrong && !wasWrong && own.rewritten && !p.restarted && !e.inFlight(fr, p):
		p.edits.broke = append(p.edits.broke, fr)
	case wrong && m.Inherited && m.APIChanged.IsZero() && own.first:
		m.APIChanged = e.wanted.lastTriggered(m)
	case !wrong && (own.rewritten || wasWrong && own.old.causes == 0):
		fr.caughtUp = p.At
		if wasWrong && own.rewritten && !p.restarted {
			p.edits.noteRepair(fr, own.old, p)
		}
	}
	e.frontends.setMismatches(fr, m, shadow.next(p))
	p.edits.noteOther(shadow.old, fr.shadow, shadow.rewritten && fr.unjudged == 0, p)
	e.frontends.blocks.update(fr, !own.first && fr.unjudged == 0, p)

	if !wrong {
		fr.causes = 0
	}
	fr.unjudged, fr.firstUnjudged = 0, time.Time{}
	e.frontends.totals.replace(fr, countsOf(fr, own.diff, p))
	e.kernel.release(fr)
}

// inFlight reports whether kube-proxy may still be working through a change to
// the frontend's Service. Even one that came to nothing can lead it through
// states that the exporter never derived: it commits its tables one by one, and
// may hear of a Service and its slices in another order.
func (e *examiner) inFlight(fr *frontend, p *pass) bool {
	changed := fr.changed
	if s := e.wanted.services[fr.owner.Service]; s != nil {
		changed = later(changed, s.changed)
	}
	return changed.After(fr.caughtUp) && p.At.Sub(changed) <= p.StaleAfter
}
