package ipvs

import (
	"context"
	"encoding/json"
	"net"
	"net/netip"
	"os"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/cloudflare/ipvs"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/cow"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kernel/ipset"
)

// These test the logic alone. The virtual machine's tests read a real IPVS.

func addrPort(s string) netip.AddrPort { return netip.MustParseAddrPort(s) }

func state() State {
	frontend := addrPort("[fd00:96::1]:80")
	return State{
		Local: []netip.Addr{frontend.Addr()},
		Servers: []VirtualServer{
			{
				Address: frontend, Protocol: inet.TCP, AffinitySeconds: 60, NotNAT: true,
				Real: []netip.AddrPort{addrPort("[fd00::1]:8080"), addrPort("[fd00::2]:8080")}, Weights: []uint32{1, 9},
			},
			{Address: frontend, Protocol: inet.UDP},
		},
		IPSets: []ruleset.IPSet{
			{Name: "nets", Index: new(uint16(7)), Type: ipset.IPPortNet, Members: []ruleset.IPSetMember{
				{Addr: frontend.Addr(), Protocol: inet.TCP, Port: 80, Second: netip.MustParsePrefix("2001:db8::/48")},
			}},
			{Name: "ports", Type: ipset.Ports, Members: []ruleset.IPSetMember{{Port: 30080}}},
		},
	}
}

func TestATableSurvivesBeingSaved(t *testing.T) {
	text, err := json.Marshal(Save(state().Table(inet.IPv6, nil)))
	var got State
	if err == nil {
		err = json.Unmarshal(text, &got)
	}
	if err != nil || !reflect.DeepEqual(got, state()) {
		t.Errorf("saved as %s, %v", text, err)
	}
}

func TestOnlyWhatChangedIsNew(t *testing.T) {
	first := state().Table(inet.IPv6, nil)
	if state().Table(inet.IPv6, first) != first {
		t.Error("the same state gave a new table")
	}
	for want, change := range map[string]func(*State){
		dataplane.IPVSServers:   func(s *State) { s.Servers[0].Weights[1] = 2 },
		dataplane.IPVSAddresses: func(s *State) { s.Local = nil },
		"ports":                 func(s *State) { s.IPSets = s.IPSets[:1] },
		"#7":                    func(s *State) { s.IPSets[0].Index = nil },
	} {
		s := state()
		change(&s)
		var changed []string
		cow.Diff(first.Sets, s.Table(inet.IPv6, first).Sets,
			func(name string, _, _ *ruleset.Set) { changed = append(changed, name) })
		if !slices.Equal(changed, []string{want}) {
			t.Errorf("%q changed, want %s", changed, want)
		}
	}
}

func TestWeightsCountOnlyWhereTheSchedulerHeedsThem(t *testing.T) {
	for _, tc := range []struct {
		scheduler     string
		weights, want []uint32
	}{
		{"wrr", []uint32{5, 0, 1}, []uint32{1, 5}},
		{"wrr", []uint32{5, 0, 5}, nil},
		{"rr", []uint32{5, 0, 1}, nil},
	} {
		var destinations []ipvs.DestinationExtended
		for i, weight := range tc.weights {
			destinations = append(destinations, ipvs.DestinationExtended{Destination: ipvs.Destination{
				Address: netip.MustParseAddr("10.0.0.1"), Port: uint16(9 - i),
				Weight: weight, FwdMethod: ipvs.Masquerade,
			}})
		}
		v := virtualServer(ipvs.Service{Scheduler: tc.scheduler}, destinations)
		if !slices.Equal(v.Weights, tc.want) ||
			!slices.Equal(v.Real, []netip.AddrPort{addrPort("10.0.0.1:7"), addrPort("10.0.0.1:9")}) {
			t.Errorf("%+v gave %+v", tc, v)
		}
	}
}

// silentKernel lists nothing, or doesn't answer at all, and yet knows any virtual server that it is asked for.
type silentKernel struct {
	hangs  bool
	closed chan struct{}
}

func (k silentKernel) Close() error { close(k.closed); return nil }

func (k silentKernel) Services() ([]ipvs.ServiceExtended, error) {
	if k.hangs {
		<-k.closed
		return nil, net.ErrClosed
	}
	return nil, os.ErrNotExist
}

func (silentKernel) Service(s ipvs.Service) (ipvs.ServiceExtended, error) {
	return ipvs.ServiceExtended{Service: s}, nil
}

func (silentKernel) Destinations(ipvs.Service) ([]ipvs.DestinationExtended, error) {
	return nil, nil
}

func readerOf(hangs bool) *serverReader {
	return &serverReader{dial: func(context.Context) (client, error) { return silentKernel{hangs, make(chan struct{})}, nil }}
}

func TestAServerThatTheListSkipsIsAskedFor(t *testing.T) {
	r := readerOf(false)
	r.listed = []ipvs.Service{{Address: netip.MustParseAddr("10.96.0.1"), Port: 80}}
	if servers, err := r.read(t.Context()); len(servers) != 1 || err != nil {
		t.Errorf("got %v, %v", servers, err)
	}
}

func TestAReadEndsAtItsDeadline(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	if _, err := readerOf(true).read(ctx); err == nil {
		t.Error("a read that got no answer worked")
	}
}
