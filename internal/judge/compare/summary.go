package compare

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/ruleset"
)

// Summary is the result of a comparison.
type Summary struct {
	Ruleset
	Activity
	Totals
	Blockage
	HealthPorts

	// Mismatches is ordered oldest first.
	Mismatches []*Mismatch
	// ServicesPending and EndpointsPending count the Services with a change of that kind that the kernel lacks.
	ServicesPending, EndpointsPending int
	Fault                             *Fault
	// Obstacle is a rule that stopped a trace, if any did.
	Obstacle *service.Obstacle
	// CompetingDNAT is a rule that is counted in [Totals.WithCompetingDNAT], if any is.
	CompetingDNAT ruleset.RuleRef
	// Unserved lists the node's new addresses on which kube-proxy should serve NodePorts, and doesn't yet.
	Unserved []netip.Addr
	// Unreachable is in the order of the Services' names.
	Unreachable []Unreachable
	// Served is nil unless something is wrong whose remedy would have to be tried out first.
	Served *Served
	// Used is set when a Service has the family, or the kernel serves one in it.
	Used bool
	// Forwards is set when the kernel sends some frontend's traffic to an endpoint.
	Forwards bool
	// ClusterIP is any one of the family's, or zero.
	ClusterIP netip.Addr

	DriftEvents uint64
	// UnconfirmedDrift names a Service whose view must be confirmed before a drift event counts, or is nil.
	UnconfirmedDrift *service.Name
	// Changes holds the latest edits that broke or repaired frontends, oldest first.
	Changes []Change
	// Programmed holds how long each endpoint change took that reached the kernel in this pass.
	Programmed []time.Duration
	UDP        Flows
}

func (c *Comparison) summarise(p *pass) {
	s, totals, blocks := &c.summary, &c.frontends.totals, &c.frontends.blocks
	s.Ruleset, s.Activity, s.Totals = c.kernel.ruleset(p), c.wanted.Activity, totals.Totals
	s.Blockage, s.HealthPorts = blocks.list(p, s.AsOf), c.ports.summary
	s.Unreachable = blocks.listUnreachable(p, s.AsOf, c.wanted.clusterIPs)
	if c.frontends.relist {
		c.listMismatches(p)
	}
	s.Fault, s.Obstacle, s.CompetingDNAT, s.Unserved = c.structure.fault, nil, ruleset.RuleRef{}, c.kernel.site.Unserved
	if totals.untraceable > 0 {
		s.Obstacle = c.frontends.lowest(func(n counts) bool { return n.untraceable }).actual.Untraceable
	}
	if totals.WithCompetingDNAT > 0 {
		s.CompetingDNAT = *c.frontends.lowest(func(n counts) bool { return n.competingDNAT }).actual.CompetingDNAT
	}
	isOthersWork := func(m *Mismatch) bool { return !m.ForeignRule.IsZero() || m.Reason == service.Shadowed }
	if s.Served = nil; len(s.Blocks) > 0 || s.Fault != nil || slices.ContainsFunc(s.Mismatches, isOthersWork) {
		s.Served = c.Served()
	}
	s.Forwards = totals.forwarded > 0
	s.Used = totals.wanted > 0 || totals.served > 0 || len(s.Mismatches) > 0 || s.Fault != nil
	if totals.clusterIPs[s.ClusterIP] == 0 {
		s.ClusterIP = netip.Addr{}
		for s.ClusterIP = range totals.clusterIPs {
			break
		}
	}
	s.DriftEvents, s.UnconfirmedDrift, s.Changes = c.drift.count, c.drift.unconfirmed(p.At), c.changes.changes
	s.Programmed = c.wanted.latency.finished(c.frontends)
	if w := c.wanted; w.udp.changed || w.rangeChanged {
		w.udp.changed, w.rangeChanged = false, false
		s.UDP = w.flows(p.At, c.ignored)
	}
}

// listMismatches leaves out a frontend that is right for the moment, unless it has been, or may have been, wrong for too long.
func (c *Comparison) listMismatches(p *pass) {
	all := c.ports.mismatches()
	services, endpoints := map[service.Name]bool{}, map[service.Name]bool{}
	for fr := range c.frontends.mismatched {
		for _, m := range [...]*Mismatch{fr.mismatch, fr.shadow} {
			if m != nil && (!m.Agrees() || m.Inherited || m.Age(p.At) > p.StaleAfter) {
				all = append(all, m)
			}
		}
		if fr.wrong() && fr.mismatch.causes&serviceChange != 0 {
			services[fr.mismatch.Service] = true
		}
		if fr.wrong() && fr.mismatch.causes&endpointChange != 0 {
			endpoints[fr.mismatch.Service] = true
		}
	}
	slices.SortFunc(all, func(a, b *Mismatch) int {
		if order := a.Since.Compare(b.Since); order != 0 {
			return order
		}
		if a.Service != b.Service {
			return a.Service.Compare(b.Service)
		}
		if a.Frontend == b.Frontend && a.Kind == b.Kind {
			return cmp.Compare(a.Leftover, b.Leftover)
		}
		return cmp.Or(cmp.Compare(a.Kind, b.Kind), a.Frontend.Compare(b.Frontend))
	})
	c.summary.Mismatches, c.summary.ServicesPending, c.summary.EndpointsPending = all, len(services), len(endpoints)
	c.frontends.relist = false
}
