package nft

import (
	"cmp"
	"encoding/binary"
	"net/netip"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kernel/nfnl"
	"proxyhealth_exporter/internal/read/xtables"
)

func (d *decoder) nat(e *expr.NAT) {
	switch e.Family {
	case unix.NFPROTO_IPV4:
		d.requireFamily(inet.IPv4)
	case unix.NFPROTO_IPV6:
		d.requireFamily(inet.IPv6)
	}
	target := "SNAT"
	if e.Type == expr.NATTypeDestNAT {
		target = "DNAT"
	}
	addr := d.regs.load(e.RegAddrMin)
	lastAddr := cmp.Or(e.RegAddrMax, e.RegAddrMin)
	_, portKnown := d.port(e.RegProtoMin)
	portMapped := e.RegProtoMin == 0 || !portKnown && word(e.RegProtoMin) == word(e.RegAddrMin)+words(d.AddrLen())
	if target == "DNAT" && addr.kind == kindMapped && addr.plain() && portMapped && lastAddr == e.RegAddrMin {
		d.mapped = false
		d.Act(addr.source.(ruleset.Action))
		return
	}
	from, fromKnown := d.natEnd(e.RegAddrMin, e.RegProtoMin)
	to, toKnown := d.natEnd(lastAddr, cmp.Or(e.RegProtoMax, e.RegProtoMin))
	d.translate(target, xtables.NAT{From: from, To: to, Random: e.Random || e.FullyRandom}, fromKnown && toKnown)
}

// toNode reads masquerade or redirect, which take the node's own address.
func (d *decoder) toNode(target string, data nfnl.Attrs) {
	flagsAttr, firstAttr := uint16(unix.NFTA_MASQ_FLAGS), uint16(unix.NFTA_MASQ_REG_PROTO_MIN)
	if target == "REDIRECT" {
		flagsAttr, firstAttr = unix.NFTA_REDIR_FLAGS, unix.NFTA_REDIR_REG_PROTO_MIN
	}
	first := register(data, firstAttr)
	from, fromKnown := d.natEnd(0, first)
	to, toKnown := d.natEnd(0, cmp.Or(register(data, firstAttr+1), first))
	random := data.Find(flagsAttr).Uint()&unix.NF_NAT_RANGE_PROTO_RANDOM_ALL != 0
	d.translate(target, xtables.NAT{From: from, To: to, Random: random}, fromKnown && toKnown)
}

func (d *decoder) translate(target string, nat xtables.NAT, known bool) {
	if !known {
		d.Act(ruleset.Opaque{What: "a computed " + target})
	} else if action := nat.Action(target, ""); action != nil {
		d.Act(action)
	} else {
		d.Act(ruleset.Opaque{What: "a " + target + " of the port alone"})
	}
}

// natEnd reads a constant address and port. Register 0 stands for none.
func (d *decoder) natEnd(addrReg, portReg uint32) (netip.AddrPort, bool) {
	addr, ok := netip.AddrFromSlice(d.regs.load(addrReg).data)
	port, portKnown := d.port(portReg)
	return netip.AddrPortFrom(addr, port), portKnown && (addrReg == 0 || ok)
}

// port reads a constant port. Register 0 stands for none, which is port 0.
func (d *decoder) port(reg uint32) (uint16, bool) {
	if v := d.regs.load(reg); v.kind == kindConstant && len(v.data) >= 2 {
		return binary.BigEndian.Uint16(v.data), true
	}
	return 0, reg == 0
}
