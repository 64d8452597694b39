package trace

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/ruleset"
)

// connect traces one client's connections, and leaves their ends in w.branches.
func (w *walker) connect(fe service.Frontend, from service.Origin, src netip.Addr, exact bool) {
	w.to, w.origin, w.exact = fe, from, exact || from == service.FromNode
	w.branches, w.tests, w.dispatched, w.natPreventedBy = w.branches[:0], w.tests[:0], false, nil
	w.healthPort = false
	key := ruleset.Key{Dst: fe.Addr, Src: src, Protocol: fe.Protocol, Port: fe.Port}
	w.travel(start(from == service.FromNode), branch{packet: packet{Key: key, share: 1}, verdict: service.Pass})
}

// result is what one client gets.
type result struct {
	*service.Outcome
	// blocks is empty unless every forwarded connection is blocked.
	blocks []service.Block
}

// try traces one client. Its outcome shares what it can with those in known.
func (w *walker) try(fe service.Frontend, from service.Origin, src netip.Addr, known []*service.Outcome) result {
	w.connect(fe, from, src, false)
	r := result{w.outcome(known), w.blocks()}
	if r.TakenBy != nil && !w.alone {
		tests := slices.Clone(w.tests)
		w.alone = true
		w.connect(fe, from, src, false)
		w.alone, w.tests = false, append(w.tests, tests...)
		r.Displaced = slices.ContainsFunc(w.branches, func(b branch) bool { return b.verdict == service.Forward })
	}
	if i := slices.IndexFunc(known, r.Identical); i >= 0 {
		r.Outcome = known[i]
	}
	return r
}

// arrival is the part of a branch that is compared among endpoints.
type arrival struct {
	endpoint    netip.AddrPort
	share       float64
	noHairpin   bool
	unreachable service.Why
}

// outcome sums up w.branches.
func (w *walker) outcome(known []*service.Outcome) *service.Outcome {
	o := &service.Outcome{
		Dispatched: w.dispatched, HealthPort: w.healthPort, NATPreventedBy: w.natPreventedBy, Late: true,
	}
	arrivals, sticks := w.arrivals[:0], false
	for i := range w.branches {
		b := &w.branches[i]
		if sticks = sticks || b.recalled.list != ""; b.recalled.list != "" {
			continue // not a new client
		}
		o.Verdicts |= b.verdict
		o.Handled = o.Handled || b.specific && b.verdict != service.Pass
		o.TakenBy, o.StoppedBy, o.Late = cmp.Or(o.TakenBy, b.takenBy), cmp.Or(o.StoppedBy, b.stoppedBy), o.Late && b.late
		if b.balance != nil {
			o.Affinity, o.Skewed = b.balance.Affinity, b.balance.Skewed
		}
		if b.verdict != service.Forward {
			continue
		}
		arrivals = append(arrivals, arrival{netip.AddrPortFrom(b.Dst, b.Port), b.share, b.noHairpin, b.unreachable})
		if b.unreachable == service.InServiceRange {
			o.RangeRule = b.refusedBy
		}
		if !b.masqueradeMoot && b.takenBy == nil {
			o.Masqueraded = o.Masqueraded || b.masquerade == kubeProxy
			o.Unmasqueraded = o.Unmasqueraded || b.masquerade == nobody
			o.MarkIgnored = o.MarkIgnored || b.masquerade == nobody && b.asked != 0
		}
	}
	w.arrivals = arrivals
	w.listEndpoints(o, known)
	if sticks && o.Verdicts&service.Forward != 0 {
		o.Affinity = affinityOf(w.branches)
	}
	o.ByRanges = o.StoppedBy != nil && dataplane.EnforcesSourceRanges(o.StoppedBy.Chain)
	return o
}

// listEndpoints fills in what an outcome says of each endpoint.
func (w *walker) listEndpoints(o *service.Outcome, known []*service.Outcome) {
	slices.SortFunc(w.arrivals, func(a, b arrival) int { return a.endpoint.Compare(b.endpoint) })
	merged, total := w.arrivals[:0], 0.0
	for _, a := range w.arrivals {
		if total += a.share; len(merged) == 0 || merged[len(merged)-1].endpoint != a.endpoint {
			merged = append(merged, a)
			continue
		}
		last := &merged[len(merged)-1]
		last.share, last.noHairpin = last.share+a.share, last.noHairpin || a.noHairpin
	}
	w.endpoints = w.endpoints[:0]
	for i, a := range merged {
		// A rule holds its probability to about seven digits, and thousands of them are multiplied.
		const slack = 1.001
		ratio := a.share / total * float64(len(merged))
		o.Uneven = o.Uneven || ratio*slack < 0.5 || ratio > 2*slack
		if w.endpoints = append(w.endpoints, a.endpoint); a.noHairpin {
			o.SetNoHairpin(i, len(merged))
		}
		if a.unreachable != 0 {
			o.Unreachable = append(o.Unreachable, service.Unreachable{Endpoint: a.endpoint, Why: a.unreachable})
		}
	}
	o.Sum = service.SumOf(w.endpoints)
	if i := slices.IndexFunc(known, func(k *service.Outcome) bool { return k.Sum == o.Sum }); i >= 0 {
		o.Endpoints = known[i].Endpoints
	} else if len(w.endpoints) > 0 {
		o.Endpoints = slices.Clone(w.endpoints)
	}
}

// blocks returns one block for each cause if all of w.branches that kube-proxy's rules forward are blocked.
func (w *walker) blocks() (blocks []service.Block) {
	for i := range w.branches {
		switch b := &w.branches[i]; {
		case b.verdict != service.Forward || b.recalled.list != "" || b.refusedBy != nil:
		case b.block == nil || b.takenBy != nil:
			return nil
		default:
			b.block.Origin = w.origin
			blocks = addBlocks(blocks, b.block.Block)
		}
	}
	return blocks
}

func addBlocks(blocks []service.Block, more ...service.Block) []service.Block {
	for _, b := range more {
		repeats := func(c service.Block) bool { return c.Cause == b.Cause && c.Origin == b.Origin }
		if !slices.ContainsFunc(blocks, repeats) {
			blocks = append(blocks, b)
		}
	}
	return blocks
}

// affinityOf returns how long a client keeps its endpoint. For that, each
// endpoint must add its new clients to a list that leads back to it alone.
func affinityOf(branches []branch) time.Duration {
	recalls := map[string][]*branch{}
	for i := range branches {
		if b := &branches[i]; b.recalled.list != "" {
			recalls[b.recalled.list] = append(recalls[b.recalled.list], b)
		}
	}
	var timeout time.Duration
	used := map[string]bool{}
	for i := range branches {
		b := &branches[i]
		if b.recalled.list != "" || b.verdict != service.Forward {
			continue
		}
		back := recalls[b.remembered.list]
		strays := func(old *branch) bool { return old.Key != b.Key || old.verdict != service.Forward }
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
