package ruleset

import (
	"bytes"
	"encoding/binary"
	"iter"
	"net/netip"
	"slices"
	"time"

	"proxyhealth_exporter/internal/node/cow"
	"proxyhealth_exporter/internal/node/inet"
)

// Lookup is a search of a set for a key made of packet fields. Keys are laid out as nf_tables
// does it: each field in its own byte order, and in a concatenation padded to four bytes.
type Lookup struct {
	Fields []Field
	Set    SetRef
	// Form is nil unless the rule changes the key before it searches.
	Form *KeyForm
}

// KeyForm is what a rule does to the fields of a key.
type KeyForm struct {
	// Mask is laid out as the key, before any swap, and is empty if no bit is masked.
	Mask string
	// Swapped has bit n set when field n is turned from the host's byte order to big-endian, as for a set of ranges.
	Swapped uint8
}

// ByAddress reports whether the key holds an address.
func (l Lookup) ByAddress() bool {
	return slices.Contains(l.Fields, FieldDst) || slices.Contains(l.Fields, FieldSrc)
}

// ByInterface reports whether the key is an interface's name.
func (l Lookup) ByInterface() bool {
	return slices.Contains(l.Fields, FieldInName) || slices.Contains(l.Fields, FieldOutName)
}

// SetRef names a set of the rule's table, or holds an anonymous one.
type SetRef struct {
	Name   string
	Inline *Set
}

// Set is a set or a map.
type Set struct {
	// Name is empty for an anonymous set.
	Name string
	// CopyOf is the ipset's own name, in the copy whose Name is its [IPSetNumber].
	CopyOf string
	// KeyLen is the length of a key in bytes.
	KeyLen int
	// Fields is the layout of an ipset's keys. Its first address is FieldDst and its second FieldSrc,
	// whichever addresses a rule matches them against. A network is a range up to [Element.Through].
	Fields []Field
	// Dynamic sets are filled by packets, or lose elements by a timeout. Neither sends an event.
	Dynamic bool
	// Recent is set for a Dynamic set that packets fill, which is a list of recent clients.
	Recent bool
	// Limit is the limit or quota that each element has, or nil. It is among the terms of a rule that uses the set.
	Limit Term
	// Unread is set when the elements are not held here.
	Unread  bool
	Timeout time.Duration
	// Interval sets hold ranges. HasExceptions is set for an ipset in which a narrower
	// network can hide a wider one: one that is [Element.Except], or that is paired with another interface.
	Interval, HasExceptions bool
	// Keyed holds the elements of a named set, by [Element.ID].
	Keyed cow.Map[*Element]
	// List holds the elements of an anonymous set, sorted by key.
	List []Element
}

// ID is unique within a table.
func (s *Set) ID() string { return s.Name }

// Element is a member of a set.
type Element struct {
	Key string
	// Through is the inclusive upper key of a range of concatenations, or empty.
	Through string
	// Ends marks, in a set of plain intervals, the first key after a range.
	Ends bool
	// Except is as in [IPSetMember].
	Except bool
	// Action is the value in a map: a verdict, or the DNAT that the data spells.
	Action  Action
	Comment string
}

// ID is unique within a set. For an exact element it is the key, and a
// catch-all element has the empty ID.
func (e *Element) ID() string {
	if e.Ends {
		return e.Key + "!"
	}
	return e.Key + e.Through
}

// Number returns the random number in the key of an element of a [Pick]'s map, which ends the key.
func (e *Element) Number() (uint32, bool) {
	if len(e.Key) < 4 {
		return 0, false
	}
	return binary.NativeEndian.Uint32([]byte(e.Key[len(e.Key)-4:])), true
}

// Word returns a map's value of four bytes, such as a mark. It was read as the IPv4 address that it would spell.
func (e *Element) Word() (uint32, bool) {
	to, ok := e.Action.(DNAT)
	address := netip.AddrPort(to).Addr()
	if !ok || !address.Is4() {
		return 0, false
	}
	return binary.NativeEndian.Uint32(address.AsSlice()), true
}

