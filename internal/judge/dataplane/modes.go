package dataplane

import (
	"slices"
	"strings"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

// This file has what is known of a start in nftables mode. kube-proxy first removes the rules of iptables mode, and then
// those of IPVS mode, whichever it was in: see platformCleanup in
// https://github.com/kubernetes/kubernetes/blob/v1.34.3/cmd/kube-proxy/app/server_linux.go.

// IPVSOption is the kernel's option for IPVS, without its prefix CONFIG_.
const IPVSOption = "IP_VS"

// NFTablesNeeds returns the kernel's options that the rules of nftables mode use in some families.
func NFTablesNeeds(families ...inet.Family) []string {
	needs := []string{"NF_TABLES", "NFT_CT", "NFT_MASQ", "NFT_NAT", "NFT_NUMGEN", "NFT_REJECT"}
	for _, f := range families {
		name := strings.ToUpper(f.String())
		needs = append(needs, "NF_TABLES_"+name, "NFT_FIB_"+name)
	}
	return needs
}

// IsLeftBehind reports whether an iptables chain is one of kube-proxy's that nftables mode won't make again.
func IsLeftBehind(id ruleset.TableID, chain string) bool {
	return BackendOf(id).IPTables() && RoleOf(id, chain) != Foreign && chain != kubeletFirewallChain && chain != "KUBE-MARK-DROP"
}

// IsUnhooked reports whether the clean-up deletes kube-proxy's jump to a chain from a built-in one.
func IsUnhooked(id ruleset.TableID, chain string) bool {
	if id.Name == NATTable {
		return IsHookedInNAT(chain)
	}
	return IsLeftBehind(id, chain)
}

// IsEmptied reports whether the clean-up empties a chain that another program's jump keeps it from deleting.
// iptables mode's part then changes nothing in that table, but IPVS mode's flushes its chains one by one. From 1.34
// that part includes the chain that marks for masquerading, and runs only if the kernel has IPVS.
func IsEmptied(id ruleset.TableID, chain string, v service.Version, hasIPVS bool) bool {
	chains := []string{ForwardChain, proxyFirewallChain}
	if id.Name == NATTable {
		chains = []string{servicesChain, postroutingChain}
	}
	shared := RoleOf(id, chain) == ForIPVS || slices.Contains(chains, chain)
	if v.Before(34, 0) {
		return shared
	}
	return hasIPVS && (shared || chain == markMasquerade)
}

// NodePortRule returns the rule by which iptables mode serves NodePorts on every address, or zero.
func (in Installation) NodePortRule() ruleset.RuleRef {
	if c := in.Dispatch(); c != nil {
		if at := slices.IndexFunc(c.Rules, func(r ruleset.Rule) bool { return r.Action == ruleset.Jump(nodePortsChain) }); at >= 0 {
			return c.Ref(in.Tables[natAt].ID, at+1)
		}
	}
	return ruleset.RuleRef{}
}

// Settings returns those of kube-proxy's that show in its iptables rules, for when it can't be asked.
func (in Installation) Settings() *service.ProxyConfig {
	config := &service.ProxyConfig{DetectLocal: service.DetectClusterCIDR}
	if in.Dispatch() == nil {
		return config
	}
	for _, gate := range in.NodePortGates() {
		p, _ := gate.Prefix(gate.BitLen())
		config.NodePortCIDRs = append(config.NodePortCIDRs, p)
	}
	for name, chain := range in.Tables[natAt].Chains.All() {
		// Such a chain starts with the rule that has a ClusterIP's clients masqueraded, unless they are pods.
		if name != servicesChain && !strings.HasPrefix(name, "KUBE-SVC-") {
			continue
		}
		at := slices.IndexFunc(chain.Rules, func(r ruleset.Rule) bool { return r.Action == ruleset.Jump(markMasquerade) })
		if at < 0 {
			continue
		}
		config.MasqueradeAll = name != servicesChain
		for _, term := range chain.Rules[at].Terms {
			switch t := term.(type) {
			case ruleset.AddrIn:
				if t.Side == ruleset.Src && t.Not {
					config.ClusterCIDRs, config.MasqueradeAll = append(config.ClusterCIDRs, t.Prefix()), false
				}
			case ruleset.OnInterface:
				config.PodInterface, config.MasqueradeAll = t.Name, false
				if config.DetectLocal = service.DetectBridge; t.Prefix {
					config.DetectLocal = service.DetectInterfacePrefix
				}
			}
		}
		break
	}
	return config
}
