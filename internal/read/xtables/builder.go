// Package xtables says what the matches and targets of iptables mean, as terms of a rule.
//
// One extension reaches us in three forms: as text, as a C structure in a legacy table or an nf_tables rule, and
// as the native expressions into which iptables-nft turns a few. All three readers fill a [Builder], so
// "--sport 53" is the same term whichever way it came. This package also reads the C structures.
//
// The terms are exact for the packets that are ever evaluated: a handshake, a request and its reply, neighbour
// discovery, and a tunnel's outer packets. None is a fragment, is RELATED, or has IP options or extension headers.
package xtables

import (
	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

// Builder builds one rule at a time, from Begin to End. The zero value is ready to use.
type Builder struct {
	Family inet.Family
	Rule   ruleset.Rule
	// Comment is set by a comment match, and points into its payload.
	Comment []byte
	pool    dataplane.Pool
}

// Begin starts a rule.
func (b *Builder) Begin(f inet.Family, sum uint64) {
	b.Family = f
	b.Rule = ruleset.Rule{Sum: sum, Terms: b.Rule.Terms[:0]}
	b.Comment = nil
}

// End returns the rule, which holds on to none of the Builder's memory, nor the comment's.
func (b *Builder) End(comment string) ruleset.Rule { return b.pool.Finish(b.Rule, comment) }

// Add adds a term, unless it is nil.
func (b *Builder) Add(t ruleset.Term) {
	if t != nil {
		b.Rule.Terms = append(b.Rule.Terms, t)
	}
}

// Opaque adds a test that can't be decided.
func (b *Builder) Opaque(what string) { b.Add(ruleset.Opaque{What: what}) }

// Always adds a test that gives every packet the same answer.
func (b *Builder) Always(passes bool) {
	if !passes {
		b.Add(ruleset.Never{})
	}
}

// All adds tests that must all pass or, with not, must not all pass.
func (b *Builder) All(not bool, tests ...ruleset.Term) {
	if !not {
		b.Rule.Terms = append(b.Rule.Terms, tests...)
		return
	}
	var failures []ruleset.Term
	for _, t := range tests {
		failures = append(failures, Unless(true, t))
	}
	b.Add(anyOf(false, failures...))
}

// Act sets the action, unless the rule has one.
func (b *Builder) Act(a ruleset.Action) {
	if b.Rule.Action == nil && a != ruleset.Continue {
		b.Rule.Action = a
	}
}

// AddrLen returns the length of an address in bytes.
func (b *Builder) AddrLen() int { return b.Family.First().BitLen() / 8 }
