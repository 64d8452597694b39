package trace

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/network"
	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kernel/ipset"
	"proxyhealth_exporter/internal/read/kernel/ipvs"
)

func addr(s string) netip.Addr { return netip.MustParseAddr(s) }

func prefixes(s string) []netip.Prefix { return []netip.Prefix{netip.MustParsePrefix(s)} }

func frontend(s string) service.Frontend {
	to := netip.MustParseAddrPort(s)
	return service.Frontend{Addr: to.Addr(), Port: to.Port(), Protocol: inet.TCP}
}

// node is a working node that a test then damages. Its address is 192.0.2.10 and its pods, 10.244.1.0/24, share
// the bridge cni0. It has four Services:
//
//   - api, whose endpoint is on the host's network;
//   - web, a load balancer with a NodePort, an endpoint here and one on another node;
//   - near, a load balancer with the policy Local and an endpoint here;
//   - empty, a load balancer on the node's own address, with no endpoints.
type node struct {
	t        testing.TB
	backend  dataplane.Backend
	text     string
	ipvs     *ipvs.State
	more     []*ruleset.Table
	config   *service.ProxyConfig
	stack    *network.Stack
	services map[string]*service.Service
	slices   map[string]*service.Slice
}

// The node's interfaces.
const (
	eth0 routing.LinkIndex = iota + 2
	eth1
	cni0
	veth0
)

func newRouting() *routing.State {
	s := &routing.State{Links: []routing.Link{
		{Index: routing.Loopback, Name: "lo"}, {Index: eth0, Name: "eth0", Forwards: true},
		{Index: eth1, Name: "eth1", Forwards: true},
		{Index: cni0, Name: "cni0", Kind: "bridge", Forwards: true, CallsNetfilter: true},
		{Index: veth0, Name: "veth0", Kind: "veth", Master: cni0, Hairpin: true, Forwards: true},
	}}
	for i, text := range []string{"192.0.2.10/24", "172.16.0.1/24", "10.244.1.1/24"} {
		own, hops := netip.MustParsePrefix(text), []routing.Hop{{Link: eth0 + routing.LinkIndex(i)}}
		s.Addresses = append(s.Addresses, routing.Address{Prefix: own, Link: hops[0].Link})
		s.Routes = append(s.Routes,
			routing.Route{Table: routing.MainTable, To: own.Masked(), Kind: routing.Unicast, Hops: hops},
			routing.Route{Table: routing.LocalTable, To: netip.PrefixFrom(own.Addr(), 32), Kind: routing.Local, Hops: hops})
	}
	s.Routes = append(s.Routes, via("0.0.0.0/0", eth0, "192.0.2.1"), via("10.244.0.0/16", eth1, "172.16.0.2"))
	routing.SortRoutes(s.Routes)
	return s
}

// via returns a route of the main table. gateway may be empty.
func via(to string, link routing.LinkIndex, gateway string) routing.Route {
	hop := routing.Hop{Link: link}
	hop.Gateway, _ = netip.ParseAddr(gateway)
	return routing.Route{Table: routing.MainTable, To: prefixes(to)[0], Kind: routing.Unicast, Hops: []routing.Hop{hop}}
}

func blackhole(to string) routing.Route {
	return routing.Route{Table: routing.MainTable, To: prefixes(to)[0], Kind: routing.Blackhole}
}

// link returns an interface for a test to change.
func (n *node) link(index routing.LinkIndex) *routing.Link { return n.stack.Routing.Link(index) }

// route adds routes, ahead of those that tie with them.
func (n *node) route(routes ...routing.Route) {
	n.stack.Routing.Routes = slices.Concat(routes, n.stack.Routing.Routes)
	routing.SortRoutes(n.stack.Routing.Routes)
}

