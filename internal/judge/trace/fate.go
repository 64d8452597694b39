package trace

import (
	"cmp"
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/node/ruleset"
)

// Fate is how a connection ends, without the steps on the way. It is what two states of a node are compared by.
type Fate struct {
	// Endings has one for each server and status, in that order.
	Endings []Ending
	// Deciders holds the tests on which the status depends, and that could not be decided. With none it is certain.
	Deciders []Decider
}

// Status is whether a connection does what its client wants.
type Status uint8

// The statuses.
const (
	Arrives Status = iota
	// Diverted means that another program takes the connection, and that it completes there.
	Diverted
	Stopped
)

// Ending is what becomes of the connections that go to one server.
type Ending struct {
	// Server is zero unless the connection is translated.
	Server netip.AddrPort
	Status Status
	// Block says what stops or diverts it. Where it arrives, Rule is the one that masquerades it or prevents that.
	service.Block
	// Own is set when that is kube-proxy's doing.
	Own         bool
	Masqueraded netfilter.Answer

	// These are set where another program's rule stops it. Via holds the jumps that lead to the rule.
	Via []ruleset.RuleRef
	// Packet is the one that is stopped, and SinglesOutPods is set when the rule is for the addresses of only some pods.
	Packet         netfilter.Role
	SinglesOutPods bool
}

// Decider is a test that could not be decided.
type Decider struct {
	// Rule is zero for a test that is no rule's, or is one of kube-proxy's.
	Rule ruleset.RuleRef
	// What names it, as in "match bpf".
	What   string
	Packet netfilter.Role
}

// Place says whether a server is an endpoint of the frontend in hand, and where.
type Place uint8

// The places.
const (
	NoEndpoint Place = iota
	// Here includes an endpoint whose node is not known.
	Here
	OnAnotherNode
)

// Fate evaluates a connection with every rule of every program.
func (t *Tracer) Fate(c Connection, placeOf func(server netip.AddrPort) Place) (fate Fate) {
	v, r, _ := t.evaluate(c)
	endings := make(map[*netfilter.Fate]Ending, len(r.Fates))
	var order []*netfilter.Fate
	for i := range r.Fates {
		if f := &r.Fates[i]; f.Cause != netfilter.Unknown {
			endings[f], order = v.endingOf(r, f, c.Direct, placeOf), append(order, f)
		}
	}
	slices.SortStableFunc(order, func(f, g *netfilter.Fate) int {
		a, b := endings[f], endings[g]
		return cmp.Or(a.Server.Compare(b.Server), cmp.Compare(a.Status, b.Status), cmp.Compare(f.Guesses, g.Guesses))
	})
	for _, f := range order {
		e, last := endings[f], len(fate.Endings)-1
		switch {
		case last < 0 || fate.Endings[last].Server != e.Server || fate.Endings[last].Status != e.Status:
			fate.Endings = append(fate.Endings, e)
		case fate.Endings[last].Masqueraded != e.Masqueraded:
			fate.Endings[last].Masqueraded = netfilter.Maybe
		}
	}
	for _, at := range r.Undecided(func(f *netfilter.Fate) uint8 { return uint8(endings[f].Status) }) {
		s := &r.Steps[at]
		d := Decider{What: nameOf(s.Test), Packet: s.Role}
		if s.Position > 0 && !stepOwner(s).isProxy() {
			d.Rule = s.Ref()
		}
		if !slices.Contains(fate.Deciders, d) {
			fate.Deciders = append(fate.Deciders, d)
		}
	}
	return fate
}

func (v *view) endingOf(
	r *netfilter.Result, f *netfilter.Fate, direct bool, placeOf func(netip.AddrPort) Place,
) Ending {
	e := Ending{Status: Stopped, Block: service.Block{Origin: v.origin}, Masqueraded: netfilter.Is(f.Masqueraded)}
	blame := func(cause service.Cause, rule *netfilter.Step) {
		if e.Cause, e.Own = cause, rule == nil || stepOwner(rule).isProxy(); rule != nil {
			e.Rule = rule.Ref()
		}
	}
	place := NoEndpoint
	if f.Translated {
		e.Server, place = f.Server, placeOf(f.Server)
	}
	t, last := v.storyOf(r, f), lastStep(r, f)
	o, obstructed := v.obstructionOf(r, f)
	completed := f.Cause == netfilter.Completed
	switch {
	case completed && direct && !f.Translated:
		e.Status = Arrives
		blame("", t.snat)
	case completed && v.isHeldByNode(f):
		e.Status = Diverted
		blame(service.CauseUntracked, &r.Steps[trackStep(r, f)])
	case obstructed && (direct || o.Cause != service.CauseFirewall || !v.isPastTranslation(r, f)):
		e.Block, e.Packet = o.Block, f.Role
		v.describeStop(&e, r, o.step)
	case !completed && !obstructed:
		blame(service.CauseRefused, &r.Steps[last])
	case !f.Translated:
		blame(service.CauseUntranslated, t.prevented)
	case place == NoEndpoint && t.dnat != nil && stepOwner(t.dnat).isProxy():
		blame(service.CauseUnwantedEndpoint, t.dnat)
	case v.isAnsweredElsewhere(f) && v.isOnAnotherNode(f, place):
		if blame(service.CauseUnmasqueraded, t.prevented); place == NoEndpoint {
			blame(service.CauseUnmasqueraded, t.dnat)
		}
	case place == NoEndpoint:
		e.Status = Diverted
		blame(service.CauseOtherNAT, t.dnat)
	default:
		e.Status = Arrives
		blame("", cmp.Or(t.snat, t.prevented))
	}
	return e
}

// isPastTranslation reports whether a rule stops a frontend's packet that kube-proxy's rules have already let go by.
// The lack of the translation is then the cause, and not that rule.
func (v *view) isPastTranslation(r *netfilter.Result, f *netfilter.Fate) bool {
	if f.Translated || f.Role == netfilter.Discovery {
		return false
	}
	return f.Role != netfilter.Request || afterTranslation(v.site.Mode, baseOf(r, lastStep(r, f)).Base)
}

func (v *view) describeStop(e *Ending, r *netfilter.Result, at netfilter.StepIndex) {
	if at == 0 {
		return
	}
	e.SinglesOutPods = v.picksOf(r, at).endpoint
	for s := range callers(r, r.Steps[at].Caller) {
		e.Via = append(e.Via, s.Ref())
	}
}

// isAnsweredElsewhere reports whether another node's reply to the client would not come back through this one, which
// the evaluator takes for granted. In IPVS mode the node may call a Service from that Service's address, which all hold.
func (v *view) isAnsweredElsewhere(f *netfilter.Fate) bool {
	fromService := v.origin == service.FromNode && f.Client.Addr == v.to.Addr && v.isBound(v.to.Addr)
	return !f.Masqueraded && (v.origin == service.FromOutside || fromService)
}

func (v *view) isOnAnotherNode(f *netfilter.Fate, place Place) bool {
	isPod := slices.ContainsFunc(v.site.ClusterCIDRs, func(p netip.Prefix) bool { return p.Contains(f.Server.Addr()) })
	leaves := f.Exit.Kind != routing.Local && !v.leadsToPods(f.Exit)
	return leaves && (place == OnAnotherNode || place == NoEndpoint && isPod && f.Exit.Route != nil)
}
