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

// fieldsOf returns nil for any other type.
func fieldsOf(t string) []ruleset.Field {
	switch t {
	case Ports:
		return []ruleset.Field{ruleset.FieldPort}
	case IPs:
		return []ruleset.Field{ruleset.FieldDst}
	case IPPorts:
		return []ruleset.Field{ruleset.FieldDst, ruleset.FieldProtocol, ruleset.FieldPort}
	case IPPortIPs, IPPortNet:
		return []ruleset.Field{ruleset.FieldDst, ruleset.FieldProtocol, ruleset.FieldPort, ruleset.FieldSrc}
	}
	return nil
}

// Elements returns the set's layout, as a set with no elements, and its members. The layout is nil
// for a set that is not like kube-proxy's: of another type, or with a netmask or exceptions.
func Elements(s ruleset.IPSet) (*ruleset.Set, []ruleset.Element) {
	fields := fieldsOf(s.Type)
	unusual := func(m ruleset.IPSetMember) bool { return m.Except || m.Bits != nil }
	if fields == nil || slices.ContainsFunc(s.Members, unusual) {
		return nil, nil
	}
	elements := make([]ruleset.Element, len(s.Members))
	var buffer []byte
	for i, m := range s.Members {
		key := ruleset.Key{Dst: m.Addr, Protocol: m.Protocol, Port: m.Port, Src: m.Second.Addr()}
		buffer = key.Append(buffer[:0], fields)
		elements[i].Key = string(buffer)
		if s.Type == IPPortNet && m.Second.IsValid() {
			key.Src = netipx.PrefixLastIP(m.Second)
			elements[i].Through = string(key.Append(buffer[:0], fields))
		}
	}
	return &ruleset.Set{Fields: fields, Interval: s.Type == IPPortNet}, elements
}

// FromRuleset is the reverse of [Elements]. It sorts the members, and leaves Name and Index to the caller.
func FromRuleset(from *ruleset.Set) ruleset.IPSet {
	var s ruleset.IPSet
	for _, t := range []string{Ports, IPs, IPPorts, IPPortIPs, IPPortNet} {
		if slices.Equal(fieldsOf(t), from.Fields) && from.Interval == (t == IPPortNet) {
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
