package probe

import (
	"fmt"
	"log/slog"
	"time"

	"proxyhealth_exporter/internal/cluster"
	"proxyhealth_exporter/internal/compare"
	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/kubeproxy"
	"proxyhealth_exporter/internal/monitor"
	"proxyhealth_exporter/internal/report"
	"proxyhealth_exporter/internal/ruleset"
	"proxyhealth_exporter/internal/service"
	"proxyhealth_exporter/internal/source"
)

// observation is what one pass knows beside the kernel's rules.
type observation struct {
	now        time.Time
	staleAfter time.Duration
	nodeName   string
	facts      service.Facts
	proxy      kubeproxy.Reading
	view       compare.View
	api        cluster.View
}

// stage is how far a family's start-up has come. It only rises.
type stage uint8

const (
	untraced stage = iota
	traced
	comparedWithAPI
)

// family is one family's comparison and state.
type family struct {
	report.Family
	family     inet.Family
	logger     *slog.Logger
	comparison *compare.Family
	confirmation
	signals signals
	stage   stage
	// blind is set when the last pass could not see the kernel or the API.
	blind bool
	// failing holds the kernel sources whose failure has been logged.
	failing map[source.Name]bool
}

func newFamily(f inet.Family, o monitor.Options, now time.Time) *family {
	programmed := func(took time.Duration) {
		if o.OnProgrammed != nil {
			o.OnProgrammed(f, took)
		}
	}
	return &family{
		Family: report.Family{Summary: compare.Summary{Backend: ruleset.BackendNone}, Verdict: starting("starting"), Since: now},
		family: f, logger: o.Logger, comparison: compare.New(f, o.Ignored, programmed), failing: map[source.Name]bool{},
		confirmation: confirmation{results: make(chan error, 1)}, stage: untraced,
	}
}

// reading is the kernel, as all its readers have it for one family.
type reading struct {
	tables  []*ruleset.Table
	changed map[ruleset.Backend]time.Time
	asOf    map[ruleset.Backend]time.Time
	written map[ruleset.Backend]map[ruleset.TableID]uint64
	// oldest is the earliest of asOf.
	oldest time.Time
	// unread is set until every reader has answered once.
	unread bool
	// problem is set when some reader's answer is missing or too old. Any of them can hide rules that take traffic.
	problem *report.Verdict
}

func (f *family) read(o observation, readers []monitor.Reader) reading {
	r := reading{
		changed: map[ruleset.Backend]time.Time{}, asOf: map[ruleset.Backend]time.Time{},
		written: map[ruleset.Backend]map[ruleset.TableID]uint64{}, oldest: o.now,
	}
	f.Sources = make([]report.Source, 0, len(readers))
	for _, reader := range readers {
		s := reader.Snapshot(f.family)
		f.logFailure(reader.Name, s.Status)
		if reader.Name != source.IPVS || s.Status.Tried && !s.Status.Absent() {
			f.Sources = append(f.Sources, report.Source{Name: reader.Name, Status: s.Status})
		}
		if s.Status.Absent() {
			continue
		}
		r.tables = append(r.tables, s.Tables...)
		for _, b := range reader.Backends {
			r.changed[b], r.asOf[b], r.written[b] = s.Changed, s.Status.AsOf, s.Written
		}
		if s.Status.AsOf.Before(r.oldest) {
			r.oldest = s.Status.AsOf
		}
		r.unread = r.unread || s.Status.AsOf.IsZero()

		var v report.Verdict
		switch age := o.now.Sub(s.Status.AsOf); {
		case s.Status.Err != nil && age > o.staleAfter:
			v = unknown(fmt.Sprintf("can't read %s: %v", reader.Name, s.Status.Err))
		case s.Status.AsOf.IsZero():
			v = starting("reading the rules for the first time")
		case age > o.staleAfter+reader.LongestGap:
			v = unknown(fmt.Sprintf("no complete read of %s for too long", reader.Name))
		default:
			continue
		}
		if r.problem == nil || r.problem.Provisional {
			r.problem = &v
		}
	}
	return r
}

func (f *family) logFailure(name source.Name, s source.Status) {
	failing := s.Err != nil && !s.Absent()
	switch {
	case failing && !f.failing[name]:
		f.logger.Error("Can't read the rules", "ip_family", f.family.String(), "source", name, "err", s.Err)
	case !failing && f.failing[name]:
		f.logger.Info("Reading the rules again", "ip_family", f.family.String(), "source", name)
	}
	f.failing[name] = failing
}

func (f *family) update(o observation, readers []monitor.Reader) {
	r := f.read(o, readers)
	// kube-proxy's version and settings decide what is wanted, so its first answer is worth a short wait.
	if r.unread || !o.proxy.Status.Tried {
		if f.Verdict = starting("waiting for kube-proxy's first answer"); r.problem != nil {
			f.Verdict = *r.problem
		}
		return
	}
	f.Summary = f.comparison.Compare(compare.Input{
		Now: o.now, Tables: r.tables, Changed: r.changed, Facts: o.facts, View: o.view,
		Blind: f.blind, StaleAfter: o.staleAfter,
	})
	if f.stage = max(f.stage, traced); o.view == compare.Listed {
		f.stage = comparedWithAPI
	}
	f.AsOf, f.Written = r.oldest, nil
	if asOf, ok := r.asOf[f.Backend]; ok {
		f.AsOf = asOf
	}
	if len(f.Tables) > 0 {
		f.Written = r.written[f.Tables[0].ID.Backend()]
	}
	f.settle(o)
	f.signals.update(o, f.family, len(f.Mismatches) == 0 && o.view == compare.Listed)
	f.SyncsFailing = f.signals.failedLately

	f.Verdict, f.blind = f.decide(o, r.problem)
	f.Evidence = f.evidence(o, r.problem != nil)
	f.Lag = max(f.Lag, f.lag())
	f.advanceSynced(o, r.problem != nil)
}

func (f *family) lag() (lag time.Duration) {
	if len(f.Mismatches) > 0 {
		lag = f.Age(f.Mismatches[0].Since)
	}
	if f.Fault != nil {
		lag = max(lag, f.Age(f.Fault.Since))
	}
	return lag
}

func (f *family) evidence(o observation, unreadable bool) []report.Evidence {
	var evidence []report.Evidence
	if o.view == compare.Listed && !o.behind() {
		evidence = append(evidence, report.FromAPI)
	}
	if !unreadable {
		evidence = append(evidence, report.FromStructure)
	}
	if o.view == compare.NoAPI && f.signals.fresh(o) {
		evidence = append(evidence, report.FromKubeProxy)
	}
	return evidence
}

// advanceSynced moves up the time until which every queued change is known to be in the kernel.
func (f *family) advanceSynced(o observation, unreadable bool) {
	if o.view != compare.Listed || !o.api.BehindSince.IsZero() || unreadable || f.Obstacle != "" {
		return
	}
	synced := f.AsOf
	switch {
	case len(f.Mismatches) == 0 && f.Queued.After(synced):
		synced = f.Queued
	case len(f.Mismatches) == 0:
	case f.Mismatches[0].Inherited:
		return
	default:
		synced = f.Mismatches[0].Since.Add(-time.Millisecond)
	}
	if synced.After(f.Synced) {
		f.Synced = synced
	}
}
