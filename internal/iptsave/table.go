// Package iptsave parses what iptables prints: the listing of one table from
// "iptables -S", and whole dumps from iptables-save.
package iptsave

import (
	"errors"
	"fmt"
	"strings"

	"github.com/cespare/xxhash/v2"

	"proxyhealth_exporter/internal/ruleset"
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
	entries int
}

type listedChain struct {
	name   string // a copy that outlasts the text, once one is needed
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

// Entries returns how many entries the kernel would hold for the listing: one
// for each rule and policy, two for any other chain, and an end marker.
func (l *Listing) Entries() int { return l.entries + 1 }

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
	l.entries++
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
	l.entries++
	if policy == "-" {
		policy = ""
		l.entries++
	}
	l.chains[name] = &listedChain{policy: policy}
	return nil
}

// Table decodes the listing. Whatever is unchanged from previous, which may be
// nil, is shared with it; if that is everything, the result is previous itself.
func (l *Listing) Table(id ruleset.TableID, previous *ruleset.Table) (*ruleset.Table, error) {
	if previous == nil {
		previous = &ruleset.Table{ID: id}
	}
	parser := ruleParser{chain: func(name string) string {
		listed := l.chains[name]
		if listed == nil {
			return ""
		}
		if listed.name == "" {
			if c := previous.Chains.Get(name); c != nil {
				return c.Name
			}
			listed.name = strings.Clone(name)
		}
		return listed.name
	}}

	chains, changed := previous.Chains.Edit(), false
	for name := range previous.Chains.All() {
		if l.chains[name] == nil {
			chains.Set(name, nil)
			changed = true
		}
	}
	var first *LineError
	for name, listed := range l.chains {
		if !id.Matters(name) {
			continue
		}
		old := previous.Chains.Get(name)
		base := baseOf(id.Name, name, listed.policy)
		if old != nil && listed.same(old, base) {
			continue
		}
		rules, err := listed.decode(old, &parser)
		if err != nil && (first == nil || err.Line < first.Line) {
			first = err
		}
		c := &ruleset.Chain{Name: parser.chain(name), Base: base, Rules: rules}
		chains.Set(c.Name, c)
		changed = true
	}
	switch {
	case first != nil:
		return nil, first
	case !changed:
		return previous, nil
	}
	return &ruleset.Table{ID: id, Chains: chains.Freeze()}, nil
}

func (c *listedChain) same(old *ruleset.Chain, base *ruleset.Base) bool {
	if len(old.Rules) != len(c.rules) || (base == nil) != (old.Base == nil) || base != nil && *base != *old.Base {
		return false
	}
	for i, r := range c.rules {
		if old.Rules[i].Sum != xxhash.Sum64String(r.text) {
			return false
		}
	}
	return true
}

func (c *listedChain) decode(old *ruleset.Chain, parser *ruleParser) ([]ruleset.Rule, *LineError) {
	known := map[uint64]*ruleset.Rule{}
	if old != nil {
		for i := range old.Rules {
			known[old.Rules[i].Sum] = &old.Rules[i]
		}
	}
	rules := make([]ruleset.Rule, len(c.rules))
	for i, r := range c.rules {
		sum := xxhash.Sum64String(r.text)
		if rule := known[sum]; rule != nil {
			rules[i] = *rule
			continue
		}
		var err error
		if rules[i], err = parser.parse(r.text, sum); err != nil {
			return nil, &LineError{r.line, err}
		}
	}
	return rules, nil
}

func baseOf(table, chain, policy string) *ruleset.Base {
	for hook := range ruleset.HookCount {
		if policy == "" || chain != strings.ToUpper(hook.String()) {
			continue
		}
		b := &ruleset.Base{Hook: hook, NAT: table == ruleset.NATTable, Drops: policy == "DROP"}
		if b.Redirects() {
			b.Priority = ruleset.DNATPriority
		} else if b.NAT {
			b.Priority = -ruleset.DNATPriority
		}
		return b
	}
	return nil
}
