package ruleset

import (
	"strings"

	"proxyhealth_exporter/internal/inet"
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

	// ForwardChain holds the rule that feeds InvalidDropObject.
	ForwardChain = "KUBE-FORWARD"
	// InvalidDropObject is the nfacct object that both families feed.
	InvalidDropObject = "ct_state_invalid_dropped_pkts"
	// LocalhostObject is the nfacct object that only IPv4 rules feed.
	LocalhostObject = "localhost_nps_accepted_pkts"

	markMasquerade = "KUBE-MARK-MASQ"
)

// Tables returns the tables that hold a backend's rules for a family. The
// first one holds the dispatch chain.
func (b Backend) Tables(f inet.Family) []TableID {
	switch b {
	case BackendNFTables:
		return []TableID{{Engine: NFTables, Family: f, Name: ProxyTable}}
	case BackendIPTNFT:
		return []TableID{{Engine: NFTables, Family: f, Name: NATTable}, {Engine: NFTables, Family: f, Name: FilterTable}}
	case BackendLegacy:
		return []TableID{{Engine: XTables, Family: f, Name: NATTable}, {Engine: XTables, Family: f, Name: FilterTable}}
	case BackendIPVS:
		return []TableID{{Engine: IPVS, Family: f, Name: IPVSTable}}
	case BackendNone:
	}
	return nil
}

// DispatchChain names the chain that sorts packets by destination.
func (b Backend) DispatchChain() string {
	if b.IPTables() {
		return "KUBE-SERVICES"
	}
	return "services"
}

// Backend returns the backend that a table would belong to.
func (id TableID) Backend() Backend {
	shared := id.Name == NATTable || id.Name == FilterTable
	switch {
	case id.Dual:
	case id.Engine == IPVS:
		return BackendIPVS
	case id.Engine == XTables && shared:
		return BackendLegacy
	case id.Engine == NFTables && shared:
		return BackendIPTNFT
	case id.Engine == NFTables && id.Name == ProxyTable:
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
)

// Role returns the role of a chain in this table.
func (id TableID) Role(chain string) Role {
	switch b := id.Backend(); {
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
	name, ok := strings.CutPrefix(chain, "KUBE-")
	if !ok {
		return Foreign
	}
	if len(name) > 4 {
		switch name[:4] {
		case "SVC-", "SVL-", "SEP-", "EXT-", "XLB-":
			return PerService
		}
	}
	switch name {
	case "SERVICES", "EXTERNAL-SERVICES", "NODEPORTS", "POSTROUTING", "MARK-MASQ", "MARK-DROP",
		"FORWARD", "FIREWALL", "PROXY-FIREWALL", "PROXY-CANARY":
		return Fixed
	}
	if strings.HasPrefix(name, "FW-") {
		return PerService
	}
	return Foreign
}

// Matters reports whether a chain's rules can bear on a verdict. The iptables
// filter table can hold 100,000 rules of network policy, which never do.
func (id TableID) Matters(chain string) bool {
	if id.Name != FilterTable || id.Backend() == BackendNone {
		return true
	}
	return chain == "INPUT" || chain == "FORWARD" || chain == "OUTPUT" || iptablesRole(chain) != Foreign
}
