package explain

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strings"

	"proxyhealth_exporter/internal/judge/preflight"
	"proxyhealth_exporter/internal/judge/remedy"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/trace"
	"proxyhealth_exporter/internal/judge/verdict"
	"proxyhealth_exporter/internal/judge/whatif"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/show/terminal"
)

// Preflight words the result of the preflight command. unknown lists the families of which too little is known.
func Preflight(n preflight.Node, r *preflight.Result, unknown []inet.Family) *terminal.Preflight {
	w := preflightWords{Rules{n.Report, n.Text}, &n}
	out := &terminal.Preflight{
		Node: n.Report.Node, FromMode: string(r.From), ToMode: string(service.ModeNFTables), Ready: r.Ready(),
		Findings: []terminal.PreflightFinding{}, Undecided: []terminal.Connections{}, Notes: append([]string{}, n.Report.Notes...),
	}
	for i := range r.Findings {
		out.Findings = append(out.Findings, w.finding(&r.Findings[i]))
	}
	for _, f := range unknown {
		out.Undecided = append(out.Undecided, notCompared(n.Report, f, ""))
	}
	if len(unknown) > 0 && out.Ready != nil && *out.Ready {
		out.Ready = nil
	}
	for _, f := range inet.Families() {
		for _, u := range r.Undecided[f] {
			out.Undecided = append(out.Undecided, w.undecided(f, &u))
		}
	}
	if r.From != service.ModeNFTables && len(unknown) < len(n.States) {
		out.Notes = append(out.Notes, w.unseen()...)
	}
	return out
}

type preflightWords struct {
	Rules
	node *preflight.Node
}

// unseen says what the result could not take into account.
func (w preflightWords) unseen() (notes []string) {
	d, proxy := w.node.Details, w.KubeProxy.Proxy
	hasAPI, hasPods := true, false
	for f, s := range w.node.States {
		if s != nil {
			if family := &w.Families[f]; family.State() == verdict.Stale || len(family.Blocks) > 0 {
				notes = append(notes, headline(w.Report, family, family.Problems())+", and a connection that fails now is not counted as broken; run check")
			}
			stack := s.Host.Of(inet.Family(f))
			hasAPI, hasPods = hasAPI && s.API != nil, hasPods || stack == nil || stack.Pods != nil
		}
	}
	add := func(applies bool, note string) {
		if applies {
			notes = append(notes, note)
		}
	}
	add(!hasAPI, "with no API objects, the Services are taken to be what the rules show")
	if w.Host == nil {
		return append(notes, "saved rules don't show the kernel, the node's addresses and routes, kube-proxy's version or what is in use; a snapshot does")
	}
	add(proxy.Config == nil, "kube-proxy's version and settings are not known, so 1.36 is assumed, with the settings that its rules show")
	add(d.Flows == nil, "conntrack was not read, so a NodePort on localhost or on a second address may be in use unseen")
	add(d.ServiceRanges == nil && hasAPI && !proxy.Version.Before(33, 0),
		"the ServiceCIDRs could not be listed, so hosts inside the Service range were not looked for")
	add(d.KernelOptions == nil, "the kernel's configuration could not be read, so it is taken to have all that nftables mode needs")
	add(d.VirtualServers == nil, "other programs' IPVS virtual servers were not looked for")
	add(!hasPods, "the node shows no pods, so their connections were not tried")
	return notes
}

func (w preflightWords) finding(f *preflight.Finding) terminal.PreflightFinding {
	out := terminal.PreflightFinding{
		Severity: terminal.Changes, MayBreak: f.Effect == preflight.MayBreak,
		Connections: terminal.Connections{Services: []string{}},
		Evidence:    evidenceText(f.Use), Remedy: append([]string{}, f.Commands...),
	}
	if f.Effect == preflight.Breaks {
		out.Severity = terminal.Breaks
	}
	switch {
	case f.Change != nil:
		out.Connections = connectionsOf(*f.Family, &f.Change.Calls)
	case f.Family != nil:
		out.Family = f.Family.String()
	}
	out.Rule = w.rule(f.Rule)
	out.Config, _ = json.Marshal(f.Settings) // which has only plain values
	if f.Kind <= preflight.Source {
		out.Rule.Setting = f.Change.Blamed().Setting
		out.Cause, out.Description, out.Advice = w.tracedWords(f)
	} else {
		out.Cause, out.Description, out.Advice = w.otherWords(f)
	}
	if out.Advice != "" {
		out.Advice = terminal.Sentence(out.Advice)
	}
	return out
}

