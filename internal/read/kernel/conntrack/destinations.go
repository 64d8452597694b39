package conntrack

import (
	"context"
	"maps"
	"slices"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/node/snapshot"
)

// maxDestinations bounds the memory, should something answer on every port.
const maxDestinations = 100_000

// Destinations counts the entries for each destination that passes a test, in order. It leaves out those that were
// neither translated nor answered, such as a port scan's. Without an error the result is not nil.
func Destinations(ctx context.Context, keep func(service.Frontend) bool) ([]snapshot.Flows, error) {
	counts := map[service.Frontend]snapshot.Flows{}
	err := dump(ctx, func() { clear(counts) }, func(e *entry) {
		if !e.To.IsValid() { // as for ICMP, which has no ports
			return
		}
		fe := service.Frontend{Addr: e.To.Addr(), Port: e.To.Port(), Protocol: e.Protocol}
		flows, seen := counts[fe]
		switch {
		case !seen && (len(counts) == maxDestinations || !keep(fe)):
			return
		case e.isTranslated():
			flows.Translated++
		case e.has(ruleset.StatusSeenReply):
			flows.Direct++
		default:
			return
		}
		flows.Destination = snapshot.Destination(fe)
		counts[fe] = flows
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
