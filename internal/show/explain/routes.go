package explain

import (
	"net/netip"

	"go4.org/netipx"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/follow"
	"proxyhealth_exporter/internal/judge/service"
)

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
	// Why gives the reason for a drop or a reject that the API calls for.
	Why  string `json:"why,omitempty"`
	Text string `json:"-"`
}

func newRoute(in compare.Route) route {
	out := route{place: newPlace(in.Owner, in.Frontend), Label: portName(in.Owner)}
	if in.Mismatch != nil {
		out.Reason = in.Mismatch.Reason
	}
	add := func(from string, source netip.Addr, o *service.Outcome) {
		p := newPath(from, o)
		if in.Mismatch == nil && len(in.Wants) > 0 {
			p.Why = rationale(follow.WhyStopped(in.Wants[0], source, o))
		}
		if p.Why != "" {
			p.Text += ": " + p.Why
		}
		out.Paths = append(out.Paths, p)
	}
	// The last span stands for every source that no other names.
	a := in.Actual
	rest, pods := a.Outside[len(a.Outside)-1], a.Pod[len(a.Pod)-1]
	for i, s := range a.Outside[:len(a.Outside)-1] {
		if !s.Equal(rest.Outcome) {
			add(addrRange(s.From, a.Outside[i+1].From.Prev()), s.From, s.Outcome)
		}
	}
	if !pods.Equal(rest.Outcome) {
		add(service.FromPod.String(), pods.From, pods.Outcome)
	}
	if !a.Node.Equal(rest.Outcome) {
		add(service.FromNode.String(), netip.Addr{}, a.Node)
	}
	from := "anywhere"
	if len(out.Paths) > 0 {
		from = "elsewhere"
	}
	add(from, rest.From, rest.Outcome)
	return out
}

func addrRange(from, to netip.Addr) string {
	r := netipx.IPRangeFrom(from, to)
	if p, ok := r.Prefix(); ok {
		return p.String()
	}
	return r.String()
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
