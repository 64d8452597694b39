package network

import (
	"net/netip"
	"slices"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/routing"
)

func addr(s string) netip.Addr { return netip.MustParseAddr(s) }

// The links of the model node. It has both kinds of pods, and a peer behind VXLAN.
const (
	uplink routing.LinkIndex = iota + 2
	bridge
	bridgePort
	tunnel
	routedPod
	newLink
)

type edit func(*Stack)

func stack(edits ...edit) *Stack {
	s := &Stack{
		Own:     []Address{{addr("192.0.2.1"), "eth0"}},
		Outside: &Entrance{Interface: "eth0", Client: addr("192.0.2.2")},
		Pods:    &Entrance{Interface: "cni0", Client: addr("10.244.0.2"), Bridge: true},
		Routing: &routing.State{
			Links: []routing.Link{
				{Index: uplink, Name: "eth0", Forwards: true},
				{Index: bridge, Name: "cni0", Forwards: true},
				{Index: bridgePort, Name: "veth1", Master: bridge},
				{Index: tunnel, Name: "flannel.1", Forwards: true, Tunnel: &routing.Tunnel{Protocol: inet.UDP, Port: 8472}},
				{Index: routedPod, Name: "cali1", Forwards: true, PerPod: true},
			},
			Addresses: []routing.Address{{Prefix: netip.MustParsePrefix("192.0.2.1/24"), Link: uplink}},
		},
	}
	usual := []edit{
		addRoute("0.0.0.0/0", uplink, "192.0.2.254"), addRoute("192.0.2.0/24", uplink, ""),
		addRoute("10.244.0.0/24", bridge, ""), addRoute("10.245.0.1/32", routedPod, ""),
		addRoute("10.244.1.0/24", tunnel, "10.244.1.0"), addNeighbour(tunnel, "10.244.1.0", "198.51.100.11"),
	}
	for _, e := range slices.Concat(usual, edits) {
		e(s)
	}
	routing.SortRoutes(s.Routing.Routes)
	routing.SortNeighbours(s.Routing.Neighbours)
	return s
}

// addRoute adds a blackhole if it is given no link.
func addRoute(to string, link routing.LinkIndex, gateway string) edit {
	route := routing.Route{Table: routing.MainTable, To: netip.MustParsePrefix(to), Kind: routing.Blackhole}
	if link != 0 {
		via, _ := netip.ParseAddr(gateway)
		route.Kind, route.Hops = routing.Unicast, []routing.Hop{{Link: link, Gateway: via}}
	}
	return func(s *Stack) { s.Routing.Routes = append(s.Routing.Routes, route) }
}

func addNeighbour(link routing.LinkIndex, address, remote string) edit {
	n := routing.Neighbour{Link: link, Addr: addr(address), Remote: addr(remote)}
	return func(s *Stack) { s.Routing.Neighbours = append(s.Routing.Neighbours, n) }
}

func addLink(l routing.Link) edit {
	l.Index = newLink
	return func(s *Stack) { s.Routing.Links = append(s.Routing.Links, l) }
}

// wantChange checks a change and its undoing. touched lists which of the probes it touches, or is "all".
func wantChange(t *testing.T, name string, anyFate bool, touched string, edits ...edit) {
	t.Helper()
	const probes = "8.8.8.8 10.95.255.255 10.96.0.0 10.96.255.255 10.97.0.0 " +
		"10.244.0.2 10.244.1.1 10.244.2.1 10.245.0.1 10.245.0.2 192.0.2.2"
	if touched == "all" {
		touched = probes
	}
	for _, change := range []Change{stack(edits...).Since(stack()), stack().Since(stack(edits...))} {
		got := slices.DeleteFunc(strings.Fields(probes), func(a string) bool { return !change.Touches(addr(a)) })
		if strings.Join(got, " ") != touched || change.AnyFate != anyFate {
			t.Errorf("%s touches %v with AnyFate %v, want [%s] and %v", name, got, change.AnyFate, touched, anyFate)
		}
		if change.None() != (touched == "" && !anyFate) {
			t.Errorf("%s: None is %v", name, change.None())
		}
	}
}

