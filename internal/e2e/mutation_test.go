package e2e

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/lab/gen"
)

const (
	// A survey overlooks one of three endpoints in about one flow in 200. So no
	// change, and no quarrel with the exporter, counts until a close survey confirms it.
	mutSamples      = 16
	mutCloseSamples = 80
)

// TestMutations damages one rule or element at a time, and requires a mismatch
// exactly when real packets show that some frontend's outcome has changed.
func TestMutations(t *testing.T) {
	t.Parallel()
	seed, count := gen.Seed(t), 12
	proxies := rigProxies(lab.ProxyOptions{})
	if lab.Long() {
		count = 120
		proxies = append(proxies, lab.ProxyOptions{Backend: lab.NFTables, Version: "1.32"})
	}
	c := lab.New(t)
	c.Apply(t, mutServices()...)
	nodes := newRig(t, c, proxies, lab.ExporterOptions{})
	nodes.settle(t)
	var services corev1.ServiceList
	rigMust(t, c.Request(http.MethodGet, "/api/v1/services", nil, &services))

	runs := map[string]func(*testing.T){}
	for i, n := range nodes {
		for _, f := range inet.Families() {
			runs[n.Name+"/"+f.String()] = func(t *testing.T) {
				newMutator(t, n, f, services.Items).run(rand.New(rand.NewPCG(seed, uint64(2*i)+uint64(f))), count)
			}
		}
	}
	rigTogether(t, runs)
	if !t.Failed() {
		nodes.settle(t)
	}
}

// mutBlock returns one of the ranges that clients call from. Source ranges
// admit the first two, and the last is the node's own.
func mutBlock(f inet.Family, i int) netip.Prefix {
	return netip.MustParsePrefix(fmt.Sprintf(rigPick(f, "10.%d.0.0/16", "fd00:%d::/64"), 2*i+1))
}

// mutServices has one Service for each shape of rules. No two share an endpoint.
func mutServices() []lab.Object {
	var objects []lab.Object
	add := func(name string, protocol corev1.Protocol, local, remote int, edits ...func(*corev1.Service)) {
		n := len(objects)
		svc := lab.Service(name)
		svc.Spec.Ports[0].Protocol = protocol
		svc.Spec.ClusterIPs = []string{fmt.Sprintf("10.96.1.%d", n+1), fmt.Sprintf("fd00:10:96::a%02d", n+1)}
		svc.Spec.ClusterIP = svc.Spec.ClusterIPs[0]
		for _, edit := range edits {
			edit(svc)
		}
		if svc.Spec.Type != "" {
			svc.Spec.Ports[0].NodePort = int32(30100 + n)
		}
		if svc.Spec.Type == corev1.ServiceTypeLoadBalancer {
			svc.Status.LoadBalancer.Ingress = []corev1.LoadBalancerIngress{{IP: fmt.Sprintf("198.19.0.%d", n+1)}, {IP: fmt.Sprintf("2001:db8:b::%d", n+1)}}
			if svc.Spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal {
				svc.Spec.HealthCheckNodePort = int32(30101 + n)
			}
		}
		objects = append(objects, svc)
		for _, f := range inet.Families() {
			slice := lab.Slice(name, f, []int{n, n + 1, n + 2}[:local+remote]...)
			slice.Ports[0].Protocol = &protocol
			for i := range local {
				slice.Endpoints[i].NodeName = new(lab.NodeName)
			}
			objects = append(objects, slice)
		}
	}
	nodePort := func(s *corev1.Service) { s.Spec.Type = corev1.ServiceTypeNodePort }
	balanced := func(s *corev1.Service) { s.Spec.Type = corev1.ServiceTypeLoadBalancer }
	external := func(s *corev1.Service) { s.Spec.ExternalIPs = []string{"198.18.0.1", "2001:db8:e::1"} }
	sticky := func(s *corev1.Service) { s.Spec.SessionAffinity = corev1.ServiceAffinityClientIP }
	externalLocal := func(s *corev1.Service) { s.Spec.ExternalTrafficPolicy = corev1.ServiceExternalTrafficPolicyLocal }
	internalLocal := func(s *corev1.Service) {
		s.Spec.InternalTrafficPolicy = new(corev1.ServiceInternalTrafficPolicyLocal)
	}
	fenced := func(s *corev1.Service) {
		for _, f := range inet.Families() {
			s.Spec.LoadBalancerSourceRanges = append(s.Spec.LoadBalancerSourceRanges, mutBlock(f, 0).String(), mutBlock(f, 1).String())
		}
	}
	add("plain", corev1.ProtocolTCP, 0, 3)
	add("node-port", corev1.ProtocolSCTP, 0, 2, nodePort)
	add("fenced", corev1.ProtocolTCP, 0, 2, balanced, fenced)
	add("local", corev1.ProtocolUDP, 2, 1, balanced, external, externalLocal)
	add("not-here", corev1.ProtocolTCP, 0, 1, balanced, externalLocal, internalLocal)
	add("internal", corev1.ProtocolUDP, 1, 1, internalLocal)
	add("empty", corev1.ProtocolTCP, 0, 0, balanced)
	add("sticky", corev1.ProtocolTCP, 0, 3, nodePort, sticky)
	return objects
}

