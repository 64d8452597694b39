// Package ruletext finds the words for a rule, as the backend's own tool prints them.
//
// Decoded rules keep no text, since a node can have a million and a person reads a dozen. So text is fetched when it is
// needed, one chain at a time. By then kube-proxy may have rewritten the chain in another order, with new handles, so
// a rule is found by its [ruleset.Rule.Sum], which stays the same. A rule that has gone is never given another's words.
package ruletext

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/ruleset"
)

// Chain holds each rule's line, by its Sum.
type Chain map[uint64]string

// Source gives the text of chains. One that doesn't exist is empty.
type Source interface {
	Chain(ctx context.Context, table ruleset.TableID, chain string) (Chain, error)
}

// ByEngine is the Source of a node, whose engines each have their own. Either may be nil.
type ByEngine struct{ NFTables, XTables Source }

// Chain asks the table's engine.
func (b ByEngine) Chain(ctx context.Context, table ruleset.TableID, chain string) (Chain, error) {
	source := map[ruleset.Engine]Source{ruleset.NFTables: b.NFTables, ruleset.XTables: b.XTables}[table.Engine]
	if source == nil {
		return nil, nil
	}
	return source.Chain(ctx, table, chain)
}

type chainID struct {
	table ruleset.TableID
	name  string
}

// Saved is a Source in memory. The zero value is empty, and so is nil.
type Saved struct{ chains map[chainID]Chain }

// Chain never fails.
func (s *Saved) Chain(_ context.Context, table ruleset.TableID, chain string) (Chain, error) {
	if s == nil {
		return nil, nil
	}
	return s.chains[chainID{table, chain}], nil
}

// Put adds one rule.
func (s *Saved) Put(table ruleset.TableID, chain string, sum uint64, text string) {
	id := chainID{table, chain}
	if s.chains == nil {
		s.chains = map[chainID]Chain{}
	}
	if s.chains[id] == nil {
		s.chains[id] = Chain{}
	}
	s.chains[id][sum] = text
}

// Book looks up rules, and reads each chain only once. Make a new one for each batch of questions, and use it from one
// goroutine.
type Book struct {
	source Source
	chains map[chainID]reading
}

type reading struct {
	lines Chain
	err   error
}

// NewBook returns a Book for a Source, which may be nil.
func NewBook(source Source) *Book {
	if source == nil {
		source = &Saved{}
	}
	return &Book{source: source, chains: map[chainID]reading{}}
}

// Text returns a rule's line, which may hold any character that its author put in a comment. Where the line can't be
// had it says so, in square brackets. Position 0 is worded as a policy of drop, the only kind that stops anything.
func (b *Book) Text(ctx context.Context, ref ruleset.RuleRef) string {
	if ref.Position == 0 {
		return Policy(ref, true)
	}
	id := chainID{ref.Table, ref.Chain}
	r, ok := b.chains[id]
	if !ok {
		r.lines, r.err = b.source.Chain(ctx, ref.Table, ref.Chain)
		b.chains[id] = r
	}
	if text, ok := r.lines[ref.Sum]; ok {
		return text
	}
	which := fmt.Sprintf("rule %d", ref.Position)
	if ref.Handle != 0 {
		which += fmt.Sprintf(", handle %d", ref.Handle)
	}
	if r.err != nil {
		return fmt.Sprintf("[%s, whose text can't be read: %v]", which, r.err)
	}
	return fmt.Sprintf("[%s, which was changed or removed before its text was read]", which)
}

// Whole reports whether a line from [Book.Text] has the rule's own words, with none left out.
func Whole(text string) bool {
	return text != "" && !strings.HasPrefix(text, "[") && !strings.Contains(text, ", not decoded]")
}

// Policy words a base chain's policy.
func Policy(ref ruleset.RuleRef, drops bool) string {
	policy := "accept"
	if drops {
		policy = "drop"
	}
	if dataplane.ToolOf(ref.Table).IPTables() && slices.Contains(dataplane.BuiltInChains(), ref.Chain) {
		return fmt.Sprintf(":%s %s", ref.Chain, strings.ToUpper(policy))
	}
	return fmt.Sprintf("policy %s;", policy)
}
