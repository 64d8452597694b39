package terminal

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"proxyhealth_exporter/internal/show/shell"
)

// Status adds a line for each family, the worst first, then what to do, and then the details.
func (p *Printer) Status(s *Status) {
	prefix := ""
	if s.Node != "" {
		prefix = s.Node + ": "
	}
	for _, name := range s.WorstFirst() {
		f := s.Families[name]
		p.Line("%s%s [%s, %s, %s]", prefix, f.Summary, Condition(f.State, len(f.Blocks) > 0), f.Backend, f.counts())
	}
	if s.KubeProxy != nil {
		p.Line("%s", s.KubeProxy.Opinion())
	}
	for _, advice := range s.Advice() {
		p.Line("%s", advice)
	}
	for _, command := range s.Commands() {
		p.Line("  %s", command)
	}
	for _, name := range s.WorstFirst() {
		var details Printer
		if details.details(s.Families[name]); details.Len() > 0 {
			p.Line("")
			p.Line("%s:", name)
			p.Write(details.Bytes())
		}
	}
	p.Notes(s.Notes)
}

func (p *Printer) details(f Family) {
	state := f.stateRank()
	if (state == stale || state == unknown) && !strings.Contains(f.Summary, f.Message) {
		p.Line("  %s", Sentence(f.Message))
	}
	if state == unknown && f.Detail != "" {
		p.Line("  %s", f.Detail)
	}
	// In any other state the exporter does not stand behind them.
	if state == stale {
		if more := p.findings(f.Mismatches) + f.Unlisted; more > 0 {
			p.Line("  - and %d more; --output=json lists them all", more)
		}
	}
	if more := p.findings(f.Blocks); more > 0 {
		p.Line("  - and %s; --output=json lists them all", Count(more, "more block", "more blocks"))
	}
	for _, w := range f.Warnings {
		p.Line("  Warning: %s [%s]", w.Description, w.Reason)
		for _, command := range shell.Script(w.Remedy) {
			p.Line("    %s", command)
		}
	}
	p.some("Silent peer", f.SilentPeers)
	p.some("Unanswered", f.Unanswered)
}

// some adds the first few findings of a kind that has no reason or cause.
func (p *Printer) some(kind string, all []Finding) {
	const shown = 5
	for _, f := range all[:min(len(all), shown)] {
		p.Line("  %s: %s", kind, f.Description)
	}
	if len(all) > shown {
		p.Line("  %s: and more; --output=json lists them", kind)
	}
}

func (f Family) counts() string {
	if slices.Contains(f.Evidence, "api") {
		return fmt.Sprintf("%d of %d service ports, %d of %d endpoints",
			f.PortsProgrammed, f.PortsExpected, f.EndpointsProgrammed, f.EndpointsExpected)
	}
	return Count(f.PortsProgrammed, "service port", "service ports") + ", " +
		Count(f.EndpointsProgrammed, "endpoint", "endpoints")
}

// findings adds the first few, and returns how many it left out.
func (p *Printer) findings(all []Finding) (more int) {
	for _, f := range all[:min(len(all), MaxListed)] {
		p.Line("  - %s [%s%s]", f.Description, f.Reason, f.Cause)
	}
	return max(len(all)-MaxListed, 0)
}

// History adds the latest changes, which only an exporter that has been running knows.
func (p *Printer) History(s *Status) {
	addLatest(p, "Changes to the rules", s.Changes, func(c Change) string {
		return event(c.Time, c.Family, c.Description)
	})
	addLatest(p, "Changes of state", s.Transitions, func(t Transition) string {
		return event(t.Time, t.Family, fmt.Sprintf("%s to %s: %s", t.Before(), t.After(), t.Message))
	})
}

func event(at time.Time, family, text string) string {
	return fmt.Sprintf("%s  %s  %s", at.UTC().Format(time.RFC3339), family, text)
}

func addLatest[T any](p *Printer, title string, all []T, line func(T) string) {
	if len(all) == 0 {
		return
	}
	p.Line("")
	p.Line("%s, newest first:", title)
	for _, e := range all[:min(len(all), MaxListed)] {
		p.Line("  %s", line(e))
	}
}
