package service

import (
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/inet"
)

// Claim is a Service's call on a frontend.
type Claim struct {
	Frontend Frontend
	Want     *Want
}

// Plan is what one Service calls for in one family.
type Plan struct {
	// Claims may name a frontend more than once, and any one of them is then right.
	Claims []Claim
	// StarvedInternal and StarvedExternal count the ports with that policy
	// Local that have endpoints, but none on this node.
	StarvedInternal, StarvedExternal int
}

// Derive returns a Service's rows of the wanted table. from holds its slices of the site's family.
func Derive(s *Service, from []*Slice, site Site) Plan {
	if s == nil || !s.ClusterIPs[site.Family].IsValid() {
		return Plan{}
	}
	var distinct []behaviour
	for _, b := range site.behaviours {
		if b = b.narrow(s, from); !slices.Contains(distinct, b) {
			distinct = append(distinct, b)
		}
	}
	plans := make([]Plan, len(distinct))
	for i, b := range distinct {
		plans[i] = deriveAs(b, s, from, site)
	}
	if len(plans) == 1 {
		return plans[0]
	}
	return merge(plans)
}

// merge accepts whatever one of the plans does.
func merge(plans []Plan) Plan {
	merged := plans[0]
	merged.Claims = nil
	for _, plan := range plans {
		for _, c := range plan.Claims {
			want := *c.Want
			want.Optional = slices.ContainsFunc(plans, func(p Plan) bool {
				return !slices.ContainsFunc(p.Claims, func(d Claim) bool { return d.Frontend == c.Frontend })
			})
			if !slices.ContainsFunc(merged.Claims, func(d Claim) bool { return d.Frontend == c.Frontend && d.Want.Equal(&want) }) {
				merged.Claims = append(merged.Claims, Claim{c.Frontend, &want})
			}
		}
	}
	return merged
}

func deriveAs(b behaviour, s *Service, from []*Slice, site Site) Plan {
	var plan Plan
	if s.HeadlessLabel && b.bothLabels {
		return plan
	}
	var externalIPs, balancers []netip.Addr
	if b.externalIPs {
		externalIPs = ofFamily(site.Family, s.ExternalIPs)
	}
	for _, in := range s.Ingress {
		if site.Family.Has(in.Addr) && (!in.Proxied || !b.honoursIPMode) {
			balancers = append(balancers, in.Addr)
		}
	}
	firewall := firewallOf(s, balancers, site)

	for _, port := range s.Ports {
		bs := gather(port, from, b)
		cluster := clusterPolicy(bs, b, site.Zone)
		if s.Name == (Name{"openshift-dns", "dns-default"}) { // OpenShift's kube-proxy is patched to prefer a local one
			cluster = cluster.add(bs.where(func(e *Endpoint) bool { return e.Ready && e.Local }), false)
		}
		exposed := port.NodePort != 0 || len(externalIPs) > 0 || len(balancers) > 0
		internal := Want{Owner: Owner{Service: s.Name, PortName: port.Name}, Inside: cluster, Outside: cluster, Affinity: s.Affinity}
		if port.Protocol == inet.UDP {
			internal.Serving = bs.where(func(e *Endpoint) bool { return e.Serving || e.Ready }).possibly
		}
		external := internal

		if s.InternalLocal {
			fallback := cluster
			if !exposed {
				fallback = Policy{{Verdict: Reject}}
			}
			local, starved := localPolicy(bs, cluster, fallback, site.Mode)
			internal.Inside, internal.Outside = local, local
			if starved {
				plan.StarvedInternal++
			}
		}
		if s.ExternalLocal && (s.Exposed || b.localForExternalIPs) {
			local, starved := localPolicy(bs, cluster, cluster, site.Mode)
			if external.Outside = local; b.filtersNodePorts && local.can(Drop) {
				external.NodeMayGet = Drop
			}
			if site.Mode == ModeIPVS { // it can't tell where traffic comes from
				external.Inside = local
			}
			if starved {
				plan.StarvedExternal++
			}
		}

		claim := func(w Want, kind Kind, number uint16, addrs ...netip.Addr) {
			if len(addrs) == 0 || number == 0 {
				return
			}
			want := w
			want.Kind = kind
			for _, a := range addrs {
				plan.Claims = append(plan.Claims, Claim{Frontend{a, number, port.Protocol}, &want})
			}
		}
		claim(internal, ClusterIP, port.Port, s.ClusterIPs[site.Family])
		claim(external, NodePort, port.NodePort, site.NodePortAddrs...)
		switch {
		case site.Mode == ModeIPTables && cluster.can(Reject):
			external.NodeMayGet = Pass // its rejects for external addresses are not on the output hook
		case b.filtersBeforeDNAT && external.Outside.can(Drop):
			external.NodeMayGet = Drop
		}
		claim(external, ExternalIP, port.Port, externalIPs...)
		external.Firewall = firewall
		claim(external, LoadBalancer, port.Port, balancers...)
	}
	return plan
}

// firewallOf returns nil for a family with no ranges of its own, and in IPVS
// mode, whose ranges live in ipsets.
func firewallOf(s *Service, balancers []netip.Addr, site Site) *Firewall {
	allowed := prefixesOfFamily(site.Family, s.SourceRanges)
	if len(allowed) == 0 || site.Mode == ModeIPVS {
		return nil
	}
	return &Firewall{Allowed: allowed, Exempt: balancers}
}
