package explain

import (
	"cmp"
	"slices"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/verdict"
	"proxyhealth_exporter/internal/show/report"
	"proxyhealth_exporter/internal/show/terminal"
)

// serviceStatus returns what a report says of one Service. It is small and quick to make, since a whole fleet is asked.
func serviceStatus(r *report.Report, name service.Name) terminal.ServiceStatus {
	spec := r.Objects.ObjectsOf(name).Service
	out := terminal.ServiceStatus{Service: name.String(), Known: spec != nil, Findings: []terminal.ServiceFinding{}}
	for i := range r.Families {
		f, listed := &r.Families[i], map[terminal.FindingKind]int{}
		add := func(kind terminal.FindingKind, description string) {
			if listed[kind]++; listed[kind] <= textLimit {
				out.Findings = append(out.Findings, terminal.ServiceFinding{Family: f.IPFamily.String(), Kind: kind, Description: description})
			}
		}
		addFindings(r, f, name, add)
		switch {
		case spec != nil && !spec.ClusterIPs[f.IPFamily].IsValid():
		case f.State() == verdict.Unknown:
			add(terminal.KindUnknown, Message(r, f))
		case !slices.Contains(f.Evidence, verdict.FromAPI):
			add(terminal.KindUnknown, "the exporter has no view of the API")
		case slices.Contains(r.Ignored, name):
			add(terminal.KindUnknown, "it is not judged, because of --health.ignore-service")
		case spec != nil && !f.Traffic.Counted:
			add(terminal.KindWarning, "recent connections are not counted on this node")
		}
	}
	slices.SortStableFunc(out.Findings, func(a, b terminal.ServiceFinding) int {
		return cmp.Compare(a.Kind.Rank(), b.Kind.Rank())
	})
	return out
}

func addFindings(r *report.Report, f *report.Family, name service.Name, add func(terminal.FindingKind, string)) {
	for _, m := range f.Mismatches {
		// In any other state the exporter does not stand behind them.
		if m.Service == name && f.State() == verdict.Stale && m.Overdue(f.AsOf, r.StaleAfter) {
			add(terminal.KindWrong, describe(r, m))
		}
	}
	for _, b := range f.Blocks {
		if b.Services[name] {
			add(terminal.KindBlocked, "connections from "+b.Origin.String()+" are blocked: "+whyBlocked(r, b))
		}
	}
	for _, e := range f.Traffic.Endpoints {
		if e.Service == name && e.Unanswered > 0 {
			add(terminal.KindUnanswered, newUnanswered(e).Description)
		}
	}
	for _, u := range f.Unreachable {
		if u.Service == name {
			add(terminal.KindWarning, "the endpoint "+u.Endpoint.String()+" "+whyUnreachable(u.Why))
		}
	}
	for _, p := range f.Traffic.Pinned {
		if p.Service == name {
			add(terminal.KindWarning, pinnedText(p))
		}
	}
}
