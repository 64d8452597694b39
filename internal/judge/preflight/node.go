package preflight

import (
	"fmt"
	"slices"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
)

// nodeFindings returns those that concern the whole node. There is at least one move.
func nodeFindings(n *Node, from service.Mode, moves []*move) []Finding {
	proxy := n.Report.KubeProxy.Proxy
	return slices.Concat(
		kernelFindings(n, moves), versionFindings(proxy.Version, moves[0].config), settingFindings(n, moves[0].config),
		ipvsFindings(n, from, moves), pluginFindings(moves))
}

// kernelBefore reports whether a release such as "5.4.0-150-generic" is known to be older than another.
func kernelBefore(release string, major, minor int) bool {
	var has [2]int
	_, err := fmt.Sscanf(release, "%d.%d", &has[0], &has[1])
	return err == nil && slices.Compare(has[:], []int{major, minor}) < 0
}

func kernelFindings(n *Node, moves []*move) (findings []Finding) {
	// https://kubernetes.io/docs/reference/networking/virtual-ips/#proxy-mode-nftables
	if kernelBefore(n.Details.Kernel, 5, 13) {
		findings = append(findings, Finding{Kind: OldKernel, Effect: Breaks, Names: []string{n.Details.Kernel}})
	}
	var families []inet.Family
	for _, m := range moves {
		families = append(families, m.family)
	}
	lacks := slices.DeleteFunc(dataplane.NFTablesNeeds(families...), func(option string) bool {
		has, known := n.Details.KernelOptions[option]
		return has || !known
	})
	if len(lacks) > 0 {
		findings = append(findings, Finding{Kind: KernelLacks, Effect: Breaks, Names: lacks})
	}
	return findings
}

func versionFindings(v service.Version, config *service.ProxyConfig) (findings []Finding) {
	const gate = "NFTablesProxyMode"
	switch {
	case v.Before(30, 0): // 1.29 has the mode, but doesn't enforce source ranges in it
		findings = append(findings, Finding{Kind: OldProxy, Effect: Breaks})
	case v.Before(31, 0) && !config.FeatureGates[gate]:
		findings = append(findings, Finding{Kind: GateNeeded, Effect: Changes, Settings: Settings{FeatureGates: map[string]bool{gate: true}}})
	}
	// https://github.com/kubernetes/kubernetes/issues/134024
	if config.DetectLocal == service.DetectInterfacePrefix && (v.Before(33, 6) || v.Minor == 34 && v.Before(34, 2) || v == service.Version{}) {
		f := Finding{Kind: InterfacePrefix, Effect: Breaks}
		if v == (service.Version{}) {
			f.Effect = MayBreak
		}
		if len(config.ClusterCIDRs) > 0 {
			f.Settings.DetectLocalMode = service.DetectClusterCIDR
		}
		findings = append(findings, f)
	}
	return findings
}

func settingFindings(n *Node, config *service.ProxyConfig) (findings []Finding) {
	if lost, names := lostSettings(config); len(names) > 0 {
		findings = append(findings, Finding{Kind: LostSettings, Effect: Changes, Names: names, Settings: Settings{NFTables: lost}})
	}
	// From 6.1, conntrack no longer takes a late packet for invalid, which is what drew the resets:
	// https://kubernetes.io/docs/reference/networking/virtual-ips/#migrating-from-iptables-mode-to-nftables.
	f := Finding{Kind: InvalidPackets, Effect: Breaks}
	f.Use.addCounter(n.Details.Counters, dataplane.InvalidDropObject)
	if f.Use.Packets > 0 && !config.TCPBeLiberal && kernelBefore(n.Details.Kernel, 6, 1) {
		f.Settings.Conntrack.TCPBeLiberal = true
		findings = append(findings, f)
	}
	return findings
}

func ipvsFindings(n *Node, from service.Mode, moves []*move) (findings []Finding) {
	// Each start in nftables mode flushes all of IPVS, even on a node that never used that mode.
	served := map[service.Frontend]bool{}
	for _, m := range moves {
		for _, r := range m.Before.Frontends {
			// One that no Service calls for is kube-proxy's too, unless it has been told to leave it alone.
			served[r.Frontend] = from == service.ModeIPVS && (len(r.Wants) > 0 || !m.Before.Site.Excludes(r.Frontend.Addr))
		}
	}
	others := Finding{Kind: VirtualServers, Effect: Breaks}
	for _, server := range n.Details.VirtualServers {
		switch fe := service.Frontend(server); {
		case !fe.Addr.IsValid():
			others.Names = append(others.Names, "fwmark")
		case !served[fe] && (from != service.ModeIPVS || slices.ContainsFunc(moves, func(m *move) bool { return m.Before.Site.Excludes(fe.Addr) })):
			others.Names = append(others.Names, fe.String())
		}
	}
	if len(others.Names) > 0 {
		slices.Sort(others.Names)
		findings = append(findings, others)
	}
	if from != service.ModeIPVS {
		return findings
	}
	if scheduler := moves[0].config.Scheduler; scheduler != "" && scheduler != "rr" {
		findings = append(findings, Finding{Kind: Scheduler, Effect: Changes, Names: []string{scheduler}})
	}
	if m := moves[0]; m.family == inet.IPv4 {
		findings = slices.Concat(findings, m.arpFindings(), []Finding{{Kind: Forwarding, Effect: Changes}})
	}
	return findings
}

// pluginFindings names network plugins that have to follow kube-proxy. It goes by the names of their chains.
func pluginFindings(moves []*move) (findings []Finding) {
	for _, plugin := range []struct{ name, chain string }{
		{"Calico", "cali-FORWARD"}, {"Amazon VPC CNI", "AWS-CONNMARK-CHAIN-0"}, {"Antrea", "ANTREA-PREROUTING"},
	} {
		for _, m := range moves {
			if m.hasChain(plugin.chain) {
				findings = append(findings, Finding{Kind: NetworkPlugin, Effect: Changes, Names: []string{plugin.name}})
				break
			}
		}
	}
	return findings
}
