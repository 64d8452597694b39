package explain

import (
	"fmt"
	"net/http"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/show/report"
)

// shownEndpoints is how many a sentence lists.
const shownEndpoints = 3

// describe says in one sentence what is wrong with a frontend, and which edit made it so.
func describe(r *report.Report, m *compare.Mismatch) string {
	if m.ChangedBy != nil && !m.Agrees() {
		return symptom(r, m) + "; " + editedText(m.ChangedBy)
	}
	return symptom(r, m)
}

func symptom(r *report.Report, m *compare.Mismatch) string {
	kind := m.Kind.String()
	if m.Reason == service.HealthCheckPort {
		kind = "healthCheckNodePort"
	}
	text := fmt.Sprintf("%s (%s %s) %s", portName(m.Owner), kind, frontendName(m.Frontend), whatIsWrong(r, m))
	if m.Agrees() {
		text += "; it is right for the moment, but only because the API changed back"
	}
	return text
}

func whatIsWrong(r *report.Report, m *compare.Mismatch) string {
	got, from := fate(m.Got.Verdicts, m.Got.Endpoints, shownEndpoints), ""
	if m.Origin != service.FromOutside {
		from = " from " + m.Origin.String()
	}
	switch known := m.Want.Verdict != 0; {
	case m.Reason == service.Shadowed:
		return fmt.Sprintf("may be taken by leftover %s rules, where its traffic is %s", backendName(r, m.Leftover), got)
	case !m.ForeignRule.IsZero() && m.Reason == service.Masquerade:
		return masqueradeText(m) + ", because of another program's " + ruleName(r, m.ForeignRule)
	case !m.ForeignRule.IsZero():
		return fmt.Sprintf("is %s%s by another program's %s", got, from, ruleName(r, m.ForeignRule))
	case m.Reason == service.Unhooked:
		return "has rules that traffic from " + m.Origin.String() + " does not reach"
	case m.Reason == service.MissingService && m.Got.Dispatched:
		return "has rules that lead to no endpoint"
	case m.Reason == service.MissingService:
		return "has no rules" + when(m, "called for")
	case m.Reason == service.StaleService:
		return "is still " + got + when(m, "though deleted")
	case m.Reason == service.StaleEndpoint && !m.APIChanged.IsZero():
		return "still sends to " + few(m.Unwanted(), shownEndpoints) + when(m, "removed")
	case m.Reason == service.StaleEndpoint:
		return "sends to " + few(m.Unwanted(), shownEndpoints) + ", which it should not use"
	case m.Reason == service.MissingEndpoint && known:
		return "does not send to " + few(m.Missing(), shownEndpoints) + when(m, "added")
	case m.Reason == service.SourceRanges && m.Allowed:
		return "drops sources that loadBalancerSourceRanges allows"
	case m.Reason == service.SourceRanges:
		return "does not drop sources outside loadBalancerSourceRanges"
	case m.Reason == service.Affinity && m.WantAffinity:
		return "does not keep clients on one endpoint as sessionAffinity asks"
	case m.Reason == service.Affinity:
		return "keeps clients on one endpoint, though it has no sessionAffinity"
	case m.Reason == service.Masquerade:
		return masqueradeText(m)
	case m.Reason == service.HealthCheckPort:
		return healthPortText(r, m)
	case m.Reason == service.Forwarding && m.Got.StoppedBy != nil:
		return fmt.Sprintf("is translated, but kube-proxy's filter rules don't let connections from %v pass: they end at %s",
			m.Origin, ruleName(r, *m.Got.StoppedBy))
	case m.Reason == service.Weights:
		return "gives some endpoint under half, or over double, an even share of its connections"
	case m.Got.Skewed:
		return "has a real server that is not reached by NAT"
	case known:
		return fmt.Sprintf("is %s%s, but should be %s", got, from, fate(m.Want.Verdict, m.Want.Endpoints, shownEndpoints))
	}
	return "is " + got + from
}

// when dates the API's change, if that is known. "By" covers several changes.
func when(m *compare.Mismatch, verb string) string {
	switch {
	case m.APIChanged.IsZero():
		return ""
	case m.OneChange:
		return fmt.Sprintf(", %s at %s", verb, clock(m.APIChanged))
	}
	return fmt.Sprintf(", %s by %s", verb, clock(m.APIChanged))
}

func masqueradeText(m *compare.Mismatch) string {
	switch {
	case m.Hairpin:
		return "does not masquerade an endpoint's connections to itself, so they get no reply"
	case m.WantMasquerade:
		return fmt.Sprintf("does not masquerade connections from %v, so replies can bypass this node", m.Origin)
	}
	return fmt.Sprintf("masquerades connections from %v, whose address should be kept", m.Origin)
}

func healthPortText(r *report.Report, m *compare.Mismatch) string {
	switch {
	case m.Got.StoppedBy != nil:
		return "is not admitted by kube-proxy's rules: a probe ends at " + ruleName(r, *m.Got.StoppedBy)
	case m.HealthCode == 0:
		return "does not answer"
	case m.HealthCode < 0:
		return "is answered by something other than kube-proxy"
	case m.HealthCode == http.StatusOK:
		return "answers 200, though no ready endpoint is on this node"
	}
	return fmt.Sprintf("answers %d, though a ready endpoint is on this node", m.HealthCode)
}
