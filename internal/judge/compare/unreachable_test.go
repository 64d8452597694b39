package compare

import (
	"net/netip"
	"testing"

	"proxyhealth_exporter/internal/judge/service"
)

// In iptables mode, clients that one Service's source ranges leave out fall through to another on the same address.
// The search for blocks follows one of them, so its block says nothing of the others' pods.
func TestABlockOnASharedAddressNeedsPodsForEveryClient(t *testing.T) {
	pod, stray := netip.MustParseAddrPort("10.244.1.2:80"), netip.MustParseAddrPort("100.127.0.1:80")
	to := func(endpoint netip.AddrPort) *service.Outcome {
		return &service.Outcome{Verdicts: service.Forward, Endpoints: []netip.AddrPort{endpoint}}
	}
	for rest, want := range map[netip.AddrPort][2]int{pod: {1, 0}, stray: {0, 1}} {
		fr := &frontend{
			owner: service.Owner{Kind: service.ExternalIP},
			wants: []*service.Want{{}, {NoPods: []netip.AddrPort{stray}}},
			actual: &service.Actual{
				Node: to(pod), Blocks: []service.Block{{Cause: service.CauseNoRoute, Origin: service.FromOutside}},
				Outside: []service.Span{
					{From: netip.IPv4Unspecified(), Outcome: to(rest)}, {From: netip.MustParseAddr("192.0.2.0"), Outcome: to(pod)},
				},
			},
		}
		if blocks, others := sortBlocks(fr, &service.Site{}); [2]int{len(blocks), len(others)} != want {
			t.Errorf("with the rest sent to %v: blocks %v, and unreachable %v", rest, blocks, others)
		}
	}
}
