package remedy

import (
	"cmp"
	"fmt"
	"math"
	"strings"

	"proxyhealth_exporter/internal/compare"
	"proxyhealth_exporter/internal/dataplane"
	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/network"
	"proxyhealth_exporter/internal/report"
	"proxyhealth_exporter/internal/ruleset"
	"proxyhealth_exporter/internal/service"
)

// commands spells shell commands for one family. Names come from the kernel and
// the cluster, and the result will be pasted into a root shell, so each goes through quote or nftName.
type commands struct {
	r *report.Report
	f *report.Family
}

func isPlain(r rune) bool {
	return r >= 'a' && r <= 'z' || r >= 'A' && r <= 'Z' || r >= '0' && r <= '9' || strings.ContainsRune("-_./", r)
}

// quote makes a string one word of a POSIX shell.
func quote(s string) string {
	if s != "" && !strings.ContainsFunc(s, func(r rune) bool { return !isPlain(r) && r != '=' }) {
		return s
	}
	return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'"
}

// nftName makes a name safe for the shell and for nft, which parses its arguments
// again and has no quoting for names. One that nft can't spell is then simply not found.
func nftName(s string) string {
	return strings.Map(func(r rune) rune {
		if isPlain(r) {
			return r
		}
		return '_'
	}, s)
}

func nftTable(id ruleset.TableID) string {
	family := inet.PerFamily[string]{"ip", "ip6"}[id.Family]
	if id.Dual {
		family = "inet"
	}
	return family + " " + nftName(id.Name)
}

func (c commands) iptables(id ruleset.TableID) string {
	program := inet.PerFamily[string]{"iptables", "ip6tables"}[id.Family]
	switch {
	case c.r.Saved != nil && c.r.Saved.IPTablesVariantUnknown:
	case id.Engine == ruleset.XTables:
		program += "-legacy"
	default:
		program += "-nft"
	}
	return program + " --wait -t " + quote(id.Name)
}

func (c commands) kubeProxyPod() string {
	return "-l k8s-app=kube-proxy --field-selector " + quote("spec.nodeName="+cmp.Or(c.r.Node, "NODE"))
}

func (c commands) restartKubeProxy() string {
	return "kubectl -n kube-system delete pod " + c.kubeProxyPod()
}

func (c commands) showKubeProxyLog() string {
	return `kubectl -n kube-system logs --tail=50 -c kube-proxy "$(kubectl -n kube-system get pod -o name ` + c.kubeProxyPod() + `)"`
}

func (commands) showListener(port uint16) string {
	return fmt.Sprintf("ss -ltnp sport = :%d", port)
}

// remove deletes a rule, or makes a chain's policy accept.
func (c commands) remove(ref ruleset.RuleRef) string {
	chain := nftTable(ref.Table) + " " + nftName(ref.Chain)
	switch isIPTables := dataplane.ToolOf(ref.Table).IPTables(); {
	case isIPTables && ref.Position == 0:
		return fmt.Sprintf("%s -P %s ACCEPT", c.iptables(ref.Table), quote(ref.Chain))
	case isIPTables:
		return fmt.Sprintf("%s -D %s %d", c.iptables(ref.Table), quote(ref.Chain), ref.Position)
	case ref.Position == 0:
		return fmt.Sprintf("nft 'add chain %s { policy accept; }'", chain)
	case c.r.Saved != nil && c.r.Host == nil: // the handles are not the node's
		return "nft --handle list chain " + chain
	}
	return fmt.Sprintf("nft delete rule %s handle %d", chain, ref.Handle)
}

// admitServices lets translated connections past a rule or policy that stops them. Unlike removing
// that, it opens the firewall to nothing else, and leaves earlier rules such as network policies in force.
func (c commands) admitServices(ref ruleset.RuleRef) string {
	const iptablesRule, nftRule = "-m conntrack --ctstate DNAT -j ACCEPT", "ct status dnat accept"
	chain := nftTable(ref.Table) + " " + nftName(ref.Chain)
	switch isIPTables := dataplane.ToolOf(ref.Table).IPTables(); {
	case c.f.Judged == dataplane.BackendIPVS: // conntrack doesn't mark what IPVS translates
		return c.remove(ref)
	case isIPTables && ref.Position == 0:
		return fmt.Sprintf("%s -A %s %s", c.iptables(ref.Table), quote(ref.Chain), iptablesRule)
	case isIPTables:
		return fmt.Sprintf("%s -I %s %d %s", c.iptables(ref.Table), quote(ref.Chain), ref.Position, iptablesRule)
	case ref.Position == 0:
		return fmt.Sprintf("nft add rule %s %s", chain, nftRule)
	case c.r.Saved != nil && c.r.Host == nil:
		return fmt.Sprintf("nft insert rule %s index %d %s", chain, ref.Position-1, nftRule)
	}
	return fmt.Sprintf("nft insert rule %s handle %d %s", chain, ref.Handle, nftRule)
}

func (c commands) unblock(b compare.Block) []string {
	switch {
	case b.Cause == service.CauseFirewall:
		return []string{c.admitServices(b.Rule)}
	case b.Setting != "":
		return []string{"sysctl -w " + quote(b.Setting+"=1")}
	}
	return []string{c.restoreRoute(b)}
}

func (c commands) restoreRoute(b compare.Block) string {
	route, stack := inet.PerFamily[string]{"ip -4", "ip -6"}[c.f.IPFamily]+" route", c.r.Host.Of(c.f.IPFamily)
	to := b.Example.Addr
	if !b.ToFrontend && len(b.Endpoints) > 0 {
		to = b.Endpoints[0].Addr()
	}
	switch outside := stack.Entrance(network.Outside); {
	case stack.Route(network.Node, to).Kind == network.Blackhole:
		return fmt.Sprintf("%s flush table all type blackhole to match %v", route, to)
	case b.ToFrontend && outside != nil:
		// Any route will do, since the packet is routed again after its DNAT. This one yields to a real default route.
		return fmt.Sprintf("%s add default dev %s metric %d", route, quote(outside.Interface), uint32(math.MaxUint32))
	}
	// Which route is right depends on the network, so this only shows those that there are.
	return fmt.Sprintf("%s show table all to match %v", route, to)
}

func (c commands) removeLeftover(b dataplane.Backend) (commands []string) {
	tables := b.Tables(c.f.IPFamily)
	if b == dataplane.BackendIPVS {
		return []string{"ipvsadm --clear", "ip link delete " + dataplane.IPVSDevice}
	}
	if b == dataplane.BackendNFTables {
		return []string{"nft delete table " + nftTable(tables[0])}
	}
	for _, id := range tables {
		for _, chain := range dataplane.SortingChains(id) {
			if table := c.f.Table(id); table != nil && table.Chains.Get(chain) != nil {
				commands = append(commands, c.iptables(id)+" -F "+chain)
			}
		}
	}
	return commands
}
