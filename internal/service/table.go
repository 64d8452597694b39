package service

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/cespare/xxhash/v2"

	"proxyhealth_exporter/internal/inet"
)

// Frontend is a destination that clients use. A NodePort is one frontend for
// each node address that serves NodePorts.
type Frontend struct {
	Addr     netip.Addr
	Port     uint16
	Protocol inet.Protocol
}

func (f Frontend) String() string {
	return fmt.Sprintf("%v/%v", netip.AddrPortFrom(f.Addr, f.Port), f.Protocol)
}

// Compare orders frontends by address, port and protocol.
func (f Frontend) Compare(g Frontend) int {
	return cmp.Or(f.Addr.Compare(g.Addr), cmp.Compare(f.Port, g.Port), cmp.Compare(f.Protocol, g.Protocol))
}

// Kind is the sort of address that a frontend has.
type Kind uint8

// The kinds. Rules alone don't always tell an external IP from a load balancer's.
const (
	ClusterIP Kind = iota
	NodePort
	ExternalIP
	LoadBalancer
)

func (k Kind) String() string {
	return [...]string{"ClusterIP", "NodePort", "ExternalIP", "LoadBalancer"}[k]
}

// Owner is the service port that a frontend belongs to. Service is zero if that is unknown.
type Owner struct {
	Service  Name
	PortName string
	Kind     Kind
}

// Origin is where a packet comes from.
type Origin uint8

// The origins.
const (
	FromOutside Origin = iota
	FromPod
	FromNode
	// FromLoopback is the node's own traffic to a NodePort on 127.0.0.1.
	FromLoopback
)

func (o Origin) String() string { return [...]string{"outside", "pods", "the node", "localhost"}[o] }

// Verdicts is a set of things that can happen to a connection's first packet.
type Verdicts uint8

// The verdicts.
const (
	Forward Verdicts = 1 << iota
	Reject
	Drop
	// Pass means that nothing takes the packet.
	Pass
)

// PartialAffinity is the affinity of endpoints that don't all keep their clients alike.
const PartialAffinity time.Duration = -1

// Outcome is what the kernel does with a frontend's traffic from some source.
type Outcome struct {
	// Endpoints is sorted, and Sum is its [SumOf].
	Endpoints []netip.AddrPort
	Sum       uint64
	Affinity  time.Duration
	// TakenBy names another program's chain that decides the packet's fate.
	TakenBy  string
	Verdicts Verdicts
	// Dispatched is set when the packet meets a rule of kube-proxy's for this
	// very frontend, and Handled when such a rule leads to the verdict. A
	// catch-all, such as the drop of unallocated ClusterIPs, is neither.
	Dispatched, Handled bool
	// Skewed is set when IPVS weighs the endpoints unequally or bypasses NAT.
	Skewed bool
}

// Equal reports whether two outcomes are the same.
func (o *Outcome) Equal(p *Outcome) bool {
	return o.Sum == p.Sum && o.Affinity == p.Affinity && o.TakenBy == p.TakenBy && o.Verdicts == p.Verdicts &&
		o.Dispatched == p.Dispatched && o.Handled == p.Handled && o.Skewed == p.Skewed
}

// SumOf is a digest of a set of endpoints, so that old sets need not be kept.
func SumOf(endpoints []netip.AddrPort) (sum uint64) {
	var buf [18]byte
	for _, e := range endpoints {
		b, _ := e.AppendBinary(buf[:0])
		sum += xxhash.Sum64(b)
	}
	return sum
}

// Span is the outcome for the sources from an address up to the next span's.
type Span struct {
	From netip.Addr
	*Outcome
}

// Actual is a frontend's row in the table traced from the kernel.
type Actual struct {
	// Outside and Pod each cover every source address, in order.
	Outside, Pod []Span
	Node         *Outcome
	// Loopback is nil unless the frontend could be a NodePort that 127.0.0.1 serves too.
	Loopback *Outcome
	// Obstacle describes a rule of kube-proxy's on the way that could not be judged.
	Obstacle string
	// Redundant is set when the frontend is only rejected, and so is any unknown port of its address.
	Redundant bool
}

