// Package status explains a report to a person: as a page, as text and as JSON.
// Names and comments come from the cluster and the kernel, and are never trusted.
package status

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"proxyhealth_exporter/internal/compare"
	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/report"
	"proxyhealth_exporter/internal/service"
)

// count gives a number with the right one of two forms.
func count(n int, one, many string) string {
	if n == 1 {
		return "1 " + one
	}
	return fmt.Sprintf("%d %s", n, many)
}

// StaleVerdict words the verdict on overdue mismatches and a fault, which may be nil.
func StaleVerdict(overdue []*compare.Mismatch, fault *compare.Fault) report.Verdict {
	v := report.Verdict{State: report.Stale, Message: count(len(overdue), "frontend is", "frontends are") + " wrong"}
	var names []string
	for _, r := range service.Reasons() {
		if fault != nil && fault.Reason == r || slices.ContainsFunc(overdue, func(m *compare.Mismatch) bool { return m.Reason == r }) {
			v.Reasons, names = append(v.Reasons, r), append(names, string(r))
		}
	}
	if fault != nil {
		v.Message = fault.Detail
	}
	v.Message += " (" + strings.Join(names, ", ") + ")"
	if len(overdue) > 0 {
		v.Detail = describe(overdue[0])
	}
	return v
}

// UntraceableVerdict words the verdict on a rule that stopped a trace.
func UntraceableVerdict(obstacle string) report.Verdict {
	return report.Verdict{State: report.Unknown, Message: "kube-proxy's rules can't be traced: " + withoutNames(obstacle), Detail: obstacle}
}

// withoutNames removes the Service names from the description of a rule: its
// comment, and the tail of any nftables chain or set named after a Service.
func withoutNames(obstacle string) string {
	obstacle, _, _ = strings.Cut(obstacle, " (comment ")
	words := strings.Fields(obstacle)
	for i, w := range words {
		if parts := strings.SplitN(w, "-", 3); strings.Contains(w, "/") && len(parts) == 3 {
			words[i] = parts[0] + "-" + parts[1] + "-…"
		}
	}
	return strings.Join(words, " ")
}

// printable escapes whatever could move a terminal's cursor or reorder its text.
func printable(s string) string {
	var b strings.Builder
	for _, r := range s {
		if unicode.IsPrint(r) {
			b.WriteRune(r)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		}
	}
	return b.String()
}

func span(d time.Duration) string {
	switch {
	case d < 2*time.Minute:
		return fmt.Sprintf("%d s", int(d.Seconds()))
	case d < 2*time.Hour:
		return fmt.Sprintf("%d min", int(d.Minutes()))
	case d < 48*time.Hour && d%time.Hour < time.Minute:
		return fmt.Sprintf("%d h", int(d.Hours()))
	case d < 48*time.Hour:
		return fmt.Sprintf("%d h %d min", int(d.Hours()), int(d.Minutes())%60)
	}
	return fmt.Sprintf("%d days", int(d.Hours())/24)
}

func clock(t time.Time) string {
	if time.Since(t) > 12*time.Hour {
		return t.UTC().Format("2006-01-02 15:04 UTC")
	}
	return t.UTC().Format("15:04:05 UTC")
}

// few lists up to limit endpoints.
func few(endpoints []netip.AddrPort, limit int) string {
	var names []string
	for _, e := range endpoints[:min(len(endpoints), limit)] {
		names = append(names, e.String())
	}
	if more := len(endpoints) - limit; more > 0 {
		return fmt.Sprintf("%s and %d more", strings.Join(names, ", "), more)
	}
	return strings.Join(names, ", ")
}

func portName(o service.Owner) string {
	switch {
	case o.Service.IsZero():
		return "an unknown Service"
	case o.PortName == "":
		return o.Service.String()
	}
	return o.Service.String() + ":" + o.PortName
}

func frontendName(fe service.Frontend) string {
	if fe.Addr == service.Placeholder(inet.FamilyOf(fe.Addr)) {
		return fmt.Sprintf("*:%d/%v", fe.Port, fe.Protocol)
	}
	return fe.String()
}

// fate says what happens to traffic, as in "rejected".
func fate(verdicts service.Verdicts, endpoints []netip.AddrPort, limit int) string {
	var parts []string
	if verdicts&service.Forward != 0 {
		parts = append(parts, "sent to "+few(endpoints, limit))
	}
	if verdicts&service.Reject != 0 {
		parts = append(parts, "rejected")
	}
	if verdicts&service.Drop != 0 {
		parts = append(parts, "dropped")
	}
	if verdicts&service.Pass != 0 {
		parts = append(parts, "left untranslated")
	}
	return strings.Join(parts, " or ")
}

// describe says in one sentence what is wrong with a frontend.
func describe(m *compare.Mismatch) string {
	const shown = 3
	got := fate(m.Got.Verdicts, m.Got.Endpoints, shown)
	from := ""
	if m.Origin != service.FromOutside {
		from = " from " + m.Origin.String()
	}
	known := m.Want.Verdict != 0
	when := func(verb string) string {
		switch {
		case m.APIChanged.IsZero():
			return ""
		case m.OneChange:
			return fmt.Sprintf(", %s at %s", verb, clock(m.APIChanged))
		}
		return fmt.Sprintf(", %s by %s", verb, clock(m.APIChanged))
	}

	var what string
	switch {
	case m.Reason == service.Shadowed:
		what = fmt.Sprintf("may be taken by leftover %s rules, where its traffic is %s", m.Leftover, got)
	case m.Got.TakenBy != "":
		what = fmt.Sprintf("is %s by another program's %s", got, m.Got.TakenBy)
	case m.Reason == service.Unhooked:
		what = "has rules that traffic from " + m.Origin.String() + " does not reach"
	case m.Reason == service.MissingService && m.Got.Dispatched:
		what = "has rules that lead to no endpoint"
	case m.Reason == service.MissingService:
		what = "has no rules" + when("called for")
	case m.Reason == service.StaleService:
		what = "is still " + got + when("though deleted")
	case m.Reason == service.StaleEndpoint && !m.APIChanged.IsZero():
		what = "still sends to " + few(m.Unwanted(), shown) + when("removed")
	case m.Reason == service.StaleEndpoint:
		what = "sends to " + few(m.Unwanted(), shown) + ", which it should not use"
	case m.Reason == service.MissingEndpoint && known:
		what = "does not send to " + few(m.Missing(), shown) + when("added")
	case m.Reason == service.SourceRanges && m.Allowed:
		what = "drops sources that loadBalancerSourceRanges allows"
	case m.Reason == service.SourceRanges:
		what = "does not drop sources outside loadBalancerSourceRanges"
	case m.Reason == service.Affinity && m.WantAffinity:
		what = "does not keep clients on one endpoint as sessionAffinity asks"
	case m.Reason == service.Affinity:
		what = "keeps clients on one endpoint, though it has no sessionAffinity"
	case m.Got.Skewed:
		what = "has real servers that differ in weight or forwarding method"
	case known:
		what = fmt.Sprintf("is %s%s, but should be %s", got, from, fate(m.Want.Verdict, m.Want.Endpoints, shown))
	default:
		what = "is " + got + from
	}
	return fmt.Sprintf("%s (%v %s) %s", portName(m.Owner), m.Kind, frontendName(m.Frontend), what)
}
