// Package whatif gives the difference between two states of a node: the connections that end one way in the first,
// and another way in the second. It is a pure function, and three things use it:
//
//	diff        yesterday's snapshot   and  today's
//	preflight   the node               and  a model of it in nftables mode
//	a remedy    the node               and  a copy with the remedy's edits
//
// A node has too many connections to evaluate each, so the work is cut down in two ways. Frontends that nothing tells
// apart are evaluated once. And an origin's clients are first asked about all at once, with only the chains that the
// exporter keeps. Only where that leaves the answer open, and differently so in the two states, are single clients
// tried with every rule.
package whatif

import (
	"cmp"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/trace"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/network"
	"proxyhealth_exporter/internal/node/ruleset"
)

// State is one IP family of a node, as it is or as it might be.
type State struct {
	compare.Served
	Backend dataplane.Backend
	Host    *network.Host
	Tables  []*ruleset.Table
	// Others has the chains and sets that the tables leave out, or is nil. Two states that share it have the same ones.
	Others *netfilter.Plain
	// API holds the objects that the frontends' wants came from. It is nil if there were none, and frontends
	// are then compared whatever became of their Services.
	API *service.Cluster
	// ServiceRanges holds the ranges that ClusterIPs are taken from, as far as they are known.
	ServiceRanges []netip.Prefix
}

// Options widen a comparison, which always covers the frontends and the healthCheckNodePorts.
type Options struct {
	// OtherTraffic adds a sample of the connections that are for no Service.
	OtherTraffic bool
	// Also lists further destinations of that kind.
	Also []service.Frontend
	// Done, if not nil, ends all work when it is closed. The result is then of no use.
	Done <-chan struct{}
}

// Result is the difference between two states.
type Result struct {
	Changes []Change
	// Stopped holds the connections that certainly fail in the second state, whether or not they did in the first.
	// Their Before is zero.
	Stopped []Change
	// Undecided holds those that may differ.
	Undecided []Undecided
}

// Calls are the connections of some clients to some targets that fare alike.
type Calls struct {
	// Targets starts with the one that was evaluated.
	Targets []Target
	From    service.Origin
	// Client is zero for the whole origin, or all of it that kube-proxy's rules treat alike.
	Client netip.Addr
}

// Change is how some connections end in each state.
type Change struct {
	Calls
	Before, After trace.Ending
}

// Undecided is some connections whose fate can't be compared.
type Undecided struct {
	Calls
	// Decider is a test that they depend on in only one of the states. It is zero if there were too many clients to try.
	trace.Decider
	// After is set if that is the second state.
	After bool
}

// maxEvaluations bounds the work on single clients, at some tens of seconds.
const maxEvaluations = 400_000

// Between compares two states.
func Between(before, after *State, o Options) Result {
	c := &comparison{sides: [2]*side{newSide(before, o.Done), newSide(after, o.Done)}}
	targets := c.serviceTargets()
	var open []question
	for _, group := range c.sort(targets, (*side).keptClasses) {
		open = append(open, c.ask(c.questionsAbout(group))...)
	}
	if o.OtherTraffic {
		open = append(open, c.ask(c.otherTraffic(targets, o.Also))...)
	}
	c.askSingly(open)
	return c.Result
}

// side is a state that is being compared.
type side struct {
	*State
	tracer    *trace.Tracer
	kept, all *trace.Classes
}

func newSide(s *State, done <-chan struct{}) *side {
	t := trace.Of(s.Backend, s.Site, s.Host, s.Tables, done)
	return &side{State: s, tracer: t, kept: t.Classes(nil)}
}

func (s *side) keptClasses() *trace.Classes { return s.kept }

// allClasses reads every chain and set, which can take seconds.
func (s *side) allClasses() *trace.Classes {
	if s.all == nil {
		s.all = s.tracer.Classes(s.Others)
	}
	return s.all
}

type comparison struct {
	Result
	// sides holds the state before, and the one after.
	sides [2]*side
	// clients holds the addresses that the outside and the pods have in both.
	clients [service.FromPod + 1]*netipx.IPSet
}

// question is about the connections of one client or, with among, of many.
type question struct {
	Calls
	among *netipx.IPSet
}

// ask answers questions with the chains that are kept, and returns those that this leaves open.
func (c *comparison) ask(questions []question) (open []question) {
	for _, q := range questions {
		fates := c.fatesOf(q, false)
		if isCertain(fates) || oddDecider(fates) == nil && c.hasSameRules() {
			c.record(q, fates)
		} else {
			open = append(open, q)
		}
	}
	return open
}

// hasSameRules reports whether a test that can't be decided has the same answer in both states.
func (c *comparison) hasSameRules() bool {
	before, after := c.sides[0], c.sides[1]
	return before.Others == after.Others || before.allClasses().Digest == after.allClasses().Digest
}

// askSingly answers questions for one client of each kind, with every chain and set.
func (c *comparison) askSingly(open []question) {
	type trial struct {
		question
		clients []netip.Addr
	}
	var trials []trial
	kinds := map[*netipx.IPSet][]netip.Addr{}
	for _, q := range open {
		clients := []netip.Addr{q.Client}
		if q.among != nil {
			if kinds[q.among] == nil {
				kinds[q.among] = c.kindsOfClient(q)
			}
			clients = kinds[q.among]
		}
		for _, q.Targets = range c.sort(q.Targets, (*side).allClasses) {
			trials = append(trials, trial{q, clients})
		}
	}
	for _, t := range trials {
		tried := t.clients[:min(len(t.clients), 1+maxEvaluations/len(trials))]
		if len(tried) < len(t.clients) {
			c.Undecided = append(c.Undecided, Undecided{Calls: t.Calls})
		}
		for _, t.Client = range tried {
			t.among = nil
			fates := c.fatesOf(t.question, true)
			if odd := oddDecider(fates); odd != nil {
				odd.Calls = t.Calls
				c.Undecided = append(c.Undecided, *odd)
			} else {
				c.record(t.question, fates)
			}
		}
	}
}

