package service

import (
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/node/inet"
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
	// NoLocalInternal and NoLocalExternal count the ports with that policy
	// Local that have endpoints, but none on this node.
	NoLocalInternal, NoLocalExternal int
	HealthCheck                      HealthCheck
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
			repeats := func(d Claim) bool { return d.Frontend == c.Frontend && d.Want.Equal(&want) }
			if !slices.ContainsFunc(merged.Claims, repeats) {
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
	plan.HealthCheck = HealthCheckOf(s, from)
	plan.Claims = slices.Grow(plan.Claims, len(s.Ports)*(1+len(externalIPs)+len(balancers)))

	for _, port := range s.Ports {
		bs := gather(s, port, from, b)
		cluster := clusterPolicy(bs, b, site.Zone)
		if s.Name == (Name{"openshift-dns", "dns-default"}) { // OpenShift's kube-proxy is patched to prefer a local one
			cluster = cluster.add(bs.where(func(e *Endpoint) bool { return e.Ready && e.Local }), false)
		}
		exposed := port.NodePort != 0 || len(externalIPs) > 0 || len(balancers) > 0
		internal := Want{
			Owner: Owner{Service: s.Name, PortName: port.Name}, Inside: cluster, Outside: cluster, Affinity: s.Affinity,
		}
		if port.Protocol == inet.UDP {
			internal.Serving = bs.where(func(e *Endpoint) bool { return e.Serving || e.Ready }).possibly
		}
		internal.Local = bs.where(func(e *Endpoint) bool { return e.Local }).surely
		internal.Unproven, internal.NoPods = site.below(surePod, bs), site.below(maybePod, bs)
		external := internal
		internal.Masquerade, external.Masquerade = site.internalNeeds(), site.externalNeeds(false)

		if s.InternalLocal {
			fallback := cluster
			if !exposed {
				fallback = Policy{{Verdict: Reject}}
			}
			local, noneLocal := localPolicy(bs, cluster, fallback, site.Mode)
			internal.Inside, internal.Outside = local, local
			if noneLocal {
				plan.NoLocalInternal++
			}
		}
		if s.ExternalLocal && (s.Exposed || b.localForExternalIPs) {
			local, noneLocal := localPolicy(bs, cluster, cluster, site.Mode)
			external.Masquerade = site.externalNeeds(true)
			if external.Outside = local; b.filtersNodePorts && local.can(Drop) {
				external.NodeMayGet = Drop
			}
			if site.Mode == ModeIPVS { // it can't tell where traffic comes from
				external.Inside = local
			}
			if noneLocal {
				plan.NoLocalExternal++
			}
		}

		refused := site.Mode == ModeIPVS && slices.ContainsFunc(bs, func(e backend) bool { return !site.isOneHost(e.Addr) })
		claim := func(w Want, kind Kind, number uint16, addrs ...netip.Addr) {
			if len(addrs) == 0 || number == 0 {
				return
			}
			want := w
			want.Kind = kind
			if refused {
				want.Inside, want.Outside = want.Inside.forIPVS(site), want.Outside.forIPVS(site)
			}
			for _, a := range addrs {
				c := Claim{Frontend{a, number, port.Protocol}, &want}
				// Tools for laptops give a load balancer the loopback address, for one.
				if kind.External() && !site.isOneHost(a) {
					c.Want = new(want)
					c.Want.Optional, c.Want.Unreachable = true, true
				}
				plan.Claims = append(plan.Claims, c)
			}
		}
		claim(internal, ClusterIP, port.Port, s.ClusterIPs[site.Family])
		claim(external, NodePort, port.NodePort, site.NodePortAddrs...)
		spare := external
		spare.Optional, spare.Unreachable = true, true
		claim(spare, NodePort, port.NodePort, site.SpareNodePortAddrs...)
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

// firewallOf returns nil for a family with no ranges of its own.
func firewallOf(s *Service, balancers []netip.Addr, site Site) *Firewall {
	allowed := prefixesOfFamily(site.Family, s.SourceRanges)
	if len(allowed) == 0 {
		return nil
	}
	return &Firewall{Allowed: allowed, Exempt: balancers}
}

// HealthCheckOf counts each address of one family's slices once, however many ports it serves.
// kube-proxy also counts endpoints under a port that the Service no longer has, which AtMost allows.
func HealthCheckOf(s *Service, from []*Slice) HealthCheck {
	if s.HealthCheckNodePort == 0 {
		return HealthCheck{}
	}
	localReady := func(e *Endpoint) bool { return e.Ready && e.Local }
	surely, possibly := map[netip.Addr]bool{}, map[netip.Addr]bool{}
	for _, port := range s.Ports {
		for _, e := range gather(s, port, from, behaviour{bothLabels: true}).where(localReady).surely {
			surely[e.Addr()] = true
		}
	}
	for _, slice := range from {
		for i := range slice.Endpoints {
			if e := &slice.Endpoints[i]; localReady(e) {
				possibly[e.Addr] = true
			}
		}
	}
	return HealthCheck{Port: s.HealthCheckNodePort, LocalEndpoints: len(surely), AtMost: len(possibly)}
}
