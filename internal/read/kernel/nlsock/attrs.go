package nlsock

import (
	"bytes"
	"encoding/binary"
	"errors"
	"iter"
	"net/netip"

	"golang.org/x/sys/unix"
)

// ErrMalformed reports a message that is cut short or lacks a needed attribute.
var ErrMalformed = errors.New("malformed netlink message")

// Attrs is a run of netlink attributes, or the payload of one. Unlike
// netlink.AttributeDecoder it reads in place: a dump has millions of them.
type Attrs []byte

const (
	attrHeader = 4
	typeMask   = ^uint16(unix.NLA_F_NESTED | unix.NLA_F_NET_BYTEORDER)
)

// Next splits off the first attribute, if there is a whole one.
func (a Attrs) Next() (typ uint16, payload, rest Attrs, ok bool) {
	if len(a) < attrHeader {
		return 0, nil, nil, false
	}
	n := int(binary.NativeEndian.Uint16(a))
	if n < attrHeader || n > len(a) {
		return 0, nil, nil, false
	}
	return binary.NativeEndian.Uint16(a[2:]) & typeMask, a[attrHeader:n], a[min((n+3)&^3, len(a)):], true
}

// All yields each attribute's type and payload, up to the first malformed one.
func (a Attrs) All() iter.Seq2[uint16, Attrs] {
	return func(yield func(uint16, Attrs) bool) {
		for {
			typ, payload, rest, ok := a.Next()
			if !ok || !yield(typ, payload) {
				return
			}
			a = rest
		}
	}
}

// Valid reports whether All reaches the end.
func (a Attrs) Valid() bool {
	for len(a) > 0 {
		var ok bool
		if _, _, a, ok = a.Next(); !ok {
			return false
		}
	}
	return true
}

// Find returns the payload of the first attribute of a type, or nil.
func (a Attrs) Find(typ uint16) Attrs {
	for t, payload := range a.All() {
		if t == typ {
			return payload
		}
	}
	return nil
}

// Text returns a string payload without its terminator.
func (a Attrs) Text() []byte {
	text, _, _ := bytes.Cut(a, []byte{0})
	return text
}

// Uint returns a big-endian payload of up to eight bytes; nil gives zero.
func (a Attrs) Uint() uint64 {
	var v uint64
	for _, b := range a {
		v = v<<8 | uint64(b)
	}
	return v
}

// Native32 returns a host-endian payload of four bytes; any other gives zero.
func (a Attrs) Native32() uint32 {
	if len(a) != 4 {
		return 0
	}
	return binary.NativeEndian.Uint32(a)
}

// Addr returns a payload that is an IP address; any other gives the zero address.
func (a Attrs) Addr() netip.Addr {
	addr, _ := netip.AddrFromSlice(a)
	return addr
}

// Append adds an attribute.
func (a Attrs) Append(typ uint16, payload []byte) Attrs {
	n := attrHeader + len(payload)
	a = binary.NativeEndian.AppendUint16(a, uint16(n))
	a = binary.NativeEndian.AppendUint16(a, typ)
	a = append(a, payload...)
	return append(a, make([]byte, -n&3)...)
}

// AppendString adds a string attribute.
func (a Attrs) AppendString(typ uint16, s string) Attrs { return a.Append(typ, append([]byte(s), 0)) }

// AppendNative32 adds a host-endian attribute.
func (a Attrs) AppendNative32(typ uint16, v uint32) Attrs {
	return a.Append(typ, binary.NativeEndian.AppendUint32(nil, v))
}
