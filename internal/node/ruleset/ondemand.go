package ruleset

// OnDemand reads what readers don't keep: a chain that a [Table] lacks, and the elements of a [Set] that is Unread.
// Each method returns nil if the thing can't be read. It is for one goroutine.
type OnDemand interface {
	Chain(table TableID, name string) *Chain
	Set(table TableID, name string) *Set
}

// FirstOf is an OnDemand that asks several in turn.
type FirstOf []OnDemand

// Chain returns the first answer.
func (all FirstOf) Chain(table TableID, name string) *Chain {
	for _, o := range all {
		if c := o.Chain(table, name); c != nil {
			return c
		}
	}
	return nil
}

// Set returns the first answer.
func (all FirstOf) Set(table TableID, name string) *Set {
	for _, o := range all {
		if s := o.Set(table, name); s != nil {
			return s
		}
	}
	return nil
}
