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

// Field is one part of a set's key. Keys are laid out as nf_tables does it:
// big-endian, with each field of a concatenation padded to four bytes.
type Field uint8

// The fields.
const (
	FieldDst Field = iota
	FieldSrc
	FieldProtocol
	FieldPort
	// These are only ever the whole key of an anonymous set: nf_tables' bit for the
	// connection's state, and an interface's name padded to 16 bytes.
	FieldState
	FieldInName
	FieldOutName
	// FieldNumber is a [Pick]'s random number, which alone is host-endian. It only ever ends a key.
	FieldNumber
)

// Lookup is a search of a set for a key made of packet fields.
type Lookup struct {
	Fields []Field
	Set    SetRef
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
	// Dynamic sets are filled by packets, so their elements are not mirrored.
	Dynamic bool
	Timeout time.Duration
	// Interval sets hold ranges.
	Interval bool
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
	for _, p := range layout(fields, len(key)) {
		k := key[p.from:p.to]
		if bytes.Compare(k, []byte(e.Key[p.from:p.to])) < 0 || bytes.Compare(k, []byte(e.Through[p.from:p.to])) > 0 {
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
		case FieldNumber, FieldState, FieldInName, FieldOutName: // no part of a Key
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
	for _, p := range layout(fields, len(raw)) {
		b := []byte(raw[p.from:p.to])
		switch {
		case p.field == FieldDst:
			k.Dst, _ = netip.AddrFromSlice(b)
		case p.field == FieldSrc:
			k.Src, _ = netip.AddrFromSlice(b)
		case p.field == FieldProtocol && len(b) >= 1:
			k.Protocol = inet.Protocol(b[0])
		case p.field == FieldPort && len(b) >= 2:
			k.Port = binary.BigEndian.Uint16(b)
		}
	}
	return k
}

type place struct {
	field    Field
	from, to int
}

// layout finds each field in a key of n bytes. Addresses share what the other fields leave.
func layout(fields []Field, n int) []place {
	addrs := 0
	for _, f := range fields {
		if f == FieldDst || f == FieldSrc {
			addrs++
		}
	}
	addrLen := max(n-4*(len(fields)-addrs), 0) / max(addrs, 1)
	places := make([]place, 0, 4)
	at := 0
	for _, f := range fields {
		size := 4
		if f == FieldDst || f == FieldSrc {
			size = addrLen
		}
		end := min(at+size, n)
		places = append(places, place{f, at, end})
		at = end
	}
	return places
}
