package explain

import (
	"cmp"
	"fmt"
	"time"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/remedy"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/show/report"
	"proxyhealth_exporter/internal/show/terminal"
)

type block struct {
	Cause       service.Cause `json:"cause"`
	From        string        `json:"from"`
	Frontends   int           `json:"frontends"`
	Rule        terminal.Rule `json:"rule"`
	Since       time.Time     `json:"since,omitzero"`
	ChangedBy   *edit         `json:"changed_by,omitempty"`
	Description string        `json:"description"`
}

func blocksOf(r *report.Report, f *report.Family) []block {
	blocks := []block{}
	for _, b := range f.Blocks {
		out := block{
			Cause: b.Cause, From: originFlag(b.Origin), Frontends: b.Frontends, Rule: terminal.Rule{Setting: b.Setting},
			ChangedBy: newEdit(b.ChangedBy), Description: Block(r, b),
		}
		if r.Saved == nil {
			out.Since = b.Since.UTC()
		}
		if ref := b.Rule; !ref.IsZero() {
			out.Rule = ruleOf(r, ref, r.RuleText[ref])
		} else if b.Cause == service.CauseNoRoute {
			out.Rule.Text = missingRoute(b)
		}
		blocks = append(blocks, out)
	}
	return blocks
}

func ruleOf(r *report.Report, ref ruleset.RuleRef, text string) terminal.Rule {
	return terminal.Rule{Backend: string(toolName(r, ref.Table)), Table: ref.Table.Name, Chain: ref.Chain, Text: text}
}

// originFlag spells an origin as --from takes it.
func originFlag(o service.Origin) string {
	switch o {
	case service.FromOutside:
		return "outside"
	case service.FromPod:
		return "pod"
	default:
		return "node"
	}
}

// ruleName points a reader at a rule, with its own words where the report has them.
func ruleName(r *report.Report, ref ruleset.RuleRef) string {
	name := fmt.Sprintf("rule %d", ref.Position)
	if ref.Position == 0 {
		name = "policy"
	}
	name += fmt.Sprintf(" in chain %s of %s table %s", ref.Chain, toolName(r, ref.Table), ref.Table.Name)
	if text := r.RuleText[ref]; text != "" {
		name += " (" + text + ")"
	}
	return name
}

// Block says in one sentence what a block stops, and how.
func Block(r *report.Report, b compare.Block) string {
	example := fmt.Sprintf("%s (%s)", portName(b.Owner), frontendName(b.Example))
	if b.Frontends > 1 {
		example += " and " + count(b.Frontends-1, "other frontend", "other frontends")
	}
	return fmt.Sprintf("connections from %v to %s are blocked: %s", b.Origin, example, whyBlocked(r, b))
}

func whyBlocked(r *report.Report, b compare.Block) (why string) {
	switch packets := stoppedPackets(&b.Block, "they", "their replies"); b.Cause {
	case service.CauseFirewall:
		owner := cmp.Or(string(remedy.FirewallOf(&r.Families[inet.FamilyOf(b.Example.Addr)], b.Rule)), "the firewall")
		why = packets + " are stopped by " + owner + "'s " + ruleName(r, b.Rule)
	case service.CauseUntracked:
		b.Reply = b.Reply || !b.ToFrontend // a zone lets the first packet be translated, and hides that from the reply
		why = packets + " are not translated, because of NOTRACK or a conntrack zone in " + ruleName(r, b.Rule)
	case service.CauseReversePath:
		why = fmt.Sprintf("%s are dropped because the route back to the sender is by another interface (%s)",
			packets, b.Setting)
	case service.CauseForwardingOff:
		why = fmt.Sprintf("forwarding is off (%s)", b.Setting)
	case service.CauseBridgeNetfilterOff:
		why = fmt.Sprintf("replies across the pods' bridge skip netfilter, and are not translated (%s)", b.Setting)
	case service.CauseNoRoute:
		why = "there is " + missingRoute(b)
	default: // only a trace has the others
	}
	if b.ChangedBy != nil {
		why += "; " + editedText(b.ChangedBy)
	}
	return why
}

// stoppedPackets names the packets that a block stops. The connection's own are called requests or replies.
func stoppedPackets(b *service.Block, requests, replies string) string {
	switch {
	case b.Discovery:
		return "the packets of IPv6 neighbour discovery"
	case b.Tunnel != "":
		return "the packets of the tunnel " + b.Tunnel
	case b.Reply:
		return replies
	}
	return requests
}

func missingRoute(b compare.Block) string {
	switch {
	case b.Tunnel != "" || b.Reply:
		return "no usable route " + routeTarget(&b.Block)
	case b.ToFrontend:
		return "no usable route to " + b.Example.Addr.String()
	}
	return "no usable route to any endpoint"
}
