package e2e

import (
	"fmt"
	"io"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// peersLab is one node and its far side. Each story has a peer of its own there, so that all share the waits.
type peersLab struct {
	*node
	frontends map[string]inet.PerFamily[netip.AddrPort]
	// rolled counts the pods that the rollout has replaced.
	rolled int
}

// peerEndpoints gives the numbers of the endpoints of each peer's two Services, which are called PEER-a and PEER-b.
func peerEndpoints() map[string][2]int {
	return map[string][2]int{
		"cut": {10, 11}, "policy": {20, 20}, "denied-1": {30, 31}, "denied-2": {32, 33}, "one-way": {40, 41},
		"drained": {50, 51}, "shut-down": {60, 61}, "scanned": {70, 71}, "idle": {80, 81}, "rollout": {1000, 1001},
	}
}

// The Services cart and resolver each have three endpoints, on peers of their own, of which these never answer.
const deafCart, muteResolver = 92, 95

const streamPort = 8090

// slicesOn returns a Service's slices, with a pod named after each endpoint's number on the peer that peerOf gives.
func slicesOn(name string, protocol corev1.Protocol, peerOf func(int) string, numbers ...int) (all []*discoveryv1.EndpointSlice) {
	for _, f := range inet.Families() {
		slice := lab.Slice(name, f, numbers...)
		slice.Ports[0].Protocol = &protocol
		for i, number := range numbers {
			slice.Endpoints[i].NodeName = new(peerOf(number))
			slice.Endpoints[i].TargetRef = &corev1.ObjectReference{Kind: "Pod", Name: fmt.Sprint("pod-", number)}
		}
		all = append(all, slice)
	}
	return all
}

// edit rewrites the slices of a peer's two Services.
func (p *peersLab) edit(t *testing.T, peer string, numbers [2]int, change func(*discoveryv1.EndpointSlice)) {
	t.Helper()
	for i, name := range []string{peer + "-a", peer + "-b"} {
		for _, slice := range slicesOn(name, protocolOf(peer), func(int) string { return peer }, numbers[i]) {
			change(slice)
			p.Apply(t, slice)
		}
	}
}

func protocolOf(peer string) corev1.Protocol {
	if peer == "one-way" {
		return corev1.ProtocolUDP
	}
	return corev1.ProtocolTCP
}

func (p *peersLab) addService(t *testing.T, name string, protocol corev1.Protocol, port int32) {
	t.Helper()
	svc := lab.Service(name)
	svc.Spec.Ports[0].Protocol, svc.Spec.Ports[0].Port = protocol, port
	p.Apply(t, svc)
	p.frontends[name] = inet.PerFamily[netip.AddrPort]{p.Frontend(t, name, inet.IPv4), p.Frontend(t, name, inet.IPv6)}
}

func startPeersLab(t *testing.T) *peersLab {
	c := lab.New(t)
	p := &peersLab{node: &node{Cluster: c}, frontends: map[string]inet.PerFamily[netip.AddrPort]{}}
	for peer, numbers := range peerEndpoints() {
		p.edit(t, peer, numbers, func(*discoveryv1.EndpointSlice) {})
		p.addService(t, peer+"-a", protocolOf(peer), lab.Port)
		p.addService(t, peer+"-b", protocolOf(peer), lab.Port)
	}
	own := func(number int) string { return fmt.Sprint("peer-", number) }
	stream := slicesOn("stream", corev1.ProtocolTCP, func(int) string { return "cut" }, 12)
	for _, slice := range slices.Concat(stream, slicesOn("cart", corev1.ProtocolTCP, own, 90, 91, deafCart),
		slicesOn("resolver", corev1.ProtocolUDP, own, 93, 94, muteResolver)) {
		if slices.Contains(stream, slice) {
			slice.Ports[0].Port = new(int32(streamPort))
		}
		c.Apply(t, slice)
	}
	p.addService(t, "stream", corev1.ProtocolTCP, lab.Port)
	p.addService(t, "cart", corev1.ProtocolTCP, lab.Port)
	p.addService(t, "resolver", corev1.ProtocolUDP, 53)

	p.node = startWiredNodes(t, c, []lab.ProxyOptions{{Backend: lab.NFTables}}, lab.ExporterOptions{StaleAfter: time.Minute})[0]
	// A wired node's are shorter than the kernel's own.
	p.Sysctl(t, "net/netfilter/nf_conntrack_tcp_timeout_syn_sent", "120")
	p.Sysctl(t, "net/netfilter/nf_conntrack_udp_timeout", "30")
	// The lab's clients hang up with a reset, and most others close in the ordinary way.
	p.Sysctl(t, "net/netfilter/nf_conntrack_tcp_timeout_close", "120")
	group{p.node}.settle(t)
	return p
}

// dropNew gives the far side a stateful firewall, which stops new connections that match some rules and nothing else.
func dropNew(t *testing.T, far *lab.Namespace, rules ...string) {
	t.Helper()
	far.Pipe(t, "add table inet far\nflush table inet far\n"+
		"table inet far { chain input { type filter hook input priority 0; ct state established accept\n"+
		strings.Join(append(rules, ""), " drop\n")+"}\n}\n", "nft", "-f", "-")
}

// toEndpoints returns rules for the packets of a family to some endpoints.
func toEndpoints(f inet.Family, numbers ...int) (rules []string) {
	for _, i := range numbers {
		rules = append(rules, fmt.Sprintf("%s daddr %v", lab.NFTFamily(f), lab.EndpointIP(f, i)))
	}
	return rules
}

// faults returns the far side's rules for every story. The peer cut loses IPv6 alone.
func (p *peersLab) faults(cut bool) (rules []string) {
	for _, f := range inet.Families() {
		rules = append(rules, toEndpoints(f, 20, 40, 41, 50, 51, 60, 61, 70, 71, 80, 81, deafCart, muteResolver)...)
		rules = append(rules, fmt.Sprintf("%s saddr %v", lab.NFTFamily(f), lab.LocalIP(f, 0)))
		if p.rolled > 0 { // the pods that the rollout has ended
			rules = append(rules, fmt.Sprintf("%s daddr %v-%v", lab.NFTFamily(f), lab.EndpointIP(f, 1000), lab.EndpointIP(f, 999+p.rolled)))
		}
	}
	if cut {
		rules = append(rules, toEndpoints(inet.IPv6, 10, 11, 12)...)
	}
	return rules
}

// call makes one round of every story's connections.
func (p *peersLab) call(t *testing.T) {
	for _, f := range inet.Families() {
		for name, frontend := range p.frontends {
			conn := lab.Connection{From: p.Pod, Protocol: inet.TCP, To: frontend[f]}
			switch peer := strings.TrimSuffix(strings.TrimSuffix(name, "-a"), "-b"); peer {
			case "idle", "stream":
				continue
			case "one-way", "resolver":
				conn.Protocol = inet.UDP
			case "denied-1", "denied-2":
				conn.From, conn.Source = p.LocalPod(0), lab.LocalIP(f, 0)
			case "scanned":
				p.scan(t, frontend[f].Addr(), lab.EndpointIP(f, 70), lab.EndpointIP(f, 71))
				continue
			}
			p.Call(t, conn)
		}
	}
}

func (p *peersLab) scan(t *testing.T, addrs ...netip.Addr) {
	for _, addr := range addrs {
		for _, port := range []uint16{22, 53, 443, lab.TargetPort} {
			p.Call(t, lab.Connection{From: p.Pod, Protocol: inet.TCP, To: netip.AddrPortFrom(addr, port)})
			p.Call(t, lab.Connection{From: p.Pod, Protocol: inet.UDP, To: netip.AddrPortFrom(addr, port)})
		}
	}
}

// openStream opens an IPv6 connection to the peer cut, and returns the means to use it.
func (p *peersLab) openStream(t *testing.T) (use func()) {
	l := p.Backends.Listen(t, fmt.Sprintf(":%d", streamPort))
	client, err := p.Pod.DialContext(t.Context(), "tcp", p.frontends["stream"][inet.IPv6].String())
	must(t, err)
	t.Cleanup(func() { client.Close() })
	server, err := l.Accept()
	must(t, err)
	t.Cleanup(func() { server.Close() })
	return func() {
		must(t, server.SetDeadline(time.Now().Add(lab.Patience)))
		_, err := client.Write([]byte("?"))
		must(t, err)
		_, err = io.ReadFull(server, make([]byte, 1))
		must(t, err)
	}
}

// silent returns the silent peers that a scrape names, as in "IPv6 cut".
func (p *peersLab) silent(t *testing.T) (names []string) {
	m := p.exporter.Metrics(t)
	for _, s := range m.Select("proxyhealth_silent_peer_info") {
		names = append(names, fmt.Sprint(s.Metric["ip_family"], " ", s.Metric["peer"]))
	}
	must(t, m.Want(float64(len(names)), "proxyhealth_silent_peers"))
	return names
}

// TestSilentPeers cuts one family to one peer, beside every kind of traffic that goes unanswered for another reason.
func TestSilentPeers(t *testing.T) {
	t.Parallel()
	p := startPeersLab(t)
	t.Run("an idle night", func(t *testing.T) {
		for _, gauge := range []string{"recent_connections", "recent_connections_unanswered", "silent_peers"} {
			for _, f := range inet.Families() {
				awaitSum(t, p.exporter, 0, "proxyhealth_"+gauge, "ip_family", f.String())
			}
		}
	})
	dropNew(t, p.Backends) // from here on it tracks connections
	useStream := p.openStream(t)
	// The pod has had answers from every peer, so that none is quiet only because it is taken for a denied client.
	for peer := range peerEndpoints() {
		protocol, _ := inet.ParseProtocol(string(protocolOf(peer)))
		for _, f := range inet.Families() {
			must(t, p.Call(t, lab.Connection{From: p.Pod, Protocol: protocol, To: p.frontends[peer+"-a"][f]}).Err())
		}
	}
	p.edit(t, "drained", peerEndpoints()["drained"], func(s *discoveryv1.EndpointSlice) {
		s.Endpoints[0].Conditions = discoveryv1.EndpointConditions{Ready: new(false), Serving: new(true), Terminating: new(true)}
	})

	// phase keeps every story going until done says so, and fails if any other peer than these is ever silent.
	const cut = "IPv6 cut"
	mayBeSilent := []string{cut, "IPv4 shut-down", "IPv6 shut-down"}
	phase := func(isCut bool, done func(silent []string, elapsed time.Duration) bool) {
		for start, round := time.Now(), 0; ; round++ {
			if round%8 == 0 { // old pods stop answering before their endpoints go
				p.rolled += 2
				dropNew(t, p.Backends, p.faults(isCut)...)
				p.call(t)
				p.edit(t, "rollout", [2]int{1000 + p.rolled, 1001 + p.rolled}, func(*discoveryv1.EndpointSlice) {})
			}
			p.call(t)
			useStream()
			silent := p.silent(t)
			if slices.ContainsFunc(silent, func(name string) bool { return !slices.Contains(mayBeSilent, name) }) {
				t.Fatalf("%q are silent", silent)
			}
			if done(silent, time.Since(start)) {
				return
			}
			time.Sleep(time.Second)
		}
	}

	var shownAfter time.Duration
	phase(true, func(silent []string, elapsed time.Duration) bool {
		if shownAfter == 0 && slices.Contains(silent, cut) {
			shownAfter = elapsed
		}
		if (shownAfter != 0 || elapsed > time.Minute) && !slices.Contains(silent, cut) {
			t.Fatalf("%v after the cut, %q are silent", elapsed, silent)
		}
		return elapsed > time.Minute
	})
	p.requireSilenceShown(t)

	// Nothing here tells a node that is shut down from one that is cut off. It must clear long before an alert's hold ends.
	p.edit(t, "shut-down", peerEndpoints()["shut-down"], func(s *discoveryv1.EndpointSlice) { s.Endpoints[0].Conditions.Ready = new(false) })
	phase(false, func(silent []string, elapsed time.Duration) bool {
		if len(silent) > 0 && elapsed > 45*time.Second {
			t.Fatalf("%v after the repair, %q are silent", elapsed, silent)
		}
		if len(silent) == 0 {
			t.Logf("shown after %v, and cleared after %v", shownAfter.Round(time.Second), elapsed.Round(time.Second))
		}
		return len(silent) == 0
	})
	for _, line := range []string{`"Peer is silent" ip_family=IPv6 peer=.*cut`, `"Peer is no longer found silent" ip_family=IPv6 peer=.*cut`} {
		if log := p.exporter.Log(); len(regexp.MustCompile(line).FindAllString(log, -1)) != 1 {
			t.Errorf("want one line with %s:\n%s", line, log)
		}
	}
	if log := p.exporter.Log(); strings.Contains(log, "state=stale") {
		t.Errorf("the verdict has changed:\n%s", log)
	}
	t.Run("one request in three", p.testOneInThree)
}
