package trace

import (
	"net/netip"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

// Admission traces a load balancer's probe of a healthCheckNodePort. Nothing of it is kept.
func (t *Tracer) Admission(port uint16) (a service.Admission) {
	if len(t.site.NodePortAddrs) == 0 {
		return a
	}
	c := &t.checker
	c.forget()
	c.aim(service.Frontend{Addr: t.site.NodePortAddrs[0], Port: port, Protocol: inet.TCP})
	c.origin, c.clients = service.FromOutside, t.clients[service.FromOutside]
	q := netfilter.Question{
		Protocol: inet.TCP, To: netip.AddrPortFrom(c.to.Addr, port), Clients: c.clients,
		Arrival: t.arrival(c.origin, c.to.Addr), RequestOnly: true, Assume: c.assumeOwn,
	}
	q.From, _ = t.exampleOn(c.origin, q.Arrival)
	q.Until = func(r *netfilter.Result, f *netfilter.Fate) bool {
		at := lastStep(r, f)
		stop := &r.Steps[at]
		if f.Translated || f.Role != netfilter.Request || f.Cause != netfilter.Dropped && f.Cause != netfilter.Rejected {
			a = service.Admission{}
			return true
		}
		byProxy := stepOwner(stop).isProxy() ||
			stop.Hook == ruleset.Input && c.wouldAccept(r, at, t.backend.HealthCheckChain())
		if a.Rule.IsZero() || !byProxy && !a.Closed {
			a = service.Admission{Closed: !byProxy, Rule: stop.Ref()}
		}
		return false
	}
	if c.evaluator.Evaluate(q); !a.Rule.IsZero() && !a.Closed {
		a.Reason = service.HealthCheckPort
	}
	return a
}
