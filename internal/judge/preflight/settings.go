package preflight

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"proxyhealth_exporter/internal/judge/service"
)

// Settings is a part of a KubeProxyConfiguration, with the names that it has there:
// https://kubernetes.io/docs/reference/config-api/kube-proxy-config.v1alpha1/.
type Settings struct {
	NodePortAddresses []string            `json:"nodePortAddresses,omitempty"`
	FeatureGates      map[string]bool     `json:"featureGates,omitempty"`
	DetectLocalMode   service.DetectLocal `json:"detectLocalMode,omitempty"`
	NFTables          NFTablesSettings    `json:"nftables,omitzero"`
	Conntrack         struct {
		TCPBeLiberal bool `json:"tcpBeLiberal"`
	} `json:"conntrack,omitzero"`
}

// NFTablesSettings is nftables mode's own section.
type NFTablesSettings struct {
	MasqueradeAll bool   `json:"masqueradeAll,omitempty"`
	MasqueradeBit *int   `json:"masqueradeBit,omitempty"`
	SyncPeriod    string `json:"syncPeriod,omitempty"`
	MinSyncPeriod string `json:"minSyncPeriod,omitempty"`
}

const localhostGate = "KubeProxyNFTablesLocalhostNodePorts"

// onEveryAddress names no address of this node's, since all nodes share the configuration.
func onEveryAddress() Settings { return Settings{NodePortAddresses: []string{"0.0.0.0/0", "::/0"}} }

// listensOnLocalhost reports whether kube-proxy would itself serve TCP NodePorts on loopback, as it can from 1.37.
func listensOnLocalhost(config *service.ProxyConfig, v service.Version) bool {
	on, named := config.FeatureGates[localhostGate]
	return (on || !named && v.Minor >= 38) &&
		slices.ContainsFunc(config.NodePortCIDRs, func(p netip.Prefix) bool { return p.Addr().IsLoopback() })
}

// onLocalhost is zero before 1.37, when nothing keeps NodePorts there.
func onLocalhost(config *service.ProxyConfig, v service.Version) Settings {
	if v.Minor < 37 || len(config.NodePortCIDRs) > 0 {
		return Settings{}
	}
	return Settings{NodePortAddresses: []string{"primary", "localhost"}, FeatureGates: map[string]bool{localhostGate: true}}
}

// lostSettings returns those of the old mode's section that differ from nftables mode's defaults, with their names.
// Only for the bit does kube-proxy tell what the other section holds.
func lostSettings(config *service.ProxyConfig) (lost NFTablesSettings, names []string) {
	const syncPeriod, minSyncPeriod = 30 * time.Second, time.Second
	if config.MasqueradeAll {
		lost.MasqueradeAll, names = true, append(names, "masqueradeAll")
	}
	if bit := config.MasqueradeBit; bit != nil && *bit != *cmp.Or(config.NFTablesMasqueradeBit, new(defaultMasqueradeBit)) {
		lost.MasqueradeBit, names = bit, append(names, "masqueradeBit")
	}
	if cmp.Or(config.SyncPeriod, syncPeriod) != syncPeriod {
		lost.SyncPeriod, names = config.SyncPeriod.String(), append(names, "syncPeriod")
	}
	if cmp.Or(config.MinSyncPeriod, minSyncPeriod) != minSyncPeriod { // IPVS mode's default is zero
		lost.MinSyncPeriod, names = config.MinSyncPeriod.String(), append(names, "minSyncPeriod")
	}
	return lost, names
}
