package nft

import (
	"errors"
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kernel/nfnl"
)

// tally holds the counters that outlive a connection.
//
// Both families' rules feed one nfacct object, and each sync replaces those
// rules. But the event for a deleted rule carries its final count, so the live
// rule plus its predecessors is exactly a family's share.
type tally struct {
	written map[ruleset.TableID]uint64
	dropped inet.PerFamily[ruleset.Count]
	// seen is how much of each live rule's counter is accounted for, by handle.
	// It is nil until the first poll, whose counts predate start-up.
	seen inet.PerFamily[map[uint64]ruleset.Count]
}

// wrote replaces the map, since snapshots share it.
func (t *tally) wrote(id ruleset.TableID, n uint64) {
	if n > 0 {
		next := map[ruleset.TableID]uint64{}
		maps.Copy(next, t.written)
		next[id] += n
		t.written = next
	}
}

func filterTable(f inet.Family) ruleset.TableID {
	return ruleset.TableID{Engine: ruleset.NFTables, Family: f, Name: dataplane.FilterTable}
}

// dropCounter returns the counter of a rule that feeds the shared object.
func dropCounter(m ruleMessage) (count ruleset.Count, feeds bool) {
	for _, e := range m.exprs.All() {
		switch name, data := splitExpr(e); string(name) {
		case "counter":
			count = ruleset.Count{
				Packets: data.Find(unix.NFTA_COUNTER_PACKETS).Uint(), Bytes: data.Find(unix.NFTA_COUNTER_BYTES).Uint(),
			}
		case "match":
			x := splitExtension(data)
			object := nfnl.Attrs(x.Payload).Text()
			feeds = feeds || string(x.Name) == "nfacct" && string(object) == dataplane.InvalidDropObject
		}
	}
	return count, feeds
}

func (t *tally) observe(f inet.Family, handle uint64, now ruleset.Count) {
	t.dropped[f] = t.dropped[f].Plus(now.Since(t.seen[f][handle]))
	t.seen[f][handle] = now
}

func (t *tally) deleted(id ruleset.TableID, m ruleMessage) {
	if string(m.chain) != dataplane.ForwardChain || id != filterTable(id.Family) || t.seen[id.Family] == nil {
		return
	}
	if count, feeds := dropCounter(m); feeds {
		t.observe(id.Family, m.handle, count)
		delete(t.seen[id.Family], m.handle)
	}
}

// poll reads the live rules' counters. With forget it also drops rules that are
// gone, which is safe only while no event for them can still arrive.
func (t *tally) poll(conn *nfnl.Conn, f inet.Family, forget bool) error {
	first := t.seen[f] == nil
	if first {
		t.seen[f] = map[uint64]ruleset.Count{}
	}
	var live []uint64
	err := dumpRules(conn, filterTable(f), dataplane.ForwardChain, func(m ruleMessage) {
		if count, feeds := dropCounter(m); feeds {
			if first {
				t.seen[f][m.handle] = count
			}
			t.observe(f, m.handle, count)
			live = append(live, m.handle)
		}
	})
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return err
	}
	if forget {
		maps.DeleteFunc(t.seen[f], func(h uint64, _ ruleset.Count) bool { return !slices.Contains(live, h) })
	}
	return nil
}