// A mutator works on one family of one node.
type mutator struct {
	*mutRules
	t          *testing.T
	wire       *wire
	clients    []wireClient
	flows      []wireFlow
	baseline   wireOutcomes
	values     mutValues
	spareChain bool
}

func newMutator(t *testing.T, n *rigNode, f inet.Family, services []corev1.Service) *mutator {
	m := &mutator{t: t, mutRules: newMutRules(t, n, f), wire: newWire(t, n.Cluster, f)}
	pods := netip.MustParsePrefix(strings.Split(lab.PodCIDRs, ",")[f])
	n.Run(t, "ip", "route", "add", "local", mutBlock(f, 3).String(), "dev", "lo")
	m.clients = []wireClient{
		{n.Outside, mutBlock(f, 0)}, {n.Outside, mutBlock(f, 1)}, {n.Outside, mutBlock(f, 2)},
		{n.Pod, pods}, {n.Namespace, mutBlock(f, 3)},
	}
	m.values = mutValues{
		sources:      []string{mutBlock(f, 0).String(), mutBlock(f, 2).String(), pods.String()},
		destinations: []string{rigPick(f, "10.96.9.9", "fd00:10:96::999"), rigPick(f, "198.18.9.9", "2001:db8:e::999")},
		ports:        []string{"81", "30099", strconv.Itoa(lab.TargetPort)},
	}
	for i := range 3 * len(services) {
		m.values.endpoints = append(m.values.endpoints, lab.EndpointIP(f, i).String())
	}
	for _, svc := range services {
		m.addService(svc)
	}

	m.baseline = m.wire.survey(m.flows, mutCloseSamples)
	// The packets are worth nothing as a judge unless they see what these Services are known to do.
	seen := slices.Collect(maps.Values(m.baseline))
	three := fmt.Sprintf("%v %v %v", mutEndpoint(f, 0), mutEndpoint(f, 1), mutEndpoint(f, 2))
	for _, want := range []string{wireRejected, wireDropped, three} {
		if !slices.Contains(seen, want) {
			t.Fatalf("no flow has the outcome %q: %v", want, m.baseline)
		}
	}
	for flow, outcome := range m.baseline {
		// iptables mode does not reject the node's own calls to a load balancer with no endpoints.
		if strings.Contains(outcome, wireRoaming) || outcome == wireUntouched && flow.client.from != n.Namespace {
			t.Fatalf("before any damage, %v: %s", flow, outcome)
		}
	}
	return m
}

