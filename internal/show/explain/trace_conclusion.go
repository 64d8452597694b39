package explain

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/follow"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/trace"
	"proxyhealth_exporter/internal/judge/verdict"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/show/report"
	"proxyhealth_exporter/internal/show/terminal"
)

// conclusion says what becomes of a connection, and why that is right or wrong.
func (w *traceWords) conclusion(t *follow.Trace) string {
	got := fate(t.Outcome.Verdicts, t.Outcome.Endpoints, shownEndpoints)
	if t.Direct {
		got = "goes straight to the endpoint"
	}
	if t.Outcome.Affinity > 0 {
		got += ", with affinity for " + span(t.Outcome.Affinity)
	}
	switch t.Result {
	case follow.Wrong:
		return "the frontend " + whatIsWrong(w.Report, &compare.Mismatch{Diff: t.Diff, Leftover: t.Leftover})
	case follow.Blocked:
		i := slices.IndexFunc(t.Ends, func(e trace.End) bool { return e.Block != nil && !e.Guessed })
		if i < 0 {
			i = slices.IndexFunc(t.Ends, func(e trace.End) bool { return e.Block != nil })
		}
		some := "the connection"
		if slices.ContainsFunc(t.Ends, func(e trace.End) bool { return e.Block == nil }) {
			some = "a connection to " + cmp.Or(t.Ends[i].Endpoint, netip.AddrPortFrom(t.Frontend.Addr, t.Frontend.Port)).String()
		}
		if t.WhyUnknown != follow.Decidable || t.Direct {
			return some + " is " + obstruction(t.Ends[i])
		}
		return fmt.Sprintf("kube-proxy's rules are not at fault, but %s is %s", some, obstruction(t.Ends[i]))
	case follow.Unknown:
		if t.WhyUnknown == follow.FamilyUnknown && len(t.Ends) == 0 {
			return blindness(w.Report, t.Family())
		}
		if t.WhyUnknown == follow.HeldByNode {
			return w.whyUnknown(t)
		}
		return got + "; " + w.whyUnknown(t)
	default:
		if why := rationale(t.Why); why != "" {
			got += ": " + why
		}
		if recent, fails := w.failing(t); fails {
			got += ". But " + shareText(recent) + " went unanswered: look at those endpoints, and the way to them"
		}
		return got
	}
}

func (w *traceWords) whyUnknown(t *follow.Trace) string {
	switch t.WhyUnknown {
	case follow.NoAPI:
		return "without the API's objects, there is nothing to compare that with"
	case follow.Untraceable:
		return fmt.Sprintf("that is uncertain, because %s can't be judged in chain %s", t.Obstacle.What,
			t.Obstacle.Rule.Chain)
	case follow.Undecided:
		return "whether it gets through depends on " + undecided(t)
	case follow.HeldByNode:
		return "the connection is left untracked, so kube-proxy's rules don't apply. It goes to a program on " +
			"the node that has the address, such as a DNS cache, and whether that answers can't be traced"
	case follow.NoService:
		return "no Service has this address, port and protocol on this node"
	case follow.Ignored:
		return "it is not judged, because of --health.ignore-service or kube-proxy's excludeCIDRs"
	case follow.NoLocalhostRule:
		return "nftables mode has no rule for this NodePort on localhost. Only from 1.37, for TCP and with localhost " +
			"in nodePortAddresses, does kube-proxy listen there itself, which can't be traced"
	case follow.PartlySaved:
		return "that is uncertain, because the files leave out the filter table or the Service"
	default:
		return "that is uncertain: " + blindness(w.Report, t.Family())
	}
}