func (c *comparison) fatesOf(q question, readAll bool) (fates [2]trace.Fate) {
	target := &q.Targets[0]
	for i, s := range c.sides {
		call := trace.Connection{
			To: target.Frontend, From: q.From, Source: q.Client, Clients: q.among,
			ToNode: target.OnNode, Direct: target.Use != ToService,
		}
		if readAll {
			call.Others = s.Others
		}
		if target.unheard[i] {
			fates[i].Endings = []trace.Ending{{Status: trace.Stopped, Block: service.Block{Cause: service.CauseRefused}, Own: true}}
		} else {
			fates[i] = s.tracer.Fate(call, placesOf(target.routes[i]))
		}
	}
	return fates
}

func isCertain(fates [2]trace.Fate) bool { return len(fates[0].Deciders)+len(fates[1].Deciders) == 0 }

// oddDecider returns nil if two fates are certain, or depend alike on the same tests. Otherwise it returns one of those.
func oddDecider(fates [2]trace.Fate) *Undecided {
	for i, fate := range fates {
		for _, d := range fate.Deciders {
			same := func(e trace.Decider) bool {
				return d.What == e.What && d.Packet == e.Packet && d.Rule.Identity() == e.Rule.Identity()
			}
			if !slices.ContainsFunc(fates[1-i].Deciders, same) {
				return &Undecided{Decider: d, After: i == 1}
			}
		}
	}
	differs := func(p pair) bool { return p.before.Status != p.after.Status }
	if !isCertain(fates) && slices.ContainsFunc(pairsOf(fates), differs) {
		return &Undecided{Decider: fates[1].Deciders[0], After: true}
	}
	return nil
}

// record adds what differs between two fates that can be compared.
func (c *comparison) record(q question, fates [2]trace.Fate) {
	target := &q.Targets[0]
	client := q.Client
	if q.among != nil {
		client = q.among.Ranges()[0].From()
	}
	calledFor := [2]bool{target.isMeantToWork(0, q.From, client), target.isMeantToWork(1, q.From, client)}
	if target.apiChanged && calledFor[0] != calledFor[1] {
		return
	}
	var seen []cause
	for _, p := range pairsOf(fates) {
		change := Change{q.Calls, p.before, p.after}
		// The node's own address depends on the route, so only a pod's or an outside client's is worth keeping.
		hidesClient := q.From != service.FromNode && !target.apiChanged && p.differInSource()
		if (p.before.Status != p.after.Status || hidesClient) && !slices.Contains(seen, causeOf(&change)) {
			seen, c.Changes = append(seen, causeOf(&change)), append(c.Changes, change)
		}
	}
	seen = nil
	for _, e := range fates[1].Endings {
		stop := Change{Calls: q.Calls, After: e}
		if e.Status == trace.Stopped && len(fates[1].Deciders) == 0 && !slices.Contains(seen, causeOf(&stop)) {
			seen, c.Stopped = append(seen, causeOf(&stop)), append(c.Stopped, stop)
		}
	}
}

// pair is an ending in each state.
type pair struct{ before, after trace.Ending }

func (p pair) differInSource() bool {
	certain := p.before.Masqueraded != netfilter.Maybe && p.after.Masqueraded != netfilter.Maybe
	return p.before.Status != trace.Stopped && p.before.Status == p.after.Status && certain &&
		p.before.Masqueraded != p.after.Masqueraded
}

// pairsOf gives each ending its counterpart in the other state. An endpoint that has only taken another's place is
// paired with one that fares alike, so that it makes no difference.
func pairsOf(fates [2]trace.Fate) (pairs []pair) {
	before, after := fates[0].Endings, fates[1].Endings
	if len(before) == 0 || len(after) == 0 {
		return nil
	}
	inBefore, inAfter := counterparts(before), counterparts(after)
	for _, e := range after {
		pairs = append(pairs, pair{inBefore(e), e})
	}
	for _, e := range before {
		if other := inAfter(e); other.Status != e.Status {
			pairs = append(pairs, pair{e, other})
		}
	}
	return pairs
}

// counterparts returns a function that finds, among some endings, the one for the same server. Failing
// that it takes one with the same status, and failing that the best.
func counterparts(endings []trace.Ending) func(trace.Ending) trace.Ending {
	var first [trace.Stopped + 1]*trace.Ending
	for i := range slices.Backward(endings) {
		first[endings[i].Status] = &endings[i]
	}
	return func(e trace.Ending) trace.Ending {
		at, _ := slices.BinarySearchFunc(endings, e, func(a, b trace.Ending) int {
			return cmp.Or(a.Server.Compare(b.Server), cmp.Compare(a.Status, b.Status))
		})
		for _, i := range [...]int{at, at - 1} {
			if 0 <= i && i < len(endings) && endings[i].Server == e.Server {
				return endings[i]
			}
		}
		return *cmp.Or(first[e.Status], first[trace.Arrives], first[trace.Diverted], first[trace.Stopped])
	}
}