func mutEndpoint(f inet.Family, i int) netip.AddrPort {
	return netip.AddrPortFrom(lab.EndpointIP(f, i), lab.TargetPort)
}

func (m *mutator) addService(svc corev1.Service) {
	port := svc.Spec.Ports[0]
	protocol, _ := inet.ParseProtocol(string(port.Protocol))
	add := func(addr netip.Addr, port int32) {
		m.flows = append(m.flows, m.flowsTo(protocol, netip.AddrPortFrom(addr, uint16(port)), svc.Spec.SessionAffinity == corev1.ServiceAffinityClientIP)...)
		m.values.ports = append(m.values.ports, strconv.Itoa(int(port)))
	}
	addresses := slices.Concat(svc.Spec.ClusterIPs, svc.Spec.ExternalIPs)
	for _, ingress := range svc.Status.LoadBalancer.Ingress {
		addresses = append(addresses, ingress.IP)
	}
	for _, address := range addresses {
		if addr := netip.MustParseAddr(address); m.family.Has(addr) {
			add(addr, port.Port)
			m.values.destinations = append(m.values.destinations, address)
		}
	}
	if port.NodePort != 0 {
		add(lab.NodeIP(m.family), port.NodePort)
		if m.family == inet.IPv4 && !m.native() {
			add(netip.MustParseAddr("127.0.0.1"), port.NodePort)
		}
	}
}

func (m *mutator) flowsTo(protocol inet.Protocol, to netip.AddrPort, sticky bool) []wireFlow {
	clients := m.clients
	if to.Addr().IsLoopback() {
		clients = []wireClient{{m.node.Namespace, netip.MustParsePrefix("127.0.0.0/8")}}
	}
	var flows []wireFlow
	for _, client := range clients {
		flows = append(flows, wireFlow{client, protocol, to, sticky})
	}
	return flows
}

func (m *mutator) run(rng *rand.Rand, count int) {
	t := m.t
	var harmful, harmless, missed, invented int
	for harmful+harmless < count {
		mu := m.draw(rng, m.values)
		extra, ok := m.extraFlows(mu)
		if !ok {
			continue
		}
		want := m.wire.survey(extra, mutCloseSamples)
		maps.Copy(want, m.baseline)
		if m.apply(t, mu) != nil {
			continue
		}
		if m.cutsLoopback() {
			m.undo(t, mu)
			m.catchUp()
		} else {
			changes := m.changes(want, mutSamples)
			flagged := m.flagged(len(changes) > 0)
			if flagged && len(changes) == 0 {
				changes = m.changes(want, mutCloseSamples)
			}
			if len(changes) > 0 {
				harmful++
			} else {
				harmless++
			}
			switch {
			case len(changes) > 0 && !flagged:
				missed++
				t.Errorf("missed: %v\n%s\n%s", mu, strings.Join(changes, "\n"), m.node.status())
			case len(changes) == 0 && flagged:
				invented++
				t.Errorf("invented: %v\n%s", mu, m.node.status())
			}
			m.undo(t, mu)
		}
		m.node.exporter.Eventually(t, func() error {
			if m.mismatches() > 0 {
				return fmt.Errorf("a mismatch outlasts its cause: %v\n%s", mu, m.node.status())
			}
			return nil
		})
	}
	t.Logf("%d mutations changed traffic and %d did not: %d missed, %d invented", harmful, harmless, missed, invented)
	if changes := m.changes(m.baseline, mutSamples); len(changes) > 0 {
		t.Errorf("the damage was not undone: %s", strings.Join(changes, "\n"))
	}
}

