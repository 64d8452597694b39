// Package compare keeps one family's two service tables side by side, and the
// age of each difference. It does work in proportion to what changed, reads no
// clock, and is for one goroutine.
package compare

import (
	"net/netip"
	"slices"
	"time"

	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/ruleset"
	"proxyhealth_exporter/internal/service"
	"proxyhealth_exporter/internal/trace"
)

// Input is everything that a comparison needs beside the API's changes.
type Input struct {
	Now time.Time
	// Tables holds every engine's tables, and Changed is when each backend's last changed.
	Tables  []*ruleset.Table
	Changed map[ruleset.Backend]time.Time
	Facts   service.Facts
	// View is what the API's changes so far amount to.
	View View
	// Blind is set when the exporter could not see until now, so that what it finds may be old.
	Blind bool
	// StaleAfter is how long kube-proxy is given to write a change.
	StaleAfter time.Duration
}

// View is how much is known of the API.
type View uint8

// The views.
const (
	// NoAPI leaves the rules to be judged by their structure.
	NoAPI View = iota
	// Listing means that the first lists are not all in.
	Listing
	// Listed means that the wanted table can be derived.
	Listed
)

// Family is the comparison for one IP family.
type Family struct {
	family  inet.Family
	ignored []service.Name
	// onProgrammed is told how long each endpoint change took to reach the kernel.
	onProgrammed func(time.Duration)

	kernel
	view     View
	services map[service.Name]*serviceState
	fronts   map[service.Frontend]*front
	// dirty holds the frontends to judge, remembering those with a history, and wrong those with a mismatch.
	dirty, remembering, wrong map[*front]bool
	waiting                   map[*serviceState]bool
	suspects                  []*Suspect

	summary Summary
	// These count the service ports at each ClusterIP, as programmed and as wanted.
	clusterIPs, wantedIPs map[netip.Addr]int
	// These count frontends.
	wanted, served, forwarded, ownMismatches, blocked int
	// derived is set once the wanted table has been made.
	derived bool
	damage  trace.Fault
	// kubeletsFirewall is set when kube-proxy leaves the chain KUBE-FIREWALL to the kubelet.
	kubeletsFirewall bool
	// wasServed is set while the kernel is known to have served the family, and has not since been seen to stop in good order.
	wasServed bool
	// These say which parts of the summary are out of date.
	resort, reflow bool
}

// New returns a comparison that has seen nothing. onProgrammed may be nil.
func New(family inet.Family, ignored []service.Name, onProgrammed func(time.Duration)) *Family {
	return &Family{
		family: family, ignored: ignored, onProgrammed: onProgrammed,
		kernel:   kernel{installs: map[ruleset.Backend]*install{}},
		services: map[service.Name]*serviceState{}, fronts: map[service.Frontend]*front{},
		dirty: map[*front]bool{}, remembering: map[*front]bool{}, wrong: map[*front]bool{},
		waiting: map[*serviceState]bool{}, clusterIPs: map[netip.Addr]int{}, wantedIPs: map[netip.Addr]int{},
		summary: Summary{Backend: ruleset.BackendNone},
	}
}

// Compare brings the comparison up to date. The summary's contents must not be changed.
func (f *Family) Compare(in Input) Summary {
	first := f.view != in.View || f.primary == ""
	f.view = in.View
	f.kubeletsFirewall = in.Facts.Proxy.Config != nil && in.Facts.Proxy.Config.NoLocalhostNodePorts
	moved := f.follow(in, first)

	pass := pass{Input: in, inherited: first || in.Blind, blameless: first || moved, suspect: f.ongoing(in.Now)}
	for fr := range f.dirty {
		f.judge(fr, &pass)
	}
	if len(f.dirty) > 0 {
		f.dirty = map[*front]bool{}
	}
	f.checkStructure(&pass)
	f.sampleLatency()
	// A state superseded longer ago than this can't keep a mismatch young, however slowly the kernel is polled.
	f.forget(in.Now.Add(-2*in.StaleAfter - 30*time.Second))
	return f.summarise(in.Now)
}

// pass is one call of Compare.
type pass struct {
	Input
	// inherited is set when a new mismatch may be older than it looks, and
	// blameless when it need not come from a change to the rules.
	inherited, blameless bool
	suspect              *Suspect
}

func (f *Family) front(fe service.Frontend) *front {
	fr := f.fronts[fe]
	if fr == nil {
		fr = &front{Frontend: fe}
		f.fronts[fe] = fr
	}
	return fr
}

func (f *Family) touch(fe service.Frontend) { f.dirty[f.front(fe)] = true }

// forget drops the wanted states superseded before a time.
func (f *Family) forget(before time.Time) {
	for fr := range f.remembering {
		if !fr.history[0].until.Before(before) {
			continue
		}
		fr.history = slices.DeleteFunc(fr.history, func(p past) bool { return p.until.Before(before) })
		if len(fr.history) == 0 {
			fr.history = nil
			delete(f.remembering, fr)
			f.release(fr)
		}
	}
}

// release drops a frontend that neither table has any more.
func (f *Family) release(fr *front) {
	if len(fr.wants) > 0 || len(fr.history) > 0 || f.wrong[fr] {
		return
	}
	declared := false
	for _, in := range f.installs {
		in.tracer.Forget(fr.Frontend)
		declared = declared || in.tracer.Peek(fr.Frontend) != nil
	}
	if !declared {
		f.contribute(fr, contribution{})
		delete(f.fronts, fr.Frontend)
	}
}
