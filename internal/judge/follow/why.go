package follow

import (
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/judge/service"
)

// Ground is the fact in the API that calls for an outcome.
type Ground uint8

// The grounds.
const (
	NoGround Ground = iota
	// ReadyEndpoints is the usual case.
	ReadyEndpoints
	// TerminatingEndpoints are used while none is ready.
	TerminatingEndpoints
	// LocalEndpoints are all that a traffic policy of Local allows.
	LocalEndpoints
	// PolicyBypassed means that the policy is Local, and kube-proxy doesn't apply it to this client.
	PolicyBypassed
	HintedEndpoints
	HintsIgnored
	NoLocalEndpoints
	NoEndpoints
	OutsideSourceRanges
	// NotServed means that this kube-proxy need not serve the frontend at all.
	NotServed
	// NotOnLocalhost means that nftables mode rejects a NodePort on localhost.
	NotOnLocalhost
	// NotStopped is for a connection made straight to an endpoint.
	NotStopped
)

// Rationale is why a right outcome is right.
type Rationale struct {
	Ground Ground
	// External tells which of the Service's two traffic policies applies.
	External bool
	// Allowed holds the source ranges, for their ground.
	Allowed []netip.Prefix
}

// WhyStopped returns the reason for an outcome that is right, and forwards nothing. It needs only what is wanted.
func WhyStopped(w *service.Want, source netip.Addr, got *service.Outcome) Rationale {
	r := Rationale{External: w.Kind != service.ClusterIP}
	allows := func(p netip.Prefix) bool { return p.Contains(source) }
	wantsEndpoints := slices.ContainsFunc(w.Inside, func(c service.Choice) bool { return c.Verdict == service.Forward })
	switch {
	case got.Verdicts&service.Forward != 0:
	case w.Optional && !got.Handled:
		r.Ground = NotServed
	case got.Verdicts == service.Drop && w.Firewall != nil && !slices.ContainsFunc(w.Firewall.Allowed, allows):
		r.Ground, r.Allowed = OutsideSourceRanges, w.Firewall.Allowed
	case got.Verdicts == service.Drop || wantsEndpoints:
		r.Ground = NoLocalEndpoints
	default:
		r.Ground = NoEndpoints
	}
	return r
}

func (t *Trace) rationale() Rationale {
	if t.Direct {
		return Rationale{Ground: NotStopped}
	}
	if len(t.question.Wants) == 0 || t.spec == nil {
		return Rationale{}
	}
	w, s := t.question.Wants[0], t.spec
	r := WhyStopped(w, t.Source, t.Outcome)
	isLocal := s.InternalLocal && !r.External || s.ExternalLocal && r.External
	var ready, remote, anyReady bool
	for _, slice := range t.slices {
		for _, e := range slice.Endpoints {
			_, used := slices.BinarySearchFunc(t.Outcome.Endpoints, e.Addr, func(a netip.AddrPort, b netip.Addr) int {
				return a.Addr().Compare(b)
			})
			ready, remote, anyReady = ready || used && e.Ready, remote || used && !e.Local, anyReady || e.Ready
		}
	}
	switch {
	case t.site.Mode == service.ModeNFTables && t.Frontend.Addr.IsLoopback() && w.Kind == service.NodePort:
		r.Ground = NotOnLocalhost
	case r.Ground == NoEndpoints && isLocal && anyReady &&
		t.site.Mode == service.ModeIPVS: // which rejects where the others drop
		r.Ground = NoLocalEndpoints
	case r.Ground != NoGround:
	case !ready:
		r.Ground = TerminatingEndpoints
	case isLocal && remote:
		r.Ground = PolicyBypassed
	case isLocal:
		r.Ground = LocalEndpoints
	case t.Diff.HintsIgnored:
		r.Ground = HintsIgnored
	case slices.ContainsFunc(t.policy(), func(c service.Choice) bool { return c.IgnoresHints }):
		r.Ground = HintedEndpoints
	default:
		r.Ground = ReadyEndpoints
	}
	return r
}

// policy returns the right choices for the trace's origin.
func (t *Trace) policy() service.Policy {
	if t.Origin == service.FromOutside {
		return t.question.Wants[0].Outside
	}
	return t.question.Wants[0].Inside
}