// undecided names what a trace depends on, and can't judge.
func undecided(t *follow.Trace) string {
	const shown = 3
	var names []string
	for _, i := range t.Undecided {
		s := t.Steps[i]
		name := s.Assumed
		if s.Rule.Chain != "" {
			name += fmt.Sprintf(" in chain %s of table %s", s.Rule.Chain, s.Rule.Table.Name)
		}
		if !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return joinFirst(names, shown) + ", which can't be judged"
}

// blindness says why a family is unknown.
func blindness(r *report.Report, family inet.Family) string {
	f := &r.Families[family]
	if f.State() != verdict.Unknown { // it is stale by its structure alone
		return "the API could not be read"
	}
	if detail := Detail(r, f); detail != "" {
		return Message(r, f) + " (" + detail + ")"
	}
	return Message(r, f)
}

// NothingToTrace says why a target has no frontend.
func NothingToTrace(all *follow.Traces) error {
	text := terminal.NoRulesFor + all.Target.String()
	if all.Client != nil && all.Client.Addr.IsValid() {
		text += fmt.Sprintf(" in %v, the family of --from", inet.FamilyOf(all.Client.Addr))
	}
	unknown := slices.IndexFunc(all.Report.Families[:], func(f report.Family) bool {
		return f.State() == verdict.Unknown && f.Ground != verdict.RulesNotSaved &&
			(!all.Target.Addr.IsValid() || f.IPFamily.Has(all.Target.Addr))
	})
	switch {
	case len(all.Near) > 0:
		text += "; " + near(all)
	case unknown >= 0:
		text = fmt.Sprintf("can't find %v: %s", all.Target, blindness(all.Report, inet.Family(unknown)))
	case !all.Target.Addr.IsValid():
		text += "; it may be headless, or misspelt"
	}
	return errors.New(terminal.Printable(text))
}

// near lists what there is in place of a target that doesn't exist.
func near(all *follow.Traces) string {
	const shown = 5
	var names []string
	for _, r := range all.Near {
		names = append(names, fmt.Sprintf("%s at %d/%v", portName(r.Owner), r.Frontend.Port, r.Frontend.Protocol))
	}
	slices.Sort(names)
	return "there is only " + joinFirst(slices.Compact(names), shown)
}

func traceNotes(all *follow.Traces) (notes []string) {
	if len(all.Near) > 0 && all.Frontends[0][0].WhyUnknown == follow.NoService {
		notes = append(notes, "at this address "+near(all))
	}
	if all.Report.Host == nil {
		notes = append(notes, "the node's interfaces, routes and settings are not known, and are taken to be in order")
	}
	isOld := func(f report.Family) bool {
		state := all.Report.Host.Of(f.IPFamily).Routes()
		return state != nil && state.SettingsUnknown
	}
	if slices.ContainsFunc(all.Report.Families[:], isOld) {
		notes = append(notes, "this snapshot has format version 1, which lacks netdev and bridge tables, "+
			"tunnels and other programs' ipsets; a drop in such a table or of a tunnel's packets would not show")
	}
	return append(notes, all.Report.Notes...)
}

// rationale says why a right outcome is right.
func rationale(r follow.Rationale) string {
	policy := "internalTrafficPolicy: Local"
	if r.External {
		policy = "externalTrafficPolicy: Local"
	}
	switch r.Ground {
	case follow.ReadyEndpoints:
		return "every ready endpoint is used"
	case follow.TerminatingEndpoints:
		return "no endpoint that it may use is ready, so those that serve while they terminate are used"
	case follow.LocalEndpoints:
		return policy + ", so only the endpoints on this node are used"
	case follow.PolicyBypassed:
		return policy + ", but kube-proxy lets this client use other nodes' endpoints"
	case follow.HintedEndpoints:
		return "topology hints pick these for this node"
	case follow.HintsIgnored:
		return "every ready endpoint is used, although topology hints name fewer"
	case follow.NoLocalEndpoints:
		return policy + ", and no endpoint is on this node"
	case follow.NoEndpoints:
		return "the Service has no ready endpoint for this port"
	case follow.OutsideSourceRanges:
		return "the client is outside loadBalancerSourceRanges (" + fewPrefixes(r.Allowed) + ")"
	case follow.NotOnLocalhost:
		return "nftables mode doesn't serve this NodePort on localhost; use the node's address"
	case follow.NotStopped:
		return "nothing on this node stops it"
	case follow.NotServed:
		return "not every version of kube-proxy serves this address"
	default:
		return ""
	}
}

func fewPrefixes(prefixes []netip.Prefix) string {
	const shown = 3
	var names []string
	for _, p := range prefixes[:min(len(prefixes), shown)] {
		names = append(names, p.String())
	}
	if len(prefixes) > shown {
		names = append(names, fmt.Sprintf("%d more", len(prefixes)-shown))
	}
	return strings.Join(names, ", ")
}

// obstruction says what stops a branch that is blocked, as in "stopped by ...".
func obstruction(e trace.End) string {
	b := e.Block
	switch b.Cause {
	case service.CauseForwardingOff:
		return "not forwarded, because " + b.Setting + " is 0"
	case service.CauseBridgeNetfilterOff:
		return "left with untranslated replies, because " + b.Setting + " is 0"
	case service.CauseServiceAddress:
		return "stopped by kube-proxy's own rule, because the endpoint is itself a Service's address"
	case service.CauseNoRoute:
		return "lost, because the node has no usable route " + routeTarget(b)
	case service.CauseReversePath:
		return "lost, because " + b.Setting + " drops " + whichPacket(b) +
			": the route back to the sender is by another interface"
	case service.CauseLocalNetOff:
		return "lost, because " + b.Setting + " is 0"
	case service.CauseHairpinOff:
		return "lost, because the endpoint is the client itself, and hairpin mode is off on its port of the bridge"
	case service.CauseWrongAddress:
		return "lost, because an address on " + whichPacket(b) + " is not one that the receiver accepts"
	default:
	}
	place := fmt.Sprintf(" in chain %s of table %s", b.Rule.Chain, b.Rule.Table.Name)
	switch {
	case b.Cause == service.CauseUntracked && !b.ToFrontend:
		return "left with untranslated replies, because a rule" + place + " sets NOTRACK or a conntrack zone"
	case b.Cause == service.CauseUntracked:
		return "left untranslated, because a rule" + place + " sets NOTRACK or a conntrack zone"
	case b.Cause == service.CauseOtherNAT && b.Rule.IsZero():
		return "kept from kube-proxy's translation"
	case b.Cause == service.CauseOtherNAT:
		return "not translated as kube-proxy would, because of another program's rule" + place
	}
	text := "stopped by another program's rule" + place
	if b.Rule.Position == 0 {
		text = "stopped by the default policy" + place
	}
	if b.Discovery || b.Tunnel != "" || b.Reply {
		text += ", which doesn't admit " + whichPacket(b)
	}
	return text
}

func whichPacket(b *service.Block) string { return stoppedPackets(b, "its packets", "its reply") }

func routeTarget(b *service.Block) string {
	switch {
	case b.Tunnel != "":
		return "to the other end of the tunnel " + b.Tunnel
	case b.ToFrontend:
		return "to the Service's address"
	case b.Reply:
		return "back to the client"
	}
	return "to the endpoint"
}

// ending says what becomes of one branch, or of several that differ only in their endpoint.
func (w *traceWords) ending(t *follow.Trace, e trace.End, endpoints string) string {
	var text string
	switch {
	case e.Verdict == 0:
		return "can't be followed from here"
	case e.Block != nil && e.Endpoint.IsValid():
		return "translated to " + endpoints + ", then " + obstruction(e)
	case e.Block != nil:
		return obstruction(e)
	case t.Direct:
		text = "delivered to " + endpoints
	case e.Verdict == service.Forward && e.Masquerade:
		text = "sent to " + endpoints + ", masqueraded"
	case e.Verdict == service.Forward:
		text = "sent to " + endpoints + ", keeping the client's address"
	case e.Endpoint.IsValid():
		text = "translated to " + endpoints + ", then " + fate(e.Verdict, nil, 0)
	default:
		text = fate(e.Verdict, nil, 0)
	}
	if t.Result == follow.Wrong && t.WhyUnknown == follow.Decidable && !t.Wanted(e) {
		text += " (NOT WANTED)"
	}
	return text
}
