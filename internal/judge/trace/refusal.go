package trace

import (
	"slices"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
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

// refusal returns why the current rule stops a translated packet, or zero if that isn't for a Service's address.
func (w *walker) refusal(f *frame, p *packet) service.Why {
	switch {
	case p.reply || p.translated == untranslated || dataplane.BarsNodeClients(f.chain.Name):
	case p.picked&byPort != 0 && (p.picked&byAddress != 0 || w.isLocal(p)):
		return service.IsFrontend
	case w.backend == dataplane.BackendIPVS && (w.isBound(p.Dst) || w.hasVirtualServer(p.Key)):
		return service.IsFrontend
	case p.picked&(byRange|byAddress) != 0 && dataplane.GuardsServiceRange(f.chain.Name) &&
		!slices.ContainsFunc(w.podRanges, func(r sourceRange) bool { return r.Contains(p.Dst) }):
		return service.InServiceRange
	}
	return 0
}
