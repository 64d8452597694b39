// Package explain puts a report, or a trace, into words: as the page /status, as text and as JSON.
//
// The packages that decide hold no wording, and this one decides nothing. Each format is made from one document, so
// they say the same. [Message] is the one sentence that is open to the network, in /healthz, so it names no Service;
// [Detail] may.
//
// Names and comments come from the cluster and the kernel, and are never trusted. Each format escapes them.
package explain

import (
	"fmt"
	"net/netip"
	"strings"
	"time"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/show/terminal"
)

func count(n int, one, many string) string { return terminal.Count(n, one, many) }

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

// joinFirst joins up to shown names, and counts the rest, as in "a, b and 3 more".
func joinFirst(names []string, shown int) string {
	if more := len(names) - shown; more > 0 {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:shown], ", "), more)
	}
	return joinAnd(names)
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
