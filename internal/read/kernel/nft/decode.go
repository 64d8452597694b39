package nft

import (
	"bytes"
	"fmt"

	"github.com/cespare/xxhash/v2"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kernel/nfnl"
)

const maxDecoded = 256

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
		case "counter":
			continue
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
	family inet.Family
	// familyKnown is false in an inet table until the rule has tested the family.
	familyKnown bool
	sets        setFinder
	regs        registers
	rule        ruleset.Rule
	comment     []byte

	// These carry over from rule to rule. decoded holds recent expressions by
	// their bytes, since most are the same in every rule.
	decoded map[string]expr.Any
	pool    dataplane.Pool
	room    []ruleset.Term
	// mapped is set while a map's result waits for the NAT that consumes it.
	mapped bool
}

// decode never fails: what it can't read becomes an [ruleset.Opaque].
func (d *decoder) decode(table ruleset.TableID, m ruleMessage, sum uint64, sets setFinder) ruleset.Rule {
	if d.decoded == nil {
		d.decoded = map[string]expr.Any{}
	}
	*d = decoder{
		family: table.Family, familyKnown: !table.Dual, sets: sets, comment: comment(m.userData),
		rule: ruleset.Rule{Sum: sum, Terms: d.room[:0]}, pool: d.pool, decoded: d.decoded,
	}
	if !m.exprs.Valid() {
		d.act(ruleset.Opaque{What: "a truncated rule"})
	}
	for _, e := range m.exprs.All() {
		d.expression(splitExpr(e))
	}
	if d.mapped {
		d.opaque("a map lookup")
	}
	d.room = d.rule.Terms
	return d.pool.Finish(d.rule, string(d.comment))
}

func (d *decoder) add(t ruleset.Term) {
	if t != nil {
		d.rule.Terms = append(d.rule.Terms, t)
	}
}

func (d *decoder) opaque(what string) { d.add(ruleset.Opaque{What: what}) }

func (d *decoder) act(a ruleset.Action) {
	if d.rule.Action == nil && a != ruleset.Continue {
		d.rule.Action = a
	}
}

func (d *decoder) expression(name []byte, data nfnl.Attrs) {
	switch string(name) {
	case "counter", "log", "notrack", "last", "objref", "flow_offload", "dup":
	case "limit", "quota", "connlimit":
		d.opaque("expression " + string(name))
	case "rt", "socket", "osf", "xfrm", "hash", "exthdr", "tunnel", "inner":
		// These load a register, and which one takes decoding to learn.
		d.regs = registers{}
	case "byteorder":
		d.byteOrder(data)
	case "reject":
		d.act(ruleset.Reject)
	case "masq":
		d.act(ruleset.SNAT{})
	case "immediate":
		d.immediate(data)
	case "cmp":
		// Every endpoint has one of its own, on which the library would spend a tenth of a start's garbage.
		d.compare(&expr.Cmp{
			Op: expr.CmpOp(data.Find(unix.NFTA_CMP_OP).Uint()), Register: uint32(data.Find(unix.NFTA_CMP_SREG).Uint()),
			Data: data.Find(unix.NFTA_CMP_DATA).Find(unix.NFTA_DATA_VALUE),
		})
	case "ct":
		d.conntrack(data)
	case "match":
		d.match(data)
	case "target":
		d.target(data)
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
	case "dynset":
		ok = with(d, data, d.dynset)
	case "nat":
		ok = with(d, data, d.nat)
	case "redir":
		ok = with(d, data, d.redirect)
	}
	if !ok {
		d.regs = registers{}
		what := ruleset.Opaque{What: "expression " + string(name)}
		d.add(what)
		d.act(what)
	}
}

// with decodes data as an E and hands it to use, which must not change it.
func with[E any, P interface {
	*E
	expr.Any
}](d *decoder, data []byte, use func(P)) bool {
	e, ok := d.decoded[string(data)].(P)
	if !ok {
		e = new(E)
		if guard(func() error { return expr.Unmarshal(protoOf(d.family), data, e) }) != nil {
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
		d.act(verdict(v))
		return
	}
	constant := payload.Find(unix.NFTA_DATA_VALUE)
	reg := uint32(data.Find(unix.NFTA_IMMEDIATE_DREG).Uint())
	d.regs.store(reg, value{kind: kindConstant, size: len(constant), data: constant})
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

// conntrack is read here because the library fails on a direction attribute.
func (d *decoder) conntrack(data nfnl.Attrs) {
	dest := data.Find(unix.NFTA_CT_DREG)
	if dest == nil {
		return // sets a conntrack field
	}
	switch reg := uint32(dest.Uint()); data.Find(unix.NFTA_CT_KEY).Uint() {
	case unix.NFT_CT_STATE:
		d.regs.store(reg, value{kind: kindState, size: 4})
	case unix.NFT_CT_STATUS:
		d.regs.store(reg, value{kind: kindStatus, size: 4})
	default:
		d.regs.store(reg, value{size: 16})
	}
}

// byteOrder is read here because the library can't decode it. nft swaps a random number's bytes
// to look it up among ranges.
func (d *decoder) byteOrder(data nfnl.Attrs) {
	v := d.regs.load(uint32(data.Find(unix.NFTA_BYTEORDER_SREG).Uint()))
	if v.kind == kindRandom && data.Find(unix.NFTA_BYTEORDER_SIZE).Uint() == 4 {
		v.kind = kindRandomSwapped
	} else {
		v = value{size: int(min(data.Find(unix.NFTA_BYTEORDER_LEN).Uint(), 64))}
	}
	d.regs.store(uint32(data.Find(unix.NFTA_BYTEORDER_DREG).Uint()), v)
}

func isZero(b []byte) bool { return len(bytes.TrimLeft(b, "\x00")) == 0 }
