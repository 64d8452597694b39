// Package spell words a decoded rule in full, so that a test can state what it expects in one line.
package spell

import (
	"fmt"
	"math"
	"net/netip"
	"reflect"
	"strings"

	"proxyhealth_exporter/internal/node/ruleset"
)

// fields follows the order of the constants.
const fields = "Dst Src OriginalDst OriginalSrc ReplyDst ReplySrc InName OutName Protocol Family TCPFlags ICMPType " +
	"ICMPCode HopLimit PacketType Direction Port SrcPort OriginalPort OriginalSrcPort ReplyPort ReplySrcPort " +
	"EtherType Length MSS Zone Mark ConnMark State Status InIndex OutIndex User Group DstType SrcType DstTypeOnIn " +
	"SrcTypeOnIn DstTypeOnOut SrcTypeOnOut Number Unknown"

// Rule returns a rule's terms and then its action, such as "PortIn{From:80 To:80} Drop". Zero members are left out.
func Rule(r ruleset.Rule) string {
	var words []string
	for _, t := range r.Terms {
		words = append(words, value(reflect.ValueOf(t)))
	}
	if r.Action != nil {
		words = append(words, value(reflect.ValueOf(r.Action)))
	}
	return strings.Join(words, " ")
}

func value(v reflect.Value) string {
	switch x := v.Interface().(type) {
	case ruleset.Field:
		return strings.Fields(fields)[x]
	case ruleset.Verdict:
		return [...]string{"Continue", "Accept", "Drop", "Reject", "Return", "Queue"}[x]
	case ruleset.AddrIn:
		return fmt.Sprintf("AddrIn{%v Side:%d Not:%t}", x.Prefix(), x.Side, x.Not)
	case ruleset.DNAT:
		return "DNAT{" + value(v.Convert(reflect.TypeFor[netip.AddrPort]())) + "}"
	case netip.AddrPort:
		return strings.TrimPrefix(fmt.Sprint(x.Addr(), ":", x.Port()), "invalid IP")
	case ruleset.SetRef:
		return "@" + x.Name
	case *ruleset.KeyForm:
		return fmt.Sprintf("%x/%b", x.Mask, x.Swapped)
	case uint32:
		if x > math.MaxUint16 {
			return fmt.Sprintf("%#x", x)
		}
	case fmt.Stringer:
		return x.String()
	}
	return composite(v)
}

func composite(v reflect.Value) string {
	var parts []string
	switch v.Kind() {
	case reflect.Pointer:
		return value(v.Elem())
	case reflect.Slice:
		for i := range v.Len() {
			parts = append(parts, value(reflect.ValueOf(v.Index(i).Interface())))
		}
		return "[" + strings.Join(parts, " ") + "]"
	case reflect.Struct:
		for member, m := range v.Fields() {
			switch {
			case member.Anonymous, member.Name == "Field":
				parts = append(parts, value(m))
			case m.IsZero(), member.Name == "Mask" && m.CanUint() && m.Uint() == math.MaxUint32:
			case m.Kind() == reflect.Bool:
				parts = append(parts, member.Name)
			default:
				parts = append(parts, member.Name+":"+value(m))
			}
		}
		return v.Type().Name() + "{" + strings.Join(parts, " ") + "}"
	default:
		return fmt.Sprint(v.Interface())
	}
}
