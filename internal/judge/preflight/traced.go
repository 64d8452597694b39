package preflight

import (
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/remedy"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/trace"
	"proxyhealth_exporter/internal/judge/whatif"
	"proxyhealth_exporter/internal/node/inet"
)

// traceFindings returns those for the connections whose fate would change.
func (m *move) traceFindings() (findings []Finding) {
	m.Result = whatif.Between(m.Before, m.After, m.Options)
	// What is lost with an address is told once for that address, whatever else stands in the way there.
	unserved := func(c whatif.Calls) bool {
		t := &c.Targets[0]
		return t.Use != whatif.ForOther && t.OnNode && !m.After.Site.Listeners.Has(t.Addr)
	}
	var lost, others []whatif.Change
	for _, c := range m.Changes {
		switch wrongNow, _ := c.Targets[0].Mismatch(); {
		case unserved(c.Calls) && c.Before.Status == trace.Arrives:
			lost = append(lost, c)
		case wrongNow == nil || c.Worsens() || !c.Before.Own: // any restart would mend the rest
			others = append(others, c)
		}
	}
	m.Undecided = slices.DeleteFunc(m.Undecided, func(u whatif.Undecided) bool { return unserved(u.Calls) })

	var commands []string
	if slices.ContainsFunc(others, func(c whatif.Change) bool { return remedy.IsClosedByFirewall(&c) }) {
		commands = (&remedy.Writer{Report: m.Report, Family: m.family, Text: m.Text}).Commands(m.KeepOpen())
	}
	for _, c := range whatif.Group(others) {
		f := m.findingOf(&c)
		if remedy.IsClosedByFirewall(&c) {
			f.Commands = commands
		}
		findings = append(findings, f)
	}
	return slices.Concat(findings, m.lostAddresses(lost), m.orderFindings())
}

func (m *move) findingOf(c *whatif.Change) Finding {
	blamed := c.Blamed()
	f := Finding{Effect: Breaks, Family: &m.family, Change: c, Use: m.useOf(c.Targets)}
	if !blamed.Own {
		f.Rule = blamed.Rule
	}
	switch before, after := c.Before.Status, c.After.Status; {
	case before == after:
		f.Kind, f.Effect = Source, Changes
	case before == trace.Stopped:
		f.Kind, f.Effect = Opens, Changes
	case after == trace.Arrives, before == trace.Diverted && c.After.Own && c.Targets[0].Use == whatif.ToService:
		f.Kind, f.Rule = NATOrder, c.Before.Rule
	case after == trace.Diverted, !blamed.Own && blamed.Cause == service.CauseUntranslated:
		f.Kind = NATOrder
	case blamed.Cause == service.CauseFirewall:
		if f.Kind = Firewall; c.Targets[0].Use == whatif.ToHealthCheck {
			f.Kind = HealthCheckClosed
		}
		f.Firewall = remedy.FirewallOf(&m.Report.Families[m.family], f.Rule)
	case blamed.Own && blamed.Rule.Chain == dataplane.RangeGuardChain && c.Targets[0].Use == whatif.ForOther:
		f.Kind = ServiceRange
	case blamed.Own:
		f.Kind = TrafficPolicy
	default:
		f.Kind = Host
	}
	return f
}

// lostAddresses returns the findings for NodePorts on addresses that would no longer serve them. Every node loses
// some, so they break only where they are seen to be in use.
func (m *move) lostAddresses(lost []whatif.Change) (findings []Finding) {
	byAddress := map[netip.Addr]*whatif.Change{}
	var addrs []netip.Addr
	for _, c := range whatif.Group(lost) {
		for _, t := range c.Targets {
			if t.Addr.IsLoopback() && t.Protocol == inet.TCP && listensOnLocalhost(m.config, m.Report.KubeProxy.Proxy.Version) {
				continue
			}
			if byAddress[t.Addr] == nil {
				addrs, byAddress[t.Addr] = append(addrs, t.Addr), &whatif.Change{Before: c.Before, After: c.After}
				byAddress[t.Addr].From = c.From
			}
			all := byAddress[t.Addr]
			all.Targets, all.From = append(all.Targets, t), min(all.From, c.From)
		}
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	for _, a := range addrs {
		c := byAddress[a]
		c.Targets = whatif.Distinct(c.Targets)
		f := Finding{Kind: NodePortAddress, Effect: Changes, Family: &m.family, Change: c, Rule: m.old.NodePortRule()}
		f.Use, f.Settings = m.useOf(c.Targets), onEveryAddress()
		if a.IsLoopback() {
			f.Kind, f.Settings = LocalhostNodePort, onLocalhost(m.config, m.Report.KubeProxy.Proxy.Version)
			f.Use.addCounter(m.Details.Counters, dataplane.LocalhostObject)
		}
		if f.Use.Connections > 0 || f.Use.Packets > 0 {
			f.Effect = Breaks
		}
		at := slices.IndexFunc(findings, func(g Finding) bool { return g.Kind == f.Kind && g.Effect == f.Effect })
		if at < 0 {
			at, findings = len(findings), append(findings, f)
		} else {
			findings[at].Change.Targets = append(findings[at].Change.Targets, c.Targets...)
			findings[at].Use = m.useOf(findings[at].Change.Targets)
		}
		findings[at].Names = append(findings[at].Names, a.String())
	}
	return findings
}

// orderFindings returns what would change if other programs' NAT came to run ahead of kube-proxy's.
// It does when those attach their chains later, as they may at the next boot.
func (m *move) orderFindings() (findings []Finding) {
	other := m.inTheOtherOrder()
	if other == nil {
		return nil
	}
	type call struct {
		to   service.Frontend
		from service.Origin
	}
	reported := map[call]bool{}
	for _, c := range m.Changes {
		for _, t := range c.Targets {
			reported[call{t.Frontend, c.From}] = true
		}
	}
	isReported := func(c whatif.Calls) bool {
		return !slices.ContainsFunc(c.Targets, func(t whatif.Target) bool { return !reported[call{t.Frontend, c.From}] })
	}
	result := whatif.Between(m.After, other, m.Options)
	for _, c := range whatif.Group(slices.DeleteFunc(result.Changes, func(c whatif.Change) bool { return isReported(c.Calls) })) {
		f := Finding{Kind: NATOrder, Effect: Changes, Family: &m.family, Change: &c, Use: m.useOf(c.Targets)}
		if !c.Blamed().Own {
			f.Rule = c.Blamed().Rule
		}
		switch {
		case c.Before.Status == trace.Stopped: // it has nothing to lose
			continue
		case c.Worsens():
			f.Effect = MayBreak
		}
		findings = append(findings, f)
	}
	m.Undecided = append(m.Undecided, result.Undecided...)
	return findings
}