func evidenceText(u preflight.Use) string {
	var seen []string
	if u.Packets > 0 {
		seen = append(seen, fmt.Sprintf("kube-proxy's counter %s is at %d", u.Counter, u.Packets))
	}
	if u.Connections > 0 {
		var names []string
		for _, name := range u.Services {
			names = append(names, name.String())
		}
		text := "conntrack holds " + count(u.Connections, "connection", "connections") + " to them"
		if len(names) > 0 {
			text += ", for " + list(names)
		}
		seen = append(seen, text)
	}
	switch {
	case len(seen) > 0:
		return "in use: " + list(seen)
	case u.Looked:
		return "not seen in use: conntrack holds no connection to them now"
	}
	return ""
}

// tracedWords returns the cause, the description and the advice of a finding about connections.
func (w preflightWords) tracedWords(f *preflight.Finding) (cause, description, advice string) {
	c, family := f.Change, *f.Family
	calls := callsText(family, &c.Calls)
	worse := calls + " would be " + w.endingText(&c.After, false)
	services, unused := list(connectionsOf(family, &c.Calls).Services), ""
	if f.Effect == preflight.Changes && f.Use.Looked {
		unused = "; none is seen in use"
	}
	switch f.Kind {
	case preflight.Firewall:
		return "firewall", worse, w.firewallAdvice(f)
	case preflight.HealthCheckClosed:
		return "health_check_closed", worse, w.firewallAdvice(f)
	case preflight.LocalhostNodePort:
		return "localhost_nodeport", fmt.Sprintf("the NodePorts of %s would no longer be served on 127.0.0.1%s", services, unused),
			"point the clients at the node's own address. A container runtime that pulls images from localhost is the usual one"
	case preflight.NodePortAddress:
		return "nodeport_address", fmt.Sprintf("the NodePorts of %s would no longer be served on %s%s", services, list(f.Names), unused),
			"nftables mode serves NodePorts and healthCheckNodePorts only on the node's primary addresses, unless nodePortAddresses says otherwise"
	case preflight.NATOrder:
		return "nat_order", w.orderText(f), "nftables mode's NAT is a table of its own, whose order against another program's is not " +
			"fixed. Have that rule leave Service traffic alone or, if it must come first, move it to an nftables chain with a priority " +
			"below kube-proxy's -100 for DNAT and 100 for masquerading"
	case preflight.TrafficPolicy:
		advice = "nftables mode drops a connection when the Service's policy is Local and the node has no endpoint, or when it comes " +
			"from outside the source ranges. Set the policy to Cluster, or run an endpoint here"
		if w.KubeProxy.Proxy.Version.Before(33, 6) && c.From == service.FromNode {
			advice = "before 1.33.6, nftables mode drops the node's own connections to a load balancer with the policy Local and no " +
				"endpoint here. Upgrade kube-proxy first"
		}
		return "traffic_policy", worse, advice
	case preflight.ServiceRange:
		return "service_range", worse, "nftables mode refuses a ClusterIP's other ports, and drops the rest of the Service range. " +
			"Add the port to the Service, or move the host out of that range"
	case preflight.Opens:
		return opensCause(&c.Before), calls + " would work, where now they are " + w.endingText(&c.Before, false),
			"if they are meant to be closed, close them in the forward hook, or ahead of the DNAT"
	case preflight.Source:
		if description = calls + " would be " + sourceText(c); f.Rule.IsZero() {
			return "masquerade", description, ""
		}
		return "nat_order", description + "; see " + w.name(f.Rule), ""
	default:
		if advice = ""; c.After.Cause == service.CauseNoRoute && c.After.ToFrontend {
			advice = "the Services' addresses are on kube-ipvs0 now, and that goes. Add a route that covers them"
		}
		return strings.Replace(string(c.After.Cause), string(service.CauseUnmasqueraded), "masquerade", 1), worse, advice
	}
}

func opensCause(e *trace.Ending) string {
	switch {
	case e.Cause == service.CauseUntranslated && !e.Own, e.Cause == service.CauseUnmasqueraded && !e.Own:
		return "nat_order"
	case e.Own:
		return "traffic_policy"
	}
	return string(e.Cause)
}

func (w preflightWords) orderText(f *preflight.Finding) string {
	c := f.Change
	calls := callsText(*f.Family, &c.Calls)
	const later = " if another program's NAT ran ahead of kube-proxy's, as it may after the next boot"
	switch {
	case c.Before.Status == c.After.Status:
		return calls + " would be " + sourceText(c) + "," + later
	case f.Effect == preflight.MayBreak:
		return calls + " would be " + w.endingText(&c.After, false) + later
	case c.Before.Status == trace.Diverted:
		return calls + " are now " + w.endingText(&c.Before, false) + ", and kube-proxy's rules would take them first"
	}
	return calls + " would be " + w.endingText(&c.After, false)
}

