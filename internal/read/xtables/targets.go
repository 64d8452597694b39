package xtables

import (
	"net/netip"

	"proxyhealth_exporter/internal/node/ruleset"
)

// PlainTarget adds a target whose arguments don't bear on what becomes of a packet, or could not be read.
func (b *Builder) PlainTarget(name string) {
	switch name {
	case "REJECT":
		b.Act(ruleset.Reject)
	case "NFQUEUE", "QUEUE":
		b.Act(ruleset.Queue)
	case "NOTRACK":
		b.Add(ruleset.Track{Skip: true})
	case "MARK", "HMARK":
		b.Add(ruleset.LoseMark())
	case "CONNMARK":
		b.Add(ruleset.LoseMark())
		b.Add(Lose(ruleset.FieldConnMark))
	case "LOG", "NFLOG", "ULOG", "AUDIT", "TRACE", "TCPMSS", "TCPOPTSTRIP", "ECN", "LED",
		"CHECKSUM", "CLASSIFY", "DSCP", "TOS", "TEE", "SECMARK", "CONNSECMARK", "IDLETIMER", "RATEEST":
	default:
		b.Act(ruleset.Opaque{What: "target " + name})
	}
}

// Lose returns the term that sets either mark to a value that can't be known.
func Lose(mark ruleset.Field) ruleset.Term {
	t := ruleset.LoseMark()
	t.To = mark
	return t
}

// SetConnMark returns the term that sets the connection's mark to mark&keep ^ flip.
func SetConnMark(keep, flip uint32) ruleset.Term {
	return ruleset.Assign{To: ruleset.FieldConnMark, From: ruleset.FieldMark, Keep: keep, Flip: flip}
}

// CopyMark returns the term of CONNMARK's --save-mark or, with restore, its --restore-mark.
func CopyMark(restore bool, packetMask, connMask uint32) ruleset.Term {
	if restore {
		return ruleset.Assign{To: ruleset.FieldMark, From: ruleset.FieldConnMark, Keep: ^packetMask, Take: connMask}
	}
	return ruleset.Assign{To: ruleset.FieldConnMark, From: ruleset.FieldMark, Keep: ^connMask, Take: packetMask}
}

// SparesPacket reports whether a packet that is given a hop limit can still be forwarded.
func SparesPacket(hops uint8) bool { return hops > 1 }

// NAT is the argument of a target that translates. An address or a port that is not given is zero.
type NAT struct {
	From, To netip.AddrPort
	Random   bool
}

// Action returns what a target does with the argument, or nil if no action says so.
// NETMAP goes by the hook, which only the name of a built-in chain tells.
func (n NAT) Action(target, chain string) ruleset.Action {
	if target == "NETMAP" {
		switch chain {
		case "PREROUTING", "OUTPUT":
			target = "DNAT"
		case "POSTROUTING", "INPUT":
			target = "SNAT"
		}
	}
	// A DNAT or SNAT of the port alone keeps the address, whereas in an action a zero address is the node's.
	switch hasAddr := n.From.Addr().IsValid(); {
	case target == "DNAT" && hasAddr, target == "REDIRECT":
		return ruleset.Translation(n.From, n.To)
	case target == "SNAT" && hasAddr, target == "MASQUERADE":
		return ruleset.SNAT(n)
	}
	return nil
}
