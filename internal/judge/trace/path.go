package trace

import (
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/node/ruleset"
)

// Path is the way of one connection through the node.
type Path struct {
	// Source is the client's address, as given or as chosen.
	Source netip.Addr
	// Steps has each branch to its end before the next.
	Steps []Step
	Ends  []End
	// Undecided indexes the steps on which it depends whether the connection gets where kube-proxy's rules send it.
	Undecided []int
	// Stopped is set when some branch certainly doesn't, whatever those steps do.
	Stopped bool
	// HeldByNode is set when the connection is kept from kube-proxy for a program on the node that has the address.
	HeldByNode bool
	// Outcome is what kube-proxy's rules do, as the verdict sees it.
	Outcome *service.Outcome
	// Obstacle is nil unless a rule of kube-proxy's could not be judged.
	Obstacle *service.Obstacle
}

// Step is a rule that acts on the connection or might, a route, or a guess about the node.
type Step struct {
	// Rule is zero for a step that is no rule's. It has position 0 for a base chain's
	// policy, and for the end of a chain of kube-proxy's that did nothing.
	Rule ruleset.RuleRef
	Hook ruleset.Hook
	// Own is set in kube-proxy's chains, and NAT below a NAT base chain.
	Own, NAT bool
	// Packet is which of the connection's takes the step, and Tunnel is set for the outer packet that wraps it.
	Packet netfilter.Role
	Tunnel bool
	// Action is what is done. For a map it is the value of Element, whose key has Fields.
	// It is nil for a rule that only marks or remembers.
	Action  ruleset.Action
	Fields  []ruleset.Field
	Element *ruleset.Element
	// Route is nil unless the step is a routing decision. Interface is then the one that it leaves by, if known.
	Route     *netfilter.Way
	Interface string
	// Share is the part of all new connections that take this step.
	Share float64
	// Unless the Basis is known, Assumed names the test, such as "match set". Skipped tells that it was taken to fail.
	Basis   netfilter.Basis
	Assumed string
	Skipped bool
}

// End is the fate of one branch.
type End struct {
	// Verdict is zero for a branch that can't be followed to its end.
	Verdict service.Verdicts
	// Endpoint is where the destination was translated to, even if the packet is stopped later.
	Endpoint netip.AddrPort
	// SeenAs is the client's address after any source NAT, or zero if that is not known.
	SeenAs     netip.Addr
	Masquerade bool
	Share      float64
	// Guessed is set when the branch takes an undecided step.
	Guessed bool
	// Block is nil unless something on the node other than kube-proxy's rules stops the
	// connection. It is set for what raises no alert too, such as a rule for one pod.
	Block *service.Block
	// Steps indexes the steps of this branch, in order.
	Steps []int
}

// pathBuilder turns the evaluator's result into a Path.
type pathBuilder struct {
	*view
	*netfilter.Result
	path   *Path
	direct bool

	undecided []netfilter.StepIndex
	// places holds the index in the path of each step that is in it, and shown counts each chain's assumptions.
	places map[netfilter.StepIndex]int
	shown  map[*ruleset.Chain]int
}

func (b *pathBuilder) build() {
	ends := make(map[*netfilter.Fate]End, len(b.Fates))
	for i := range b.Fates {
		ends[&b.Fates[i]] = b.endOf(&b.Fates[i])
	}
	// Where kube-proxy's rules only refuse the connection, it is all one what else stops it.
	refused := !b.direct && b.path.Outcome.Verdicts&(service.Forward|service.Pass) == 0
	goesAstray := func(f *netfilter.Fate) bool { return ends[f].Block != nil && !refused }
	b.undecided = b.Undecided(func(f *netfilter.Fate) uint8 { return uint8(netfilter.Is(goesAstray(f))) })

	b.places, b.shown = map[netfilter.StepIndex]int{}, map[*ruleset.Chain]int{}
	// fine holds the endpoints that some fork gets to, or may.
	fine := map[netip.AddrPort]bool{}
	type ending struct {
		endpoint netip.AddrPort
		verdict  service.Verdicts
		cause    service.Cause
		rule     ruleset.RuleRef
	}
	listed := map[ending]bool{}
	order := make([]*netfilter.Fate, len(b.Fates))
	for i := range order {
		order[i] = &b.Fates[i]
	}
	slices.SortStableFunc(order, func(f, g *netfilter.Fate) int { return int(f.Guesses - g.Guesses) })
	for _, f := range order {
		end := ends[f]
		fine[end.Endpoint] = fine[end.Endpoint] || !goesAstray(f)
		like := ending{endpoint: end.Endpoint, verdict: end.Verdict}
		if end.Block != nil {
			like.cause, like.rule = end.Block.Cause, end.Block.Rule
		}
		if listed[like] && f.Guesses > 0 { // it differs only by a guess that decides nothing
			continue
		}
		listed[like] = true
		b.addSteps(f, &end)
		b.path.Ends = append(b.path.Ends, end)
		b.path.HeldByNode = b.path.HeldByNode || !b.direct && b.isHeldByNode(f)
	}
	beforeDNAT := false
	for _, at := range b.undecided {
		beforeDNAT = beforeDNAT || !b.Steps[at].Translated
		b.path.Undecided = append(b.path.Undecided, b.place(at))
	}
	for endpoint, reached := range fine {
		b.path.Stopped = b.path.Stopped || !reached && (len(b.undecided) == 0 || endpoint.IsValid() && !beforeDNAT)
	}
	b.path.Stopped = b.path.Stopped || len(b.undecided) == 0 && slices.ContainsFunc(order, goesAstray)
}

