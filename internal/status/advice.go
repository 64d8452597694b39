package status

import (
	"fmt"
	"slices"
	"strings"

	"proxyhealth_exporter/internal/compare"
	"proxyhealth_exporter/internal/report"
	"proxyhealth_exporter/internal/service"
)

// advice says whether restarting kube-proxy would mend a stale family.
func advice(r *report.Report, f *report.Family) string {
	if f.State != report.Stale {
		return ""
	}
	overdue := f.Overdue(r.StaleAfter)
	foreign := func(m *compare.Mismatch) bool { return m.Reason == service.Shadowed || m.Got.TakenBy != "" }
	config := r.KubeProxy.Proxy.Config
	i := slices.IndexFunc(overdue, foreign)
	verdict := "will not fix this"
	if slices.ContainsFunc(overdue, func(m *compare.Mismatch) bool { return !foreign(m) }) {
		verdict = "will not fix all of this"
	}
	switch {
	case i >= 0 && overdue[i].Reason == service.Shadowed:
		return fmt.Sprintf("Restarting kube-proxy %s: it is not the one keeping the %s rules. Remove those leftovers, or reboot the node.", verdict, overdue[i].Leftover)
	case i >= 0:
		return fmt.Sprintf("Restarting kube-proxy %s: another program's rule in %s takes the traffic. "+
			"Remove it or, if it is deliberate, pass --health.ignore-service.", verdict, overdue[i].Got.TakenBy)
	case config != nil && config.NodeName != "" && !strings.EqualFold(strings.TrimSpace(config.NodeName), r.Node):
		return fmt.Sprintf("Restarting kube-proxy will not fix this: it takes this node to be %q. Correct its --hostname-override.", config.NodeName)
	case f.SyncsFailing:
		return "Restarting kube-proxy will probably not fix this: it is trying, and its writes fail. Its log has the error."
	case !r.Offline && !r.KubeProxy.Status.Up():
		return "Restarting kube-proxy should fix this. It is not answering, so it may be hung or not running."
	}
	return "Restarting kube-proxy should fix this, since it then rewrites every rule."
}

// proxyLine gives kube-proxy's own opinion.
func proxyLine(r *report.Report) string {
	switch p := r.KubeProxy; {
	case !p.Status.Up():
		return "kube-proxy is not answering."
	case p.Healthy == nil:
		return "kube-proxy is running; its health port is not answering."
	case *p.Healthy:
		return "kube-proxy reports healthy."
	}
	return "kube-proxy reports unhealthy."
}

// headline is a family's state in a few words.
func headline(r *report.Report, name string, f *report.Family) string {
	switch {
	case f.State == report.Stale && r.Offline:
		return name + " is stale"
	case f.State == report.Stale:
		atLeast := ""
		if len(f.Mismatches) > 0 && f.Mismatches[0].Inherited || f.Fault != nil && f.Fault.Inherited {
			atLeast = "at least "
		}
		return fmt.Sprintf("%s has been stale for %s%s", name, atLeast, span(f.Lag))
	case f.State == report.Unknown:
		return name + " is unknown"
	case f.State == report.Unused:
		return name + " is unused"
	case !slices.Contains(f.Evidence, report.FromAPI):
		return name + " is sound in structure"
	case len(f.Mismatches) > 0:
		return name + " is keeping up"
	}
	return name + " is correct"
}

func warningText(w report.Warning, n int, f *report.Family) string {
	switch w {
	case report.TopologyIgnored:
		return count(n, "frontend uses", "frontends use") + " every endpoint although topology hints apply"
	case report.LeftoverRules:
		return fmt.Sprintf("harmless rules of kube-proxy's are left in %v", f.Leftovers)
	case report.NoRoute:
		return "the node has no route to its ClusterIPs"
	case report.ForwardingOff:
		return "forwarding is off"
	case report.StaleUDPFlows:
		return count(n, "UDP flow is", "UDP flows are") + " pinned to no current endpoint"
	}
	return string(w)
}
