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

// udpFrontends is what UDP flows are judged by.
type udpFrontends struct {
	// wants has an empty list for a frontend that was deleted.
	wants map[netip.AddrPort][]*service.Want
	// deleted lists those, oldest first. A flow that keeps sending outlives its Service for ever.
	deleted []netip.AddrPort
	changed bool
}

func (u *udpFrontends) update(fr *frontend) {
	if u.wants == nil {
		u.wants = map[netip.AddrPort][]*service.Want{}
	}
	dst := netip.AddrPortFrom(fr.Addr, fr.Port)
	u.wants[dst], u.changed = fr.wants, true
	if len(fr.wants) > 0 {
		return
	}
	if u.deleted = append(u.deleted, dst); len(u.deleted) > maxDeleted {
		if len(u.wants[u.deleted[0]]) == 0 {
			delete(u.wants, u.deleted[0])
		}
		u.deleted = u.deleted[1:]
	}
}

// Flows holds what is wanted at each UDP frontend, and what lately was. Any goroutine may use it.
type Flows struct {
	wants  map[netip.AddrPort][]*service.Want
	recent []*pastState
	// serviceRange covers every ClusterIP, or is zero.
	serviceRange netip.Prefix
	ignored      []service.Name
}

func (w *wanted) flows(now time.Time, ignored []service.Name) Flows {
	fl := Flows{wants: maps.Clone(w.udp.wants), serviceRange: rangeOf(w.clusterIPs), ignored: ignored}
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
// a Service that is gone. dst and replySrc are equal for a flow without DNAT.
func (fl Flows) Judge(now time.Time, staleAfter time.Duration) func(dst, replySrc netip.AddrPort) bool {
	lately := fl.wantedAfter(now.Add(-min(staleAfter, flowGrace)))
	return func(dst, replySrc netip.AddrPort) bool {
		wants, known := fl.wants[dst]
		if !known && !fl.serviceRange.Contains(dst.Addr()) || len(wants) == 0 && dst == replySrc {
			return false
		}
		fits := func(w *service.Want) bool {
			_, serves := slices.BinarySearchFunc(w.Serving, replySrc, netip.AddrPort.Compare)
			return serves || dst == replySrc && (len(w.Serving) == 0 || w.Optional) || slices.Contains(fl.ignored, w.Service)
		}
		return !slices.ContainsFunc(wants, fits) && !slices.ContainsFunc(lately[dst], fits)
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
			for dst, wants := range fl.wants {
				if len(wants) > 0 && wants[0].Service == state.owner.name {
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
