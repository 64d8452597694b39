package iptsave

import (
	"strings"

	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/xtables"
)

// ruleParser builds one table's rules, one at a time. Every string that it keeps
// is a copy, so that a rule does not hold on to the whole dump.
type ruleParser struct {
	xtables.Builder
	// chain returns the lasting copy of a declared chain's name, or "".
	chain func(string) string

	// These are the current rule's, and their memory serves the next.
	comment string
	options []option
	// invalid is set by an argument that can't be read.
	invalid bool
}

// parse reads what follows "-A CHAIN". Options that it doesn't know make the rule opaque.
func (p *ruleParser) parse(chain, text string, sum uint64) (ruleset.Rule, error) {
	options, err := splitOptions(p.options[:0], text)
	if err != nil {
		return ruleset.Rule{}, err
	}
	p.Begin(p.Family, sum)
	p.comment, p.options = "", options
	// The target runs last, wherever it is written.
	var target []option
	for len(options) > 0 {
		// Long options belong to the match or target before them.
		n := 1
		for n < len(options) && strings.HasPrefix(options[n].flag, "--") {
			n++
		}
		if head := options[0]; head.flag == "-j" || head.flag == "-g" {
			target = options[:n]
		} else {
			p.test(head, options[1:n])
		}
		options = options[n:]
	}
	if target != nil {
		if err := p.target(chain, target[0], target[1:]); err != nil {
			return ruleset.Rule{}, err
		}
	}
	return p.End(p.comment), nil
}

func (p *ruleParser) test(head option, rest []option) {
	p.invalid = false
	switch head.flag {
	case "-m":
		p.match(head.arg, rest)
		return
	case "-s":
		p.Add(p.network(ruleset.FieldSrc, head))
	case "-d":
		p.Add(p.network(ruleset.FieldDst, head))
	case "-p":
		if protocol, known := parseProtocol(head.arg); !known {
			p.Always(head.not)
		} else if protocol != 0 {
			p.Add(ruleset.ProtocolIs{Protocol: protocol, Not: head.not})
		}
	case "-i", "-o":
		if name, prefix := interfaceName(head.arg); name != "" || head.not {
			p.Add(ruleset.OnInterface{Name: name, Prefix: prefix, Out: head.flag == "-o", Not: head.not})
		}
	case "-f":
		p.Always(head.not)
	case "-c": // counters
	default:
		p.Opaque("option " + head.flag)
	}
	if p.invalid {
		p.Opaque("address " + head.arg)
	}
	if len(rest) > 0 { // as in "-p tcp --dport 80"
		p.match(head.arg, rest)
	}
}
