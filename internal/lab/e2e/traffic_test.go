package e2e

import (
	"encoding/binary"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// An origin is a kind of client. The first three are spelt as the exporter spells them.
type origin string

const (
	fromOutside  origin = "outside"
	fromPod      origin = "pod"
	fromNode     origin = "node"
	fromEndpoint origin = "endpoint" // a local endpoint that calls its own Service
)

// A frontendKind is one of the ways to call a Service.
type frontendKind string

const (
	toClusterIP   frontendKind = "ClusterIP"
	toNodePort    frontendKind = "NodePort"
	toExternal    frontendKind = "external address" // an external IP or a load balancer's
	toHealthCheck frontendKind = "healthCheckNodePort"
)

// A flow is one client's calls to one frontend.
type flow struct {
	lab.Connection
	origin  origin
	service string
	kind    frontendKind
	// endpoints is how many the Service has.
	endpoints int
	// clients is set for a Service with affinity. Each sample then comes from a new address in it.
	clients netip.Prefix
}

func (f flow) String() string {
	return fmt.Sprintf("%s %v to %s's %s %v/%v", f.origin, f.Source, f.service, f.kind, f.To, f.Protocol)
}

// An outcome lists, in order, the distinct results of a flow's connections, with any of the words below.
type outcome []string

const (
	// roaming means that a client which should stick to an endpoint did not.
	roaming = "roaming"
	// uneven means that an endpoint's share was under half, or over double, an even one.
	uneven = "uneven"
	// unchanged stands for the client's address, where the server saw the real one.
	unchanged = "the client"
)

func (o outcome) has(text string) bool {
	return slices.ContainsFunc(o, func(result string) bool { return strings.Contains(result, text) })
}

func (o outcome) String() string { return "[" + strings.Join(o, "; ") + "]" }

// Sample sizes. Something that one connection in three shows escapes a close
// look once in 10^14, and even shares pass for uneven once in 10^11.
const (
	quickLook = 6
	closeLook = 80
	shareLook = 400
)

// traffic makes real connections to every frontend of serviceShapes, in one family of a wired node.
type traffic struct {
	node    *node
	family  inet.Family
	clients []flow
	flows   []flow
	// newClients counts the addresses that have called a Service with affinity.
	newClients int
}

func newTraffic(t *testing.T, n *node, f inet.Family) *traffic {
	t.Helper()
	tr := &traffic{node: n, family: f}
	tr.addClients(t)
	for i, s := range shapes() {
		tr.addService(s, s.service(i))
	}
	if f == inet.IPv4 {
		api := flow{service: "kubernetes", kind: toClusterIP, endpoints: 1}
		tr.flows = append(tr.flows, tr.flowsTo(api, inet.TCP, n.Frontend(t, "kubernetes", f))...)
	}
	return tr
}

// prepareTraffic readies a wired node for newTraffic. Without it, a connection
// that no rule translates could not be told from one that a rule rejects or drops.
func prepareTraffic(t *testing.T, c *lab.Cluster) {
	t.Helper()
	c.Serve(t, c.Namespace, netip.MustParseAddrPort(lab.APIAddr).Port())
	for i, s := range shapes() {
		if port := s.service(i).Spec.Ports[0].NodePort; port != 0 {
			c.Serve(t, c.Namespace, uint16(port))
		}
	}
	// The gateway refuses what the node sends it untranslated, its own clients' packets included.
	for _, key := range []string{"ipv4/ip_forward", "ipv4/conf/all/accept_local", "ipv6/conf/all/forwarding"} {
		c.Outside.Sysctl(t, "net/"+key, "1")
	}
	c.Outside.Run(t, "nft",
		"table inet gateway { chain stray { type filter hook forward priority 0; reject with icmpx host-unreachable; }; }")
}

func (tr *traffic) addClients(t *testing.T) {
	t.Helper()
	n, f := tr.node, tr.family
	add := func(o origin, from *lab.Namespace, source netip.Addr, clients netip.Prefix) {
		from.Run(t, "ip", "route", "add", "local", clients.String(), "dev", "lo")
		tr.clients = append(tr.clients,
			flow{Connection: lab.Connection{From: from, Source: source}, origin: o, clients: clients})
	}
	for i := range 3 {
		add(fromOutside, n.Outside, outsideRange(f, i).Addr().Next(), outsideRange(f, i))
	}
	add(fromNode, n.Namespace, lab.NodeIP(f), outsideRange(f, 3))
	// The node's own pod range is too small to sample from.
	pods := netip.MustParsePrefix(pick(f, "10.244.64.0/18", "fd00:10:244:2::/64"))
	add(fromPod, n.Pod, lab.PodIP(f), pods)
	n.Run(t, "ip", "route", "add", pods.String(), "via", lab.PodIP(f).String(), "dev", tr.podInterface(t), "onlink")
	n.Backends.Run(t, "ip", "route", "add", pods.String(), "via", lab.BackendsIP(f).Prev().String())
}

func (tr *traffic) podInterface(t *testing.T) string {
	if strings.Contains(tr.node.Run(t, "ip", "route", "get", lab.PodIP(tr.family).String()), lab.Bridge) {
		return lab.Bridge
	}
	return lab.Veth + "0"
}

func (tr *traffic) addService(s shape, svc *corev1.Service) {
	f, port := tr.family, svc.Spec.Ports[0]
	protocol, _ := inet.ParseProtocol(string(port.Protocol))
	add := func(kind frontendKind, addr netip.Addr, port int32) {
		if !f.Has(addr) || port == 0 {
			return
		}
		to := netip.AddrPortFrom(addr, uint16(port))
		flows := tr.flowsTo(flow{service: s.name, kind: kind, endpoints: len(s.local) + len(s.remote)}, protocol, to)
		for _, i := range s.local {
			hairpin := flows[0]
			hairpin.origin, hairpin.From, hairpin.Source = fromEndpoint, tr.node.LocalPod(i), lab.LocalIP(f, i)
			flows = append(flows, hairpin)
		}
		for i := range flows {
			if svc.Spec.SessionAffinity == corev1.ServiceAffinityClientIP {
				flows[i].clients = tr.clients[i].clients
			}
		}
		if addr.IsLoopback() {
			flows = slices.DeleteFunc(flows, func(f flow) bool { return f.origin != fromNode })
			if flows[0].Source = addr; flows[0].clients.IsValid() {
				flows[0].clients = netip.MustParsePrefix("127.1.0.0/16")
			}
		}
		tr.flows = append(tr.flows, flows...)
	}
	add(toClusterIP, netip.MustParseAddr(svc.Spec.ClusterIPs[f]), port.Port)
	for _, ip := range svc.Spec.ExternalIPs {
		add(toExternal, netip.MustParseAddr(ip), port.Port)
	}
	for _, ingress := range svc.Status.LoadBalancer.Ingress {
		add(toExternal, netip.MustParseAddr(ingress.IP), port.Port)
	}
	add(toNodePort, lab.NodeIP(f), port.NodePort)
	if tr.node.backend != lab.NFTables {
		add(toNodePort, netip.MustParseAddr("127.0.0.1"), port.NodePort)
	}
	if port := uint16(svc.Spec.HealthCheckNodePort); port != 0 {
		check := tr.flowsTo(flow{service: s.name, kind: toHealthCheck}, inet.TCP,
			netip.AddrPortFrom(lab.NodeIP(f), port))
		tr.flows = append(tr.flows, check[0]) // Only a load balancer calls it.
	}
}

// flowsTo returns a copy of a flow for each client.
func (tr *traffic) flowsTo(f flow, protocol inet.Protocol, to netip.AddrPort) []flow {
	var flows []flow
	for _, client := range tr.clients {
		f.origin, f.Connection = client.origin, client.Connection
		f.Protocol, f.To = protocol, to
		flows = append(flows, f)
	}
	return flows
}

// look makes at least so many connections, and goes on to a close look unless enough says otherwise.
func (tr *traffic) look(t *testing.T, f flow, least int, enough func(outcome) bool) outcome {
	t.Helper()
	var seen outcome
	note := func(result string) {
		if at, found := slices.BinarySearch(seen, result); !found {
			seen = slices.Insert(seen, at, result)
		}
	}
	served := map[netip.AddrPort]int{}
	for i := 0; i < least || i < closeLook && !enough(seen); i++ {
		conn := f.Connection
		if f.clients.IsValid() {
			conn.Source = tr.newClient(f.clients)
		}
		result := tr.node.Call(t, conn)
		for again := 0; again < 2 && f.clients.IsValid(); again++ {
			if tr.node.Call(t, conn) != result {
				note(roaming)
			}
		}
		if served[result.Server]++; result.Client == conn.Source {
			note(fmt.Sprintf("%s by %v to %s", result.Fate, result.Server, unchanged))
		} else {
			note(result.String())
		}
	}
	for _, count := range served {
		if even := least / len(served); least >= shareLook && (count < even/2 || count > 2*even) {
			note(uneven)
		}
	}
	return seen
}

func (tr *traffic) newClient(clients netip.Prefix) netip.Addr {
	tr.newClients++
	b := clients.Addr().AsSlice()
	low := b[len(b)-2:]
	binary.BigEndian.PutUint16(low, binary.BigEndian.Uint16(low)+uint16(2+tr.newClients%16000))
	addr, _ := netip.AddrFromSlice(b)
	return addr
}

// outcomes holds what becomes of some flows.
type outcomes map[flow]outcome

// survey looks at flows on a node that works, until each has shown as many results as it has endpoints.
func (tr *traffic) survey(t *testing.T, flows []flow) outcomes {
	t.Helper()
	all := outcomes{}
	for _, f := range flows {
		all[f] = tr.look(t, f, 1, func(o outcome) bool { return len(o) >= f.endpoints })
	}
	return all
}

// changes describes a few of the flows whose outcome is no longer the wanted one. What
// it reports is certain; with a least of quickLook, it can overlook a result that is new and rare.
func (tr *traffic) changes(t *testing.T, want outcomes, least int) []string {
	t.Helper()
	var changes []string
	for _, f := range slices.Collect(maps.Keys(want)) {
		got := tr.look(t, f, least, func(o outcome) bool {
			isNew := func(result string) bool { return !slices.Contains(want[f], result) }
			return len(o) >= len(want[f]) || slices.ContainsFunc(o, isNew)
		})
		// iptables mode fails to reject the node's own calls to a load balancer with no
		// endpoints, so a reject is no damage.
		if slices.Equal(got, want[f]) ||
			f.service == "empty" && want[f].has(string(lab.Unreachable)) && got.has(string(lab.Refused)) {
			continue
		}
		if changes = append(changes, fmt.Sprintf("\t%v: was %v, now %v", f, want[f], got)); len(changes) == 3 {
			break
		}
	}
	slices.Sort(changes)
	return changes
}

// answers reports whether any of a flow's connections is answered.
func (tr *traffic) answers(t *testing.T, f flow) bool {
	t.Helper()
	answered := func(o outcome) bool { return o.has(string(lab.Answered)) }
	return answered(tr.look(t, f, 1, func(o outcome) bool { return answered(o) || f.endpoints < 2 }))
}

// startTraffic starts a wired node for serviceShapes, and waits until it is clean.
func startTraffic(t *testing.T, c *lab.Cluster, p lab.ProxyOptions, o lab.ExporterOptions) *node {
	t.Helper()
	prepareTraffic(t, c)
	p.NodeName, o.NodeName, o.NoRace = lab.NodeName, lab.NodeName, true
	// UDP flows that a test breaks would be warned of until they expire.
	o.Flags = append(o.Flags, "--no-collector.conntrack")
	n := startNode(t, c, p, o)
	group{n}.await(t, allClear(t))
	return n
}
