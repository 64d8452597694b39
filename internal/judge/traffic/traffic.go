// Package traffic says what recent connections to Services really did.
//
// The rules say what should happen on this node. Conntrack says what did, all the way to the endpoint and back. A
// [Tally] takes the entries of one pass over that table, and puts each down to a Service, an endpoint and a peer, which
// is the node that the endpoint is on:
//
//	10.96.0.7:80 → 10.244.2.5:8080, no reply   shop/cart, pod cart-1, node-2: 1 unanswered
//	10.96.0.9:80 → 10.244.2.6:8080, no reply   shop/pay,  pod pay-1,  node-2: 1 unanswered
//
// If that is all that went to node-2, a [Watch] finds it silent. The fault may lie on any node or between them, so
// nothing here bears on the verdict.
//
// The package does no I/O and reads no clock. Its memory grows with the endpoints in use, and not with the connections.
package traffic

import (
	"net/netip"
	"time"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
)

// Window is how long a connection counts as recent. Conntrack keeps a UDP flow no longer, by default.
const Window = 30 * time.Second

// NeedsAnswer reports whether connections of some kind are counted: TCP, and DNS over UDP. Much other UDP is one-way.
func NeedsAnswer(protocol inet.Protocol, to, server netip.AddrPort) bool {
	const dnsPort = 53
	return protocol == inet.TCP || protocol == inet.UDP && (to.Port() == dnsPort || server.Port() == dnsPort)
}

// Outcome is what an entry of conntrack says of the way to its server.
type Outcome uint8

// The outcomes.
const (
	// NoEvidence is a connection that is old, too young to tell, or of a kind that needs no answer.
	NoEvidence Outcome = iota
	Answered
	Unanswered
	// Offloaded is a connection that was answered, and whose packets now skip conntrack, so that it can't be dated.
	Offloaded
)

// Flow is one entry of conntrack.
type Flow struct {
	Client netip.Addr
	// To is where the client sent it, and Server where replies come from. They are equal without DNAT.
	To, Server netip.AddrPort
	Protocol   inet.Protocol
	Outcome    Outcome
}

// Question is what a pass is judged by.
type Question struct {
	Objects service.Cluster
	// Stale reports whether a UDP flow is pinned to the wrong server, and whose it is, if that is known.
	Stale func(to, server netip.AddrPort) (_ service.Name, stale bool)
	// Ignored lists the Services whose unanswered connections make no peer silent.
	Ignored []service.Name
	// Once is set for a command's single pass. That lists the endpoints that answer too, and can't date a silence.
	Once bool
	// Client, if set, has its own connections counted apart as well.
	Client netip.Addr
}

// Summary is one family's part of a pass. A snapshot file holds it as JSON, so it has no client's address, and its
// types only gain fields.
type Summary struct {
	// Counted is set when the recent connections are known. Without it only the stale flows may be.
	Counted bool `json:"counted"`
	Counts
	// Endpoints holds those with unanswered connections, the worst first, and then the others if the question was Once.
	Endpoints []Endpoint `json:"endpoints,omitempty"`
	// Silent has the peer that has been silent longest first.
	Silent []Peer `json:"silent_peers,omitempty"`

	// StaleUDP counts the stale UDP flows, and Pinned holds their largest groups.
	StaleUDP int      `json:"stale_udp_flows,omitempty"`
	Pinned   []Pinned `json:"pinned,omitempty"`
}

// Counts is some recent connections.
type Counts struct {
	Answered   int `json:"answered"`
	Unanswered int `json:"unanswered"`
}

// Total is all of them.
func (c Counts) Total() int { return c.Answered + c.Unanswered }

// Plus returns the sum of two counts.
func (c Counts) Plus(d Counts) Counts {
	return Counts{c.Answered + d.Answered, c.Unanswered + d.Unanswered}
}

func (c *Counts) add(o Outcome) {
	switch o {
	case Answered:
		c.Answered++
	case Unanswered:
		c.Unanswered++
	case NoEvidence, Offloaded:
	}
}

// Endpoint is the recent connections through one Service to one server.
type Endpoint struct {
	Service  service.Name   `json:"service"`
	Addr     netip.AddrPort `json:"endpoint"`
	Protocol inet.Protocol  `json:"protocol"`
	// Pod and Node are empty unless a slice names them. Ready is false too for a server that no slice lists.
	Pod   string `json:"pod,omitempty"`
	Node  string `json:"node,omitempty"`
	Ready bool   `json:"ready"`
	Counts
	// OfClient is the part of them that [Question.Client] made.
	OfClient Counts `json:"-"`
}

// Peer is a node that is silent.
type Peer struct {
	Node string `json:"node"`
	// Since is the first pass that found it so, or zero if the question was Once.
	Since time.Time `json:"-"`
	// Unanswered counts the connections to its ready endpoints.
	Unanswered int `json:"unanswered"`
}

// Pinned is the stale UDP flows that were sent to one frontend, and that go to one server.
type Pinned struct {
	// Service is zero if it is not known.
	Service service.Name   `json:"service"`
	To      netip.AddrPort `json:"to"`
	// Server equals To for flows that bypass DNAT.
	Server netip.AddrPort `json:"server"`
	Flows  int            `json:"flows"`
}
