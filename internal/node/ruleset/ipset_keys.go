package ruleset

import (
	"encoding/binary"
	"net/netip"
	"slices"
	"strings"

	"go4.org/netipx"
)

// Sets returns an ipset in the form that is searched: one [Set], or for a list:set one for
// each of its members, which member looks up by name. It returns nil if that can't be done.
func (s *IPSet) Sets(member func(name string) *IPSet) []*Set {
	lists := []*IPSet{s}
	if s.Type == "list:set" {
		lists = []*IPSet{}
		for _, m := range s.Members {
			lists = append(lists, member(m.Set))
		}
	}
	sets := []*Set{}
	for _, list := range lists {
		if list == nil {
			return nil
		}
		set, elements := list.Elements()
		if set == nil {
			return nil
		}
		keyed := set.Keyed.Edit()
		for i := range elements {
			keyed.Put(&elements[i])
		}
		set.Keyed = keyed.Freeze()
		sets = append(sets, set)
	}
	return sets
}

// IPSetFields returns the layout of the keys of a type of ipset, or nil if it has some other dimension.
func IPSetFields(ipsetType string) (fields []Field) {
	method, dimensions, _ := strings.Cut(ipsetType, ":")
	for dimension := range strings.SplitSeq(dimensions, ",") {
		switch {
		case (dimension == "ip" || dimension == "net") && fields == nil:
			fields = append(fields, FieldDst)
		case dimension == "ip" || dimension == "net":
			fields = append(fields, FieldSrc)
		case dimension == "port" && method == "bitmap":
			fields = append(fields, FieldPort)
		case dimension == "port":
			fields = append(fields, FieldProtocol, FieldPort)
		case dimension == "iface":
			fields = append(fields, FieldOutName)
		default:
			return nil
		}
	}
	return fields
}

// Elements returns the set's layout, as a set with no elements, and its members. The layout is nil for an unknown type.
func (s *IPSet) Elements() (*Set, []Element) {
	set := &Set{Name: s.Name, Fields: IPSetFields(s.Type)}
	if set.Fields == nil {
		return nil, nil
	}
	set.HasExceptions = s.Type == "hash:net,iface" ||
		slices.ContainsFunc(s.Members, func(m IPSetMember) bool { return m.Except })
	set.Interval = strings.Contains(s.Type, "net") ||
		slices.ContainsFunc(s.Members, func(m IPSetMember) bool { return m.Bits != nil })
	elements := make([]Element, len(s.Members))
	for i, m := range s.Members {
		elements[i] = Element{Key: m.key(set.Fields, netip.Prefix.Addr), Except: m.Except}
		if set.Interval {
			elements[i].Through = m.key(set.Fields, netipx.PrefixLastIP)
		}
	}
	return set, elements
}

// key returns a member's lowest key or its highest, by the address that end picks from each network.
func (m IPSetMember) key(fields []Field, end func(netip.Prefix) netip.Addr) string {
	first := netip.PrefixFrom(m.Addr, m.Addr.BitLen())
	if m.Bits != nil {
		first = netip.PrefixFrom(m.Addr, int(*m.Bits))
	}
	var key []byte
	for _, f := range fields {
		switch f {
		case FieldDst:
			key, _ = end(first).AppendBinary(key)
		case FieldSrc:
			key, _ = end(m.Second).AppendBinary(key)
		case FieldProtocol:
			key = append(key, byte(m.Protocol))
		case FieldPort:
			key = binary.BigEndian.AppendUint16(key, m.Port)
		default:
			name := make([]byte, f.Size(0))
			copy(name, m.Interface)
			key = append(key, name...)
		}
		for len(fields) > 1 && len(key)%4 != 0 {
			key = append(key, 0)
		}
	}
	return string(key)
}
