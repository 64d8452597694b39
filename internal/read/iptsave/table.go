// Package iptsave parses what iptables prints: the listing of one table from
// "iptables -S", and whole dumps from iptables-save.
package iptsave

import (
	"errors"
	"fmt"
	"maps"
	"strings"

	"github.com/cespare/xxhash/v2"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/ruleset"
)

// LineError is a problem at a line of the input.
type LineError struct {
	Line int
	Err  error
}

func (e *LineError) Error() string { return fmt.Sprintf("line %d: %v", e.Line, e.Err) }
func (e *LineError) Unwrap() error { return e.Err }

// Listing is the text of one table, sorted by chain.
type Listing struct {
	chains map[string]*listedChain
	// partial is a rule that so far ends inside a quotation.
	partial listedRule
}

type listedChain struct {
	policy string // empty unless built in
	rules  []listedRule
}

type listedRule struct {
	text string
	line int
}

// maxRuleLength is far above any rule that iptables accepts.
const maxRuleLength = 64 << 10

// linesPerChain is about what kube-proxy's tables have.
const linesPerChain = 4

// ParseListing reads the output of "iptables -S".
func ParseListing(lines []string) (*Listing, error) {
	l := &Listing{chains: make(map[string]*listedChain, len(lines)/linesPerChain)}
	for i, line := range lines {
		if err := l.add(line, i+1); err != nil {
			return nil, err
		}
	}
	if l.partial.text != "" {
		return nil, &LineError{l.partial.line, errOpenQuote}
	}
	return l, nil
}

func (l *Listing) add(line string, number int) error {
	if l.partial.text != "" {
		line, number, l.partial = l.partial.text+"\n"+line, l.partial.line, listedRule{}
	}
	if continues(line) {
		if len(line) > maxRuleLength {
			return &LineError{number, errOpenQuote}
		}
		l.partial = listedRule{line, number}
		return nil
	}
	if err := l.statement(strings.TrimSpace(line), number); err != nil {
		return &LineError{number, err}
	}
	return nil
}

func cutWord(s string) (word, rest string) {
	end := wordEnd(s)
	return s[:end], skipBlanks(s[end:])
}

func (l *Listing) statement(line string, number int) error {
	verb, rest := cutWord(line)
	if strings.HasPrefix(verb, "[") && strings.HasSuffix(verb, "]") { // counters
		verb, rest = cutWord(rest)
	}
	name, args := cutWord(rest)
	switch {
	case verb == "" && line == "", strings.HasPrefix(verb, "#"):
		return nil
	case strings.HasPrefix(verb, ":"):
		return l.declare(verb[1:], name)
	case verb == "-N":
		return l.declare(name, "-")
	case verb == "-P":
		policy, _ := cutWord(args)
		return l.declare(name, policy)
	case verb != "-A":
		return fmt.Errorf("not a chain or a rule: %.60q", line)
	}
	c := l.chains[name]
	if c == nil {
		return fmt.Errorf("chain %.60q is not declared", name)
	}
	c.rules = append(c.rules, listedRule{args, number})
	return nil
}

func (l *Listing) declare(name, policy string) error {
	switch {
	case name == "" || policy != "-" && policy != "ACCEPT" && policy != "DROP":
		return errors.New("a chain needs a name and a policy")
	case l.chains[name] != nil:
		return fmt.Errorf("chain %.60q is declared twice", name)
	case l.chains == nil:
		l.chains = map[string]*listedChain{}
	}
	if policy == "-" {
		policy = ""
	}
	l.chains[name] = &listedChain{policy: policy}
	return nil
}

// Table decodes the listing. Whatever is unchanged from previous, which may be
// nil, is shared with it; if that is everything, the result is previous itself.
func (l *Listing) Table(id ruleset.TableID, previous *ruleset.Table) (*ruleset.Table, error) {
	d := l.decoding(id, previous)
	find := func(name string) (*rawChain, bool) { return d.chains[name], d.chains[name] != nil }
	table := dataplane.Assemble(id, dataplane.RawChains[*rawChain]{All: maps.All(d.chains), Find: find}, previous)
	if d.first != nil {
		return nil, d.first
	}
	return table, nil
}

// Decoder returns the means to decode any one chain. A chain with a line that can't be read is nil.
func (l *Listing) Decoder(id ruleset.TableID) dataplane.ChainDecoder {
	d := l.decoding(id, nil)
	return func(name string) *ruleset.Chain {
		if d.chains[name] == nil {
			return nil
		}
		d.first = nil
		if c := dataplane.DecodeChain(id, d.chains[name]); d.first == nil {
			return c
		}
		return nil
	}
}

func (l *Listing) decoding(id ruleset.TableID, previous *ruleset.Table) *decoding {
	d := &decoding{chains: make(map[string]*rawChain, len(l.chains))}
	if previous != nil {
		d.previous = *previous
	}
	d.parser.Family = id.Family
	d.parser.chain = func(name string) string {
		if c := d.chains[name]; c != nil {
			return c.Name()
		}
		return ""
	}
	for name, listed := range l.chains {
		d.chains[name] = &rawChain{decoding: d, listedChain: listed, name: name}
	}
	return d
}

// decoding is what the chains of one table share while they are decoded.
type decoding struct {
	chains   map[string]*rawChain
	previous ruleset.Table
	parser   ruleParser
	// first is the error at the lowest line.
	first *LineError
}

// rawChain is a [dataplane.RawChain] in text.
type rawChain struct {
	*decoding
	*listedChain
	name string
	// copied is set once name outlasts the text.
	copied bool
}

func (c *rawChain) Name() string {
	if c.copied {
		return c.name
	}
	if old := c.previous.Chains.Get(c.name); old != nil {
		return old.Name
	}
	c.name, c.copied = strings.Clone(c.name), true
	return c.name
}

func (c *rawChain) Policy() string   { return c.policy }
func (c *rawChain) Len() int         { return len(c.rules) }
func (c *rawChain) Sum(i int) uint64 { return xxhash.Sum64String(c.rules[i].text) }

func (c *rawChain) Decode(i int, sum uint64) ruleset.Rule {
	rule, err := c.parser.parse(c.name, c.rules[i].text, sum)
	if line := c.rules[i].line; err != nil && (c.first == nil || line < c.first.Line) {
		c.first = &LineError{line, err}
	}
	return rule
}
