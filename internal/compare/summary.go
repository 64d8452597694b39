package compare

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/ruleset"
	"proxyhealth_exporter/internal/service"
	"proxyhealth_exporter/internal/trace"
)

// Summary is the result of a comparison.
type Summary struct {
	// Backend is none while kube-proxy has no rules in the family.
	Backend ruleset.Backend
	// Leftovers lists the other backends that hold rules of kube-proxy's.
	Leftovers []ruleset.Backend
	// Tables has the primary ruleset's tables, from the time it was first seen.
	Tables []TableSize
	// Generation counts the changes in effect to the Service rules.
	Generation   uint64
	RulesChanged time.Time
	// Queued is when the wanted table last changed.
	Queued time.Time

	// Mismatches is ordered oldest first.
	Mismatches []*Mismatch
	Fault      *Fault
	// Obstacle describes a rule that stopped a trace, if any did.
	Obstacle string
	// Used is set when a Service has the family, or the kernel serves one in it.
	Used bool
	// ClusterIP is any one of the family's, or zero.
	ClusterIP netip.Addr

	PortsExpected, PortsProgrammed         int
	EndpointsExpected, EndpointsProgrammed int
	ClusterIPsProgrammed                   int
	StarvedInternal, StarvedExternal       int
	// HintsIgnored counts the frontends that use every endpoint although hints apply.
	HintsIgnored int

	ServiceChanges, EndpointChanges   uint64
	ServicesPending, EndpointsPending int
	DriftEvents                       uint64

	UDP Flows
}

// TableSize is the size of kube-proxy's part of a table.
type TableSize struct {
	ID ruleset.TableID
	trace.Size
}

// contribution is one frontend's part of the totals.
type contribution struct {
	endpointsExpected, endpointsProgrammed int32
	portExpected, portProgrammed           bool
	isWanted, isServed, isForwarded        bool
	isWrong, isBlocked, ignoresHints       bool
}

func (f *Family) contributionOf(fr *front, diff service.Diff) contribution {
	c := contribution{
		isWanted: len(fr.wants) > 0, isWrong: fr.mismatch != nil, ignoresHints: diff.HintsIgnored,
		isServed:    fr.actual.Handled() && (len(fr.wants) > 0 || !f.site.Excludes(fr.Addr)),
		isBlocked:   fr.actual.Obstacle != "" && !f.exempt(fr),
		isForwarded: fr.actual.Any(func(o *service.Outcome) bool { return o.Handled && o.Verdicts&service.Forward != 0 }),
	}
	if fr.owner.Kind != service.ClusterIP {
		return c
	}
	if c.portProgrammed = c.isServed; c.isServed {
		fr.actual.Any(func(o *service.Outcome) bool {
			if o.Handled {
				c.endpointsProgrammed = max(c.endpointsProgrammed, int32(len(o.Endpoints)))
			}
			return false
		})
	}
	if c.isWanted {
		w := fr.wants[0]
		c.portExpected, c.endpointsExpected = true, int32(len(w.Inside[0].Endpoints))
		// Where several outcomes are right, the one that kube-proxy chose is the one expected.
		if several := len(fr.wants) > 1 || w.Optional || len(w.Inside) > 1 || w.Inside[0].AtMost != nil; several && !c.isWrong && !f.exempt(fr) {
			c.portExpected, c.endpointsExpected = c.portProgrammed, c.endpointsProgrammed
		}
	}
	return c
}

func (f *Family) contribute(fr *front, c contribution) {
	if c != fr.contribution {
		f.tally(fr, fr.contribution, -1)
		f.tally(fr, c, 1)
		fr.contribution = c
	}
}

func (f *Family) tally(fr *front, c contribution, sign int) {
	count := func(total *int, is bool) {
		if is {
			*total += sign
		}
	}
	s := &f.summary
	s.EndpointsExpected += sign * int(c.endpointsExpected)
	s.EndpointsProgrammed += sign * int(c.endpointsProgrammed)
	count(&s.PortsExpected, c.portExpected)
	count(&s.PortsProgrammed, c.portProgrammed)
	count(&s.HintsIgnored, c.ignoresHints)
	count(&f.wanted, c.isWanted)
	count(&f.served, c.isServed)
	count(&f.forwarded, c.isForwarded)
	count(&f.ownMismatches, c.isWrong)
	count(&f.blocked, c.isBlocked)
	countAddr(f.clusterIPs, fr.Addr, sign, c.portProgrammed)
}

