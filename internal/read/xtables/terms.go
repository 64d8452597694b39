package xtables

import (
	"math"
	"net"
	"net/netip"

	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

// AllBits is the mask that keeps a number whole.
const AllBits = math.MaxUint32

// Number returns the test from <= field&mask <= to, as the field's own term where it has one.
func Number(f ruleset.Field, mask, from, to uint32, not bool) ruleset.Term {
	if unused := uint32(AllBits) << (8 * f.Size(0)); mask|unused == AllBits {
		mask = AllBits
	}
	switch single := from == to; {
	case f == ruleset.FieldMark && single:
		return ruleset.MarkIs{Mask: mask, Value: from, Not: not}
	case mask != AllBits:
	case f == ruleset.FieldPort:
		return ruleset.PortIn{From: uint16(from), To: uint16(to), Not: not}
	case f == ruleset.FieldProtocol && single:
		return ruleset.ProtocolIs{Protocol: inet.Protocol(from), Not: not}
	case f == ruleset.FieldDstType && single && from == unix.RTN_LOCAL:
		return ruleset.AddrLocal{Side: ruleset.Dst, Not: not}
	case f == ruleset.FieldSrcType && single && from == unix.RTN_LOCAL:
		return ruleset.AddrLocal{Side: ruleset.Src, Not: not}
	}
	return ruleset.FieldIn{Field: f, Not: not, Mask: mask, From: from, To: to}
}

// Between returns the test of a whole number against an inclusive range.
func Between[N uint8 | uint16 | uint32](f ruleset.Field, from, to N, not bool) ruleset.Term {
	return Number(f, AllBits, uint32(from), uint32(to), not)
}

// Has returns the test that a packet has a number at all.
func Has(f ruleset.Field) ruleset.Term { return Number(f, AllBits, 0, AllBits, false) }

// Unless negates a test if not is set. Unlike a test's own Not, the result passes a packet that lacks the field.
func Unless(not bool, t ruleset.Term) ruleset.Term { return anyOf(not, t) }

func anyOf(not bool, tests ...ruleset.Term) ruleset.Term {
	if len(tests) == 1 && !not {
		return tests[0]
	}
	return &ruleset.AnyOf{Tests: tests, Not: not}
}

func sideOf(f ruleset.Field) (side ruleset.Side, inHeader bool) {
	if f == ruleset.FieldSrc {
		return ruleset.Src, true
	}
	return ruleset.Dst, f == ruleset.FieldDst
}

// Network returns the test field&mask == addr.
func Network(f ruleset.Field, addr netip.Addr, mask []byte, not bool) ruleset.Term {
	ones, bits := net.IPMask(mask).Size()
	if p := netip.PrefixFrom(addr, ones); bits != 0 && p == p.Masked() {
		return Prefix(f, p, not)
	}
	maskAddr, _ := netip.AddrFromSlice(mask)
	return &ruleset.FieldBetween{Field: f, Not: not, Mask: maskAddr, From: addr, To: addr}
}

// Masked returns the bits of an address that a mask of the same length keeps.
func Masked(addr netip.Addr, mask []byte) netip.Addr {
	raw := addr.AsSlice()
	for i := range raw {
		raw[i] &= mask[i]
	}
	addr, _ = netip.AddrFromSlice(raw)
	return addr
}

// Prefix returns the test of an address against a valid prefix.
func Prefix(f ruleset.Field, p netip.Prefix, not bool) ruleset.Term {
	if side, inHeader := sideOf(f); inHeader {
		return ruleset.NewAddrIn(p, side, not)
	}
	return AddrRange(f, p.Masked().Addr(), netipx.PrefixLastIP(p), not)
}

// AddrRange returns the test of an address against an inclusive range.
func AddrRange(f ruleset.Field, from, to netip.Addr, not bool) ruleset.Term {
	if side, inHeader := sideOf(f); inHeader {
		return ruleset.AddrBetween{From: from, To: to, Side: side, Not: not}
	}
	return &ruleset.FieldBetween{Field: f, Not: not, From: from, To: to}
}

// States returns the test for some of ruleset's State bits, which the state match shares with nf_tables.
func States(bits uint32, not bool) ruleset.StateIn {
	return ruleset.StateIn{
		New: bits&ruleset.StateNew != 0, Established: bits&ruleset.StateEstablished != 0,
		Invalid: bits&ruleset.StateInvalid != 0, Untracked: bits&ruleset.StateUntracked != 0, Not: not,
	}
}

// Tracked returns the test that a packet has a conntrack entry.
func Tracked(not bool) ruleset.Term {
	return ruleset.StateIn{Invalid: true, Untracked: true, Not: !not}
}

// Limit returns the test that a client is under a limit of rate or bytes or, with over, that it is not.
func Limit(what string, over bool) ruleset.Term { return ruleset.Ordinary{What: what, Passes: !over} }

// ConnectionLimit is [Limit] for a number of connections, among which the client's first one counts.
func ConnectionLimit(limit uint32, over bool) ruleset.Term {
	return Limit("connection limit", over == (limit > 0))
}
