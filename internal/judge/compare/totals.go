package compare

import (
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/judge/service"
)

// Totals counts a family's service ports and endpoints, at their ClusterIPs.
type Totals struct {
	PortsExpected, PortsProgrammed         int
	EndpointsExpected, EndpointsProgrammed int
	ClusterIPsProgrammed                   int
	// HintsIgnored counts the frontends that use every endpoint although hints apply.
	HintsIgnored int
	// WithCompetingDNAT counts those that another program's DNAT, at the priority of kube-proxy's, may take.
	WithCompetingDNAT int
	// WithLocalPods counts those with an endpoint that is a pod on this node.
	WithLocalPods int
}

// totals is the sum of every frontend's counts, kept up as each one changes.
type totals struct {
	Totals
	// These count frontends.
	wanted, served, forwarded, wrong, untraceable int
	// clusterIPs counts the programmed service ports at each ClusterIP.
	clusterIPs map[netip.Addr]int
}

func newTotals() totals { return totals{clusterIPs: map[netip.Addr]int{}} }

// counts is one frontend's part of the totals.
type counts struct {
	endpointsExpected, endpointsProgrammed int32
	portExpected, portProgrammed           bool
	wanted, served, forwarded              bool
	wrong, untraceable, ignoresHints       bool
	competingDNAT, localPods               bool
}

func countsOf(fr *frontend, diff service.Diff, p *pass) counts {
	forwards := func(o *service.Outcome) bool { return o.Handled && o.Verdicts&service.Forward != 0 }
	n := counts{
		wanted: len(fr.wants) > 0, wrong: fr.wrong(), ignoresHints: diff.HintsIgnored,
		served:        fr.actual.Handled() && (len(fr.wants) > 0 || !p.site.Excludes(fr.Addr)),
		competingDNAT: fr.actual.CompetingDNAT != nil && len(fr.wants) > 0 && !p.exempt(fr),
		untraceable:   fr.actual.Untraceable != nil && !p.exempt(fr),
		forwarded:     fr.actual.Any(forwards),
	}
	isPod := func(e netip.AddrPort) bool { return !slices.Contains(p.site.Local, e.Addr()) }
	n.localPods = slices.ContainsFunc(fr.wants, func(w *service.Want) bool { return slices.ContainsFunc(w.Local, isPod) })
	if fr.owner.Kind != service.ClusterIP {
		return n
	}
	if n.portProgrammed = n.served; n.served {
		fr.actual.Any(func(o *service.Outcome) bool {
			if o.Handled {
				n.endpointsProgrammed = max(n.endpointsProgrammed, int32(len(o.Endpoints)))
			}
			return false
		})
	}
	if n.wanted {
		w := fr.wants[0]
		n.portExpected, n.endpointsExpected = true, int32(len(w.Inside[0].Endpoints))
		// Where several outcomes are right, the one that kube-proxy chose is the one expected.
		several := len(fr.wants) > 1 || w.Optional || len(w.Inside) > 1 || w.Inside[0].AtMost != nil
		if several && !n.wrong && !p.exempt(fr) {
			n.portExpected, n.endpointsExpected = n.portProgrammed, n.endpointsProgrammed
		}
	}
	return n
}

func (t *totals) replace(fr *frontend, n counts) {
	if n != fr.counted {
		t.add(fr.Addr, fr.counted, -1)
		t.add(fr.Addr, n, 1)
		fr.counted = n
	}
}

func (t *totals) add(addr netip.Addr, n counts, sign int) {
	count := func(total *int, is bool) {
		if is {
			*total += sign
		}
	}
	t.EndpointsExpected += sign * int(n.endpointsExpected)
	t.EndpointsProgrammed += sign * int(n.endpointsProgrammed)
	count(&t.PortsExpected, n.portExpected)
	count(&t.PortsProgrammed, n.portProgrammed)
	count(&t.HintsIgnored, n.ignoresHints)
	count(&t.WithCompetingDNAT, n.competingDNAT)
	count(&t.WithLocalPods, n.localPods)
	count(&t.wanted, n.wanted)
	count(&t.served, n.served)
	count(&t.forwarded, n.forwarded)
	count(&t.wrong, n.wrong)
	count(&t.untraceable, n.untraceable)
	countAddr(t.clusterIPs, addr, sign, n.portProgrammed)
	t.ClusterIPsProgrammed = len(t.clusterIPs)
}

func countAddr(counts map[netip.Addr]int, addr netip.Addr, sign int, applies bool) {
	if !applies {
		return
	}
	if counts[addr] += sign; counts[addr] == 0 {
		delete(counts, addr)
	}
}
