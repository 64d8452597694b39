package conntrack

import (
	"context"
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/node/snapshot"
	"proxyhealth_exporter/internal/read/kernel/nfnl"
)

// maxDestinations bounds the memory, should something answer on every port.
const maxDestinations = 100_000

// Destinations counts the entries for each destination that passes a test, in order. It leaves out those that were
// neither translated nor answered, such as a port scan's. Without an error the result is not nil.
func Destinations(ctx context.Context, keep func(service.Frontend) bool) ([]snapshot.Flows, error) {
	counts := map[service.Frontend]snapshot.Flows{}
	err := dump(ctx, func() { clear(counts) }, func(m nfnl.Message) error {
		src, dst := uint16(attrSrc4), uint16(attrDst4)
		if m.Family == unix.NFPROTO_IPV6 {
			src, dst = attrSrc6, attrDst6
		}
		original := m.Attrs.Find(attrOriginal)
		to, protocol := end(original, dst, attrDstPort), original.Find(attrProto).Find(attrNumber)
		if !to.IsValid() || len(protocol) != 1 { // as for ICMP, which has no ports
			return nil
		}
		fe := service.Frontend{Addr: to.Addr(), Port: to.Port(), Protocol: inet.Protocol(protocol[0])}
		flows, seen := counts[fe]
		if !seen && (len(counts) == maxDestinations || !keep(fe)) {
			return nil
		}
		switch {
		case end(m.Attrs.Find(attrReply), src, attrSrcPort) != to:
			flows.Translated++
		case m.Attrs.Find(attrStatus).Uint()&ruleset.StatusSeenReply != 0:
			flows.Direct++
		default:
			return nil
		}
		flows.Destination = snapshot.Destination(fe)
		counts[fe] = flows
		return nil
	})
	if err != nil {
		return nil, err
	}
	all := make([]snapshot.Flows, 0, len(counts))
	for _, fe := range slices.SortedFunc(maps.Keys(counts), service.Frontend.Compare) {
		all = append(all, counts[fe])
	}
	return all, nil
}
