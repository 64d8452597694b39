package explain

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/remedy"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/show/report"
)

// advice says whether restarting kube-proxy would mend a family, and what else would. It is empty if nothing is wrong.
func advice(r *report.Report, f *report.Family, plan remedy.Plan) string {
	var reasons []string
	for _, p := range plan.Problems {
		if reason := whyNoRestart(r, f, p, plan); reason != "" && !slices.Contains(reasons, reason) {
			reasons = append(reasons, reason)
		}
	}
	mendsSome := slices.ContainsFunc(plan.Problems, func(p remedy.Problem) bool { return p.Restart == remedy.Yes })
	var outlook string
	switch helps := plan.RestartHelps(); {
	case len(plan.Problems) == 0:
		return ""
	case helps == nil:
		outlook = "may not fix this"
	case !*helps && mendsSome:
		outlook = "will not fix all of this"
	case !*helps:
		outlook = "will not fix this"
	case r.Saved == nil && !r.KubeProxy.Status.Up():
		return "Restarting kube-proxy should fix this. It is not answering, so it may be hung or not running."
	default:
		return "Restarting kube-proxy should fix this, since it then rewrites these rules."
	}
	return fmt.Sprintf("Restarting kube-proxy %s: %s.", outlook, strings.Join(reasons, ". Also, "))
}

func whyNoRestart(r *report.Report, f *report.Family, p remedy.Problem, plan remedy.Plan) string {
	switch p.Kind {
	case remedy.KeptChains:
		return "from 1.33 to 1.35 it leaves existing endpoint chains as they are, and some are damaged. " +
			"Rename those first, so that it writes new ones, and then restart it"
	case remedy.DormantTable:
		return "its table is dormant, which it doesn't reset. Wake the table first"
	case remedy.AddedChain:
		return "someone has added a chain with a policy of drop to its table. Decide whether that should stay"
	case remedy.Leftover:
		if p.Mismatch.Leftover == dataplane.BackendIPVS {
			return "IPVS mode has left virtual servers behind, and keepalived's or kube-vip's may be among them. " +
				"Decide which are kube-proxy's, and delete those and the interface " + dataplane.IPVSDevice +
				"; or drain and reboot the node"
		}
		return fmt.Sprintf("it is not the one keeping the %s rules. Remove those leftovers", backendName(r, p.Mismatch.Leftover))
	case remedy.TwoRulesets:
		return fmt.Sprintf("both %s and %s hold its rules, and nothing shows for certain which it keeps up. "+
			"Find out which changes when a Service does before you remove the other; or drain and reboot the node",
			backendName(r, f.Judged), backendName(r, p.Mismatch.Leftover))
	case remedy.ForeignRule:
		if p.HasCommand {
			return "another program's rule comes first. Remove it or, if it is deliberate, pass --health.ignore-service"
		}
		return "another program's rule comes first, and other traffic may depend on it. Decide whether to narrow it " +
			"or remove it, in the program that wrote it. If it is deliberate, pass --health.ignore-service"
	case remedy.WrongNodeName:
		return fmt.Sprintf("it takes this node to be %q. Correct its --hostname-override", r.KubeProxy.Proxy.Config.NodeName)
	case remedy.FailingWrites:
		if p.Restart == remedy.CantTell {
			return "some of its writes have failed, and before 1.33 it doesn't say when or in which family. " +
				"Its log shows whether they still do"
		}
		return "it is trying, and its writes fail. Its log has the error, which must be mended first"
	case remedy.PortTaken:
		return "another program listens on a healthCheckNodePort. Stop that program"
	case remedy.Blocked:
		if isFirewall(p) {
			return firewallText(r, f, p, plan)
		}
		return unblockText(r, f, p)
	case remedy.Rewrite:
	}
	return ""
}

func isFirewall(p remedy.Problem) bool {
	return p.Block != nil && p.Block.Cause == service.CauseFirewall
}

// firewallText names the program whose firewall blocks, and gives its own settings for all such problems of the plan.
func firewallText(r *report.Report, f *report.Family, p remedy.Problem, plan remedy.Plan) string {
	text := cmp.Or(string(p.Firewall), "the node's firewall") + " stops the traffic. "
	if p.HasCommand {
		text += "The commands let what is blocked pass, behind the firewall's other rules"
	} else {
		text += "Decide which of the blocked connections should pass, and admit only those, behind any network policy, in the " +
			"program that wrote the rule. Accepting all translated connections would also open ports that are closed on purpose"
	}
	var stopped []closure
	for _, other := range plan.Problems {
		if isFirewall(other) && other.Firewall == p.Firewall && other.HasCommand == p.HasCommand {
			c := closure{Block: other.Block.Block, family: f.IPFamily, stack: r.Host.Of(f.IPFamily)}
			if f.Served != nil {
				c.pods = remedy.PodRange(f.Served.Site)
			}
			stopped = append(stopped, c)
		}
	}
	if lasting := lastingSetting(p.Firewall, p.HasCommand, stopped...); lasting != "" {
		text += ". " + lasting
	}
	return text
}

func unblockText(r *report.Report, f *report.Family, p remedy.Problem) string {
	switch b := p.Block; {
	case b.Cause == service.CauseUntracked:
		return "a rule keeps Service traffic from conntrack, and kube-proxy can't translate what isn't tracked. Decide " +
			"which traffic the rule is meant for, and narrow it to that in the program that wrote it"
	case b.Cause == service.CauseReversePath:
		return "the kernel drops packets that come by another interface than their replies would take. Look at " +
			"`ip rule` and `ip route show table all`, and decide whether to send the replies back the same way, or to " +
			"set " + b.Setting + " to 2. The higher of that and net.ipv4.conf.all.rp_filter counts"
	case b.Cause == service.CauseNoRoute:
		return "a route is missing, or is a blackhole that a VPN or the CNI may need. Look at `ip route show table all` " +
			"and `ip rule`, and decide which route to add or remove. The node needs one that covers the Service range, " +
			"and one to each pod"
	case b.Cause == service.CauseBridgeNetfilterOff && !p.HasCommand:
		return "bridged traffic skips netfilter, and with " + b.Setting + " at 1 the firewall would also stop or change " +
			"connections between pods that work now. Decide which of those it should let pass, and then turn that on"
	case b.Cause == service.CauseBridgeNetfilterOff:
		return "bridged traffic skips netfilter. Turn that on, which holds for every bridge of the node, and make the " +
			"setting and the module br_netfilter last in the node's configuration. If the firewall would then stop " +
			"the pods, the commands first accept their traffic, and that must last too"
	case f.IPFamily == inet.IPv6:
		return "forwarding is off, and turning it on takes the default route from an interface with accept_ra=1. " +
			"Decide which interfaces need router advertisements and give those accept_ra=2. Then set " + b.Setting +
			" to 1, and make both last in the node's configuration"
	case remedy.ForwardsByInterface(r.Host.Of(f.IPFamily)):
		return "forwarding is on for only some interfaces, and " + b.Setting + " would turn it on for all. " +
			"Decide which need it, and set net.ipv4.conf.INTERFACE.forwarding to 1 for those"
	case !p.HasCommand:
		return "forwarding is off, and something else would still stop the traffic. Decide what the node should forward, " +
			"and then set " + b.Setting + " to 1"
	}
	return "forwarding is off. Turn it on, and make that last in the node's configuration"
}