// routePods gives each pod an interface and a route of its own, as Calico does.
func (n *node) routePods() {
	for i, pod := range []string{"10.244.1.2", "10.244.1.5", "10.244.1.6"} {
		link := routing.Link{Index: veth0 + 1 + routing.LinkIndex(i), Name: "cali1a2" + string(rune('b'+i)), PerPod: true, Forwards: true}
		n.stack.Routing.Links = append(n.stack.Routing.Links, link)
		n.route(via(pod+"/32", link.Index, ""))
	}
	n.stack.Pods = &network.Entrance{Interface: "cali1a2b", PerPod: true, Client: addr("10.244.1.2")}
}

func newNode(t testing.TB, backend dataplane.Backend) *node {
	text, err := os.ReadFile("testdata/" + string(backend.Mode()) + "-mode.iptables")
	if err != nil {
		t.Fatal(err)
	}
	n := &node{
		t: t, backend: backend, text: string(text), services: map[string]*service.Service{},
		slices: map[string]*service.Slice{},
		config: &service.ProxyConfig{DetectLocal: service.DetectClusterCIDR, ClusterCIDRs: prefixes("10.244.0.0/16")},
		stack: &network.Stack{
			Own:     []network.Address{{Addr: addr("192.0.2.10"), Interface: "eth0"}},
			Pods:    &network.Entrance{Interface: "cni0", Bridge: true, Client: addr("10.244.1.2")},
			Outside: &network.Entrance{Interface: "eth0"},
			Routing: newRouting(),
		},
	}
	n.addService("api", "10.96.0.1", "", "192.0.2.10")
	n.addService("web", "10.96.0.2", "203.0.113.2", "10.244.1.5", "10.244.2.5").Ports[0].NodePort = 30002
	n.addService("near", "10.96.0.3", "203.0.113.3", "10.244.1.6").ExternalLocal = true
	n.addService("empty", "10.96.0.4", "192.0.2.10")
	if backend == dataplane.BackendIPVS {
		n.services["web"].SourceRanges = prefixes("198.51.100.0/24")
		n.ipvs = ipvsState()
	}
	return n
}

func (n *node) addService(name, clusterIP, balancer string, endpoints ...string) *service.Service {
	s := &service.Service{
		Name: service.Name{Namespace: "default", Name: name}, ClusterIPs: inet.PerFamily[netip.Addr]{addr(clusterIP)},
		Ports: []service.Port{{Protocol: inet.TCP, Port: 80}}, Exposed: balancer != "",
	}
	if s.Exposed {
		s.Ingress = []service.Ingress{{Addr: addr(balancer)}}
	}
	slice := &service.Slice{Ports: []service.Port{{Protocol: inet.TCP, Port: 8080}}}
	for _, e := range endpoints {
		slice.Endpoints = append(
			slice.Endpoints, service.Endpoint{Addr: addr(e), Ready: true, Local: !strings.HasPrefix(e, "10.244.2.")})
	}
	n.services[name], n.slices[name] = s, slice
	return s
}

