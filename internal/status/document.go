package status

import (
	"encoding/json"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"time"

	"proxyhealth_exporter/internal/compare"
	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/report"
	"proxyhealth_exporter/internal/ruleset"
	"proxyhealth_exporter/internal/service"
	"proxyhealth_exporter/internal/source"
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
	Transitions []transition            `json:"transitions"`

	// InOrder and WorstFirst hold the families for display.
	InOrder, WorstFirst []*family `json:"-"`
	Offline             bool      `json:"-"`
}

type proxy struct {
	Reachable bool         `json:"reachable"`
	Healthy   *bool        `json:"healthy"`
	Version   string       `json:"version,omitempty"`
	Mode      service.Mode `json:"mode,omitempty"`
	Line      string       `json:"-"`
}

type family struct {
	Name       string            `json:"-"`
	State      report.State      `json:"state"`
	Since      time.Time         `json:"since,omitzero"`
	Backend    ruleset.Backend   `json:"backend"`
	Generation uint64            `json:"generation"`
	Lag        float64           `json:"lag_seconds"`
	Reasons    []service.Reason  `json:"reasons"`
	Evidence   []report.Evidence `json:"evidence"`
	Summary    string            `json:"summary"`
	Message    string            `json:"message"`
	Detail     string            `json:"detail,omitempty"`
	Advice     string            `json:"advice,omitempty"`

	PortsExpected       int `json:"service_ports_expected"`
	PortsProgrammed     int `json:"service_ports_programmed"`
	EndpointsExpected   int `json:"endpoints_expected"`
	EndpointsProgrammed int `json:"endpoints_programmed"`

	Warnings   []warning    `json:"warnings"`
	Sources    []sourceItem `json:"sources"`
	Mismatches []mismatch   `json:"mismatches"`
	Routes     []route      `json:"routes,omitempty"`
	// Unlisted counts the mismatches beyond a display's limit.
	Unlisted int  `json:"-"`
	HasAPI   bool `json:"-"`
}

type warning struct {
	Reason      report.Warning `json:"reason"`
	Count       int            `json:"count"`
	Description string         `json:"description"`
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
	AgeText     string           `json:"-"`
}

type route struct {
	place
	Label  string         `json:"-"`
	Paths  []path         `json:"paths"`
	Reason service.Reason `json:"reason,omitempty"`
}

// path is the outcome for some sources.
type path struct {
	From      string           `json:"from"`
	Verdicts  []string         `json:"verdicts"`
	Endpoints []netip.AddrPort `json:"endpoints"`
	Affinity  float64          `json:"affinity_seconds,omitempty"`
	Text      string           `json:"-"`
}

type transition struct {
	Time    time.Time    `json:"time"`
	Family  inet.Family  `json:"ip_family"`
	From    report.State `json:"from"`
	To      report.State `json:"to"`
	Message string       `json:"message"`
}

func seconds(d time.Duration) float64 { return d.Round(time.Millisecond).Seconds() }

// newDocument lists up to limit mismatches for each family.
func newDocument(r *report.Report, limit int) *document {
	d := &document{
		Node: r.Node, Time: r.At.UTC(), Healthy: r.Healthy(), StaleAfter: seconds(r.StaleAfter), Offline: r.Offline,
		Notes: append([]string{}, r.Notes...), Families: map[inet.Family]*family{}, Transitions: []transition{},
	}
	if p := r.KubeProxy; !r.Offline {
		d.KubeProxy = &proxy{Reachable: p.Status.Up(), Healthy: p.Healthy, Mode: p.Proxy.Mode, Line: proxyLine(r)}
		if v := p.Proxy.Version; v != (service.Version{}) {
			d.KubeProxy.Version = fmt.Sprintf("1.%d.%d", v.Minor, v.Patch)
		}
	}
	for _, f := range inet.Families() {
		if !r.Families[f].Omitted {
			d.Families[f] = newFamily(r, f, limit)
			d.InOrder = append(d.InOrder, d.Families[f])
		}
	}
	badness := []report.State{report.Stale, report.Unknown, report.Healthy, report.Unused}
	d.WorstFirst = slices.SortedStableFunc(slices.Values(d.InOrder), func(a, b *family) int {
		return slices.Index(badness, a.State) - slices.Index(badness, b.State)
	})
	for _, t := range slices.Backward(r.Transitions) {
		d.Transitions = append(d.Transitions, transition{t.At.UTC(), t.Family, t.From, t.To, t.Message})
	}
	return d
}

