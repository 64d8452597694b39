package service

import (
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/node/ruleset"
)

// Reason is why a frontend is wrong.
type Reason string

// The reasons.
const (
	MissingService  Reason = "missing_service"
	StaleService    Reason = "stale_service"
	MissingEndpoint Reason = "missing_endpoint"
	StaleEndpoint   Reason = "stale_endpoint"
	WrongVerdict    Reason = "wrong_verdict"
	Unhooked        Reason = "unhooked"
	Shadowed        Reason = "shadowed"
	SourceRanges    Reason = "source_ranges"
	Affinity        Reason = "affinity"
	Masquerade      Reason = "masquerade"
	Forwarding      Reason = "forward"
	HealthCheckPort Reason = "health_check"
	Weights         Reason = "weights"
)

// Reasons returns every reason.
func Reasons() []Reason {
	return []Reason{
		MissingService, StaleService, MissingEndpoint, StaleEndpoint, WrongVerdict, Unhooked, Shadowed, SourceRanges,
		Affinity, Masquerade, Forwarding, HealthCheckPort, Weights,
	}
}

// Diff is the first way in which a frontend is wrong. Reason is empty if it is right.
type Diff struct {
	Reason Reason
	Origin Origin
	// Got is what happens to traffic from Origin, and Want the nearest thing that should.
	Got  *Outcome
	Want Choice
	// WantAffinity and Allowed are set for their reasons. Allowed tells whether
	// the wrongly treated sources should have been let in.
	WantAffinity bool
	Allowed      bool
	// WantMasquerade tells, for its reason, whether masquerading is missing or unwanted.
	// Hairpin is set when only an endpoint's connections to itself lack it.
	WantMasquerade, Hairpin bool
	// ForeignRule is another program's rule that causes the mismatch, or zero.
	// A restart of kube-proxy leaves it there.
	ForeignRule ruleset.RuleRef
	// HintsIgnored is set when the frontend is right only by ignoring topology hints.
	HintsIgnored bool
}

// Unwanted returns the endpoints that get traffic and should not.
func (d Diff) Unwanted() []netip.AddrPort {
	if d.Want.AtMost != nil {
		return without(d.Got.Endpoints, d.Want.AtMost)
	}
	return without(d.Got.Endpoints, d.Want.Endpoints)
}

// Missing returns the endpoints that should get traffic and don't.
func (d Diff) Missing() []netip.AddrPort { return without(d.Want.Endpoints, d.Got.Endpoints) }

// without subtracts one sorted list from another.
func without(from, these []netip.AddrPort) []netip.AddrPort {
	var left []netip.AddrPort
	for _, e := range from {
		if _, found := slices.BinarySearchFunc(these, e, netip.AddrPort.Compare); !found {
			left = append(left, e)
		}
	}
	return left
}

// Question is one frontend to be judged.
type Question struct {
	// Wants lists every claim on the frontend. With none, it must not be served.
	Wants  []*Want
	Actual *Actual
	// Declared is set when the kernel has a rule for the frontend, reachable or not.
	Declared bool
	// Unhooked is set when some hook does not lead to the dispatch chain.
	Unhooked bool
	// Leftover judges a second ruleset, which is wrong only where it takes traffic.
	Leftover bool
}

// Compare judges a frontend.
func Compare(q Question, site Site) Diff {
	var diff Diff
	for _, p := range points(q, site) {
		ok, ignoresHints := q.accepts(p)
		if !ok {
			return q.explain(p, site)
		}
		diff.HintsIgnored = diff.HintsIgnored || ignoresHints
	}
	if got := q.brokenHairpin(); got != nil {
		return q.hairpinDiff(got)
	}
	return diff
}

// brokenHairpin returns nil if hairpins work for some claim. A leftover's mark gets the primary's masquerading.
func (q Question) brokenHairpin() (got *Outcome) {
	for _, w := range q.Wants {
		if got = w.brokenHairpin(q.Actual); got == nil || q.Leftover || w.Unreachable {
			return nil
		}
	}
	return got
}

func (q Question) hairpinDiff(got *Outcome) Diff {
	return Diff{
		Reason: Masquerade, Origin: FromPod, Got: got, WantMasquerade: true, Hairpin: true,
		ForeignRule: orZero(got.NATPreventedBy),
		Want:        Choice{Verdict: got.Verdicts, Endpoints: got.Endpoints},
	}
}

func orZero(rule *ruleset.RuleRef) ruleset.RuleRef {
	if rule == nil {
		return ruleset.RuleRef{}
	}
	return *rule
}