// Elements yields every element, in no order.
func (s *Set) Elements() iter.Seq[*Element] {
	return func(yield func(*Element) bool) {
		for i := range s.List {
			if !yield(&s.List[i]) {
				return
			}
		}
		for _, e := range s.Keyed.All() {
			if !yield(e) {
				return
			}
		}
	}
}

// Find returns the element that holds key, or nil.
func (s *Set) Find(fields []Field, key []byte) *Element {
	if s.HasExceptions {
		return s.narrowest(fields, key)
	}
	if !s.Interval && s.List == nil {
		if e := s.Keyed.GetBytes(key); e != nil {
			return e
		}
		return s.Keyed.Get("")
	}
	var floor, catchAll *Element
	for e := range s.Elements() {
		switch {
		case e.Key == "":
			catchAll = e
		case e.Through != "":
			if e.Spans(fields, key) {
				return e
			}
		case !s.Interval || len(fields) > 1:
			if e.Key == string(key) {
				return e
			}
		case e.Key <= string(key) && (floor == nil || e.Key > floor.Key || (e.Key == floor.Key && floor.Ends)):
			floor = e
		}
	}
	if floor != nil && !floor.Ends {
		return floor
	}
	return catchAll
}

// Spans reports whether a range of concatenations holds a key. As in the kernel, each field is tested on its own.
func (e *Element) Spans(fields []Field, key []byte) bool {
	if len(e.Key) != len(key) || len(e.Through) != len(key) {
		return false
	}
	for _, p := range Layout(fields, len(key)) {
		k := key[p.From:p.To]
		if bytes.Compare(k, []byte(e.Key[p.From:p.To])) < 0 || bytes.Compare(k, []byte(e.Through[p.From:p.To])) > 0 {
			return false
		}
	}
	return true
}

// Key is the packet fields that a set can be keyed on.
type Key struct {
	Dst, Src netip.Addr
	Protocol inet.Protocol
	Port     uint16
}

// Append encodes the given fields of k.
func (k Key) Append(b []byte, fields []Field) []byte {
	for _, f := range fields {
		switch f {
		case FieldDst:
			b, _ = k.Dst.AppendBinary(b)
		case FieldSrc:
			b, _ = k.Src.AppendBinary(b)
		case FieldProtocol:
			b = append(b, byte(k.Protocol))
		case FieldPort:
			b = binary.BigEndian.AppendUint16(b, k.Port)
		default: // no part of a Key
		}
		for len(fields) > 1 && len(b)%4 != 0 {
			b = append(b, 0)
		}
	}
	return b
}

// ParseKey is the reverse of Append. Fields that raw is too short for stay zero.
func ParseKey(fields []Field, raw string) Key {
	var k Key
	for _, p := range Layout(fields, len(raw)) {
		b := []byte(raw[p.From:p.To])
		switch {
		case p.Field == FieldDst:
			k.Dst, _ = netip.AddrFromSlice(b)
		case p.Field == FieldSrc:
			k.Src, _ = netip.AddrFromSlice(b)
		case p.Field == FieldProtocol && len(b) >= 1:
			k.Protocol = inet.Protocol(b[0])
		case p.Field == FieldPort && len(b) >= 2:
			k.Port = binary.BigEndian.Uint16(b)
		}
	}
	return k
}

// Place is where a field lies in a key, with its padding.
type Place struct {
	Field    Field
	From, To int
}

// Layout finds each field in a key of n bytes. Addresses share what the other fields leave.
func Layout(fields []Field, n int) []Place {
	padded := func(f Field, address int) int { return (f.Size(address) + 3) &^ 3 }
	addresses, left := 0, n
	for _, f := range fields {
		left -= padded(f, 0)
		if f.IsAddress() {
			addresses++
		}
	}
	address := max(left, 0) / max(addresses, 1)
	places := make([]Place, 0, 4)
	at := 0
	for _, f := range fields {
		end := min(at+padded(f, address), n)
		places = append(places, Place{f, at, end})
		at = end
	}
	return places
}
