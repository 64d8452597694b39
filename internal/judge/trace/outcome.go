package trace

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/ruleset"
)

// branch is a fate, as it bears on kube-proxy's rules.
type branch struct {
	*netfilter.Fate
	story
	verdict service.Verdicts
	// specific is set when it is a rule of kube-proxy's for this very frontend that leads to the verdict.
	specific bool
	// takenBy and stoppedBy are as in [service.Outcome].
	takenBy, stoppedBy *netfilter.Step
	// late is set when the packet was stopped untranslated, after the point where the node's mode translates.
	late bool
	// unreachable is zero unless the endpoint has no route, or is stopped as a Service's address by refusedBy.
	unreachable service.Why
	refusedBy   *netfilter.Step
	// masqueradeMoot is set when masquerading can't change the client's address, or isn't reached.
	masqueradeMoot bool
}

func verdictOf(f *netfilter.Fate) service.Verdicts {
	switch {
	case f.Cause == netfilter.Rejected:
		return service.Reject
	case f.Cause == netfilter.Dropped:
		return service.Drop
	case f.Translated:
		return service.Forward
	}
	return service.Pass
}

func (s *surveyor) branchOf(r *netfilter.Result, f *netfilter.Fate) branch {
	b := branch{Fate: f, story: s.storyOf(r, f), verdict: verdictOf(f)}
	if b.dnat != nil && f.Translated {
		if b.specific = stepOwner(b.dnat).isProxy(); !b.specific {
			b.takenBy = b.dnat
		}
	}
	if b.limited != nil {
		s.giveUp(b.limited)
	}
	at := lastStep(r, f)
	last := &r.Steps[at]
	switch stopped := f.Cause == netfilter.Dropped || f.Cause == netfilter.Rejected; {
	case f.Cause == netfilter.Unknown:
		s.giveUp(last)
	case !stopped && f.Translated:
		b.masqueradeMoot = s.keepsSource(f, s.origin == service.FromNode)
		if refusesEveryone(s.stack.Routes(), f) && s.hasClients(s.origin) {
			b.unreachable = service.HasNoRoute
		}
	case !stopped:
	case f.Translated && !stepOwner(last).isProxy(): // a drop among the masquerading rules is a firewall's
		b.verdict, b.masqueradeMoot = service.Forward, true
	case f.Translated:
		b.stoppedBy, b.unreachable = last, s.refusal(r, f)
		if b.unreachable != 0 { // the rules have done as they should
			b.verdict, b.refusedBy, b.stoppedBy, b.masqueradeMoot = service.Forward, last, nil, true
		}
	case last.NAT && last.Hook == ruleset.Postrouting && !stepOwner(last).isProxy():
		b.verdict = service.Pass
	case last.NAT: // whatever stops a packet on this path is no catch-all
		if b.specific = stepOwner(last).isProxy(); !b.specific {
			b.takenBy = last
		}
	default:
		b.late, b.specific = afterTranslation(s.site.Mode, baseOf(r, at).Base), s.isForFrontend(r, at)
		if s.backend == dataplane.BackendIPVS && s.hasVirtualServer(f.Server) {
			b.stoppedBy, b.specific = last, true
		}
	}
	return b
}

// isForFrontend reports whether a step is within a rule of kube-proxy's for this very frontend.
func (s *surveyor) isForFrontend(r *netfilter.Result, at netfilter.StepIndex) bool {
	for step := range callers(r, at) {
		if s.dispatches(step) {
			return true
		}
	}
	return false
}

// dispatches reports whether a step is kube-proxy's, and picks the untranslated packet by its port.
func (s *surveyor) dispatches(step *netfilter.Step) bool {
	if step.Position == 0 || step.Translated || step.Skipped || !stepOwner(step).isProxy() {
		return false
	}
	rule := step.Rule()
	m, isMap := rule.Action.(*ruleset.Dispatch)
	if isMap && step.Element != nil && slices.Contains(m.Fields, ruleset.FieldPort) {
		return true
	}
	return pickedByTerms(rule.Terms)&byPort != 0 && !s.onlyMarks(step.Table, rule.Action)
}

