package ruletext

import (
	"regexp"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

var nftName = regexp.MustCompile(`^[A-Za-z_.][A-Za-z0-9/_.-]*$`)

// IsNFTName reports whether nft's command line can spell the name of a table or a chain. The kernel takes any name,
// but nft has no quoting for them. A name that passes needs none for the shell either.
func IsNFTName(name string) bool { return nftName.MatchString(name) }

// NFTFamily returns nft's word for a table's family.
func NFTFamily(id ruleset.TableID) string {
	if id.Dual {
		return [...]string{"inet", ruleset.LayerNetDev: "netdev", ruleset.LayerBridge: "bridge"}[id.Layer]
	}
	return inet.PerFamily[string]{"ip", "ip6"}[id.Family]
}

// NFTTable returns a table's family and name, as nft takes them. The name must pass [IsNFTName].
func NFTTable(id ruleset.TableID) string { return NFTFamily(id) + " " + id.Name }
