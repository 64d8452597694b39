package collector

import (
	"github.com/prometheus/client_golang/prometheus"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/verdict"
	"proxyhealth_exporter/internal/show/report"
)

// maxNamed bounds the series that carry Service names, for each family.
const maxNamed = 5

type health struct {
	state, lag, mismatches, overdue, info, drift, warnings, staleAfter metric
	down, blocked                                                      metric
	nameServices                                                       bool
}

func newHealth(d *descs, nameServices bool) *health {
	return &health{
		nameServices: nameServices,
		state:        d.gauge("family_state", "1 for the family's current state, 0 for the others.", "state"),
		down:         d.gauge("family_down", "1 while the family is stale as a whole: its rules are gone or unhooked, or serve none of its ports."),
		blocked:      d.gauge("blocked_frontends", "Frontends whose rules are right, but whose connections something else on the node stops.", "cause"),
		lag:          d.gauge("lag_seconds", "Age of the oldest mismatch, or 0."),
		mismatches:   d.gauge("mismatches", "Frontends whose rules differ from what the API calls for, of any age.", "reason"),
		overdue:      d.gauge("mismatches_overdue", "Mismatches older than the stale-after limit.", "reason"),
		info:         d.gauge("mismatch_info", "1 for each of the five oldest overdue Services and reasons.", "reason", "service_namespace", "service_name"),
		drift:        d.counter("drift_events_total", "Times that correct rules went wrong with no API change."),
		warnings:     d.gauge("warnings", "Things that a condition which never fails health applies to.", "reason"),
		staleAfter:   d.add(prometheus.GaugeValue, "stale_after_seconds", "Age at which a mismatch makes its family stale."),
	}
}

func (h *health) collect(out sink, r *report.Report) {
	emit(out, h.staleAfter, r.StaleAfter.Seconds())
	for family, f := range families(r) {
		for _, s := range verdict.States() {
			emit(out, h.state, one(f.State() == s), family, string(s))
		}
		emit(out, h.lag, f.Lag.Seconds(), family)
		emit(out, h.drift, f.DriftEvents, family)
		for _, w := range report.Warnings() {
			emit(out, h.warnings, f.Warning(w), family, string(w))
		}
		emit(out, h.down, one(f.Down()), family)
		for _, cause := range service.Causes() {
			emit(out, h.blocked, f.BlockedFrontends[cause], family, string(cause))
		}
		byReason(out, h.mismatches, family, f.Mismatches)
		byReason(out, h.overdue, family, f.Overdue)
		// In any other state the exporter does not stand behind them.
		if h.nameServices && f.State() == verdict.Stale {
			h.name(out, family, f.Overdue)
		}
	}
}

func byReason(out sink, m metric, family string, mismatches []*compare.Mismatch) {
	counts := map[service.Reason]int{}
	for _, mismatch := range mismatches {
		counts[mismatch.Reason]++
	}
	for _, reason := range service.Reasons() {
		emit(out, m, counts[reason], family, string(reason))
	}
}

func (h *health) name(out sink, family string, overdue []*compare.Mismatch) {
	type series struct {
		service.Name
		service.Reason
	}
	seen := map[series]bool{}
	for _, m := range overdue {
		if s := (series{m.Service, m.Reason}); !seen[s] {
			emit(out, h.info, 1, family, string(m.Reason), m.Service.Namespace, m.Service.Name)
			if seen[s] = true; len(seen) == maxNamed {
				return
			}
		}
	}
}
