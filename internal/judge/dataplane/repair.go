package dataplane

import (
	"net/netip"
	"slices"
	"strings"

	"proxyhealth_exporter/internal/node/ruleset"
)

// IPVSDevice is the interface to which IPVS mode binds Service addresses.
const IPVSDevice = "kube-ipvs0"

// NFTChain is what the name of one of nftables mode's chains for a single Service says.
type NFTChain struct {
	// Service is namespace/name.
	Service string
	// Endpoint is zero unless the chain translates to one endpoint.
	Endpoint netip.AddrPort
}

// ParseNFTChain reads KIND-HASH-namespace/name/protocol/port, which an endpoint's chain follows with __address/port.
func ParseNFTChain(name string) (c NFTChain, ok bool) {
	parts := strings.SplitN(name, "-", 3)
	if len(parts) < 3 {
		return c, false
	}
	port, endpoint, _ := strings.Cut(parts[2], "__")
	path := strings.Split(port, "/")
	if len(path) != 4 {
		return c, false
	}
	c.Service = path[0] + "/" + path[1]
	host, number, _ := strings.Cut(endpoint, "/")
	var err error
	if c.Endpoint, err = netip.ParseAddrPort(host + ":" + number); err != nil {
		// A chain's name can't hold a colon, so IPv6 is written with dots.
		c.Endpoint, _ = netip.ParseAddrPort("[" + strings.ReplaceAll(host, ".", ":") + "]:" + number)
	}
	return c, true
}

// BuiltInChains returns the names of iptables' base chains.
func BuiltInChains() []string {
	return []string{"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"}
}

// ToolAmong is [ToolOf] where the tables are at hand. A native table may have the name of one of iptables',
// and is told apart by the names of its base chains.
func ToolAmong(tables []*ruleset.Table, id ruleset.TableID) Backend {
	tool := ToolOf(id)
	i := slices.IndexFunc(tables, func(t *ruleset.Table) bool { return t.ID == id })
	if tool != BackendIPTNFT || i < 0 {
		return tool
	}
	if slices.ContainsFunc(BuiltInChains(), func(name string) bool { return tables[i].Chains.Get(name) != nil }) {
		return tool
	}
	return BackendNFTables
}

// ToolOf returns the backend whose tool shows a table of some name, whichever program owns that.
func ToolOf(id ruleset.TableID) Backend {
	switch {
	case id.Engine == ruleset.IPVS:
		return BackendIPVS
	case id.Engine == ruleset.XTables:
		return BackendLegacy
	case !id.Dual && slices.Contains([]string{"raw", "mangle", NATTable, FilterTable, "security"}, id.Name):
		return BackendIPTNFT
	}
	return BackendNFTables
}

// SortingChains returns the chains of an iptables table that hold a rule for each frontend.
// Once they are empty, a leftover ruleset takes no traffic.
func SortingChains(id ruleset.TableID) []string {
	if id.Name == NATTable {
		return []string{"KUBE-SERVICES"}
	}
	return []string{"KUBE-SERVICES", "KUBE-EXTERNAL-SERVICES", "KUBE-PROXY-FIREWALL"}
}

// IsNFTBaseChain reports whether a name is of the form that nftables mode gives its base chains.
func IsNFTBaseChain(name string) bool {
	return strings.HasPrefix(name, "filter-") || strings.HasPrefix(name, "nat-")
}

// HasHairpinSet reports whether nftables mode's table has the layout of 1.36 or later.
func HasHairpinSet(table *ruleset.Table) bool { return table.Sets.Get("hairpin-connections") != nil }
