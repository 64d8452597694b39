package ipvs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"slices"

	"github.com/cloudflare/ipvs"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

// serverLister is the part of the library that is used. It gives os.ErrNotExist for an empty list.
type serverLister interface {
	io.Closer
	Services() ([]ipvs.ServiceExtended, error)
	Service(ipvs.Service) (ipvs.ServiceExtended, error)
}

// client reads IPVS.
type client interface {
	serverLister
	Destinations(ipvs.Service) ([]ipvs.DestinationExtended, error)
}

// serverReader lists the virtual servers.
type serverReader struct {
	dial func(context.Context) (client, error)
	// listed is what the last read found.
	listed []ipvs.Service
}

func keyOf(s ipvs.Service) ruleset.Key {
	return ruleset.Key{Dst: s.Address, Protocol: inet.Protocol(s.Protocol), Port: s.Port}
}

// list returns the virtual servers, and a client that lasts until ctx ends.
func (r *serverReader) list(ctx context.Context) (client, []ipvs.ServiceExtended, error) {
	c, err := r.dial(ctx)
	if err != nil {
		return nil, nil, err
	}
	// The library has no deadline, but closing its socket ends a request.
	context.AfterFunc(ctx, func() { _ = c.Close() })
	services, err := c.Services()
	if errors.Is(err, os.ErrNotExist) {
		err = nil
	}
	return c, services, err
}

func (r *serverReader) read(ctx context.Context) ([]VirtualServer, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	c, services, err := r.list(ctx)
	if err != nil {
		return nil, err
	}
	found := make(map[ruleset.Key]ipvs.Service, len(services))
	for _, s := range services {
		if s.FWMark == 0 {
			found[keyOf(s.Service)] = s.Service
		}
	}
	// A long list can skip an entry while others change, and IPVS never sets
	// NLM_F_DUMP_INTR to say so. Ask for each one that seems gone.
	for _, s := range r.listed {
		if _, ok := found[keyOf(s)]; !ok {
			if still, err := c.Service(s); err == nil {
				found[keyOf(s)] = still.Service
			}
		}
	}

	r.listed = r.listed[:0]
	servers := make([]VirtualServer, 0, len(found))
	for _, s := range found {
		destinations, err := c.Destinations(s)
		if err != nil {
			return nil, fmt.Errorf("real servers of %v: %w", netip.AddrPortFrom(s.Address, s.Port), err)
		}
		servers, r.listed = append(servers, virtualServer(s, destinations)), append(r.listed, s)
	}
	return servers, nil
}

func virtualServer(s ipvs.Service, destinations []ipvs.DestinationExtended) VirtualServer {
	v := VirtualServer{Address: netip.AddrPortFrom(s.Address, s.Port), Protocol: inet.Protocol(s.Protocol)}
	if s.Flags&ipvs.ServicePersistent != 0 {
		v.AffinitySeconds = s.Timeout
	}
	addressOf := func(d ipvs.DestinationExtended) netip.AddrPort { return netip.AddrPortFrom(d.Address, d.Port) }
	slices.SortFunc(destinations, func(a, b ipvs.DestinationExtended) int { return addressOf(a).Compare(addressOf(b)) })
	var weights []uint32
	for _, d := range destinations {
		if d.Weight > 0 { // or it is draining, and gets no new connection
			v.Real, weights = append(v.Real, addressOf(d)), append(weights, d.Weight)
			v.NotNAT = v.NotNAT || d.FwdMethod != ipvs.Masquerade
		}
	}
	if len(weights) > 0 && slices.Min(weights) != slices.Max(weights) && heedsWeights(s.Scheduler) {
		v.Weights = weights
	}
	return v
}

// heedsWeights follows ipvsadm(8). kube-proxy's default is rr.
func heedsWeights(scheduler string) bool {
	return scheduler != "rr" && scheduler != "lc" && scheduler != "dh"
}