func newFamily(r *report.Report, name inet.Family, limit int) *family {
	f := &r.Families[name]
	out := &family{
		Name: name.String(), State: f.State, Since: f.Since.UTC(), Backend: f.Backend, Generation: f.Generation, Lag: seconds(f.Lag),
		Reasons: append([]service.Reason{}, f.Reasons...), Evidence: append([]report.Evidence{}, f.Evidence...),
		Summary: headline(r, name.String(), f), Message: f.Message, Detail: f.Detail, Advice: advice(r, f),
		PortsExpected: f.PortsExpected, PortsProgrammed: f.PortsProgrammed,
		EndpointsExpected: f.EndpointsExpected, EndpointsProgrammed: f.EndpointsProgrammed,
		Warnings: []warning{}, Sources: []sourceItem{}, Mismatches: []mismatch{},
		Unlisted: max(len(f.Mismatches)-limit, 0), HasAPI: slices.Contains(f.Evidence, report.FromAPI),
	}
	for _, w := range report.Warnings() {
		if n := f.Warning(w); n > 0 {
			out.Warnings = append(out.Warnings, warning{w, n, warningText(w, n, f)})
		}
	}
	for _, s := range f.Sources {
		item := sourceItem{Name: s.Name, Up: s.Up(), Broken: s.Err != nil && !s.Absent()}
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
	out := mismatch{place: newPlace(m.Owner, m.Frontend), Reason: m.Reason, Overdue: true, Description: describe(m)}
	if m.Want.Verdict != 0 || m.Reason == service.StaleService {
		out.Unwanted, out.Missing = m.Unwanted(), m.Missing()
	}
	if !r.Offline {
		age := f.Age(m.Since)
		out.Since, out.Age, out.Overdue, out.AgeText = m.Since.UTC(), seconds(age), age > r.StaleAfter, span(age)
	}
	return out
}

func newRoute(in compare.Route) route {
	out := route{place: newPlace(in.Owner, in.Frontend), Label: portName(in.Owner)}
	if in.Mismatch != nil {
		out.Reason = in.Mismatch.Reason
	}
	// The last span stands for every source that no other names.
	a := in.Actual
	rest := a.Outside[len(a.Outside)-1].Outcome
	for i, s := range a.Outside[:len(a.Outside)-1] {
		if !s.Equal(rest) {
			out.Paths = append(out.Paths, newPath(addrRange(s.From, a.Outside[i+1].From.Prev()), s.Outcome))
		}
	}
	if pods := a.Pod[len(a.Pod)-1].Outcome; !pods.Equal(rest) {
		out.Paths = append(out.Paths, newPath(service.FromPod.String(), pods))
	}
	if !a.Node.Equal(rest) {
		out.Paths = append(out.Paths, newPath(service.FromNode.String(), a.Node))
	}
	from := "anywhere"
	if len(out.Paths) > 0 {
		from = "elsewhere"
	}
	out.Paths = append(out.Paths, newPath(from, rest))
	return out
}

func addrRange(from, to netip.Addr) string {
	for bits := from.BitLen(); bits >= 0; bits-- {
		if p := netip.PrefixFrom(from, bits); p.Masked() == p && inet.Last(p) == to {
			return p.String()
		}
	}
	return from.String() + "-" + to.String()
}

func newPath(from string, o *service.Outcome) path {
	const shown = 10
	p := path{From: from, Endpoints: append([]netip.AddrPort{}, o.Endpoints...), Text: fate(o.Verdicts, o.Endpoints, shown)}
	for i, name := range []string{"forward", "reject", "drop", "none"} {
		if o.Verdicts&(1<<i) != 0 {
			p.Verdicts = append(p.Verdicts, name)
		}
	}
	if o.Affinity > 0 {
		p.Affinity, p.Text = o.Affinity.Seconds(), p.Text+", with affinity for "+span(o.Affinity)
	}
	return p
}

// WriteJSON writes the whole explanation.
func WriteJSON(w io.Writer, r *report.Report) error {
	e := json.NewEncoder(w)
	e.SetIndent("", "  ")
	return e.Encode(newDocument(r, max(len(r.Families[inet.IPv4].Mismatches), len(r.Families[inet.IPv6].Mismatches))))
}
