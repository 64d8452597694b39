// Package monitor connects the readers to the probe.
package monitor

import (
	"context"
	"log/slog"
	"time"

	"proxyhealth_exporter/internal/cluster"
	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/kernel/conntrack"
	"proxyhealth_exporter/internal/kubeproxy"
	"proxyhealth_exporter/internal/ruleset"
	"proxyhealth_exporter/internal/service"
	"proxyhealth_exporter/internal/source"
)

// Options is a probe's sources and settings.
type Options struct {
	NodeName   string
	StaleAfter time.Duration
	// StaleAfterFixed keeps kube-proxy's sync period from raising StaleAfter.
	StaleAfterFixed bool
	Ignored         []service.Name
	Logger          *slog.Logger

	// Beat is how often, when nothing changes, the readers prove that they are current and ages are renewed.
	Beat time.Duration
	// Wake rings when a source has something new.
	Wake      Bell
	Kernel    []Reader
	KubeProxy func() kubeproxy.Reading
	// Cluster and Conntrack are nil when they are not read.
	Cluster   Cluster
	Conntrack func() conntrack.Reading

	// OnProgrammed, if set, is told how long each endpoint change took to reach the kernel.
	OnProgrammed func(inet.Family, time.Duration)
	// Routes, if set, picks the Services whose routes each report lists.
	Routes func(service.Name) bool
}

// Reader is a source of rules.
type Reader struct {
	Name     source.Name
	Backends []ruleset.Backend
	Snapshot func(inet.Family) ruleset.Snapshot
	// LongestGap is the most that a working reader lets its snapshot age.
	LongestGap time.Duration
}

// Cluster is the view of the API, as [cluster.Watcher] gives it.
type Cluster interface {
	Drain() ([]service.Change, cluster.View)
	Confirm(ctx context.Context, name service.Name) error
}

// Bell wakes one listener. Rings that it has not yet heard count as one.
type Bell chan struct{}

// NewBell returns a silent Bell.
func NewBell() Bell { return make(Bell, 1) }

// Ring never blocks.
func (b Bell) Ring() {
	select {
	case b <- struct{}{}:
	default:
	}
}
