package explain

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/follow"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/trace"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/show/ruletext"
)

// traceWords words the steps and conclusions of traces, for text and JSON alike.
type traceWords struct {
	*follow.Traces
	rules *ruletext.Book
	ctx   context.Context
	// lines keeps each rule's shortened text, since a rule that picks among 5,000 endpoints is in 5,000 steps.
	lines map[ruleset.RuleRef]string
	// endpoints keeps what has been looked up of each Service's.
	endpoints map[serviceInFamily]serviceEndpoints
}

func newTraceWords(ctx context.Context, all *follow.Traces, rules *ruletext.Book) *traceWords {
	return &traceWords{
		Traces: all, rules: rules, ctx: ctx, lines: map[ruleset.RuleRef]string{},
		endpoints: map[serviceInFamily]serviceEndpoints{},
	}
}

// rule returns a step's line in the output of its backend's tool.
func (w *traceWords) rule(t *follow.Trace, s trace.Step) string {
	switch {
	case s.Route != nil:
		return routeText(s)
	case s.Rule.Position == 0 && s.Basis == netfilter.Guess && s.Action == nil:
		return "[" + s.Assumed + "]"
	case follow.IsGap(s) && s.Hook == ruleset.Postrouting:
		return "[no rule in the postrouting hook masquerades the connection]"
	case follow.IsGap(s):
		return fmt.Sprintf("[nothing in the %v hook leads to kube-proxy's rules]", s.Hook)
	case s.Rule.Table.Engine == ruleset.IPVS:
		if _, found := s.Action.(*ruleset.Balance); found {
			return ruletext.VirtualServer(keyOf(t.Frontend))
		}
		return "[no virtual server matches]"
	case s.Rule.Position == 0 && (s.Action == ruleset.Drop || s.Action == ruleset.Accept):
		return ruletext.Policy(s.Rule, s.Action == ruleset.Drop)
	case s.Rule.Position == 0:
		return "[no rule takes the connection]"
	}
	ref := s.Rule
	if _, ok := w.lines[ref]; !ok {
		w.lines[ref] = shorten(w.rules.Text(w.ctx, ref))
	}
	return w.lines[ref]
}

func keyOf(fe service.Frontend) ruleset.Key {
	return ruleset.Key{Dst: fe.Addr, Protocol: fe.Protocol, Port: fe.Port}
}

// routeText words a routing decision as "ip route" or "ip rule" would.
func routeText(s trace.Step) string {
	way := s.Route
	switch {
	case way.Rule == nil && way.Refuses():
		return "[no route]"
	case way.Rule == nil:
		return "[some route]"
	case way.Route == nil:
		return fmt.Sprintf("[ip rule %d: %s]", way.Rule.Priority, way.Kind)
	}
	text := way.Route.To.String()
	if way.Kind != routing.Unicast {
		text = string(way.Kind) + " " + text
	}
	if way.Hop.Gateway.IsValid() {
		text += " via " + way.Hop.Gateway.String()
	}
	if s.Interface != "" {
		text += " dev " + s.Interface
	}
	return fmt.Sprintf("[ip rule %d, table %d: %s]", way.Rule.Priority, way.Route.Table, text)
}

// shorten cuts a long list in braces. What comes before the cut can still be searched for.
func shorten(rule string) string {
	const most, kept = 16, 2
	head, rest, _ := strings.Cut(rule, " { ")
	list, tail, _ := strings.Cut(rest, " }")
	members := strings.Split(list, ", ")
	if len(members) <= most {
		return rule
	}
	return fmt.Sprintf("%s { %s, … %d more }%s", head, strings.Join(members[:kept], ", "), len(members)-kept, tail)
}

// element returns the element of a map that a step found.
func element(s trace.Step) string {
	if s.Element == nil || s.Rule.Table.Engine == ruleset.IPVS {
		return ""
	}
	return ruletext.Element(s.Fields, s.Element)
}

// realServer returns the line of the server that IPVS picked for a branch, if it did.
func realServer(t *follow.Trace, e trace.End) string {
	for _, i := range e.Steps {
		if b, ok := t.Steps[i].Action.(*ruleset.Balance); ok && slices.Contains(b.Servers, e.Endpoint) {
			return ruletext.RealServer(keyOf(t.Frontend), b, slices.Index(b.Servers, e.Endpoint))
		}
	}
	return ""
}

func stepAction(s trace.Step) string {
	if s.Skipped {
		return "skip"
	}
	return ruleAction(s)
}

// ruleAction returns what a step does when it matches.
func ruleAction(s trace.Step) string {
	switch a := s.Action.(type) {
	case ruleset.Jump:
		return "jump " + string(a)
	case ruleset.Goto:
		return "goto " + string(a)
	case ruleset.DNAT:
		if to := netip.AddrPort(a); !to.Addr().IsValid() {
			return "redirect"
		} else if to.Port() == 0 {
			return "dnat " + to.Addr().String()
		}
		return "dnat " + netip.AddrPort(a).String()
	case ruleset.DNATRange:
		return fmt.Sprintf("dnat %v-%v", a.From, a.To)
	case ruleset.SNAT:
		return "masquerade"
	case *ruleset.Balance:
		if len(a.Servers) == 0 {
			return "reject"
		}
		return "balance"
	case ruleset.Verdict:
		return map[ruleset.Verdict]string{
			ruleset.Continue: "continue", ruleset.Accept: "accept", ruleset.Drop: "drop", ruleset.Reject: "reject",
			ruleset.Return: "return", ruleset.Queue: "unknown",
		}[a]
	case nil:
		if s.Route != nil {
			return "route"
		}
		if s.Rule.Position == 0 && s.Basis == netfilter.Known {
			return "return"
		}
		return "continue"
	}
	return "unknown"
}

// assumption says what had to be assumed at a step, if anything.
func assumption(s trace.Step) string {
	switch {
	case s.Basis == netfilter.Known:
		return ""
	case s.Basis == netfilter.OrdinaryClient && s.Skipped:
		return "not matched by an ordinary, first client: " + s.Assumed
	case s.Basis == netfilter.OrdinaryClient:
		return "matched by an ordinary, first client: " + s.Assumed
	case s.Rule.Position == 0:
		return "can't be judged"
	case s.Skipped:
		return "can't be judged, and here doesn't match: " + s.Assumed
	}
	return "can't be judged, and here matches: " + s.Assumed
}

// listCommand returns the command that lists a rule's table.
func (w *traceWords) listCommand(ref ruleset.RuleRef) string {
	program := inet.PerFamily[string]{"iptables", "ip6tables"}[ref.Table.Family]
	switch toolName(w.Report, ref.Table) {
	case dataplane.BackendIPVS:
		return "ipvsadm --save -n"
	case dataplane.BackendLegacy:
		return program + "-legacy-save -t " + ref.Table.Name
	case dataplane.BackendIPTNFT:
		return program + "-nft-save -t " + ref.Table.Name
	case dataplane.BackendNFTables:
		if !ruletext.IsNFTName(ref.Table.Name) {
			return "nft list ruleset " + ruletext.NFTFamily(ref.Table)
		}
		return "nft list table " + ruletext.NFTTable(ref.Table)
	default: // a dump that doesn't say which iptables made it
		return program + "-save -t " + ref.Table.Name
	}
}
