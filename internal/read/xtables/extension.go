package xtables

import (
	"bytes"
	"encoding/binary"
	"net/netip"
)

// Extension is a match or a target in the kernel's form, which is the same under legacy iptables and iptables-nft.
// The payloads are declared in https://github.com/torvalds/linux/tree/v6.1/include/uapi/linux/netfilter.
type Extension struct {
	Name     []byte
	Revision uint8
	Payload  []byte
}

// payload reads a C structure. What lies past its end reads as zero, and sets short.
type payload struct {
	data     []byte
	revision uint8
	addrLen  int
	short    bool
}

func (p *payload) bytes(at, n int) []byte {
	if at+n > len(p.data) {
		p.short = true
		return make([]byte, n)
	}
	return p.data[at : at+n]
}

func (p *payload) u8(at int) uint8       { return p.bytes(at, 1)[0] }
func (p *payload) u16(at int) uint16     { return binary.NativeEndian.Uint16(p.bytes(at, 2)) }
func (p *payload) u32(at int) uint32     { return binary.NativeEndian.Uint32(p.bytes(at, 4)) }
func (p *payload) u64(at int) uint64     { return binary.NativeEndian.Uint64(p.bytes(at, 8)) }
func (p *payload) port(at int) uint16    { return binary.BigEndian.Uint16(p.bytes(at, 2)) }
func (p *payload) mask(at int) []byte    { return p.bytes(at, p.addrLen) }
func (p *payload) text(at, n int) []byte { return cString(p.bytes(at, n)) }

func (p *payload) addr(at int) netip.Addr {
	addr, _ := netip.AddrFromSlice(p.bytes(at, p.addrLen))
	return addr
}

func cString(b []byte) []byte {
	text, _, _ := bytes.Cut(b, []byte{0})
	return text
}

// InterfaceName reads a name and its mask, which covers a whole name's terminator too.
func InterfaceName(raw, mask []byte) (name string, prefix bool) {
	text := cString(raw)
	masked := len(cString(mask))
	return string(text[:min(len(text), masked)]), masked <= len(text)
}

// Match adds a match. What can't be read of it is opaque.
func (b *Builder) Match(e Extension) {
	p := payload{data: e.Payload, revision: e.Revision, addrLen: b.AddrLen()}
	before := len(b.Rule.Terms)
	known := b.match(string(e.Name), &p)
	if p.short {
		b.Rule.Terms = b.Rule.Terms[:before]
	}
	if p.short || !known {
		b.Opaque("match " + string(e.Name))
	}
}

// Target adds the target of a rule in a chain.
func (b *Builder) Target(e Extension, chain string) {
	p := payload{data: e.Payload, revision: e.Revision, addrLen: b.AddrLen()}
	before := b.Rule
	if !b.target(string(e.Name), chain, &p) || p.short {
		b.Rule = before
		b.PlainTarget(string(e.Name))
	}
}
