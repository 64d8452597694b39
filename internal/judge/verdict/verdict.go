// Package verdict decides each family's state, for the server and for the commands alike.
//
// Green must be earned: a family is healthy only while there is recent evidence
// from every source, and that evidence shows nothing overdue. So the state is worked
// out afresh from the facts each time, and never falls back on what it was.
//
// The package reads no clock, does no I/O and holds no wording. What it wants
// done it returns as a value, which is why a simulation can test it.
//
// The first of these that applies decides:
//
//   - A reader's evidence is missing or older than stale-after: unknown.
//   - The rules have been wiped or unhooked for longer than stale-after: stale, with or without the API.
//   - The view of the API is not current: unknown.
//   - A mismatch is overdue: stale once a list has confirmed the view, and unknown until then.
//   - A rule can't be traced, or a mismatch may be older than it looks: unknown.
//   - Otherwise healthy, or unused.
//
// The simulation holds it to two promises. If a frontend has been wrong for nine tenths of two stale-afters with no
// progress, or some evidence is older than that, the family is not healthy. With working readers, and a kernel that
// applies each change within half of stale-after, it is.
package verdict

import (
	"time"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/read/source"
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

// Passes reports whether nothing is, or may be, wrong with kube-proxy's rules in this state.
func (s State) Passes() bool { return s == Healthy || s == Unused }

// Ground is why a family is in its state. Each belongs to one state.
type Ground uint8

// The grounds for [Unknown] that waiting will settle.
const (
	Starting Ground = iota
	ReadingRules
	AwaitingKubeProxy
	Listing
	// WrongWhenFirstSeen is a mismatch that may be older than its age shows.
	WrongWhenFirstSeen
	// Confirming is an overdue mismatch, while the API is asked whether the exporter's view is current.
	Confirming
	// MaybeOverdue is a mismatch that may be overdue, although the reads so far don't prove it.
	MaybeOverdue
	SyncInDoubt
	lastProvisional = SyncInDoubt
)

// The other grounds for [Unknown].
const (
	ReadFailed Ground = lastProvisional + 1 + iota
	ReadTooOld
	ListFailed
	NoSuchNode
	ViewBehind
	ViewUnconfirmed
	Untraceable
	// Replaced is a node that never had kube-proxy, and shows a program that does its work.
	Replaced
	// Halted is a comparison that has stopped running.
	Halted
	// NoSignals, UnsyncedOrUnused and NoRulesOrUnused arise without an API.
	NoSignals
	UnsyncedOrUnused
	NoRulesOrUnused
	// RulesNotSaved, RulesPartlySaved, FilterNotSaved and ObjectsPartlySaved arise from files.
	RulesNotSaved
	RulesPartlySaved
	FilterNotSaved
	ObjectsPartlySaved
	lastUnknown = ObjectsPartlySaved
)

// The grounds for the other states.
const (
	// Overdue, Damaged and SyncOverdue are [Stale].
	Overdue Ground = lastUnknown + 1 + iota
	Damaged
	SyncOverdue
	// NoneOverdue and IntactAndSynced are [Healthy].
	NoneOverdue
	IntactAndSynced
	// NoServices, NotRun and NothingServed are [Unused].
	NoServices
	NotRun
	NothingServed
)

// State returns the state that a ground leads to.
func (g Ground) State() State {
	switch g {
	case Overdue, Damaged, SyncOverdue:
		return Stale
	case NoneOverdue, IntactAndSynced:
		return Healthy
	case NoServices, NotRun, NothingServed:
		return Unused
	default:
		return Unknown
	}
}

// Evidence is something that a verdict rests on.
type Evidence string

// The kinds of evidence.
const (
	FromAPI       Evidence = "api"
	FromStructure Evidence = "structure"
	FromKubeProxy Evidence = "kube_proxy"
)

// ReasonSyncOverdue is the reason for a stale family when, with no API, only kube-proxy's own signals show it.
const ReasonSyncOverdue service.Reason = "sync_overdue"

// Verdict is a family's state and its grounds. The zero value is that of an exporter that is starting.
type Verdict struct {
	Ground Ground
	// Source and Err say what failed, where that is the ground.
	Source source.Name
	Err    error
	// Provisional is set while waiting will settle the state, or may add to the reasons for a stale one.
	Provisional bool

	// Reasons is empty unless the family is stale, and Wrong then holds the mismatches that make it so, oldest first.
	Reasons []service.Reason
	Wrong   []*compare.Mismatch
	// Overdue holds the mismatches older than stale-after, whether or not the verdict rests on them.
	Overdue []*compare.Mismatch
	// Lag is the age of the oldest thing that is wrong.
	Lag      time.Duration
	Evidence []Evidence

	// Synced is a time such that every change queued until then is in the kernel, or zero.
	Synced time.Time
}

// State returns the family's state.
func (v Verdict) State() State { return v.Ground.State() }

// SeesRules reports whether the rules were read whole and understood, and any view of the API is current.
// What may still be in doubt is only whether kube-proxy keeps up.
func (v Verdict) SeesRules() bool {
	return v.State() != Unknown || WrongWhenFirstSeen <= v.Ground && v.Ground <= SyncInDoubt || v.Ground == NoSignals
}

func because(g Ground) Verdict { return Verdict{Ground: g, Provisional: g <= lastProvisional} }

func failed(g Ground, name source.Name, err error) Verdict {
	v := because(g)
	v.Source, v.Err = name, err
	return v
}