func ipvsState() *ipvs.State {
	s := &ipvs.State{}
	for _, line := range []string{
		"10.96.0.1:80 192.0.2.10", "10.96.0.2:80 10.244.1.5 10.244.2.5", "203.0.113.2:80 10.244.1.5 10.244.2.5",
		"192.0.2.10:30002 10.244.1.5 10.244.2.5", "10.96.0.3:80 10.244.1.6", "203.0.113.3:80 10.244.1.6",
		"10.96.0.4:80", "192.0.2.10:80",
	} {
		words := strings.Fields(line)
		v := ipvs.VirtualServer{Address: netip.MustParseAddrPort(words[0]), Protocol: inet.TCP}
		for _, e := range words[1:] {
			v.Real = append(v.Real, netip.AddrPortFrom(addr(e), 8080))
		}
		s.Servers, s.Local = append(s.Servers, v), append(s.Local, v.Address.Addr())
	}
	set := func(name string, kind string, members ...string) {
		set := ruleset.IPSet{Name: "KUBE-" + name, Type: kind}
		for _, m := range members {
			first, second, _ := strings.Cut(m, ",")
			fe := frontend(first)
			prefix, _ := netip.ParsePrefix(second)
			set.Members = append(
				set.Members, ruleset.IPSetMember{Addr: fe.Addr, Protocol: fe.Protocol, Port: fe.Port, Second: prefix})
		}
		s.IPSets = append(s.IPSets, set)
	}
	set("CLUSTER-IP", ipset.IPPorts, "10.96.0.1:80", "10.96.0.2:80", "10.96.0.3:80", "10.96.0.4:80")
	set(
		"IPVS-IPS", ipset.IPs, "10.96.0.1:0", "10.96.0.2:0", "10.96.0.3:0", "10.96.0.4:0", "203.0.113.2:0",
		"203.0.113.3:0")
	set("LOAD-BALANCER", ipset.IPPorts, "203.0.113.2:80", "203.0.113.3:80", "192.0.2.10:80")
	set("LOAD-BALANCER-LOCAL", ipset.IPPorts, "203.0.113.3:80")
	set("LOAD-BALANCER-FW", ipset.IPPorts, "203.0.113.2:80")
	set("LOAD-BALANCER-SOURCE-CIDR", ipset.IPPortNet, "203.0.113.2:80,198.51.100.0/24")
	set("LOOP-BACK", ipset.IPPortIPs, "10.244.1.5:8080,10.244.1.5/32", "10.244.1.6:8080,10.244.1.6/32")
	set("NODE-PORT-TCP", ipset.Ports, "0.0.0.0:30002")
	set("HEALTH-CHECK-NODE-PORT", ipset.Ports, "0.0.0.0:32000")
	return s
}

// edit applies commands, one a line: "TABLE -I CHAIN rule", "TABLE -A CHAIN rule", "TABLE -P CHAIN policy",
// "-D pattern" to delete lines, "-R pattern => text" to replace, and "flush SET" for an ipset.
func (n *node) edit(commands string) {
	for command := range strings.Lines(commands) {
		command = strings.TrimSpace(command)
		before := n.text
		switch first, rest, _ := strings.Cut(command, " "); first {
		case "":
			continue
		case "flush":
			n.ipvs.IPSets[slices.IndexFunc(n.ipvs.IPSets, func(s ruleset.IPSet) bool {
				return s.Name == rest
			})].Members = nil
			continue
		case "-D":
			n.text = regexp.MustCompile("(?m)^-A "+rest+".*\n").ReplaceAllString(n.text, "")
		case "-R":
			pattern, text, _ := strings.Cut(rest, " => ")
			n.text = regexp.MustCompile(pattern).ReplaceAllString(n.text, text)
		default:
			n.editTable(first, rest[:2], rest[3:])
		}
		if n.text == before {
			n.t.Fatalf("%q changes nothing", command)
		}
	}
}

func (n *node) editTable(name, verb, rest string) {
	start := strings.Index(n.text, "*"+name+"\n")
	end := start + strings.Index(n.text[start:], "COMMIT")
	table := n.text[start:end]
	switch at := strings.Index(table, "-A "); {
	case verb == "-P":
		chain, _, _ := strings.Cut(rest, " ")
		table = strings.Replace(table, ":"+chain+" ACCEPT", ":"+rest, 1)
	case verb == "-I" && at >= 0:
		table = table[:at] + "-A " + rest + "\n" + table[at:]
	default:
		table += "-A " + rest + "\n"
	}
	n.text = n.text[:start] + table + n.text[end:]
}

func (n *node) tables() []*ruleset.Table {
	tables := slices.Concat(tablesOf(n.t, n.text), n.more)
	if n.ipvs != nil {
		tables = append(tables, n.ipvs.Table(inet.IPv4, nil))
	}
	return tables
}

func (n *node) host() *network.Host {
	if n.stack == nil {
		return nil
	}
	stack, state := *n.stack, *n.stack.Routing
	stack.Routing, state.Links = &state, slices.Clone(state.Links)
	return &network.Host{IPv4: &stack}
}

