package follow

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/trace"
	"proxyhealth_exporter/internal/judge/verdict"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/snapshot"
	"proxyhealth_exporter/internal/show/report"
)

// Node is a node that has just been judged.
type Node struct {
	Report *report.Report
	Judge  *verdict.Judge
	API    snapshot.API
	// Others has the chains and sets of other programs that the snapshot's tables leave out. It may be nil.
	Others *netfilter.Plain
}

// Traces is the answer to a question about a target.
type Traces struct {
	Report *report.Report
	Target service.Target
	// Client is nil when every origin was asked about.
	Client *service.Client
	// Frontends holds, for each frontend of the target, one trace for each client.
	Frontends [][]*Trace
	// Near holds the other frontends at the target's address or of its Service, when the target itself is none.
	Near []compare.Route
}

// Worst returns the gravest result.
func (t *Traces) Worst() (worst Result) {
	for _, traces := range t.Frontends {
		worst = max(worst, Worst(traces))
	}
	return worst
}

// Worst returns the gravest result for one frontend. Many nodes close their doors to the outside on purpose, and a
// ClusterIP or an endpoint is not meant to be reached from there. So what stops that, or might, counts only where no
// other client was traced.
func Worst(traces []*Trace) (worst Result) {
	for _, t := range traces {
		closed := t.Result == Blocked || t.WhyUnknown == Undecided
		if !closed || t.Origin != service.FromOutside || t.Kind != service.ClusterIP || len(traces) == 1 {
			worst = max(worst, t.Result)
		}
	}
	return worst
}

// Target traces the connections of a client to a target. With a nil client it traces those of every origin.
func Target(n Node, target service.Target, client *service.Client) *Traces {
	all := &Traces{Report: n.Report, Target: target, Client: client}
	clients := []service.Client{{Origin: service.FromOutside}, {Origin: service.FromPod}, {Origin: service.FromNode}}
	switch {
	case client != nil:
		clients = []service.Client{*client}
	case target.Addr.IsLoopback():
		clients = clients[2:]
	}
	for _, f := range inet.Families() {
		c := n.Judge.Comparison(f)
		if c == nil || target.Addr.IsValid() && !f.Has(target.Addr) ||
			clients[0].Addr.IsValid() && !f.Has(clients[0].Addr) {
			continue
		}
		var subjects []*Subject
		for _, route := range matching(c, target) {
			subjects = append(subjects, n.subject(f, route))
		}
		if len(subjects) == 0 {
			all.Near = append(all.Near, c.Routes(service.Target{Service: target.Service, Addr: target.Addr}.Matches)...)
		}
		if len(subjects) == 0 && target.Addr.IsValid() {
			subjects = n.unlisted(f, target)
		}
		for _, s := range subjects {
			var traces []*Trace
			for _, client := range clients {
				traces = append(traces, s.follow(client))
			}
			all.Frontends = append(all.Frontends, traces)
		}
	}
	return all
}

// matching returns a target's frontends, with the ClusterIPs first.
func matching(c *compare.Comparison, target service.Target) []compare.Route {
	routes := c.Routes(target.Matches)
	slices.SortStableFunc(routes, func(a, b compare.Route) int { return cmp.Compare(a.Kind, b.Kind) })
	return routes
}

// unlisted returns the subjects for an address that the comparison doesn't have. That checks a NodePort on one of the
// node's addresses, although the rules may serve it on all of them. Anything else is an
// endpoint, or no Service's.
func (n Node) unlisted(f inet.Family, target service.Target) (subjects []*Subject) {
	c := n.Judge.Comparison(f)
	tracer, site := c.Tracer()
	toNode := target.Addr.IsLoopback() || n.Report.Host.Of(f).InterfaceOf(target.Addr) != ""
	if toNode && len(site.NodePortAddrs) > 0 {
		listed := target
		listed.Addr = site.NodePortAddrs[0]
		for _, route := range matching(c, listed) {
			s := n.subject(f, route)
			s.Frontend.Addr, s.toNode = target.Addr, true
			got := tracer.Rules(trace.Connection{To: s.Frontend, ToNode: true}).Node
			onLocalhost := site.Mode == service.ModeNFTables && target.Addr.IsLoopback() && route.Kind == service.NodePort
			if onLocalhost {
				s.judgeOnLocalhost(got)
			}
			if onLocalhost || got.Dispatched {
				subjects = append(subjects, s)
			}
		}
	}
	if len(subjects) == 0 {
		subjects = n.endpoints(f, target)
	}
	if len(subjects) > 0 {
		return subjects
	}
	fe := service.Frontend{Addr: target.Addr, Port: target.Port, Protocol: cmp.Or(target.Protocol, inet.TCP)}
	s := n.subject(f, compare.Route{Frontend: fe})
	s.toNode = toNode
	return []*Subject{s}
}

