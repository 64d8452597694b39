package compare

import (
	"cmp"
	"slices"
	"time"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/trace"
)

// judgeChanged judges each frontend that changed on either side since the last pass.
func (c *Comparison) judgeChanged(p *pass) {
	if len(c.frontends.dirty) == 0 {
		return
	}
	dirty := c.frontends.dirty
	c.frontends.dirty = map[*frontend]bool{}

	// Those that differ wait, so that each Service's history is searched once for all of its frontends.
	type pair struct{ own, shadow *finding } // shadow is nil where no leftover has, or had, a say
	var waiting []pair
	var differing []*finding
	for fr := range dirty {
		own, shadow := c.examine(fr, p), c.examineLeftovers(fr, p)
		if own.diff.Reason == "" && shadow.diff.Reason == "" {
			c.conclude(&own, &shadow, p)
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
	c.searchHistory(differing)
	for _, both := range waiting {
		c.conclude(both.own, cmp.Or(both.shadow, &finding{frontend: both.own.frontend}), p)
	}
}

// examine compares a frontend's row in the backend in use with what is wanted.
func (c *Comparison) examine(fr *frontend, p *pass) finding {
	primary := c.kernel.inUse()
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
	f.question = c.question(fr, row)

	switch {
	case c.exempt(fr) || row.Actual.Untraceable != nil || c.meetsNodePort(fr):
	case len(fr.wants) == 0 && row.Actual.Redundant && c.wanted.clusterIPs[fr.Addr] > 0:
		// nftables mode rejects every other port of a ClusterIP anyway.
	case p.view == Listed:
		f.diff = service.Compare(f.question, c.kernel.site)
	case p.view == NoAPI && row.Declared:
		f.diff = service.Inspect(row.Actual, row.Owner.Kind)
	}
	return f
}

// meetsNodePort reports whether a NodePort's rules may take a frontend's traffic, on an address of the node where
// NodePorts aren't checked. On the others the NodePort has a claim of its own, and either Service's rules are right.
func (c *Comparison) meetsNodePort(fr *frontend) bool {
	site := &c.kernel.site
	if len(site.NodePortAddrs) == 0 || slices.Contains(site.NodePortAddrs, fr.Addr) ||
		!fr.Addr.IsLoopback() && !slices.Contains(site.Local, fr.Addr) {
		return false
	}
	row := c.kernel.inUse().tracer.Peek(service.Frontend{Addr: site.NodePortAddrs[0], Port: fr.Port, Protocol: fr.Protocol})
	return row != nil && row.Declared && row.Owner.Kind == service.NodePort
}

func (c *Comparison) question(fr *frontend, row *trace.Row) service.Question {
	unhooked := c.kernel.inUse().fault.Reason == service.Unhooked
	return service.Question{Wants: fr.wants, Actual: row.Actual, Declared: row.Declared, Unhooked: unhooked}
}

// examineLeftovers looks for a second ruleset that would take the frontend's traffic elsewhere.
func (c *Comparison) examineLeftovers(fr *frontend, p *pass) finding {
	f := finding{frontend: fr, old: fr.shadow}
	if f.old != nil {
		in := c.kernel.installs[f.old.Leftover]
		f.rewritten = in == nil || in.changed || f.old.Leftover == c.kernel.primary
	}
	if len(c.kernel.installs) == 1 || p.view == Listing || c.exempt(fr) {
		return f
	}
	for _, b := range dataplane.Backends() {
		in := c.kernel.installs[b]
		if in == nil || b == c.kernel.primary {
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
		if diff := service.Compare(q, c.kernel.site); diff.Reason != "" {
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
func (c *Comparison) conclude(own, shadow *finding, p *pass) {
	fr, wasWrong := own.frontend, own.wrong()
	m := own.next(p)
	wrong := own.diff.Reason != ""
	switch {
	case wrong && own.held.known():
		c.drift.explained(fr)
	case wrong && !wasWrong && own.rewritten && !p.restarted && !c.inFlight(fr, p):
		p.edits.broke = append(p.edits.broke, fr)
	case wrong && m.Inherited && m.APIChanged.IsZero() && own.first:
		m.APIChanged = c.wanted.lastTriggered(m)
	case !wrong && (own.rewritten || wasWrong && own.old.causes == 0):
		fr.caughtUp = p.At
		if wasWrong && own.rewritten && !p.restarted {
			p.edits.noteRepair(fr, own.old, p)
		}
	}
	c.frontends.setMismatches(fr, m, shadow.next(p))
	p.edits.noteOther(shadow.old, fr.shadow, shadow.rewritten && fr.unjudged == 0, p)
	c.updateBlocks(fr, !own.first && fr.unjudged == 0, p)

	if !wrong {
		fr.causes = 0
	}
	fr.unjudged, fr.firstUnjudged = 0, time.Time{}
	c.totals.replace(fr, c.countsOf(fr, own.diff))
	c.release(fr)
}

// inFlight reports whether kube-proxy may still be working through a change to
// the frontend's Service. Even one that came to nothing can lead it through
// states that the exporter never derived: it commits its tables one by one, and
// may hear of a Service and its slices in another order.
func (c *Comparison) inFlight(fr *frontend, p *pass) bool {
	changed := fr.changed
	if s := c.wanted.services[fr.owner.Service]; s != nil {
		changed = later(changed, s.changed)
	}
	return changed.After(fr.caughtUp) && p.At.Sub(changed) <= p.StaleAfter
}
