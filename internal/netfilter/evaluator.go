package netfilter

import (
	"net/netip"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/node/ruleset"
)

// Node is one IP family of the node that packets pass.
type Node struct {
	Family inet.Family
	// Routing may be nil. Every address then has some route, by an interface that isn't known.
	Routing *routing.State
	// Chains lists the base chains. Where two have one priority, the earlier is the first guess at their order.
	Chains []BaseChain
	Source Source
}

// BaseChain is a chain that a hook runs.
type BaseChain struct {
	Table *ruleset.Table
	Chain *ruleset.Chain
}

// Question is a connection to evaluate.
type Question struct {
	Protocol inet.Protocol
	To       netip.AddrPort
	// From is the client's address. It may be zero for a client on the node, and the route then chooses it.
	From netip.Addr
	// Arrival is the interface by which the client's packets come. It is zero for a client on the node.
	Arrival Interface
	// Clients is nil for a single client. Otherwise From is only an example of these addresses, which are taken to be
	// routed as it is. Tests that tell them apart, or that tell the interfaces of single pods apart, answer maybe.
	Clients *netipx.IPSet
	// Returning is set if the client may be on a list of recent ones, and Marked if its packets may come with a mark.
	Returning, Marked bool

	// RulesOnly lets a packet pass whatever else would stop it, such as a missing route, and leaves tunnels out.
	RulesOnly bool
	// RequestOnly ends the connection when its first packet has reached the server.
	RequestOnly bool
	// Assume, if not nil, is asked about each maybe that bears on a packet. Its answer counts in place of that.
	Assume func(*Uncertainty) Answer
	// Until, if not nil, sees each fate as it is found, and ends the evaluation by returning true.
	Until func(*Result, *Fate) bool
}

// Evaluator answers questions about one state of a node. It is for one goroutine.
type Evaluator struct {
	// Done, if not nil, ends all work when it is closed. Every fate is then unknown.
	Done <-chan struct{}

	walk walk
}

// New returns an Evaluator for a node.
func New(node Node) *Evaluator {
	e := &Evaluator{}
	e.Use(node)
	return e
}

// Use moves to another state of a node, and keeps the memory that evaluations have taken.
func (e *Evaluator) Use(node Node) {
	w := &e.walk
	if node.Routing == nil || node.Routing != w.state {
		w.router = newRouter(node.Family, node.Routing, node.Source)
		w.rememberWays()
	}
	w.locals = node.Source
	w.hooks = hooksOf(node.Chains)
	w.chains.record = &w.record
	w.chains.tester = tester{router: &w.router, source: node.Source}
	w.discovered = nil
}

// Evaluate returns every fate that a connection may have. The result lasts until the next call.
func (e *Evaluator) Evaluate(q Question) *Result {
	defer e.shrink()
	return new(*e.evaluate(q, part{}, maxWork))
}

func (e *Evaluator) evaluate(q Question, p part, work int) *Result {
	w := &e.walk
	w.question, w.chains.part = q, p
	w.record.begin(e.Done, work)
	w.flows.reset()
	w.sent = w.sent[:0]
	clear(w.chains.listings)
	w.chains.clients, w.chains.returning, w.chains.assume = q.Clients, q.Returning, q.Assume
	w.connect()
	return &w.record.Result
}

// shrink lets go of the memory that an evaluation with thousands of forks has taken.
func (e *Evaluator) shrink() {
	const keptSteps = 32 * waysPerPart
	if w := &e.walk; cap(w.record.Steps) > keptSteps {
		w.record.Result, w.flows, w.sent, w.chains.exits = Result{}, flows{}, nil, nil
	}
}