// endpoints returns a subject for each protocol with which a target is an endpoint, by the API or else by the rules.
func (n Node) endpoints(f inet.Family, target service.Target) (subjects []*Subject) {
	owners := map[inet.Protocol]service.Owner{}
	note := func(protocol inet.Protocol, owner service.Owner) {
		old, seen := owners[protocol]
		if (target.Protocol == 0 || target.Protocol == protocol) && (!seen || owner.Service.Compare(old.Service) < 0) {
			owners[protocol] = service.Owner{Service: owner.Service, PortName: owner.PortName}
		}
	}
	for _, objects := range n.API.AllObjects() {
		for _, slice := range objects.Slices[f] {
			listed := slices.ContainsFunc(slice.Endpoints, func(e service.Endpoint) bool { return e.Addr == target.Addr })
			for _, port := range slice.Ports {
				if listed && port.Port == target.Port {
					note(port.Protocol, service.Owner{Service: objects.Name, PortName: port.Name})
				}
			}
		}
	}
	tracer, _ := n.Judge.Comparison(f).Tracer()
	for fe, row := range tracer.Rows() {
		if !n.API.Given && slices.Contains(row.Actual.Node.Endpoints, netip.AddrPortFrom(target.Addr, target.Port)) {
			note(fe.Protocol, row.Owner)
		}
	}
	for _, protocol := range slices.Sorted(maps.Keys(owners)) {
		fe := service.Frontend{Addr: target.Addr, Port: target.Port, Protocol: protocol}
		s := n.subject(f, compare.Route{Frontend: fe, Owner: owners[protocol]})
		if s.Known, s.Direct = true, true; s.whyUnknown == NoService {
			s.whyUnknown = Decidable
		}
		subjects = append(subjects, s)
	}
	return subjects
}

// judgeOnLocalhost makes the subject a NodePort on localhost in nftables mode, whose rules never forward one. From
// 1.37 they may reject it, or leave TCP to a listener: https://github.com/kubernetes/enhancements/issues/6032.
func (s *Subject) judgeOnLocalhost(got *service.Outcome) {
	s.mismatches = nil
	reject := service.Policy{{Verdict: service.Reject}}
	s.question.Wants = []*service.Want{{Owner: s.Owner, Inside: reject, Outside: reject}}
	if s.whyUnknown == Decidable && !got.Dispatched {
		s.whyUnknown = NoLocalhostRule
	}
}

func (n Node) subject(f inet.Family, route compare.Route) *Subject {
	c, family := n.Judge.Comparison(f), &n.Report.Families[f]
	s := &Subject{Frontend: route.Frontend, Owner: route.Owner, Known: route.Actual != nil, Backend: family.Backend}
	s.stack, s.others = n.Report.Host.Of(f), n.Others
	s.tracer, s.site = c.Tracer()
	s.question = c.Question(route.Frontend)
	objects := n.API.ObjectsOf(route.Service)
	s.spec, s.slices = objects.Service, objects.Slices[f]
	for _, m := range family.Mismatches {
		if m.Frontend == route.Frontend && !m.Agrees() && m.Reason != service.HealthCheckPort {
			s.mismatches = append(s.mismatches, m)
		}
	}
	excused := func(m *compare.Mismatch) bool { return !slices.Contains(family.Wrong, m) }
	switch {
	case isBlind(family.Ground) || compare.ViewOf(n.API) == compare.Listing:
		s.whyUnknown = FamilyUnknown
	case n.Report.Saved != nil && slices.ContainsFunc(s.mismatches, excused):
		s.whyUnknown = PartlySaved
	case !s.Known:
		s.whyUnknown = NoService
	case slices.Contains(n.Report.Ignored, route.Service) || len(route.Wants) == 0 && s.site.Excludes(route.Frontend.Addr):
		s.whyUnknown = Ignored
	case !n.API.Given:
		s.whyUnknown = NoAPI
	}
	return s
}

// isBlind reports whether a family is unknown for a reason that bears on each of its frontends. The other reasons
// concern the age of some mismatch, or one rule, and a trace can tell for itself.
func isBlind(g verdict.Ground) bool {
	return slices.Contains([]verdict.Ground{
		verdict.ReadFailed, verdict.ReadTooOld, verdict.ListFailed, verdict.NoSuchNode, verdict.ViewBehind,
		verdict.Replaced, verdict.RulesNotSaved, verdict.RulesPartlySaved,
	}, g)
}