// arrival is the part of a branch that is compared among endpoints.
type arrival struct {
	endpoint netip.AddrPort
	share    float64
	// noHairpin is set when no rule masquerades the connection. hairpinWorks is set on the fork of
	// the endpoint's own connection, if that is masqueraded, and such a fork has no share.
	noHairpin, hairpinWorks bool
	unreachable             service.Why
}

// outcome sums up an evaluation of kube-proxy's rules. It shares what it can with those in known.
func (s *surveyor) outcome(q netfilter.Question, known []*service.Outcome) *service.Outcome {
	o := &service.Outcome{Late: true}
	s.arrivals, s.sticky = s.arrivals[:0], s.sticky[:0]
	for r := range s.evaluator.EvaluateInParts(q) {
		s.work += r.Work
		s.readSteps(r, o)
		s.readFates(r, o)
	}
	s.listEndpoints(o, known)
	if o.Verdicts&service.Forward != 0 && slices.ContainsFunc(s.sticky, stickyBranch.isRecalled) {
		o.Affinity = affinityOf(s.sticky)
	}
	o.ByRanges = o.StoppedBy != nil && dataplane.EnforcesSourceRanges(o.StoppedBy.Chain)
	return o
}

func (s *surveyor) readFates(r *netfilter.Result, o *service.Outcome) {
	for i := range r.Fates {
		b := s.branchOf(r, &r.Fates[i])
		switch {
		case b.Cause == netfilter.Unknown:
		case b.reordered:
			if b.takenBy != nil && s.competingDNAT == nil {
				s.competingDNAT = s.ref(b.takenBy)
			}
		case b.hairpin:
			if b.Masqueraded && b.recalled.list == "" && (!b.self.IsValid() || b.self == b.Server.Addr()) {
				s.arrivals = append(s.arrivals, arrival{endpoint: b.Server, hairpinWorks: true})
			}
		default:
			s.sticky = append(s.sticky, stickyBranch{b.Server, b.verdict, b.recalled, b.remembered})
			if b.recalled.list == "" {
				s.add(o, &b)
			}
		}
	}
}

// readSteps fills in what an outcome says of the rules that were met, whatever came of them.
func (s *surveyor) readSteps(r *netfilter.Result, o *service.Outcome) {
	for i := 1; i < len(r.Steps) && (!o.Dispatched || !r.Steps[i].Translated); i++ {
		step := &r.Steps[i]
		o.Dispatched = o.Dispatched || s.dispatches(step)
		if step.Action == ruleset.Accept && !step.NAT && step.Chain.Name == s.backend.HealthCheckChain() {
			o.HealthPort = o.HealthPort || s.isForFrontend(r, netfilter.StepIndex(i))
		}
	}
}

// add adds a new client's branch to an outcome.
func (s *surveyor) add(o *service.Outcome, b *branch) {
	name := func(rule **ruleset.RuleRef, step *netfilter.Step) {
		if *rule == nil && step != nil {
			*rule = s.ref(step)
		}
	}
	name(&o.TakenBy, b.takenBy)
	name(&o.StoppedBy, b.stoppedBy)
	name(&o.NATPreventedBy, b.prevented)
	o.Verdicts |= b.verdict
	o.Handled = o.Handled || b.specific && b.verdict != service.Pass
	o.Dispatched = o.Dispatched || b.specific && b.stoppedBy != nil && !b.Translated
	o.Late = o.Late && b.late
	if b.dnat != nil {
		if balance, ok := b.dnat.Action.(*ruleset.Balance); ok && b.Translated {
			o.Affinity, o.Skewed = balance.Affinity, balance.Skewed
		}
	}
	if b.verdict != service.Forward {
		return
	}
	if b.unreachable == service.InServiceRange {
		o.RangeRule = s.ref(b.refusedBy)
	}
	matters := !b.masqueradeMoot && b.takenBy == nil
	if matters {
		o.Masqueraded = o.Masqueraded || b.masqueradedByProxy()
		o.Unmasqueraded = o.Unmasqueraded || !b.Masqueraded
		o.MarkIgnored = o.MarkIgnored || !b.Masqueraded && b.asked != 0
	}
	noHairpin := matters && s.origin == service.FromPod && !b.Masqueraded && b.asked == 0
	s.arrivals = append(s.arrivals,
		arrival{endpoint: b.Server, share: b.Share, noHairpin: noHairpin, unreachable: b.unreachable})
}

