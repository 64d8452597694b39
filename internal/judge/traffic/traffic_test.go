package traffic

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
)

func addr(f inet.Family, group, host byte) netip.Addr {
	if f == inet.IPv4 {
		return netip.AddrFrom4([4]byte{10, 0, group, host})
	}
	return netip.AddrFrom16([16]byte{0: 0xfd, 14: group, 15: host})
}

func name(letter byte) service.Name { return service.Name{Namespace: "shop", Name: string(letter)} }

// objects has the Services a, b and c. Each has these endpoints:
//
//	1, 2  its own pods on the nodes x and y
//	3     a pod on x that they all share
//	4     its own pod on x's network, at x's address
//	5     its own pod on x, which is not ready
//	6     an address on no node
func objects() service.Cluster {
	var log service.Log
	for letter := byte('a'); letter <= 'c'; letter++ {
		spec := &service.Service{
			Name: name(letter), Ports: []service.Port{{Protocol: inet.TCP, Port: 80, NodePort: 30000 + uint16(letter)}},
			ExternalIPs: []netip.Addr{addr(inet.IPv4, 9, 9), addr(inet.IPv4, 0, 'c')},
		}
		for _, f := range inet.Families() {
			spec.ClusterIPs[f] = addr(f, 0, letter)
			slice := &service.Slice{Service: spec.Name, Family: f}
			for i, node := range []string{"x", "y", "x", "x", "x", ""} {
				number := byte(i + 1)
				slice.Endpoints = append(slice.Endpoints,
					service.Endpoint{Addr: endpoint(f, letter, number), Ready: number != 5, Node: service.NodeNamed(node)})
			}
			slice.Pods = service.JoinPods(strings.Fields(strings.ReplaceAll("?1 ?2 shared ?4 ?5", "?", string(letter))))
			log.Apply(service.Change{Slice: slice})
		}
		log.Apply(service.Change{Service: spec})
	}
	return log.Cluster()
}

func endpoint(f inet.Family, letter, number byte) netip.Addr {
	if number == 3 || number == 4 {
		letter = 1
	}
	return addr(f, letter, number)
}

func newTally() *Tally {
	return NewTally(Question{
		Objects: objects(), Ignored: []service.Name{name('c')},
		Stale: func(_, _ netip.AddrPort) (service.Name, bool) { return name('a'), true },
	})
}

// tallyOf reads connections such as 6pa1-: the family, a client, a Service, its endpoint and the outcome.
func tallyOf(connections string) *Tally {
	t := newTally()
	for c := range strings.FieldsSeq(connections) {
		f := map[byte]inet.Family{'4': inet.IPv4, '6': inet.IPv6}[c[0]]
		t.Add(&Flow{
			Client: addr(f, 2, c[1]), Protocol: inet.TCP, To: netip.AddrPortFrom(addr(f, 0, c[2]), 80),
			Server:  netip.AddrPortFrom(endpoint(f, c[2], c[3]-'0'), 8080),
			Outcome: map[byte]Outcome{'+': Answered, '-': Unanswered, 'o': Offloaded}[c[4]],
		})
	}
	return t
}

func TestSilentPeers(t *testing.T) {
	const everywhere = "6pa1- 6pb1- 6pa2- 6pb2- "
	for _, tc := range []struct{ name, passes, want string }{
		{"no traffic", "", ""},
		{"two Services", "6pa1- 6pb1-", "x"},
		{"one Service", "6pa1- 6qa1- 6pa3-", ""},
		{"one answer", "6pa1- 6pb1- 6qc1+", ""},
		{"an answer from a pod that is not ready", "6pa1- 6pb1- 6qa5+", ""},
		{"an offloaded connection", "6pa1- 6pb1- 6qa3o", ""},
		{"an answer in the other family", "6pa1- 6pb1- 4pa1+", "x"},
		{"an answer from another peer", "6pa1- 6pb1- 6pa2+", "x"},
		{"one pod behind two Services", "6pa3- 6pb3-", ""},
		{"two pods on the host's network", "6pa4- 6pb4-", "x"},
		{"a pod that is not ready", "6pa1- 6pb5-", ""},
		{"a server that is no longer listed", "6pa1- 6pb7-", ""},
		{"endpoints on no node", "6pa6- 6pb6-", ""},
		{"an ignored Service", "6pa1- 6pc1-", ""},
		{"a client that is denied everywhere", everywhere, ""},
		{"the same in both families", everywhere + "4pa1- 4pb1- 4pa2- 4pb2- 4qa1+", ""},
		{"the same with only one peer", "6pa1- 6pb1- 4pa1- 4pb1-", ""},
		{"a peer that is lost in both families", "6pa1+ 4pa1+ | 6pa1- 6pb1- 4pa1- 4pb1-", "x x"},
		{"a denied client beside one that is not", everywhere + "6qa2+", ""},
		{"two clients that fail everywhere", everywhere + "6qa1- 6qb2-", "x y"},
		{"one that was answered before", "6pa1+ 6pa2+ | " + everywhere, "x y"},
		{"one after another was answered", "6qa1+ 6qa2+ | " + everywhere, ""},
		{"one that is answered in the other family", everywhere + "4pa1+ 4pa2+", "x y"},
		{"traffic that has stopped", "6pa1- 6pb1- | ", ""},
	} {
		var (
			w   Watch
			sum inet.PerFamily[Summary]
			got []string
		)
		for pass := range strings.SplitSeq(tc.passes, "|") {
			sum = w.Sum(tallyOf(pass), time.Now())
		}
		for _, p := range slices.Concat(sum[inet.IPv4].Silent, sum[inet.IPv6].Silent) {
			got = append(got, p.Node)
		}
		if strings.Join(got, " ") != tc.want {
			t.Errorf("%s: %q are silent, want %q", tc.name, got, tc.want)
		}
	}
}

