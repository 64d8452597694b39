package kubeproxy

import (
	"cmp"
	"math"
	"slices"
	"time"

	dto "github.com/prometheus/client_model/go"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/read/source"
)

// Reading is what kube-proxy last said of itself. While it is unreachable only
// Status and Proxy are set.
type Reading struct {
	Status source.Status
	// Proxy is the last known.
	Proxy service.Proxy
	// Families is nil for a family that no series is labelled with, as before 1.33.
	Families  inet.PerFamily[*Signals]
	Durations []SyncDuration
	Failures  []SyncFailures
	// Healthy is the verdict of kube-proxy's health port, or nil if that is unknown.
	Healthy *bool
}

// Signals is one family's sync loop. The times are on the wall clock, and zero for never.
type Signals struct {
	LastQueued, LastSynced time.Time
	// Failures counts failed syncs, without failed cleanups.
	Failures float64
}

// Writes is whether kube-proxy can write a family's rules. A worse answer is higher.
type Writes uint8

// The answers.
const (
	// WritesWork is also the answer while kube-proxy can't be reached.
	WritesWork Writes = iota
	WritesMayFail
	WritesFail
)

// Writes tells from this one reading whether a family's last sync failed, so that every reader of it agrees.
func (r Reading) Writes(f inet.Family) Writes {
	if s := r.Families[f]; s != nil {
		// Only a sync that succeeds moves LastSynced.
		if s.Failures > 0 && s.LastQueued.After(s.LastSynced) {
			return WritesFail
		}
		return WritesWork
	}
	// Before 1.33 both families share the timestamps and the counter, which may have risen long ago.
	switch {
	case r.MergedFailures() == 0:
		return WritesWork
	case r.Healthy != nil && !*r.Healthy:
		return WritesFail
	}
	return WritesMayFail
}

// MergedFailures counts the failed syncs for which kube-proxy names no family.
func (r Reading) MergedFailures() (n float64) {
	for _, c := range r.Failures {
		if c.Family == UnknownFamily && c.Kind != KindCleanup {
			n += c.Value
		}
	}
	return n
}

// Kind is a value of the kind label. One metric's kinds never overlap.
type Kind string

// The kinds. KindAny is for syncs that kube-proxy does not split.
const (
	KindFull    Kind = "full"
	KindPartial Kind = "partial"
	KindCleanup Kind = "cleanup"
	KindAny     Kind = "any"
)

// UnknownFamily labels series in which kube-proxy has merged the families.
const UnknownFamily = "unknown"

// SyncDuration is a histogram of sync times in seconds.
type SyncDuration struct {
	Family string // "IPv4", "IPv6" or UnknownFamily
	Kind   Kind
	Count  uint64
	Sum    float64
	// Buckets holds cumulative counts by upper bound.
	Buckets map[float64]uint64
}

// SyncFailures is a count of failures.
type SyncFailures struct {
	Family string // "IPv4", "IPv6" or UnknownFamily
	Kind   Kind
	Value  float64
}

// relayedBounds are the ones kept of kube-proxy's fifteen.
func relayedBounds() []float64 { return []float64{0.016, 0.064, 0.256, 1.024, 4.096, 8.192, 16.384} }

// reading returns the part of a Reading that comes from the metrics.
func (s scrape) reading(mode service.Mode) Reading {
	var r Reading
	add := func(family string) {
		r.Durations = append(r.Durations, s.durations(family, mode)...)
		r.Failures = append(r.Failures, s.failures(family, mode)...)
	}
	if s.has("") {
		add("")
		return r
	}
	for _, f := range inet.Families() {
		if family := f.String(); s.has(family) {
			add(family)
			r.Families[f] = &Signals{
				LastQueued: timestamp(s.value(lastQueued, family)),
				LastSynced: timestamp(s.value(lastSynced, family)),
				Failures:   s.value(restoreFailures, family) + s.value(nftFailures, family),
			}
		}
	}
	return r
}

func (s scrape) has(family string) bool {
	return cmp.Or(s.find(anyDuration, family), s.find(lastQueued, family), s.find(lastSynced, family)) != nil
}

func (s scrape) durations(family string, mode service.Mode) []SyncDuration {
	all := s.find(anyDuration, family).GetHistogram()
	full, partial := s.find(fullDuration, family).GetHistogram(), s.find(partialDuration, family).GetHistogram()
	// Some versions register the split histograms in modes that never feed
	// them, so once there has been a sync the samples decide.
	split := full.GetSampleCount()+partial.GetSampleCount() > 0
	if !split && all.GetSampleCount() == 0 {
		split = mode == service.ModeIPTables && (family != "" || full != nil) ||
			mode == service.ModeNFTables && family != ""
	}
	if split {
		return []SyncDuration{relay(family, KindFull, full), relay(family, KindPartial, partial)}
	}
	return []SyncDuration{relay(family, KindAny, all)}
}

// relay keeps a few of a histogram's buckets. A nil histogram gives zeros.
func relay(family string, kind Kind, h *dto.Histogram) SyncDuration {
	d := SyncDuration{
		Family: cmp.Or(family, UnknownFamily), Kind: kind,
		Count: h.GetSampleCount(), Sum: h.GetSampleSum(), Buckets: map[float64]uint64{},
	}
	for _, bound := range relayedBounds() {
		i := slices.IndexFunc(h.GetBucket(),
			func(b *dto.Bucket) bool { return math.Abs(b.GetUpperBound()-bound) < 1e-9 })
		switch {
		case i >= 0:
			d.Buckets[bound] = h.GetBucket()[i].GetCumulativeCount()
		case d.Count == 0:
			d.Buckets[bound] = 0
		}
	}
	return d
}

func (s scrape) failures(family string, mode service.Mode) []SyncFailures {
	series := func(kind Kind, v float64) SyncFailures { return SyncFailures{cmp.Or(family, UnknownFamily), kind, v} }
	// With ip_family came counters that have no series until the first failure.
	counts := func(name string, in service.Mode) bool {
		if s.find(name, family) != nil {
			return mode == in || mode == ""
		}
		return mode == in && family != ""
	}
	restores := s.value(restoreFailures, family)
	switch {
	case counts(nftFailures, service.ModeNFTables):
		return []SyncFailures{series(KindAny, s.value(nftFailures, family)),
			series(KindCleanup, s.value(cleanupFailures, family))}
	case counts(partialFailures, service.ModeIPTables):
		// A failed partial restore is counted in both of kube-proxy's counters.
		partial := s.value(partialFailures, family)
		return []SyncFailures{series(KindFull, max(restores-partial, 0)), series(KindPartial, partial)}
	}
	return []SyncFailures{series(KindAny, restores)}
}

// holdFailures keeps counters from falling. A scrape that lands between
// kube-proxy's two increments makes their difference one too high for a
// moment, and Prometheus would take the correction for a reset.
func holdFailures(now, before []SyncFailures) {
	for i, n := range now {
		for _, b := range before {
			if b.Family == n.Family && b.Kind == KindFull && n.Kind == KindFull && b.Value == n.Value+1 {
				now[i].Value = b.Value
			}
		}
	}
}

func timestamp(seconds float64) time.Time {
	if seconds == 0 {
		return time.Time{}
	}
	whole, fraction := math.Modf(seconds)
	return time.Unix(int64(whole), int64(fraction*1e9))
}