// Inspect judges a declared frontend without the API: wherever its traffic
// should go, kube-proxy's rules must take all of it.
func Inspect(a *Actual, kind Kind) Diff {
	for origin, spans := range [...][]Span{FromOutside: a.Outside, FromPod: a.Pod, FromNode: {{Outcome: a.Node}}} {
		for _, s := range spans {
			d := Diff{Origin: Origin(origin), Got: s.Outcome}
			switch {
			case s.TakenBy != nil && !s.Displaced, s.HealthPort && kind != NodePort:
				continue
			case s.TakenBy != nil:
				d.Reason, d.ForeignRule = WrongVerdict, *s.TakenBy
			case s.StoppedBy != nil && !s.ByRanges:
				d.Reason = Forwarding
			case d.Origin == FromNode && kind != ClusterIP && s.Verdicts == Pass && a.Outside[0].Verdicts == Reject:
				continue // iptables mode rejects external addresses only for others
			case !s.Handled && !s.Dispatched:
				d.Reason, d.ForeignRule = Unhooked, orZero(s.NATPreventedBy)
			case !a.Handled():
				d.Reason = MissingService
			case s.Verdicts&Forward != 0 && s.Verdicts != Forward:
				d.Reason = MissingEndpoint
			case s.Verdicts&Pass != 0:
				d.Reason = MissingService
			case s.MarkIgnored:
				d.Reason, d.WantMasquerade, d.ForeignRule = Masquerade, true, orZero(s.NATPreventedBy)
			case s.Uneven:
				d.Reason = Weights
			default:
				continue
			}
			return d
		}
	}
	return Diff{}
}

// Imitate returns wants that accept whatever a row does for any source, so
// that without the API a second ruleset can be judged against the first.
func Imitate(a *Actual) []*Want {
	var wants []*Want
	a.Any(func(o *Outcome) bool {
		if o.Handled {
			policy := Policy{{Verdict: o.Verdicts, Endpoints: o.Endpoints, sum: o.Sum}}
			wants = append(wants, &Want{Inside: policy, Outside: policy, Affinity: o.Affinity})
		}
		return false
	})
	return wants
}

// Satisfied is Compare without the explanation, so it works on slim wants.
func Satisfied(q Question, site Site) bool {
	return !slices.ContainsFunc(points(q, site), func(p point) bool {
		ok, _ := q.accepts(p)
		return !ok
	}) && q.brokenHairpin() == nil
}

func (q Question) explain(p point, site Site) Diff {
	d := Diff{Origin: p.origin, Got: p.got}
	if len(q.Wants) == 0 {
		d.Reason = StaleService
		return d
	}
	w := q.Wants[0]
	policy := w.policy(p.origin)
	d.Want = policy[0]
	// A kernel that ignores hints should be told only what else is wrong.
	for _, c := range policy[1:] {
		if other := (Diff{Got: p.got, Want: c}); c.Verdict == Forward && len(other.Unwanted()) < len(d.Unwanted()) {
			d.Want = c
		}
	}
	forwards := p.got.Verdicts&Forward != 0
	switch {
	case p.got.TakenBy != nil:
		d.Reason, d.ForeignRule = WrongVerdict, *p.got.TakenBy
	case q.Declared && (!p.got.Handled && !p.got.Dispatched || q.Unhooked && !forwards):
		d.Reason, d.ForeignRule = Unhooked, orZero(p.got.NATPreventedBy)
	case p.got.StoppedBy != nil && !p.got.ByRanges && d.Want.Verdict == Forward && !w.bars(p.src):
		d.Reason = Forwarding
	case p.got.ByRanges && !w.bars(p.src):
		d.Reason, d.Allowed = SourceRanges, true
	case w.bars(p.src) && !slices.Contains(w.Firewall.Exempt, p.src) && p.got.Dispatched &&
		(p.got.Handled || q.Actual.Handled()):
		d.Reason = SourceRanges
	case !p.got.Handled:
		d.Reason = MissingService
	case w.Kind == LoadBalancer && p.got.Verdicts == Drop && q.admitsOthers(policy, site):
		d.Reason, d.Allowed = SourceRanges, true
	case p.got.Verdicts == Forward && w.choice(p) != nil:
		d.Reason = w.flaw(p, q.Leftover)
		if d.Reason == Forwarding {
			d.Got = new(*p.got)
			d.Got.StoppedBy = p.got.RangeRule
		}
		d.WantAffinity = d.Reason == Affinity && w.Affinity != 0
		if d.Want = *w.choice(p); d.Reason == Masquerade && (p.got.MarkIgnored || w.Masquerade[p.origin] == Required) {
			d.WantMasquerade, d.ForeignRule = true, orZero(p.got.NATPreventedBy)
		}
	case forwards && len(d.Unwanted()) > 0:
		d.Reason = StaleEndpoint
	case forwards && len(d.Missing()) > 0:
		d.Reason = MissingEndpoint
	default:
		d.Reason = WrongVerdict
	}
	return d
}

// admitsOthers reports whether the kernel forwards rightly for some outside
// source, which makes a drop for another one a matter of source ranges.
func (q Question) admitsOthers(policy Policy, site Site) bool {
	return slices.ContainsFunc(q.Actual.Outside, func(s Span) bool {
		return s.Verdicts == Forward && policy.find(s.Outcome) != nil && !contains(site.PodCIDRs, s.From)
	})
}

// CompareOne judges what happens to one client's connections.
func CompareOne(q Question, from Origin, src netip.Addr, got *Outcome, site Site) Diff {
	p := point{origin: from, src: src, got: got, unsure: site.Pods == PodsUnknown && from == FromPod}
	if from == FromNode {
		p = q.nodePoint(got, site)
	}
	ok, ignoresHints := q.accepts(p)
	if !ok {
		return q.explain(p, site)
	}
	if len(q.Wants) > 0 && q.Wants[0].brokenHairpinOf(src, got) {
		return q.hairpinDiff(got)
	}
	return Diff{HintsIgnored: ignoresHints}
}
