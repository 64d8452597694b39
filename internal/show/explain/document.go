package explain

import (
	"encoding/json"
	"io"
	"math"
	"net/netip"
	"slices"
	"time"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/remedy"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/verdict"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/read/source"
	"proxyhealth_exporter/internal/show/report"
	"proxyhealth_exporter/internal/show/terminal"
)

// document is the explanation in every format. Its JSON fields are public.
type document struct {
	Node        string                  `json:"node"`
	Time        time.Time               `json:"time"`
	Healthy     bool                    `json:"healthy"`
	StaleAfter  float64                 `json:"stale_after_seconds"`
	Notes       []string                `json:"notes"`
	KubeProxy   *proxy                  `json:"kube_proxy,omitempty"`
	Families    map[inet.Family]*family `json:"families"`
	Transitions []terminal.Transition   `json:"transitions"`
	Changes     []change                `json:"changes"`

	// InOrder holds the families for display.
	InOrder []*family `json:"-"`
}

type proxy struct {
	terminal.KubeProxy
	Version string       `json:"version,omitempty"`
	Mode    service.Mode `json:"mode,omitempty"`
}

// Health is one family's part of /healthz. It names no Service, since that is open to the network.
type Health struct {
	State      verdict.State      `json:"state"`
	Backend    dataplane.Backend  `json:"backend"`
	Generation uint64             `json:"generation"`
	Lag        float64            `json:"lag_seconds"`
	Reasons    []service.Reason   `json:"reasons"`
	Blocked    []service.Cause    `json:"blocked"`
	Evidence   []verdict.Evidence `json:"evidence"`
	Message    string             `json:"message"`
}

// HealthOf returns a family's health.
func HealthOf(r *report.Report, f *report.Family) Health {
	return Health{
		State: f.State(), Backend: backendName(r, f.Backend), Generation: f.Generation, Lag: seconds(f.Lag),
		Reasons: append([]service.Reason{}, f.Reasons...), Blocked: f.Causes(),
		Evidence: append([]verdict.Evidence{}, f.Evidence...), Message: Message(r, f),
	}
}

type family struct {
	Health
	Name    string    `json:"-"`
	Since   time.Time `json:"since,omitzero"`
	Summary string    `json:"summary"`
	Detail  string    `json:"detail,omitempty"`

	Advice       string   `json:"advice,omitempty"`
	RestartHelps *bool    `json:"restart_helps"`
	Remedy       []string `json:"remedy"`

	terminal.Counts

	Warnings   []warning    `json:"warnings"`
	Sources    []sourceItem `json:"sources"`
	Mismatches []mismatch   `json:"mismatches"`
	Blocks     []block      `json:"blocks"`
	Routes     []route      `json:"routes,omitempty"`
	connections
	// Unlisted counts the mismatches beyond a display's limit.
	Unlisted int  `json:"-"`
	HasAPI   bool `json:"-"`
	problems []*report.Problem
}

type warning struct {
	Reason      report.Warning        `json:"reason"`
	Count       int                   `json:"count"`
	Description string                `json:"description"`
	Endpoints   []unreachableEndpoint `json:"endpoints,omitempty"`
	Flows       []pinnedFlows         `json:"flows,omitempty"`
	Remedy      []string              `json:"remedy,omitempty"`
}

type sourceItem struct {
	Name  source.Name `json:"source"`
	Up    bool        `json:"up"`
	Error string      `json:"error,omitempty"`
	// Broken tells a failure from a backend that the kernel lacks.
	Broken bool `json:"-"`
}

// place is a frontend and its owner.
type place struct {
	Service  string `json:"service"`
	PortName string `json:"port_name"`
	Kind     string `json:"kind"`
	Frontend string `json:"frontend"`
}

type mismatch struct {
	place
	Reason      service.Reason   `json:"reason"`
	Since       time.Time        `json:"since,omitzero"`
	Age         float64          `json:"age_seconds"`
	Overdue     bool             `json:"overdue"`
	Unwanted    []netip.AddrPort `json:"unwanted_endpoints,omitempty"`
	Missing     []netip.AddrPort `json:"missing_endpoints,omitempty"`
	Description string           `json:"description"`
	ChangedBy   *edit            `json:"changed_by,omitempty"`
}

func seconds(d time.Duration) float64 { return d.Round(time.Millisecond).Seconds() }

