package explain

import (
	"fmt"
	"slices"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/verdict"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kubeproxy"
	"proxyhealth_exporter/internal/show/report"
)

// withoutRuleText returns a report whose sentences say where a rule is, and leave its words to be shown apart.
func withoutRuleText(r *report.Report) *report.Report {
	bare := *r
	bare.RuleText = nil
	return &bare
}

// headline is the first thing to read about a family: how much of it is broken, and by what.
// It never calls a blocked family simply correct.
func headline(r *report.Report, f *report.Family, problems []*report.Problem) string {
	r = withoutRuleText(r)
	name := f.IPFamily.String()
	switch state := f.State(); {
	case state == verdict.Stale:
		return staleHeadline(r, f, problems)
	case len(f.Blocks) > 0:
		return blockedHeadline(r, f, problems)
	case state == verdict.Unknown:
		return name + " is unknown: " + Message(r, f)
	case state == verdict.Unused:
		return name + " is unused"
	case !slices.Contains(f.Evidence, verdict.FromAPI):
		return name + " is sound in structure"
	case len(f.Mismatches) > 0:
		return name + " is keeping up"
	}
	return name + " is correct"
}

func staleHeadline(r *report.Report, f *report.Family, problems []*report.Problem) string {
	problems = slices.DeleteFunc(slices.Clone(problems), func(p *report.Problem) bool { return !p.Counts })
	if len(f.Wrong) == 0 {
		return extent(f) + ": " + Message(r, f)
	}
	return extent(f) + ": " + causeText(r, f, problems[0]) + otherCauses(len(problems)-1)
}

func otherCauses(n int) string {
	if n == 0 {
		return ""
	}
	return " (and " + count(n, "other cause", "other causes") + ")"
}

// extent says how much of a stale family is wrong.
func extent(f *report.Family) string {
	none := fmt.Sprintf("No %v Service works", f.IPFamily)
	noClusterIP := f.EndpointsProgrammed == 0 && f.EndpointsExpected > 0
	taken := func(m *compare.Mismatch) bool { return m.Reason == service.WrongVerdict && !m.ForeignRule.IsZero() }
	switch {
	case slices.ContainsFunc(f.Wrong, taken): // the other program may serve them
	case (f.Fault != nil || noClusterIP) && !f.Forwards:
		return none
	case noClusterIP:
		return none + " at its ClusterIP"
	case f.Fault != nil && f.Fault.Hook == ruleset.Output:
		return none + " for the node itself"
	case f.Fault != nil:
		return none + " for pods"
	}
	services := map[service.Name]bool{}
	for _, m := range f.Wrong {
		services[m.Service] = true
	}
	switch len(services) {
	case 0:
		return f.IPFamily.String() + " is stale"
	case 1:
		return fmt.Sprintf("%v is wrong for %s", f.IPFamily, portName(service.Owner{Service: f.Wrong[0].Service}))
	}
	return fmt.Sprintf("%v is wrong for %s", f.IPFamily, servicesText(len(services), f.Services))
}

// servicesText counts some of a family's Services. Deleted ones may be among them, and without the API all is zero.
func servicesText(n, all int) string {
	if n < all {
		return fmt.Sprintf("%d of %d Services", n, all)
	}
	return count(n, "Service", "Services")
}

func blockedHeadline(r *report.Report, f *report.Family, problems []*report.Problem) string {
	problems = slices.DeleteFunc(slices.Clone(problems), func(p *report.Problem) bool { return len(p.Blocks) == 0 })
	widest := problems[0].Blocks[0]
	from := originsOf(problems[0], func(b compare.Block) bool { return len(b.Services) == len(widest.Services) })
	to := servicesText(len(widest.Services), f.Services)
	if len(widest.Services) == 1 {
		to = portName(service.Owner{Service: widest.Owner.Service})
	}
	return fmt.Sprintf("%v connections from %s to %s are blocked: %s%s",
		f.IPFamily, from, to, whyBlocked(r, widest), otherCauses(len(problems)-1))
}

// originsOf lists the origins of some of a problem's blocks, each once.
func originsOf(p *report.Problem, keep func(compare.Block) bool) string {
	var origins []string
	for _, b := range p.Blocks {
		if keep(b) && !slices.Contains(origins, b.Origin.String()) {
			origins = append(origins, b.Origin.String())
		}
	}
	return joinAnd(origins)
}

// causeText says what is behind a problem, as far as that is known.
func causeText(r *report.Report, f *report.Family, p *report.Problem) string {
	if len(p.Blocks) > 0 {
		return whyBlocked(r, p.Blocks[0])
	}
	m, since := p.Mismatches[0], ""
	if r.Saved == nil && !m.Inherited {
		since = ", since " + clock(m.Since)
	}
	switch writesFail := r.KubeProxy.Writes(f.IPFamily) == kubeproxy.WritesFail; {
	case !m.ForeignRule.IsZero():
		return "another program's " + ruleName(r, m.ForeignRule) + " comes first" + since
	case m.Leftover != "":
		return fmt.Sprintf("leftover %s rules disagree with the API%s", backendName(r, m.Leftover), since)
	case m.ChangedBy != nil && (m.ChangedBy.PID != 0 || f.Fault == nil):
		return editedText(m.ChangedBy)
	case f.Fault != nil && f.Fault.Reason == m.Reason:
		return faultText(f.Fault.Fault) + since
	case writesFail && m.Reason != service.HealthCheckPort:
		return "kube-proxy's writes fail" + since
	case m.Behind:
		return "kube-proxy has not written what the API changed" + since
	}
	return reasonTexts()[m.Reason] + since
}

func reasonTexts() map[service.Reason]string {
	return map[service.Reason]string{
		service.MissingService:  "rules are missing",
		service.StaleService:    "rules are left for what the API no longer has",
		service.MissingEndpoint: "endpoints are missing from the rules",
		service.StaleEndpoint:   "traffic goes to endpoints that should get none",
		service.WrongVerdict:    "traffic is refused or let through where it should not be",
		service.Unhooked:        "packets don't reach the rules",
		service.Shadowed:        "leftover rules disagree with the API",
		service.SourceRanges:    "loadBalancerSourceRanges is not enforced as written",
		service.Affinity:        "session affinity is wrong",
		service.Masquerade:      "masquerading is wrong",
		service.Forwarding:      "kube-proxy's filter rules don't let connections pass",
		service.HealthCheckPort: "a healthCheckNodePort doesn't answer as it should",
		service.Weights:         "endpoints get uneven shares",
	}
}
