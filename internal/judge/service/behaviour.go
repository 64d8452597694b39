package service

import "slices"

// behaviour is what differs between kube-proxy's versions and feature gates.
type behaviour struct {
	honoursIPMode, externalIPs bool
	zoneHints, nodeHints       bool
	hintsNeedAnnotation        bool
	// bothLabels excludes Services labelled headless, and slices labelled for another proxy.
	bothLabels bool
	// localForExternalIPs applies the external policy to ClusterIP Services too.
	localForExternalIPs bool
	// filtersBeforeDNAT makes the drop for a Local policy catch the node's own traffic.
	filtersBeforeDNAT bool
	// filtersNodePorts extends that to NodePorts.
	filtersNodePorts bool
}

// behaviours returns the one behaviour of a known version, or every possible one, newest first.
func (p Proxy) behaviours(mode Mode) []behaviour {
	versions := []Version{p.Version}
	if p.Version == (Version{}) {
		versions = []Version{{Minor: 36}, {Minor: 34}, {Minor: 31}, {Minor: 30}, {Minor: 28}}
	}
	gate := func(name string, byDefault bool) bool {
		if p.Config != nil {
			if on, ok := p.Config.FeatureGates[name]; ok {
				return on
			}
		}
		return byDefault
	}
	var all []behaviour
	for _, v := range versions {
		all = append(all, behaviour{
			honoursIPMode:       gate("LoadBalancerIPMode", v.Minor >= 30),
			externalIPs:         gate("AllowServiceExternalIPs", true),
			zoneHints:           gate("TopologyAwareHints", true),
			nodeHints:           gate("PreferSameTrafficDistribution", v.Minor >= 34),
			hintsNeedAnnotation: !gate("ServiceTrafficDistribution", v.Minor >= 31),
			bothLabels:          v.Minor <= 35,
			localForExternalIPs: v.Minor >= 29,
			filtersBeforeDNAT:   mode == ModeNFTables && v.Before(33, 6),
			filtersNodePorts:    mode == ModeNFTables && v.Minor < 30,
		})
	}
	return all
}

// narrow clears what makes no difference to one Service, so that most have a single behaviour.
func (b behaviour) narrow(s *Service, from []*Slice) behaviour {
	hinted := slices.ContainsFunc(from, func(sl *Slice) bool {
		return slices.ContainsFunc(sl.Endpoints, func(e Endpoint) bool { return e.HasNodeHints || e.Zones != "" })
	})
	if !hinted || b.hintsNeedAnnotation && !s.HintsEnabled {
		b.zoneHints, b.nodeHints = false, false
	}
	b.hintsNeedAnnotation = false
	b.honoursIPMode = b.honoursIPMode && slices.ContainsFunc(s.Ingress, func(i Ingress) bool { return i.Proxied })
	labelled := slices.ContainsFunc(from, func(sl *Slice) bool { return sl.OtherProxyLabel })
	b.bothLabels = b.bothLabels && (s.HeadlessLabel || labelled)
	b.localForExternalIPs = b.localForExternalIPs && s.ExternalLocal && !s.Exposed
	b.filtersBeforeDNAT = b.filtersBeforeDNAT && s.ExternalLocal
	b.filtersNodePorts = b.filtersNodePorts && s.ExternalLocal
	return b
}
