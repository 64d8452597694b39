package preflight

import (
	"cmp"
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/remedy"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/whatif"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

// move is the change of mode in one family.
type move struct {
	*Node
	remedy.Move
	family inet.Family

	// config is kube-proxy's, or else what its rules show of that.
	config *service.ProxyConfig
	// old is the iptables ruleset of the old mode.
	old dataplane.Installation
	// jumps holds other programs' jumps to the old mode's chains.
	jumps []jump
}

// defaultMasqueradeBit is that of every mode.
const defaultMasqueradeBit = 14

// assumedVersion is taken for one that is not known.
func assumedVersion() service.Version { return service.Version{Minor: 36} }

// prepare makes the state after the move.
func (m *move) prepare() {
	before := *m.States[m.family]
	m.Before, m.old = &before, oldInstallation(&before)
	proxy := m.Report.KubeProxy.Proxy
	m.config = proxy.Config
	if m.config == nil {
		m.config = m.old.Settings()
	}
	m.Mark = 1 << uint(*cmp.Or(m.config.NFTablesMasqueradeBit, new(defaultMasqueradeBit))) // a file may hold any number

	facts := service.Facts{Host: before.Host, Addresses: before.Host.Addresses(), Node: &service.Node{}}
	facts.Proxy = service.Proxy{Version: cmp.Or(proxy.Version, assumedVersion()), Mode: service.ModeNFTables, Config: m.config}
	if before.API != nil {
		facts.Node = before.API.Node
	} else {
		facts.Node.Addresses = []netip.Addr{before.Site.NodeAddr}
	}
	site := service.NewSite(m.family, service.ModeNFTables, facts, nil)
	// NodePorts stay listed where they are now, so that it shows if they are no longer served there.
	site.NodePortAddrs, site.Local = before.Site.NodePortAddrs[:min(len(before.Site.NodePortAddrs), 1)], before.Site.Local
	before.Site.Pods, before.Site.PodCIDRs, before.Site.ClusterCIDRs = site.Pods, site.PodCIDRs, site.ClusterCIDRs

	after := before
	after.Backend, after.Site = dataplane.BackendNFTables, site
	// The API has them from 1.33, and no kube-proxy before that asks by default.
	if !proxy.Version.Before(33, 0) {
		after.ServiceRanges = slices.DeleteFunc(slices.Clone(m.Details.ServiceRanges), func(p netip.Prefix) bool {
			return !m.family.Has(p.Addr())
		})
	}
	m.After = &after
	m.cleanUp()
	after.Tables = append(after.Tables, m.model(m.claims()))
	m.Options = whatif.Options{OtherTraffic: true, Also: m.inUseInServiceRange(), Done: m.Done}
}

// oldInstallation returns the iptables ruleset of the backend in use. IPVS mode has one too.
func oldInstallation(s *whatif.State) dataplane.Installation {
	ownership := dataplane.OwnershipOf(s.Backend, s.Site.Family, s.Tables)
	for _, b := range []dataplane.Backend{dataplane.BackendIPTNFT, dataplane.BackendLegacy} {
		if ownership.Uses(b.Tables(s.Site.Family)[0]) {
			return dataplane.Find(b, s.Site.Family, s.Tables)
		}
	}
	return dataplane.Installation{Backend: s.Backend}
}

// claims returns what nftables mode would be called on to do. With the API, it also makes that the later state's frontends.
func (m *move) claims() (claims []service.Claim) {
	before, after := m.Before, m.After
	if before.API == nil {
		for _, r := range before.Frontends {
			claims = append(claims, service.Claim{Frontend: r.Frontend, Want: wantOfRules(&r, after.Site)})
		}
		return claims
	}
	after.Frontends = make([]compare.Route, 0, len(before.Frontends))
	index := make(map[service.Frontend]int, len(before.Frontends))
	for _, objects := range before.API.AllObjects() {
		for _, c := range service.Derive(objects.Service, objects.Slices[m.family], after.Site).Claims {
			at, claimed := index[c.Frontend]
			if !claimed {
				at, index[c.Frontend] = len(after.Frontends), len(after.Frontends)
				after.Frontends = append(after.Frontends, compare.Route{Frontend: c.Frontend, Owner: c.Want.Owner})
			}
			claims, after.Frontends[at].Wants = append(claims, c), append(after.Frontends[at].Wants, c.Want)
		}
	}
	return claims
}

// inTheOtherOrder returns the later state with kube-proxy's NAT chains behind the others of their priority.
// It returns nil if there are none that could act.
func (m *move) inTheOtherOrder() *whatif.State {
	other := *m.After
	other.Tables = slices.Clone(other.Tables)
	last := len(other.Tables) - 1
	model, tied := other.Tables[last], false
	for _, table := range other.Tables[:last] {
		for _, hook := range []ruleset.Hook{ruleset.Prerouting, ruleset.Output, ruleset.Postrouting} {
			own := model.Chains.Get(natChain(hook))
			for _, c := range table.Chains.All() {
				tied = tied || c.Base != nil && c.Base.NAT && c.Base.Hook == hook && c.Base.Priority == own.Base.Priority && len(c.Rules) > 0
			}
		}
	}
	if !tied {
		return nil
	}
	for _, hook := range []ruleset.Hook{ruleset.Prerouting, ruleset.Output, ruleset.Postrouting} {
		chain := *model.Chains.Get(natChain(hook))
		chain.Base = new(*chain.Base)
		chain.Base.Turn = 1
		other.Tables[last] = other.Tables[last].With(&chain)
	}
	return &other
}
