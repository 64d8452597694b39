package dataplane

import "proxyhealth_exporter/internal/node/ruleset"

// ChainDecoder decodes any chain of one iptables table, or returns nil.
type ChainDecoder func(name string) *ruleset.Chain

// DecodeChain decodes one chain as [Assemble] would.
func DecodeChain(id ruleset.TableID, raw RawChain) *ruleset.Chain {
	name := raw.Name()
	return &ruleset.Chain{Name: name, Base: baseOf(id, name, raw.Policy()), Rules: decodeRules(raw, nil)}
}

// IPTablesOnDemand returns an OnDemand for tables that can only be read whole. It calls open once for a table,
// which returns nil if that can't be read, and decodes a chain once.
func IPTablesOnDemand(open func(ruleset.TableID) ChainDecoder) ruleset.OnDemand {
	return &iptablesOnDemand{open: open, tables: map[ruleset.TableID]*openTable{}}
}

type iptablesOnDemand struct {
	open   func(ruleset.TableID) ChainDecoder
	tables map[ruleset.TableID]*openTable
}

type openTable struct {
	decode ChainDecoder
	chains map[string]*ruleset.Chain
}

func (o *iptablesOnDemand) Chain(id ruleset.TableID, name string) *ruleset.Chain {
	t := o.tables[id]
	if t == nil {
		t = &openTable{decode: o.open(id), chains: map[string]*ruleset.Chain{}}
		o.tables[id] = t
	}
	if _, asked := t.chains[name]; !asked && t.decode != nil {
		t.chains[name] = t.decode(name)
	}
	return t.chains[name]
}

// Set finds nothing, since ipsets belong to no table.
func (o *iptablesOnDemand) Set(ruleset.TableID, string) *ruleset.Set { return nil }
