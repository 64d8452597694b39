package service

import (
	"net/netip"
	"slices"
	"sort"
	"time"

	"github.com/cespare/xxhash/v2"

	"proxyhealth_exporter/internal/node/ruleset"
)

// PartialAffinity is the affinity of endpoints that don't all keep their clients alike.
const PartialAffinity time.Duration = -1

// Outcome is what the kernel does with a frontend's traffic from some source.
type Outcome struct {
	// Endpoints is sorted, and Sum is its [SumOf].
	Endpoints []netip.AddrPort
	Sum       uint64
	Affinity  time.Duration
	// TakenBy is another program's rule that decides the packet's fate, or nil.
	TakenBy *ruleset.RuleRef
	// StoppedBy is the rule or policy that stops a connection which kube-proxy's filter rules should pass, or nil.
	StoppedBy *ruleset.RuleRef
	// NATPreventedBy is another program's rule that keeps the packet from kube-proxy's NAT rules,
	// or wipes the mark with which they ask for masquerading.
	NATPreventedBy *ruleset.RuleRef
	// Unreachable lists, in order, those of Endpoints that have no route or that are a Service's address.
	// RangeRule is the rule that stops those with the reason InServiceRange, or nil.
	Unreachable []Unreachable
	RangeRule   *ruleset.RuleRef
	// noHairpin has a bit set for each endpoint whose connection to itself would not be masqueraded.
	noHairpin []byte
	Verdicts  Verdicts
	// Dispatched is set when the packet meets a rule of kube-proxy's for this
	// very frontend, and Handled when such a rule leads to the verdict. A
	// catch-all, such as the drop of unallocated ClusterIPs, is neither.
	Dispatched, Handled bool
	// Displaced is set when kube-proxy's rules would forward what the rule in TakenBy takes.
	Displaced bool
	// ByRanges is set when StoppedBy is one of the drops with which IPVS mode enforces source ranges.
	ByRanges bool
	// HealthPort is set when kube-proxy's rules let the packet in as a probe of a healthCheckNodePort.
	HealthPort bool
	// Late is set when the packet is stopped untranslated, at a point where the node's mode has translated its own.
	Late bool
	// Masqueraded is set when kube-proxy's rules rewrite the source of some connections, and Unmasqueraded
	// when no rule does for some. Connections whose source would stay as it is count for neither.
	Masqueraded, Unmasqueraded bool
	// MarkIgnored is set when some that kube-proxy has marked for masquerading don't get it.
	MarkIgnored bool
	// Uneven is set when an endpoint's share is under half, or over double, an even one.
	Uneven bool
	// Skewed is set when IPVS reaches some endpoint without NAT.
	Skewed bool
}

// SetNoHairpin notes that the i-th of n endpoints can't connect to itself.
func (o *Outcome) SetNoHairpin(i, n int) {
	if o.noHairpin == nil {
		o.noHairpin = make([]byte, (n+7)/8)
	}
	o.noHairpin[i/8] |= 1 << (i % 8)
}

// WithoutHairpin returns the endpoints that would get their own connections unmasqueraded.
func (o *Outcome) WithoutHairpin() []netip.AddrPort {
	if o.noHairpin == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(o.Endpoints), func(e netip.AddrPort) bool { return !o.lacksHairpin(e) })
}

// lacksHairpin reports whether an endpoint gets traffic, and would get its own unmasqueraded.
func (o *Outcome) lacksHairpin(endpoint netip.AddrPort) bool {
	i, found := slices.BinarySearchFunc(o.Endpoints, endpoint, netip.AddrPort.Compare)
	return found && o.noHairpin != nil && o.noHairpin[i/8]&(1<<(i%8)) != 0
}

// Refuses reports whether kube-proxy's rules stop an endpoint's traffic because it has a Service's address.
func (o *Outcome) Refuses(endpoint netip.AddrPort) bool {
	i, found := slices.BinarySearchFunc(o.Unreachable, endpoint, func(u Unreachable, e netip.AddrPort) int {
		return u.Endpoint.Compare(e)
	})
	return found && o.Unreachable[i].Why != HasNoRoute
}

// Equal reports whether two outcomes send connections to the same places.
func (o *Outcome) Equal(p *Outcome) bool {
	return o.Sum == p.Sum && o.Affinity == p.Affinity && o.Verdicts == p.Verdicts &&
		o.Dispatched == p.Dispatched && o.Handled == p.Handled && o.Skewed == p.Skewed && sameRule(o.TakenBy, p.TakenBy)
}

