// Package probe turns what the readers know into each family's state, and serves it as /healthz.
package probe

import (
	"context"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"time"

	"proxyhealth_exporter/internal/compare"
	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/kernel/host"
	"proxyhealth_exporter/internal/monitor"
	"proxyhealth_exporter/internal/report"
	"proxyhealth_exporter/internal/service"
	"proxyhealth_exporter/internal/source"
)

const (
	// stuckAfter is how long a report may go unrenewed, beyond stale-after.
	stuckAfter = 10 * time.Second
	// The readers keep the same beat, and take a moment.
	afterReaders = time.Millisecond
	// After a pass the loop rests, so that a burst of changes costs about one comparison.
	minRest, maxRest = 50 * time.Millisecond, 500 * time.Millisecond
	restFactor       = 10
	hostEvery        = 5 * time.Second
	maxTransitions   = 20
)

// Probe compares the kernel with the API, continuously.
type Probe struct {
	o      monitor.Options
	latest source.Latest[*report.Report]

	// These belong to Run.
	families    inet.PerFamily[*family]
	node        *service.Node
	host        hostFacts
	ledger      monitor.Ledger
	transitions []report.Transition
	confirms    sync.WaitGroup
}

// New returns a Probe whose families are unknown until Run has read enough.
func New(o monitor.Options) *Probe {
	p := &Probe{o: o}
	now := time.Now()
	first := &report.Report{Node: o.NodeName, At: now, StaleAfter: o.StaleAfter}
	for _, f := range inet.Families() {
		p.families[f] = newFamily(f, o, now)
		first.Families[f] = p.families[f].Family
	}
	p.latest.Store(first)
	return p
}

// Report returns the latest report. One that has stopped being renewed says unknown.
func (p *Probe) Report() *report.Report {
	r := p.latest.Load()
	if time.Since(r.At) <= r.StaleAfter+stuckAfter {
		return r
	}
	stuck := *r
	for f := range stuck.Families {
		stuck.Families[f].Verdict = unknown("the exporter's comparison has not run for too long")
	}
	return &stuck
}

// Run compares until ctx ends.
func (p *Probe) Run(ctx context.Context) {
	defer p.confirms.Wait()
	timer := time.NewTimer(p.o.Beat)
	defer timer.Stop()
	for {
		start, stages := time.Now(), p.stages()
		p.pass(ctx)
		timer.Reset(source.NextBeat(p.o.Beat) + afterReaders)
		rested := time.Now()
		// A first comparison says nothing of the next one's cost, and the first verdict may be waiting.
		if p.stages() == stages {
			rested = rested.Add(min(max(restFactor*time.Since(start), minRest), maxRest))
		}
		select {
		case <-ctx.Done():
			return
		case <-timer.C:
		case <-p.o.Wake:
			if !source.Sleep(ctx, time.Until(rested)) {
				return
			}
		}
	}
}

func (p *Probe) stages() (stages inet.PerFamily[stage]) {
	for _, f := range p.families {
		stages[f.family] = f.stage
	}
	return stages
}

// hostFacts is what is known of the node's own network.
type hostFacts struct {
	read                              time.Time
	addresses                         []netip.Addr
	unroutable, notForwarding, absent inet.PerFamily[bool]
}

func (p *Probe) readHost(now time.Time, staleAfter time.Duration) {
	if now.Sub(p.host.read) < min(hostEvery, staleAfter/3) {
		return
	}
	p.host.read = now
	if own, _, err := host.Addresses(); err == nil {
		p.host.addresses = own
	} else {
		p.o.Logger.Warn("Can't list the node's addresses", "err", err)
	}
	for _, f := range inet.Families() {
		clusterIP := p.families[f].ClusterIP
		p.host.unroutable[f] = clusterIP.IsValid() && host.Unroutable(clusterIP)
		p.host.notForwarding[f], p.host.absent[f] = host.ForwardingOff(f), host.Disabled(f)
	}
}

