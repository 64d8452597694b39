// Package collector turns the probe's latest report into metrics.
//
// A scrape reads that report and never the kernel, so it costs the same at any size. Each file holds one subject's
// descriptors, and makes constant metrics from the report. docs/metrics.md lists them all.
package collector

import (
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/show/report"
)

const (
	namespace   = "proxyhealth"
	familyLabel = "ip_family"
)

// subject is the collector for one subject.
type subject interface {
	collect(out sink, r *report.Report)
}

// Collector is every metric of the exporter's own. Its subjects share one
// report in each scrape, so that they agree with each other.
type Collector struct {
	report   func() *report.Report
	subjects []subject
	descs    descs
	latency  *prometheus.HistogramVec
	healthz  *prometheus.CounterVec
}

// New returns a Collector of the reports that latest gives. With
// nameServices, overdue mismatches are also exported by Service name.
func New(latest func() *report.Report, nameServices bool) *Collector {
	c := &Collector{
		report: latest,
		latency: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Namespace: namespace, Name: "network_programming_duration_seconds",
			Help:    "Time from an EndpointSlice's trigger-time annotation until the kernel was seen to hold the change.",
			Buckets: []float64{0.5, 1, 2, 5, 10, 30, 60, 120, 300},

			NativeHistogramBucketFactor: 1.1, NativeHistogramMaxBucketNumber: 100, NativeHistogramMinResetDuration: time.Hour,
		}, []string{familyLabel}),
		healthz: prometheus.NewCounterVec(prometheus.CounterOpts{
			Namespace: namespace, Name: "healthz_requests_total", Help: "Answers to /healthz, by status code.",
		}, []string{"code"}),
	}
	for _, f := range inet.Families() {
		c.latency.WithLabelValues(f.String())
	}
	c.healthz.WithLabelValues("200")
	c.healthz.WithLabelValues("503")
	d := &c.descs
	c.subjects = []subject{
		newHealth(d, nameServices), newRules(d), newServices(d), newNFAcct(d), newConntrack(d), newKubeProxy(d), newSources(d),
	}
	return c
}

// ObserveProgramming records how long one endpoint change took to reach the kernel.
func (c *Collector) ObserveProgramming(f inet.Family, took time.Duration) {
	c.latency.WithLabelValues(f.String()).Observe(took.Seconds())
}

// CountHealthz wraps the /healthz handler, to count its answers.
func (c *Collector) CountHealthz(next http.Handler) http.Handler {
	return promhttp.InstrumentHandlerCounter(c.healthz, next)
}

// Describe implements [prometheus.Collector].
func (c *Collector) Describe(ch chan<- *prometheus.Desc) {
	for _, d := range c.descs {
		ch <- d
	}
	c.latency.Describe(ch)
	c.healthz.Describe(ch)
}

// Collect implements [prometheus.Collector].
func (c *Collector) Collect(ch chan<- prometheus.Metric) {
	r := c.report()
	for _, s := range c.subjects {
		s.collect(ch, r)
	}
	c.latency.Collect(ch)
	c.healthz.Collect(ch)
}

type descs []*prometheus.Desc

// metric is a metric's description and type.
type metric struct {
	desc *prometheus.Desc
	kind prometheus.ValueType
}

func (d *descs) add(kind prometheus.ValueType, name, help string, labels ...string) metric {
	desc := prometheus.NewDesc(namespace+"_"+name, help, labels, nil)
	*d = append(*d, desc)
	return metric{desc, kind}
}

// gauge and counter describe metrics whose first label is the family.
func (d *descs) gauge(name, help string, labels ...string) metric {
	return d.add(prometheus.GaugeValue, name, help, append([]string{familyLabel}, labels...)...)
}

func (d *descs) counter(name, help string, labels ...string) metric {
	return d.add(prometheus.CounterValue, name, help, append([]string{familyLabel}, labels...)...)
}

type sink chan<- prometheus.Metric

func emit[V int | uint64 | float64](out sink, m metric, value V, labels ...string) {
	out <- prometheus.MustNewConstMetric(m.desc, m.kind, float64(value), labels...)
}

// families yields each family's label value and report.
func families(r *report.Report) func(yield func(string, *report.Family) bool) {
	return func(yield func(string, *report.Family) bool) {
		for _, f := range inet.Families() {
			if !yield(f.String(), &r.Families[f]) {
				return
			}
		}
	}
}

func one(is bool) int {
	if is {
		return 1
	}
	return 0
}

// timestamp gives 0 for the zero time.
func timestamp(t time.Time) float64 {
	if t.IsZero() {
		return 0
	}
	return float64(t.UnixMicro()) / 1e6
}