// extraFlows returns the flows, beyond the usual ones, that a mutation could
// change. It returns false if packets cannot judge the mutation.
func (m *mutator) extraFlows(mu mutation) (extra []wireFlow, ok bool) {
	if protocol, to, ok := mu.newFrontend(m.family); ok {
		known := slices.ContainsFunc(m.flows, func(f wireFlow) bool { return f.protocol == protocol && f.to == to })
		if !known {
			extra = m.flowsTo(protocol, to, false)
		}
	}
	if source, ok := mu.hairpinSource(); ok {
		// One address cannot sample the endpoints of a Service that it sticks to.
		if strings.Contains(mu.site.parent+mu.site.text, "/sticky") || !netip.MustParsePrefix(strings.Split(lab.PodCIDRs, ",")[m.family]).Contains(source) {
			return nil, false
		}
		for _, flow := range m.flows {
			if flow.client.from == m.node.Pod && !flow.sticky {
				flow.client.block = netip.PrefixFrom(source, source.BitLen())
				extra = append(extra, flow)
			}
		}
	}
	return extra, true
}

// cutsLoopback reports whether the damage keeps the test from asking the exporter.
func (m *mutator) cutsLoopback() bool {
	if m.family == inet.IPv6 {
		return false
	}
	flow := wireFlow{client: wireClient{m.node.Namespace, netip.MustParsePrefix("127.0.0.1/32")}, protocol: inet.TCP, to: netip.MustParseAddrPort("127.0.0.1:9")}
	return m.wire.survey([]wireFlow{flow}, 1)[flow] != wireUntouched
}

// changes describes a few of the flows whose outcome is no longer the wanted one.
func (m *mutator) changes(want wireOutcomes, first int) []string {
	suspects := slices.Collect(maps.Keys(want))
	var got wireOutcomes
	for _, samples := range []int{first, mutCloseSamples} {
		got = m.wire.survey(suspects, samples)
		suspects = slices.DeleteFunc(suspects, func(f wireFlow) bool {
			// Where kube-proxy fails to reject for a Service with no endpoints, a reject is no damage.
			return got[f] == want[f] || m.baseline[f] == wireUntouched && got[f] == wireRejected
		})
		suspects = suspects[:min(len(suspects), 8)]
	}
	var changes []string
	for _, flow := range suspects {
		changes = append(changes, fmt.Sprintf("\t%v: was %s, now %s", flow, want[flow], got[flow]))
	}
	slices.Sort(changes)
	return changes
}

func (m *mutator) mismatches() float64 {
	return m.node.exporter.Metrics(m.t).Sum("proxyhealth_mismatches", "ip_family", m.family.String())
}

// flagged reports whether the exporter finds a mismatch in the present rules.
// If one is expected, it has the chance to without any further commit.
func (m *mutator) flagged(expected bool) bool {
	for end := time.Now().Add(3 * time.Second); expected && time.Now().Before(end); time.Sleep(50 * time.Millisecond) {
		if m.mismatches() > 0 {
			return true
		}
	}
	m.catchUp()
	return m.mismatches() > 0
}

// catchUp waits until the exporter has read every commit so far. It adds or
// removes an empty chain, and watches the exporter's count of them.
func (m *mutator) catchUp() {
	labels := []string{"ip_family", m.family.String(), "backend", string(m.node.backend), "table", "filter"}
	add, remove := "*filter\n-N KUBE-MARK-DROP\nCOMMIT\n", "*filter\n-X KUBE-MARK-DROP\nCOMMIT\n"
	if m.native() {
		chain := "chain " + lab.NFTFamily(m.family) + " kube-proxy endpoint-AAAAAAAA-lab/spare/tcp/"
		add, remove, labels = "add "+chain, "delete "+chain, labels[:4]
	}
	script, want := add, m.node.exporter.Metrics(m.t).Value(m.t, "proxyhealth_chains", labels...)+1
	if m.spareChain {
		script, want = remove, want-2
	}
	m.spareChain = !m.spareChain
	rigMust(m.t, m.node.write(m.family, script))
	m.node.exporter.Eventually(m.t, func() error {
		return rigWant(m.node.exporter.Metrics(m.t), want, "proxyhealth_chains", labels...)
	})
}