func (n *node) site() service.Site {
	facts := service.Facts{
		Node:  &service.Node{Addresses: []netip.Addr{addr("192.0.2.10")}, PodCIDRs: prefixes("10.244.1.0/24")},
		Proxy: service.Proxy{Version: service.Version{Minor: 34}, Config: n.config},
		Host:  n.host(), Addresses: n.host().Addresses(),
	}
	return service.NewSite(inet.IPv4, n.backend.Mode(), facts, nil)
}

func (n *node) tracer() *Tracer {
	t := New(n.backend, n.site(), nil)
	n.update(t, func(service.Frontend) {})
	return t
}

// update brings a tracer up to the node's present state.
func (n *node) update(t *Tracer, changed func(service.Frontend)) {
	t.UseHost(n.host(), changed)
	t.Update(n.tables(), changed)
	t.Check(math.MaxInt, changed)
}

func (n *node) wants() map[service.Frontend][]*service.Want {
	wants := map[service.Frontend][]*service.Want{}
	for name, s := range n.services {
		for _, c := range service.Derive(s, []*service.Slice{n.slices[name]}, n.site()).Claims {
			wants[c.Frontend] = append(wants[c.Frontend], c.Want)
		}
	}
	return wants
}

func place(r ruleset.RuleRef) string {
	if r.IsZero() {
		return ""
	}
	return fmt.Sprintf(" at %s %s %d", r.Table.Name, r.Chain, r.Position)
}

// findings lists each mismatch and block with the frontends that have it, as in "masquerade: web web/np web/lb".
func (n *node) findings() string {
	t, site, wants, found := n.tracer(), n.site(), n.wants(), map[string][]string{}
	for fe, row := range t.Rows() {
		if wants[fe] == nil && row.Actual.Handled() {
			found["stale_service"] = append(found["stale_service"], fe.String())
		}
	}
	for fe, w := range wants {
		row, name := t.Row(fe), w[0].Service.Name+[...]string{"", "/np", "/ext", "/lb"}[w[0].Kind]
		add := func(what string) { found[what] = append(found[what], name) }
		d := service.Compare(service.Question{Wants: w, Actual: row.Actual, Declared: row.Declared}, site)
		switch {
		case row.Actual.Untraceable != nil:
			add("untraceable")
		case d.Hairpin:
			add("hairpin" + place(d.ForeignRule))
		case d.Reason != "":
			add(string(d.Reason) + place(d.ForeignRule))
		}
		for _, b := range service.Blocks(row.Actual, w[0].Kind) {
			add(strings.TrimSpace(fmt.Sprintf("%s from %v%s %s", b.Cause, b.Origin, place(b.Rule), b.Setting+b.Tunnel)))
		}
		if row.Actual.CompetingDNAT != nil {
			add("competing DNAT" + place(*row.Actual.CompetingDNAT))
		}
	}
	switch a := t.Admission(32000); {
	case a.Closed:
		found["closed"+place(a.Rule)] = []string{"health port"}
	case a.Reason != "":
		found[string(a.Reason)] = []string{"health port"}
	}
	var lines []string
	for _, what := range slices.Sorted(maps.Keys(found)) {
		slices.SortFunc(found[what], cmp.Compare)
		lines = append(lines, what+": "+strings.Join(found[what], " "))
	}
	return strings.Join(lines, "\n")
}

// scenario is damage to a node, and what must be found.
type scenario struct {
	name, edits string
	change      func(*node)
	want        string
}

func runScenarios(t *testing.T, backend dataplane.Backend, scenarios []scenario) {
	for _, s := range scenarios {
		t.Run(s.name, func(t *testing.T) {
			n := newNode(t, backend)
			if n.edit(s.edits); s.change != nil {
				s.change(n)
			}
			if got, want := n.findings(), strings.TrimSpace(strings.ReplaceAll(s.want, "\t", "")); got != want {
				t.Errorf("found:\n%s\nwant:\n%s", got, want)
			}
		})
	}
}
