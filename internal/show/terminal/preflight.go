package terminal

import (
	"bytes"
	"encoding/json"
	"slices"
)

// Preflight is the result of the preflight command. Its JSON fields are public.
type Preflight struct {
	Node     string `json:"node"`
	FromMode string `json:"from_mode"`
	ToMode   string `json:"to_mode"`
	// Ready is nil if it can't be told.
	Ready     *bool              `json:"ready"`
	Findings  []PreflightFinding `json:"findings"`
	Undecided []Connections      `json:"undecided"`
	Notes     []string           `json:"notes"`
}

// Connections is the part that a finding and a difference share. Family and From are empty where all are meant.
type Connections struct {
	Family      string   `json:"ip_family,omitempty"`
	From        string   `json:"from,omitempty"`
	Frontends   int      `json:"frontends"`
	Services    []string `json:"services"`
	Rule        Rule     `json:"rule"`
	Description string   `json:"description"`
}

// Rule is a rule, or else a setting. A missing route has only its text.
type Rule struct {
	Backend string `json:"backend,omitempty"`
	Table   string `json:"table,omitempty"`
	Chain   string `json:"chain,omitempty"`
	Text    string `json:"text,omitempty"`
	Setting string `json:"setting,omitempty"`
}

// The severities of a finding.
const (
	Breaks  = "breaks"
	Changes = "changes"
)

// PreflightFinding is one thing that a change of mode would make different.
type PreflightFinding struct {
	Severity string `json:"severity"`
	// MayBreak is set for a change that keeps the node from being called ready.
	MayBreak bool   `json:"may_break,omitempty"`
	Cause    string `json:"cause"`
	Connections
	Evidence string   `json:"evidence,omitempty"`
	Advice   string   `json:"advice,omitempty"`
	Remedy   []string `json:"remedy"`
	// Config is a part of kube-proxy's configuration.
	Config json.RawMessage `json:"kube_proxy_config"`
}

// IsMinor reports whether a node can be ready in spite of the finding.
func (f *PreflightFinding) IsMinor() bool { return f.Severity == Changes && !f.MayBreak }

// Commands returns the findings' remedies, each once.
func (r *Preflight) Commands() []string {
	commands := []string{}
	for _, f := range r.Findings {
		for _, command := range f.Remedy {
			if !slices.Contains(commands, command) {
				commands = append(commands, command)
			}
		}
	}
	return commands
}

// Preflight adds whether a node is ready, why, and what to do first.
func (p *Printer) Preflight(r *Preflight) {
	name, from := r.Node, ""
	if name == "" {
		name = "The node"
	}
	if r.FromMode != "" {
		from = " from " + r.FromMode
	}
	switch {
	case r.Ready == nil:
		p.Line("%s may not be ready to move%s to %s mode: it can't be told.", name, from, r.ToMode)
	case r.FromMode == r.ToMode:
		p.Line("%s is in %s mode already.", name, r.ToMode)
	case *r.Ready:
		p.Line("%s is ready to move%s to %s mode: nothing that is seen in use would break.", name, from, r.ToMode)
	default:
		p.Line("%s is not ready to move%s to %s mode.", name, from, r.ToMode)
	}
	var advice []string
	for i := range r.Findings {
		f := &r.Findings[i]
		if p.PreflightFinding("", f); !f.IsMinor() && f.Advice != "" && !slices.Contains(advice, f.Advice) {
			advice = append(advice, f.Advice)
			p.Line("  %s", f.Advice)
		}
	}
	p.Undecided("", r.Undecided)
	commands := r.Commands()
	if len(commands) > 0 {
		p.Line("# As root on the node, before the move. Until then they change nothing:")
	}
	for _, command := range commands {
		p.Line("  %s", command)
	}
	p.Notes(r.Notes)
}

// PreflightFinding adds a finding without its advice and commands. One that is minor takes one line.
func (p *Printer) PreflightFinding(indent string, f *PreflightFinding) {
	var config bytes.Buffer
	if json.Compact(&config, f.Config) != nil || config.String() == "{}" {
		config.Reset()
	}
	const setting = "kube-proxy's configuration needs"
	switch {
	case f.IsMinor() && config.Len() > 0:
		p.Line("%sChanges: %s To keep that, %s %s [%s]", indent, Sentence(f.Description), setting, &config, f.Cause)
		return
	case f.IsMinor():
		p.Line("%sChanges: %s [%s]", indent, Sentence(f.Description), f.Cause)
		return
	case f.MayBreak:
		p.Line("%sMay break: %s [%s]", indent, Sentence(f.Description), f.Cause)
	default:
		p.Line("%sBreaks: %s [%s]", indent, Sentence(f.Description), f.Cause)
	}
	if f.Evidence != "" {
		p.Line("%s  %s", indent, Sentence(f.Evidence))
	}
	if config.Len() > 0 {
		p.Line("%s  %s %s", indent, setting, &config)
	}
}

// Undecided adds the first few things that can't be told.
func (p *Printer) Undecided(indent string, all []Connections) {
	for _, u := range all[:min(len(all), MaxListed)] {
		p.Line("%sCan't tell: %s", indent, Sentence(u.Description))
	}
	if more := len(all) - MaxListed; more > 0 {
		p.Line("%sCan't tell of %d more; --output=json lists them all.", indent, more)
	}
}

// Notes adds clauses that qualify a result.
func (p *Printer) Notes(notes []string) {
	for _, note := range notes {
		p.Line("Note: %s.", note)
	}
}
