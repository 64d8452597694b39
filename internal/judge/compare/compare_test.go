package compare

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"time"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/snapshot"
	"proxyhealth_exporter/internal/read/iptsave"
)

// story drives a comparison of one Service with one endpoint, a second at a time.
type story struct {
	*testing.T
	*Comparison
	start, now time.Time
	rules      snapshot.Rules
	in         Input
	got        Summary
	samples    []time.Duration
	node       service.Node
	log        service.Log
	// more holds further rules for the nat table.
	more string
}

func cart(protocol inet.Protocol) *service.Service {
	return &service.Service{
		Name:       service.Name{Namespace: "shop", Name: "cart"},
		ClusterIPs: inet.PerFamily[netip.Addr]{netip.MustParseAddr("10.96.0.1")},
		Ports:      []service.Port{{Protocol: protocol, Port: 80}},
	}
}

func newStory(t *testing.T) *story {
	s := &story{T: t, start: time.Unix(1000, 0), now: time.Unix(1000, 0), Comparison: New(inet.IPv4, nil)}
	s.in = Input{StaleAfter: time.Minute}
	s.rules.Backends = []dataplane.Backend{dataplane.BackendLegacy}
	s.Apply(service.Change{Service: cart(inet.TCP)})
	return s.api(1).write(1).compare()
}

func (s *story) Apply(change service.Change) {
	s.log.Apply(change)
	s.CatchUp(s.log.Cluster())
}

func (s *story) name() service.Name { return service.Name{Namespace: "shop", Name: "cart"} }

func (s *story) tick() time.Time {
	s.now = s.now.Add(time.Second)
	return s.now
}

func (s *story) api(endpoint byte) *story {
	at := s.tick()
	s.Apply(service.Change{At: at, Slice: &service.Slice{
		Name: "cart-1", Service: s.name(), Triggered: at,
		Ports:     []service.Port{{Protocol: inet.TCP, Port: 80}, {Protocol: inet.UDP, Port: 80}},
		Endpoints: []service.Endpoint{{Addr: netip.AddrFrom4([4]byte{10, 0, 0, endpoint}), Ready: true}},
	}})
	return s
}

func (s *story) write(endpoint byte) *story {
	dumps, err := iptsave.ParseDumps(fmt.Sprintf(`*nat
:PREROUTING ACCEPT [0:0]
:OUTPUT ACCEPT [0:0]
:KUBE-SERVICES - [0:0]
-A PREROUTING -j KUBE-SERVICES
-A OUTPUT -j KUBE-SERVICES
-A KUBE-SERVICES -d 10.96.0.1/32 -p tcp --dport 80 -j DNAT --to-destination 10.0.0.%d:80
%s
COMMIT`, endpoint, s.more))
	if err != nil {
		s.Fatal(err)
	}
	s.rules.Tables, s.rules.Changed = dumps[0].Tables, s.tick()
	return s
}

func (s *story) compare() *story {
	s.rules.Status.AsOf = s.now
	s.Apply(service.Change{Node: new(s.node)})
	s.in.Snapshot = &snapshot.Snapshot{At: s.now, API: snapshot.API{Given: true, Synced: true, Cluster: s.log.Cluster()}}
	s.in.Rules[inet.IPv4] = []snapshot.Rules{s.rules}
	s.got = s.Compare(s.in)
	s.samples = append(s.samples, s.got.Programmed...)
	return s
}

// wrongFor checks the mismatch's age in seconds, or with -1 that there is none.
func (s *story) wrongFor(want int) *story {
	s.Helper()
	s.compare()
	got := -1
	if len(s.got.Mismatches) > 0 {
		got = int(s.got.Mismatches[0].Age(s.now).Seconds())
	}
	if got != want {
		s.Errorf("at %v the age is %d, want %d", s.now.Sub(s.start), got, want)
	}
	return s
}

// drift confirms every event, and checks the count.
func (s *story) drifted(want uint64) {
	s.Helper()
	s.now = s.now.Add(driftGrace)
	for s.compare(); s.got.UnconfirmedDrift != nil; s.compare() {
		s.in.Confirmed = &Confirmation{Service: *s.got.UnconfirmedDrift, At: s.now}
	}
	if got := s.got.DriftEvents; got != want {
		s.Errorf("%d drift events, want %d", got, want)
	}
}

func TestAStuckKernelAgesThroughFurtherChanges(t *testing.T) {
	s := newStory(t).wrongFor(-1).api(2).wrongFor(0).api(3).api(4).wrongFor(2)
	if m := s.got.Mismatches[0]; m.Reason != service.StaleEndpoint || m.Service != s.name() || s.got.EndpointsPending != 1 || s.got.ServicesPending != 0 {
		t.Errorf("got %+v, with %d endpoint and %d Service changes pending", m, s.got.EndpointsPending, s.got.ServicesPending)
	}
	s.write(4).wrongFor(-1).drifted(0)
}

