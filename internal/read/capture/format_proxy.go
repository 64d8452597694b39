package capture

import (
	"net/netip"
	"time"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/read/kubeproxy"
)

// savedProxy is kube-proxy.json: what kube-proxy said of itself.
type savedProxy struct {
	outcome
	// Minor and Patch are those of the version 1.Minor.Patch, and zero if it is unknown.
	Minor    int            `json:"minor_version,omitempty"`
	Patch    int            `json:"patch_version,omitempty"`
	Mode     service.Mode   `json:"mode,omitempty"`
	Healthy  *bool          `json:"healthy,omitempty"`
	Settings *proxySettings `json:"settings,omitempty"`
	IPv4     *syncLoop      `json:"ipv4,omitempty"`
	IPv6     *syncLoop      `json:"ipv6,omitempty"`
	// Failures counts failed syncs where kube-proxy names no family.
	Failures float64 `json:"failures,omitempty"`
}

type proxySettings struct {
	NodeName              string              `json:"hostname_override,omitempty"`
	SyncPeriod            float64             `json:"sync_period_seconds"`
	DetectLocal           service.DetectLocal `json:"detect_local_mode,omitempty"`
	ClusterCIDRs          []netip.Prefix      `json:"cluster_cidrs,omitempty"`
	PodInterface          string              `json:"pod_interface,omitempty"`
	MasqueradeAll         bool                `json:"masquerade_all,omitempty"`
	BindAddress           netip.Addr          `json:"bind_address,omitzero"`
	NodePortCIDRs         []netip.Prefix      `json:"node_port_cidrs,omitempty"`
	NodePortPrimary       bool                `json:"node_port_primary,omitempty"`
	NoLocalhostNodePorts  bool                `json:"no_localhost_node_ports,omitempty"`
	ExcludeCIDRs          []netip.Prefix      `json:"ipvs_exclude_cidrs,omitempty"`
	FeatureGates          map[string]bool     `json:"feature_gates,omitempty"`
	MinSyncPeriod         float64             `json:"min_sync_period_seconds,omitempty"`
	MasqueradeBit         *int                `json:"masquerade_bit,omitempty"`
	NFTablesMasqueradeBit *int                `json:"nftables_masquerade_bit,omitempty"`
	Scheduler             string              `json:"ipvs_scheduler,omitempty"`
	StrictARP             bool                `json:"ipvs_strict_arp,omitempty"`
	TCPBeLiberal          bool                `json:"tcp_be_liberal,omitempty"`
}

type syncLoop struct {
	LastQueued time.Time `json:"last_queued,omitzero"`
	LastSynced time.Time `json:"last_synced,omitzero"`
	Failures   float64   `json:"failures"`
}

func saveProxy(r kubeproxy.Reading) savedProxy {
	p := savedProxy{
		outcome: outcomeOf(r.Status), Minor: r.Proxy.Version.Minor, Patch: r.Proxy.Version.Patch,
		Mode: r.Proxy.Mode, Healthy: r.Healthy, Failures: r.MergedFailures(),
		IPv4: (*syncLoop)(r.Families[inet.IPv4]), IPv6: (*syncLoop)(r.Families[inet.IPv6]),
	}
	if c := r.Proxy.Config; c != nil {
		p.Settings = &proxySettings{
			NodeName: c.NodeName, SyncPeriod: c.SyncPeriod.Seconds(), DetectLocal: c.DetectLocal,
			ClusterCIDRs: c.ClusterCIDRs, PodInterface: c.PodInterface, MasqueradeAll: c.MasqueradeAll,
			BindAddress: c.BindAddress, NodePortCIDRs: c.NodePortCIDRs, NodePortPrimary: c.NodePortPrimary,
			NoLocalhostNodePorts: c.NoLocalhostNodePorts, ExcludeCIDRs: c.ExcludeCIDRs, FeatureGates: c.FeatureGates,
			MinSyncPeriod: c.MinSyncPeriod.Seconds(),
			MasqueradeBit: c.MasqueradeBit, NFTablesMasqueradeBit: c.NFTablesMasqueradeBit,
			Scheduler: c.Scheduler, StrictARP: c.StrictARP, TCPBeLiberal: c.TCPBeLiberal,
		}
	}
	return p
}

func (p savedProxy) reading(at time.Time) kubeproxy.Reading {
	r := kubeproxy.Reading{
		Status: p.status(at), Healthy: p.Healthy,
		Proxy:    service.Proxy{Version: service.Version{Minor: p.Minor, Patch: p.Patch}, Mode: p.Mode},
		Families: inet.PerFamily[*kubeproxy.Signals]{(*kubeproxy.Signals)(p.IPv4), (*kubeproxy.Signals)(p.IPv6)},
	}
	if p.Failures > 0 {
		r.Failures = []kubeproxy.SyncFailures{{Family: kubeproxy.UnknownFamily, Kind: kubeproxy.KindAny, Value: p.Failures}}
	}
	if c := p.Settings; c != nil {
		r.Proxy.Config = &service.ProxyConfig{
			NodeName: c.NodeName, SyncPeriod: time.Duration(c.SyncPeriod * float64(time.Second)),
			DetectLocal:  c.DetectLocal,
			ClusterCIDRs: c.ClusterCIDRs, PodInterface: c.PodInterface, MasqueradeAll: c.MasqueradeAll,
			BindAddress: c.BindAddress, NodePortCIDRs: c.NodePortCIDRs, NodePortPrimary: c.NodePortPrimary,
			NoLocalhostNodePorts: c.NoLocalhostNodePorts, ExcludeCIDRs: c.ExcludeCIDRs, FeatureGates: c.FeatureGates,
			MinSyncPeriod: time.Duration(c.MinSyncPeriod * float64(time.Second)),
			MasqueradeBit: c.MasqueradeBit, NFTablesMasqueradeBit: c.NFTablesMasqueradeBit,
			Scheduler: c.Scheduler, StrictARP: c.StrictARP, TCPBeLiberal: c.TCPBeLiberal,
		}
	}
	return r
}