func (p *Probe) pass(ctx context.Context) {
	// Confirmations are collected first: what they vouch for is in the drain that follows.
	for _, f := range p.families {
		f.collect()
	}
	o := p.observe()
	p.readHost(o.now, o.staleAfter)
	o.facts = service.Facts{Proxy: o.proxy.Proxy, Node: p.node, Addresses: p.host.addresses}

	r := &report.Report{Node: p.o.NodeName, StaleAfter: o.staleAfter, KubeProxy: o.proxy}
	before := p.latest.Load()
	p.update(o)
	for _, f := range p.families {
		if from := before.Families[f.family].State; f.State != from {
			f.Since = o.now
			p.record(o.now, f, from)
		}
		if f.wantsConfirming(o) {
			p.confirms.Go(f.ask(ctx, p.o))
		}
		r.Families[f.family] = f.Family
	}
	p.decorate(r, o)
	r.At, r.Transitions = time.Now(), p.transitions
	p.latest.Store(r)
}

// update compares both families. The first comparisons, which do all the work, run side by side.
func (p *Probe) update(o observation) {
	var wg sync.WaitGroup
	for _, f := range p.families {
		if f.Provisional {
			wg.Go(func() { f.update(o, p.o.Kernel) })
		} else {
			f.update(o, p.o.Kernel)
		}
	}
	wg.Wait()
}

// observe takes in the API's changes, and returns what both families are judged by.
func (p *Probe) observe() observation {
	o := observation{proxy: p.o.KubeProxy(), staleAfter: p.o.StaleAfter, nodeName: p.o.NodeName, view: compare.NoAPI}
	if config := o.proxy.Proxy.Config; config != nil && !p.o.StaleAfterFixed {
		o.staleAfter = max(o.staleAfter, 2*config.SyncPeriod)
	}
	if p.o.Cluster != nil {
		var changes []service.Change
		changes, o.api = p.o.Cluster.Drain()
		for _, c := range changes {
			// A deleted Node's last form still holds: kube-proxy carries on with it too.
			if c.Node != nil {
				p.node = c.Node
			}
			for _, f := range p.families {
				f.comparison.Apply(c)
			}
		}
		if o.view = compare.Listing; o.api.Synced && p.node != nil {
			o.view = compare.Listed
		}
	}
	o.now = time.Now()
	return o
}

// decorate adds what has no bearing on the states.
func (p *Probe) decorate(r *report.Report, o observation) {
	var nfacct source.Status
	r.NFAcct, nfacct = p.ledger.Update(o.now, r, p.o.Kernel)
	for _, f := range inet.Families() {
		out := &r.Families[f]
		out.Unroutable, out.NotForwarding = p.host.unroutable[f], p.host.notForwarding[f]
		out.Sources = slices.Clone(out.Sources)
		if p.host.absent[f] {
			for i := range out.Sources {
				out.Sources[i].Err = source.ErrAbsent
			}
		}
		add := func(name source.Name, s source.Status) {
			out.Sources = append(out.Sources, report.Source{Name: name, Status: s})
		}
		add(source.KubeProxy, o.proxy.Status)
		if p.o.Cluster != nil {
			add(source.API, o.api.Status)
		}
		if nfacct.Tried && !nfacct.Absent() {
			add(source.NFAcct, nfacct)
		}
		if p.o.Conntrack != nil {
			reading := p.o.Conntrack()
			if add(source.Conntrack, reading.Status); reading.Status.Up() {
				out.Conntrack = &reading.Families[f]
			}
		}
		if p.o.Routes != nil {
			out.Routes = p.families[f].comparison.Routes(p.o.Routes)
		}
	}
}

func (p *Probe) record(now time.Time, f *family, from report.State) {
	t := report.Transition{At: now, Family: f.family, From: from, To: f.State, Message: f.Message}
	p.transitions = append(slices.Clone(p.transitions[max(len(p.transitions)+1-maxTransitions, 0):]), t)

	level := slog.LevelInfo
	if !f.State.Passes() {
		level = slog.LevelWarn
	}
	attrs := []slog.Attr{
		slog.String("ip_family", f.family.String()), slog.String("from", string(from)), slog.String("state", string(f.State)),
		slog.String("backend", string(f.Backend)), slog.String("reason", f.Message),
	}
	if f.Detail != "" {
		attrs = append(attrs, slog.String("detail", f.Detail))
	}
	p.o.Logger.LogAttrs(context.Background(), level, "State changed", attrs...)
}
