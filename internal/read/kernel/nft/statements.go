package nft

import (
	"encoding/binary"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kernel/nfnl"
	"proxyhealth_exporter/internal/read/xtables"
)

func (d *decoder) setMeta(e *expr.Meta) {
	switch e.Key {
	case expr.MetaKeyMARK:
		d.assign(ruleset.FieldMark, d.regs.load(e.Register))
	case expr.MetaKeyPRIORITY, expr.MetaKeyNFTRACE, expr.MetaKeySECMARK:
	default:
		d.Act(ruleset.Opaque{What: keyName("meta", metaKeys, uint64(e.Key)) + " set"})
	}
}

// setConntrack passes over labels, events and the security mark.
func (d *decoder) setConntrack(key uint64, data nfnl.Attrs) {
	v := d.regs.load(register(data, unix.NFTA_CT_SREG))
	switch {
	case key == unix.NFT_CT_MARK:
		d.assign(ruleset.FieldConnMark, v)
	case key != unix.NFT_CT_ZONE:
	case v.kind == kindConstant && v.size >= 2 && data.Find(unix.NFTA_CT_DIRECTION) == nil:
		d.Add(ruleset.Track{Zone: binary.NativeEndian.Uint16(v.data), EndsSkip: true})
	default:
		d.mayHaveFailed(v)
		d.Add(ruleset.Track{Unknown: true, EndsSkip: true})
	}
}

// assign reads a statement that sets the packet's mark or the connection's.
func (d *decoder) assign(to ruleset.Field, v value) {
	isWord := v.isNumber() && v.host && v.size == 4 && d.knowsBits(&v)
	dispatch, isMapped := v.source.(*ruleset.Dispatch)
	switch {
	case v.kind == kindConstant && v.size == 4 && to == ruleset.FieldMark:
		d.Add(ruleset.SetMark{Flip: binary.NativeEndian.Uint32(v.data)})
	case v.kind == kindConstant && v.size == 4:
		d.Add(xtables.SetConnMark(0, binary.NativeEndian.Uint32(v.data)))
	case isWord && v.field == ruleset.FieldMark && to == ruleset.FieldMark:
		d.Add(ruleset.SetMark{Keep: v.kept(), Flip: v.number(v.xor)})
	case isWord:
		d.Add(ruleset.Assign{To: to, From: v.field, Fails: true, Take: v.kept(), Flip: v.number(v.xor)})
	case isMapped && v.plain():
		d.mapped = false
		d.Add(&ruleset.AssignFromMap{To: to, Lookup: dispatch.Lookup})
	default:
		d.mayHaveFailed(v)
		d.Add(xtables.Lose(to))
	}
}

// mayHaveFailed is for a statement whose value is not understood. The rule ends early if that can't be loaded.
func (d *decoder) mayHaveFailed(v value) {
	if v.kind != kindConstant && v.kind != kindRandom {
		d.mapped = false
		d.Opaque(d.unknownName())
	}
}

// limit returns the term of a limit, a quota or a count of connections, and nil for any other expression.
func limit(name []byte, data nfnl.Attrs) ruleset.Term {
	const attrCount, attrFlags = 1, 2 // NFTA_CONNLIMIT_*
	switch string(name) {
	case "limit":
		return xtables.Limit("rate limit", data.Find(unix.NFTA_LIMIT_FLAGS).Uint()&inverted != 0)
	case "quota":
		return xtables.Limit("quota", data.Find(unix.NFTA_QUOTA_FLAGS).Uint()&inverted != 0)
	case "connlimit":
		return xtables.ConnectionLimit(uint32(data.Find(attrCount).Uint()), data.Find(attrFlags).Uint()&inverted != 0)
	}
	return nil
}

// elementLimit returns the term for what a set's elements run, which is one expression or a list. It may be nil.
func elementLimit(one, list nfnl.Attrs) ruleset.Term {
	term := limit(splitExpr(one))
	for _, e := range list.All() {
		// They must all pass, so one that fails speaks for the list.
		if t, ok := limit(splitExpr(e)).(ruleset.Ordinary); ok && (term == nil || !t.Passes) {
			term = t
		}
	}
	return term
}

// object reads a use of a named object. Objects aren't read, so a limit may as well be one with "over".
func (d *decoder) object(data nfnl.Attrs) {
	const counter, helper, timeout, securityMark, expectation, synproxy = 1, 3, 7, 8, 9, 10 // NFT_OBJECT_*
	switch data.Find(unix.NFTA_OBJREF_IMM_TYPE).Uint() {
	// Unlike iptables' CT target, a helper or a timeout is given to an entry that exists, so it is no Track.
	case counter, helper, timeout, securityMark, expectation:
	case synproxy:
		d.Act(ruleset.Opaque{What: "synproxy"})
	case 0:
		d.Opaque("an object from a map")
	default:
		d.Opaque("the limit or quota " + string(data.Find(unix.NFTA_OBJREF_IMM_NAME).Text()))
	}
}
