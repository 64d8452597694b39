package compare

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/iptsave"
	"proxyhealth_exporter/internal/ruleset"
	"proxyhealth_exporter/internal/service"
)

// story drives a comparison of one Service with one endpoint, a second at a time.
type story struct {
	*testing.T
	*Family
	start, now time.Time
	in         Input
	last       Summary
	samples    []time.Duration
}

func newStory(t *testing.T) *story {
	s := &story{T: t, start: time.Unix(1000, 0), now: time.Unix(1000, 0)}
	s.Family = New(inet.IPv4, nil, func(d time.Duration) { s.samples = append(s.samples, d) })
	s.in = Input{View: Listed, StaleAfter: time.Minute, Facts: service.Facts{Node: &service.Node{}}}
	s.Apply(service.Change{Service: &service.Service{
		Name: s.name(), ClusterIPs: inet.PerFamily[netip.Addr]{netip.MustParseAddr("10.96.0.1")}, Ports: []service.Port{{Protocol: inet.TCP, Port: 80}},
	}})
	return s.api(1).kernel(1).compare()
}

func (s *story) name() service.Name { return service.Name{Namespace: "shop", Name: "cart"} }

func (s *story) tick() time.Time {
	s.now = s.now.Add(time.Second)
	return s.now
}

func (s *story) api(endpoint byte) *story {
	at := s.tick()
	s.Apply(service.Change{At: at, Slice: &service.Slice{
		Name: "cart-1", Service: s.name(), Triggered: at, Ports: []service.Port{{Protocol: inet.TCP, Port: 80}},
		Endpoints: []service.Endpoint{{Addr: netip.AddrFrom4([4]byte{10, 0, 0, endpoint}), Ready: true}},
	}})
	return s
}

func (s *story) kernel(endpoint byte) *story {
	dumps, err := iptsave.ParseDumps(fmt.Sprintf(`*nat
:PREROUTING ACCEPT [0:0]
:OUTPUT ACCEPT [0:0]
:KUBE-SERVICES - [0:0]
-A PREROUTING -j KUBE-SERVICES
-A OUTPUT -j KUBE-SERVICES
-A KUBE-SERVICES -d 10.96.0.1/32 -p tcp --dport 80 -j DNAT --to-destination 10.0.0.%d:80
COMMIT`, endpoint))
	if err != nil {
		s.Fatal(err)
	}
	s.in.Tables, s.in.Changed = dumps[0].Tables, map[ruleset.Backend]time.Time{ruleset.BackendLegacy: s.tick()}
	return s
}

func (s *story) compare() *story {
	s.in.Now = s.now
	s.last = s.Compare(s.in)
	return s
}

// wrongFor checks the mismatch's age in seconds, or with -1 that there is none.
func (s *story) wrongFor(want int) *story {
	s.Helper()
	s.compare()
	got := -1
	if len(s.last.Mismatches) > 0 {
		got = int(s.now.Sub(s.last.Mismatches[0].Since).Seconds())
	}
	if got != want {
		s.Errorf("at %v the age is %d, want %d", s.now.Sub(s.start), got, want)
	}
	return s
}

// drift confirms every suspect, and checks the count.
func (s *story) drift(want uint64) {
	s.Helper()
	s.now = s.now.Add(driftGrace)
	for suspect, name := s.NextSuspect(s.now); suspect != nil; suspect, name = s.NextSuspect(s.now) {
		s.Convict(suspect, name)
	}
	if got := s.compare().last.DriftEvents; got != want {
		s.Errorf("%d drift events, want %d", got, want)
	}
}

func TestAStuckKernelAgesThroughFurtherChanges(t *testing.T) {
	s := newStory(t).wrongFor(-1).api(2).wrongFor(0).api(3).api(4).wrongFor(2)
	if m := s.last.Mismatches[0]; m.Reason != service.StaleEndpoint || m.Service != s.name() || s.last.EndpointsPending != 1 || s.last.ServicesPending != 0 {
		t.Errorf("got %+v, with %d endpoint and %d Service changes pending", m, s.last.EndpointsPending, s.last.ServicesPending)
	}
	s.kernel(4).wrongFor(-1).drift(0)
}

func TestAKernelOneStepBehindStaysYoung(t *testing.T) {
	s := newStory(t).api(2)
	for n := byte(3); n < 20; n++ {
		s.api(n).kernel(n - 1).wrongFor(1)
	}
	s.drift(0)
}

