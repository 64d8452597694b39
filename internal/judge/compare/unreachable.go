package compare

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"proxyhealth_exporter/internal/judge/service"
)

// Unreachable is an endpoint that kube-proxy serves as the API says, and that no connection from this node gets to.
type Unreachable struct {
	Service service.Name
	service.Unreachable
}

// unreachable is what the rules and routes show of one frontend's endpoints.
type unreachable struct {
	endpoints []service.Unreachable
	// since is zero if they were so when first seen.
	since time.Time
}

// sortBlocks returns the blocks of a frontend that stop connections to pods, and the endpoints of those that don't.
func sortBlocks(fr *frontend, site *service.Site) (blocks []service.Block, others []service.Unreachable) {
	mayBePod := func(e netip.AddrPort) bool { return site.MayBePod(e, fr.wants) }
	for _, b := range service.Blocks(fr.actual, fr.owner.Kind) {
		endpoints := fr.actual.BlockedEndpoints(b.Origin)
		if b.ToFrontend || slices.ContainsFunc(endpoints, mayBePod) {
			blocks = append(blocks, b)
			continue
		}
		for _, e := range endpoints {
			others = append(others, service.Unreachable{Endpoint: e, Why: service.HostStopsIt})
		}
	}
	return blocks, others
}

// updateUnreachable takes in a frontend's endpoints, after its blocks. stopped is what sortBlocks left out of those.
func (bs *blocks) updateUnreachable(fr *frontend, stopped []service.Unreachable, p *pass) {
	old := bs.unreachable[fr]
	delete(bs.unreachable, fr)
	hasNoRoute := func(b timedBlock) bool { return b.Cause == service.CauseNoRoute && !b.ToFrontend }
	if fr.wrong() || slices.ContainsFunc(fr.blocks, hasNoRoute) {
		return // it is reported as something worse
	}
	now := unreachable{endpoints: stopped, since: old.since}
	fr.actual.Any(func(o *service.Outcome) bool {
		now.endpoints = append(now.endpoints, o.Unreachable...)
		return false
	})
	// While pods come and go, some endpoint may always be without a route, but none for long.
	lasts := func(u service.Unreachable) bool { return slices.Contains(old.endpoints, u) }
	if !slices.ContainsFunc(now.endpoints, lasts) {
		if now.since = p.At; p.inherited {
			now.since = time.Time{}
		}
	}
	if len(now.endpoints) > 0 || slices.ContainsFunc(fr.wants, func(w *service.Want) bool { return len(w.Unproven) > 0 }) {
		bs.unreachable[fr] = now
	}
}

// listUnreachable returns each such endpoint of each Service once, in order. clusterIPs holds those that are wanted.
func (bs *blocks) listUnreachable(p *pass, asOf time.Time, clusterIPs map[netip.Addr]int) (all []Unreachable) {
	for fr, found := range bs.unreachable {
		if asOf.Sub(found.since) > p.StaleAfter {
			for _, u := range found.endpoints {
				all = append(all, Unreachable{fr.owner.Service, u})
			}
		}
		// No rule need stop these, so they are found in the API.
		for _, w := range fr.wants {
			for _, e := range w.Unproven {
				if clusterIPs[e.Addr()] > 0 && slices.Contains(fr.actual.Node.Endpoints, e) {
					all = append(all, Unreachable{w.Service, service.Unreachable{Endpoint: e, Why: service.IsClusterIP}})
				}
			}
		}
	}
	slices.SortFunc(all, func(a, b Unreachable) int {
		return cmp.Or(a.Service.Compare(b.Service), a.Endpoint.Compare(b.Endpoint), cmp.Compare(a.Why, b.Why))
	})
	return slices.CompactFunc(all, func(a, b Unreachable) bool { return a.Service == b.Service && a.Endpoint == b.Endpoint })
}