func TestAKernelOneStepBehindStaysYoung(t *testing.T) {
	s := newStory(t).api(2)
	for n := byte(3); n < 20; n++ {
		s.api(n).write(n - 1).wrongFor(1)
	}
	s.drifted(0)
}

func TestAKernelRewrittenButNeverRightlyKeepsAgeing(t *testing.T) {
	newStory(t).api(2).wrongFor(0).write(8).wrongFor(1).write(9).wrongFor(2).write(1).wrongFor(3)
}

func TestAReturnToAnOlderStateIsNoProgress(t *testing.T) {
	newStory(t).api(2).api(3).api(4).write(3).wrongFor(1).write(2).wrongFor(2)
}

func TestDrift(t *testing.T) {
	newStory(t).write(9).wrongFor(0).write(1).wrongFor(-1).drifted(1)
	newStory(t).write(9).compare().write(1).compare().write(9).compare().drifted(2)
	// kube-proxy heard from the API first.
	newStory(t).write(2).wrongFor(0).api(2).wrongFor(-1).drifted(0)
	// It wrote a change that had been undone meanwhile.
	newStory(t).api(2).api(1).wrongFor(-1).write(2).wrongFor(0).write(1).wrongFor(-1).drifted(0)
	// The same, but all that was seen of it is a state between two commits.
	newStory(t).api(2).compare().api(1).compare().write(9).wrongFor(0).write(1).wrongFor(-1).drifted(0)
	// Damage right after a change that has arrived is drift all the same.
	newStory(t).api(2).compare().write(2).compare().write(9).compare().drifted(1)
	newStory(t).write(2).compare().api(2).compare().write(9).compare().drifted(1)
}

func TestGenerationsAndLatency(t *testing.T) {
	s := newStory(t)
	first := s.got.Generation
	if s.write(1).compare(); s.got.Generation != first {
		t.Error("an identical rewrite advanced the generation")
	}
	s.api(2).compare().api(3).compare().write(2).compare().write(3).compare()
	if got := fmt.Sprint(s.samples); got != "[2s 2s]" || s.got.Generation != first+2 {
		t.Errorf("samples %s and %d generations, want two of each, and none for the first list", got, s.got.Generation-first)
	}
}

func TestWhatIsFoundAfterBlindnessMayBeOld(t *testing.T) {
	s := newStory(t).api(2)
	s.in.RulesFailed = true
	if !s.compare().got.Mismatches[0].Inherited {
		t.Error("the mismatch passes for new")
	}
	s.in.RulesFailed = false
	if s.api(3).write(2).compare().got.Mismatches[0].Inherited {
		t.Error("the mismatch is still in doubt, though the kernel has moved on")
	}
}

func TestNothingIsKeptOfADeletedService(t *testing.T) {
	s := newStory(t)
	state := s.wanted.services[s.name()]
	s.Apply(service.Change{At: s.tick(), Deleted: true, Slice: state.slices[0]})
	s.Apply(service.Change{At: s.tick(), Deleted: true, Service: state.service})
	if m := s.compare().got.Mismatches[0]; m.Reason != service.StaleService || m.Service != s.name() {
		t.Errorf("got %+v, want stale_service under the Service's name", m)
	}
	s.rules.Tables = nil
	s.compare().now = s.now.Add(2 * time.Hour)
	s.compare()
	kept := len(s.frontends.all) + len(s.wanted.services) + s.wanted.history.size +
		len(s.frontends.totals.clusterIPs) + len(s.wanted.clusterIPs)
	if kept != 0 || s.got.Used {
		t.Errorf("%d frontends and %d Services are left, and used is %v", len(s.frontends.all), len(s.wanted.services), s.got.Used)
	}
}

func (s *story) wait(d time.Duration) *story {
	s.now = s.now.Add(d)
	return s.compare()
}

func TestABriefAgreementTakesOnlyItsLengthOffTheAge(t *testing.T) {
	s := newStory(t).api(2).compare().wait(49 * time.Second).api(1).wrongFor(-1).api(2).wrongFor(49).wait(12 * time.Second)
	if m := s.got.Mismatches[0]; !m.Overdue(s.now, time.Minute) {
		t.Errorf("not overdue: %+v", m)
	}
	// It stays on the list through the next agreement, until that has lasted.
	s.api(1).wrongFor(62).wait(30 * time.Second).wrongFor(62).wait(time.Second).wrongFor(-1)
}

