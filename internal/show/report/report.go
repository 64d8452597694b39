// Package report is the verdict at one moment, with all that is shown beside it: how each reader is doing, the
// warnings, and the recent changes of state.
//
// The probe makes a [Report] from each snapshot, and never changes it once it is published. Metrics, /healthz, /status
// and check are views of one, so they agree with each other, need no lock, and never read the kernel.
package report

import (
	"slices"
	"time"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/traffic"
	"proxyhealth_exporter/internal/judge/verdict"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/network"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/node/snapshot"
	"proxyhealth_exporter/internal/read/kernel/conntrack"
	"proxyhealth_exporter/internal/read/kubeproxy"
	"proxyhealth_exporter/internal/read/source"
)

// Report is immutable once published.
type Report struct {
	Node       string
	At         time.Time
	StaleAfter time.Duration
	Families   inet.PerFamily[Family]
	KubeProxy  kubeproxy.Reading
	Host       *network.Host
	NFAcct     []Accounted
	// Objects is the API's, and empty without one. Ignored lists the Services that are not judged.
	Objects service.Cluster
	Ignored []service.Name
	// RuleText holds the words of the rules that [Report.Rules] lists.
	RuleText map[ruleset.RuleRef]string
	// Transitions holds the latest changes of state, oldest first.
	Transitions []Transition
	// Saved is nil unless the report is on files, in which nothing has an age.
	Saved *snapshot.Saved
	// Notes qualify the whole report.
	Notes []string
	// BlocksPass is set where --health.fail-on leaves blocks out.
	BlocksPass bool
}

// Family is the report on one family.
type Family struct {
	verdict.Family
	IPFamily inet.Family
	// Since is when the family entered its state.
	Since   time.Time
	Sources []Source
	// Conntrack is nil when the table is not read.
	Conntrack *conntrack.Counts
	Traffic   traffic.Summary
	// Unroutable is set when the node has no route to the ClusterIPs.
	// ForwardingOff names the setting that keeps it from forwarding, if one does.
	Unroutable    bool
	ForwardingOff string
	// Omitted is set for a family that saved files say nothing about, while they have the other's rules.
	Omitted bool
	// WithoutHairpin names the ports of the pods' bridge behind which a pod can't reach itself.
	WithoutHairpin []string
	// Routes is filled only on request.
	Routes []compare.Route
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

// Transition is a change of state, or of what blocks the family.
type Transition struct {
	At       time.Time
	Family   inet.Family
	From, To verdict.State
	// WasBlocked and Blocked hold the causes of the blocks before and after it.
	WasBlocked, Blocked []service.Cause
	Message             string
}

// New returns the report on a snapshot.
func New(s *snapshot.Snapshot, result verdict.Result) *Report {
	r := &Report{
		Node: s.NodeName, At: s.At, StaleAfter: result.StaleAfter, KubeProxy: s.KubeProxy, Host: s.Host, Saved: s.Saved,
		Objects: s.API.Detached(), Ignored: result.Ignored,
	}
	for _, family := range inet.Families() {
		f, stack := &r.Families[family], s.Host.Of(family)
		f.Family, f.IPFamily, f.Traffic = result.Families[family], family, s.Details.Traffic[family]
		f.Unroutable = f.ClusterIP.IsValid() && !netfilter.NodeReaches(stack.Routes(), f.ClusterIP)
		f.ForwardingOff, f.WithoutHairpin = stack.ForwardingOff(), stack.WithoutHairpin()
		if s.Saved == nil {
			f.Sources = sourcesOf(s, family)
			continue
		}
		// Files may be about one family. Those that have neither's rules were the wrong files.
		f.Omitted = f.Ground == verdict.RulesNotSaved && !s.API.Given && s.Saved.Given[family.Other()]
		if !s.Saved.Given[family] || s.Saved.Partial[family] != "" {
			f.Mismatches, f.Overdue, f.Fault, f.Blockage = nil, nil, nil, compare.Blockage{}
			f.Unreachable = nil
		} else {
			f.Mismatches = f.Wrong
		}
	}
	if s.Saved != nil {
		r.Notes = slices.Clone(s.Saved.Notes)
	}
	return r
}

func sourcesOf(s *snapshot.Snapshot, f inet.Family) (sources []Source) {
	for _, r := range s.Rules[f] {
		// Most kernels lack IPVS, which is worth no series.
		if r.Source == source.IPVS && (!r.Status.Tried || r.Status.Absent()) {
			continue
		}
		if s.Host.Of(f).IsDisabled() {
			r.Status.Err = source.ErrAbsent
		}
		sources = append(sources, Source{r.Source, r.Status})
	}
	sources = append(sources, Source{source.Host, s.HostStatus}, Source{source.KubeProxy, s.KubeProxy.Status})
	if s.API.Given {
		sources = append(sources, Source{source.API, s.API.Status})
	}
	return sources
}

// AddSource adds a reader that serves both families. The report must not be published yet.
func (r *Report) AddSource(name source.Name, s source.Status) {
	for f := range r.Families {
		r.Families[f].Sources = append(slices.Clip(r.Families[f].Sources), Source{name, s})
	}
}

// Passes reports whether no family fails.
func (r *Report) Passes(on FailOn) bool {
	return !slices.ContainsFunc(r.Families[:], func(f Family) bool { return !f.Omitted && f.Fails(on) })
}

// Healthy reports whether no family is stale, unknown or, unless blocks pass, blocked.
func (r *Report) Healthy() bool {
	on := DefaultFailOn()
	on.Blocked = !r.BlocksPass
	return r.Passes(on)
}

// Causes returns the causes of the family's blocks, in a fixed order. It is never nil.
func (f *Family) Causes() []service.Cause {
	return slices.DeleteFunc(service.Causes(), func(c service.Cause) bool { return f.BlockedFrontends[c] == 0 })
}

// Down reports whether the family is stale as a whole, and not just for some Services.
func (f *Family) Down() bool {
	return f.Ground == verdict.Damaged || f.State() == verdict.Stale && f.PortsExpected > 0 && f.PortsProgrammed == 0
}

// maxRules bounds the rules of each kind and family that are looked up by their words.
const maxRules = 16

// Rules lists the rules of other programs that the report blames.
func (r *Report) Rules() (rules []ruleset.RuleRef) {
	for i := range r.Families {
		f := &r.Families[i]
		add := func(limit int, ref ruleset.RuleRef) {
			if ref.Chain != "" && len(rules) < limit && !slices.Contains(rules, ref) {
				rules = append(rules, ref)
			}
		}
		limit := len(rules) + maxRules
		add(limit, f.ClosedBy)
		add(limit, f.CompetingDNAT)
		for _, b := range f.Blocks {
			add(limit, b.Rule)
		}
		limit = len(rules) + maxRules
		for _, m := range f.Mismatches {
			if add(limit, m.ForeignRule); m.Got.StoppedBy != nil {
				add(limit, *m.Got.StoppedBy)
			}
		}
	}
	return rules
}
