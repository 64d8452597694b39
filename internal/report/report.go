// Package report is the exporter's verdict at one moment. Metrics, /healthz,
// /status and check are all views of a Report, so none of them reads the kernel.
package report

import (
	"net/netip"
	"slices"
	"time"

	"proxyhealth_exporter/internal/compare"
	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/kernel/conntrack"
	"proxyhealth_exporter/internal/kubeproxy"
	"proxyhealth_exporter/internal/ruleset"
	"proxyhealth_exporter/internal/service"
	"proxyhealth_exporter/internal/source"
)

// State is a family's health.
type State string

// The states.
const (
	Healthy State = "healthy"
	Stale   State = "stale"
	Unused  State = "unused"
	Unknown State = "unknown"
)

// States returns every state.
func States() []State { return []State{Healthy, Stale, Unused, Unknown} }

// Passes reports whether /healthz passes in this state.
func (s State) Passes() bool { return s == Healthy || s == Unused }

// Evidence is something that a verdict rests on.
type Evidence string

// The kinds of evidence.
const (
	FromAPI       Evidence = "api"
	FromStructure Evidence = "structure"
	FromKubeProxy Evidence = "kube_proxy"
)

// SyncOverdue is the reason for a stale family when, with no API, only kube-proxy's own signals show it.
const SyncOverdue service.Reason = "sync_overdue"

// Warning is a condition that never fails health.
type Warning string

// The warnings.
const (
	TopologyIgnored Warning = "topology_ignored"
	LeftoverRules   Warning = "leftover_rules"
	NoRoute         Warning = "no_route"
	ForwardingOff   Warning = "forwarding_off"
	StaleUDPFlows   Warning = "stale_udp_flows"
)

// Warnings returns every warning.
func Warnings() []Warning {
	return []Warning{TopologyIgnored, LeftoverRules, NoRoute, ForwardingOff, StaleUDPFlows}
}

// Report is immutable once published.
type Report struct {
	Node       string
	At         time.Time
	StaleAfter time.Duration
	Families   inet.PerFamily[Family]
	KubeProxy  kubeproxy.Reading
	NFAcct     []Accounted
	// Transitions holds the latest changes of state, oldest first.
	Transitions []Transition
	// Offline is set for a report on files, in which nothing has an age.
	Offline bool
	// Notes qualify the whole report.
	Notes []string
}

// Family is the report on one family.
type Family struct {
	compare.Summary
	Verdict
	// Since is when the family entered its state.
	Since time.Time
	// AsOf is the time up to which the kernel has been read. Ages are counted to it.
	AsOf time.Time
	// Synced is a time such that every change queued until then is in the kernel, or zero.
	Synced   time.Time
	Evidence []Evidence
	Sources  []Source
	// Written counts the rules that kube-proxy has written, by table.
	Written map[ruleset.TableID]uint64
	// Conntrack is nil when the table is not read.
	Conntrack                 *conntrack.Counts
	Unroutable, NotForwarding bool
	// SyncsFailing is set when kube-proxy has counted a failed sync, that may be this family's, since it was last in step.
	SyncsFailing bool
	// Omitted is set, offline, for a family that the files say nothing about.
	Omitted bool
	// Routes is filled only on request.
	Routes []compare.Route
}

// Verdict is a state and its grounds.
type Verdict struct {
	State State
	// Reasons is empty unless the state is stale.
	Reasons []service.Reason
	// Message names no Service, since /healthz is open to the network. Detail may.
	Message, Detail string
	// Lag is the age of the oldest thing that is wrong.
	Lag time.Duration
	// Provisional is set while waiting will settle the state.
	Provisional bool
}

// Source is how one reader is doing.
type Source struct {
	Name source.Name
	source.Status
}

// Accounted is a share of an nfacct object. Family may be "unknown".
type Accounted struct {
	Object, Family string
	ruleset.Count
}

// Transition is a change of state.
type Transition struct {
	At      time.Time
	Family  inet.Family
	From    State
	To      State
	Message string
}

// Healthy reports whether both families pass.
func (r *Report) Healthy() bool {
	return !slices.ContainsFunc(r.Families[:], func(f Family) bool { return !f.Omitted && !f.State.Passes() })
}

// Age returns how long the kernel has been seen to hold something that began at since.
func (f *Family) Age(since time.Time) time.Duration { return max(f.AsOf.Sub(since), 0) }

// Overdue returns the mismatches older than a limit, oldest first.
func (f *Family) Overdue(limit time.Duration) []*compare.Mismatch {
	n, _ := slices.BinarySearchFunc(f.Mismatches, limit, func(m *compare.Mismatch, limit time.Duration) int {
		if f.Age(m.Since) > limit {
			return -1
		}
		return 1
	})
	return f.Mismatches[:n]
}

// Warning returns how many things a warning applies to.
func (f *Family) Warning(w Warning) int {
	count := func(is bool) int {
		if is {
			return 1
		}
		return 0
	}
	switch w {
	case TopologyIgnored:
		return f.HintsIgnored
	case LeftoverRules:
		harmless := 0
		for _, b := range f.Leftovers {
			harmless += count(!slices.ContainsFunc(f.Mismatches, func(m *compare.Mismatch) bool { return m.Leftover == b }))
		}
		return harmless
	case NoRoute:
		return count(f.Unroutable && f.Used)
	case ForwardingOff:
		return count(f.NotForwarding && f.Used)
	case StaleUDPFlows:
		if f.Conntrack != nil {
			return f.Conntrack.StaleUDP
		}
	}
	return 0
}

// StaleFlow reports whether a UDP flow to a Service is pinned to something that
// is not one of its endpoints, or bypasses DNAT although there are some.
func (r *Report) StaleFlow(dst, replySrc netip.AddrPort) bool {
	return r.Families[inet.FamilyOf(dst.Addr())].UDP.Stale(dst, replySrc, r.At.Add(-min(r.StaleAfter, compare.FlowGrace)))
}
