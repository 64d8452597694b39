package verdict

import (
	"slices"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
)

// decideSaved judges files. They may show only part of a node, and what they leave out is not held against it.
func decideSaved(f facts, mismatches []*compare.Mismatch) Verdict {
	switch {
	case f.Saved.Partial[f.family] != "":
		return because(RulesPartlySaved)
	case !f.Saved.Given[f.family] && (f.Used || f.view() == compare.NoAPI || !f.Saved.Given[f.family.Other()]):
		return because(RulesNotSaved)
	case !f.Saved.Given[f.family]:
		return because(NoServices)
	}

	wrong, whyUnknown := slices.Clone(mismatches), NoneOverdue
	leaveOut := func(why Ground, test func(*compare.Mismatch) bool) {
		if slices.ContainsFunc(wrong, test) {
			wrong, whyUnknown = slices.DeleteFunc(wrong, test), why
		}
	}
	if f.Saved.PartialObjects {
		leaveOut(ObjectsPartlySaved, func(m *compare.Mismatch) bool { return m.Reason == service.StaleService })
	}
	if lacksFilterTable(f) {
		// Rejects and drops are in that table, so without it a packet that nat leaves alone can't be followed.
		leaveOut(FilterNotSaved, func(m *compare.Mismatch) bool {
			return m.Got.Verdicts == service.Pass && (m.Want.Verdict != service.Forward || m.Reason == service.SourceRanges)
		})
	}
	switch {
	case len(wrong) > 0 || f.Fault != nil:
		return stale(wrong, f.Fault)
	case whyUnknown != NoneOverdue:
		return because(whyUnknown)
	case f.Obstacle != nil:
		return because(Untraceable)
	case f.Used:
		return because(NoneOverdue)
	case f.view() == compare.NoAPI && f.Backend == dataplane.BackendNone:
		return because(NoRulesOrUnused)
	}
	return because(NoServices)
}

// lacksFilterTable is false for a snapshot of a whole node, where a table that is absent really is.
func lacksFilterTable(f facts) bool {
	return f.Host == nil && f.Backend.IPTables() && f.Table(f.Backend.Tables(f.family)[1]) == nil
}
