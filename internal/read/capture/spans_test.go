package capture

import (
	"bytes"
	"cmp"
	"encoding/json"
	"net/netip"
	"os"
	"path/filepath"
	"testing"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/routing"
)

// calicoHost has what the stored snapshots lack.
const calicoHost = `{"network": {"ipv6": {"disabled": true}, "ipv4": {
	"own": [{"address": "192.0.2.10", "interface": "eth0"}], "interface_indexes": {"eth0": 7},
	"pods": {"interface": "cali1", "per_pod": true}, "outside": {"interface": "eth0"}, "not_forwarding": ["eth0", "lo"],
	"from_node": [{"first": "1.0.0.0", "kind": "unicast", "source": "192.0.2.10"},
		{"first": "9.0.0.0", "kind": "local"}, {"first": "10.0.0.0", "kind": "broadcast"}, {"first": "10.0.0.1"}],
	"from_pods": [{"first": "10.0.0.1", "kind": "blackhole"},
		{"first": "10.0.0.5", "kind": "unicast", "interface": "cali2", "per_pod": true},
		{"first": "10.0.0.6", "kind": "unreachable"}, {"first": "11.0.0.0"}]}}}`

// routeOf follows the rules for a packet that arrives by an interface.
func routeOf(s *routing.State, in string, to netip.Addr) (got spanRoute) {
	for _, rule := range s.Rules {
		r := s.Find(rule.Table, netip.Addr{}, to, 0)
		if r == nil || rule.In != "" && rule.In != in {
			continue
		}
		got.Kind = r.Kind
		if in == "lo" {
			got.Source = r.Source
		}
		if r.Kind == routing.Unicast && r.Hops != nil {
			link := s.Link(r.Hops[0].Link)
			got.Interface, got.PerPod = link.Name, link.PerPod
		}
		break
	}
	return got
}

func TestSpansBecomeTables(t *testing.T) {
	hosts := map[string]string{"calico": calicoHost}
	for _, path := range must(filepath.Glob("../../lab/testdata/snapshots/v1-*.tar.gz")) {
		hosts[path] = untar(must(os.ReadFile(path)))[hostFile]
	}
	checked := 0
	for name, text := range hosts {
		var (
			a   archive
			old spannedHost
		)
		must(0, cmp.Or(a.readHost(bytes.NewBufferString(text)), json.Unmarshal([]byte(text), &old)))
		for f, stack := range map[inet.Family]spannedStack{inet.IPv4: old.Network.IPv4, inet.IPv6: old.Network.IPv6} {
			if stack.Disabled {
				continue
			}
			s, m := a.host.Network.Of(f).Routing, migration{family: f}
			origins := map[string][]savedSpan{"lo": stack.FromNode, stack.Outside.Interface: stack.FromOutside}
			if pods := stack.Pods; pods != nil {
				origins[pods.Interface] = stack.FromPods
				l, saved := s.LinkNamed(pods.Interface), stack.Indexes[pods.Interface]
				if l.CallsNetfilter != pods.Bridge || l.Index != saved && (saved != 0 || l.Index < routing.FirstMadeUp) {
					t.Errorf("%s: pods arrive by %+v", name, l)
				}
			}
			for in, spans := range origins {
				for i, want := range spans {
					for _, to := range []netip.Addr{want.First, m.rangeOf(spans, i).To()} {
						switch {
						case want.Kind != "":
						case to.IsLoopback():
							want.Kind = routing.Local
						case to.IsMulticast():
							want.Kind = routing.Multicast
						case to.String() == "255.255.255.255":
							want.Kind = routing.Broadcast
						}
						want.Kind = cmp.Or(want.Kind, routing.Unicast)
						got := routeOf(s, in, to)
						if to.IsLoopback() {
							got.Source = netip.Addr{}
						}
						if got != want.spanRoute {
							t.Errorf("%s: by %s to %v the route is %+v, want %+v", name, in, to, got, want.spanRoute)
						}
						want = spans[i]
						checked++
					}
				}
			}
		}
	}
	if checked < 500 {
		t.Errorf("only %d routes were checked", checked)
	}
}

func TestLinksOfAnOlderSnapshot(t *testing.T) {
	var a archive
	must(0, a.readHost(bytes.NewBufferString(calicoHost)))
	s := a.host.Network.IPv4.Routing
	l := s.Link(7)
	if l == nil || l.Name != "eth0" || l.Forwards || !s.LinkNamed("cali1").Forwards || !s.SettingsUnknown {
		t.Errorf("got %+v", s)
	}
	for in, want := range map[string]routing.Kind{"cali2": routing.Blackhole, "eth0": routing.Unicast} {
		if got := routeOf(s, in, netip.MustParseAddr("10.0.0.1")); got.Kind != want {
			t.Errorf("by %s the route is %+v, want %s", in, got, want)
		}
	}
}