func countAddr(counts map[netip.Addr]int, addr netip.Addr, sign int, applies bool) {
	if !applies {
		return
	}
	if counts[addr] += sign; counts[addr] == 0 {
		delete(counts, addr)
	}
}

func (f *Family) summarise(now time.Time) Summary {
	s, primary := &f.summary, f.installs[f.primary]
	s.Backend, s.Leftovers, s.Tables = ruleset.BackendNone, nil, nil
	if primary.Present() {
		s.Backend = f.primary
	}
	for _, b := range ruleset.Backends() {
		if b != f.primary && f.installs[b] != nil {
			s.Leftovers = append(s.Leftovers, b)
		}
	}
	if f.seen && f.primary != ruleset.BackendIPVS {
		s.Tables = f.tableSizes(primary)
	}
	if f.resort {
		f.listMismatches()
	}
	if f.reflow {
		f.listUDP(now)
	}
	s.Used = f.wanted > 0 || f.served > 0 || len(s.Mismatches) > 0 || s.Fault != nil
	s.ClusterIPsProgrammed = len(f.clusterIPs)
	if f.clusterIPs[s.ClusterIP] == 0 {
		s.ClusterIP = netip.Addr{}
		for s.ClusterIP = range f.clusterIPs {
			break
		}
	}
	s.Obstacle = f.obstacle()
	return *s
}

func (f *Family) tableSizes(primary *install) []TableSize {
	var sizes []TableSize
	for i, id := range f.primary.Tables(f.family) {
		size := primary.census[i].Size
		if id.Name == ruleset.FilterTable && (f.family == inet.IPv6 || f.kubeletsFirewall) {
			kubelet := primary.KubeletSize()
			size.Chains, size.Rules = size.Chains-kubelet.Chains, size.Rules-kubelet.Rules
		}
		sizes = append(sizes, TableSize{id, size})
	}
	return sizes
}

// obstacle returns that of the lowest frontend, so that the message is steady.
func (f *Family) obstacle() string {
	if f.blocked == 0 {
		return ""
	}
	var first *front
	for _, fr := range f.fronts {
		if fr.isBlocked && (first == nil || fr.Compare(first.Frontend) < 0) {
			first = fr
		}
	}
	return first.actual.Obstacle
}

func (f *Family) listMismatches() {
	all := make([]*Mismatch, 0, len(f.wrong))
	services, endpoints := map[service.Name]bool{}, map[service.Name]bool{}
	for fr := range f.wrong {
		if fr.shadow != nil {
			all = append(all, fr.shadow)
		}
		m := fr.mismatch
		if m == nil {
			continue
		}
		if all = append(all, m); m.causes&serviceChange != 0 {
			services[m.Service] = true
		}
		if m.causes&endpointChange != 0 {
			endpoints[m.Service] = true
		}
	}
	slices.SortFunc(all, func(a, b *Mismatch) int {
		if c := a.Since.Compare(b.Since); c != 0 {
			return c
		}
		return cmp.Or(a.Service.Compare(b.Service), cmp.Compare(a.Kind, b.Kind), a.Frontend.Compare(b.Frontend), cmp.Compare(a.Leftover, b.Leftover))
	})
	f.summary.Mismatches, f.summary.ServicesPending, f.summary.EndpointsPending = all, len(services), len(endpoints)
	f.resort = false
}

// Route is where one frontend's traffic goes.
type Route struct {
	Frontend service.Frontend
	service.Owner
	Actual *service.Actual
	// Mismatch is nil if the primary ruleset has the frontend right.
	Mismatch *Mismatch
}

// Routes returns the frontends of the Services that pass a test, in order.
func (f *Family) Routes(test func(service.Name) bool) []Route {
	var routes []Route
	for fe, fr := range f.fronts {
		if (fr.isWanted || fr.isServed || fr.isWrong) && test(fr.owner.Service) {
			routes = append(routes, Route{fe, fr.owner, fr.actual, fr.mismatch})
		}
	}
	slices.SortFunc(routes, func(a, b Route) int {
		return cmp.Or(a.Service.Compare(b.Service), cmp.Compare(a.PortName, b.PortName), cmp.Compare(a.Kind, b.Kind), a.Frontend.Compare(b.Frontend))
	})
	return routes
}
