// Package ipvs polls IPVS over generic netlink.
package ipvs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/cloudflare/ipvs"

	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/kernel/host"
	"proxyhealth_exporter/internal/ruleset"
	"proxyhealth_exporter/internal/source"
)

// idleFactor spaces polls by their CPU time.
const idleFactor = 40

// Poller keeps a snapshot of IPVS current.
type Poller struct {
	beat   time.Duration
	notify func()
	latest source.Latest[ruleset.Snapshot]

	// These belong to Run.
	snapshot ruleset.Snapshot
	client   ipvs.Client
	listed   []ipvs.Service
}

// New returns a Poller that polls at each beat at most, and calls notify, which
// must not block, when its tables or its error change.
func New(beat time.Duration, notify func()) *Poller { return &Poller{beat: beat, notify: notify} }

// Snapshot returns the latest poll, which is one for both families.
func (p *Poller) Snapshot(inet.Family) ruleset.Snapshot { return p.latest.Load() }

// Run polls until ctx ends.
func (p *Poller) Run(ctx context.Context) {
	defer p.hangUp()
	for {
		before, start := p.snapshot, time.Now()
		var err error
		cost := source.CPUTime(func() { err = p.poll(ctx) })
		if err != nil {
			p.hangUp()
		}
		p.snapshot.Status = p.snapshot.Status.Record(start, err)
		p.latest.Store(p.snapshot)
		if p.snapshot.Changed != before.Changed || p.snapshot.Status.Up() != before.Status.Up() || !before.Status.Tried {
			p.notify()
		}
		if !source.Sleep(ctx, max(source.NextBeat(p.beat), idleFactor*cost)) {
			return
		}
	}
}

func (p *Poller) hangUp() {
	if c, ok := p.client.(io.Closer); ok {
		_ = c.Close()
	}
	p.client = nil
}

func (p *Poller) poll(ctx context.Context) error {
	// Asking generic netlink for IPVS would load the module.
	if _, err := os.Stat("/proc/net/ip_vs"); errors.Is(err, fs.ErrNotExist) {
		p.publish(nil)
		return fmt.Errorf("IPVS: %w", source.ErrAbsent)
	}
	// Without kube-proxy's device, IPVS is some other program's.
	if p.snapshot.Tables == nil && !host.HasInterface(host.IPVSDevice) {
		return nil
	}
	servers, err := p.read(ctx)
	if err != nil {
		return fmt.Errorf("read IPVS: %w", err)
	}
	own, bound, err := host.Addresses()
	if err != nil {
		return err
	}
	var tables []*ruleset.Table
	if len(servers) > 0 || host.HasInterface(host.IPVSDevice) {
		local := slices.Concat(own, bound)
		for i, f := range inet.Families() {
			var previous *ruleset.Table
			if p.snapshot.Tables != nil {
				previous = p.snapshot.Tables[i]
			}
			tables = append(tables, buildTable(f, servers, local, previous))
		}
	}
	p.publish(tables)
	return nil
}

func (p *Poller) publish(tables []*ruleset.Table) {
	if !slices.Equal(tables, p.snapshot.Tables) {
		p.snapshot.Tables, p.snapshot.Changed = tables, time.Now()
	}
}

func keyOf(s ipvs.Service) ruleset.Key {
	return ruleset.Key{Dst: s.Address, Protocol: inet.Protocol(s.Protocol), Port: s.Port}
}

// read returns every virtual server. The library gives os.ErrNotExist for an empty list.
func (p *Poller) read(ctx context.Context) (map[ruleset.Key]*ruleset.Balance, error) {
	if p.client == nil {
		client, err := ipvs.New()
		if err != nil {
			return nil, err
		}
		p.client = client
	}
	services, err := p.client.Services()
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, err
	}
	found := make(map[ruleset.Key]ipvs.Service, len(services))
	for _, s := range services {
		if s.FWMark == 0 {
			found[keyOf(s.Service)] = s.Service
		}
	}
	// A long list can skip an entry while others change, so ask for those that seem gone.
	for _, s := range p.listed {
		if _, ok := found[keyOf(s)]; !ok {
			if still, err := p.client.Service(s); err == nil {
				found[keyOf(s)] = still.Service
			}
		}
	}

	p.listed = p.listed[:0]
	servers := make(map[ruleset.Key]*ruleset.Balance, len(found))
	for key, s := range found {
		destinations, err := p.client.Destinations(s)
		if err != nil && !errors.Is(err, os.ErrNotExist) {
			return nil, fmt.Errorf("real servers of %v: %w", netip.AddrPortFrom(s.Address, s.Port), err)
		}
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
		servers[key], p.listed = balance(s, destinations), append(p.listed, s)
	}
	return servers, nil
}

func balance(s ipvs.Service, destinations []ipvs.DestinationExtended) *ruleset.Balance {
	b := &ruleset.Balance{}
	if s.Flags&ipvs.ServicePersistent != 0 {
		b.Affinity = time.Duration(s.Timeout) * time.Second
	}
	var weight uint32
	for _, d := range destinations {
		if d.Weight == 0 {
			continue // draining: it gets no new connection
		}
		b.Skewed = b.Skewed || weight != 0 && d.Weight != weight || d.FwdMethod != ipvs.Masquerade
		weight = d.Weight
		b.Servers = append(b.Servers, netip.AddrPortFrom(d.Address, d.Port))
	}
	slices.SortFunc(b.Servers, netip.AddrPort.Compare)
	return b
}
