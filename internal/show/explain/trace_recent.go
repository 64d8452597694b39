package explain

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"proxyhealth_exporter/internal/judge/follow"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/traffic"
	"proxyhealth_exporter/internal/node/inet"
)

// seenEndpoint is where one of a trace's endpoints is, and what recent connections to it did.
type seenEndpoint struct {
	addr netip.AddrPort
	service.Place
	// counted is set when all, and ofClient with it, are known.
	counted       bool
	all, ofClient traffic.Counts
}

// serviceEndpoints is all that is known of one Service's endpoints in one family.
type serviceEndpoints struct {
	places map[netip.Addr]service.Place
	recent map[service.Frontend]traffic.Endpoint
}

type serviceInFamily struct {
	service.Name
	inet.Family
}

func (w *traceWords) seen(t *follow.Trace, addr netip.AddrPort) seenEndpoint {
	key, summary := serviceInFamily{t.Service, t.Family()}, &w.Report.Families[t.Family()].Traffic
	at := func(a netip.AddrPort, p inet.Protocol) service.Frontend {
		return service.Frontend{Addr: a.Addr(), Port: a.Port(), Protocol: p}
	}
	known, cached := w.endpoints[key]
	if !cached {
		known = serviceEndpoints{w.Report.Objects.ObjectsOf(t.Service).Places(t.Family()), map[service.Frontend]traffic.Endpoint{}}
		for _, e := range summary.Endpoints {
			if e.Service == t.Service {
				known.recent[at(e.Addr, e.Protocol)] = e
			}
		}
		w.endpoints[key] = known
	}
	recent, to := known.recent[at(addr, t.Frontend.Protocol)], netip.AddrPortFrom(t.Frontend.Addr, t.Frontend.Port)
	return seenEndpoint{
		addr: addr, Place: known.places[addr.Addr()], all: recent.Counts, ofClient: recent.OfClient,
		counted: summary.Counted && traffic.NeedsAnswer(t.Frontend.Protocol, to, addr),
	}
}

// allSeen returns the endpoints of some traces of one frontend, each once, and the most unanswered first.
func (w *traceWords) allSeen(traces ...*follow.Trace) (all []seenEndpoint) {
	for _, t := range traces {
		for _, e := range t.Ends {
			if e.Endpoint.IsValid() {
				all = append(all, w.seen(t, e.Endpoint))
			}
		}
	}
	slices.SortFunc(all, func(a, b seenEndpoint) int {
		return cmp.Or(cmp.Compare(b.all.Unanswered, a.all.Unanswered), cmp.Compare(b.all.Answered, a.all.Answered),
			a.addr.Compare(b.addr))
	})
	return slices.Compact(all)
}

// failing adds up the connections to a trace's endpoints: the client's own if it made any, and else everyone's. It
// reports whether any went unanswered, and only then are the counts of use.
func (w *traceWords) failing(t *follow.Trace) (traffic.Counts, bool) {
	if w.Report.Families[t.Family()].Traffic.Unanswered == 0 { // which spares a wide Service's thousands of traces
		return traffic.Counts{}, false
	}
	var all, ofClient traffic.Counts
	for _, e := range w.allSeen(t) {
		all, ofClient = all.Plus(e.all), ofClient.Plus(e.ofClient)
	}
	recent := cmp.Or(ofClient, all)
	return recent, recent.Unanswered > 0
}

// endpointTable lists where a frontend's endpoints are and how they have fared, if anything is known of that.
func (p *tracePrinter) endpointTable(traces []*follow.Trace) {
	all := p.allSeen(traces...)
	counted := slices.ContainsFunc(all, func(e seenEndpoint) bool { return e.counted })
	if !counted && !slices.ContainsFunc(all, func(e seenEndpoint) bool { return e.Pod != "" || e.Node != "" }) {
		return
	}
	p.Line("")
	if counted {
		p.Line("Endpoints, and this node's connections to them through the Service in the last %s:", span(traffic.Window))
	} else {
		p.Line("Endpoints:")
	}
	shown := all[:min(len(all), textLimit)]
	addrWidth, placeWidth := 0, 0
	for _, e := range shown {
		addrWidth, placeWidth = max(addrWidth, len(e.addr.String())), max(placeWidth, len(placeText(e.Place)))
	}
	for _, e := range shown {
		row := fmt.Sprintf("  %-*s  %-*s  %s", addrWidth, e.addr, placeWidth, placeText(e.Place), e.recentText())
		p.Line("%s", strings.TrimRight(row, " "))
	}
	if more := len(all) - len(shown); more > 0 {
		p.Line("  and %d more; --output=json has them all", more)
	}
}

func (e seenEndpoint) recentText() string {
	words := func(c traffic.Counts) string {
		if c.Unanswered == 0 {
			return fmt.Sprintf("%d answered", c.Answered)
		}
		return fmt.Sprintf("%d UNANSWERED, %d answered", c.Unanswered, c.Answered)
	}
	switch {
	case !e.counted:
		return ""
	case e.all.Total() == 0:
		return "none"
	case e.ofClient.Total() == 0 || e.ofClient == e.all:
		return words(e.all)
	}
	return words(e.all) + " (this client's: " + words(e.ofClient) + ")"
}
