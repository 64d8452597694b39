package explain

import (
	"context"
	"encoding/json"
	"io"
	"net/netip"

	"proxyhealth_exporter/internal/judge/follow"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/trace"
	"proxyhealth_exporter/internal/judge/traffic"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/show/ruletext"
)

type traceItem struct {
	Family string `json:"ip_family"`
	// From is the origin, or the address that stands in its place.
	From     string     `json:"from"`
	To       string     `json:"to"`
	Service  string     `json:"service"`
	PortName string     `json:"port_name"`
	Kind     string     `json:"kind,omitempty"`
	Origin   string     `json:"origin"`
	Source   netip.Addr `json:"source"`
	// Correct is nil when the trace can't tell.
	Correct     *bool          `json:"correct"`
	Reason      service.Reason `json:"reason,omitempty"`
	Description string         `json:"description"`
	Steps       []stepItem     `json:"steps"`
	Outcomes    []outcomeItem  `json:"outcomes"`
	Undecided   []stepItem     `json:"undecided"`
}

type stepItem struct {
	Backend  string  `json:"backend"`
	Table    string  `json:"table"`
	Chain    string  `json:"chain"`
	Rule     string  `json:"rule"`
	Element  string  `json:"element,omitempty"`
	Action   string  `json:"action"`
	Hook     string  `json:"hook"`
	Position int     `json:"position,omitempty"`
	Handle   uint64  `json:"handle,omitempty"`
	Share    float64 `json:"share"`
	Reply    bool    `json:"reply,omitempty"`
	Packet   string  `json:"packet,omitempty"`
	Tunnel   bool    `json:"tunnel,omitempty"`
	Assumed  string  `json:"assumed,omitempty"`
	Wrong    bool    `json:"wrong,omitempty"`
}

type outcomeItem struct {
	Verdict    string         `json:"verdict"`
	Endpoint   netip.AddrPort `json:"endpoint,omitzero"`
	Masquerade bool           `json:"masquerade"`
	Share      float64        `json:"share"`
	Wanted     *bool          `json:"wanted"`
	BlockedBy  service.Cause  `json:"blocked_by,omitempty"`
	RealServer string         `json:"real_server,omitempty"`
	Steps      []int          `json:"steps"`
	// SeenAs is the address that the endpoint sees the client at.
	SeenAs netip.Addr `json:"seen_as,omitzero"`
	Pod    string     `json:"pod,omitempty"`
	Node   string     `json:"node,omitempty"`
	// Recent is nil where the connections are not counted, and OfClient unless the client has made some.
	Recent   *traffic.Counts `json:"recent_connections,omitempty"`
	OfClient *traffic.Counts `json:"recent_connections_of_client,omitempty"`
}

// WriteTraceJSON writes every trace, with every branch.
func WriteTraceJSON(ctx context.Context, w io.Writer, all *follow.Traces, rules *ruletext.Book) error {
	words := newTraceWords(ctx, all, rules)
	out := struct {
		Node   string      `json:"node"`
		Traces []traceItem `json:"traces"`
		Notes  []string    `json:"notes"`
	}{Node: all.Report.Node, Notes: append([]string{}, traceNotes(all)...)}
	for _, traces := range all.Frontends {
		for _, t := range traces {
			out.Traces = append(out.Traces, words.item(t))
		}
	}
	return WriteAsJSON(w, out)
}

func (w *traceWords) item(t *follow.Trace) traceItem {
	item := traceItem{
		Family: t.Family().String(), From: originFlag(t.Origin), To: frontendName(t.Frontend),
		Service: t.Service.String(), PortName: t.PortName, Origin: originFlag(t.Origin), Source: t.Source,
		Reason: t.Diff.Reason, Description: w.conclusion(t), Steps: []stepItem{}, Outcomes: []outcomeItem{},
		Undecided: []stepItem{},
	}
	if t.Asked {
		item.From = t.Source.String()
	}
	if t.Known {
		item.Kind = kindName(t)
	}
	if t.Result != follow.Unknown {
		item.Correct = new(t.Result == follow.Right)
	}
	for _, s := range t.Steps {
		item.Steps = append(item.Steps, w.stepItem(t, s))
	}
	listed := map[[2]string]bool{}
	for _, i := range t.Undecided { // the ways of one guess are listed once
		s := item.Steps[i]
		if key := [2]string{s.Chain, s.Rule}; !listed[key] {
			s.Action, s.Assumed = ruleAction(t.Steps[i]), t.Steps[i].Assumed
			listed[key], item.Undecided = true, append(item.Undecided, s)
		}
	}
	for _, e := range t.Ends {
		outcome := outcomeItem{
			Verdict: verdictWord(e.Verdict), Endpoint: e.Endpoint, Masquerade: e.Masquerade, Share: e.Share,
			RealServer: realServer(t, e), Steps: append([]int{}, e.Steps...),
		}
		if t.KnowsWants() && e.Verdict != 0 {
			outcome.Wanted = new(t.Wanted(e))
		}
		if e.Endpoint.IsValid() {
			outcome.addEndpoint(e, w.seen(t, e.Endpoint))
		}
		if e.Block != nil {
			outcome.BlockedBy = e.Block.Cause
		}
		if i := t.FaultyStep(e); i != follow.NoStep {
			item.Steps[i].Wrong = true
		}
		item.Outcomes = append(item.Outcomes, outcome)
	}
	return item
}

func (o *outcomeItem) addEndpoint(e trace.End, seen seenEndpoint) {
	if o.Pod, o.Node = seen.Pod, seen.Node; e.Verdict == service.Forward && e.Block == nil {
		o.SeenAs = e.SeenAs
	}
	if seen.counted {
		o.Recent = &seen.all
	}
	if seen.ofClient.Total() > 0 {
		o.OfClient = &seen.ofClient
	}
}

func (w *traceWords) stepItem(t *follow.Trace, s trace.Step) stepItem {
	item := stepItem{
		Rule: w.rule(t, s), Element: element(s), Action: stepAction(s), Position: s.Rule.Position, Handle: s.Rule.Handle,
		Share: s.Share, Reply: s.Packet == netfilter.Reply, Tunnel: s.Tunnel, Assumed: assumption(s),
		Packet: map[netfilter.Role]string{netfilter.Ack: "ack", netfilter.Discovery: "discovery"}[s.Packet],
	}
	if s.Rule.Chain != "" || follow.IsGap(s) {
		item.Backend, item.Table = string(toolName(w.Report, s.Rule.Table)), s.Rule.Table.Name
		item.Chain, item.Hook = s.Rule.Chain, s.Hook.String()
	}
	return item
}

func verdictWord(v service.Verdicts) string {
	return map[service.Verdicts]string{
		service.Forward: "forward", service.Reject: "reject", service.Drop: "drop", service.Pass: "none", 0: "unknown",
	}[v]
}

// WriteAsJSON writes the result of a command. It is not for a page, so a rule reads in it as its tool prints it.
func WriteAsJSON(w io.Writer, result any) error {
	e := json.NewEncoder(w)
	e.SetIndent("", "  ")
	e.SetEscapeHTML(false)
	return e.Encode(result)
}
