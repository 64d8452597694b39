package netfilter

import (
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/node/ruleset"
)

// Result is every way that a connection may take.
type Result struct {
	// Steps is a tree, in which each names the one before it. The first is its root, and stands for nothing.
	Steps []Step
	Fates []Fate
	// Work counts the rules that were tested, and the like. It follows the time that the evaluation took.
	Work int
	// Forked is set if some maybe was met.
	Forked bool
}

// StepIndex is a place in [Result.Steps]. Zero is no step.
type StepIndex int32

// Step is a rule that acts on a packet or might have, a routing decision, or a guess about the node.
type Step struct {
	// Table and Chain are nil unless the step is a rule's.
	Table *ruleset.Table
	Chain *ruleset.Chain
	// Action is what the rule does. For a map it is the value of Element. It is nil for a rule that only
	// changes a mark or the like, and at the end of a chain that is no base chain.
	Action  ruleset.Action
	Element *ruleset.Element
	// Test is what the Basis is about.
	Test ruleset.Term
	// Way is nil unless the step is a routing decision.
	Way *Way
	// Share is the part of all connections that take the step, if the guesses before it are right.
	Share float64
	// Position counts the chain's rules from 1. Zero is its end, which in a base chain is its policy.
	Position int32
	// Before is the step that this follows, and Caller the jump that led into its chain.
	Before, Caller StepIndex
	// MarkBefore and Mark hold the bits that are known to be set, before the rule and after it.
	MarkBefore, Mark uint32

	Hook  ruleset.Hook
	Role  Role
	Basis Basis
	// Label is that of the chain's [Frame].
	Label uint8
	// Skipped is set where the Basis has the rule not match.
	Skipped bool
	// NAT is set below a NAT base chain, Outer for a tunnel's packet, and Translated once the
	// connection's destination has been rewritten.
	NAT, Outer, Translated bool

	// fork is equal in the steps that are the ways of one guess.
	fork int32
	// joined is a step whose fork ends here, and repeats one whose sequel is this step's too.
	joined, repeats StepIndex
}

// Basis is how a step was decided.
type Basis uint8

// The bases.
const (
	Known Basis = iota
	// OrdinaryClient means that it follows from the client being an ordinary, first one.
	OrdinaryClient
	// Guess means that a test answered maybe, and that this is one of the forks.
	Guess
)

// Rule returns the step's rule, or nil.
func (s *Step) Rule() *ruleset.Rule {
	if s.Position == 0 {
		return nil
	}
	return &s.Chain.Rules[s.Position-1]
}

// Ref returns the reference to the step's rule or policy, or zero.
func (s *Step) Ref() ruleset.RuleRef {
	if s.Chain == nil {
		return ruleset.RuleRef{}
	}
	return s.Chain.Ref(s.Table.ID, int(s.Position))
}

// IsJoin reports whether the step only stands for forks that meet again.
func (s *Step) IsJoin() bool { return s.joined != 0 || s.repeats != 0 }

// Fate is how one fork of a connection ends.
type Fate struct {
	// Server is where the first packet was last addressed to, and Client where from, as that server would see it.
	Server netip.AddrPort
	Client End
	// Link is the interface that the Cause is about, and Tunnel the one whose outer packet it befalls.
	// Either may be nil.
	Link, Tunnel *routing.Link
	// Exit is the route by which the first packet went to the server, if it got that far.
	Exit Way
	// Share is the part of all connections that end so, if the guesses on the way are right.
	Share float64
	// Last is the last step. For Dropped and Rejected it is the rule's.
	Last StepIndex
	// Guesses counts the maybes on the way that were taken for a yes.
	Guesses int32

	Cause Cause
	// Role is the packet that the Cause befalls.
	Role Role
	// Translated is set if a DNAT or IPVS took the connection, and Masqueraded if a source NAT did.
	Translated, Masqueraded bool
	// Untracked is set if some packet did not get the connection's conntrack entry, because of NOTRACK or a zone.
	Untracked bool

	// split is the fork's label. A fate without it is found in every part.
	split bool
}

// Cause is what ends a fork.
type Cause uint8

// The causes.
const (
	// Completed means that nothing stopped the connection.
	Completed Cause = iota
	// Unknown means that the packet could not be followed past the last step.
	Unknown
	Dropped
	Rejected
	// NoRoute includes a route or a routing rule that refuses the packet, and an interface that is down.
	NoRoute
	ForwardingOff
	// ReversePath is the setting rp_filter.
	ReversePath
	// LocalNet is an address in 127.0.0.0/8 on an interface without route_localnet, or on the wire.
	LocalNet
	// OwnSource is a packet that reaches the node or a server from that host's own address.
	OwnSource
	// HairpinOff is a packet that a bridge won't send back by the port that it came by.
	HairpinOff
	// BridgeNetfilterOff is a reply that crosses a bridge untranslated, because the bridge skips netfilter.
	BridgeNetfilterOff
	// Unexpected is a reply or an ACK that arrives with other addresses than its connection has.
	Unexpected
)

// Path returns the steps that lead to a fate, in order.
// Where forks have joined, it takes the one with the fewest guesses.
func (r *Result) Path(f *Fate) (steps []StepIndex) {
	for at := f.Last; at != 0; at = r.Steps[at].Before {
		if !r.Steps[at].IsJoin() {
			steps = append(steps, at)
		}
	}
	slices.Reverse(steps)
	return steps
}

// Undecided returns the steps on which it depends how the connection ends: each way of each guess whose ways end
// differently, and each step past which it can't be followed. With none, the fates are certain. class
// sorts the fates into those that count as alike, by a number under 64.
func (r *Result) Undecided(class func(*Fate) uint8) (steps []StepIndex) {
	ends := make([]uint64, len(r.Steps))
	for i := range r.Fates {
		f := &r.Fates[i]
		if f.Cause == Unknown {
			steps = append(steps, f.Last)
		} else {
			ends[f.Last] |= 1 << class(f)
		}
	}
	r.spread(ends)

	first, differs := map[int32]uint64{}, map[int32]bool{}
	for i := range r.Steps {
		fork := r.Steps[i].fork
		if fork == 0 || ends[i] == 0 { // a way that can't be followed is listed already
			continue
		}
		if first[fork] == 0 {
			first[fork] = ends[i]
		}
		differs[fork] = differs[fork] || first[fork] != ends[i]
	}
	for i := range r.Steps {
		if differs[r.Steps[i].fork] {
			steps = append(steps, StepIndex(i))
		}
	}
	slices.Sort(steps)
	return slices.Compact(steps)
}

// spread gives each step the ends of all that follow it. One that repeats an earlier step takes a further round.
func (r *Result) spread(ends []uint64) {
	for again := true; again; {
		again = false
		for i := len(r.Steps) - 1; i > 0; i-- {
			s := &r.Steps[i]
			ends[s.Before] |= ends[i]
			ends[s.joined] |= ends[i]
		}
		for i := range r.Steps {
			if repeats := r.Steps[i].repeats; repeats != 0 && ends[i] != ends[repeats] {
				ends[i], again = ends[repeats], true
			}
		}
	}
}
