package report

import (
	"fmt"
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/traffic"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/read/kernel/conntrack"
	"proxyhealth_exporter/internal/read/source"
)

// Question returns what a pass over conntrack is to be judged by, or nil until the API's objects are known.
func (r *Report) Question() *traffic.Question {
	if !slices.ContainsFunc(r.Families[:], func(f Family) bool { return !f.Queued.IsZero() }) {
		return nil
	}
	var stale inet.PerFamily[func(to, server netip.AddrPort) (service.Name, bool)]
	for f := range stale {
		stale[f] = r.Families[f].UDP.Judge(r.At, r.StaleAfter)
	}
	return &traffic.Question{
		Objects: r.Objects, Ignored: r.Ignored,
		Stale: func(to, server netip.AddrPort) (service.Name, bool) {
			return stale[inet.FamilyOf(to.Addr())](to, server)
		},
	}
}

// AddConntrack adds a pass over the conntrack table. The report must not be published yet.
func (r *Report) AddConntrack(reading conntrack.Reading) {
	if r.AddSource(source.Conntrack, reading.Status); !reading.Status.Up() {
		return
	}
	for f := range r.Families {
		r.Families[f].Conntrack, r.Families[f].Traffic = &reading.Entries[f], reading.Traffic[f]
	}
	if reading.Undated != nil {
		r.Notes = append(r.Notes, fmt.Sprintf("recent connections are not counted: %v", reading.Undated))
	}
}