// endOf returns a fate's end, without its steps.
func (b *pathBuilder) endOf(f *netfilter.Fate) End {
	end := End{Verdict: verdictOf(f), SeenAs: f.Client.Addr, Masquerade: f.Masqueraded, Share: f.Share}
	if f.Translated {
		end.Endpoint = f.Server
	}
	want, t := b.path.Outcome, b.storyOf(b.Result, f)
	block := func(cause service.Cause, rule *netfilter.Step) {
		end.Block = &service.Block{Cause: cause, Origin: b.origin}
		if rule != nil {
			end.Block.Rule = rule.Ref()
		}
	}
	o, obstructed := b.obstructionOf(b.Result, f)
	last := &b.Steps[lastStep(b.Result, f)]
	stopped := f.Cause == netfilter.Dropped || f.Cause == netfilter.Rejected
	_, wanted := slices.BinarySearchFunc(want.Endpoints, f.Server, netip.AddrPort.Compare)
	switch {
	case f.Cause == netfilter.Unknown:
		end.Verdict = 0
	case b.direct && f.Cause == netfilter.Completed && !f.Translated:
		end.Verdict, end.Endpoint = service.Forward, f.Server
	case obstructed && (names(want.StoppedBy, o.Rule) || names(want.TakenBy, o.Rule)): // the mismatch says so
	case obstructed:
		end.Block = &o.Block
		if !stopped {
			end.Verdict = service.Drop
		}
	case stopped && want.Refuses(end.Endpoint):
		block(service.CauseServiceAddress, last)
	case stopped && want.Verdicts&end.Verdict == 0 || stopped && b.direct:
		block(service.CauseFirewall, last)
	case stopped, b.isHeldByNode(f):
	case f.Translated && (b.direct || !wanted && want.StoppedBy == nil):
		block(service.CauseOtherNAT, t.dnat)
	case !f.Translated && want.Verdicts&service.Pass == 0:
		block(service.CauseOtherNAT, t.prevented)
	case t.prevented != nil && t.asked != 0 && !f.Masqueraded && !want.MarkIgnored &&
		!b.keepsSource(f, b.origin == service.FromNode):
		block(service.CauseOtherNAT, t.prevented)
	}
	return end
}

func names(rule *ruleset.RuleRef, other ruleset.RuleRef) bool { return rule != nil && *rule == other }

// addSteps lists those steps of a fate that a reader needs.
func (b *pathBuilder) addSteps(f *netfilter.Fate, end *End) {
	for _, at := range b.Path(f) {
		_, undecided := slices.BinarySearch(b.undecided, at)
		end.Guessed = end.Guessed || undecided
		if _, placed := b.places[at]; placed || undecided || b.matters(at, f) {
			end.Steps = append(end.Steps, b.place(at))
		}
	}
}

// matters reports whether a step that decides nothing is worth showing.
func (b *pathBuilder) matters(at netfilter.StepIndex, f *netfilter.Fate) bool {
	// maxAssumed keeps a policy engine's rules from drowning a path.
	const maxAssumed = 8
	s := &b.Steps[at]
	fails := f.Cause != netfilter.Completed && s.Role == f.Role
	switch {
	case s.Role == netfilter.Ack && !fails, s.Outer && f.Tunnel == nil:
		return false
	case s.Way != nil:
		usual := s.Way.Route != nil && (s.Way.Route.Table == routing.MainTable || s.Way.Route.Table == routing.LocalTable)
		return !usual && !b.stack.Routes().SettingsUnknown || at == lastStep(b.Result, f) && fails
	case s.Skipped && s.Basis == netfilter.OrdinaryClient:
		b.shown[s.Chain]++
		return b.shown[s.Chain] <= maxAssumed
	case s.Skipped || s.Chain == nil:
		return false
	case s.Position == 0 && s.Action == nil:
		return !b.direct && !s.Outer && b.losesPacket(b.Result, at) // no rule is meant to take those
	}
	return true
}

// place returns the index of a step in the path, and adds it if it is not there yet.
func (b *pathBuilder) place(at netfilter.StepIndex) int {
	if i, placed := b.places[at]; placed {
		return i
	}
	s := &b.Steps[at]
	step := Step{
		Rule: s.Ref(), Hook: s.Hook, Own: stepOwner(s).isProxy(), NAT: s.NAT, Packet: s.Role, Tunnel: s.Outer,
		Action: s.Action, Element: s.Element, Route: s.Way, Share: s.Share, Basis: s.Basis, Skipped: s.Skipped,
	}
	if s.Basis != netfilter.Known {
		step.Assumed = nameOf(s.Test)
	}
	if s.Way != nil && s.Way.Kind == routing.Unicast && b.stack.Routes() != nil {
		if link := b.stack.Routes().Link(s.Way.Hop.Link); link != nil {
			step.Interface = link.Name
		}
	}
	if s.Element != nil {
		switch m := s.Rule().Action.(type) {
		case *ruleset.Dispatch:
			step.Fields = m.Fields
		case *ruleset.Pick:
			step.Fields = m.Fields
		}
	}
	b.places[at], b.path.Steps = len(b.path.Steps), append(b.path.Steps, step)
	return b.places[at]
}
