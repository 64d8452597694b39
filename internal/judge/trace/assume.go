package trace

import (
	"slices"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/ruleset"
)

// This file settles the evaluator's maybes for the trace of kube-proxy's rules, which must have one outcome for
// each client. kube-proxy's own tests are decided for the client in hand. Other programs' are taken to leave a
// connection to kube-proxy, unless they certainly take a whole origin's.

func (s *surveyor) assume(u *netfilter.Uncertainty) netfilter.Answer {
	if u.Position == 0 { // the order of two chains, which matters where another program competes for the DNAT
		return min(netfilter.Maybe, netfilter.Is(u.Base.Redirects() && !s.alone))
	}
	rule := &u.Chain.Rules[u.Position-1]
	own := owner(u.Label).isProxy()
	if !own && !s.leadsToProxy(u.Frame, rule) {
		return s.assumeOfOthers(u, rule)
	}
	if _, recalls := u.Test.(ruleset.Recall); recalls {
		return netfilter.Maybe // both new clients and old ones are traced
	}
	if s.isHairpinTest(u, rule) {
		return s.forkForHairpin(u)
	}
	if r, _, not, ok := rangeOf(u.Test); ok && owner(u.Label) == allServices && holdsNoClient(r) {
		return netfilter.Is(not) // though a load balancer's source ranges may be any
	}
	s.notesSources = true
	decided := s.decideOwn(u)
	s.notesSources = false
	if r, side, _, ok := rangeOf(u.Test); ok && side == clientSide(u.Packet) {
		s.noteSourceRange(r)
	}
	if decided != netfilter.Maybe {
		return decided
	}
	marks := slices.ContainsFunc(rule.Terms, changesPacket)
	if s.obstacle == nil && (own && (rule.Action != nil || marks) || !own && s.mayBeTheHook(u.Frame, rule)) {
		s.giveUp(&netfilter.Step{Table: u.Table, Chain: u.Chain, Position: u.Position, Test: u.Test})
	}
	return netfilter.No
}

// holdsNoClient reports whether a range has only addresses that no pod or outside client can have.
func holdsNoClient(r netipx.IPRange) bool {
	return r.From().IsLoopback() && r.To().IsLoopback() || r.From().IsMulticast() && r.To().IsMulticast()
}

func clientSide(p *netfilter.Packet) ruleset.Side {
	if p.Role == netfilter.Reply {
		return ruleset.Dst
	}
	return ruleset.Src
}

// decideOwn answers a test of kube-proxy's for the example of the clients, where that can be done.
func (v *view) decideOwn(u *netfilter.Uncertainty) netfilter.Answer {
	own, fromPod := owner(u.Label).isProxy(), v.origin == service.FromPod
	switch t := u.Test.(type) {
	case ruleset.OnInterface:
		if own && !t.Out && u.Base.Redirects() { // kube-proxy recognises pods so
			return netfilter.Is(fromPod != t.Not)
		}
	case ruleset.FromBridge:
		if pods := v.entrance(service.FromPod); own {
			return netfilter.Is((fromPod && pods != nil && pods.Bridge) != t.Not)
		}
	}
	return u.ForExample()
}

// assumeOfOthers answers a test in another program's NAT chain.
func (s *surveyor) assumeOfOthers(u *netfilter.Uncertainty, rule *ruleset.Rule) netfilter.Answer {
	if _, recalls := u.Test.(ruleset.Recall); recalls {
		return netfilter.No
	}
	if _, side, not, ok := rangeOf(u.Test); ok && side == ruleset.Src && s.clients != nil {
		if decided := u.Among(s.clients); decided != netfilter.Maybe {
			return decided
		}
		if s.origin == service.FromOutside && u.Base.Redirects() {
			return netfilter.Is(not) // a DNAT for some outside clients is policy, and one for all but some is not
		}
	}
	return netfilter.Is(exempts(u.Table.ID, u.Chain, rule.Action))
}

// leadsToProxy reports whether another program's rule jumps into kube-proxy's chains, and so is judged as
// strictly as they are. One that only has them masquerade its own traffic, as VPNs' do, is not.
func (s *surveyor) leadsToProxy(f *netfilter.Frame, rule *ruleset.Rule) bool {
	name, jumps := ruleset.Target(rule.Action)
	return jumps && s.callee(f.Table, name, otherProgram).owner.isProxy() && !s.borrowsMark(f.Table, rule.Action)
}

// borrowsMark reports whether another program's action has kube-proxy's rules mark a packet, and do nothing else.
func (v *view) borrowsMark(table *ruleset.Table, action ruleset.Action) bool {
	name, jumps := ruleset.Target(action)
	return jumps && table.ID.Name != dataplane.FilterTable && !dataplane.IsHookedInNAT(name) && v.onlyMarks(table, action)
}

