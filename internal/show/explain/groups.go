package explain

import (
	"maps"
	"slices"
	"strings"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/verdict"
	"proxyhealth_exporter/internal/show/report"
)

// The page lists up to maxGroups causes for each family, and maxRows Services for each. A search finds the rest.
const maxGroups, maxRows = 20, 100

// group is a problem as the page shows it.
type group struct {
	// Tone is stale, blocked or, for what the verdict doesn't rest on, unknown.
	Tone string
	// Extent counts the Services, and Cause says what they share. Rule holds the words of a rule that is to blame.
	Extent, Cause, Rule string
	// Reasons name its runbooks.
	Reasons []string
	Rows    []serviceRow
	// Unlisted counts the Services beyond the limit.
	Unlisted int
}

// serviceRow is what a problem does to one Service.
type serviceRow struct {
	Text string
	// Others counts the Service's further frontends.
	Others int
}

// groupsOf leaves out the Services that don't match find, by name or by a wrong frontend's address.
func groupsOf(r *report.Report, f *report.Family, problems []*report.Problem, find string) (groups []group, unlisted int) {
	bare, find := withoutRuleText(r), strings.ToLower(find)
	for _, p := range problems {
		g := group{Tone: "stale", Extent: count(len(p.Services), "Service", "Services")}
		switch {
		case len(p.Blocks) > 0:
			g.addBlocks(p, find)
		case p.Counts:
			g.Extent += " wrong"
		case f.State() == verdict.Unknown:
			g.Tone, g.Extent = "unknown", g.Extent+" in doubt"
		default:
			g.Tone, g.Extent = "unused", g.Extent+" not yet overdue"
		}
		g.addMismatches(bare, p, find)
		switch {
		case len(g.Rows) == 0:
		case len(groups) == maxGroups:
			unlisted++
		default:
			g.Cause, g.Rule = causeText(bare, f, p), r.RuleText[p.Rule()]
			groups = append(groups, g)
		}
	}
	return groups, unlisted
}

func (g *group) addMismatches(r *report.Report, p *report.Problem, find string) {
	rowOf := map[service.Name]int{}
	for _, m := range p.Mismatches {
		if !slices.Contains(g.Reasons, string(m.Reason)) {
			g.Reasons = append(g.Reasons, string(m.Reason))
		}
		if find != "" && !strings.Contains(m.Service.String(), find) && !strings.Contains(m.Frontend.String(), find) {
			continue
		}
		if i, seen := rowOf[m.Service]; !seen {
			rowOf[m.Service] = len(rowOf)
			g.add(func() string { return symptom(r, m) })
		} else if i < maxRows {
			g.Rows[i].Others++
		}
	}
}

func (g *group) addBlocks(p *report.Problem, find string) {
	g.Tone, g.Extent, g.Reasons = "blocked", g.Extent+" blocked", []string{string(p.Blocks[0].Cause)}
	for _, name := range slices.SortedFunc(maps.Keys(p.Services), service.Name.Compare) {
		if !strings.Contains(name.String(), find) {
			continue
		}
		g.add(func() string {
			from := originsOf(p, func(b compare.Block) bool { return b.Services[name] })
			return portName(service.Owner{Service: name}) + " is blocked from " + from
		})
	}
}

// add words a row only if there is room for it.
func (g *group) add(text func() string) {
	if len(g.Rows) == maxRows {
		g.Unlisted++
	} else {
		g.Rows = append(g.Rows, serviceRow{Text: text()})
	}
}
