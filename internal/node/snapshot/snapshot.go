// Package snapshot is all that is known of a node at one moment: its rules, its network, the API's objects and what
// kube-proxy says.
//
// A running node (package live) and saved files (package capture) both become a [Snapshot], so one verdict serves both.
// The parts are read at different times, and any read may have failed. So each comes with a status that says how old it
// is, and a part that is missing is never taken for one that is empty.
package snapshot

import (
	"slices"
	"time"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/network"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kubeproxy"
	"proxyhealth_exporter/internal/read/source"
	"proxyhealth_exporter/internal/show/ruletext"
)

// Snapshot is the verdict's whole input. Nothing in it may be changed.
type Snapshot struct {
	At time.Time
	// NodeName is empty for saved rules without objects.
	NodeName string
	// Rules holds what each reader of rules has for each family.
	Rules     inet.PerFamily[[]Rules]
	API       API
	KubeProxy kubeproxy.Reading
	// HealthAnswers holds what each healthCheckNodePort last said.
	HealthAnswers kubeproxy.HealthAnswers
	// Host is nil, and HostStatus zero, where the node's network is not known, as for saved rules.
	Host       *network.Host
	HostStatus source.Status
	// Details is zero unless a command has read them.
	Details Details
	// Saved is nil on a running node.
	Saved *Saved
}

// Rules is one reader's tables. A table of another family is ignored.
type Rules struct {
	Source source.Name
	// Backends lists those whose tables this reader would hold.
	Backends []dataplane.Backend
	ruleset.Snapshot
	// Commits holds the latest that led to the tables, oldest first. Only nf_tables reports them.
	Commits []ruleset.Commit
}

// API is the view of the cluster. The zero value stands for having no API.
type API struct {
	// Given is set when there is an API, or a file of objects.
	Given bool
	// Synced is set once the first lists are in.
	Synced bool
	// Cluster holds the objects. Beside an earlier snapshot's, it also gives every change in between.
	service.Cluster
	// BehindSince is zero while the view is current, and otherwise when it last was.
	BehindSince time.Time
	Status      source.Status
}

// Saved describes a snapshot that came from files. Nothing in those can change,
// so every mismatch counts, and the times of the reads are not looked at.
type Saved struct {
	// Given is set for each family that some file holds the rules of.
	Given inet.PerFamily[bool]
	// Partial is not empty where the files show that they leave out part of a family's
	// rules. It says what is missing and how to get it, and the family is then unknown.
	Partial inet.PerFamily[string]
	// PartialObjects is set when the objects look like only part of the cluster's,
	// so that rules for a Service that they lack prove nothing.
	PartialObjects bool
	// IPTablesVariantUnknown is set when a dump doesn't say whether it is legacy's or iptables-nft's.
	IPTablesVariantUnknown bool
	// Notes qualify the result, each as a clause with no full stop.
	Notes []string
	// Text has the words of each rule.
	Text ruletext.Source
	// OnDemand has the chains and elements that the files hold and the tables leave out.
	OnDemand ruleset.OnDemand
	// IPSet returns the set with a name or a [ruleset.IPSetNumber], or nil if the files lack it. It is never nil.
	IPSet func(name string) *ruleset.IPSet
}

// Tables returns every reader's tables for a family.
func (s *Snapshot) Tables(f inet.Family) []*ruleset.Table {
	var tables []*ruleset.Table
	for _, r := range s.Rules[f] {
		tables = append(tables, r.Tables...)
	}
	return tables
}

// RulesOf returns what the reader of a backend has for a family, or the zero value.
func (s *Snapshot) RulesOf(f inet.Family, b dataplane.Backend) Rules {
	for _, r := range s.Rules[f] {
		if slices.Contains(r.Backends, b) {
			return r
		}
	}
	return Rules{}
}

// Facts returns what the wanted table depends on, beside the Services.
func (s *Snapshot) Facts() service.Facts {
	return service.Facts{Proxy: s.KubeProxy.Proxy, Node: s.API.Node, Host: s.Host, Addresses: s.Host.Addresses()}
}
