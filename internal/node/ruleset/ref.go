package ruleset

// RuleRef points at a rule, or at a chain's policy, in the tables of one moment.
// It is comparable. The zero value points at nothing.
type RuleRef struct {
	Table TableID
	Chain string
	// Position counts from 1. Zero stands for the end of the chain, which in a base chain is its policy.
	Position int
	// Handle is what nf_tables calls the rule, or zero.
	Handle uint64
	// Sum is the rule's [Rule.Sum], which finds it again after it has moved.
	Sum uint64
}

// IsZero reports whether the reference points at nothing.
func (r RuleRef) IsZero() bool { return r == RuleRef{} }

// Identity leaves out what changes when other rules come and go.
func (r RuleRef) Identity() RuleRef { return RuleRef{Table: r.Table, Chain: r.Chain, Sum: r.Sum} }

// Ref returns the reference to a position in a chain of a table.
func (c *Chain) Ref(table TableID, position int) RuleRef {
	ref := RuleRef{Table: table, Chain: c.Name, Position: position}
	if position > 0 {
		ref.Sum, ref.Handle = c.Rules[position-1].Sum, c.Handles.Rule(position-1)
	}
	return ref
}

// Rule returns the rule that a reference points at, or nil for a policy or a rule that has moved.
func (t *Table) Rule(ref RuleRef) *Rule {
	c := t.Chains.Get(ref.Chain)
	if c == nil || ref.Position == 0 || ref.Position > len(c.Rules) || c.Rules[ref.Position-1].Sum != ref.Sum {
		return nil
	}
	return &c.Rules[ref.Position-1]
}
