package lab_test

import (
	"testing"

	"github.com/prometheus/common/model"

	"proxyhealth_exporter/internal/lab"
)

func TestAbsentSeriesIsNotZero(t *testing.T) {
	m := lab.Metrics{{Metric: model.Metric{model.MetricNameLabel: "errors", "source": "api"}}}
	if err := m.Want(0, "errors", "source", "api"); err != nil {
		t.Error(err)
	}
	if m.Want(0, "errors", "source", "ipvs") == nil || m.WantSome("errors") == nil {
		t.Error("an absent series passed for zero, or zero for more")
	}
	if lab.Run(func(t lab.TB) { m.Sum(t, "misspelt") }) == 0 {
		t.Error("an absent series has a sum")
	}
}
