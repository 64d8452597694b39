package collector

import "proxyhealth_exporter/internal/show/report"

type sources struct{ up, errors, duration metric }

func newSources(d *descs) *sources {
	return &sources{
		up:       d.gauge("source_up", "1 if the source's latest read worked.", "source"),
		errors:   d.counter("source_errors_total", "Reads of the source that failed, or had to start afresh.", "source"),
		duration: d.gauge("source_read_duration_seconds", "How long the source's latest complete read took.", "source"),
	}
}

func (c *sources) collect(out sink, r *report.Report) {
	for family, f := range families(r) {
		for _, s := range f.Sources {
			emit(out, c.up, one(s.Up()), family, string(s.Name))
			emit(out, c.errors, s.Errors, family, string(s.Name))
			emit(out, c.duration, s.Took.Seconds(), family, string(s.Name))
		}
	}
}