// sameEffect reports whether two outcomes are equal, and treat connections alike on the way.
func (o *Outcome) sameEffect(p *Outcome) bool {
	return o.Equal(p) && o.Displaced == p.Displaced && o.Late == p.Late && o.Uneven == p.Uneven &&
		o.HealthPort == p.HealthPort &&
		o.Masqueraded == p.Masqueraded && o.Unmasqueraded == p.Unmasqueraded && o.MarkIgnored == p.MarkIgnored &&
		slices.Equal(o.noHairpin, p.noHairpin) && sameRule(o.StoppedBy, p.StoppedBy) && sameRule(o.RangeRule, p.RangeRule)
}

// Identical reports whether two outcomes have the same effect, and name the same rules in the same places.
func (o *Outcome) Identical(p *Outcome) bool {
	return o.sameEffect(p) && slices.Equal(o.Unreachable, p.Unreachable) && same(o.RangeRule, p.RangeRule) &&
		same(o.TakenBy, p.TakenBy) && same(o.StoppedBy, p.StoppedBy) && same(o.NATPreventedBy, p.NATPreventedBy)
}

func same[T comparable](a, b *T) bool { return a == b || a != nil && b != nil && *a == *b }

func sameRule(a, b *ruleset.RuleRef) bool {
	return a == b || a != nil && b != nil && a.Table == b.Table && a.Chain == b.Chain && a.Sum == b.Sum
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
	// Untraceable is a rule of kube-proxy's on the way that could not be judged, or nil.
	Untraceable *Obstacle
	// Blocks holds what stops every connection of an origin. [Blocks] picks those that count.
	Blocks []Block
	// Blocked lists, in order, the endpoints that those connections were on their way to.
	Blocked []BlockedEndpoint
	// CompetingDNAT is another program's DNAT at the priority of kube-proxy's, which takes the frontend's
	// traffic if the kernel happens to run it first. It is nil if there is none.
	CompetingDNAT *ruleset.RuleRef
	// Redundant is set when the frontend is only rejected, and so is any unknown port of its address.
	Redundant bool
}

// Any reports whether some outcome passes a test.
func (a *Actual) Any(test func(*Outcome) bool) bool {
	spanPasses := func(s Span) bool { return test(s.Outcome) }
	return test(a.Node) || a.Loopback != nil && test(a.Loopback) ||
		slices.ContainsFunc(a.Outside, spanPasses) || slices.ContainsFunc(a.Pod, spanPasses)
}

// Spans returns the outcomes for the outside, or for pods.
func (a *Actual) Spans(from Origin) []Span {
	if from == FromPod {
		return a.Pod
	}
	return a.Outside
}

// For returns the outcome for one client.
func (a *Actual) For(from Origin, source netip.Addr) *Outcome {
	if from == FromNode || from == FromLoopback {
		return a.Node
	}
	spans := a.Spans(from)
	after := sort.Search(len(spans), func(i int) bool { return source.Less(spans[i].From) })
	return spans[max(after, 1)-1].Outcome
}

// BlockedEndpoints returns those that a blocked origin's connections were on their way to.
func (a *Actual) BlockedEndpoints(from Origin) (endpoints []netip.AddrPort) {
	for _, b := range a.Blocked {
		if b.Origin == from {
			endpoints = append(endpoints, b.Endpoint)
		}
	}
	return endpoints
}

// Handled reports whether kube-proxy's rules forward, reject or drop any of the frontend's traffic.
func (a *Actual) Handled() bool { return a.Any(func(o *Outcome) bool { return o.Handled }) }

// Equal reports whether kube-proxy's rules have the same effect in two rows.
func (a *Actual) Equal(b *Actual) bool {
	return a.alike(b, (*Outcome).sameEffect) && (a.Untraceable == nil) == (b.Untraceable == nil)
}

// Identical reports whether two rows are the same in everything, blocks and the places of rules included.
func (a *Actual) Identical(b *Actual) bool {
	return a.alike(b, (*Outcome).Identical) && slices.Equal(a.Blocked, b.Blocked) &&
		same(a.Untraceable, b.Untraceable) && same(a.CompetingDNAT, b.CompetingDNAT) && slices.Equal(a.Blocks, b.Blocks)
}

func (a *Actual) alike(b *Actual, equal func(o, p *Outcome) bool) bool {
	sameSpan := func(s, t Span) bool { return s.From == t.From && equal(s.Outcome, t.Outcome) }
	sameLoopback := a.Loopback == b.Loopback || a.Loopback != nil && b.Loopback != nil && equal(a.Loopback, b.Loopback)
	return a.Redundant == b.Redundant && equal(a.Node, b.Node) && sameLoopback &&
		slices.EqualFunc(a.Outside, b.Outside, sameSpan) && slices.EqualFunc(a.Pod, b.Pod, sameSpan)
}