// Any reports whether some outcome passes a test.
func (a *Actual) Any(test func(*Outcome) bool) bool {
	spanPasses := func(s Span) bool { return test(s.Outcome) }
	return test(a.Node) || a.Loopback != nil && test(a.Loopback) || slices.ContainsFunc(a.Outside, spanPasses) || slices.ContainsFunc(a.Pod, spanPasses)
}

// Handled reports whether kube-proxy's rules forward, reject or drop any of the frontend's traffic.
func (a *Actual) Handled() bool { return a.Any(func(o *Outcome) bool { return o.Handled }) }

// Equal reports whether two rows are the same in effect.
func (a *Actual) Equal(b *Actual) bool {
	same := func(s, t Span) bool { return s.From == t.From && s.Equal(t.Outcome) }
	sameLoopback := a.Loopback == b.Loopback || a.Loopback != nil && b.Loopback != nil && a.Loopback.Equal(b.Loopback)
	return a.Obstacle == b.Obstacle && a.Redundant == b.Redundant && a.Node.Equal(b.Node) && sameLoopback &&
		slices.EqualFunc(a.Outside, b.Outside, same) && slices.EqualFunc(a.Pod, b.Pod, same)
}

// Choice is one right thing to do with a frontend's traffic.
type Choice struct {
	// Endpoints is sorted. Where slices disagree about an endpoint kube-proxy's
	// pick is arbitrary: any non-empty set from Endpoints up to AtMost is then right.
	Endpoints, AtMost []netip.AddrPort
	sum               uint64
	Verdict           Verdicts
	// IgnoresHints marks the use of every endpoint although topology hints apply.
	IgnoresHints bool
}

// Policy lists the right choices, the best first.
type Policy []Choice

// Want is what one Service calls for at one frontend.
type Want struct {
	Owner
	// Inside is for pods and the node, and Outside for everything else.
	Inside, Outside Policy
	// Firewall is nil when every source is allowed.
	Firewall *Firewall
	Affinity time.Duration
	// Serving lists every serving endpoint of a UDP port, to which old flows may stay pinned.
	Serving []netip.AddrPort
	// Optional is set when it is also right to program nothing.
	Optional bool
	// NodeMayGet is a verdict, if any, that kube-proxy's design gives the node's own traffic in place of Inside's.
	NodeMayGet Verdicts
}

// Firewall is a load balancer's source ranges.
type Firewall struct {
	Allowed []netip.Prefix
	// Exempt holds the load balancer's own addresses, which may be allowed too.
	Exempt []netip.Addr
}

// Equal reports whether two wants call for the same rules.
func (w *Want) Equal(v *Want) bool {
	same := func(c, d Choice) bool {
		return c.Verdict == d.Verdict && c.sum == d.sum && c.IgnoresHints == d.IgnoresHints && slices.Equal(c.AtMost, d.AtMost)
	}
	sameFirewall := w.Firewall == v.Firewall || w.Firewall != nil && v.Firewall != nil &&
		slices.Equal(w.Firewall.Allowed, v.Firewall.Allowed) && slices.Equal(w.Firewall.Exempt, v.Firewall.Exempt)
	return w.Owner == v.Owner && w.Affinity == v.Affinity && w.Optional == v.Optional && w.NodeMayGet == v.NodeMayGet &&
		sameFirewall && slices.EqualFunc(w.Inside, v.Inside, same) && slices.EqualFunc(w.Outside, v.Outside, same)
}

// Slim returns a copy that still recognises the rules it calls for, but holds
// no list of endpoints that it can do without.
func (w *Want) Slim() *Want {
	slim := func(p Policy) Policy {
		p = slices.Clone(p)
		for i := range p {
			if p[i].AtMost == nil {
				p[i].Endpoints = nil
			}
		}
		return p
	}
	v := *w
	v.Inside, v.Outside = slim(w.Inside), slim(w.Outside)
	return &v
}
