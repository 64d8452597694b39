package live

import (
	"testing"
	"time"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kernel/nfacct"
)

func TestUnknownGetsOnlyWhatNoFamilyCanClaim(t *testing.T) {
	steps := []struct {
		object, v4, v6 uint64
		// readersBehind is set when the rules' counters were last read before the object.
		readersBehind bool
		unknown       uint64
	}{
		{object: 10, unknown: 10},                      // from before start-up
		{object: 18, readersBehind: true, unknown: 10}, // eight packets that a family may yet claim
		{object: 18, v4: 3, v6: 5, unknown: 10},
		{object: 20, v4: 3, v6: 5, unknown: 12}, // two that were lost with their rule
		{object: 20, v4: 4, v6: 5, unknown: 12}, // a claim ahead of the object takes nothing back
		{object: 21, v4: 4, v6: 5, unknown: 12},
		{object: 2, v4: 5, v6: 5, unknown: 13}, // the object was reset
	}
	var l ledger
	now := time.Unix(0, 0)
	for i, s := range steps {
		settled := now
		if now = now.Add(time.Second); !s.readersBehind {
			settled = now
		}
		l.record(now, map[string]nfacct.Count{dataplane.InvalidDropObject: {Packets: s.object}})
		shares := l.shares(inet.PerFamily[ruleset.Count]{{Packets: s.v4}, {Packets: s.v6}}, settled)
		if len(shares) != 3 || shares[0].Packets != s.v4 || shares[1].Packets != s.v6 || shares[2].Packets != s.unknown {
			t.Errorf("step %d: got %v, want %d, %d and %d", i, shares, s.v4, s.v6, s.unknown)
		}
	}
}
