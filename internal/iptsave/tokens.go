package iptsave

import (
	"errors"
	"strings"
)

var errOpenQuote = errors.New("a quotation is not closed")

type token struct {
	text   string
	quoted bool
}

// nextToken splits off one word. As in iptables' output, a quote counts only at a word's start.
func nextToken(s string) (t token, rest string, err error) {
	s = strings.TrimLeft(s, " \t")
	if !strings.HasPrefix(s, `"`) {
		end := strings.IndexAny(s, " \t")
		if end < 0 {
			end = len(s)
		}
		return token{text: s[:end]}, s[end:], nil
	}
	for i := 1; i < len(s); i++ {
		switch s[i] {
		case '\\':
			i++
		case '"':
			return token{text: unescape(s[1:i]), quoted: true}, s[i+1:], nil
		}
	}
	return token{}, "", errOpenQuote
}

func unescape(s string) string {
	if !strings.Contains(s, `\`) {
		return s
	}
	var b strings.Builder
	for i := 0; i < len(s); i++ {
		if s[i] == '\\' && i+1 < len(s) {
			i++
		}
		b.WriteByte(s[i])
	}
	return b.String()
}

// continues reports whether a line ends inside a quotation: a comment may hold a newline.
func continues(line string) bool {
	for {
		at := strings.Index(line, ` "`)
		if at < 0 {
			return false
		}
		var err error
		if _, line, err = nextToken(line[at:]); err != nil {
			return true
		}
	}
}

// option is a flag with its arguments, such as "! --dport 80".
type option struct {
	flag string
	args []string
	not  bool
}

func (o option) arg() string {
	if len(o.args) == 0 {
		return ""
	}
	return o.args[0]
}

// takesText lists the flags whose argument is free text, which may look like a flag.
func takesText(flag string) bool {
	switch flag {
	case "--comment", "--log-prefix", "--nflog-prefix", "--name", "--string", "-j", "-g":
		return true
	}
	return false
}

func splitOptions(s string) ([]option, error) {
	options := make([]option, 0, 12)
	not := false
	for strings.TrimLeft(s, " \t") != "" {
		t, rest, err := nextToken(s)
		if err != nil {
			return nil, err
		}
		s = rest
		last := len(options) - 1
		switch text := t.quoted || last >= 0 && options[last].args == nil && takesText(options[last].flag); {
		case !text && t.text == "!":
			not = true
		case !text && strings.HasPrefix(t.text, "-"):
			options, not = append(options, option{flag: t.text, not: not}), false
		case last < 0:
			return nil, errors.New("the rule does not start with an option")
		default:
			options[last].args = append(options[last].args, t.text)
		}
	}
	return options, nil
}
