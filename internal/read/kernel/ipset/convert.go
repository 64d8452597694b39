package ipset

import (
	"cmp"
	"slices"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/node/ruleset"
)

// The types that kube-proxy uses.
const (
	Ports     = "bitmap:port"
	IPs       = "hash:ip"
	IPPorts   = "hash:ip,port"
	IPPortIPs = "hash:ip,port,ip"
	IPPortNet = "hash:ip,port,net"
)

func proxyTypes() []string { return []string{Ports, IPs, IPPorts, IPPortIPs, IPPortNet} }

// Elements is [ruleset.IPSet.Elements] for the sets that [FromRuleset] can give back. The layout is nil
// for one that is not like kube-proxy's: of another type, or with a netmask or exceptions.
func Elements(s ruleset.IPSet) (*ruleset.Set, []ruleset.Element) {
	unusual := func(m ruleset.IPSetMember) bool { return m.Except || m.Bits != nil }
	if !slices.Contains(proxyTypes(), s.Type) || slices.ContainsFunc(s.Members, unusual) {
		return nil, nil
	}
	return s.Elements()
}

// FromRuleset is the reverse of [Elements]. It sorts the members, and leaves Name and Index to the caller.
func FromRuleset(from *ruleset.Set) ruleset.IPSet {
	var s ruleset.IPSet
	for _, t := range proxyTypes() {
		if slices.Equal(ruleset.IPSetFields(t), from.Fields) && from.Interval == (t == IPPortNet) {
			s.Type = t
		}
	}
	byID := func(a, b *ruleset.Element) int { return cmp.Compare(a.ID(), b.ID()) }
	for _, e := range slices.SortedFunc(from.Elements(), byID) {
		key := ruleset.ParseKey(from.Fields, e.Key)
		m := ruleset.IPSetMember{Addr: key.Dst, Protocol: key.Protocol, Port: key.Port}
		if key.Src.IsValid() {
			last := cmp.Or(ruleset.ParseKey(from.Fields, e.Through).Src, key.Src)
			m.Second, _ = netipx.IPRangeFrom(key.Src, last).Prefix()
		}
		s.Members = append(s.Members, m)
	}
	return s
}
