package compare

import (
	"net/netip"
	"slices"
	"time"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/network"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/node/snapshot"
)

// Input is everything that a comparison needs beside the API's changes.
type Input struct {
	*snapshot.Snapshot
	// StaleAfter is how long kube-proxy is given to write a change.
	StaleAfter time.Duration
	// These are set when the exporter could not see the rules, or the API, until now, so that what it finds may be old.
	RulesFailed, ViewFailed bool
	// Confirmed, if not nil, says that the view of one Service has been shown to be current.
	Confirmed *Confirmation
	// Unhurried lifts the limit on the work of looking for blocks, for a command that wants a whole answer at once.
	Unhurried bool
	// Done, if not nil, ends all tracing when it is closed. The summary is then of no use.
	Done <-chan struct{}
}

// Confirmation says that the view held all that the API knew of a Service at a time.
type Confirmation struct {
	Service service.Name
	At      time.Time
}

// View is how much is known of the API.
type View uint8

// The views.
const (
	// NoAPI leaves the rules to be judged by their structure.
	NoAPI View = iota
	// Listing means that the first lists are not all in, or lack this Node.
	Listing
	// Listed means that what is wanted can be derived.
	Listed
)

// ViewOf returns how much a snapshot knows of the API.
func ViewOf(api snapshot.API) View {
	switch {
	case !api.Given:
		return NoAPI
	case !api.Synced || api.Node == nil:
		return Listing
	}
	return Listed
}

// Comparison is the comparison for one IP family. It runs its parts in order, and each owns its state.
type Comparison struct {
	family  inet.Family
	ignored []service.Name

	// frontends is where the two sides meet. kernel and wanted mark those that they change, and examiner judges them.
	frontends *frontends
	kernel    *kernel
	wanted    *wanted
	examiner  examiner

	structure structure
	ports     *healthPorts
	drift     *drift
	changes   changeLog

	last    lastPass
	summary Summary
}

// lastPass is what the previous call of Compare knew.
type lastPass struct {
	view View
	// rulesAsOf is how far the kernel had been read, and seenUntil how far both it and the API had.
	rulesAsOf, seenUntil time.Time
	apiBehind            bool
	at                   time.Time
	// rulesFailedAt is the time of the latest pass that came after a failure to read the rules.
	rulesFailedAt time.Time
	// served counts the frontends that the kernel served.
	served int
	host   *network.Host
	tables []*ruleset.Table
}

// pass is one call of Compare.
type pass struct {
	Input
	view    View
	last    lastPass
	ignored []service.Name
	// site is the kernel's. It is settled before any frontend is judged.
	site *service.Site
	// rulesMoved is set when some program's tables differ from the last pass's.
	rulesMoved bool
	// inherited is set when a new mismatch may be older than it looks.
	inherited bool
	// restarted is set when the terms of the comparison changed, such as the
	// backend in use, so that a new mismatch need not come from a change to the rules.
	restarted bool
	edits     edits
}

// New returns a comparison that has seen nothing.
func New(family inet.Family, ignored []service.Name) *Comparison {
	c := &Comparison{
		family: family, ignored: ignored,
		frontends: newFrontends(), ports: &healthPorts{family: family}, drift: &drift{},
	}
	c.kernel = &kernel{family: family, frontends: c.frontends, installs: map[dataplane.Backend]*install{}}
	c.wanted = &wanted{
		family: family, frontends: c.frontends, kernel: c.kernel, ports: c.ports, drift: c.drift,
		services: map[service.Name]*serviceState{}, clusterIPs: map[netip.Addr]int{},
	}
	c.examiner = examiner{frontends: c.frontends, kernel: c.kernel, wanted: c.wanted, drift: c.drift}
	c.changes = changeLog{kernel: c.kernel, drift: c.drift}
	return c
}

// CatchUp takes in the API's changes since the last call, which comes before each call of Compare.
// Every state given must come from one log, and none may be older than the last.
func (c *Comparison) CatchUp(now service.Cluster) { c.wanted.catchUp(now) }

// Compare brings the comparison up to date. The summary's contents must not be changed.
func (c *Comparison) Compare(in Input) Summary {
	p := &pass{Input: in, view: ViewOf(in.API), last: c.last, ignored: c.ignored, site: &c.kernel.site}
	first := p.view != c.last.view || c.kernel.primary == ""
	p.inherited = first || in.RulesFailed || in.ViewFailed
	p.restarted = c.follow(p, first) || first

	c.examiner.judgeChanged(p)
	c.frontends.endAgreements(p)
	c.structure.check(p, c.kernel.inUse(), &c.frontends.totals)
	c.ports.check(p, c.kernel.inUse().tracer, c.frontends)
	c.changes.recordEdits(p, c.frontends.totals.served)
	c.changes.record(c.drift.settle(p)...)
	// A state superseded longer ago than this can't keep a mismatch young, however slowly the kernel is polled.
	c.wanted.forget(in.At.Add(-2*in.StaleAfter - 30*time.Second))
	c.summarise(p)

	c.last = lastPass{
		view: p.view, at: in.At, host: in.Host, tables: c.kernel.tables, served: c.frontends.totals.served,
		rulesAsOf: c.summary.AsOf, seenUntil: c.summary.AsOf, rulesFailedAt: c.last.rulesFailedAt,
	}
	if in.RulesFailed {
		c.last.rulesFailedAt = in.At
	}
	if behind := in.API.BehindSince; !behind.IsZero() {
		c.last.apiBehind, c.last.seenUntil = true, earlier(behind, c.summary.AsOf)
	}
	return c.summary
}

// follow takes in the kernel's tables and the site. It reports whether the backend in use, or the site, changed.
func (c *Comparison) follow(p *pass, first bool) (restarted bool) {
	all := findBackends(c.family, p.Tables(c.family))
	choose := c.kernel.update(p, all) || first
	restarted = c.followSite(p, all)
	if first && !restarted {
		c.wanted.deriveAll(p, nil)
	}
	// The choice depends on what is wanted, and the site on the choice.
	if choose && c.kernel.chooseBackend(p, all) {
		c.drift.events, restarted = nil, true
		c.followSite(p, all)
		c.frontends.touchAll()
	}
	c.kernel.noteGeneration()
	c.kernel.checkBlocks(p)
	return restarted
}

// followSite starts both sides afresh if the site has changed, and reports whether it has.
func (c *Comparison) followSite(p *pass, all found) bool {
	old := c.kernel.sharedSite
	changed := c.kernel.updateSite(p, all)
	if changed {
		c.wanted.deriveAll(p, old)
	}
	return changed
}

// exempt reports whether a frontend is not to be judged.
func (p *pass) exempt(fr *frontend) bool {
	return slices.Contains(p.ignored, fr.owner.Service) || len(fr.wants) == 0 && p.site.Excludes(fr.Addr)
}

func earlier(a, b time.Time) time.Time {
	if b.Before(a) {
		return b
	}
	return a
}

func later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}