func TestWhatComesAndGoesTouchesItsOwnAddressesAlone(t *testing.T) {
	wantChange(t, "nothing", false, "")
	wantChange(t, "a pod on the bridge", false, "", addLink(routing.Link{Name: "veth2", Master: bridge}))
	wantChange(t, "a routed pod", false, "10.245.0.2",
		addLink(routing.Link{Name: "cali2", PerPod: true}), addRoute("10.245.0.2/32", newLink, ""))
	wantChange(t, "a pod's IPv6 routes", false, "",
		addLink(routing.Link{Name: "cali2"}), addRoute("fe80::/64", newLink, ""), addRoute("ff00::/8", newLink, ""))
	wantChange(t, "a routed peer", false, "10.244.2.1", addRoute("10.244.2.0/24", uplink, "192.0.2.12"))
	wantChange(t, "a peer behind VXLAN", false, "10.244.2.1",
		addRoute("10.244.2.0/24", tunnel, "10.244.2.0"), addNeighbour(tunnel, "10.244.2.0", "198.51.100.12"))
	wantChange(t, "a blackhole", false, "10.96.0.0 10.96.255.255", addRoute("10.96.0.0/16", 0, ""))
	wantChange(t, "an address that IPVS binds", false, "10.96.0.0", addRoute("10.96.0.0/32", newLink, ""),
		addLink(routing.Link{Name: "kube-ipvs0"}), func(s *Stack) {
			bound := routing.Address{Prefix: netip.MustParsePrefix("10.96.0.0/32"), Link: newLink}
			s.Routing.Addresses = append(s.Routing.Addresses, bound)
		})
}

func TestASettingTouchesWhatIsBehindItsInterface(t *testing.T) {
	for name, set := range map[string]func(*routing.Link){
		"rp_filter":    func(l *routing.Link) { l.RPFilter = routing.RPFilterStrict },
		"forwarding":   func(l *routing.Link) { l.Forwards = false },
		"a tc program": func(l *routing.Link) { l.Programs = true },
	} {
		on := func(link routing.LinkIndex) edit { return func(s *Stack) { set(s.Routing.Link(link)) } }
		wantChange(t, name+" on the uplink", true, "all", on(uplink))
		wantChange(t, name+" on the bridge", true, "10.244.0.2", on(bridge))
		wantChange(t, name+" on the tunnel", false, "10.244.1.1", on(tunnel))
		wantChange(t, name+" on one pod", false, "10.245.0.1", on(routedPod))
	}
	wantChange(t, "a tc program on a port of the bridge", true, "10.244.0.2",
		func(s *Stack) { s.Routing.Link(bridgePort).Programs = true })
	wantChange(t, "a peer's new address", false, "10.244.1.1",
		func(s *Stack) { s.Routing.Neighbours[0].Remote = addr("198.51.100.99") })
}

func TestSomeChangesBearOnEveryConnection(t *testing.T) {
	wantChange(t, "the default route", true, "all", func(s *Stack) { s.Routing.Routes = s.Routing.Routes[1:] })
	wantChange(t, "a rule", true, "all", func(s *Stack) { s.Routing.Rules = []routing.Rule{{Table: 7}} })
	wantChange(t, "too many routes", true, "all", func(s *Stack) { s.Routing.TooManyRoutes = true })
	wantChange(t, "a source address", true, "all", func(s *Stack) { s.Routing.Addresses[0].Deprecated = true })
	wantChange(t, "the route back to a client", true, "192.0.2.2", addRoute("192.0.2.2/32", 0, ""))
	wantChange(t, "a neighbour on a subnet", true, "10.244.0.2", addNeighbour(bridge, "10.244.0.9", "192.0.2.9"))
	wantChange(t, "the route to a tunnel's other end", true, "", addRoute("198.51.100.11/32", 0, ""))
	wantChange(t, "ip_forward", true, "", func(s *Stack) { s.GlobalForwardingOff = true })
	wantChange(t, "nf_conntrack_tcp_loose", true, "", func(s *Stack) { s.Routing.StrictTCP = true })
}

func TestAnotherPodsInterfaceChangesNothing(t *testing.T) {
	with := func(name string) *Stack { return &Stack{Pods: &Entrance{Interface: name, PerPod: true}} }
	if !with("cali1").Since(with("cali2")).None() || !with("cali1").Since(with("eni1")).All {
		t.Error("want a change for another plugin's interface alone")
	}
}
