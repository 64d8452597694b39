package report

import (
	"slices"

	"proxyhealth_exporter/internal/judge/compare"
)

// Warning is a condition that never fails health.
type Warning string

// The warnings.
const (
	TopologyIgnored     Warning = "topology_ignored"
	LeftoverRules       Warning = "leftover_rules"
	NoRoute             Warning = "no_route"
	ForwardingOff       Warning = "forwarding_off"
	StaleUDPFlows       Warning = "stale_udp_flows"
	HealthCheckClosed   Warning = "health_check_closed"
	AddressNotServed    Warning = "address_not_served"
	CompetingRule       Warning = "competing_rule"
	UnreachableEndpoint Warning = "unreachable_endpoint"
	HairpinOff          Warning = "hairpin_off"
)

// Warnings returns every warning.
func Warnings() []Warning {
	return []Warning{
		TopologyIgnored, LeftoverRules, NoRoute, ForwardingOff, StaleUDPFlows, HealthCheckClosed, AddressNotServed,
		CompetingRule, UnreachableEndpoint, HairpinOff,
	}
}

// Warning returns how many things a warning applies to.
func (f *Family) Warning(w Warning) int {
	count := func(is bool) int {
		if is {
			return 1
		}
		return 0
	}
	switch w {
	case TopologyIgnored:
		return f.HintsIgnored
	case LeftoverRules:
		harmless := 0
		for _, b := range f.Leftovers {
			harmless += count(!slices.ContainsFunc(f.Mismatches, func(m *compare.Mismatch) bool { return m.Leftover == b }))
		}
		return harmless
	case NoRoute:
		return count(f.Unroutable && f.Used)
	case ForwardingOff:
		return count(f.ForwardingOff != "" && f.Used)
	case StaleUDPFlows:
		return f.Traffic.StaleUDP
	case AddressNotServed:
		return len(f.Unserved) * count(f.Used)
	case CompetingRule:
		return f.WithCompetingDNAT
	case UnreachableEndpoint:
		return len(f.Unreachable)
	case HairpinOff:
		return len(f.WithoutHairpin) * count(f.WithLocalPods > 0)
	case HealthCheckClosed:
		return f.ClosedHealthPorts
	}
	return 0
}
