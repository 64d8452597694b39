package trace

import (
	"net/netip"
	"slices"
	"strings"

	"proxyhealth_exporter/internal/ruleset"
	"proxyhealth_exporter/internal/service"
)

// declare finds the frontends that kube-proxy has rules for, which is how a
// deleted Service's are found. It leaves in before the rows that it changes.
func (t *Tracer) declare(before map[service.Frontend]Row) {
	declared := make(map[service.Frontend]service.Owner, len(t.rows))
	note := func(d destination, owner service.Owner) {
		if !d.shape().port {
			return
		}
		addrs := []netip.Addr{d.prefix.Addr()}
		switch {
		case !d.prefix.IsValid():
			addrs, owner.Kind = t.site.NodePortAddrs, service.NodePort
		case addrs[0].IsLoopback() && t.site.LoopbackTwin.IsValid():
			addrs, owner.Kind = []netip.Addr{t.site.LoopbackTwin}, service.NodePort
		case !d.prefix.IsSingleIP() || !t.site.Family.Has(addrs[0]):
			return
		case t.backend == ruleset.BackendIPVS && slices.Contains(t.site.NodePortAddrs, addrs[0]):
			owner.Kind = service.NodePort
		}
		for _, a := range addrs {
			// A rule that names the Service is preferred to one that doesn't.
			if fe := (service.Frontend{Addr: a, Port: d.port, Protocol: d.protocol}); declared[fe].Service.IsZero() {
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
func acts(a ruleset.Action) bool { return a != nil && a != ruleset.Accept && a != ruleset.Return }

func declarations(table *ruleset.Table, chain string, note func(destination, service.Owner)) {
	rules := table.Chains.Get(chain).Rules
	for i := range rules {
		r := &rules[i]
		dispatch, ok := r.Action.(*ruleset.Dispatch)
		if !ok {
			if acts(r.Action) {
				note(destinationOf(r), ownerOf(table, chain, r.Action, r.Comment(), ruleset.Key{}))
			}
			continue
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
				d := destination{netip.PrefixFrom(key.Dst, key.Dst.BitLen()), key.Protocol, key.Port}
				note(d, ownerOf(table, chain, e.Action, e.Comment, key))
			}
		}
	}
}

// ownerOf reads names and comments. They only label a frontend that the API
// doesn't know; no verdict rests on them.
func ownerOf(table *ruleset.Table, chain string, action ruleset.Action, comment string, key ruleset.Key) service.Owner {
	var owner service.Owner
	target, _ := ruleset.Target(action)
	// In nftables a chain is named KIND-HASH-namespace/name/protocol/port.
	if kind, rest, _ := strings.Cut(target, "-"); strings.Count(rest, "/") == 3 {
		_, rest, _ = strings.Cut(rest, "-")
		protocolAt := strings.LastIndexByte(rest[:max(strings.LastIndexByte(rest, '/'), 0)], '/')
		owner.Service, _ = service.ParseName(rest[:max(protocolAt, 0)])
		owner.PortName = rest[strings.LastIndexByte(rest, '/')+1:]
		if kind != "service" && kind != "local" {
			owner.Kind = service.ExternalIP
		}
		return owner
	}
	// A comment starts with namespace/name or namespace/name:port.
	word, rest, _ := strings.Cut(comment, " ")
	name, port, _ := strings.Cut(word, ":")
	if parsed, err := service.ParseName(name); err == nil {
		owner.Service, owner.PortName = parsed, port
	}
	clusterIPs := table.Sets.Get("cluster-ips")
	switch {
	case strings.HasPrefix(rest, "loadbalancer") || chain == "KUBE-PROXY-FIREWALL":
		owner.Kind = service.LoadBalancer
	case strings.HasPrefix(target, "KUBE-EXT-") || strings.HasPrefix(rest, "external") || chain == "KUBE-EXTERNAL-SERVICES",
		clusterIPs != nil && clusterIPs.Keyed.GetBytes(key.Dst.AsSlice()) == nil:
		owner.Kind = service.ExternalIP
	}
	return owner
}
