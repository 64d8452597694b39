// Package follow judges single connections, for the trace command.
//
// What kube-proxy's rules should do is judged by the verdict's own comparison, so a trace can't disagree with
// /healthz. Whether the connection then completes is asked of the evaluator, for one concrete client and with every
// rule of every program. It is correct only when every fork ends rightly.
//
// This package adds the choice of a client, the reason why a right outcome is right,
// and the step at which a wrong one goes wrong. It holds no wording.
package follow

import (
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/trace"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/network"
	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/node/ruleset"
)

// Subject is a frontend, with what a comparison knows of it.
type Subject struct {
	Frontend service.Frontend
	// Owner is meaningless unless Known, which is set when the API or the rules have the frontend.
	service.Owner
	Known bool
	// Direct is set when Frontend is one of the Owner's endpoints, and the connection is made straight to it.
	Direct  bool
	Backend dataplane.Backend

	question   service.Question
	mismatches []*compare.Mismatch
	// spec is nil unless the API has a Service for the frontend. slices are its own, of the frontend's family.
	spec   *service.Service
	slices []*service.Slice
	// whyUnknown is set when nothing can be concluded, whatever the rules do.
	whyUnknown WhyUnknown
	// toNode is as in [trace.Connection].
	toNode bool

	tracer *trace.Tracer
	others *netfilter.Plain
	site   service.Site
	stack  *network.Stack
}

// WhyUnknown is why a trace can't tell whether a connection goes where it should.
type WhyUnknown uint8

// The reasons.
const (
	Decidable WhyUnknown = iota
	// NoAPI leaves only the structure of the rules to be judged.
	NoAPI
	// FamilyUnknown means that the rules or the API could not be read whole.
	FamilyUnknown
	// PartlySaved means that files leave out the filter table, or the Service, and that this frontend needs it.
	PartlySaved
	// Untraceable means that a rule of kube-proxy's on the way could not be judged.
	Untraceable
	// NoService means that neither the API nor the rules have the address.
	NoService
	// Ignored means that the Service is left out of every verdict.
	Ignored
	// NoLocalhostRule means that nftables mode has no rule for a NodePort on localhost, where it may listen instead.
	NoLocalhostRule
	// Undecided means that it depends on some steps that can't be judged.
	Undecided
	// HeldByNode means that a program on the node takes the connection in kube-proxy's place.
	HeldByNode
)

// Result is the judgement of a connection.
type Result uint8

// The results.
const (
	Right Result = iota
	// Unknown comes with a WhyUnknown.
	Unknown
	// Blocked means that kube-proxy's rules are right, and something else on the node stops some branch.
	Blocked
	// Wrong comes with a Diff.
	Wrong
)

// Trace is one client's connection to a frontend.
type Trace struct {
	*Subject
	trace.Path
	Origin service.Origin
	// Asked is set when Source was given, rather than picked to stand for the origin.
	Asked      bool
	Result     Result
	WhyUnknown WhyUnknown
	Diff       service.Diff
	// Leftover is the second ruleset, for the reason shadowed.
	Leftover dataplane.Backend
	// Why is set unless the result is Wrong or Unknown.
	Why Rationale

	hasWrongBranch bool
}

// follow traces a client's connection.
func (s *Subject) follow(client service.Client) *Trace {
	if client.Addr.IsValid() {
		t := s.from(s.originOf(client.Addr), client.Addr)
		t.Asked = true
		return t
	}
	t := s.from(client.Origin, netip.Addr{})
	if t.Result == Wrong || t.WhyUnknown != Decidable && t.WhyUnknown != Undecided || s.Direct {
		return t
	}
	// The verdict covers every source address, and the one that the tracer picks may be among those that fare well.
	for _, m := range s.mismatches {
		if m.Origin != t.Origin {
			continue
		}
		for _, source := range s.unusualSources(m) {
			if other := s.from(m.Origin, source); other.Result == Wrong {
				return other
			}
		}
		t.conclude(m.Diff)
		break
	}
	return t
}

// unusualSources returns an address for each group of an origin's clients that the rules or the API treat apart.
func (s *Subject) unusualSources(m *compare.Mismatch) []netip.Addr {
	const enough = 64
	var sources []netip.Addr
	for _, w := range s.question.Wants {
		if w.Firewall != nil {
			for _, p := range w.Firewall.Allowed {
				sources = append(sources, p.Addr())
			}
		}
	}
	for _, span := range slices.Concat(s.question.Actual.Outside, s.question.Actual.Pod) {
		sources = append(sources, span.From)
	}
	sources = slices.DeleteFunc(sources, func(a netip.Addr) bool {
		return a.IsUnspecified() || s.originOf(a) != m.Origin
	})
	if m.Hairpin {
		sources = append(s.localEndpoints(), sources...)
	}
	return sources[:min(len(sources), enough)]
}

