// Package dataplane holds all that is known of the names of kube-proxy's tables,
// chains and counters, and tells which backends hold its rules.
//
// Names say only whose a chain is, and label a finding. Where a chain sends a
// packet is always traced, so a name never excuses a wrong rule.
package dataplane

import (
	"strings"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

// Backend is a place where kube-proxy can keep its rules.
type Backend string

// The backends.
const (
	BackendNone     Backend = "none"
	BackendNFTables Backend = "nftables"
	BackendIPTNFT   Backend = "iptables-nft"
	BackendLegacy   Backend = "iptables-legacy"
	BackendIPVS     Backend = "ipvs"
)

// Backends returns every real backend.
func Backends() [4]Backend {
	return [4]Backend{BackendNFTables, BackendIPTNFT, BackendLegacy, BackendIPVS}
}

// IPTables reports whether kube-proxy's iptables mode writes to b.
func (b Backend) IPTables() bool { return b == BackendIPTNFT || b == BackendLegacy }

// Names that kube-proxy uses in every version.
const (
	NATTable    = "nat"
	FilterTable = "filter"
	ProxyTable  = "kube-proxy"
	// IPVSTable is the table that stands for the IPVS configuration.
	IPVSTable = "ipvs"

	// IPVSAddresses is its set of the node's addresses, and IPVSServers its map of virtual servers.
	IPVSAddresses = "local-addresses"
	IPVSServers   = "virtual-servers"

	// ChainPrefix starts the names of the iptables chains of kube-proxy, and of some other programs.
	ChainPrefix = "KUBE-"
	// ForwardChain accepts what kube-proxy has marked, and replies. It holds the rule that feeds InvalidDropObject.
	ForwardChain = "KUBE-FORWARD"
	// CanaryChain is empty. iptables mode keeps it in every table, to notice a flush.
	CanaryChain = "KUBE-PROXY-CANARY"
	// RangeGuardChain is where nftables mode stops all traffic to the Service range that no Service has taken.
	RangeGuardChain = "cluster-ips-check"
	// InvalidDropObject is the nfacct object that both families feed.
	InvalidDropObject = "ct_state_invalid_dropped_pkts"
	// LocalhostObject is the nfacct object that only IPv4 rules feed.
	LocalhostObject = "localhost_nps_accepted_pkts"
)

// More of kube-proxy's iptables chains.
const (
	servicesChain         = "KUBE-SERVICES"
	externalServicesChain = "KUBE-EXTERNAL-SERVICES"
	nodePortsChain        = "KUBE-NODEPORTS"
	ipvsNodePortChain     = "KUBE-NODE-PORT"
	ipvsRangesChain       = "KUBE-SOURCE-RANGES-FIREWALL"
	ipvsOutputChain       = "KUBE-IPVS-OUT-FILTER"
	proxyFirewallChain    = "KUBE-PROXY-FIREWALL"
	kubeletFirewallChain  = "KUBE-FIREWALL"
	postroutingChain      = "KUBE-POSTROUTING"
	markMasquerade        = "KUBE-MARK-MASQ"
)

// nftMarkMasquerade is nftables mode's markMasquerade.
const nftMarkMasquerade = "mark-for-masquerade"

// EnforcesSourceRanges reports whether a chain is one in which IPVS mode drops the clients that a load balancer bars.
func EnforcesSourceRanges(chain string) bool {
	return chain == ipvsRangesChain || chain == ipvsOutputChain
}

// BarsNodeClients reports whether a chain is the one of those that drops for the frontend's sake after IPVS has
// translated the packet.
func BarsNodeClients(chain string) bool { return chain == ipvsOutputChain }

// IsHookedInNAT reports whether a chain is one that kube-proxy jumps to from the built-in chains of iptables' nat table.
func IsHookedInNAT(chain string) bool { return chain == servicesChain || chain == postroutingChain }

// HealthCheckChain names the filter chain that accepts probes of a healthCheckNodePort. nftables mode has none.
func (b Backend) HealthCheckChain() string {
	if b == BackendIPVS {
		return ipvsNodePortChain
	}
	return nodePortsChain
}

// Tables returns the tables that hold a backend's rules for a family. The
// first one holds the dispatch chain.
func (b Backend) Tables(f inet.Family) []ruleset.TableID {
	id := func(engine ruleset.Engine, name string) ruleset.TableID {
		return ruleset.TableID{Engine: engine, Family: f, Name: name}
	}
	switch b {
	case BackendNFTables:
		return []ruleset.TableID{id(ruleset.NFTables, ProxyTable)}
	case BackendIPTNFT:
		return []ruleset.TableID{id(ruleset.NFTables, NATTable), id(ruleset.NFTables, FilterTable)}
	case BackendLegacy:
		return []ruleset.TableID{id(ruleset.XTables, NATTable), id(ruleset.XTables, FilterTable)}
	case BackendIPVS:
		return []ruleset.TableID{id(ruleset.IPVS, IPVSTable)}
	case BackendNone:
	}
	return nil
}

// DispatchChain names the chain that sorts packets by destination.
func (b Backend) DispatchChain() string {
	if b.IPTables() {
		return servicesChain
	}
	return "services"
}

// BackendOf returns the backend that a table would belong to.
func BackendOf(id ruleset.TableID) Backend {
	shared := id.Name == NATTable || id.Name == FilterTable
	switch {
	case id.Dual:
	case id.Engine == ruleset.IPVS:
		return BackendIPVS
	case id.Engine == ruleset.XTables && shared:
		return BackendLegacy
	case id.Engine == ruleset.NFTables && shared:
		return BackendIPTNFT
	case id.Engine == ruleset.NFTables && id.Name == ProxyTable:
		return BackendNFTables
	}
	return BackendNone
}

// Role says whose a chain is. Names settle only this; where a chain sends a
// packet is always traced.
type Role uint8

// The roles.
const (
	// Foreign chains are built in, or another program's.
	Foreign Role = iota
	// Fixed chains are kube-proxy's, and serve every Service.
	Fixed
	// PerService chains are kube-proxy's, and serve one service port or endpoint.
	PerService
	// ForIPVS chains are the iptables chains that only IPVS mode writes.
	ForIPVS
)

// RoleOf returns the role of a chain in a table.
func RoleOf(id ruleset.TableID, chain string) Role {
	switch b := BackendOf(id); {
	case b.IPTables():
		return iptablesRole(chain)
	case b == BackendNone:
		return Foreign
	case strings.Contains(chain, "/"):
		return PerService
	}
	return Fixed
}

func iptablesRole(chain string) Role {
	name, ok := strings.CutPrefix(chain, ChainPrefix)
	if !ok {
		return Foreign
	}
	switch kind, hash, _ := strings.Cut(name, "-"); kind {
	case "SVC", "SVL", "SEP", "EXT", "XLB", "FW":
		if hash != "" {
			return PerService
		}
	}
	switch chain {
	case servicesChain, externalServicesChain, nodePortsChain, postroutingChain, markMasquerade, "KUBE-MARK-DROP",
		ForwardChain, kubeletFirewallChain, proxyFirewallChain, CanaryChain:
		return Fixed
	case ipvsNodePortChain, "KUBE-LOAD-BALANCER", ipvsRangesChain, "KUBE-IPVS-FILTER", ipvsOutputChain:
		return ForIPVS
	}
	return Foreign
}