func TestOnlyAnEndpointThatWasOneIsSaidToBeRemoved(t *testing.T) {
	for name, s := range map[string]*story{
		"edited":             newStory(t).write(9).compare(),
		"edited, then moved": newStory(t).write(9).compare().api(2).compare(),
		"moved, then edited": newStory(t).api(2).compare().write(9).compare(),
	} {
		if m := s.got.Mismatches[0]; !m.APIChanged.IsZero() {
			t.Errorf("%s: the API is said to have changed at %v", name, m.APIChanged)
		}
	}
	if s := newStory(t).api(2).compare(); !s.got.Mismatches[0].APIChanged.Equal(s.now) || !s.got.Mismatches[0].OneChange {
		t.Errorf("got %+v, want one change at %v", s.got.Mismatches[0], s.now)
	}
}

func TestHistoryIsBoundedAndForgettingIsNoAlarm(t *testing.T) {
	s := newStory(t).api(2).compare()
	large := &service.Slice{Name: "cart-2", Service: s.name(), Endpoints: make([]service.Endpoint, 50_000)}
	for n := range byte(40) {
		s.Apply(service.Change{At: s.now, Slice: large}) // it has no ports, so it is cheap to derive
		large.Name = "cart-1"
		s.Apply(service.Change{At: s.now, Slice: large})
		s.api(3 + n)
	}
	if size := s.wanted.history.size; size > maxHistorySize || len(s.wanted.history.states) > 40 {
		t.Errorf("%d states of %d bytes are remembered", len(s.wanted.history.states), size)
	}
	if m := s.write(3).compare().got.Mismatches[0]; !m.Inherited || m.Age(s.now) > 20*time.Second {
		t.Errorf("a forgotten state counts as no progress: %+v", m)
	}
}

func TestStaleUDPFlows(t *testing.T) {
	s := newStory(t)
	dst, other := netip.MustParseAddrPort("10.96.0.1:80"), netip.MustParseAddrPort("192.0.2.1:80")
	expect := func(when string, from netip.AddrPort, want bool) {
		t.Helper()
		judge := s.got.UDP.Judge(s.now, time.Minute)
		name, stale := judge(dst, from)
		if _, otherIsStale := judge(other, from); stale != want || otherIsStale || stale && name != cart(inet.UDP).Name {
			t.Errorf("%s: a flow of %q answered from %v is stale: %v", when, name, from, stale)
		}
	}
	first, second := netip.MustParseAddrPort("10.0.0.1:80"), netip.MustParseAddrPort("10.0.0.2:80")
	s.Apply(service.Change{At: s.tick(), Service: cart(inet.UDP)})
	s.wait(time.Minute).api(2).compare()
	expect("just after a change", first, false)
	expect("just after a change", second, false)
	expect("without DNAT", dst, true)
	s.wait(flowGrace)
	expect("past the grace", first, true)

	s.Apply(service.Change{At: s.tick(), Deleted: true, Service: cart(inet.UDP)})
	s.compare()
	expect("just after the deletion", second, false)
	s.wait(time.Hour)
	expect("long after the deletion", second, true)
	expect("long after the deletion", dst, false)
}

func TestAnExternalAddressOfTheNodeIsLeftToANodePort(t *testing.T) {
	s := newStory(t)
	s.node.Addresses = []netip.Addr{netip.MustParseAddr("192.0.2.10"), netip.MustParseAddr("203.0.113.10")}
	shop, tenant := cart(inet.TCP), cart(inet.TCP)
	shop.Ports[0].NodePort = 30080
	tenant.Name.Name, tenant.ClusterIPs[inet.IPv4] = "tenant", netip.MustParseAddr("10.96.0.2")
	tenant.Ports[0].Port, tenant.ExternalIPs = 30080, s.node.Addresses[1:]
	s.Apply(service.Change{At: s.tick(), Service: shop})
	s.Apply(service.Change{At: s.tick(), Service: tenant})
	wrong := func() bool {
		return slices.ContainsFunc(s.compare().got.Mismatches, func(m *Mismatch) bool { return m.Frontend.Addr == tenant.ExternalIPs[0] })
	}
	if !wrong() {
		t.Error("with no rule at all, the external IP is not wrong")
	}
	s.more = "-A KUBE-SERVICES -m addrtype --dst-type LOCAL -p tcp --dport 30080 -j DNAT --to-destination 10.0.0.1:80"
	if s.write(1); wrong() {
		t.Error("the external IP has no endpoints, and is wrong for being served as a NodePort")
	}
	if s.Apply(service.Change{At: s.tick(), Deleted: true, Service: tenant}); wrong() {
		t.Error("the external IP is deleted, and is wrong for being served as a NodePort")
	}
}
