package trace

import (
	"net/netip"
	"slices"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/network"
	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/node/ruleset"
)

// obstruction is what keeps one fork of a connection from completing at an endpoint, other than kube-proxy's rules.
type obstruction struct {
	service.Block
	// step is the rule's, or zero.
	step netfilter.StepIndex
}

// obstructionOf returns false for a fate that completes, can't be followed, or is the work of kube-proxy's rules.
func (v *view) obstructionOf(r *netfilter.Result, f *netfilter.Fate) (o obstruction, _ bool) {
	o.Block = service.Block{
		Origin: v.origin, ToFrontend: !f.Translated,
		Reply: f.Role == netfilter.Reply, Discovery: f.Role == netfilter.Discovery,
	}
	if f.Tunnel != nil {
		o.Tunnel = f.Tunnel.Name
	}
	untracks := trackStep(r, f)
	switch last := lastStep(r, f); {
	case f.Cause == netfilter.Unknown, v.isHeldByNode(f):
		return o, false
	case untracks != 0 && (f.Cause != netfilter.Completed || !f.Translated):
		o.Cause, o.step = service.CauseUntracked, untracks
		o.Reply = r.Steps[untracks].Role == netfilter.Reply
	case f.Cause == netfilter.Completed:
		return o, false
	case f.Cause == netfilter.Dropped || f.Cause == netfilter.Rejected:
		if stepOwner(&r.Steps[last]) != otherProgram {
			return o, false
		}
		o.Cause, o.step, o.Hook = service.CauseFirewall, last, r.Steps[last].Hook
	default:
		o.Cause, o.Setting = v.settingOf(f)
	}
	o.Rule = r.Steps[o.step].Ref()
	return o, true
}

// trackStep returns the rule that has kept a packet of the connection from its conntrack entry, or zero.
func trackStep(r *netfilter.Result, f *netfilter.Fate) (found netfilter.StepIndex) {
	if !f.Untracked {
		return 0
	}
	untracks := func(term ruleset.Term) bool {
		t, ok := term.(ruleset.Track)
		return ok && t != ruleset.Track{}
	}
	for at := f.Last; at != 0; at = r.Steps[at].Before {
		if s := &r.Steps[at]; s.Position > 0 && !s.Skipped && !s.Outer && slices.ContainsFunc(s.Rule().Terms, untracks) {
			found = at
		}
	}
	return found
}

// isHeldByNode reports whether a packet is kept from kube-proxy for a program that has
// put the Service's address on an interface, as a node-local DNS cache does.
func (v *view) isHeldByNode(f *netfilter.Fate) bool {
	if !f.Untracked || f.Translated {
		return false
	}
	to := v.to.Addr
	alwaysLocal := to.IsLoopback() || v.toNode || slices.Contains(v.site.Local, to) || v.isBound(to)
	return !alwaysLocal && netfilter.WayFromNode(v.stack.Routes(), to).Kind == routing.Local
}

// settingOf returns the cause of a fate that is no rule's, with the sysctl that is to blame, if there is one.
func (v *view) settingOf(f *netfilter.Fate) (service.Cause, string) {
	switch {
	case f.Cause == netfilter.NoRoute:
		return service.CauseNoRoute, ""
	case f.Cause == netfilter.ForwardingOff:
		return service.CauseForwardingOff, v.stack.ForwardingSetting(v.site.Family, f.Link.Name)
	case f.Cause == netfilter.BridgeNetfilterOff:
		return service.CauseBridgeNetfilterOff, network.BridgeSetting(v.site.Family)
	case f.Cause == netfilter.ReversePath:
		return service.CauseReversePath, network.InterfaceSetting(f.Link.Name, "rp_filter")
	case f.Cause == netfilter.HairpinOff:
		return service.CauseHairpinOff, ""
	case f.Cause == netfilter.LocalNet && f.Link != nil && v.site.Family == inet.IPv4:
		return service.CauseLocalNetOff, network.InterfaceSetting("all", "route_localnet")
	}
	return service.CauseWrongAddress, ""
}

// isPolicy reports whether an obstruction is meant for some pods or Services, and notes in it what else picked the packet.
func (v *view) isPolicy(r *netfilter.Result, f *netfilter.Fate, o *obstruction) bool {
	if o.step == 0 || o.Tunnel != "" || o.Discovery {
		return false
	}
	picks := v.picksOf(r, o.step)
	if o.Cause == service.CauseUntracked {
		// Overlays leave their own port untracked, and anyone can give a Service that port.
		o.ByAddress = picks.frontendRange || picks.frontend
		return picks.endpoint || v.to.Protocol == inet.UDP && (isTunnelPort(v.to.Port) || isTunnelPort(f.Server.Port()))
	}
	// A rule that drops by a mark is for whatever was picked to be marked.
	for at := r.Steps[o.step].Before; at != 0; at = r.Steps[at].Before {
		s := &r.Steps[at]
		if s.Position > 0 && !s.Skipped && stepOwner(s) == otherProgram && slices.ContainsFunc(s.Rule().Terms, changesMark) {
			picks.add(v.picksOf(r, at))
		}
	}
	o.ByAddress = picks.frontendRange
	return picks.endpoint || picks.frontend || picks.port
}

