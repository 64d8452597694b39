package compare

import (
	"net/netip"
	"slices"
	"time"

	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/service"
)

// FlowGrace is the longest that a flow is excused for following a superseded
// state. kube-proxy deletes such flows only after its next sync, and a count
// taken in between would stand until the next pass over conntrack.
const FlowGrace = 10 * time.Second

// Flows holds, for each UDP frontend, what is wanted there and what lately was.
type Flows map[netip.AddrPort][]past

// Stale reports whether a flow fits no state that was wanted after a time. dst
// and replySrc are equal for a flow without DNAT, which is right only while there is no endpoint.
func (fl Flows) Stale(dst, replySrc netip.AddrPort, after time.Time) bool {
	fits := func(w *service.Want) bool {
		_, found := slices.BinarySearchFunc(w.Serving, replySrc, netip.AddrPort.Compare)
		return found || dst == replySrc && (len(w.Serving) == 0 || w.Optional)
	}
	states, ok := fl[dst]
	return ok && !slices.ContainsFunc(states, func(p past) bool {
		return (p.until.IsZero() || p.until.After(after)) && (len(p.wants) == 0 || slices.ContainsFunc(p.wants, fits))
	})
}

func (f *Family) listUDP(now time.Time) {
	flows := Flows{}
	for fe, fr := range f.fronts {
		if fe.Protocol != inet.UDP || len(fr.wants) == 0 || f.exempt(fr) {
			continue
		}
		states := []past{{wants: fr.wants}}
		for _, p := range slices.Backward(fr.history) {
			if now.Sub(p.until) > FlowGrace {
				break
			}
			states = append(states, p)
		}
		flows[netip.AddrPortFrom(fe.Addr, fe.Port)] = states
	}
	f.summary.UDP, f.reflow = flows, false
}
