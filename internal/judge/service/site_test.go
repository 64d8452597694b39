package service

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/node/inet"
)

// addrs makes addresses of 192.0.2.0/24 from their last bytes. It never returns nil.
func addrs(spec string) []netip.Addr {
	all := []netip.Addr{}
	for n := range strings.FieldsSeq(spec) {
		all = append(all, netip.MustParseAddr("192.0.2."+n))
	}
	return all
}

func TestWhereNodePortsAreWanted(t *testing.T) {
	subnet := &ProxyConfig{NodePortCIDRs: []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}}
	second := &ProxyConfig{NodePortCIDRs: []netip.Prefix{netip.MustParsePrefix("192.0.2.2/31")}}
	cases := []struct {
		name           string
		config         *ProxyConfig
		gates          string
		earlier        *Site
		want, unserved string
	}{
		{name: "unknown settings", gates: "2", want: "2"},
		{name: "unknown settings and an emptied set", want: "1"},
		{name: "unknown settings and another node's address", gates: "9", want: "1"},
		{name: "the default", config: &ProxyConfig{}, want: "1"},
		{name: "a bind address", config: &ProxyConfig{BindAddress: addrs("2")[0]}, gates: "2", want: "2"},
		{name: "a floating address", config: subnet, gates: "1 2", want: "1 2", unserved: "3"},
		{name: "a floating address that is served", config: subnet, gates: "1 2 3", want: "1 2 3"},
		{name: "the Node's address is always wanted", config: subnet, gates: "2 3", want: "1 2 3"},
		{
			name: "an address that was served", config: subnet, gates: "1 2",
			earlier: &Site{NodePortAddrs: addrs("1 2 3")}, want: "1 2 3",
		},
		{name: "no address served at the start", config: second, want: "2 3"},
		{name: "the first addresses arrive", config: second, earlier: &Site{}, unserved: "2 3"},
	}
	for _, c := range cases {
		facts := Facts{
			Proxy: Proxy{Version: Version{Minor: 30}, Config: c.config}, Node: &Node{Addresses: addrs("1")},
			Addresses: addrs("1 2 3"), Earlier: inet.PerFamily[*Site]{c.earlier},
		}
		s := NewSite(inet.IPv4, ModeNFTables, facts, addrs(c.gates))
		if got, want := fmt.Sprint(s.NodePortAddrs, s.Unserved),
			fmt.Sprint(addrs(c.want), addrs(c.unserved)); got != want {
			t.Errorf("%s: wanted and unserved are %s, want %s", c.name, got, want)
		}
	}
	withoutIPv6 := Facts{Node: &Node{Addresses: addrs("1")}}
	if s := NewSite(inet.IPv6, ModeNFTables, withoutIPv6, addrs("")); len(s.NodePortAddrs) > 0 {
		t.Errorf("a node without an IPv6 address has NodePorts on %v", s.NodePortAddrs)
	}
}

func TestHealthCheckCountsLocalReadyAddresses(t *testing.T) {
	s := plainService()
	s.HealthCheckNodePort = 32000
	got := Derive(s, endpoints("1:local 2:local,term 3 4:local 4:local,down"), siteOf(34, ModeIPTables)).HealthCheck
	if want := (HealthCheck{Port: 32000, LocalEndpoints: 1, AtMost: 2}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestHealthCheckAllowsEndpointsUnderAFormerPort(t *testing.T) {
	s, slices := plainService(), endpoints("1:local")
	s.HealthCheckNodePort, slices[0].Ports[0].Name = 32000, "former"
	if got, want := HealthCheckOf(s, slices), (HealthCheck{Port: 32000, AtMost: 1}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}
