package compare

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/trace"
	"proxyhealth_exporter/internal/node/inet"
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
	// Used is set when a Service has the family, or the kernel serves one in it.
	Used bool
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

// Ruleset describes kube-proxy's rules in the kernel.
type Ruleset struct {
	// Backend is none while kube-proxy has no rules in the family, and Judged is then the one that should have them.
	Backend, Judged dataplane.Backend
	// Leftovers lists the other backends that hold rules of kube-proxy's.
	Leftovers []dataplane.Backend
	// Tables has the backend's tables, from the time that they were first seen.
	Tables []TableSize
	// Generation counts the changes in effect to the Service rules.
	Generation   uint64
	RulesChanged time.Time
	// AsOf is the time up to which the rules have been read. Ages are counted to it.
	AsOf time.Time
	all  []*ruleset.Table
}

// Table returns any program's table as it was compared, or nil.
func (r *Ruleset) Table(id ruleset.TableID) *ruleset.Table { return findTable(r.all, id) }

// Tool returns the backend whose tool shows any program's table.
func (r *Ruleset) Tool(id ruleset.TableID) dataplane.Backend { return dataplane.ToolAmong(r.all, id) }

func findTable(tables []*ruleset.Table, id ruleset.TableID) *ruleset.Table {
	if i := slices.IndexFunc(tables, func(t *ruleset.Table) bool { return t.ID == id }); i >= 0 {
		return tables[i]
	}
	return nil
}

// TableSize is the size of kube-proxy's part of a table.
type TableSize struct {
	ID ruleset.TableID
	trace.Size
	// Written counts the rules that kube-proxy has written to it since start-up.
	Written uint64
}

func (c *Comparison) summarise(p *pass) {
	s := &c.summary
	s.Ruleset, s.Activity, s.Totals = c.ruleset(p), c.wanted.Activity, c.totals.Totals
	s.Blockage, s.HealthPorts = c.listBlocks(p, s.AsOf), c.ports.summary
	s.Unreachable = c.listUnreachable(p, s.AsOf)
	if c.frontends.relist {
		c.listMismatches(p)
	}
	s.Fault, s.Obstacle, s.CompetingDNAT, s.Unserved = c.structure.fault, nil, ruleset.RuleRef{}, c.kernel.site.Unserved
	if c.totals.untraceable > 0 {
		s.Obstacle = c.lowest(func(n counts) bool { return n.untraceable }).actual.Untraceable
	}
	if c.totals.WithCompetingDNAT > 0 {
		s.CompetingDNAT = *c.lowest(func(n counts) bool { return n.competingDNAT }).actual.CompetingDNAT
	}
	s.Used = c.totals.wanted > 0 || c.totals.served > 0 || len(s.Mismatches) > 0 || s.Fault != nil
	if c.totals.clusterIPs[s.ClusterIP] == 0 {
		s.ClusterIP = netip.Addr{}
		for s.ClusterIP = range c.totals.clusterIPs {
			break
		}
	}
	s.DriftEvents, s.UnconfirmedDrift, s.Changes = c.drift.count, c.drift.unconfirmed(p.At), c.drift.changes
	s.Programmed = c.latency.finished(&c.frontends)
	if c.udp.changed || c.wanted.rangeChanged {
		c.wanted.rangeChanged = false
		s.UDP, c.udp.changed = c.flows(p.At), false
	}
}

func (c *Comparison) ruleset(p *pass) Ruleset {
	k := &c.kernel
	r := Ruleset{Backend: dataplane.BackendNone, Judged: k.primary, Generation: k.generation, RulesChanged: k.changedAt, all: k.tables}
	if k.inUse().Present() {
		r.Backend = k.primary
	}
	for _, b := range dataplane.Backends() {
		if b != k.primary && k.installs[b] != nil {
			r.Leftovers = append(r.Leftovers, b)
		}
	}
	if k.seen && k.primary != dataplane.BackendIPVS {
		r.Tables = c.tableSizes(p)
	}
	// While no backend has rules, they could appear in any.
	r.AsOf = p.At
	for _, reader := range p.Rules[c.family] {
		holds := r.Backend == dataplane.BackendNone || slices.Contains(reader.Backends, r.Backend)
		if p.Saved == nil && holds && !reader.Status.Absent() {
			r.AsOf = earlier(r.AsOf, reader.Status.AsOf)
		}
	}
	return r
}

func (c *Comparison) tableSizes(p *pass) []TableSize {
	// kube-proxy leaves one filter chain to the kubelet, unless it serves NodePorts on 127.0.0.1.
	config := p.KubeProxy.Proxy.Config
	kubeletsChain := c.family == inet.IPv6 || config != nil && config.NoLocalhostNodePorts
	primary, written := c.kernel.inUse(), p.RulesOf(c.family, c.kernel.primary).Written
	var sizes []TableSize
	for i, id := range c.kernel.primary.Tables(c.family) {
		size := primary.census[i].Size
		if id.Name == dataplane.FilterTable && kubeletsChain {
			kubelet := trace.SizeOf(primary.KubeletChain())
			size.Chains, size.Rules = size.Chains-kubelet.Chains, size.Rules-kubelet.Rules
		}
		sizes = append(sizes, TableSize{id, size, written[id]})
	}
	return sizes
}

// lowest returns the lowest frontend that passes a test, so that a message about it is steady. There must be one.
func (c *Comparison) lowest(test func(counts) bool) (first *frontend) {
	for _, fr := range c.frontends.all {
		if test(fr.counted) && (first == nil || fr.Compare(first.Frontend) < 0) {
			first = fr
		}
	}
	return first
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
