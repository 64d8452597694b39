package trace

import (
	"net/netip"
	"slices"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

// sourceRange is a range of addresses that kube-proxy's rules treat apart.
type sourceRange = netipx.IPRange

func (w *walker) noteRange(r sourceRange) {
	if n := len(w.tests); r.From().BitLen() == w.everyone.From().BitLen() && (n == 0 || w.tests[n-1] != r) {
		w.tests = append(w.tests, r)
	}
}

func covers(r, inner netipx.IPRange) bool { return r.Contains(inner.From()) && r.Contains(inner.To()) }

// noClient reports whether a range holds only addresses that no pod or outside client can have.
func noClient(r netipx.IPRange) bool {
	both := func(test func(netip.Addr) bool) bool { return test(r.From()) && test(r.To()) }
	return both(netip.Addr.IsLoopback) || both(netip.Addr.IsMulticast)
}

// address tests one of a packet's addresses against a range.
func (w *walker) address(f *frame, strict bool, p *packet, side ruleset.Side, r netipx.IPRange, not bool) answer {
	switch {
	case !p.isClient(side) || w.exact || covers(r, w.everyone):
	case noClient(r) && f.role != dataplane.PerService: // a load balancer's source ranges may be any
		return is(false, not)
	case strict:
		w.noteRange(r)
	case w.origin == service.FromPod:
		return w.podsIn(r, not)
	case f.job == translates, r.From().IsLinkLocalUnicast() && r.To().IsLinkLocalUnicast():
		return is(false, not) // a DNAT for some outside clients is policy, and one for all but some is not
	case slices.ContainsFunc(w.podRanges, func(pods netipx.IPRange) bool { return covers(pods, r) }):
		return is(false, not)
	default:
		return unjudged
	}
	return is(r.Contains(p.addr(side)), not)
}

// podsIn tests every pod of the node against a range.
func (t *Tracer) podsIn(r netipx.IPRange, not bool) answer {
	switch {
	case t.coversPods(r):
		return is(true, not)
	case len(t.podRanges) > 0 && !slices.ContainsFunc(t.podRanges, r.Overlaps):
		return is(false, not)
	}
	return unjudged
}

// coversPods reports whether a range is so wide that it singles out no pod or Service.
func (t *Tracer) coversPods(r netipx.IPRange) bool {
	return covers(r, t.everyone) || slices.ContainsFunc(t.podRanges, func(pods netipx.IPRange) bool {
		return covers(r, pods)
	})
}

// findPodRanges returns the ranges that hold the node's pods. A CNI may ignore the Node's range, and
// kube-proxy may have been given a wrong one, so one that lacks a known pod's address is left out.
func (t *Tracer) findPodRanges() (ranges []netipx.IPRange) {
	pods := t.stack.Entrance(routeOrigin(service.FromPod))
	for _, p := range slices.Concat(t.site.NodeCIDRs, t.site.PodCIDRs) {
		if pods == nil || !pods.Client.IsValid() || p.Contains(pods.Client) {
			ranges = append(ranges, netipx.RangeOfPrefix(p))
		}
	}
	return ranges
}

// nodeSource returns the address from which the node sends to a frontend.
func (w *walker) nodeSource(fe service.Frontend) netip.Addr {
	if fe.Addr.IsLoopback() || w.isBound(fe.Addr) { // a local address is its own source
		return fe.Addr
	}
	return w.site.NodeAddr
}

// typicalSource returns an address that a client of an origin may have.
func (w *walker) typicalSource(from service.Origin, fe service.Frontend) netip.Addr {
	if from == service.FromNode {
		return w.nodeSource(fe)
	}
	pods := w.stack.Entrance(routeOrigin(service.FromPod))
	if from == service.FromPod && pods != nil && pods.Client.IsValid() {
		return pods.Client
	}
	if from == service.FromPod && len(w.podRanges) > 0 {
		return w.podRanges[0].From().Next().Next() // the first two are the network's and its gateway's
	}
	if w.site.Family == inet.IPv4 { // from the ranges for documentation, RFC 5737 and RFC 3849
		return netip.AddrFrom4([4]byte{198, 51, 100, 254})
	}
	return netip.AddrFrom16([16]byte{0x20, 0x01, 0x0d, 0xb8, 0xff, 0xff, 15: 0xfe})
}
