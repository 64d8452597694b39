package iptsave

import (
	"errors"
	"slices"
	"strings"
)

var errOpenQuote = errors.New("a quotation is not closed")

type token struct {
	text   string
	quoted bool
}

// skipBlanks and wordEnd run for every word of a dump, where strings' cutsets cost more than the search.
func skipBlanks(s string) string {
	for s != "" && (s[0] == ' ' || s[0] == '\t') {
		s = s[1:]
	}
	return s
}

func wordEnd(s string) (end int) {
	for end < len(s) && s[end] != ' ' && s[end] != '\t' {
		end++
	}
	return end
}

// nextToken splits off one word. As in iptables' output, a quote counts only at a word's start.
func nextToken(s string) (t token, rest string, err error) {
	s = skipBlanks(s)
	if !strings.HasPrefix(s, `"`) {
		end := wordEnd(s)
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

// Words splits a rule's line into the arguments that iptables would be given.
func Words(line string) (words []string, _ error) {
	for line = skipBlanks(line); line != ""; line = skipBlanks(line) {
		t, rest, err := nextToken(line)
		if err != nil {
			return nil, err
		}
		words, line = append(words, t.text), rest
	}
	return words, nil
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

// option is a flag with its first two arguments, such as "! --dport 80".
type option struct {
	flag, arg, second string
	hasArg, not       bool
}

func find(options []option, flag string) (option, bool) {
	if i := slices.IndexFunc(options, func(o option) bool { return o.flag == flag }); i >= 0 {
		return options[i], true
	}
	return option{}, false
}

// either returns the option with one of two flags, and whether that is the first.
func either(options []option, first, second string) (o option, isFirst bool) {
	if o, isFirst = find(options, first); !isFirst {
		o, _ = find(options, second)
	}
	return o, isFirst
}

// argOf returns a flag's first argument, or "".
func argOf(options []option, flag string) string {
	o, _ := find(options, flag)
	return o.arg
}

func has(options []option, flag string) bool {
	_, found := find(options, flag)
	return found
}

func hasOnly(options []option, flags ...string) bool {
	return !slices.ContainsFunc(options, func(o option) bool { return !slices.Contains(flags, o.flag) })
}

// takesText lists the flags whose argument is free text, which may look like a flag.
func takesText(flag string) bool {
	switch flag {
	case "--comment", "--log-prefix", "--nflog-prefix", "--name", "--string", "-j", "-g":
		return true
	}
	return false
}

// splitOptions appends a rule's options to a buffer.
func splitOptions(options []option, s string) ([]option, error) {
	not := false
	for s = skipBlanks(s); s != ""; s = skipBlanks(s) {
		t, rest, err := nextToken(s)
		if err != nil {
			return nil, err
		}
		s = rest
		last := len(options) - 1
		switch text := t.quoted || last >= 0 && !options[last].hasArg && takesText(options[last].flag); {
		case !text && t.text == "!":
			not = true
		case !text && strings.HasPrefix(t.text, "-"):
			options, not = append(options, option{flag: t.text, not: not}), false
		case last < 0:
			return nil, errors.New("the rule does not start with an option")
		case !options[last].hasArg:
			options[last].arg, options[last].hasArg = t.text, true
		case options[last].second == "":
			options[last].second = t.text
		}
	}
	return options, nil
}
