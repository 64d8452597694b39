package ipset

import (
	"cmp"
	"slices"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/node/ruleset"
)

// Type is a kind of set, as the ipset tool names it.
type Type string

// The types that kube-proxy uses.
const (
	Ports     Type = "bitmap:port"
	IPs       Type = "hash:ip"
	IPPorts   Type = "hash:ip,port"
	IPPortIPs Type = "hash:ip,port,ip"
	IPPortNet Type = "hash:ip,port,net"
)

// fields is nil for any other type.
func (t Type) fields() []ruleset.Field {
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

// Elements returns the set's layout, as a set with no elements, and its members. The layout is nil for an unknown type.
func (s Set) Elements() (*ruleset.Set, []ruleset.Element) {
	fields := s.Type.fields()
	if fields == nil {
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

// FromRuleset is the reverse of [Set.Elements]. It sorts the members, and leaves Name and Index to the caller.
func FromRuleset(from *ruleset.Set) Set {
	var s Set
	for _, t := range []Type{Ports, IPs, IPPorts, IPPortIPs, IPPortNet} {
		if slices.Equal(t.fields(), from.Fields) && from.Interval == (t == IPPortNet) {
			s.Type = t
		}
	}
	byID := func(a, b *ruleset.Element) int { return cmp.Compare(a.ID(), b.ID()) }
	for _, e := range slices.SortedFunc(from.Elements(), byID) {
		key := ruleset.ParseKey(from.Fields, e.Key)
		m := Member{Addr: key.Dst, Protocol: key.Protocol, Port: key.Port}
		if key.Src.IsValid() {
			last := cmp.Or(ruleset.ParseKey(from.Fields, e.Through).Src, key.Src)
			m.Second, _ = netipx.IPRangeFrom(key.Src, last).Prefix()
		}
		s.Members = append(s.Members, m)
	}
	return s
}
