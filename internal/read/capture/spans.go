package capture

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/network"
	"proxyhealth_exporter/internal/node/routing"
)

// An older host.json has no routing tables. It has the kernel's answer for each span of addresses, for
// packets from the node, from pods and from outside. This file makes up tables that give the same answers.

// spannedHost is such a host.json.
type spannedHost struct {
	outcome
	Network struct {
		network.Host
		IPv4 spannedStack `json:"ipv4"`
		IPv6 spannedStack `json:"ipv6"`
	} `json:"network"`
}

type spannedStack struct {
	network.Stack
	Indexes       map[string]routing.LinkIndex `json:"interface_indexes"`
	NotForwarding []string                     `json:"not_forwarding"`
	FromNode      []savedSpan                  `json:"from_node"`
	FromPods      []savedSpan                  `json:"from_pods"`
	FromOutside   []savedSpan                  `json:"from_outside"`
}

// savedSpan is the route to every address from First up to the next span's.
type savedSpan struct {
	First netip.Addr `json:"first"`
	spanRoute
}

type spanRoute struct {
	// Kind and Interface are empty if they were not known.
	Kind      routing.Kind `json:"kind"`
	Interface string       `json:"interface"`
	PerPod    bool         `json:"per_pod"`
	Source    netip.Addr   `json:"source"`
}

const (
	// The node's own packets use the main table, and so do those that arrive by any other interface.
	podsTable, outsideTable = 1, 2
	// maxMadeRoutes bounds what a small file can cost: one span may take hundreds of prefixes.
	maxMadeRoutes = 500_000
)

// addRouting gives each stack of h that lacks a routing state one that routes as the spans do.
func (old *spannedHost) addRouting(h *network.Host) {
	stacks := inet.PerFamily[*spannedStack]{&old.Network.IPv4, &old.Network.IPv6}
	for _, f := range inet.Families() {
		if s := h.Of(f); s != nil && !s.Disabled && s.Routing == nil {
			m := migration{old: stacks[f], family: f, links: map[string]*routing.Link{}}
			s.Routing = m.run()
		}
	}
}

// migration is a routing state in the making.
type migration struct {
	old    *spannedStack
	family inet.Family
	links  map[string]*routing.Link
	state  routing.State
}

func (m *migration) run() *routing.State {
	s := &m.state
	s.SettingsUnknown = true
	m.addLinks()
	m.addAddresses()
	local := m.addLocalTable()
	m.addTable(routing.MainTable, m.old.FromNode, local)

	s.Rules = []routing.Rule{{Table: routing.LocalTable}}
	if pods := m.old.Pods; pods != nil {
		m.addTable(podsTable, m.old.FromPods, local)
		for _, name := range slices.Sorted(maps.Keys(m.links)) {
			if name == pods.Interface || pods.PerPod && m.links[name].PerPod {
				s.Rules = append(s.Rules, routing.Rule{Priority: podsTable, In: name, Table: podsTable})
			}
		}
	}
	if outside := m.old.Outside; outside != nil {
		m.addTable(outsideTable, m.old.FromOutside, local)
		s.Rules = append(s.Rules, routing.Rule{Priority: outsideTable, In: outside.Interface, Table: outsideTable})
	}
	s.Rules = append(s.Rules, routing.Rule{Priority: 32766, Table: routing.MainTable})

	for _, l := range m.links {
		s.Links = append(s.Links, *l)
	}
	slices.SortFunc(s.Links, func(a, b routing.Link) int { return cmp.Compare(a.Index, b.Index) })
	if len(s.Routes) >= maxMadeRoutes {
		s.Routes, s.TooManyRoutes = nil, true
	}
	routing.SortRoutes(s.Routes)
	return s
}

// link returns the interface with a name, and adds it if it is new.
func (m *migration) link(name string) *routing.Link {
	if m.links[name] == nil {
		index := cmp.Or(m.old.Indexes[name], routing.FirstMadeUp+routing.LinkIndex(len(m.links)))
		m.links[name] = &routing.Link{Index: index, Name: name, Forwards: true}
	}
	return m.links[name]
}

func (m *migration) addLinks() {
	m.link("lo").Index = routing.Loopback
	m.link("lo").NoNeighbours = true
	for _, name := range m.old.NotForwarding {
		m.link(name).Forwards = false
	}
	for _, s := range slices.Concat(m.old.FromNode, m.old.FromPods, m.old.FromOutside) {
		if s.Interface != "" {
			m.link(s.Interface).PerPod = s.PerPod
		}
	}
	if outside := m.old.Outside; outside != nil {
		m.link(outside.Interface)
	}
	if pods := m.old.Pods; pods != nil {
		l := m.link(pods.Interface)
		l.PerPod = pods.PerPod
		if pods.Bridge {
			l.Kind, l.CallsNetfilter = "bridge", pods.BridgeNetfilterOff == ""
		}
	}
}

