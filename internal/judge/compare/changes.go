package compare

import (
	"cmp"
	"slices"
	"time"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kubeproxy"
)

const (
	// maxChanges bounds the history of each family.
	maxChanges = 25
	// maxChains is how many chains a change names.
	maxChains = 3
	// A sync ends up to syncTail after its commit, which the exporter sees up to commitDelay late.
	syncTail, commitDelay = 3 * time.Second, time.Second
)

// Edit is a write to the rules.
type Edit struct {
	// Time is when the exporter saw it.
	Time time.Time
	// Process and PID are as the kernel reports them with an nf_tables commit. They are zero for any other
	// backend, and when several processes wrote at about that time and nothing tells them apart.
	Process string
	PID     uint32
}

// Effect is what a change did to frontends.
type Effect string

// The effects.
const (
	Broke    Effect = "broke"
	Repaired Effect = "repaired"
)

// Change is an edit that broke or repaired frontends.
type Change struct {
	Edit
	// Number rises by one with each change of a family.
	Number    uint64
	Backend   dataplane.Backend
	Effect    Effect
	Frontends int
	// Chains names a few of the chains or sets that were written, and How is what was done to them.
	Chains []string
	How    ruleset.WriteKind
	// More is set when others were written too.
	More bool
	// Lasted is, for a repair, how long the frontends had been wrong.
	Lasted time.Duration
	// InSync is set for a repair that kube-proxy says it ended a sync just after.
	InSync bool
}

// changeLog is the history of the edits that broke or repaired frontends, with who made each.
type changeLog struct {
	kernel *kernel
	// drift holds a break back until it is known that no API change explains it.
	drift *drift

	// changes is oldest first. It is replaced, never changed.
	changes []Change
	// lastCommit is the newest that an earlier pass has seen.
	lastCommit uint64
	// lastWriter is the process that last wrote to this family's tables.
	lastWriter uint32
}

func (l *changeLog) record(changes ...Change) {
	for _, c := range changes {
		if n := len(l.changes); n > 0 {
			c.Number = l.changes[n-1].Number
		}
		c.Number++
		l.changes = append(slices.Clone(l.changes[max(len(l.changes)+1-maxChanges, 0):]), c)
	}
}

// edits is what one pass found the writes since the last one to have done.
type edits struct {
	broke, repaired    []*frontend
	blocked, unblocked []*frontend
	// caused holds the new mismatches of leftovers and health ports, and mended counts those that ended.
	caused []*Mismatch
	mended int
	// wrongSince is the start of the oldest thing that was repaired, and rules holds some that were to blame.
	wrongSince time.Time
	rules      []ruleset.RuleRef

	structureBroken, structureRepaired bool
}

// noteRepair passes over the usual end of a young mismatch, which is kube-proxy writing a change.
// It also passes over rules that were missing from the start, as they are until kube-proxy's first sync.
func (e *edits) noteRepair(fr *frontend, old *Mismatch, p *pass) {
	neverWritten := old.Inherited && old.Reason == service.MissingService
	if old.ChangedBy != nil || old.Overdue(p.last.rulesAsOf, p.StaleAfter) && !neverWritten {
		e.repaired = append(e.repaired, fr)
		e.ended(old.Since, old.ForeignRule)
	}
}

// noteOther takes in a mismatch that is not about a frontend's own rules, and so is no drift.
// old or m may be nil. byEdit is set when only a write to the rules can explain a difference between them.
func (e *edits) noteOther(old, m *Mismatch, byEdit bool, p *pass) {
	switch {
	case !byEdit || p.restarted:
	case old == nil && m != nil:
		e.caused = append(e.caused, m)
	case old != nil && m == nil && old.ChangedBy != nil:
		e.mended++
		e.ended(old.Since, ruleset.RuleRef{})
	}
}

func (e *edits) ended(since time.Time, rule ruleset.RuleRef) {
	e.wrongSince = earlier(cmp.Or(e.wrongSince, since), since)
	if rule.Chain != "" && len(e.rules) < maxChains {
		e.rules = append(e.rules, rule)
	}
}

