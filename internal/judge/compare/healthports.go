package compare

import (
	"net/http"
	"net/netip"
	"slices"
	"time"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/trace"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

// HealthPorts describes a family's healthCheckNodePorts.
type HealthPorts struct {
	// HealthAddrs lists where each should answer, and UrgentAddrs those with no answer yet, or a wrong one.
	HealthAddrs, UrgentAddrs []netip.AddrPort
	// Unanswered counts those that have yet to be asked.
	Unanswered int
	// ClosedHealthPorts counts those that the host's firewall closes, and ClosedBy is a rule that does.
	ClosedHealthPorts int
	ClosedBy          ruleset.RuleRef
}

// healthPorts judges each healthCheckNodePort: whether kube-proxy's rules admit a probe, and how it is answered.
type healthPorts struct {
	all     map[service.Name]*healthPort
	family  inet.Family
	summary HealthPorts
}

type healthPort struct {
	// want is what this family's slices call for, and other what the other family's do.
	// The families share one listener, which answers for whichever of them opened it.
	want, other service.HealthCheck
	// changed is when the right answer last changed.
	changed   time.Time
	admission *service.Admission
	mismatch  *Mismatch
	// wasRight is set once it has been heard to answer rightly.
	wasRight bool
}

// want takes in a Service's plan. before is its previous state, or nil.
func (h *healthPorts) want(s *serviceState, before *pastState) {
	want, port := s.plan.HealthCheck, h.all[s.name]
	if want.Port == 0 && port == nil {
		return
	}
	if port == nil || port.want.Port != want.Port {
		if h.all == nil {
			h.all = map[service.Name]*healthPort{}
		}
		port = &healthPort{}
		h.all[s.name] = port
	}
	was := port.rightCodes()
	port.want, port.other = want, service.HealthCheck{}
	if want.Port != 0 && s.service.ClusterIPs[inet.IPv4].IsValid() && s.service.ClusterIPs[inet.IPv6].IsValid() {
		port.other = service.HealthCheckOf(s.service, s.both.Slices[h.family.Other()])
	}
	if before != nil && !slices.Equal(was, port.rightCodes()) {
		port.changed = before.until
	}
}

// rightCodes lists the answers that either of a Service's families calls for.
func (p *healthPort) rightCodes() (codes []int) {
	if p.want.AtMost > 0 || p.other.AtMost > 0 {
		codes = append(codes, http.StatusOK)
	}
	none := func(h service.HealthCheck) bool { return h.Port != 0 && h.LocalEndpoints == 0 }
	if none(p.want) || none(p.other) {
		codes = append(codes, http.StatusServiceUnavailable)
	}
	return codes
}

func (h *healthPorts) mismatches() (all []*Mismatch) {
	for _, port := range h.all {
		if port.mismatch != nil {
			all = append(all, port.mismatch)
		}
	}
	return all
}

// check judges every port. tracer is that of the backend in use.
func (h *healthPorts) check(p *pass, tracer *trace.Tracer, all *frontends) {
	site := p.site
	h.summary = HealthPorts{}
	for name, port := range h.all {
		if port.want.Port == 0 || len(site.NodePortAddrs) == 0 || slices.Contains(p.ignored, name) ||
			all.takesProbes(site.NodePortAddrs[0], port.want.Port) {
			all.relist = all.relist || port.mismatch != nil
			if port.mismatch = nil; port.want.Port == 0 {
				delete(h.all, name)
			}
			continue
		}
		if port.admission == nil || p.rulesMoved || p.restarted || p.Host != p.last.host {
			port.admission = new(tracer.Admission(port.want.Port))
		}
		if port.admission.Closed {
			h.summary.ClosedHealthPorts, h.summary.ClosedBy = h.summary.ClosedHealthPorts+1, port.admission.Rule
		}
		old, at := port.mismatch, netip.AddrPortFrom(site.NodePortAddrs[0], port.want.Port)
		port.mismatch = h.judge(name, at, port, p)
		all.relist = all.relist || port.mismatch != old
		if m := port.mismatch; m == nil || m.Got.StoppedBy != nil {
			p.edits.noteOther(old, m, p.rulesMoved && p.At.Sub(port.changed) > p.StaleAfter, p)
		}
		// A Node can claim an address that the node doesn't have, and no packet may leave the node.
		if p.Host.Of(h.family).InterfaceOf(at.Addr()) != "" {
			h.summary.add(at, port.mismatch != nil, p)
		}
	}
}

// takesProbes reports whether some Service has the node's address, at a healthCheckNodePort, as an external one.
// kube-proxy's rules then take the probes, as the API calls for, and no packet may be sent to a Service.
func (f *frontends) takesProbes(node netip.Addr, port uint16) bool {
	fr := f.all[service.Frontend{Addr: node, Port: port, Protocol: inet.TCP}]
	return fr != nil && (len(fr.wants) > 0 || fr.counted.served)
}

func (h *HealthPorts) add(at netip.AddrPort, wrong bool, p *pass) {
	_, asked := p.HealthAnswers[at]
	if h.HealthAddrs = append(h.HealthAddrs, at); !asked {
		h.Unanswered++
	}
	if wrong || !asked {
		h.UrgentAddrs = append(h.UrgentAddrs, at)
	}
}

func (h *healthPorts) judge(name service.Name, at netip.AddrPort, port *healthPort, p *pass) *Mismatch {
	answer, asked := p.HealthAnswers[at]
	m := Mismatch{
		Frontend: service.Frontend{Addr: at.Addr(), Port: at.Port(), Protocol: inet.TCP},
		Owner:    service.Owner{Service: name, Kind: service.NodePort},
		Diff:     service.Diff{Reason: service.HealthCheckPort, Got: &service.Outcome{}},
		Since:    p.At, Inherited: p.inherited || port.changed.IsZero() && asked && !port.wasRight,
	}
	switch {
	case port.admission.Reason != "":
		m.Got.StoppedBy = &port.admission.Rule
	case !asked || answer.At.Before(port.changed):
		return nil
	case answer.Code == 0 && port.admission.Closed: // the firewall may be stopping the exporter's probe too
		return nil
	case answer.Code == 0 && h.listenersClash(p):
		return nil
	case slices.Contains(port.rightCodes(), answer.Code):
		port.wasRight = true
		return nil
	default:
		m.HealthCode = answer.Code
	}
	if old := port.mismatch; old != nil {
		if old.HealthCode == m.HealthCode && (old.Got.StoppedBy == nil) == (m.Got.StoppedBy == nil) {
			return old
		}
		m.Since, m.Inherited, m.ChangedBy = old.Since, old.Inherited, old.ChangedBy
	}
	m.began, m.earliest = m.Since, m.Since
	return &m
}

// listenersClash reports whether nodePortAddresses restricts only the other family. kube-proxy then opens
// the port on one address for that family and on all for this one, and whichever comes second fails.
func (h *healthPorts) listenersClash(p *pass) bool {
	config := p.KubeProxy.Proxy.Config
	restricts := func(f inet.Family) bool {
		return slices.ContainsFunc(config.NodePortCIDRs, func(cidr netip.Prefix) bool { return f.Has(cidr.Addr()) && cidr.Bits() > 0 })
	}
	return config != nil && restricts(h.family.Other()) && !restricts(h.family)
}
