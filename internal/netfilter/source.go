package netfilter

import (
	"net/netip"

	"proxyhealth_exporter/internal/node/ruleset"
)

// Source gives an evaluation everything that rules refer to. So a caller can read it on demand,
// note what an answer depends on, or skip the rules that can't match. [Plain] does only the first.
type Source interface {
	// Open finds the chain of f.Table that a packet enters, and fills in the rest of f. caller is nil for a base
	// chain, which f holds already. It returns false if the chain is not known.
	Open(f, caller *Frame, name string, p *Packet) bool
	// Set returns a named set with its elements, or nil if they are not known.
	Set(table *ruleset.Table, name string) *ruleset.Set
	// IPSet returns an ipset as [ruleset.IPSet.Sets] gives it, or nil if it is not known.
	IPSet(name string) []*ruleset.Set
	// Find is [ruleset.Set.Find].
	Find(set *ruleset.Set, fields []ruleset.Field, key []byte) *ruleset.Element
	// Local says whether an address is the node's. With Maybe, the routes decide.
	Local(netip.Addr) Answer
}

// Frame is a chain that a packet is in.
type Frame struct {
	Table *ruleset.Table
	Chain *ruleset.Chain
	// Base is that of the chain which the hook ran, and Depth counts the jumps from there.
	Base  *ruleset.Base
	Depth int

	// Only is nil, or lists in order the indexes of the only rules to run. Room is free for building that list.
	Only, Room []int32
	// IgnorePolicy lets a packet pass that reaches the end of a base chain.
	IgnorePolicy bool
	// Splits lets [Evaluator.EvaluateInParts] split the chain's random choices. Their ways then never join the rest.
	Splits bool
	// Label is the Source's own, and is copied to each step in the chain.
	Label uint8
}

// Plain is the Source that runs every rule.
type Plain struct {
	// OnDemand has the chains and sets that the tables lack, and ReadIPSet the ipsets. Either may be nil.
	OnDemand  ruleset.OnDemand
	ReadIPSet func(name string) *ruleset.IPSet

	ipsets map[string][]*ruleset.Set
}

// Open is part of [Source].
func (s *Plain) Open(f, caller *Frame, name string, _ *Packet) bool {
	if caller != nil {
		f.Chain = f.Table.Chains.Get(name)
	}
	if f.Chain == nil && s.OnDemand != nil {
		f.Chain = s.OnDemand.Chain(f.Table.ID, name)
	}
	return f.Chain != nil
}

// Set is part of [Source].
func (s *Plain) Set(table *ruleset.Table, name string) *ruleset.Set {
	set := table.Sets.Get(name)
	switch {
	case set != nil && !set.Unread:
		return set
	case s.OnDemand != nil:
		return s.OnDemand.Set(table.ID, name)
	}
	return nil
}

// IPSet is part of [Source].
func (s *Plain) IPSet(name string) []*ruleset.Set {
	sets, seen := s.ipsets[name]
	if seen || s.ReadIPSet == nil {
		return sets
	}
	if set := s.ReadIPSet(name); set != nil {
		sets = set.Sets(s.ReadIPSet)
	}
	if s.ipsets == nil {
		s.ipsets = map[string][]*ruleset.Set{}
	}
	s.ipsets[name] = sets
	return sets
}

// Find is part of [Source].
func (*Plain) Find(set *ruleset.Set, fields []ruleset.Field, key []byte) *ruleset.Element {
	return set.Find(fields, key)
}

// Local is part of [Source].
func (*Plain) Local(netip.Addr) Answer { return Maybe }