func TestSilenceIsDatedAndForgotten(t *testing.T) {
	var w Watch
	at := func(minute int) time.Time { return time.Unix(int64(60*minute), 0) }
	expect := func(minute int, connections string, want ...Peer) {
		t.Helper()
		if diff := cmp.Diff(want, w.Sum(tallyOf(connections), at(minute))[inet.IPv4].Silent); diff != "" {
			t.Errorf("minute %d: %s", minute, diff)
		}
	}
	expect(1, "4pa2- 4pb2-", Peer{"y", at(1), 2})
	expect(2, "4pa2- 4pb2- 4pb2- 4qa1- 4qb1-", Peer{"y", at(1), 3}, Peer{"x", at(2), 2})
	expect(3, "")
	expect(4, "4pa2- 4pb2-", Peer{"y", at(4), 2})
	if expect(15, ""); len(w.peers) > 0 {
		t.Errorf("still remembered: %v", w.peers)
	}
}

func TestSummary(t *testing.T) {
	const v4 = inet.IPv4
	at := netip.AddrPortFrom
	tally := tallyOf("4pa1+ 4pa2- 4pa2- 4qa2+ 4pb7- 4pa3o 6pa1+")
	tally.Once, tally.Client = true, addr(v4, 2, 'r')
	for to, server := range map[netip.AddrPort]netip.Addr{
		at(addr(v4, 8, 8), 30000+'b'): endpoint(v4, 'b', 1), // a NodePort
		at(addr(v4, 9, 9), 80):        endpoint(v4, 'a', 1), // an external IP that all claim
		at(addr(v4, 0, 'c'), 80):      endpoint(v4, 'c', 5), // a ClusterIP that others claim
		at(addr(v4, 8, 8), 8080):      endpoint(v4, 'a', 1), // a hostPort
	} {
		tally.Add(&Flow{Client: tally.Client, Protocol: inet.TCP, To: to, Server: at(server, 8080), Outcome: Answered})
	}
	row := func(letter, number byte, pod, node string, ready bool, all, ofClient Counts) Endpoint {
		return Endpoint{name(letter), at(endpoint(v4, letter, number), 8080), inet.TCP, pod, node, ready, all, ofClient}
	}
	want := Summary{Counted: true, Counts: Counts{5, 3}, Endpoints: []Endpoint{
		row('a', 2, "a2", "y", true, Counts{1, 2}, Counts{}),
		row('b', 7, "", "", false, Counts{0, 1}, Counts{}),
		row('a', 1, "a1", "x", true, Counts{2, 0}, Counts{1, 0}),
		row('b', 1, "b1", "x", true, Counts{1, 0}, Counts{1, 0}),
		row('c', 5, "c5", "x", false, Counts{1, 0}, Counts{1, 0}),
	}}
	if diff := cmp.Diff(want, new(Watch).Sum(tally, time.Now())[v4], cmpopts.EquateComparable(netip.AddrPort{})); diff != "" {
		t.Error(diff)
	}
}

func TestStaleFlowsAreGroupedWithinBounds(t *testing.T) {
	tally := newTally()
	to := netip.MustParseAddrPort("10.0.0.1:53")
	for i := range 2 * maxPinnedGroups {
		for _, port := range []int{100 + i, 7} {
			tally.Add(&Flow{Protocol: inet.UDP, To: to, Server: netip.MustParseAddrPort(fmt.Sprint("10.0.1.1:", port))})
		}
	}
	got := tally.StaleOnly()[inet.IPv4]
	want := Pinned{name('a'), to, netip.MustParseAddrPort("10.0.1.1:7"), 2 * maxPinnedGroups}
	if got.Counted || got.StaleUDP != 4*maxPinnedGroups || len(got.Pinned) != maxPinned || got.Pinned[0] != want ||
		len(tally.pinned) > maxPinnedGroups {
		t.Errorf("got %+v, of %d groups", got, len(tally.pinned))
	}
}