// listEndpoints fills in what an outcome says of each endpoint.
func (s *surveyor) listEndpoints(o *service.Outcome, known []*service.Outcome) {
	slices.SortFunc(s.arrivals, func(a, b arrival) int {
		return cmp.Or(a.endpoint.Compare(b.endpoint), cmp.Compare(b.share, a.share))
	})
	merged, total := s.arrivals[:0], 0.0
	for _, a := range s.arrivals {
		total += a.share
		if n := len(merged); n > 0 && merged[n-1].endpoint == a.endpoint {
			last := &merged[n-1]
			last.share, last.noHairpin = last.share+a.share, (last.noHairpin || a.noHairpin) && !a.hairpinWorks
		} else if !a.hairpinWorks {
			merged = append(merged, a)
		}
	}
	s.endpoints = s.endpoints[:0]
	for i, a := range merged {
		// A rule holds its probability to about seven digits, and thousands of them are multiplied.
		const slack = 1.001
		ratio := a.share / total * float64(len(merged))
		o.Uneven = o.Uneven || ratio*slack < 0.5 || ratio > 2*slack
		if s.endpoints = append(s.endpoints, a.endpoint); a.noHairpin {
			o.SetNoHairpin(i, len(merged))
		}
		if a.unreachable != 0 {
			o.Unreachable = append(o.Unreachable, service.Unreachable{Endpoint: a.endpoint, Why: a.unreachable})
		}
	}
	o.Sum = service.SumOf(s.endpoints)
	if i := slices.IndexFunc(known, func(k *service.Outcome) bool { return k.Sum == o.Sum }); i >= 0 {
		o.Endpoints = known[i].Endpoints
	} else if len(s.endpoints) > 0 {
		o.Endpoints = slices.Clone(s.endpoints)
	}
}

// stickyBranch is the part of a branch that session affinity is judged by.
type stickyBranch struct {
	endpoint             netip.AddrPort
	verdict              service.Verdicts
	recalled, remembered sticky
}

func (b stickyBranch) isRecalled() bool { return b.recalled.list != "" }

// affinityOf returns how long a client keeps its endpoint. For that, each
// endpoint must add its new clients to a list that leads back to it alone.
func affinityOf(branches []stickyBranch) time.Duration {
	recalls := map[string][]stickyBranch{}
	for _, b := range branches {
		if b.isRecalled() {
			recalls[b.recalled.list] = append(recalls[b.recalled.list], b)
		}
	}
	var timeout time.Duration
	used := map[string]bool{}
	for _, b := range branches {
		if b.isRecalled() || b.verdict != service.Forward {
			continue
		}
		back := recalls[b.remembered.list]
		strays := func(old stickyBranch) bool { return old.endpoint != b.endpoint || old.verdict != service.Forward }
		if len(back) == 0 || slices.ContainsFunc(back, strays) {
			return service.PartialAffinity
		}
		d := cmp.Or(b.remembered.timeout, back[0].recalled.timeout)
		if d == 0 || timeout != 0 && d != timeout {
			return service.PartialAffinity
		}
		timeout, used[b.remembered.list] = d, true
	}
	if len(used) < len(recalls) { // old clients still go to an endpoint that new ones don't
		return service.PartialAffinity
	}
	return timeout
}
