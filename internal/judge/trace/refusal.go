package trace

import (
	"slices"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/node/ruleset"
)

// kube-proxy's filter rules refuse traffic to a Service without endpoints, and to the rest of the Service range. They
// see a packet after its DNAT, so they also stop one for an endpoint that has such an address. That is no damage to
// the rules: a rule for one frontend is judged as that frontend's, and is wrong there if the API doesn't call for it.

// picked is the parts of its destination by which kube-proxy's filter rules have picked a translated packet.
type picked uint8

const (
	byRange picked = 1 << iota
	byAddress
	byPort
)

func pickedByFields(fields []ruleset.Field) (by picked) {
	if slices.Contains(fields, ruleset.FieldDst) {
		by |= byAddress
	}
	if slices.Contains(fields, ruleset.FieldPort) {
		by |= byPort
	}
	return by
}

func pickedByTerms(terms []ruleset.Term) (by picked) {
	for _, term := range terms {
		switch t := term.(type) {
		case ruleset.AddrIn:
			if _, single := namesAddress(term); single {
				by |= byAddress
			} else if t.Side == ruleset.Dst && !t.Not {
				by |= byRange
			}
		case ruleset.PortIn:
			if t.From == t.To && !t.Not {
				by |= byPort
			}
		case *ruleset.InSet:
			if !t.Not && slices.Contains(t.Fields, ruleset.FieldDst) {
				by |= byRange
			}
		}
	}
	return by
}

// refusal returns why a rule of kube-proxy's has stopped a translated packet, or zero if that isn't for a Service's address.
func (v *view) refusal(r *netfilter.Result, f *netfilter.Fate) service.Why {
	at := lastStep(r, f)
	var by picked
	for s := range callers(r, at) {
		if s.Position == 0 || !stepOwner(s).isProxy() {
			continue
		}
		by |= pickedByTerms(s.Rule().Terms)
		if m, isMap := s.Rule().Action.(*ruleset.Dispatch); isMap {
			by |= pickedByFields(m.Fields)
		}
	}
	chain, server := r.Steps[at].Chain.Name, f.Server.Addr()
	isLocal := v.Local(server) == netfilter.Yes || netfilter.WayFromNode(v.stack.Routes(), server).Kind == routing.Local
	switch {
	case f.Role != netfilter.Request || dataplane.BarsNodeClients(chain):
	case by&byPort != 0 && (by&byAddress != 0 || isLocal):
		return service.IsFrontend
	case v.backend == dataplane.BackendIPVS && (v.isBound(server) || v.hasVirtualServer(f.Server)):
		return service.IsFrontend
	case by&(byRange|byAddress) != 0 && chain == dataplane.RangeGuardChain &&
		!slices.ContainsFunc(v.podRanges, func(r netipx.IPRange) bool { return r.Contains(server) }):
		return service.InServiceRange
	}
	return 0
}

// refusesEveryone reports whether no client has a route to a fate's server. An earlier routing rule may give one to
// some, picked by their address or by a mark that only another program's rules set.
func refusesEveryone(state *routing.State, f *netfilter.Fate) bool {
	if !f.Exit.Refuses() || state == nil {
		return f.Exit.Refuses()
	}
	return !slices.ContainsFunc(state.Rules, func(r routing.Rule) bool {
		if f.Exit.Rule != nil && r.Priority > f.Exit.Rule.Priority || !r.From.IsValid() && r.MarkMask == 0 {
			return false
		}
		route := state.Find(r.Table, r.From.Addr(), f.Server.Addr(), 0)
		return route != nil && route.Kind == routing.Unicast
	})
}