// recordEdits names the commits behind what this pass found, and adds them to the history.
// served counts the frontends that the kernel serves now.
func (l *changeLog) recordEdits(p *pass, served int) {
	e, d := &p.edits, l.drift
	commits := l.newCommits(p)
	defer l.noteSync(p.KubeProxy.Families[l.kernel.family])
	if len(e.repaired) > 0 || e.structureRepaired {
		change := l.changeOf(Repaired, max(len(e.repaired), served-p.last.served), e.rules, commits, p)
		// The repair of an event that is still in doubt shares its fate.
		i := slices.IndexFunc(d.events, func(event *driftEvent) bool {
			return event.confirmed || slices.ContainsFunc(e.repaired, func(fr *frontend) bool { return event.frontends[fr] })
		})
		if i >= 0 {
			last := d.events[len(d.events)-1]
			last.changes = appendChange(last.changes, change)
		} else {
			l.record(change)
		}
	}
	if len(e.broke) > 0 || e.structureBroken {
		change := l.changeOf(Broke, max(len(e.broke), p.last.served-served), l.blame(e.broke), commits, p)
		event := d.current(p.At)
		event.confirmed = event.confirmed || e.structureBroken || p.view == NoAPI
		event.changes = appendChange(event.changes, change)
		for _, fr := range e.broke {
			event.frontends[fr], fr.mismatch.ChangedBy = true, &change // this pass made the mismatch
		}
	}
	if n := len(e.unblocked) + e.mended; n > 0 {
		l.record(l.changeOf(Repaired, n, e.rules, commits, p))
	}
	if len(e.caused) > 0 {
		change := l.changeOf(Broke, len(e.caused), nil, commits, p)
		l.record(change)
		for _, m := range e.caused {
			m.ChangedBy = &change // this pass made the mismatch
		}
	}
	if len(e.blocked) > 0 {
		l.recordBlocking(commits, p)
	}
}

// recordBlocking adds to the history the edit that made the firewall stop some frontends.
func (l *changeLog) recordBlocking(commits []ruleset.Commit, p *pass) {
	blocked := p.edits.blocked
	change := l.changeOf(Broke, len(blocked), []ruleset.RuleRef{firewalled(blocked[0].blocks).Rule}, commits, p)
	l.record(change)
	for _, fr := range blocked {
		for i := range fr.blocks {
			if fr.blocks[i].Cause == service.CauseFirewall {
				fr.blocks[i].changedBy = &change
			}
		}
	}
}

// noteSync marks the last repair as kube-proxy's, if a sync of this family ended just after it and wrote nothing else.
// The kernel can't tell: it names the child process, such as nft, that kube-proxy writes through.
func (l *changeLog) noteSync(signals *kubeproxy.Signals) {
	n := len(l.changes)
	if signals == nil || n == 0 {
		return
	}
	last := l.changes[n-1]
	after := signals.LastSynced.Sub(last.Time)
	wroteLast := last.PID != 0 && last.PID == l.lastWriter
	if last.Effect == Repaired && !last.InSync && wroteLast && -commitDelay < after && after < syncTail {
		l.changes = slices.Clone(l.changes)
		l.changes[n-1].InSync = true
	}
}

// appendChange joins the commits of one process, since iptables makes one for each table.
func appendChange(changes []Change, c Change) []Change {
	if n := len(changes); n > 0 && (n == maxChanges || changes[n-1].Effect == c.Effect && changes[n-1].PID == c.PID) {
		changes[n-1].Frontends += c.Frontends
		return changes
	}
	return append(changes, c)
}

// blame returns the rules at which a few wrong frontends' traffic goes astray.
func (l *changeLog) blame(wrong []*frontend) (rules []ruleset.RuleRef) {
	for _, fr := range wrong[:min(len(wrong), maxChains)] {
		if m := fr.mismatch; m.ForeignRule.Chain != "" {
			rules = append(rules, m.ForeignRule)
		} else {
			rules = append(rules, l.kernel.inUse().tracer.LastRules(fr.Frontend, m.Origin)...)
		}
	}
	return rules
}