func TestAKernelRewrittenButNeverRightlyKeepsAgeing(t *testing.T) {
	newStory(t).api(2).wrongFor(0).kernel(8).wrongFor(1).kernel(9).wrongFor(2).kernel(1).wrongFor(3)
}

func TestAReturnToAnOlderStateIsNoProgress(t *testing.T) {
	newStory(t).api(2).api(3).api(4).kernel(3).wrongFor(1).kernel(2).wrongFor(2)
}

func TestDrift(t *testing.T) {
	newStory(t).kernel(9).wrongFor(0).kernel(1).wrongFor(-1).drift(1)
	newStory(t).kernel(9).compare().kernel(1).compare().kernel(9).compare().drift(2)
	// kube-proxy heard from the API first.
	newStory(t).kernel(2).wrongFor(0).api(2).wrongFor(-1).drift(0)
	// It wrote a change that had been undone meanwhile.
	newStory(t).api(2).api(1).wrongFor(-1).kernel(2).wrongFor(0).kernel(1).wrongFor(-1).drift(0)
	// The same, but all that was seen of it is a state between two commits.
	newStory(t).api(2).compare().api(1).compare().kernel(9).wrongFor(0).kernel(1).wrongFor(-1).drift(0)
	// Damage right after a change that has arrived is drift all the same.
	newStory(t).api(2).compare().kernel(2).compare().kernel(9).compare().drift(1)
	newStory(t).kernel(2).compare().api(2).compare().kernel(9).compare().drift(1)
}

func TestGenerationsAndLatency(t *testing.T) {
	s := newStory(t)
	first := s.last.Generation
	if s.kernel(1).compare(); s.last.Generation != first {
		t.Error("an identical rewrite advanced the generation")
	}
	s.api(2).compare().api(3).compare().kernel(2).compare().kernel(3).compare()
	if got := fmt.Sprint(s.samples); got != "[2s 2s]" || s.last.Generation != first+2 {
		t.Errorf("samples %s and %d generations, want two of each, and none for the first list", got, s.last.Generation-first)
	}
}

func TestWhatIsFoundAfterBlindnessMayBeOld(t *testing.T) {
	s := newStory(t).api(2)
	s.in.Blind = true
	if !s.compare().last.Mismatches[0].Inherited {
		t.Error("the mismatch passes for new")
	}
	s.in.Blind = false
	if s.api(3).kernel(2).compare().last.Mismatches[0].Inherited {
		t.Error("the mismatch is still in doubt, though the kernel has moved on")
	}
}

func TestNothingIsKeptOfADeletedService(t *testing.T) {
	s := newStory(t)
	state := s.services[s.name()]
	s.Apply(service.Change{At: s.tick(), Deleted: true, Slice: state.slices[0]})
	s.Apply(service.Change{At: s.tick(), Deleted: true, Service: state.service})
	if m := s.compare().last.Mismatches[0]; m.Reason != service.StaleService || m.Service != s.name() {
		t.Errorf("got %+v, want stale_service under the Service's name", m)
	}
	s.in.Tables = nil
	s.compare().now = s.now.Add(2 * time.Hour)
	if s.compare(); len(s.fronts)+len(s.services)+len(s.remembering)+len(s.clusterIPs)+len(s.wantedIPs) != 0 || s.last.Used {
		t.Errorf("%d frontends and %d Services are left, and used is %v", len(s.fronts), len(s.services), s.last.Used)
	}
}

func TestFlowsToAnEndpointJustRemovedAreExcused(t *testing.T) {
	dst, old, current := netip.MustParseAddrPort("10.96.0.10:53"), netip.MustParseAddrPort("10.0.0.1:53"), netip.MustParseAddrPort("10.0.0.2:53")
	removed := time.Unix(1000, 0)
	serving := func(e netip.AddrPort) []*service.Want { return []*service.Want{{Serving: []netip.AddrPort{e}}} }
	flows := Flows{dst: {{wants: serving(current)}, {wants: serving(old), until: removed}}}
	before, after := removed.Add(-time.Second), removed.Add(time.Second)
	if flows.Stale(dst, old, before) || flows.Stale(dst, current, after) || flows.Stale(old, old, after) {
		t.Error("a flow within the grace, to a current endpoint, or to no Service is stale")
	}
	if !flows.Stale(dst, old, after) || !flows.Stale(dst, dst, before) {
		t.Error("a flow past the grace, or one that bypasses DNAT, is not stale")
	}
}
