package kubeproxy

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"proxyhealth_exporter/internal/judge/service"
)

const (
	metricPrefix = "kubeproxy_"
	rulesPrefix  = metricPrefix + "sync_proxy_rules_"

	anyDuration     = rulesPrefix + "duration_seconds"
	fullDuration    = metricPrefix + "sync_full_proxy_rules_duration_seconds"
	partialDuration = metricPrefix + "sync_partial_proxy_rules_duration_seconds"
	lastQueued      = rulesPrefix + "last_queued_timestamp_seconds"
	lastSynced      = rulesPrefix + "last_timestamp_seconds"
	restoreFailures = rulesPrefix + "iptables_restore_failures_total"
	partialFailures = rulesPrefix + "iptables_partial_restore_failures_total"
	nftFailures     = rulesPrefix + "nftables_sync_failures_total"
	cleanupFailures = rulesPrefix + "nftables_cleanup_failures_total"
	buildInfo       = "kubernetes_build_info"
	featureEnabled  = "kubernetes_feature_enabled"
	startTime       = "process_start_time_seconds"
)

const (
	// maxBody leaves room for k3s, which serves every component's metrics here.
	maxBody = 32 << 20
	// maxKept bounds the lines that are parsed. kube-proxy has about 40 KiB of them.
	maxKept = 256 << 10
	maxLine = 16 << 10
)

var errTooLarge = errors.New("the answer is too large")

// scrape is the metrics that matter here.
type scrape struct {
	metrics map[string]*dto.MetricFamily
	size    int // of the whole body
}

// parseScrape streams the body, and parses only the lines it needs.
func parseScrape(body io.Reader) (scrape, error) {
	var (
		s          scrape
		kept       bytes.Buffer
		isProxy    bool
		inLongLine bool
	)
	r := bufio.NewReaderSize(body, maxLine)
	for {
		line, err := r.ReadSlice('\n')
		s.size += len(line)
		if s.size > maxBody || kept.Len() > maxKept {
			return scrape{}, errTooLarge
		}
		tooLong := errors.Is(err, bufio.ErrBufferFull)
		if !tooLong && !inLongLine {
			isProxy = isProxy || bytes.HasPrefix(line, []byte(metricPrefix))
			if wanted(line) {
				kept.Write(line)
			}
		}
		inLongLine = tooLong
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil && !tooLong {
			return scrape{}, err
		}
	}
	if !isProxy {
		return scrape{}, errors.New("the answer has none of kube-proxy's metrics")
	}
	parser := expfmt.NewTextParser(model.UTF8Validation)
	var err error
	if s.metrics, err = parser.TextToMetricFamilies(&kept); err != nil {
		return scrape{}, fmt.Errorf("the answer is malformed: %.200s", err.Error())
	}
	return s, nil
}

func wanted(line []byte) bool {
	line = bytes.TrimPrefix(line, []byte("# TYPE "))
	for _, name := range [...]string{
		anyDuration, fullDuration, partialDuration, lastQueued, lastSynced,
		restoreFailures, partialFailures, nftFailures, cleanupFailures, buildInfo, featureEnabled, startTime,
	} {
		if len(line) > len(name) && string(line[:len(name)]) == name {
			return true
		}
	}
	return false
}

// find returns a metric's series for a value of ip_family, or nil. The empty
// value matches a series without that label.
func (s scrape) find(name, family string) *dto.Metric {
	for _, m := range s.metrics[name].GetMetric() {
		if label(m, "ip_family") == family {
			return m
		}
	}
	return nil
}

// value returns a counter or a gauge, or zero if it is missing or makes no sense.
func (s scrape) value(name, family string) float64 {
	m := s.find(name, family)
	v := m.GetCounter().GetValue() + m.GetGauge().GetValue() + m.GetUntyped().GetValue()
	if v >= 0 && v < 1<<53 {
		return v
	}
	return 0
}

func (s scrape) version() service.Version {
	var v service.Version
	if _, err := fmt.Sscanf(label(s.find(buildInfo, ""), "git_version"), "v1.%d.%d", &v.Minor, &v.Patch); err == nil {
		return v
	}
	// Some builds stamp only the minor, which may end in "+".
	v = service.Version{}
	_, _ = fmt.Sscanf(label(s.find(buildInfo, ""), "minor"), "%d", &v.Minor)
	return v
}

// gates returns the feature gates that are in effect, which kube-proxy reports from 1.26.
func (s scrape) gates() map[string]bool {
	gates := map[string]bool{}
	for _, m := range s.metrics[featureEnabled].GetMetric() {
		gates[label(m, "name")] = m.GetGauge().GetValue()+m.GetUntyped().GetValue() == 1
	}
	return gates
}

func label(m *dto.Metric, name string) string {
	for _, l := range m.GetLabel() {
		if l.GetName() == name {
			return l.GetValue()
		}
	}
	return ""
}
