// Package nftext prints an nf_tables rule as nft or iptables-save would, from its netlink attributes alone.
//
// A person who reads a trace wants to find its rules in the output of the backend's own tool, but the exporter can't
// run those tools: the image lacks them, and nft can crash on a set that another version wrote. The wording follows
// nft 1.0.6 with --stateless, and iptables 1.8.9, which are the versions in kube-proxy's image.
//
// Nothing is left out silently. What the package can't word appears in square brackets, and the line then ends with
// the rule's handle, by which "nft --handle list chain" finds it. No verdict depends on this package.
package nftext

import (
	"fmt"
	"strings"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/read/kernel/nfnl"
)

// Rule is a rule as the kernel sends it, with the means to look up what it only refers to. Each function may be nil.
type Rule struct {
	// Family is the table's NFPROTO_* number.
	Family uint8
	// Attrs is the body of an NFT_MSG_NEWRULE message.
	Attrs nfnl.Attrs
	// Set returns an anonymous set of the rule's table, or nil.
	Set func(name string) *Set
	// IPSet and Interface return the name for an index, or "".
	IPSet, Interface func(index int) string
}

// line collects the words of one rule, in either dialect.
type line struct {
	Rule
	registers registers
	// layer3 and layer4 are the protocols that the rule has established so far, or 0.
	layer3, layer4 uint8
	// partial is set once something could not be worded.
	partial bool
}

func newLine(r Rule) line {
	l := line{Rule: r, registers: registers{}}
	if r.Family == unix.NFPROTO_IPV4 || r.Family == unix.NFPROTO_IPV6 {
		l.layer3 = r.Family
	}
	return l
}

// unknown returns the words that stand in for something that can't be worded.
func (l *line) unknown(format string, args ...any) string {
	l.partial = true
	return "[" + fmt.Sprintf(format, args...) + ", not decoded]"
}

// each runs the expressions that only fill registers, and gives the others to word. It calls failed with a stand-in for
// any that word doesn't know.
func (l *line) each(word func(name string, data nfnl.Attrs) bool, failed func(string)) {
	expressions := l.Attrs.Find(unix.NFTA_RULE_EXPRESSIONS)
	for _, e := range expressions.All() {
		name, data := string(e.Find(unix.NFTA_EXPR_NAME).Text()), e.Find(unix.NFTA_EXPR_DATA)
		if !l.load(name, data) && !word(name, data) {
			clear(l.registers) // it may have written to any of them
			failed(l.unknown("expression %s", name))
		}
	}
	if !expressions.Valid() || !l.Attrs.Valid() {
		failed(l.unknown("the rest of the rule"))
	}
}

// finish joins the words that are not empty.
func (l *line) finish(words []string) string {
	if l.partial {
		words = append(words, fmt.Sprintf("# handle %d", l.Attrs.Find(unix.NFTA_RULE_HANDLE).Uint()))
	}
	return join(words...)
}

func join(words ...string) string {
	var b strings.Builder
	for _, w := range words {
		if w != "" && b.Len() > 0 {
			b.WriteByte(' ')
		}
		b.WriteString(w)
	}
	return b.String()
}

// when returns word if the condition holds, and otherwise nothing.
func when(condition bool, word string) string {
	if condition {
		return word
	}
	return ""
}

// with decodes data as an E and hands it to use.
func with[E any, P interface {
	*E
	expr.Any
}](data []byte, use func(P) bool) bool {
	e := P(new(E))
	return survives(func() error { return expr.Unmarshal(unix.NFPROTO_INET, data, e) }) && use(e)
}

// survives reports whether a call into google/nftables succeeds. It panics on a payload that is too short.
func survives(decode func() error) (ok bool) {
	defer func() { _ = recover() }()
	return decode() == nil
}

// comment returns the comment in a rule's or an element's user data, which is a list of type, length and value.
func comment(userData []byte) string {
	for len(userData) >= 2 && int(userData[1])+2 <= len(userData) {
		end := int(userData[1]) + 2
		if userData[0] == 0 {
			return string(nfnl.Attrs(userData[2:end]).Text())
		}
		userData = userData[end:]
	}
	return ""
}

// verdict splits an NFTA_DATA_VERDICT into nft's keyword, which is empty if it is unknown, and the chain, if any.
func verdict(v nfnl.Attrs) (keyword, chain string) {
	code := v.Find(unix.NFTA_VERDICT_CODE)
	if len(code) != 4 {
		return "", ""
	}
	keywords := map[expr.VerdictKind]string{
		expr.VerdictAccept: "accept", expr.VerdictDrop: "drop", expr.VerdictReturn: "return",
		expr.VerdictContinue: "continue", expr.VerdictJump: "jump", expr.VerdictGoto: "goto",
	}
	return keywords[expr.VerdictKind(int32(code.Uint()))], string(v.Find(unix.NFTA_VERDICT_CHAIN).Text())
}

func nameOf(lookup func(int) string, index int) string {
	if lookup == nil {
		return ""
	}
	return lookup(index)
}