// newCommits returns those since the last pass that wrote to this family's tables.
func (l *changeLog) newCommits(p *pass) (commits []ruleset.Commit) {
	for _, reader := range p.Rules[l.kernel.family] {
		for _, commit := range reader.Commits {
			if commit.Number <= l.lastCommit {
				continue
			}
			l.lastCommit = commit.Number
			otherFamily := func(w ruleset.Write) bool { return !w.Table.Serves(l.kernel.family) }
			if commit.Writes = slices.DeleteFunc(slices.Clone(commit.Writes), otherFamily); len(commit.Writes) > 0 {
				commits, l.lastWriter = append(commits, commit), commit.PID
			}
		}
	}
	return commits
}

// changeOf describes a change. rules are those that it is thought to concern.
func (l *changeLog) changeOf(effect Effect, n int, rules []ruleset.RuleRef, commits []ruleset.Commit, p *pass) Change {
	change := Change{Edit: Edit{Time: p.At}, Backend: l.kernel.primary, Effect: effect, Frontends: n}
	concerns := func(w ruleset.Write) bool {
		return slices.ContainsFunc(rules, func(r ruleset.RuleRef) bool { return r.Table == w.Table && r.Chain == w.Name })
	}
	if writes, commit, ok := l.oneWriter(commits, concerns, effect, p); ok {
		change.Edit, change.How = Edit{Time: commit.Time, Process: commit.Process, PID: commit.PID}, writes[0].Kind
		change.Backend = dataplane.ToolAmong(slices.Concat(l.kernel.tables, p.last.tables), writes[0].Table)
		for _, w := range writes {
			if change.addChain(w.Name); w.Kind != change.How && slices.Contains(change.Chains, w.Name) {
				change.How = ruleset.Changed
			}
		}
	} else {
		for _, r := range rules {
			if !ruleset.SameRules(rulesOf(p.last.tables, r), rulesOf(l.kernel.tables, r)) {
				change.addChain(r.Chain)
			}
		}
	}
	if effect == Repaired && !p.edits.wrongSince.IsZero() {
		change.Lasted = p.At.Sub(p.edits.wrongSince)
	}
	return change
}

// rulesOf returns the rules of the chain that a reference is to, in some tables.
func rulesOf(tables []*ruleset.Table, ref ruleset.RuleRef) []ruleset.Rule {
	if table := findTable(tables, ref.Table); table != nil && table.Chains.Get(ref.Chain) != nil {
		return table.Chains.Get(ref.Chain).Rules
	}
	return nil
}

func (c *Change) addChain(name string) {
	switch {
	case name == "" || slices.Contains(c.Chains, name):
	case len(c.Chains) < maxChains:
		c.Chains = append(c.Chains, name)
	default:
		c.More = true
	}
}

// oneWriter finds the one process that can have made a change, and its writes, the most telling first.
// Where several wrote since the last pass, it narrows them down by what they wrote, and may fail.
func (l *changeLog) oneWriter(commits []ruleset.Commit, concerns func(ruleset.Write) bool, effect Effect, p *pass) (
	writes []ruleset.Write, last ruleset.Commit, ok bool,
) {
	// A change in a backend that names no writer could be the cause instead.
	for _, reader := range p.Rules[l.kernel.family] {
		if len(reader.Commits) == 0 && len(reader.Tables) > 0 && !reader.Changed.Before(p.last.at) {
			return nil, last, false
		}
	}
	if slices.ContainsFunc(commits, func(commit ruleset.Commit) bool { return commit.PID == 0 }) {
		return nil, last, false
	}
	wipes := func(w ruleset.Write) bool {
		removes := w.Kind == ruleset.Emptied || w.Kind == ruleset.Deleted
		return effect == Broke && removes && dataplane.RoleOf(w.Table, w.Name) != dataplane.PerService
	}
	for _, test := range []func(ruleset.Write) bool{func(ruleset.Write) bool { return true }, concerns, wipes} {
		var pids []uint32
		writes = nil
		for _, commit := range commits {
			if slices.ContainsFunc(commit.Writes, test) {
				pids, writes, last = append(pids, commit.PID), append(writes, commit.Writes...), commit
			}
		}
		if len(slices.Compact(pids)) == 1 {
			others := slices.DeleteFunc(slices.Clone(writes), concerns)
			writes = append(slices.DeleteFunc(writes, func(w ruleset.Write) bool { return !concerns(w) }), others...)
			return writes, last, true
		}
	}
	return nil, last, false
}