// addAddresses makes each a subnet of its own, since their lengths were not saved.
func (m *migration) addAddresses() {
	loopback := netip.MustParsePrefix(inet.PerFamily[string]{"127.0.0.1/8", "::1/128"}[m.family])
	m.state.Addresses = []routing.Address{{Prefix: loopback, Link: routing.Loopback, Scope: routing.ScopeHost}}
	add := func(a netip.Addr, link string) {
		address := routing.Address{Prefix: netip.PrefixFrom(a, a.BitLen()), Link: m.link(link).Index}
		m.state.Addresses = append(m.state.Addresses, address)
	}
	for _, own := range m.old.Own {
		add(own.Addr, own.Interface)
	}
	for _, bound := range m.old.Bound {
		add(bound, dataplane.IPVSDevice)
	}
}

// addLocalTable adds the routes that hold for every origin, and returns the addresses that it makes local.
func (m *migration) addLocalTable() *netipx.IPSet {
	var local netipx.IPSetBuilder
	for _, a := range m.state.Addresses {
		to := a.Prefix.Masked()
		local.AddPrefix(to)
		m.addRoute(routing.LocalTable, to, spanRoute{Kind: routing.Local, Source: a.Prefix.Addr()}, a.Link)
	}
	own, _ := local.IPSet() // it only leaves out an invalid address
	for i, s := range m.old.FromNode {
		// The spans also show the subnets' broadcast addresses, and whole ranges that a route makes local.
		r := m.rangeOf(m.old.FromNode, i)
		if s.Kind == routing.Broadcast || s.Kind == routing.Local && !own.ContainsRange(r) {
			m.addRange(routing.LocalTable, r, s.spanRoute)
		}
	}
	multicast := netip.MustParsePrefix(inet.PerFamily[string]{"224.0.0.0/4", "ff00::/8"}[m.family])
	m.addRoute(routing.LocalTable, multicast, spanRoute{Kind: routing.Multicast}, 0)
	if m.family == inet.IPv4 {
		everyone := netip.MustParsePrefix("255.255.255.255/32")
		m.addRoute(routing.LocalTable, everyone, spanRoute{Kind: routing.Broadcast}, 0)
	}
	return own
}

// addTable covers every address. It leaves no holes for the local ones, which would take many prefixes each.
func (m *migration) addTable(table uint32, spans []savedSpan, local *netipx.IPSet) {
	merged := []savedSpan{{First: m.family.First()}}
	for i, s := range spans {
		hidden := s.Kind == routing.Local && local.ContainsRange(m.rangeOf(spans, i))
		if !hidden && s.spanRoute != merged[len(merged)-1].spanRoute {
			merged = append(merged, s)
		}
	}
	for i, s := range merged {
		m.addRange(table, m.rangeOf(merged, i), s.spanRoute)
	}
}

func (m *migration) rangeOf(spans []savedSpan, i int) netipx.IPRange {
	last := netipx.PrefixLastIP(netip.PrefixFrom(m.family.First(), 0))
	if i+1 < len(spans) {
		last = spans[i+1].First.Prev()
	}
	return netipx.IPRangeFrom(spans[i].First, last)
}

func (m *migration) addRange(table uint32, to netipx.IPRange, r spanRoute) {
	var link routing.LinkIndex
	switch {
	case r.Interface != "":
		link = m.link(r.Interface).Index
	case r.Kind == routing.Local:
		link = routing.Loopback
	}
	for _, prefix := range to.Prefixes() {
		m.addRoute(table, prefix, r, link)
	}
}

func (m *migration) addRoute(table uint32, to netip.Prefix, r spanRoute, link routing.LinkIndex) {
	route := routing.Route{Table: table, To: to, Kind: cmp.Or(r.Kind, routing.Unicast), Source: r.Source}
	if link != 0 {
		route.Hops = []routing.Hop{{Link: link}}
	}
	if r.Kind == routing.Local && m.family == inet.IPv4 {
		route.Scope = routing.ScopeHost
	}
	if len(m.state.Routes) < maxMadeRoutes {
		m.state.Routes = append(m.state.Routes, route)
	}
}
