package nftext

import (
	"bytes"
	"fmt"
	"strings"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/read/kernel/nfnl"
)

// NFT returns the rule's line in "nft --stateless list ruleset".
func NFT(r Rule) string {
	l := nftLine{line: newLine(r), implied: map[expr.PayloadBase]int{}}
	l.each(l.statement, func(standIn string) { l.add(standIn) })
	if text := comment(r.Attrs.Find(unix.NFTA_RULE_USERDATA)); text != "" {
		l.add(`comment "` + text + `"`)
	}
	return l.finish(l.statements)
}

type nftLine struct {
	line
	statements []string
	// implied finds the test of a header's protocol. nft adds one before "tcp dport 80", and hides it when it lists.
	implied map[expr.PayloadBase]int
}

func (l *nftLine) add(words ...string) bool {
	l.statements = append(l.statements, join(words...))
	return true
}

// hideImplied removes the test of a header's protocol, once a statement has named that protocol.
func (l *nftLine) hideImplied(base expr.PayloadBase) {
	if i, ok := l.implied[base]; ok {
		l.statements[i] = ""
		delete(l.implied, base)
	}
}

func (l *nftLine) statement(name string, data nfnl.Attrs) bool {
	if name != "cmp" && name != "range" && name != "lookup" {
		defer clear(l.implied) // hiding a test would move it past this statement
	}
	switch name {
	case "cmp":
		return with(data, l.compare)
	case "range":
		return with(data, func(e *expr.Range) bool {
			o := l.operand(e.Register)
			return l.add(l.name(o), when(e.Op == expr.CmpOpNeq, "!="),
				l.value(o.kind, e.FromData)+"-"+l.value(o.kind, e.ToData))
		})
	case "lookup":
		return with(data, l.lookup)
	case "immediate":
		return l.add(l.verdict(data.Find(unix.NFTA_IMMEDIATE_DATA).Find(unix.NFTA_DATA_VERDICT)))
	case "counter", "notrack":
		return l.add(name)
	case "meta":
		return with(data, func(e *expr.Meta) bool {
			return e.SourceRegister && l.assign(meta(uint32(e.Key)), e.Register)
		})
	case "ct":
		register := data.Find(unix.NFTA_CT_SREG)
		return register != nil && l.assign(conntrack(data), uint32(register.Uint()))
	case "match", "target":
		return l.add(l.unknown("iptables %s %s", name, data.Find(unix.NFTA_MATCH_NAME).Text()))
	}
	return l.action(name, data)
}

// name prints an operand that is not a constant.
func (l *nftLine) name(o operand) string {
	if o.payload != nil && o.kind != raw && !strings.HasPrefix(o.name, "th ") {
		l.hideImplied(o.payload.Base)
	}
	if o.kind == icmpType || o.kind == icmpv6Type {
		l.hideImplied(expr.PayloadBaseNetworkHeader)
	}
	if o.mapping != nil {
		return o.mapping(o)
	}
	if o.mask == nil {
		return o.name
	}
	// The kernel computes field&mask^xor. A bit that the mask clears and the xor sets is an "or".
	and, or, xor := bytes.Clone(o.mask), bytes.Clone(o.mask), bytes.Clone(o.mask)
	for i := range and {
		or[i], xor[i] = o.xor[i]&^o.mask[i], o.xor[i]&o.mask[i]
		and[i] |= or[i]
	}
	return join(o.name, when(bytes.Count(and, []byte{0xff}) < len(and), "& "+l.value(o.kind, and)),
		when(!isZero(xor), "^ "+l.value(o.kind, xor)), when(!isZero(or), "| "+l.value(o.kind, or)))
}

// expression prints what a register holds, where values like the given ones are expected.
func (l *nftLine) expression(register uint32, like ...operand) string {
	switch o := l.operand(register); {
	case o.constant != nil:
		return l.value(like[0].kind, o.constant)
	case o.mapping != nil:
		return o.mapping(like...)
	default:
		return l.name(o)
	}
}

