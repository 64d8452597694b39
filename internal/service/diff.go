package service

import (
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/inet"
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
)

// Reasons returns every reason.
func Reasons() []Reason {
	return []Reason{MissingService, StaleService, MissingEndpoint, StaleEndpoint, WrongVerdict, Unhooked, Shadowed, SourceRanges, Affinity}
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

// point is a source that stands for all those treated alike, by the kernel and by every want.
type point struct {
	origin Origin
	src    netip.Addr
	got    *Outcome
	// unsure is set when the source may be either a pod or outside.
	unsure bool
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
	return diff
}

// Inspect judges a declared frontend without the API: wherever its traffic
// should go, kube-proxy's rules must take all of it.
func Inspect(a *Actual, kind Kind) Diff {
	for origin, spans := range [...][]Span{FromOutside: a.Outside, FromPod: a.Pod, FromNode: {{Outcome: a.Node}}} {
		for _, s := range spans {
			d := Diff{Origin: Origin(origin), Got: s.Outcome}
			switch {
			case s.TakenBy != "":
				d.Reason = WrongVerdict
			case d.Origin == FromNode && kind != ClusterIP && s.Verdicts == Pass && a.Outside[0].Verdicts == Reject:
				continue // iptables mode rejects external addresses only for others
			case !s.Handled && !s.Dispatched:
				d.Reason = Unhooked
			case !a.Handled():
				d.Reason = MissingService
			case s.Verdicts&Forward != 0 && s.Verdicts != Forward:
				d.Reason = MissingEndpoint
			case s.Verdicts&Pass != 0:
				d.Reason = MissingService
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
	})
}

func points(q Question, site Site) []point {
	var edges []netip.Addr
	edge := func(p netip.Prefix) {
		edges = append(edges, p.Addr())
		if after := inet.Last(p).Next(); after.IsValid() {
			edges = append(edges, after)
		}
	}
	for _, p := range site.PodCIDRs {
		edge(p)
	}
	for _, w := range q.Wants {
		if w.Firewall != nil {
			for _, p := range w.Firewall.Allowed {
				edge(p)
			}
			for _, a := range w.Firewall.Exempt {
				edge(netip.PrefixFrom(a, a.BitLen()))
			}
		}
	}

	all := make([]point, 0, 8)
	for origin, spans := range [...][]Span{FromOutside: q.Actual.Outside, FromPod: q.Actual.Pod} {
		for i, span := range spans {
			add := func(src netip.Addr) {
				if site.Pods == PodsByAddress && contains(site.PodCIDRs, src) != (Origin(origin) == FromPod) {
					return
				}
				// An unknown pod range is still known to touch neither end of the address space.
				unsure := site.Pods == PodsUnknown && (Origin(origin) == FromPod || i > 0 && i < len(spans)-1)
				all = append(all, point{Origin(origin), src, span.Outcome, unsure})
			}
			add(span.From)
			for _, e := range edges {
				if span.From.Less(e) && (i == len(spans)-1 || e.Less(spans[i+1].From)) {
					add(e)
				}
			}
		}
	}
	if q.Actual.Loopback != nil && !slices.ContainsFunc(q.Wants, func(w *Want) bool { return w.Kind != NodePort }) {
		all = append(all, point{origin: FromLoopback, src: site.NodeAddr, got: q.Actual.Loopback})
	}
	return append(all, point{origin: FromNode, src: site.NodeAddr, got: q.Actual.Node})
}

func (q Question) accepts(p point) (ok, ignoresHints bool) {
	if !p.got.Handled && (len(q.Wants) == 0 || q.Leftover) {
		return true, false
	}
	for _, w := range q.Wants {
		accepted, ignores := w.accepts(p)
		if accepted && !ignores {
			return true, false
		}
		ok = ok || accepted
	}
	return ok, ok
}

func (w *Want) accepts(p point) (ok, ignoresHints bool) {
	if w.Optional && !p.got.Handled {
		return true, false
	}
	if p.origin == FromNode && p.got.Verdicts == w.NodeMayGet {
		return true, false
	}
	if w.bars(p.src) {
		// With no endpoints, iptables mode rejects every source alike.
		if p.got.Verdicts == Drop || p.got.Verdicts == Reject && w.Inside.can(Reject) {
			return true, false
		}
		if !slices.Contains(w.Firewall.Exempt, p.src) {
			return false, false
		}
	}
	c := w.policy(p.origin).find(p.got)
	if c == nil && p.unsure {
		c = w.Inside.find(p.got)
	}
	if c == nil && p.unsure {
		c = w.Outside.find(p.got)
	}
	if c == nil || c.Verdict == Forward && (p.got.Affinity != w.Affinity || p.got.Skewed) {
		return false, false
	}
	return true, c.IgnoresHints
}

func (w *Want) bars(src netip.Addr) bool {
	return w.Firewall != nil && !contains(w.Firewall.Allowed, src)
}

func (w *Want) policy(o Origin) Policy {
	if o == FromOutside {
		return w.Outside
	}
	return w.Inside
}

// find returns the first choice that has an outcome's verdict and endpoints, or nil.
func (p Policy) find(got *Outcome) *Choice {
	for i := range p {
		c := &p[i]
		if c.Verdict == got.Verdicts && (c.sum == got.Sum ||
			c.AtMost != nil && without(c.Endpoints, got.Endpoints) == nil && without(got.Endpoints, c.AtMost) == nil) {
			return c
		}
	}
	return nil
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
	case p.got.TakenBy != "":
		d.Reason = WrongVerdict
	case q.Declared && (!p.got.Handled && !p.got.Dispatched || q.Unhooked && !forwards):
		d.Reason = Unhooked
	case w.bars(p.src) && p.got.Dispatched && (p.got.Handled || q.Actual.Handled()):
		d.Reason = SourceRanges
	case !p.got.Handled:
		d.Reason = MissingService
	case w.Kind == LoadBalancer && p.got.Verdicts == Drop && q.admitsOthers(policy, site):
		d.Reason, d.Allowed = SourceRanges, true
	case forwards && len(d.Unwanted()) > 0:
		d.Reason = StaleEndpoint
	case forwards && len(d.Missing()) > 0:
		d.Reason = MissingEndpoint
	case policy.find(p.got) != nil && p.got.Affinity != w.Affinity:
		d.Reason, d.WantAffinity = Affinity, w.Affinity != 0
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
