package trace

import (
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/ruleset"
)

// checker asks whether the connections that kube-proxy's rules forward then complete.
type checker struct {
	view
	// waiting holds the frontends that are to be checked, in order.
	waiting []service.Frontend
	work    int

	// clearable holds the bits of the mark that some rule of another program's can clear.
	// acceptsAll is set when kube-proxy's rules accept in the forward hook all that they should.
	clearable  uint32
	acceptsAll bool

	// classes is nil from a change of routes, or of other programs' rules, until it is worth finding again.
	// passes holds the connections that have got through since any change.
	classes *Classes
	passes  map[likeness]bool
	// asked is room for one origin's questions.
	asked []originQuestion
}

// expect has a frontend checked again.
func (c *checker) expect(fe service.Frontend, row *Row) {
	if !row.unchecked {
		row.unchecked, c.waiting = true, append(c.waiting, fe)
	}
}

// Check catches up with the search for blocks, for about as much work as it is given. It calls changed for
// each frontend whose row differs, and returns the work that it did.
func (t *Tracer) Check(work int, changed func(service.Frontend)) (did int) {
	c := &t.checker
	if c.work = 0; c.classes == nil && work > 0 && 2*len(c.waiting) > len(t.rows) {
		c.classes = t.findClasses()
	}
	for ; len(c.waiting) > 0 && c.work < work; c.waiting = c.waiting[1:] {
		fe := c.waiting[0]
		if row := t.rows[fe]; row != nil && row.unchecked && c.check(fe, row) {
			changed(fe)
		}
	}
	if len(c.waiting) == 0 {
		c.waiting = nil
	}
	return c.work
}

// check reports whether a frontend's findings have changed.
func (c *checker) check(fe service.Frontend, row *Row) bool {
	const leastWork = 50 // what it takes to find that nothing needs evaluating
	var found findings
	c.work += leastWork
	c.aim(fe)
	row.unchecked = false
	for _, from := range [...]service.Origin{service.FromNode, service.FromOutside, service.FromPod} {
		c.origin = from
		if qs := c.questions(row.rules); len(qs) > 0 && !c.isLikeOneThatPasses(&qs[0]) {
			c.checkOrigin(qs, &found)
		}
	}
	var now *findings
	if !found.equal(&findings{}) {
		now = new(found)
	}
	if now.equal(row.findings) {
		return false
	}
	row.findings, row.Actual = now, now.applyTo(row.rules)
	return true
}

// guessedBlock is a block, with the number of guesses on the way to it. Of one cause's, that with the fewest is named.
type guessedBlock struct {
	service.Block
	guesses int32
}

// checkOrigin adds what befalls one origin. It stops at the first fork that
// gets through, unless one that does can't vouch for the other endpoints.
func (c *checker) checkOrigin(questions []originQuestion, found *findings) {
	var q originQuestion
	var blocks map[service.Cause]guessedBlock
	var stopped []netip.AddrPort
	blocked := true
	// faults holds the fault of each endpoint, which is zero if some fork to it has none.
	var faults map[netip.AddrPort]fault
	var first netip.AddrPort
	until := func(r *netfilter.Result, f *netfilter.Fate) bool {
		t := c.storyOf(r, f)
		o, obstructed := c.obstructionOf(r, f)
		obstructed = obstructed && c.counts(q, o) && !c.isPolicy(r, f, &o)
		damage := c.faultOf(r, f, &t, o, obstructed)
		switch {
		case damage != fault{} || !obstructed && !c.isRefused(r, f):
			blocked = false
		case obstructed && (blocks[o.Cause].Cause == "" || f.Guesses < blocks[o.Cause].guesses):
			if blocks == nil {
				blocks = map[service.Cause]guessedBlock{}
			}
			blocks[o.Cause] = guessedBlock{o.Block, f.Guesses}
		}
		if blocked && obstructed && t.dnat != nil && stepOwner(t.dnat).isProxy() {
			stopped = append(stopped, f.Server)
		}
		vouches := !blocked && c.acceptsAll && c.clearable&t.asked == 0
		if vouches && faults == nil && damage == (fault{}) {
			if like, ok := c.likenessOf(&q, f.Server); ok && f.Translated {
				c.passes[like] = true
			}
			return true
		}
		if faults == nil {
			faults = map[netip.AddrPort]fault{}
		}
		if _, seen := faults[f.Server]; !seen || damage == (fault{}) {
			faults[f.Server] = damage
		}
		return vouches
	}
	for _, q = range questions {
		c.forget()
		c.clients, c.nextOpened, q.Until = q.Clients, 0, until
		for r := range c.evaluator.EvaluateInParts(q.Question) {
			c.work += r.Work
		}
	}
	if blocked && blocks != nil {
		for _, cause := range service.Causes() {
			if b, ok := blocks[cause]; ok {
				found.blocks = append(found.blocks, b.Block)
			}
		}
		slices.SortFunc(stopped, netip.AddrPort.Compare)
		for _, endpoint := range slices.Compact(stopped) {
			found.blocked = append(found.blocked, service.BlockedEndpoint{Origin: c.origin, Endpoint: endpoint})
		}
	}
	for endpoint, damage := range faults {
		if damage != (fault{}) && (!first.IsValid() || endpoint.Compare(first) < 0) {
			first, found.faults[c.origin] = endpoint, damage
		}
	}
}