func (l *nftLine) assign(target operand, register uint32) bool {
	return target.size > 0 && l.add(target.name, "set", l.expression(register, target))
}

func (l *nftLine) compare(e *expr.Cmp) bool {
	operator := pick(int(e.Op), "==", "!=", "<", "<=", ">", ">=")
	if o := l.operand(e.Register); e.Op != expr.CmpOpEq {
		return l.test(o, operator, e.Data)
	}
	parts, values := l.split(l.operand(e.Register), e.Data)
	for i, o := range parts {
		l.test(o, operator, values[i])
		if o.mask != nil || len(values[i]) != o.size || o.size == 0 {
			continue
		}
		switch o.kind {
		case protocol:
			l.layer4, l.implied[expr.PayloadBaseTransportHeader] = values[i][0], len(l.statements)-1
		case family:
			l.layer3, l.implied[expr.PayloadBaseNetworkHeader] = values[i][0], len(l.statements)-1
		case etherType: // which is how netdev and bridge tables tell the families apart
			families := map[string]uint8{"ip": unix.NFPROTO_IPV4, "ip6": unix.NFPROTO_IPV6}
			if f, ok := families[l.value(o.kind, values[i])]; ok && l.layer3 == 0 {
				l.layer3, l.implied[expr.PayloadBaseNetworkHeader] = f, len(l.statements)-1
			}
		default:
		}
	}
	return true
}

func (l *nftLine) test(o operand, operator string, data []byte) bool {
	plain, value := o, l.value(o.kind, data)
	plain.mask, plain.xor = nil, nil
	implicit := when(operator != "==", operator)
	isFlags := o.kind.flagNames() != nil && isZero(o.xor)
	switch p, isPrefix := prefix(o, data); {
	case isPrefix && !p.IsSingleIP():
		return l.add(l.name(plain), implicit, p.String())
	case isFlags && o.mask != nil && isZero(data) && operator == "!=":
		return l.add(l.name(plain), l.value(o.kind, o.mask))
	case isFlags && o.mask != nil && isZero(data) && operator == "==":
		return l.add(l.name(plain), "!", l.value(o.kind, o.mask))
	case isFlags && o.mask != nil:
		return l.add(l.name(plain), implicit, value, "/", l.value(o.kind, o.mask))
	case isFlags || o.mask != nil:
		return l.add(l.name(o), operator, value)
	}
	// Before it had an expression for ranges, nft wrote two comparisons, and it still does for one that is not negated.
	name := l.name(o)
	if last := len(l.statements) - 1; operator == "<=" && last >= 0 {
		if from, ok := strings.CutPrefix(l.statements[last], name+" >= "); ok {
			l.statements[last] = fmt.Sprintf("%s %s-%s", name, from, value)
			return true
		}
	}
	return l.add(name, implicit, value)
}

func (l *nftLine) concatenation(key []operand) string {
	names := make([]string, len(key))
	for i, o := range key {
		if names[i] = l.name(o); o.constant != nil {
			names[i] = l.value(raw, o.constant)
		}
	}
	return strings.Join(names, " . ")
}

func (l *nftLine) lookup(e *expr.Lookup) bool {
	set := l.set(e.SetName)
	key := l.key(e.SourceRegister, set)
	name := l.concatenation(key)
	switch {
	case !e.IsDestRegSet:
		operator := when(e.Invert, "!=")
		if key[0].mask != nil && !e.Invert {
			operator = "=="
		}
		return l.add(name, operator, l.members(e.SetName, set, key, nil))
	case e.DestRegister == unix.NFT_REG_VERDICT:
		return l.add(name, "vmap", l.members(e.SetName, set, key, nil))
	case set == nil:
		return false
	}
	l.registers.store(e.DestRegister, operand{
		size:    int(min(max(set.Attrs.Find(unix.NFTA_SET_DATA_LEN).Uint(), 1), 64)),
		mapping: func(values ...operand) string { return join(name, "map", l.members(e.SetName, set, key, values)) },
	})
	return true
}