func changesMark(term ruleset.Term) bool {
	switch term.(type) {
	case ruleset.SetMark, ruleset.Assign, *ruleset.AssignFromMap:
		return true
	}
	return false
}

// isTunnelPort knows those of VXLAN, Geneve and WireGuard, as network plugins use them.
func isTunnelPort(port uint16) bool {
	return slices.Contains([]uint16{4789, 8472, 6081, 51820, 51821, 51871}, port)
}

// picks is what some rules have singled out.
type picks struct {
	// endpoint is set for the addresses of some pods. frontend is set for the frontend's
	// own address, frontendRange for a range that holds it, and port for its port.
	endpoint, frontend, frontendRange, port bool
}

func (p *picks) add(q picks) {
	*p = picks{p.endpoint || q.endpoint, p.frontend || q.frontend, p.frontendRange || q.frontendRange, p.port || q.port}
}

// picksOf returns what a rule, and the jumps that have led to it, single out.
func (v *view) picksOf(r *netfilter.Result, at netfilter.StepIndex) (p picks) {
	for s := range callers(r, at) {
		if s.Position == 0 {
			continue
		}
		for _, term := range s.Rule().Terms {
			p.add(v.picksOfTerm(s, term))
		}
		if m, isMap := s.Rule().Action.(*ruleset.Dispatch); isMap {
			p.add(v.picksOfTerm(s, &ruleset.InSet{Lookup: m.Lookup}))
		}
	}
	return p
}

func (v *view) picksOfTerm(s *netfilter.Step, term ruleset.Term) (p picks) {
	serverSide, serverField := ruleset.Dst, ruleset.FieldDst
	if s.Role == netfilter.Reply {
		serverSide, serverField = ruleset.Src, ruleset.FieldSrc
	}
	toFrontend := s.Role == netfilter.Request && !s.Translated
	// IPVS translates after the input hook, where a rule for a port is like one for an endpoint's in the other modes.
	early := toFrontend && s.Hook != ruleset.Input
	address := func(first, last netip.Addr) {
		holdsFrontend := !v.to.Addr.Less(first) && !last.Less(v.to.Addr)
		switch {
		case v.coversPods(netipx.IPRangeFrom(first, last)) && !toFrontend:
		case holdsFrontend:
			p.frontend, p.frontendRange = first == last, true
		default:
			p.endpoint = true
		}
	}
	switch t := term.(type) {
	case ruleset.AddrIn, ruleset.AddrBetween:
		if r, side, not, _ := rangeOf(term); side == serverSide && !not {
			address(r.From(), r.To())
		}
	case *ruleset.FieldBetween:
		if !t.Not && (t.Field == ruleset.FieldOriginalDst || t.Field == ruleset.FieldReplySrc || t.Field == serverField) {
			address(t.From, t.To)
		}
	case ruleset.PortIn:
		p.port = early && !t.Not
	case ruleset.PortAmong:
		p.port = early && !t.Not
	case ruleset.FieldIn:
		p.port = t.Field == ruleset.FieldOriginalPort && !t.Not
	case *ruleset.InSet:
		has := func(f ruleset.Field) bool { return !t.Not && slices.Contains(t.Fields, f) }
		p.frontend = has(ruleset.FieldOriginalDst) || toFrontend && has(serverField)
		p.endpoint = has(ruleset.FieldReplySrc) || !toFrontend && has(serverField)
		p.port = has(ruleset.FieldOriginalPort) || early && has(ruleset.FieldPort)
	case *ruleset.AnyOf:
		for _, test := range t.Tests {
			if !t.Not {
				p.add(v.picksOfTerm(s, test))
			}
		}
	}
	return p
}

// wouldAccept reports whether a packet that another program's rule stops would have passed, had the chain been whole in
// which kube-proxy accepts it. kube-proxy puts a missing jump first, but leaves one that has been pushed down where it is.
func (v *view) wouldAccept(r *netfilter.Result, at netfilter.StepIndex, acceptor string) bool {
	stop := &r.Steps[at]
	if !v.ownership.Uses(stop.Table.ID) || stop.Table.ID.Name != dataplane.FilterTable || stop.Outer {
		return false
	}
	for before := stop.Before; before != 0; before = r.Steps[before].Before {
		s := &r.Steps[before]
		name, _ := ruleset.Target(s.Action)
		if name == acceptor && s.Table == stop.Table && s.Role == stop.Role && !s.Skipped {
			return true
		}
	}
	return !v.jumpsTo(stop.Table, baseOf(r, at), acceptor)
}
