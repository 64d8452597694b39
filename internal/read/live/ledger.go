package live

import (
	"slices"
	"time"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/node/snapshot"
	"proxyhealth_exporter/internal/read/kernel/nfacct"
	"proxyhealth_exporter/internal/read/kubeproxy"
	"proxyhealth_exporter/internal/read/source"
	"proxyhealth_exporter/internal/show/report"
)

const (
	ledgerEvery = time.Second
	// Asking a kernel that lacks nfacct makes it run modprobe, so ask rarely.
	ledgerAbsentEvery = 10 * time.Minute
	maxReadings       = 64
)

// ledger splits kube-proxy's nfacct objects by family. The zero value is ready to use.
//
// The readers say what each family's rules have counted. The rest of the object
// goes to "unknown", but only from a reading that every reader has since passed:
// no family can then claim any of it, so no series ever falls.
type ledger struct {
	status source.Status
	next   time.Time
	totals map[string]*total
	// unsettled holds readings of the shared object, oldest first.
	unsettled []reading
	unknown   ruleset.Count
}

// total is an object's count, carried across any reset.
type total struct {
	sum, last ruleset.Count
	exists    bool
}

type reading struct {
	at time.Time
	ruleset.Count
}

// NFAcct reads kube-proxy's nfacct objects if it is time to, and returns each family's share. It is for one goroutine.
func (n *Node) NFAcct(s *snapshot.Snapshot) ([]report.Accounted, source.Status) {
	l, now := &n.ledger, s.At
	if !now.Before(l.next) {
		objects, err := nfacct.Read()
		if l.status, l.next = l.status.Record(now, err), now.Add(ledgerEvery*9/10); l.status.Absent() {
			l.next = now.Add(ledgerAbsentEvery)
		}
		if err == nil {
			l.record(time.Now(), objects)
		}
	}

	var claimed inet.PerFamily[ruleset.Count]
	settled := time.Now()
	for _, f := range inet.Families() {
		for _, r := range s.Rules[f] {
			claimed[f] = claimed[f].Plus(r.Dropped[f])
			if slices.ContainsFunc(r.Backends, dataplane.Backend.IPTables) && !r.Status.Absent() && r.Status.AsOf.Before(settled) {
				settled = r.Status.AsOf
			}
		}
	}
	return l.shares(claimed, settled), l.status
}

func (l *ledger) record(at time.Time, objects map[string]nfacct.Count) {
	if l.totals == nil {
		l.totals = map[string]*total{dataplane.InvalidDropObject: {}, dataplane.LocalhostObject: {}}
	}
	for name, t := range l.totals {
		count, exists := objects[name]
		t.sum, t.last, t.exists = t.sum.Plus(ruleset.Count(count).Since(t.last)), ruleset.Count(count), exists
	}
	if len(l.unsettled) == maxReadings {
		l.unsettled = l.unsettled[:maxReadings-1] // the oldest are the next to settle
	}
	l.unsettled = append(l.unsettled, reading{at, l.totals[dataplane.InvalidDropObject].sum})
}

// shares splits the objects, given the families' claims as of settled or later.
func (l *ledger) shares(claimed inet.PerFamily[ruleset.Count], settled time.Time) []report.Accounted {
	both := claimed[inet.IPv4].Plus(claimed[inet.IPv6])
	for len(l.unsettled) > 0 && !l.unsettled[0].at.After(settled) {
		object := l.unsettled[0]
		l.unknown.Packets = max(l.unknown.Packets, object.Packets-min(both.Packets, object.Packets))
		l.unknown.Bytes = max(l.unknown.Bytes, object.Bytes-min(both.Bytes, object.Bytes))
		l.unsettled = l.unsettled[1:]
	}

	var shares []report.Accounted
	add := func(object string, v4, v6, unknown ruleset.Count) {
		if t := l.totals[object]; t != nil && t.exists {
			shares = append(shares,
				report.Accounted{Object: object, Family: inet.IPv4.String(), Count: v4},
				report.Accounted{Object: object, Family: inet.IPv6.String(), Count: v6},
				report.Accounted{Object: object, Family: kubeproxy.UnknownFamily, Count: unknown})
		}
	}
	add(dataplane.InvalidDropObject, claimed[inet.IPv4], claimed[inet.IPv6], l.unknown)
	if t := l.totals[dataplane.LocalhostObject]; t != nil {
		add(dataplane.LocalhostObject, t.sum, ruleset.Count{}, ruleset.Count{})
	}
	return shares
}
