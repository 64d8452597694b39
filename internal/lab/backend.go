package lab

import (
	"strings"

	"proxyhealth_exporter/internal/node/inet"
)

// Backend is where kube-proxy writes. Its values are those of the exporter's label.
type Backend string

// The backends.
const (
	NFTables       Backend = "nftables"
	IPTablesNFT    Backend = "iptables-nft"
	IPTablesLegacy Backend = "iptables-legacy"
	IPVS           Backend = "ipvs"
)

// Backends returns all but IPVS, which only the virtual machine's kernel is sure to have.
func Backends() []Backend { return []Backend{NFTables, IPTablesNFT, IPTablesLegacy} }

// Mode returns kube-proxy's name for the backend.
func (b Backend) Mode() string {
	mode, _, _ := strings.Cut(string(b), "-")
	return mode
}

// IPTables returns the command for a family's iptables rules, such as
// "ip6tables-legacy". It takes the suffixes "-save" and "-restore".
func (b Backend) IPTables(f inet.Family) string {
	if b == IPTablesLegacy {
		return pick(f, "iptables-legacy", "ip6tables-legacy")
	}
	return pick(f, "iptables-nft", "ip6tables-nft")
}

// NFTFamily returns nft's name for a family.
func NFTFamily(f inet.Family) string { return pick(f, "ip", "ip6") }

// Rules returns one family's rules as the backend's own tool prints them.
// IPVS prints both families.
func (n *Namespace) Rules(b Backend, f inet.Family) (string, error) {
	switch b {
	case NFTables:
		return n.Try("", "nft", "list", "table", NFTFamily(f), "kube-proxy")
	case IPVS:
		return n.Try("", "ipvsadm", "--save", "--numeric")
	default:
		return n.Try("", b.IPTables(f)+"-save")
	}
}