// newDocument lists up to limit mismatches for each family.
func newDocument(r *report.Report, limit int) *document {
	d := &document{
		Node: r.Node, Time: r.At.UTC(), Healthy: r.Healthy(), StaleAfter: seconds(r.StaleAfter),
		Notes: append([]string{}, r.Notes...), Families: map[inet.Family]*family{}, Transitions: []terminal.Transition{},
		Changes: changesOf(r),
	}
	if p := r.KubeProxy; r.Saved == nil {
		d.KubeProxy = &proxy{
			KubeProxy: terminal.KubeProxy{Reachable: p.Status.Up(), Healthy: p.Healthy},
			Mode:      p.Proxy.Mode, Version: KubeProxyVersion(r),
		}
	}
	for _, f := range inet.Families() {
		if !r.Families[f].Omitted {
			d.Families[f] = newFamily(r, &r.Families[f], limit)
			d.InOrder = append(d.InOrder, d.Families[f])
		}
	}
	for _, t := range slices.Backward(r.Transitions) {
		d.Transitions = append(d.Transitions, terminal.Transition{
			Time: t.At.UTC(), Family: t.Family.String(), From: string(t.From), To: string(t.To),
			WasBlocked: namesOf(t.WasBlocked), Blocked: namesOf(t.Blocked), Message: t.Message,
		})
	}
	return d
}

func newFamily(r *report.Report, f *report.Family, limit int) *family {
	plan, problems := remedy.For(r, f), f.Problems()
	out := &family{
		Health: HealthOf(r, f), Name: f.IPFamily.String(), Since: f.Since.UTC(), Summary: headline(r, f, problems),
		Detail: Detail(r, f), problems: problems,
		Advice: advice(r, f, plan), RestartHelps: plan.RestartHelps(), Remedy: append([]string{}, plan.Commands...),
		Counts: terminal.Counts{
			PortsExpected: f.PortsExpected, PortsProgrammed: f.PortsProgrammed,
			EndpointsExpected: f.EndpointsExpected, EndpointsProgrammed: f.EndpointsProgrammed,
		},
		Warnings: []warning{}, Sources: []sourceItem{}, Mismatches: []mismatch{}, Blocks: blocksOf(r, f),
		Unlisted: max(len(f.Mismatches)-limit, 0), HasAPI: slices.Contains(f.Evidence, verdict.FromAPI),
		connections: trafficOf(&f.Traffic),
	}
	for _, w := range report.Warnings() {
		if n := f.Warning(w); n > 0 {
			item := warning{Reason: w, Count: n, Description: Warning(r, f, w)}
			if w == report.UnreachableEndpoint {
				item.Endpoints = unreachableEndpoints(f.Unreachable)
			}
			if w == report.StaleUDPFlows {
				item.addPinned(f.Traffic.Pinned)
			}
			out.Warnings = append(out.Warnings, item)
		}
	}
	for _, s := range f.Sources {
		item := sourceItem{Name: s.Name, Up: s.Up(), Broken: s.Failing()}
		if s.Err != nil {
			item.Error = s.Err.Error()
		}
		out.Sources = append(out.Sources, item)
	}
	for _, m := range f.Mismatches[:len(f.Mismatches)-out.Unlisted] {
		out.Mismatches = append(out.Mismatches, newMismatch(r, f, m))
	}
	for _, in := range f.Routes {
		out.Routes = append(out.Routes, newRoute(in))
	}
	return out
}

func newPlace(o service.Owner, fe service.Frontend) place {
	return place{Service: o.Service.String(), PortName: o.PortName, Kind: o.Kind.String(), Frontend: frontendName(fe)}
}

func newMismatch(r *report.Report, f *report.Family, m *compare.Mismatch) mismatch {
	out := mismatch{
		place: newPlace(m.Owner, m.Frontend), Reason: m.Reason, Overdue: true, Description: describe(r, m),
		ChangedBy: newEdit(m.ChangedBy),
	}
	if m.Want.Verdict != 0 || m.Reason == service.StaleService {
		out.Unwanted, out.Missing = m.Unwanted(), m.Missing()
	}
	if r.Saved == nil {
		out.Since, out.Age, out.Overdue = m.Since.UTC(), seconds(m.Age(f.AsOf)), m.Overdue(f.AsOf, r.StaleAfter)
	}
	return out
}

// WriteJSON writes the whole explanation.
func WriteJSON(w io.Writer, r *report.Report) error {
	e := json.NewEncoder(w)
	e.SetIndent("", "  ")
	return e.Encode(newDocument(r, math.MaxInt))
}
