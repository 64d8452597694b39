package lab

import (
	"bytes"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
)

// Metrics is one scrape, with histograms split into their _bucket, _sum and _count series.
type Metrics model.Vector

// Scrape fetches and parses a page of metrics.
func (n *Namespace) Scrape(t TB, url string) Metrics {
	t.Helper()
	code, body, err := n.Get(url)
	must(t, err)
	must(t, wantOK(url, code, body))
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(bytes.NewReader(body))
	must(t, err)
	var m Metrics
	for _, family := range families {
		samples, err := expfmt.ExtractSamples(&expfmt.DecodeOptions{}, family)
		must(t, err)
		m = append(m, samples...)
	}
	return m
}

// Select returns the series with a name and labels, given as name, value, name, value.
func (m Metrics) Select(name string, labels ...string) Metrics {
	var selected Metrics
	for _, s := range m {
		match := string(s.Metric[model.MetricNameLabel]) == name
		for i := 0; match && i < len(labels); i += 2 {
			match = string(s.Metric[model.LabelName(labels[i])]) == labels[i+1]
		}
		if match {
			selected = append(selected, s)
		}
	}
	return selected
}

// Sum adds up what [Metrics.Select] returns, which may be nothing.
func (m Metrics) Sum(name string, labels ...string) float64 {
	var sum float64
	for _, s := range m.Select(name, labels...) {
		sum += float64(s.Value)
	}
	return sum
}

// Value returns the value of a series, and fails unless exactly one matches.
func (m Metrics) Value(t TB, name string, labels ...string) float64 {
	t.Helper()
	selected := m.Select(name, labels...)
	if len(selected) != 1 {
		t.Fatalf("%d series match %s%q, want one of:\n%v", len(selected), name, labels, m.Select(name))
	}
	return float64(selected[0].Value)
}

func (m Metrics) String() string { return model.Vector(m).String() }
