package nft

import (
	"bytes"
	"encoding/binary"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kernel/nfnl"
	"proxyhealth_exporter/internal/read/xtables"
)

// kind is what a register holds.
type kind uint8

const (
	kindUnknown kind = iota
	kindConstant
	kindField    // of an address, perhaps only the leading bytes
	kindFields   // neighbours in a header, loaded in one go
	kindFragment // IPv4's flags and offset, of which only "don't fragment" may be set
	kindPresence // zero unless a test passes, and then one
	kindFound    // zero unless a test passes
	kindRandom
	kindMapped
)

type value struct {
	kind  kind
	field ruleset.Field
	// host is set while a number is in the host's byte order.
	host bool
	// from is where the load of kindFields began.
	from place
	size int
	// data is a constant's bytes. For other kinds, mask and xor have been applied unless nil. They have its size.
	data, mask, xor []byte
	// source is the Pick that a random number would feed, the action of the lookup that gave a mapped value,
	// or the test of kindPresence and kindFound.
	source any
}

func constantOf(data []byte) value { return value{kind: kindConstant, size: len(data), data: data} }

func (d *decoder) fieldOf(f ruleset.Field) value {
	return value{kind: kindField, field: f, host: f.HostEndian(), size: f.Size(d.AddrLen())}
}

// unknownOf returns a value that is not understood, and notes what a test of it should be called.
func (d *decoder) unknownOf(what string, size int) value {
	d.unknown = what
	return value{size: size}
}

func (v *value) plain() bool { return v.mask == nil }

func (v *value) isNumber() bool {
	return v.kind == kindField && !v.field.IsAddress() && !v.field.IsName()
}

// number reads bytes that are laid out as a value of up to four is.
func (v *value) number(b []byte) uint32 {
	switch {
	case v.host && len(b) == 4:
		return binary.NativeEndian.Uint32(b)
	case v.host && len(b) == 2:
		return uint32(binary.NativeEndian.Uint16(b))
	}
	return uint32(nfnl.Attrs(b).Uint())
}

// kept returns the mask of a number.
func (v *value) kept() uint32 {
	if v.plain() {
		return xtables.AllBits
	}
	return v.number(v.mask)
}

// swap turns bytes from the host's order to big-endian, or back.
func swap(b []byte) []byte {
	if binary.NativeEndian.Uint16([]byte{1, 0}) == 1 {
		b = slices.Clone(b)
		slices.Reverse(b)
	}
	return b
}

func isZero(b []byte) bool { return len(bytes.TrimLeft(b, "\x00")) == 0 }

func register(data nfnl.Attrs, attr uint16) uint32 { return uint32(data.Find(attr).Uint()) }

// registers is indexed by 32-bit word, after the verdict register.
type registers [16]value

func word(reg uint32) int {
	switch {
	case reg >= unix.NFT_REG_1 && reg <= unix.NFT_REG_4:
		return int(reg-unix.NFT_REG_1) * 4
	case reg >= unix.NFT_REG32_00 && reg <= unix.NFT_REG32_15:
		return int(reg - unix.NFT_REG32_00)
	}
	return -1
}

func words(size int) int { return max((size+3)/4, 1) }

func (r *registers) at(i int) value {
	if i < 0 || i >= len(r) {
		return value{}
	}
	return r[i]
}

func (r *registers) load(reg uint32) value { return r.at(word(reg)) }

func (r *registers) store(reg uint32, v value) {
	if i := word(reg); i >= 0 {
		clear(r[i:min(i+words(v.size), len(r))])
		r[i] = v
	}
}

// maskBytes returns b&mask ^ xor, for as many bytes as b has. xor may be nil.
func maskBytes(b, mask, xor []byte) []byte {
	b = bytes.Clone(b)
	for i := range b {
		b[i] &= mask[i]
		if xor != nil {
			b[i] ^= xor[i]
		}
	}
	return b
}

func (d *decoder) bitwise(e *expr.Bitwise) {
	const dontFragment = 0x40
	v := d.regs.load(e.SourceRegister)
	switch n := len(e.Mask); {
	case v.kind == kindUnknown:
	// A shift, and an operation on two registers, come without a mask.
	case n == 0 || n != len(e.Xor) || n < v.size || n > 4*words(v.size) || !isZero(e.Xor[v.size:]):
		v = d.unknownOf("a computed value", int(min(e.Len, 64)))
	case v.kind == kindConstant:
		v.data = maskBytes(v.data, e.Mask, e.Xor)
	case v.kind == kindFragment && e.Mask[0]&dontFragment == 0 && v.plain():
		v = constantOf(e.Xor[:v.size])
	case v.plain():
		v.mask, v.xor = e.Mask[:v.size], e.Xor[:v.size]
	default:
		v.mask, v.xor = maskBytes(v.mask, e.Mask, nil), maskBytes(v.xor, e.Mask, e.Xor)
	}
	d.regs.store(e.DestRegister, v)
}

// byteOrder is read here because the library can't decode it. nft makes a number big-endian to compare it with ranges.
func (d *decoder) byteOrder(data nfnl.Attrs) {
	from, to := register(data, unix.NFTA_BYTEORDER_SREG), register(data, unix.NFTA_BYTEORDER_DREG)
	length := int(min(data.Find(unix.NFTA_BYTEORDER_LEN).Uint(), 64))
	unit := int(min(data.Find(unix.NFTA_BYTEORDER_SIZE).Uint(), 64))
	v := d.regs.load(from)
	switch {
	case length < unit && from == to: // nft asks for this even of a single byte
	case (v.isNumber() || v.kind == kindRandom) && unit == v.size && length == unit:
		v.host = !v.host
		v.mask, v.xor = swap(v.mask), swap(v.xor)
	case v.kind == kindUnknown:
		v.size = length
	default:
		v = d.unknownOf("a computed value", length)
	}
	d.regs.store(to, v)
}
