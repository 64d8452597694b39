package compare

import (
	"cmp"
	"slices"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/trace"
	"proxyhealth_exporter/internal/node/inet"
)

// Tracer returns the tracer of the backend in use, and its site. Both hold until the next call of Compare.
func (c *Comparison) Tracer() (*trace.Tracer, service.Site) {
	return c.kernel.inUse().tracer, c.kernel.site
}

// Question returns what a frontend is judged by, whether or not either side has it.
func (c *Comparison) Question(fe service.Frontend) service.Question {
	fr := cmp.Or(c.frontends.all[fe], &frontend{Frontend: fe})
	return c.kernel.question(fr, c.kernel.inUse().tracer.Row(fe))
}

// Route is where one frontend's traffic goes.
type Route struct {
	Frontend service.Frontend
	service.Owner
	// Wants lists every Service's claim on the frontend.
	Wants  []*service.Want
	Actual *service.Actual
	// Mismatch is nil if the backend in use has the frontend right.
	Mismatch *Mismatch
}

// Routes returns, in order, the frontends that pass a test.
func (c *Comparison) Routes(test func(service.Frontend, service.Owner) bool) []Route {
	routes := c.unsortedRoutes(test)
	slices.SortFunc(routes, func(a, b Route) int {
		return cmp.Or(a.Service.Compare(b.Service), cmp.Compare(a.PortName, b.PortName), cmp.Compare(a.Kind, b.Kind),
			a.Frontend.Compare(b.Frontend))
	})
	return routes
}

func (c *Comparison) unsortedRoutes(test func(service.Frontend, service.Owner) bool) (routes []Route) {
	for fe, fr := range c.frontends.all {
		if (fr.counted.wanted || fr.counted.served || fr.wrong()) && test(fe, fr.owner) {
			r := Route{Frontend: fe, Owner: fr.owner, Wants: fr.wants, Actual: fr.actual}
			if fr.wrong() {
				r.Mismatch = fr.mismatch
			}
			routes = append(routes, r)
		}
	}
	return routes
}

// Served is all that clients can call on a node, in one family. It is immutable, and in no order.
type Served struct {
	Site      service.Site
	Frontends []Route
	// HealthPorts has neither Wants nor an Actual.
	HealthPorts []Route
}

// Served returns it as of the last call of Compare.
func (c *Comparison) Served() *Served {
	s := &Served{Site: c.kernel.site, Frontends: c.unsortedRoutes(func(service.Frontend, service.Owner) bool { return true })}
	for name, port := range c.ports.all {
		if len(s.Site.NodePortAddrs) > 0 && port.want.Port != 0 {
			at := service.Frontend{Addr: s.Site.NodePortAddrs[0], Port: port.want.Port, Protocol: inet.TCP}
			s.HealthPorts = append(s.HealthPorts, Route{Frontend: at, Owner: service.Owner{Service: name, Kind: service.NodePort}})
		}
	}
	return s
}
