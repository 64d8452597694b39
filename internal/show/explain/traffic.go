package explain

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"proxyhealth_exporter/internal/judge/remedy"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/traffic"
	"proxyhealth_exporter/internal/show/report"
)

// maxUnanswered bounds the endpoints that a family lists.
const maxUnanswered = 20

// connections is what recent connections did in one family.
type connections struct {
	// Recent is nil where they are not counted.
	Recent      *traffic.Counts `json:"recent_connections"`
	SilentPeers []silentPeer    `json:"silent_peers"`
	Unanswered  []unanswered    `json:"unanswered"`
}

type silentPeer struct {
	Node        string    `json:"node"`
	Since       time.Time `json:"since,omitzero"`
	Unanswered  int       `json:"unanswered"`
	Description string    `json:"description"`
}

type unanswered struct {
	Service  string         `json:"service"`
	Endpoint netip.AddrPort `json:"endpoint"`
	Protocol string         `json:"protocol"`
	Pod      string         `json:"pod"`
	Node     string         `json:"node"`
	Ready    bool           `json:"ready"`
	traffic.Counts
	Description string `json:"description"`
}

func trafficOf(s *traffic.Summary) connections {
	c := connections{SilentPeers: []silentPeer{}, Unanswered: []unanswered{}}
	if s.Counted {
		c.Recent = &s.Counts
	}
	for _, p := range s.Silent {
		text := fmt.Sprintf("%s answered none of %d recent connections to several Services", p.Node, p.Unanswered)
		if !p.Since.IsZero() {
			text += ", and has been silent since " + clock(p.Since)
		}
		c.SilentPeers = append(c.SilentPeers, silentPeer{p.Node, p.Since.UTC(), p.Unanswered, text})
	}
	for _, e := range s.Endpoints[:min(len(s.Endpoints), maxUnanswered)] {
		if e.Unanswered > 0 {
			c.Unanswered = append(c.Unanswered, newUnanswered(e))
		}
	}
	return c
}

func newUnanswered(e traffic.Endpoint) unanswered {
	text := fmt.Sprintf("%v/%v of %v", e.Addr, e.Protocol, e.Service)
	if where := placeText(service.Place{Pod: e.Pod, Node: e.Node, Ready: e.Ready}); where != "" {
		text += " (" + where + ")"
	}
	return unanswered{
		Service: e.Service.String(), Endpoint: e.Addr, Protocol: e.Protocol.String(), Pod: e.Pod, Node: e.Node,
		Ready: e.Ready, Counts: e.Counts, Description: text + " left " + shareText(e.Counts) + " unanswered",
	}
}

func shareText(c traffic.Counts) string {
	return fmt.Sprintf("%d of %s", c.Unanswered, count(c.Total(), "recent connection", "recent connections"))
}

// placeText says where an endpoint is, as in "pod cart-1 on node-2". It is empty for a ready one without names.
func placeText(p service.Place) string {
	var words []string
	if p.Pod != "" {
		words = append(words, "pod "+p.Pod)
	}
	if p.Node != "" {
		words = append(words, "on "+p.Node)
	}
	switch text := strings.Join(words, " "); {
	case p.Ready:
		return text
	case text == "":
		return "no ready endpoint"
	default:
		return text + ", not ready"
	}
}

// FirstSilentPeers is as many as a page has room for.
func (c connections) FirstSilentPeers() []silentPeer {
	return c.SilentPeers[:min(len(c.SilentPeers), maxUnanswered)]
}

// Headline sums the connections up, unless all were answered.
func (c connections) Headline() string {
	if c.Recent == nil || c.Recent.Unanswered == 0 {
		return ""
	}
	text := shareText(*c.Recent) + " went unanswered"
	switch {
	case len(c.SilentPeers) > 0:
		var nodes []string
		for _, p := range c.SilentPeers {
			nodes = append(nodes, p.Node)
		}
		return text + ", and none was answered by " + FewNodes(nodes)
	case len(c.Unanswered) > 0:
		return text + ". The worst: " + c.Unanswered[0].Description
	}
	return text
}

// FewNodes names the first of some nodes, and counts the rest.
func FewNodes(nodes []string) string {
	const shown = 5
	return joinFirst(nodes, shown)
}

// Signs is what /healthz adds to a family on request. Like the rest of that, it names no Service.
type Signs struct {
	Warnings []report.Warning `json:"warnings"`
	// SilentPeers holds the first maxNamedPeers of SilentPeersTotal.
	SilentPeers      []string `json:"silent_peers"`
	SilentPeersTotal int      `json:"silent_peers_total"`
}

const maxNamedPeers = 50

// SignsOf returns what is amiss in a family without failing it.
func SignsOf(f *report.Family) *Signs {
	s := &Signs{SilentPeers: []string{}, SilentPeersTotal: len(f.Traffic.Silent)}
	s.Warnings = slices.DeleteFunc(report.Warnings(), func(w report.Warning) bool { return f.Warning(w) == 0 })
	for _, p := range f.Traffic.Silent[:min(len(f.Traffic.Silent), maxNamedPeers)] {
		s.SilentPeers = append(s.SilentPeers, p.Node)
	}
	return s
}

// pinnedFlows is a group of stale UDP flows.
type pinnedFlows struct {
	Service  string         `json:"service"`
	Frontend netip.AddrPort `json:"frontend"`
	// Endpoint is zero for flows that bypass DNAT.
	Endpoint netip.AddrPort `json:"endpoint,omitzero"`
	Flows    int            `json:"flows"`
}

// addPinned gives the warning about stale UDP flows its groups, and the command that deletes each.
func (w *warning) addPinned(all []traffic.Pinned) {
	for _, p := range all {
		item := pinnedFlows{Service: p.Service.String(), Frontend: p.To, Flows: p.Flows}
		if p.Server != p.To {
			item.Endpoint = p.Server
		}
		w.Flows, w.Remedy = append(w.Flows, item), append(w.Remedy, remedy.DeleteFlows(p))
	}
}

func staleFlowsText(s *traffic.Summary) string {
	const shown = 3
	var groups []string
	rest := s.StaleUDP
	for _, p := range s.Pinned[:min(len(s.Pinned), shown)] {
		groups, rest = append(groups, pinnedText(p)), rest-p.Flows
	}
	if rest > 0 {
		groups = append(groups, count(rest, "more is", "more are")+" stale too")
	}
	return strings.Join(groups, "; ")
}

func pinnedText(p traffic.Pinned) string {
	flows := fmt.Sprintf("%s to %s (%v)", count(p.Flows, "UDP flow", "UDP flows"), portName(service.Owner{Service: p.Service}), p.To)
	verb := "are"
	if p.Flows == 1 {
		verb = "is"
	}
	if p.Server == p.To {
		return fmt.Sprintf("%s %s left untranslated, although there are endpoints", flows, verb)
	}
	return fmt.Sprintf("%s %s pinned to %v, which is no current endpoint", flows, verb, p.Server)
}
