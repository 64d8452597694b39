package explain

import (
	"cmp"
	"fmt"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/trace"
	"proxyhealth_exporter/internal/judge/whatif"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/show/report"
	"proxyhealth_exporter/internal/show/terminal"
)

// Rules is a report with the means to word any rule of its node.
type Rules struct {
	*report.Report
	// Text returns a rule's line.
	Text func(ruleset.RuleRef) string
}

func (r Rules) rule(ref ruleset.RuleRef) terminal.Rule {
	if ref.IsZero() {
		return terminal.Rule{}
	}
	return ruleOf(r.Report, ref, r.Text(ref))
}

// name points a reader at a rule by its words, since its position differs between states.
func (r Rules) name(ref ruleset.RuleRef) string {
	rule, kind := r.rule(ref), "a rule"
	if ref.Position == 0 {
		kind = "the policy"
	}
	return fmt.Sprintf("%s in chain %s of %s table %s (%s)", kind, rule.Chain, rule.Backend, rule.Table, rule.Text)
}

// connectionsOf returns the fields that say which connections are meant.
func connectionsOf(f inet.Family, c *whatif.Calls) terminal.Connections {
	out := terminal.Connections{Family: f.String(), From: originFlag(c.From), Services: []string{}}
	for _, t := range c.Targets {
		if t.Use != whatif.ForOther {
			out.Frontends++
		}
	}
	for _, name := range c.Services() {
		out.Services = append(out.Services, name.String())
	}
	return out
}

// callsText names some connections, as in "IPv4 connections from pods to shop/cart (10.96.0.7:80/TCP) and 2 other frontends".
func callsText(f inet.Family, c *whatif.Calls) string {
	from, t, more := c.From.String(), &c.Targets[0], len(c.Targets)-1
	if c.Client.IsValid() {
		from += ", such as " + c.Client.String() + ","
	}
	to, one, many := fmt.Sprintf("%s (%s)", portName(t.Owner), frontendName(t.Frontend)), "other frontend", "other frontends"
	switch t.Use {
	case whatif.ForOther:
		return fmt.Sprintf("%v connections from %s that are for no Service, such as to %v,", f, from, t.Frontend)
	case whatif.ToHealthCheck:
		to, one, many = "the healthCheckNodePort of "+to, "other", "others"
	case whatif.ToService:
	}
	if more > 0 {
		to += " and " + count(more, one, many)
	}
	return fmt.Sprintf("%v connections from %s to %s", f, from, to)
}

// endingText says how connections end, after "are" or "would be".
func (r Rules) endingText(e *trace.Ending, ownRule bool) string {
	by, packets := "", ""
	if !e.Rule.IsZero() && (ownRule || !e.Own) {
		by = " by " + r.name(e.Rule)
	}
	if what := stoppedPackets(&e.Block, "", "their replies"); what != "" {
		packets = ", which stops " + what
	}
	switch e.Cause {
	case service.CauseFirewall:
		return "stopped" + by + packets
	case service.CauseRefused:
		return "refused" + cmp.Or(by, " by kube-proxy's rules")
	case service.CauseUntranslated:
		if by != "" {
			return "kept from kube-proxy's rules" + by
		}
		return "sent nowhere, since no rule of kube-proxy's takes them"
	case service.CauseUnwantedEndpoint:
		return fmt.Sprintf("sent to %v, which is no endpoint of theirs,%s", e.Server, cmp.Or(by, " by kube-proxy's rules"))
	case service.CauseUnmasqueraded:
		return fmt.Sprintf("sent to %v on another node%s without masquerading, so that their replies don't come back", e.Server, by)
	case service.CauseOtherNAT:
		return fmt.Sprintf("sent to %v%s", e.Server, by)
	case service.CauseUntracked:
		return "kept from being translated" + by
	case service.CauseNoRoute:
		return "without a route " + routeTarget(&e.Block)
	case service.CauseHairpinOff:
		return "stopped by a port of the bridge that has hairpin mode off"
	case service.CauseWrongAddress:
		return "answered from an address that the client doesn't expect"
	default:
		return "stopped by the setting " + e.Setting
	}
}

func sourceText(c *whatif.Change) string {
	if c.Blamed() == &c.After && c.After.Masqueraded > c.Before.Masqueraded {
		return "masqueraded, which hides the client's address"
	}
	return "left with the client's own address, and no longer masqueraded"
}

func (r Rules) undecided(f inet.Family, u *whatif.Undecided) terminal.Connections {
	out := connectionsOf(f, &u.Calls)
	out.Rule = r.rule(u.Rule)
	switch calls := callsText(f, &u.Calls); {
	case u.What == "":
		out.Description = calls + " have more kinds of client than can be tried"
	case u.Rule.IsZero():
		out.Description = fmt.Sprintf("%s depend on %s", calls, u.What)
	default:
		out.Description = fmt.Sprintf("%s depend on %s, in %s", calls, u.What, r.name(u.Rule))
	}
	return out
}

// notCompared says why nothing is known of a family's connections.
func notCompared(r *report.Report, f inet.Family, when string) terminal.Connections {
	family := &r.Families[f]
	text := fmt.Sprintf("%v is %s%s: %s", f, family.State(), when, Message(r, family))
	if family.Err != nil {
		text += ": " + Detail(r, family)
	}
	return terminal.Connections{Family: f.String(), Services: []string{}, Description: text}
}

// list joins a few names. A fourth is named, since it takes no more room than "1 more".
func list(names []string) string {
	const few = 3
	if len(names) == few+1 {
		return joinAnd(names)
	}
	return joinFirst(names, few)
}
