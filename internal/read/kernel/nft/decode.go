package nft

import (
	"fmt"

	"github.com/cespare/xxhash/v2"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kernel/nfnl"
	"proxyhealth_exporter/internal/read/xtables"
)

const maxDecoded = 256

// inverted is the flag that negates a limit, a quota, a count of connections or an addition to a set.
const inverted = 1

// setFinder returns the set that a rule names, or nil, and whether it is anonymous.
type setFinder func(name string) (set *ruleset.Set, anonymous bool)

// ruleMessage is a NEWRULE or DELRULE message, split but not yet decoded.
type ruleMessage struct {
	table, chain     []byte
	handle, position uint64
	exprs, userData  nfnl.Attrs
}

func splitRule(attrs nfnl.Attrs) ruleMessage {
	var m ruleMessage
	for typ, a := range attrs.All() {
		switch typ {
		case unix.NFTA_RULE_TABLE:
			m.table = a.Text()
		case unix.NFTA_RULE_CHAIN:
			m.chain = a.Text()
		case unix.NFTA_RULE_HANDLE:
			m.handle = a.Uint()
		case unix.NFTA_RULE_POSITION:
			m.position = a.Uint()
		case unix.NFTA_RULE_EXPRESSIONS:
			m.exprs = a
		case unix.NFTA_RULE_USERDATA:
			m.userData = a
		}
	}
	return m
}

func splitExpr(e nfnl.Attrs) (name []byte, data nfnl.Attrs) {
	for typ, a := range e.All() {
		switch typ {
		case unix.NFTA_EXPR_NAME:
			name = a.Text()
		case unix.NFTA_EXPR_DATA:
			data = a
		}
	}
	return name, data
}

func mix(sum, next uint64) uint64 { return (sum^next)*0x9e3779b97f4a7c15 + sum>>29 }

// sum hashes the rule without its counters. It is the whole of the rule's Sum
// unless the rule uses a set.
func (m ruleMessage) sum() (sum uint64, usesSet bool) {
	sum = xxhash.Sum64(m.userData)
	for _, e := range m.exprs.All() {
		name, data := splitExpr(e)
		switch string(name) {
		case "counter", "last":
			continue
		case "quota":
			sum = mix(sum, data.Find(unix.NFTA_QUOTA_BYTES).Uint())
			sum = mix(sum, data.Find(unix.NFTA_QUOTA_FLAGS).Uint()&inverted)
		case "lookup":
			// An anonymous set has a new name at each rewrite; decoding adds what it holds.
			usesSet = true
			for typ, a := range data.All() {
				if typ != unix.NFTA_LOOKUP_SET {
					sum = mix(sum, xxhash.Sum64(a))
				}
			}
		default:
			sum = mix(sum, xxhash.Sum64(e))
		}
	}
	return sum, usesSet
}

// comment returns the comment in a rule's or an element's user data.
func comment(tlv []byte) []byte {
	for len(tlv) >= 2 && int(tlv[1])+2 <= len(tlv) {
		end := int(tlv[1]) + 2
		if tlv[0] == 0 {
			return nfnl.Attrs(tlv[2:end]).Text()
		}
		tlv = tlv[end:]
	}
	return nil
}

// decoder turns nf_tables' register machine into terms, by noting what each
// register would hold rather than running the rule.
type decoder struct {
	xtables.Builder
	progress
	// decoded holds recent expressions by their bytes, since most are the same in every rule.
	decoded map[string]expr.Any
}

// progress is what is known part of the way through a rule.
type progress struct {
	layer ruleset.Layer
	chain []byte
	sets  setFinder
	regs  registers
	// familyKnown is false in a table for both families until the rule has tested the family.
	familyKnown bool
	// protocol is zero until the rule has tested it.
	protocol inet.Protocol
	// mapped is set while a map's result waits for the statement that consumes it.
	mapped bool
	// unknown names the last thing that was loaded and not understood.
	unknown string
	// lower is set for the one expression after a test of "at least".
	lower lowerEnd
}

// decode never fails: what it can't read becomes an [ruleset.Opaque].
func (d *decoder) decode(table ruleset.TableID, m ruleMessage, sum uint64, sets setFinder) ruleset.Rule {
	if d.decoded == nil {
		d.decoded = map[string]expr.Any{}
	}
	d.Begin(table.Family, sum)
	d.Comment = comment(m.userData)
	d.progress = progress{layer: table.Layer, chain: m.chain, sets: sets, familyKnown: !table.Dual}
	if !m.exprs.Valid() {
		d.Act(ruleset.Opaque{What: "a truncated rule"})
	}
	for _, e := range m.exprs.All() {
		if name, data := splitExpr(e); d.Rule.Action == nil {
			d.expression(name, data)
		} else {
			d.afterAction(name)
		}
	}
	if d.mapped {
		d.Opaque("a map lookup")
	}
	return d.End(string(d.Comment))
}

// afterAction takes an expression that follows the action. It only runs if that is a map which says "continue".
func (d *decoder) afterAction(name []byte) {
	switch d.Rule.Action.(type) {
	case *ruleset.Dispatch, *ruleset.Pick:
		if string(name) != "counter" && string(name) != "log" {
			d.Rule.Action = ruleset.Opaque{What: "a statement after a verdict map"}
		}
	}
}

