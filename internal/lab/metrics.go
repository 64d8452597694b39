package lab

import (
	"bytes"
	"fmt"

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

// Sum adds up what [Metrics.Select] returns. It fails if that is nothing, since
// a series that is absent or misspelt must not pass for zero.
func (m Metrics) Sum(t TB, name string, labels ...string) float64 {
	t.Helper()
	sum, err := m.sum(name, labels)
	must(t, err)
	return sum
}

// Want returns an error unless the selected series exist and add up to want.
func (m Metrics) Want(want float64, name string, labels ...string) error {
	sum, err := m.sum(name, labels)
	if err == nil && sum != want {
		return fmt.Errorf("want %s%q to add up to %v, got:\n%v", name, labels, want, m.Select(name, labels...))
	}
	return err
}

// WantSome returns an error unless the selected series add up to more than zero.
func (m Metrics) WantSome(name string, labels ...string) error {
	sum, err := m.sum(name, labels)
	if err == nil && sum <= 0 {
		return fmt.Errorf("want %s%q above zero, among:\n%v", name, labels, m.Select(name))
	}
	return err
}

func (m Metrics) sum(name string, labels []string) (sum float64, err error) {
	selected := m.Select(name, labels...)
	if len(selected) == 0 {
		return 0, fmt.Errorf("no series matches %s%q, among:\n%v", name, labels, m.Select(name))
	}
	for _, s := range selected {
		sum += float64(s.Value)
	}
	return sum, nil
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
