// Package probe is the exporter's main loop. It serves its latest result as /healthz.
//
// Whenever a reader has news, and on a steady beat otherwise, the loop takes a snapshot of the node, has it judged, and
// publishes a report. The verdict does no I/O, so the loop also carries out what that asks for, such as confirming that
// the view of the API is current.
//
// Requests only read the latest report, and never wait for the loop. If the loop hangs, that report turns unknown.
package probe

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/verdict"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/snapshot"
	"proxyhealth_exporter/internal/read/kernel/conntrack"
	"proxyhealth_exporter/internal/read/kubeproxy"
	"proxyhealth_exporter/internal/read/source"
	"proxyhealth_exporter/internal/show/report"
	"proxyhealth_exporter/internal/show/ruletext"
)

const (
	// haltedAfter is how long a report may go unrenewed, beyond stale-after.
	haltedAfter = 10 * time.Second
	// The readers keep the same beat, and take a moment.
	afterReaders = time.Millisecond
	// After a pass the loop rests, so that a burst of changes costs about one comparison.
	minRest, maxRest = 50 * time.Millisecond, 500 * time.Millisecond
	restFactor       = 10
	// However costly passes are, this many fit into stale-after.
	leastPasses = 20
)

// node is what the probe needs of internal/read/live's Node.
type node interface {
	Snapshot() *snapshot.Snapshot
	Wake() source.Bell
	Beat() time.Duration
	Confirm(context.Context, service.Name) error
	AskHealthPorts(ports kubeproxy.HealthPorts, now bool)
	Conntrack() *conntrack.Reading
	NFAcct(*snapshot.Snapshot) ([]report.Accounted, source.Status)
	Text(context.Context) (_ ruletext.Source, done func())
}

// Options is a probe's node and settings. It is for this program's own wiring.
type Options struct {
	Node     node
	NodeName string
	Settings verdict.Settings
	// FailOn is what /healthz fails for, unless a request says otherwise.
	FailOn report.FailOn
	Logger *slog.Logger
	// OnProgrammed, if set, is told how long each endpoint change took to reach the kernel.
	OnProgrammed func(inet.Family, time.Duration)
	// Inspect, if set, may add to each report before it is published.
	Inspect func(*report.Report, *verdict.Judge)
}

// Probe compares the kernel with the API, continuously.
type Probe struct {
	o      Options
	latest source.Latest[*report.Report]

	// These belong to Run.
	judge    *verdict.Judge
	answers  chan verdict.Answer
	confirms sync.WaitGroup
	log      logbook
	words    ruleWords
}

// New returns a Probe whose families are unknown until Run has read enough.
func New(o Options) *Probe {
	p := &Probe{
		o: o, judge: verdict.NewJudge(o.Settings), log: logbook{logger: o.Logger},
		answers: make(chan verdict.Answer, len(inet.PerFamily[int]{})),
	}
	first := &report.Report{Node: o.NodeName, At: time.Now(), StaleAfter: o.Settings.StaleAfter}
	for _, f := range inet.Families() {
		first.Families[f] = report.Family{Family: verdict.Unjudged(), IPFamily: f, Since: first.At}
	}
	p.latest.Store(first)
	return p
}

// Report returns the latest report. One that has stopped being renewed says unknown.
func (p *Probe) Report() *report.Report {
	r := p.latest.Load()
	if time.Since(r.At) <= r.StaleAfter+min(haltedAfter, max(r.StaleAfter, p.o.Settings.MinReadAge)) {
		return r
	}
	halted := *r
	for f := range halted.Families {
		halted.Families[f].Verdict = verdict.Verdict{Ground: verdict.Halted, Provisional: r.Families[f].Provisional}
	}
	return &halted
}

// Run compares until ctx ends.
func (p *Probe) Run(ctx context.Context) {
	defer p.confirms.Wait()
	beat := p.o.Node.Beat()
	timer := time.NewTimer(beat)
	defer timer.Stop()
	var cpu budget
	for {
		var first bool
		start := time.Now()
		cost := source.CPUTime(func() { first = p.pass(ctx) })
		timer.Reset(source.NextBeat(beat) + afterReaders)
		rested := time.Now()
		// A first comparison says nothing of the next one's cost, and the first verdict may be waiting.
		if !first {
			usual := min(max(restFactor*time.Since(start), minRest), maxRest)
			rested = rested.Add(max(usual, cpu.restAfter(start, cost, p.latest.Load().StaleAfter/leastPasses)))
		}
		select {
		case <-ctx.Done():
			return
		case <-timer.C:
		case <-p.o.Node.Wake():
			if !source.Sleep(ctx, time.Until(rested)) {
				return
			}
		}
	}
}

// pass judges one snapshot, and reports whether that took a first comparison.
func (p *Probe) pass(ctx context.Context) (first bool) {
	// Answers are collected first, so that all that they confirm is in the snapshot.
	var answers []verdict.Answer
	for len(p.answers) > 0 {
		answers = append(answers, <-p.answers)
	}
	s := p.o.Node.Snapshot()
	result := p.judge.Next(s, answers)
	if ctx.Err() != nil { // the tracing may have been cut short
		return false
	}
	p.carryOut(ctx, result)

	r := report.New(s, result)
	r.BlocksPass = !p.o.FailOn.Blocked
	p.addCounters(r, s)
	r.RuleText = p.words.of(ctx, p.o.Node, r.Rules())
	if p.o.Inspect != nil {
		p.o.Inspect(r, p.judge)
	}
	p.log.record(p.latest.Load(), r, result.StaleAfterCapped)
	p.latest.Store(r)
	return result.First
}

// carryOut starts the reads that a result asks for, and passes on its measurements.
func (p *Probe) carryOut(ctx context.Context, result verdict.Result) {
	for _, request := range result.Requests {
		p.confirms.Go(func() {
			p.answers <- verdict.Answer{Request: request, Err: p.o.Node.Confirm(ctx, request.Service)}
			p.o.Node.Wake().Ring()
		})
	}
	v4, v6 := &result.Families[inet.IPv4], &result.Families[inet.IPv6]
	ports := kubeproxy.HealthPorts{
		All: slices.Concat(v4.HealthAddrs, v6.HealthAddrs), Urgent: slices.Concat(v4.UrgentAddrs, v6.UrgentAddrs),
	}
	p.o.Node.AskHealthPorts(ports, v4.Unanswered+v6.Unanswered > 0)
	for _, f := range inet.Families() {
		for _, took := range result.Families[f].Programmed {
			if p.o.OnProgrammed != nil {
				p.o.OnProgrammed(f, took)
			}
		}
	}
}

// addCounters adds what has no bearing on the states.
func (p *Probe) addCounters(r *report.Report, s *snapshot.Snapshot) {
	// Only iptables mode has nfacct objects, and asking for them can load a module.
	if r.Families[inet.IPv4].Backend.IPTables() || r.Families[inet.IPv6].Backend.IPTables() {
		var status source.Status
		if r.NFAcct, status = p.o.Node.NFAcct(s); status.Tried && !status.Absent() {
			r.AddSource(source.NFAcct, status)
		}
	}
	if reading := p.o.Node.Conntrack(); reading != nil {
		r.AddConntrack(*reading)
	}
}