func (d *decoder) expression(name []byte, data nfnl.Attrs) {
	lower := d.lower
	d.lower = lowerEnd{}
	switch string(name) {
	case "counter", "log", "last", "flow_offload", "dup":
	case "limit", "quota", "connlimit":
		d.Add(limit(name, data))
	case "rt", "socket", "osf", "xfrm", "hash", "tunnel", "inner":
		// These load a register, and which one takes decoding to learn.
		d.regs = registers{}
		d.unknown = "expression " + string(name)
	case "fwd", "tproxy", "synproxy":
		d.Act(ruleset.Opaque{What: string(name)})
	case "notrack":
		d.Add(ruleset.Track{Skip: true})
	case "reject":
		d.Act(ruleset.Reject)
	case "queue":
		d.Act(ruleset.Queue)
	case "masq":
		d.toNode("MASQUERADE", data)
	case "redir":
		d.toNode("REDIRECT", data)
	case "byteorder":
		d.byteOrder(data)
	case "immediate":
		d.immediate(data)
	case "cmp":
		// Every endpoint has one of its own, on which the library would spend a tenth of a start's garbage.
		op := expr.CmpOp(data.Find(unix.NFTA_CMP_OP).Uint())
		d.compare(register(data, unix.NFTA_CMP_SREG), op, data.Find(unix.NFTA_CMP_DATA).Find(unix.NFTA_DATA_VALUE), lower)
	case "ct":
		d.conntrack(data)
	case "exthdr":
		d.option(data)
	case "objref":
		d.object(data)
	case "dynset":
		d.dynset(data)
	case "match":
		d.Match(splitExtension(data))
	case "target":
		d.Target(splitExtension(data), string(d.chain))
	default:
		d.library(name, data)
	}
}

// library handles the expressions that google/nftables decodes.
func (d *decoder) library(name []byte, data nfnl.Attrs) {
	var ok bool
	switch string(name) {
	case "payload":
		ok = with(d, data, d.payload)
	case "meta":
		ok = with(d, data, d.meta)
	case "fib":
		ok = with(d, data, d.fib)
	case "numgen":
		ok = with(d, data, d.numgen)
	case "bitwise":
		ok = with(d, data, d.bitwise)
	case "range":
		ok = with(d, data, d.between)
	case "lookup":
		ok = with(d, data, d.lookup)
	case "nat":
		ok = with(d, data, d.nat)
	}
	if !ok {
		what := ruleset.Opaque{What: "expression " + string(name)}
		d.Add(what)
		d.Act(what)
	}
}

// splitExtension reads a match or a target that iptables-nft wrote. Both kinds number their attributes alike.
func splitExtension(data nfnl.Attrs) xtables.Extension {
	var e xtables.Extension
	for typ, a := range data.All() {
		switch typ {
		case unix.NFTA_MATCH_NAME:
			e.Name = a.Text()
		case unix.NFTA_MATCH_REV:
			e.Revision = uint8(a.Uint())
		case unix.NFTA_MATCH_INFO:
			e.Payload = a
		}
	}
	return e
}

// with decodes data as an E and hands it to use, which must not change it.
func with[E any, P interface {
	*E
	expr.Any
}](d *decoder, data []byte, use func(P)) bool {
	e, ok := d.decoded[string(data)].(P)
	if !ok {
		e = new(E)
		if guard(func() error { return expr.Unmarshal(protoOf(d.Family), data, e) }) != nil {
			return false
		}
		if len(d.decoded) >= maxDecoded {
			clear(d.decoded)
		}
		d.decoded[string(data)] = e
	}
	use(e)
	return true
}

// guard turns a panic into an error: google/nftables indexes into payloads
// without checking their length.
func guard(fn func() error) (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("%w: %v", nfnl.ErrMalformed, p)
		}
	}()
	return fn()
}

func protoOf(f inet.Family) uint8 {
	if f == inet.IPv4 {
		return unix.NFPROTO_IPV4
	}
	return unix.NFPROTO_IPV6
}

// immediate is read here because the library needs two passes to tell a verdict from data.
func (d *decoder) immediate(data nfnl.Attrs) {
	payload := data.Find(unix.NFTA_IMMEDIATE_DATA)
	if v := payload.Find(unix.NFTA_DATA_VERDICT); v != nil {
		d.Act(verdict(v))
		return
	}
	constant := payload.Find(unix.NFTA_DATA_VALUE)
	d.regs.store(register(data, unix.NFTA_IMMEDIATE_DREG), constantOf(constant))
}

func verdict(v nfnl.Attrs) ruleset.Action {
	code := v.Find(unix.NFTA_VERDICT_CODE)
	if len(code) != 4 {
		return ruleset.Opaque{What: "a truncated verdict"}
	}
	switch kind := expr.VerdictKind(int32(code.Uint())); kind {
	case expr.VerdictAccept:
		return ruleset.Accept
	case expr.VerdictDrop:
		return ruleset.Drop
	case expr.VerdictQueue:
		return ruleset.Queue
	case expr.VerdictReturn:
		return ruleset.Return
	case expr.VerdictContinue, expr.VerdictBreak:
		return ruleset.Continue
	case expr.VerdictJump:
		return ruleset.Jump(v.Find(unix.NFTA_VERDICT_CHAIN).Text())
	case expr.VerdictGoto:
		return ruleset.Goto(v.Find(unix.NFTA_VERDICT_CHAIN).Text())
	default:
		return ruleset.Opaque{What: fmt.Sprintf("verdict %d", kind)}
	}
}
