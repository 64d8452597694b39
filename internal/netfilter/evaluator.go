// Package netfilter works out what the kernel does with a connection, without sending a packet.
//
// It takes the connection's packets, which are the SYN, the SYN-ACK and the ACK, or a UDP request and its reply,
// through every hook, table and routing decision in the kernel's order. It keeps their marks and their conntrack
// entry as the kernel would. It knows nothing of Services or kube-proxy.
//
// Every test answers yes, no or maybe. At a maybe the packet forks, and both ways are followed. Forks that come to
// the same state join again, so a rule that only logs costs nothing. Take this chain:
//
//	-A FORWARD -m time --timestart 22:00 -j LOGGED
//	-A FORWARD -m bpf --bytecode … -j DROP
//
// The first rule forks, and the forks join when LOGGED returns. The second leaves two fates: the connection
// completes, or it is dropped. [Result.Undecided] then names that rule. A random choice, as among a Service's
// endpoints, forks too, but is no maybe: each way is taken by a known share of the connections.
//
// The client is an ordinary, first one. It has an ephemeral port, is under every limit, and is on no list of recent
// clients. That is part of the question, so it leaves the answer certain. The steps say where it was used.
//
// What lies beyond the node is taken to work: a server answers whatever reaches it, by the way that it came.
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