// onlyMarks reports whether an action leaves the packet to the next rule.
func (v *view) onlyMarks(table *ruleset.Table, action ruleset.Action) bool {
	name, ok := action.(ruleset.Jump)
	if !ok {
		return action == nil
	}
	if dataplane.RoleOf(table.ID, string(name)) != dataplane.Fixed {
		return false
	}
	c := v.callee(table, string(name), otherProgram)
	if c.index != nil {
		v.depend(c.index.order)
	}
	return c.onlyMarks
}

// mayBeTheHook reports whether a jump into kube-proxy's chains may be the one that they depend on. Any other is another
// program's, and like its other rules is assumed not to take the traffic where it can't be judged.
func (s *surveyor) mayBeTheHook(f *netfilter.Frame, rule *ruleset.Rule) bool {
	name, _ := ruleset.Target(rule.Action)
	if f.Chain.Base == nil || f.Base.NAT && !dataplane.IsHookedInNAT(name) {
		return false
	}
	s.depend(orderDep(f.Table.ID, f.Chain.Name))
	conditional := func(term ruleset.Term) bool {
		switch term.(type) {
		case ruleset.Comment, ruleset.StateIn:
			return false
		}
		return true
	}
	return !slices.ContainsFunc(f.Chain.Rules, func(r ruleset.Rule) bool {
		return r.Action == rule.Action && !slices.ContainsFunc(r.Terms, conditional)
	})
}

// isHairpinTest reports whether a test of kube-proxy's asks if the client is the endpoint itself. That is a rule
// that only marks one address, or a set of pairs of addresses where connections are masqueraded.
func (v *view) isHairpinTest(u *netfilter.Uncertainty, rule *ruleset.Rule) bool {
	switch t := u.Test.(type) {
	case ruleset.AddrIn:
		return t.Side == ruleset.Src && !t.Not && t.Prefix().IsSingleIP() && v.onlyMarks(u.Table, rule.Action)
	case *ruleset.InSet:
		return u.Base.Hook == ruleset.Postrouting && slices.Contains(t.Fields, ruleset.FieldSrc) &&
			slices.Contains(t.Fields, ruleset.FieldDst)
	case ruleset.InIPSet:
		return u.Base.Hook == ruleset.Postrouting && t.Sources != 0
	}
	return false
}

// forkForHairpin has a pod's connection fork where the endpoint's own would take a rule. Tracing
// the frontend again from each endpoint would take time that grows with the square of their number.
func (s *surveyor) forkForHairpin(u *netfilter.Uncertainty) netfilter.Answer {
	p := u.Packet
	if s.origin != service.FromPod || p.Mark.Value != 0 {
		return netfilter.No
	}
	if _, named := u.Test.(ruleset.AddrIn); named {
		return netfilter.Maybe
	}
	client := p.Src
	p.Src.Addr = p.Dst.Addr
	defer func() { p.Src = client }()
	return min(netfilter.Maybe, u.ForExample())
}

// giveUp notes a rule of kube-proxy's that can't be judged.
func (s *surveyor) giveUp(step *netfilter.Step) {
	if s.obstacle != nil {
		return
	}
	s.obstacle = &service.Obstacle{What: nameOf(step.Test)}
	if step.Chain != nil {
		s.obstacle.Rule = *s.ref(step)
	}
	if rule := step.Rule(); rule != nil {
		s.obstacle.Comment = rule.Comment()
	}
}

// nameOf names a test whose answer is not known, or had to be assumed.
func nameOf(term ruleset.Term) string {
	switch t := term.(type) {
	case ruleset.Opaque:
		return t.What
	case ruleset.Ordinary:
		return t.What
	case ruleset.AddrIn, ruleset.AddrBetween, *ruleset.FieldBetween:
		return "an address"
	case ruleset.PortIn, ruleset.PortAmong:
		return "the client's port"
	case ruleset.OnInterface, ruleset.FromBridge, ruleset.OnBridgePort:
		return "an interface"
	case ruleset.MarkIs:
		return "a mark"
	case ruleset.InIPSet:
		return "match set"
	case *ruleset.InSet, *ruleset.AssignFromMap:
		return "a lookup in a set"
	case ruleset.Recall:
		return "a list of recent clients"
	case ruleset.ReversePath:
		return "the route back to the sender"
	case ruleset.Unroutable:
		return "the route to an address"
	case *ruleset.AnyOf:
		if len(t.Tests) > 0 {
			return nameOf(t.Tests[len(t.Tests)-1])
		}
	case ruleset.FieldIn:
		return nameOfField(t.Field)
	}
	return "a test"
}

func nameOfField(f ruleset.Field) string {
	switch f {
	case ruleset.FieldSrcPort, ruleset.FieldOriginalSrcPort, ruleset.FieldReplyPort, ruleset.FieldPort:
		return "the client's port"
	case ruleset.FieldMark, ruleset.FieldConnMark:
		return "a mark"
	case ruleset.FieldUser, ruleset.FieldGroup:
		return "the owner of the socket"
	case ruleset.FieldLength, ruleset.FieldMSS:
		return "the size of a packet"
	case ruleset.FieldHopLimit:
		return "a packet's time to live"
	default:
		return "a test"
	}
}