func (s *Subject) localEndpoints() (addrs []netip.Addr) {
	for _, slice := range s.slices {
		for _, e := range slice.Endpoints {
			if e.Local {
				addrs = append(addrs, e.Addr)
			}
		}
	}
	return addrs
}

// originOf tells where a client with some address is, as kube-proxy's rules would see it.
func (s *Subject) originOf(a netip.Addr) service.Origin {
	var link *routing.Link
	if state := s.stack.Routes(); state != nil {
		link = state.Link(netfilter.WayFromNode(state, a).Hop.Link)
	}
	behindPods := link != nil && (link.PerPod || s.stack.Pods != nil && link.Name == s.stack.Pods.Interface)
	switch {
	case a.IsLoopback() || slices.Contains(s.site.Local, a) || s.stack.InterfaceOf(a) != "":
		return service.FromNode
	case s.site.Pods == service.PodsByAddress:
		if slices.ContainsFunc(s.site.PodCIDRs, func(p netip.Prefix) bool { return p.Contains(a) }) {
			return service.FromPod
		}
	case behindPods || slices.Contains(s.localEndpoints(), a):
		return service.FromPod
	}
	return service.FromOutside
}

func (s *Subject) from(origin service.Origin, source netip.Addr) *Trace {
	t := &Trace{Subject: s, Origin: origin, WhyUnknown: s.whyUnknown}
	t.Path = s.tracer.Follow(trace.Connection{
		To: s.Frontend, From: origin, Source: source, ToNode: s.toNode, Direct: s.Direct, Others: s.others,
	})
	t.hideStandIns()
	if t.Obstacle != nil && t.WhyUnknown != FamilyUnknown {
		t.WhyUnknown = Untraceable
	}
	switch t.WhyUnknown {
	case Decidable:
		if !s.Direct {
			t.Diff = service.CompareOne(s.question, origin, t.Source, t.Outcome, s.site)
		}
	case NoAPI, NoService:
	default:
		if t.Result = Unknown; t.WhyUnknown == FamilyUnknown && s.Backend == dataplane.BackendNone {
			t.Steps, t.Ends, t.Undecided = nil, nil, nil // with no rules to go by, it can't be said that nothing happens
		}
		return t
	}
	for _, m := range s.mismatches {
		// Neither of these shows in the outcome: the first is another ruleset's doing, and the second has no want.
		if t.Diff.Reason == "" && (m.Reason == service.Shadowed || t.WhyUnknown == NoAPI && m.Got.Equal(t.Outcome)) {
			t.Diff, t.Leftover = m.Diff, m.Leftover
		}
	}
	switch {
	case t.Diff.Reason != "":
		t.conclude(t.Diff)
	case t.WhyUnknown != NoService && t.Stopped:
		t.Result = Blocked
	case t.WhyUnknown != Decidable:
		t.Result = Unknown
	case len(t.Undecided) > 0:
		t.Result, t.WhyUnknown = Unknown, Undecided
	case t.HeldByNode:
		t.Result, t.WhyUnknown = Unknown, HeldByNode
	}
	if t.WhyUnknown == Decidable && t.Result != Wrong {
		t.Why = t.rationale()
	}
	return t
}

// conclude makes the result Wrong.
func (t *Trace) conclude(diff service.Diff) {
	t.Result, t.Diff, t.Why = Wrong, diff, Rationale{}
	if t.WhyUnknown == Undecided {
		t.WhyUnknown = Decidable
	}
	t.hasWrongBranch = slices.ContainsFunc(t.Ends, func(e trace.End) bool { return !t.rulesAreRight(e) })
	t.addGaps()
}

// hideStandIns removes the jumps inside the table that stands for IPVS. The kernel has no such rules.
func (t *Trace) hideStandIns() {
	const hidden = -1
	var kept []trace.Step
	index := make([]int, len(t.Steps))
	for i, s := range t.Steps {
		if _, jumps := ruleset.Target(s.Action); jumps && s.Rule.Table.Engine == ruleset.IPVS {
			index[i] = hidden
		} else {
			index[i], kept = len(kept), append(kept, s)
		}
	}
	t.Steps = kept
	for i, step := range t.Undecided {
		t.Undecided[i] = index[step]
	}
	t.Undecided = slices.DeleteFunc(t.Undecided, func(step int) bool { return step == hidden })
	for i, e := range t.Ends {
		for j, step := range e.Steps {
			e.Steps[j] = index[step]
		}
		t.Ends[i].Steps = slices.DeleteFunc(e.Steps, func(step int) bool { return step == hidden })
	}
}

// Family returns the connection's IP family.
func (s *Subject) Family() inet.Family { return s.site.Family }
