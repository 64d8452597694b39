package compare

import (
	"maps"
	"net/netip"
	"slices"
	"time"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
)

const (
	// flowGrace is the longest that a flow is excused for following a superseded
	// state. kube-proxy deletes such flows only after its next sync, and a count
	// taken in between would stand until the next pass over conntrack.
	flowGrace = 10 * time.Second
	// maxDeleted bounds the memory of UDP frontends that are gone.
	maxDeleted = 4096
)

// udpFrontend is what UDP flows to one frontend are judged by. It has no wants once it is deleted.
type udpFrontend struct {
	wants []*service.Want
	// service is whose it is, or last was.
	service service.Name
}

// udpFrontends holds them all.
type udpFrontends struct {
	all map[netip.AddrPort]udpFrontend
	// deleted lists those that were, oldest first. A flow that keeps sending outlives its Service for ever.
	deleted []netip.AddrPort
	changed bool
}

func (u *udpFrontends) update(fr *frontend) {
	if u.all == nil {
		u.all = map[netip.AddrPort]udpFrontend{}
	}
	dst := netip.AddrPortFrom(fr.Addr, fr.Port)
	if u.changed = true; len(fr.wants) > 0 {
		u.all[dst] = udpFrontend{fr.wants, fr.wants[0].Service}
		return
	}
	u.all[dst] = udpFrontend{service: u.all[dst].service}
	if u.deleted = append(u.deleted, dst); len(u.deleted) > maxDeleted {
		if len(u.all[u.deleted[0]].wants) == 0 {
			delete(u.all, u.deleted[0])
		}
		u.deleted = u.deleted[1:]
	}
}

// Flows holds what is wanted at each UDP frontend, and what lately was. Any goroutine may use it.
type Flows struct {
	frontends map[netip.AddrPort]udpFrontend
	recent    []*pastState
	// serviceRange covers every ClusterIP, or is zero.
	serviceRange netip.Prefix
	ignored      []service.Name
}

func (w *wanted) flows(now time.Time, ignored []service.Name) Flows {
	fl := Flows{frontends: maps.Clone(w.udp.all), serviceRange: rangeOf(w.clusterIPs), ignored: ignored}
	for _, state := range slices.Backward(w.history.states) {
		if now.Sub(state.until) > flowGrace {
			break
		}
		fl.recent = append(fl.recent, state)
	}
	return fl
}

// rangeOf guesses the Service range, which the exporter is not told, as the
// smallest prefix around some ClusterIPs. It returns zero if they are too far apart to share one.
func rangeOf(clusterIPs map[netip.Addr]int) (around netip.Prefix) {
	const mostHostBits = 20 // the API server's limit, before ServiceCIDRs
	for a := range clusterIPs {
		if !around.IsValid() {
			around = netip.PrefixFrom(a, a.BitLen())
		}
		for !around.Contains(a) {
			if a.BitLen()-around.Bits() == mostHostBits {
				return netip.Prefix{}
			}
			around = netip.PrefixFrom(around.Addr(), around.Bits()-1).Masked()
		}
	}
	return around
}

// Judge returns a test of whether a UDP flow is stale at a time: pinned to something
// that is no endpoint, untranslated although there are endpoints, or translated for
// a Service that is gone. dst and replySrc are equal for a flow without DNAT. The test also names the Service, if it can.
func (fl Flows) Judge(now time.Time, staleAfter time.Duration) func(dst, replySrc netip.AddrPort) (service.Name, bool) {
	lately := fl.wantedAfter(now.Add(-min(staleAfter, flowGrace)))
	return func(dst, replySrc netip.AddrPort) (service.Name, bool) {
		fr, known := fl.frontends[dst]
		if !known && !fl.serviceRange.Contains(dst.Addr()) || len(fr.wants) == 0 && dst == replySrc {
			return service.Name{}, false
		}
		fits := func(w *service.Want) bool {
			_, serves := slices.BinarySearchFunc(w.Serving, replySrc, netip.AddrPort.Compare)
			return serves || dst == replySrc && (len(w.Serving) == 0 || w.Optional) || slices.Contains(fl.ignored, w.Service)
		}
		return fr.service, !slices.ContainsFunc(fr.wants, fits) && !slices.ContainsFunc(lately[dst], fits)
	}
}

// wantedAfter derives the states that ended after a time.
func (fl Flows) wantedAfter(after time.Time) map[netip.AddrPort][]*service.Want {
	lately := map[netip.AddrPort][]*service.Want{}
	isUDP := func(p service.Port) bool { return p.Protocol == inet.UDP }
	for _, state := range fl.recent {
		if !state.until.After(after) {
			break
		}
		if state.service == nil { // a new Service, whose frontends had no rules until then
			for dst, fr := range fl.frontends {
				if len(fr.wants) > 0 && fr.service == state.owner.name {
					lately[dst] = append(lately[dst], &service.Want{})
				}
			}
		} else if slices.ContainsFunc(state.service.Ports, isUDP) {
			for _, claim := range state.plan().Claims {
				if fe := claim.Frontend; fe.Protocol == inet.UDP {
					dst := netip.AddrPortFrom(fe.Addr, fe.Port)
					lately[dst] = append(lately[dst], claim.Want)
				}
			}
		}
	}
	return lately
}
