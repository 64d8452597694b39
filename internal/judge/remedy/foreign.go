package remedy

import (
	"net/netip"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/whatif"
)

// deleteRule returns the command that deletes another program's rule, or none.
func (p *planner) deleteRule(m *compare.Mismatch) []string {
	if !p.takesOnlyFrontend(m) {
		return nil
	}
	edits := []Edit{deleteRule{m.ForeignRule}}
	result := p.compare(Apply(p.state, edits))
	if len(result.Changes) == 0 {
		return nil
	}
	return p.adopt(edits, result, func(c *whatif.Change) bool {
		return !c.Worsens() && c.Targets[0].Addr == m.Frontend.Addr
	})
}

// takesOnlyFrontend reports whether a mismatch's foreign rule is for that frontend, or for its Service's own address.
// Deleting any wider rule would also change what becomes of traffic that is no Service's, and that is only sampled.
func (p *planner) takesOnlyFrontend(m *compare.Mismatch) bool {
	table := p.f.Table(m.ForeignRule.Table)
	if table == nil {
		return false
	}
	rule := table.Rule(m.ForeignRule)
	if rule == nil {
		return false
	}
	d, fe := rule.Destination(), m.Frontend
	return d.Prefix == netip.PrefixFrom(fe.Addr, fe.Addr.BitLen()) &&
		(m.Kind == service.ClusterIP || d.Protocol == fe.Protocol && d.Port == fe.Port)
}
