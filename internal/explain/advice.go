package explain

import (
	"fmt"
	"slices"
	"strings"

	"proxyhealth_exporter/internal/remedy"
	"proxyhealth_exporter/internal/report"
	"proxyhealth_exporter/internal/service"
)

// advice says whether restarting kube-proxy would mend a family, and what else would. It is empty if nothing is wrong.
func advice(r *report.Report, plan remedy.Plan) string {
	var reasons []string
	for _, p := range plan.Problems {
		if reason := whyNoRestart(r, p); reason != "" && !slices.Contains(reasons, reason) {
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

func whyNoRestart(r *report.Report, p remedy.Problem) string {
	switch p.Kind {
	case remedy.KeptChains:
		return "from 1.33 it leaves existing endpoint chains as they are, and some are damaged. Remove those first, and then restart it"
	case remedy.BrokenTable:
		return "its table is dormant or has a policy of drop, which it doesn't reset. Delete the table first, and then restart it"
	case remedy.Leftover:
		return fmt.Sprintf("it is not the one keeping the %s rules. Remove those leftovers", backendName(r, p.Mismatch.Leftover))
	case remedy.ForeignRule:
		return "another program's rule comes first. Remove it or, if it is deliberate, pass --health.ignore-service"
	case remedy.WrongNodeName:
		return fmt.Sprintf("it takes this node to be %q. Correct its --hostname-override", r.KubeProxy.Proxy.Config.NodeName)
	case remedy.FailingWrites:
		return "it is trying, and its writes fail. Its log has the error"
	case remedy.PortTaken:
		return "another program listens on a healthCheckNodePort. Stop that program"
	case remedy.Blocked:
		return unblockText(p.Block.Cause)
	case remedy.Rewrite:
	}
	return ""
}

func unblockText(cause service.Cause) string {
	switch cause {
	case service.CauseFirewall:
		return "the node's firewall stops the traffic. Let it pass, and make that last in the program that wrote the rule"
	case service.CauseNoRoute:
		return "a route is missing, or is a blackhole. The node needs one that covers the Service range, and one to each pod"
	default:
		return "a setting of the node stops the traffic. Turn it on, and make that last in the node's configuration"
	}
}

// Remedy joins the families' advice and commands. A restart, which they may share, comes last.
func (d *document) Remedy() (advice, commands []string) {
	var onNode, withKubectl []string
	for _, f := range d.WorstFirst {
		switch {
		case f.Advice == "" || slices.Contains(advice, f.Advice):
		case len(advice) == 0:
			advice = append(advice, f.Advice)
		default:
			advice = []string{d.WorstFirst[0].Name + ": " + advice[0], f.Name + ": " + f.Advice}
		}
		for _, command := range f.Remedy {
			switch {
			case slices.Contains(onNode, command) || slices.Contains(withKubectl, command):
			case strings.HasPrefix(command, "kubectl "):
				withKubectl = append(withKubectl, command)
			default:
				onNode = append(onNode, command)
			}
		}
	}
	if len(onNode) > 0 {
		onNode = slices.Insert(onNode, 0, "# As root on the node:")
	}
	if len(onNode) > 0 && len(withKubectl) > 0 {
		onNode = append(onNode, "# Then, with kubectl:")
	}
	return advice, slices.Concat(onNode, withKubectl)
}
