package trace

import (
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

// Connection is one client's attempt on a frontend.
type Connection struct {
	To   service.Frontend
	From service.Origin
	// Source is the client's address. If it is zero, one that is typical of the origin is used.
	Source netip.Addr
	// ToNode is set when To is on an address of the node's, which the site need not list.
	ToNode bool
}

// Path is the way of one connection through the rules.
type Path struct {
	// Source is the client's address, as given or as chosen.
	Source netip.Addr
	// Steps is in the order of a walk that follows each branch to its end before the next.
	Steps []Step
	Ends  []End
	// Outcome sums up the ends as the verdict sees them, which leaves out blocks.
	Outcome *service.Outcome
	// Obstacle is nil unless a rule of kube-proxy's could not be judged.
	Obstacle *service.Obstacle
}

// Step is a rule that acts on the connection, or that had to be assumed not to.
type Step struct {
	// Rule has position 0 for a base chain's policy, and for the end of a chain of kube-proxy's that did nothing.
	Rule ruleset.RuleRef
	Hook ruleset.Hook
	// Own is set in kube-proxy's chains, NAT below a NAT base chain, and Reply on the way back.
	Own, NAT, Reply bool
	// Action is what is done. For a map it is the value of Element, which Lookup found.
	// It is nil for a rule that only marks or remembers.
	Action  ruleset.Action
	Lookup  ruleset.Lookup
	Element *ruleset.Element
	// Packet is as it meets the rule, and Mark is its mark once the rule's terms have run.
	Packet ruleset.Key
	Mark   uint32
	// Share is the part of all new connections that take this step.
	Share float64
	// Assumed is not empty for a rule that could not be judged, and names the test, such as "match set".
	// Skipped tells that it was then taken not to match.
	Assumed string
	Skipped bool
}

// End is the fate of one branch.
type End struct {
	Verdict service.Verdicts
	// Endpoint is where the destination was translated to, even if the packet is stopped later.
	Endpoint   netip.AddrPort
	Masquerade bool
	Share      float64
	// Block is nil unless the host stops a connection that kube-proxy's rules forward.
	// It is set for what is policy too, such as a rule for one pod, and Policy then says so.
	Block  *service.Block
	Policy bool
	// Steps indexes the steps of this branch, in order.
	Steps []int
}

// recorder collects the steps of a walk.
type recorder struct {
	steps []Step
	// before holds, for each step, the one before it on its branch, counted from 1.
	before []int32
	// skipped counts, in each chain, the rules that were assumed not to match.
	skipped map[*ruleset.Chain]int
}

// maxSkipped keeps a policy engine's rules from drowning a path.
const maxSkipped = 8

// note records the current rule as the packet's next step.
func (w *walker) note(f *frame, p *packet, s Step) {
	r := w.record
	if r == nil {
		return
	}
	if s.Skipped {
		if r.skipped[f.chain]++; r.skipped[f.chain] > maxSkipped {
			return
		}
	}
	s.Rule, s.Hook, s.Own, s.Reply = f.chain.Ref(f.table.ID, f.at), f.hook, f.own, p.reply
	s.NAT, s.Packet, s.Mark, s.Share = f.job != filters, p.Key, p.mark, p.share
	r.steps, r.before = append(r.steps, s), append(r.before, p.step)
	p.step = int32(len(r.steps))
}

func (w *walker) noteSkipped(f *frame, p *packet, rule *ruleset.Rule, assumed string) {
	if rule.Action != nil {
		w.note(f, p, Step{Action: rule.Action, Assumed: assumed, Skipped: true})
	}
}

// Follow traces one connection. The origin FromLoopback sends it to the frontend's port on 127.0.0.1.
func (t *Tracer) Follow(c Connection) Path {
	w := walker{Tracer: t, toNode: c.ToNode}
	if c.From == service.FromLoopback {
		c.From, c.To.Addr = service.FromNode, inet.Localhost()
	}
	path := Path{Source: c.Source}
	if !c.Source.IsValid() {
		path.Source = w.typicalSource(c.From, c.To)
	}
	if !c.Source.IsValid() && c.From == service.FromPod && len(t.podRanges) == 0 {
		path.Source = w.podSourceInRules(c.To, path.Source)
	}
	path.Outcome, path.Obstacle = w.try(c.To, c.From, path.Source, nil).Outcome, w.obstacle

	r := &recorder{skipped: map[*ruleset.Chain]int{}}
	w.record, w.steps = r, 0
	w.connect(c.To, c.From, path.Source, c.Source.IsValid())
	path.Steps = r.steps
	for _, b := range w.branches {
		end := End{Verdict: b.verdict, Masquerade: b.masquerade != nobody, Share: b.share}
		if b.translated != untranslated {
			end.Endpoint = netip.AddrPortFrom(b.Dst, b.Port)
		}
		if b.stoppedBy != nil && path.Outcome.Refuses(end.Endpoint) {
			b.block = &block{Block: service.Block{Cause: service.CauseServiceAddress, Rule: *b.stoppedBy}, verdict: b.verdict}
		}
		if b.block != nil {
			b.block.Origin = c.From
			end.Verdict, end.Block, end.Policy = b.block.verdict, &b.block.Block, b.block.policy
		}
		for step := b.step; step > 0; step = r.before[step-1] {
			end.Steps = append(end.Steps, int(step-1))
		}
		slices.Reverse(end.Steps)
		path.Ends = append(path.Ends, end)
	}
	return path
}

// podSourceInRules returns an address in the range that kube-proxy's rules treat apart, which is
// the pods' if there is just one.
func (w *walker) podSourceInRules(fe service.Frontend, otherwise netip.Addr) netip.Addr {
	w.connect(fe, service.FromPod, otherwise, false)
	if w.site.Pods != service.PodsUnknown || len(w.tests) != 1 ||
		w.dispatched && w.branches[0].verdict == service.Drop {
		return otherwise
	}
	return w.tests[0].From().Next().Next()
}

// LastRules returns the last rule of kube-proxy's that each branch of a frontend's traffic from an origin
// meets on the way to its translation, or the end of the Service's chain in which it is lost.
func (t *Tracer) LastRules(fe service.Frontend, from service.Origin) (rules []ruleset.RuleRef) {
	path := t.Follow(Connection{To: fe, From: from})
	seen := map[ruleset.RuleRef]bool{}
	add := func(ref ruleset.RuleRef) {
		if !ref.IsZero() && !seen[ref] {
			seen[ref], rules = true, append(rules, ref)
		}
	}
	for _, s := range path.Steps {
		if s.Own && s.Rule.Position == 0 && s.Action == nil {
			add(s.Rule)
		}
	}
	for _, end := range path.Ends {
		var last ruleset.RuleRef
		for _, i := range end.Steps {
			if s := path.Steps[i]; s.Own && !s.Skipped && s.Packet.Dst == path.Steps[0].Packet.Dst && !s.Reply {
				last = s.Rule
			}
		}
		add(last)
	}
	return rules
}

// Admission traces a load balancer's probe of a healthCheckNodePort. Nothing of it is kept.
func (t *Tracer) Admission(port uint16) service.Admission {
	if len(t.site.NodePortAddrs) == 0 {
		return service.Admission{}
	}
	w := walker{Tracer: t, probing: true}
	fe := service.Frontend{Addr: t.site.NodePortAddrs[0], Port: port, Protocol: inet.TCP}
	w.connect(fe, service.FromOutside, w.typicalSource(service.FromOutside, fe), false)
	for _, b := range w.branches {
		switch {
		case w.obstacle != nil || b.translated != untranslated:
		case b.stoppedBy != nil:
			return service.Admission{Reason: service.HealthCheckPort, Rule: *b.stoppedBy}
		case b.block != nil:
			return service.Admission{Closed: true, Rule: b.block.Rule}
		}
	}
	return service.Admission{}
}
