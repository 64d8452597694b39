package network

import (
	"encoding/json"
	"net/netip"
	"reflect"
	"testing"

	"proxyhealth_exporter/internal/node/inet"
)

func addr(s string) netip.Addr { return netip.MustParseAddr(s) }

func stack(more ...Span) *Stack {
	return &Stack{
		Own:      []Address{{addr("192.0.2.1"), "eth0"}},
		Outside:  &Entrance{Interface: "eth0", Client: addr("192.0.2.2")},
		FromNode: append(Routes{{addr("1.0.0.0"), Route{Kind: Unicast, Interface: "eth0"}}}, more...),
	}
}

func withBlackhole() *Stack {
	return stack(Span{addr("10.96.0.0"), Route{Kind: Blackhole}},
		Span{addr("10.97.0.0"), Route{Kind: Unicast, Interface: "eth0"}})
}

func TestARouteChangeTouchesItsOwnAddressesAlone(t *testing.T) {
	s := withBlackhole()
	change := s.Since(stack())
	for a, inside := range map[string]bool{
		"0.0.0.1": false, "10.95.255.255": false, "10.96.0.0": true, "10.96.255.255": true, "10.97.0.0": false,
	} {
		touched, unusable := change.Touches(addr(a)), s.Route(Node, addr(a)).Unusable()
		if touched != inside || unusable != inside {
			t.Errorf("%s: touched %v and unusable %v, want %v", a, touched, unusable, inside)
		}
	}
	if !stack().Since(stack()).None() {
		t.Error("equal stacks differ")
	}
	s = stack()
	s.NotForwarding = []string{"eth0"}
	if !s.Since(stack()).Touches(addr("10.0.0.1")) {
		t.Error("turning forwarding off doesn't touch the addresses behind the interface")
	}
}

func TestAnotherPodsInterfaceChangesNothing(t *testing.T) {
	with := func(name string) *Stack { return &Stack{Pods: &Entrance{Interface: name, PerPod: true}} }
	if !with("cali1").Since(with("cali2")).None() || !with("cali1").Since(with("eni1")).All {
		t.Error("want a change for another plugin's interface alone")
	}
}

func TestAnUnknownHostHasNoObstacle(t *testing.T) {
	s := (*Host)(nil).Of(inet.IPv6)
	if s.IsDisabled() || !s.Forwards("eth0") || s.ForwardingOff() != "" || s.Route(Pod, addr("fd00::1")) != (Route{}) {
		t.Error("a nil stack reports something")
	}
	if !stack().Since(s).All {
		t.Error("the first reading doesn't touch everything")
	}
}

func TestAHostSurvivesJSON(t *testing.T) {
	want, got := &Host{IPv4: withBlackhole(), IPv6: &Stack{Disabled: true}, Replacement: Cilium}, &Host{}
	text, err := json.Marshal(want)
	if err == nil {
		err = json.Unmarshal(text, got)
	}
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("%s came back as %+v, %v", text, got, err)
	}
}
