package collector

import (
	"github.com/prometheus/client_golang/prometheus"

	"proxyhealth_exporter/internal/show/report"
)

type kubeProxy struct{ durations, failures metric }

func newKubeProxy(d *descs) *kubeProxy {
	return &kubeProxy{
		durations: d.add(prometheus.UntypedValue, "kube_proxy_sync_duration_seconds", "Duration of kube-proxy's syncs, relayed from kube-proxy.", familyLabel, "kind"),
		failures:  d.counter("kube_proxy_sync_failures_total", "Failures of kube-proxy's syncs, relayed from kube-proxy.", "kind"),
	}
}

func (c *kubeProxy) collect(out sink, r *report.Report) {
	for _, h := range r.KubeProxy.Durations {
		out <- prometheus.MustNewConstHistogram(c.durations.desc, h.Count, h.Sum, h.Buckets, h.Family, string(h.Kind))
	}
	for _, f := range r.KubeProxy.Failures {
		emit(out, c.failures, f.Value, f.Family, string(f.Kind))
	}
}
