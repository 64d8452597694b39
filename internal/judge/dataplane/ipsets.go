package dataplane

import "proxyhealth_exporter/internal/node/inet"

// IPSets returns the names of the ipsets that IPVS mode keeps for a family.
// A prefix would not do: kube-router's sets start with KUBE- too.
func IPSets(f inet.Family) []string {
	const maxName = 31 // kube-proxy cuts the IPv6 names to the kernel's limit
	names := []string{
		"LOOP-BACK", "CLUSTER-IP", "EXTERNAL-IP", "EXTERNAL-IP-LOCAL", "IPVS-IPS", "HEALTH-CHECK-NODE-PORT",
		"LOAD-BALANCER", "LOAD-BALANCER-LOCAL", "LOAD-BALANCER-FW",
		"LOAD-BALANCER-SOURCE-IP", "LOAD-BALANCER-SOURCE-CIDR",
		"NODE-PORT-TCP", "NODE-PORT-UDP", "NODE-PORT-SCTP-HASH",
		"NODE-PORT-LOCAL-TCP", "NODE-PORT-LOCAL-UDP", "NODE-PORT-LOCAL-SCTP-HASH",
	}
	for i, name := range names {
		name = inet.PerFamily[string]{"KUBE-", "KUBE-6-"}[f] + name
		names[i] = name[:min(len(name), maxName)]
	}
	return names
}
