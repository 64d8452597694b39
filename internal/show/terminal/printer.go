package terminal

import (
	"bytes"
	"fmt"
	"strconv"
	"strings"
	"unicode"
)

// Printer collects lines that are safe to show. The zero value is empty.
type Printer struct{ bytes.Buffer }

// Line adds exactly one line, whatever its arguments hold.
func (p *Printer) Line(format string, args ...any) {
	p.WriteString(Printable(fmt.Sprintf(format, args...)) + "\n")
}

// Printable escapes whatever could move a terminal's cursor or reorder its text.
func Printable(s string) string {
	var b strings.Builder
	for _, r := range s {
		if unicode.IsPrint(r) {
			b.WriteRune(r)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		}
	}
	return b.String()
}

// Sentence capitalises a message, unless it starts with a name that never is, and ends it.
func Sentence(s string) string {
	if s != "" && s[0] <= unicode.MaxASCII && !strings.HasPrefix(s, "kube-proxy") && !strings.HasPrefix(s, "nftables") {
		s = strings.ToUpper(s[:1]) + s[1:]
	}
	return s + "."
}

// Count gives a number with the right one of two forms.
func Count(n int, one, many string) string {
	if n == 1 {
		return "1 " + one
	}
	return fmt.Sprintf("%d %s", n, many)
}
