package trace

import (
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/ruleset"
)

// declare finds the frontends that kube-proxy has rules for, which is how a
// deleted Service's are found. It leaves in before the rows that it changes.
func (t *Tracer) declare(before map[service.Frontend]Row) {
	declared := make(map[service.Frontend]service.Owner, len(t.rows))
	note := func(d ruleset.Destination, owner service.Owner) {
		if !shapeOf(d).port {
			return
		}
		addrs := []netip.Addr{d.Prefix.Addr()}
		switch {
		case !d.Prefix.IsValid():
			addrs, owner.Kind = t.site.NodePortAddrs, service.NodePort
		case addrs[0].IsLoopback() && !d.Prefix.IsSingleIP() && t.site.LocalhostNodePortAddr.IsValid():
			addrs, owner.Kind = []netip.Addr{t.site.LocalhostNodePortAddr}, service.NodePort
		case !d.Prefix.IsSingleIP() || !t.site.Family.Has(addrs[0]):
			return
		case t.backend == dataplane.BackendIPVS && slices.Contains(t.site.NodePortAddrs, addrs[0]):
			owner.Kind = service.NodePort
		}
		for _, a := range addrs {
			// A rule that names the Service is preferred to one that doesn't.
			if fe := (service.Frontend{Addr: a, Port: d.Port, Protocol: d.Protocol}); declared[fe].Service.IsZero() {
				declared[fe] = owner
			}
		}
	}
	for _, id := range t.backend.Tables(t.site.Family) {
		slices.Sort(t.fixed[id])
		for _, name := range t.fixed[id] {
			declarations(t.tables[id], name, note)
		}
	}

	for fe, row := range t.rows {
		if _, ok := declared[fe]; row.Declared && !ok {
			before[fe] = *row
			row.Declared = false
		}
	}
	for fe, owner := range declared {
		row := t.rows[fe]
		if row == nil {
			row = &Row{}
			t.rows[fe] = row
		}
		if !row.Declared || row.Owner != owner {
			before[fe] = *row
			row.Declared, row.Owner = true, owner
		}
	}
}

// acts reports whether an action can forward, reject or drop.
func acts(a ruleset.Action) bool {
	return a != nil && a != ruleset.Accept && a != ruleset.Return && !ruleset.IsSNAT(a)
}

func declarations(table *ruleset.Table, chain string, note func(ruleset.Destination, service.Owner)) {
	rules := table.Chains.Get(chain).Rules
	for i := range rules {
		r := &rules[i]
		dispatch, ok := r.Action.(*ruleset.Dispatch)
		if !ok {
			if acts(r.Action) {
				note(r.Destination(), dataplane.OwnerOf(table, chain, r.Action, r.Comment(), netip.Addr{}))
			}
			continue
		}
		if r.Destination().Prefix.Addr().IsLoopback() {
			continue // from 1.37 these reject NodePorts on localhost, which no other client meets
		}
		set := dispatch.Set.Inline
		if set == nil {
			set = table.Sets.Get(dispatch.Set.Name)
		}
		if set == nil {
			continue
		}
		for e := range set.Elements() {
			if key := ruleset.ParseKey(dispatch.Fields, e.Key); acts(e.Action) {
				d := ruleset.Destination{
					Prefix: netip.PrefixFrom(key.Dst, key.Dst.BitLen()), Protocol: key.Protocol, Port: key.Port,
				}
				note(d, dataplane.OwnerOf(table, chain, e.Action, e.Comment, key.Dst))
			}
		}
	}
}
