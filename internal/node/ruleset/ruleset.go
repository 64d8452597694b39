// Package ruleset holds tables, chains and rules in one form for every backend.
//
// Everything here is immutable once published. A reader makes the next
// snapshot by replacing chains and sharing the rest, so a snapshot is always
// whole, needs no lock, and can be compared with its predecessor cheaply.
package ruleset

import (
	"slices"
	"time"

	"proxyhealth_exporter/internal/node/cow"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/read/source"
)

// Engine is the part of the kernel that runs a table.
type Engine uint8

// The engines.
const (
	NFTables Engine = iota
	XTables
	IPVS
)

// TableID identifies a table.
type TableID struct {
	Engine Engine
	Family inet.Family
	// Dual marks an nftables table of the inet, netdev or bridge family, which serves both.
	Dual  bool
	Layer Layer
	Name  string
}

// Layer is where a table's chains are attached.
type Layer uint8

// The layers.
const (
	LayerIP Layer = iota
	LayerNetDev
	LayerBridge
)

// Serves reports whether packets of a family pass through the table in the IP layer.
func (id TableID) Serves(f inet.Family) bool {
	return id.Layer == LayerIP && (id.Dual || id.Family == f)
}

// Table is a set of chains and the sets that they use.
type Table struct {
	ID TableID
	// Dormant tables are attached to no hook.
	Dormant bool
	// Owned is set when only the program that made the table may change it.
	Owned  bool
	Chains cow.Map[*Chain]
	Sets   cow.Map[*Set]
}

// With returns a copy of the table in which some chains replace those of their names.
func (t *Table) With(chains ...*Chain) *Table {
	edited, all := *t, t.Chains.Edit()
	for _, c := range chains {
		all.Put(c)
	}
	edited.Chains = all.Freeze()
	return &edited
}

// Chain is a list of rules.
type Chain struct {
	Name string
	// Base is nil unless a hook runs the chain.
	Base    *Base
	Rules   []Rule
	Handles Handles
}

// ID is unique within a table.
func (c *Chain) ID() string { return c.Name }

// Splice returns a copy of the chain in which some rules, which have no handles, replace Rules[from:to].
func (c *Chain) Splice(from, to int, rules ...Rule) *Chain {
	edited := *c
	edited.Rules = slices.Concat(c.Rules[:from], rules, c.Rules[to:])
	if handles := c.Handles.Rules(); len(handles) == len(c.Rules) {
		edited.Handles = NewHandles(c.Handles.Chain(), slices.Replace(handles, from, to, make([]uint64, len(rules))...))
	}
	return &edited
}

// SameRules reports whether two lists of rules were written alike.
func SameRules(a, b []Rule) bool {
	return slices.EqualFunc(a, b, func(x, y Rule) bool { return x.Sum == y.Sum })
}

// Hook is a netfilter hook, numbered as in the kernel.
type Hook uint8

// The hooks.
const (
	Prerouting Hook = iota
	Input
	Forward
	Output
	Postrouting
	// Ingress and Egress belong to single interfaces.
	Ingress
	Egress

	// HookCount counts the hooks of the IP layer and of bridges.
	HookCount = Ingress
)

func (h Hook) String() string {
	return [...]string{"prerouting", "input", "forward", "output", "postrouting", "ingress", "egress"}[h]
}

// The priorities at which the kernel runs every destination NAT chain, and every
// source NAT chain. Their own priorities only order them among themselves.
// See nf_nat_ipv4_ops in https://github.com/torvalds/linux/blob/v6.1/net/netfilter/nf_nat_proto.c.
const (
	DNATPriority = -100
	SNATPriority = 100
)

// Base attaches a chain to a hook.
type Base struct {
	Hook     Hook
	Priority int32
	NAT      bool
	// Turn puts a NAT chain ahead of the others of its priority, if it is negative, or behind them. The kernel doesn't
	// tell that order, so only a chain that is made up for a question has one.
	Turn int8
	// Drops is set when the chain's policy is drop.
	Drops bool
	// Reroutes is set for an output chain after which a packet with a new mark is routed again:
	// nftables' type route, and iptables' mangle table.
	Reroutes bool
	// Devices names the interfaces of an ingress or egress chain, with a space between them.
	// A name that ends in * stands for all that start so.
	Devices string
}

// Redirects reports whether the chain can change a packet's destination.
func (b *Base) Redirects() bool {
	return b != nil && b.NAT && (b.Hook == Prerouting || b.Hook == Output)
}

// Count is a packet and byte counter.
type Count struct{ Packets, Bytes uint64 }

// Plus returns the sum of two counts.
func (c Count) Plus(d Count) Count { return Count{c.Packets + d.Packets, c.Bytes + d.Bytes} }

// Since returns the least that a counter can have counted between two readings.
// A counter that fell was reset.
func (c Count) Since(before Count) Count {
	if c.Packets < before.Packets || c.Bytes < before.Bytes {
		return c
	}
	return Count{c.Packets - before.Packets, c.Bytes - before.Bytes}
}

// Snapshot is what one reader knows.
type Snapshot struct {
	// Status.AsOf covers Tables and Dropped alike.
	Status source.Status
	Tables []*Table
	// Changed is when the reader saw Tables change last.
	Changed time.Time
	// Written counts the rules added to kube-proxy's chains since start-up.
	Written map[TableID]uint64
	// Dropped is what each family's rules are known to have added to the
	// nfacct object [InvalidDropObject] since start-up. It never falls.
	Dropped inet.PerFamily[Count]
}
