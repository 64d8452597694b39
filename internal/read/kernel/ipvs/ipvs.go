// Package ipvs polls what kube-proxy's IPVS mode keeps outside iptables: the
// virtual servers, the addresses that lead to them, and the ipsets. It loads no module.
//
// It gives them as a table with one map, so that nothing downstream has to tell IPVS apart.
package ipvs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"time"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kernel/host"
	"proxyhealth_exporter/internal/read/kernel/ipset"
	"proxyhealth_exporter/internal/read/kernel/nlsock"
	"proxyhealth_exporter/internal/read/poll"
	"proxyhealth_exporter/internal/read/source"
)

const (
	// restFactor holds the polls to 2.5% of a core.
	restFactor     = 40
	defaultMaxRest = 16 * time.Second
	deadline       = time.Minute
)

// Poller keeps a snapshot of IPVS current.
type Poller struct {
	// MaxRest, if set before Run, replaces the limit on the rest after a costly poll.
	MaxRest time.Duration

	loop    *poll.Loop[ruleset.Snapshot]
	servers serverReader // belongs to Run
}

// New returns a Poller that polls at each beat at most, and calls notify, which
// must not block, when its tables or its error change.
func New(beat time.Duration, notify func()) *Poller {
	p := &Poller{servers: serverReader{dial: dial}}
	p.loop = poll.New(poll.Options[ruleset.Snapshot]{
		Read: p.read, Deadline: deadline, Notify: notify,
		Changed: func(before, after ruleset.Snapshot) bool { return before.Changed != after.Changed },
		Rest: func(r poll.Round) time.Duration {
			return poll.ByCost(r.CPU, restFactor, source.NextBeat(beat), cmp.Or(p.MaxRest, defaultMaxRest))
		},
	})
	return p
}

// Snapshot returns the latest poll, which is one for both families.
func (p *Poller) Snapshot(inet.Family) ruleset.Snapshot {
	latest := p.loop.Latest()
	latest.Value.Status = latest.Status
	return latest.Value
}

// Run polls until ctx ends.
func (p *Poller) Run(ctx context.Context) { p.loop.Run(ctx) }

func (p *Poller) read(ctx context.Context, s ruleset.Snapshot) (ruleset.Snapshot, error) {
	tables, err := p.tables(ctx, s.Tables)
	if errors.Is(err, nlsock.ErrInterrupted) {
		return s, poll.ErrSkipped // as while kube-proxy binds thousands of addresses
	}
	if !slices.Equal(tables, s.Tables) {
		s.Tables, s.Changed = tables, time.Now()
	}
	return s, err
}

// isLoaded looks for the module, since asking generic netlink for IPVS would load it.
func isLoaded() bool {
	_, err := os.Stat("/proc/net/ip_vs")
	return !errors.Is(err, fs.ErrNotExist)
}

// List returns every program's virtual servers. One that goes by a firewall mark is the zero frontend.
// It returns [source.ErrAbsent] unless the module is loaded.
func List(ctx context.Context) (servers []service.Frontend, err error) {
	if !isLoaded() {
		return nil, source.ErrAbsent
	}
	ctx, cancel := context.WithTimeout(ctx, deadline)
	defer cancel()
	_, all, err := (&serverReader{dial: dial}).list(ctx)
	if err != nil {
		return nil, fmt.Errorf("read IPVS: %w", err)
	}
	for _, s := range all {
		if servers = append(servers, service.Frontend{}); s.FWMark == 0 {
			servers[len(servers)-1] = service.Frontend{Addr: s.Address, Port: s.Port, Protocol: inet.Protocol(s.Protocol)}
		}
	}
	return servers, nil
}

// tables returns one table for each family, or none outside IPVS mode.
func (p *Poller) tables(ctx context.Context, previous []*ruleset.Table) ([]*ruleset.Table, error) {
	if !isLoaded() {
		return nil, fmt.Errorf("IPVS: %w", source.ErrAbsent)
	}
	// Without kube-proxy's device, IPVS is some other program's.
	bound := host.HasInterface(dataplane.IPVSDevice)
	if previous == nil && !bound {
		return nil, nil
	}
	var s State
	var err error
	if s.Servers, err = p.servers.read(ctx); err != nil {
		return nil, fmt.Errorf("read IPVS: %w", err)
	}
	if len(s.Servers) == 0 && !bound {
		return nil, nil
	}
	if s.Local, err = host.LocalAddresses(ctx); err != nil {
		return nil, err
	}
	var tables inet.PerFamily[*ruleset.Table]
	copy(tables[:], previous)
	for _, f := range inet.Families() {
		if s.IPSets, err = ipset.Read(ctx, dataplane.IPSets(f)); err != nil {
			return nil, err
		}
		tables[f] = s.Table(f, tables[f])
	}
	return tables[:], nil
}
