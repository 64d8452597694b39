package explain

import (
	"fmt"
	"net/netip"
	"strings"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/service"
)

type unreachableEndpoint struct {
	Service     string         `json:"service"`
	Endpoint    netip.AddrPort `json:"endpoint"`
	Description string         `json:"description"`
}

func unreachableEndpoints(all []compare.Unreachable) (out []unreachableEndpoint) {
	for _, u := range all {
		out = append(out, unreachableEndpoint{u.Service.String(), u.Endpoint, whyUnreachable(u.Why)})
	}
	return out
}

func whyUnreachable(why service.Why) string {
	switch why {
	case service.InServiceRange:
		return "is in the Service range"
	case service.HasNoRoute:
		return "has no route"
	case service.HostStopsIt:
		return "is stopped by the node's firewall or settings"
	default:
		return "is a Service's address"
	}
}

func unreachableText(all []compare.Unreachable) string {
	var names []string
	for _, u := range all[:min(len(all), textLimit)] {
		name := portName(service.Owner{Service: u.Service})
		names = append(names, fmt.Sprintf("%v of %s %s", u.Endpoint, name, whyUnreachable(u.Why)))
	}
	if more := len(all) - len(names); more > 0 {
		names = append(names, fmt.Sprintf("and %d more, which the JSON form lists", more))
	}
	return count(len(all), "endpoint", "endpoints") + " can't be reached from this node: " + strings.Join(names, "; ")
}
