// Package preflight says what would break on a node if kube-proxy were started again in nftables mode.
//
// Most of that is a matter of rules. It takes away what kube-proxy would clean up, puts in a model of what nftables mode
// would do, and has package whatif take the difference:
//
//	the node as it is ──► without the old mode's rules ──► with the model's
//	        └──────────────────── whatif.Between ────────────────┘
//
// The rest are facts that no connection shows, such as the kernel's version, and settings that don't carry over.
// The package does no I/O and holds no wording. docs/migrate.md lists the findings.
//
// The model is built from what the API calls for, at nftables mode's hooks and priorities, and not in kube-proxy's
// layout. Its NAT chains tie with iptables' own, so the difference is taken in both orders.
package preflight

import (
	"cmp"
	"slices"

	"proxyhealth_exporter/internal/judge/remedy"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/whatif"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/node/snapshot"
	"proxyhealth_exporter/internal/show/report"
)

// Node is a node that has just been judged.
type Node struct {
	Report  *report.Report
	Details snapshot.Details
	// States holds nil for a family that is unused, or of which too little is known.
	States inet.PerFamily[*whatif.State]
	// Text returns a rule's line.
	Text func(ruleset.RuleRef) string
	// Done, if not nil, ends all work when it is closed. The result is then of no use.
	Done <-chan struct{}
}

// Result is what a move to nftables mode would do to a node.
type Result struct {
	// From is empty if no family shows it.
	From service.Mode
	// Findings has those that break first.
	Findings []Finding
	// Undecided holds the connections of which it can't be told whether they would break.
	Undecided inet.PerFamily[[]whatif.Undecided]
}

// Finding is one thing that would be different.
type Finding struct {
	Kind   Kind
	Effect Effect
	// Family is nil for what concerns the whole node.
	Family *inet.Family
	// Change holds the connections that it is about, or is nil.
	Change *whatif.Change
	// Rule is another program's that makes the difference, or else kube-proxy's that goes away. It may be zero.
	Rule     ruleset.RuleRef
	Firewall remedy.Firewall
	// Names holds what its Kind says.
	Names []string
	Use   Use

	// Commands, if there are any, have been tried on a copy of the node. Settings keeps today's behaviour.
	Commands []string
	Settings Settings
}

// Effect is how bad a finding is. A worse one is lower.
type Effect uint8

// The effects.
const (
	// Breaks is for a connection that works now, and then wouldn't.
	Breaks Effect = iota
	// MayBreak is for one that works after the move, but not for certain.
	MayBreak
	Changes
)

// Kind is a sort of finding.
type Kind uint8

// The kinds that a trace finds. Each has a Change.
const (
	// Firewall is another program's rule that kube-proxy's accepts, or IPVS's way through the node, have kept from mattering.
	Firewall Kind = iota
	HealthCheckClosed
	LocalhostNodePort
	// NodePortAddress has the addresses as its Names.
	NodePortAddress
	// NATOrder is another program's NAT rule that has to run before kube-proxy's, or after.
	NATOrder
	// TrafficPolicy is a Service's policy or source ranges, which the old mode didn't enforce for some clients.
	TrafficPolicy
	// ServiceRange is traffic to the Services' range that is for no Service.
	ServiceRange
	// Host is a route or a setting.
	Host
	// Opens is a connection that fails now, and then wouldn't.
	Opens
	// Source is a connection whose server would see another client's address.
	Source
)

// The other kinds, with their Names.
const (
	// OldKernel has its release, and KernelLacks the options.
	OldKernel Kind = Source + 1 + iota
	KernelLacks
	// OldProxy is a kube-proxy without a usable nftables mode, and GateNeeded one in which that is behind a feature gate.
	OldProxy
	GateNeeded
	// InterfacePrefix is a way to recognise pods with which this kube-proxy's every sync would fail.
	InterfacePrefix
	// NewerSets is a table with sets that could crash this kube-proxy's nft.
	NewerSets
	// LostSettings has the names of those that belong to the old mode's section.
	LostSettings
	// InvalidPackets is iptables mode's drop of what conntrack finds invalid.
	InvalidPackets
	// EmptiedChain and FrozenChain have the chain of kube-proxy's that Rule jumps to.
	EmptiedChain
	FrozenChain
	// LeansOnIPVS has the ipset or the interface that Rule names.
	LeansOnIPVS
	// NetworkPlugin has the plugin's name.
	NetworkPlugin
	// VirtualServers has those of other programs.
	VirtualServers
	// Scheduler has IPVS's.
	Scheduler
	// ARP has the external addresses that the node answers ARP for.
	ARP
	// Forwarding is the sysctl that IPVS mode sets at each start.
	Forwarding
)

// Ready returns nil if it can't be told.
func (r *Result) Ready() *bool {
	has := func(e Effect) bool {
		return slices.ContainsFunc(r.Findings, func(f Finding) bool { return f.Effect == e })
	}
	if !has(Breaks) && (has(MayBreak) || len(r.Undecided[inet.IPv4])+len(r.Undecided[inet.IPv6]) > 0) {
		return nil
	}
	return new(!has(Breaks))
}

// ToNFTables returns what a move to nftables mode would do.
func ToNFTables(n Node) *Result {
	r := &Result{From: n.Report.KubeProxy.Proxy.Mode}
	var moves []*move
	for _, f := range inet.Families() {
		if before := n.States[f]; before != nil {
			r.From = cmp.Or(r.From, before.Site.Mode)
			moves = append(moves, &move{Node: &n, family: f})
		}
	}
	if r.From == service.ModeNFTables || len(moves) == 0 {
		return r
	}
	for _, m := range moves {
		m.prepare()
	}
	r.Findings = nodeFindings(&n, r.From, moves)
	for _, m := range moves {
		r.Findings = slices.Concat(r.Findings, m.traceFindings(), m.ruleFindings())
		r.Undecided[m.family] = whatif.GroupUndecided(m.Undecided)
	}
	slices.SortStableFunc(r.Findings, func(a, b Finding) int { return cmp.Compare(a.Effect, b.Effect) })
	return r
}
