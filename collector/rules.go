package collector

import (
	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/show/report"
)

type rules struct {
	backend, generations, changed, rules, chains, written metric
}

func newRules(d *descs) *rules {
	return &rules{
		backend:     d.gauge("backend_info", "1 for the backend that holds kube-proxy's rules.", "backend"),
		generations: d.counter("rule_generations_total", "Times that the Service rules changed in effect."),
		changed:     d.gauge("last_rule_change_timestamp_seconds", "When the Service rules last changed in effect, or were first read."),
		rules:       d.gauge("rules", "Rules in kube-proxy's own chains, as last read in the background.", "backend", "table"),
		chains:      d.gauge("chains", "Chains of kube-proxy's own, as last read in the background.", "backend", "table"),
		written:     d.counter("rules_written_total", "Rules written to kube-proxy's own chains.", "backend", "table"),
	}
}

func (c *rules) collect(out sink, r *report.Report) {
	for family, f := range families(r) {
		emit(out, c.backend, 1, family, string(f.Backend))
		emit(out, c.generations, f.Generation, family)
		emit(out, c.changed, timestamp(f.RulesChanged), family)
		for _, t := range f.Tables {
			backend := string(dataplane.BackendOf(t.ID))
			emit(out, c.rules, t.Rules, family, backend, t.ID.Name)
			emit(out, c.chains, t.Chains, family, backend, t.ID.Name)
			emit(out, c.written, t.Written, family, backend, t.ID.Name)
		}
	}
}
