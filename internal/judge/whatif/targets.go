package whatif

import (
	"cmp"
	"net/netip"
	"reflect"
	"slices"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/trace"
	"proxyhealth_exporter/internal/node/inet"
)

// Use is what a connection is for.
type Use uint8

// The uses.
const (
	ToService Use = iota
	ToHealthCheck
	// ForOther is any traffic that is no Service's. It has no Owner.
	ForOther
)

// Target is a destination that is called in both states.
type Target struct {
	service.Frontend
	service.Owner
	Use Use
	// OnNode is set when it is a port of the node's own.
	OnNode bool

	// routes holds what each state knows of it. Either may be nil.
	routes [2]*compare.Route
	// apiChanged is set when the API calls for something else of it now.
	apiChanged bool
	// unheard is set for a state in which kube-proxy doesn't listen on a healthCheckNodePort at this address.
	unheard [2]bool
}

// Mismatch returns what is wrong with kube-proxy's rules for the target before, and after. Either may be nil.
func (t *Target) Mismatch() (before, after *compare.Mismatch) {
	return cmp.Or(t.routes[0], &compare.Route{}).Mismatch, cmp.Or(t.routes[1], &compare.Route{}).Mismatch
}

// byPort returns a state's routes, with each NodePort once and under no address.
func byPort(routes []compare.Route, primary netip.Addr) map[service.Frontend]*compare.Route {
	all := make(map[service.Frontend]*compare.Route, len(routes))
	for i := range routes {
		route := &routes[i]
		key := route.Frontend
		if route.Kind == service.NodePort {
			key.Addr = netip.Addr{}
		}
		if all[key] == nil || route.Frontend.Addr == primary {
			all[key] = route
		}
	}
	return all
}

// serviceTargets returns, in order, the frontends and healthCheckNodePorts of both states. NodePorts
// are called at every address of the node's, whether or not they are meant to be served there.
func (c *comparison) serviceTargets() (targets []Target) {
	before, after := c.sides[0], c.sides[1]
	hasAPI := before.API != nil && after.API != nil
	addrs := c.nodeAddresses()
	later := byPort(after.Frontends, after.Site.NodeAddr)
	for key, route := range byPort(before.Frontends, before.Site.NodeAddr) {
		t := Target{Frontend: key, Owner: route.Owner, routes: [2]*compare.Route{route, later[key]}}
		if hasAPI {
			if !isWanted(t.routes[0]) || !isWanted(t.routes[1]) {
				continue
			}
			t.apiChanged = !reflect.DeepEqual(before.API.ObjectsOf(route.Service), after.API.ObjectsOf(route.Service)) &&
				shapeOfWants(t.routes[0]) != shapeOfWants(t.routes[1])
		}
		if route.Kind != service.NodePort {
			targets = append(targets, t)
			continue
		}
		for _, t.Addr = range addrs {
			t.OnNode = true
			targets = append(targets, t)
		}
	}
	stillCalledFor := map[uint16]bool{}
	for _, port := range after.HealthPorts {
		stillCalledFor[port.Frontend.Port] = true
	}
	for _, port := range before.HealthPorts {
		t := Target{Frontend: port.Frontend, Owner: port.Owner, Use: ToHealthCheck, OnNode: true}
		for _, t.Addr = range addrs {
			t.unheard = [2]bool{!before.Site.Listeners.Has(t.Addr), !after.Site.Listeners.Has(t.Addr)}
			if stillCalledFor[t.Port] && t.unheard != [2]bool{true, true} {
				targets = append(targets, t)
			}
		}
		stillCalledFor[t.Port] = false // it may be listed at several addresses
	}
	slices.SortFunc(targets, compareTargets)
	return targets
}

func isWanted(r *compare.Route) bool {
	return r != nil && slices.ContainsFunc(r.Wants, func(w *service.Want) bool { return !w.Unreachable })
}

// nodeAddresses returns those that the node has in both states, with 127.0.0.1.
func (c *comparison) nodeAddresses() []netip.Addr {
	var own [2][]netip.Addr
	family := c.sides[0].Site.Family
	for i, s := range c.sides {
		own[i] = slices.Concat(s.Site.NodePortAddrs, []netip.Addr{s.Site.NodeAddr}, s.Host.Addresses())
	}
	addrs := slices.DeleteFunc(own[0], func(a netip.Addr) bool { return !family.Has(a) || !slices.Contains(own[1], a) })
	if family == inet.IPv4 {
		addrs = append(addrs, inet.Localhost())
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	return slices.Compact(addrs)
}

// isMeantToWork reports whether the API, in one state, calls for a client's connections to be sent to an endpoint.
func (t *Target) isMeantToWork(state int, from service.Origin, client netip.Addr) bool {
	if t.routes[state] == nil {
		return true
	}
	return slices.ContainsFunc(t.routes[state].Wants, func(w *service.Want) bool {
		policy := w.Inside
		if from == service.FromOutside {
			policy = w.Outside
		}
		allows := func(p netip.Prefix) bool { return p.Contains(client) }
		return len(policy) > 0 && policy[0].Verdict == service.Forward &&
			(w.Firewall == nil || slices.ContainsFunc(w.Firewall.Allowed, allows))
	})
}

// placesOf returns a function that tells where a frontend's endpoints are. With no API it takes any server for one.
func placesOf(r *compare.Route) func(netip.AddrPort) trace.Place {
	return func(server netip.AddrPort) trace.Place {
		has := func(sorted []netip.AddrPort) bool {
			_, found := slices.BinarySearchFunc(sorted, server, netip.AddrPort.Compare)
			return found
		}
		lists := func(c service.Choice) bool { return has(c.Endpoints) || has(c.AtMost) }
		if r == nil {
			return trace.NoEndpoint
		}
		if len(r.Wants) == 0 && r.Actual.Any(func(o *service.Outcome) bool { return o.TakenBy == nil && has(o.Endpoints) }) {
			return trace.Here
		}
		for _, w := range r.Wants {
			switch {
			case !slices.ContainsFunc(w.Inside, lists) && !slices.ContainsFunc(w.Outside, lists):
			case has(w.Local):
				return trace.Here
			default:
				return trace.OnAnotherNode
			}
		}
		return trace.NoEndpoint
	}
}