// counts reports whether an obstruction is of a kind that the verdict reports.
func (c *checker) counts(q originQuestion, o obstruction) bool {
	dependsOnClient := o.Cause == service.CauseReversePath || o.Cause == service.CauseNoRoute && o.Reply
	return slices.Contains(service.Causes(), o.Cause) && (q.routed || !dependsOnClient)
}

// isRefused reports whether kube-proxy's own rules stop a fork because its endpoint is a Service's address.
func (c *checker) isRefused(r *netfilter.Result, f *netfilter.Fate) bool {
	stopped := f.Cause == netfilter.Dropped || f.Cause == netfilter.Rejected
	return stopped && f.Translated && stepOwner(&r.Steps[lastStep(r, f)]).isProxy() && c.refusal(r, f) != 0
}

// faultOf returns the damage to kube-proxy's rules that a fate shows.
func (c *checker) faultOf(r *netfilter.Result, f *netfilter.Fate, t *story, o obstruction, obstructed bool) fault {
	if t.dnat == nil || !stepOwner(t.dnat).isProxy() {
		return fault{}
	}
	if stop := &r.Steps[o.step]; obstructed && o.Cause == service.CauseFirewall && stop.Hook == ruleset.Forward {
		marked := f.Role == netfilter.Request && stop.Mark&t.asked != 0
		shouldAccept := marked || f.Role == netfilter.Reply || f.Role == netfilter.Ack
		if shouldAccept && c.wouldAccept(r, o.step, dataplane.ForwardChain) {
			return fault{o.Rule, verdictOf(f)}
		}
	}
	served := f.Role != netfilter.Request && f.Role != netfilter.Discovery
	wiped := t.prevented != nil && !t.prevented.NAT && !f.Masqueraded
	if served && wiped && !c.keepsSource(f, c.origin == service.FromNode) {
		return fault{rule: t.prevented.Ref()}
	}
	return fault{}
}

// noteChanges works out again whether one endpoint can vouch for the others.
func (c *checker) noteChanges(changes *changes) {
	c.acceptsAll = true
	for _, hook := range c.hooked.all {
		id := hook.Table.ID
		if c.ownership.Uses(id) && id.Name == dataplane.FilterTable && hook.Chain.Base.Hook == ruleset.Forward {
			c.acceptsAll = c.acceptsAll && c.jumpsTo(hook.Table, hook.Chain, dataplane.ForwardChain) &&
				acceptsMarksAndReplies(hook.Table.Chains.Get(dataplane.ForwardChain))
		}
	}
	if !changes.others {
		return
	}
	c.classes, c.clearable = nil, 0
	for id, table := range c.tables {
		if id.Name == dataplane.NATTable || id.Name == dataplane.ProxyTable { // the first question covers these
			continue
		}
		for _, chain := range table.Chains.All() {
			c.clearable |= clearedBy(chain)
		}
	}
}

// acceptsMarksAndReplies reports whether a chain, which may be nil, has both accepts with no further condition.
func acceptsMarksAndReplies(c *ruleset.Chain) bool {
	var marks, replies bool
	for i := 0; c != nil && i < len(c.Rules); i++ {
		if r := &c.Rules[i]; r.Action == ruleset.Accept && len(r.Terms) == 1 {
			mark, isMark := r.Terms[0].(ruleset.MarkIs)
			state, isState := r.Terms[0].(ruleset.StateIn)
			marks, replies = marks || isMark && !mark.Not, replies || isState && state.Established && !state.Not
		}
	}
	return marks && replies
}

func clearedBy(c *ruleset.Chain) (bits uint32) {
	for i := range c.Rules {
		for _, term := range c.Rules[i].Terms {
			switch t := term.(type) {
			case ruleset.SetMark:
				bits |= ^t.Keep ^ t.Flip
			case ruleset.Assign:
				bits |= ^t.Keep | t.Take | t.Flip
			case *ruleset.AssignFromMap:
				bits = ^uint32(0)
			}
		}
	}
	return bits
}