func (w preflightWords) firewallAdvice(f *preflight.Finding) string {
	c, family := f.Change, *f.Family
	stopped := closure{
		Block: c.After.Block, family: family, stack: w.Host.Of(family),
		pods: remedy.PodRange(w.node.States[family].Site),
	}
	if c.Targets[0].Use == whatif.ToHealthCheck {
		stopped.healthPort = c.Targets[0].Port
	}
	advice := "kube-proxy lets this traffic past the firewall now, and nftables mode can't"
	if len(f.Commands) == 0 {
		advice += ". No command is sure to let just the same pass, so decide what should"
	}
	if lasting := lastingSetting(f.Firewall, len(f.Commands) > 0, stopped); lasting != "" {
		advice += ". " + lasting
	}
	return advice
}

// otherWords is tracedWords for the other findings.
func (w preflightWords) otherWords(f *preflight.Finding) (cause, description, advice string) {
	const noRules = "kube-proxy removes its old rules first, so the node would be left with none"
	names, version := list(f.Names), cmp.Or(KubeProxyVersion(w.Report), "before 1.33.6 or 1.34.2")
	switch f.Kind {
	case preflight.OldKernel:
		return "kernel", "the kernel is " + names + ", and nftables mode needs 5.13. " + noRules,
			"upgrade the kernel, or keep this node on `mode: iptables`"
	case preflight.KernelLacks:
		return "kernel", "the kernel was built without " + names + ", so every sync would fail. " + noRules,
			"use another kernel, or keep this node on `mode: iptables`"
	case preflight.OldProxy:
		return "version", "kube-proxy " + version + " has no nftables mode that is fit for use", "upgrade to 1.33 or later first"
	case preflight.GateNeeded:
		return "version", "kube-proxy " + version + " starts in nftables mode only with a feature gate", ""
	case preflight.InterfacePrefix:
		return "setting", "with detectLocalMode InterfaceNamePrefix, every sync of kube-proxy " + version + " would fail. " + noRules,
			"upgrade to 1.33.6, 1.34.2 or later first, or recognise pods in another way"
	case preflight.NewerSets:
		return "version", "kube-proxy " + version + " would crash on the sets of table " + names + " if nft 1.1.2 or later wrote them; " +
			"1.33.11, 1.34.7 and 1.35.4 don't", "run `nft --version` on the node, and upgrade kube-proxy first if that is so"
	case preflight.LostSettings:
		return "setting", "the old mode's section of the configuration would no longer count, and may be what sets " + names,
			"the flags --masquerade-all, --iptables-sync-period and --iptables-min-sync-period hold in nftables mode too"
	case preflight.InvalidPackets:
		return "setting", "packets that conntrack finds invalid would no longer be dropped, and before kernel 6.1 they can reset long connections", ""
	case preflight.EmptiedChain:
		return "chain_dependency", "kube-proxy would empty its chain " + names + ", to which " + w.name(f.Rule) + " jumps",
			"give that program a chain of its own"
	case preflight.FrozenChain:
		return "chain_dependency", "kube-proxy's chain " + names + " would no longer be kept up, and would be gone after the next boot; " +
			w.name(f.Rule) + " jumps to it", "give that program a chain of its own before the node boots"
	case preflight.LeansOnIPVS:
		return "chain_dependency", w.name(f.Rule) + " depends on " + names + ", which nftables mode doesn't use", "rewrite that rule without it"
	case preflight.NetworkPlugin:
		return "chain_dependency", names + " runs here, and has to follow kube-proxy: " + map[string]string{
			"Calico":         "it pairs nftables mode with its own nftables data plane",
			"Amazon VPC CNI": "before 1.23 it marks ClusterIP traffic for the wrong interface",
			"Antrea":         "its proxyAll needs to come ahead of kube-proxy, and has an nftables option for that",
		}[names], "see that plugin's documentation"
	case preflight.VirtualServers:
		return "virtual_server", "every start in nftables mode deletes all IPVS virtual servers, and these are no Service's: " + names,
			"move keepalived, kube-vip or whatever made them off IPVS, or off this node"
	case preflight.Scheduler:
		return "scheduler", "endpoints would be picked at random, and no longer by IPVS's scheduler " + names,
			"where a client must keep its endpoint, give the Service sessionAffinity: ClientIP"
	case preflight.ARP:
		return "arp", "the node would stop answering ARP for " + names,
			"unless MetalLB, kube-vip or a router brings that traffic here, have one do so. Setting ipvs.strictARP shows that one does"
	default:
		return "setting", "kube-proxy would no longer set net.ipv4.ip_forward at each start, so the node's own configuration must", ""
	}
}
