package service

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/network"
	"proxyhealth_exporter/internal/node/routing"
)

// endpoints makes a slice from words such as "1 2:local,term": endpoint numbers and their traits.
func endpoints(spec string) []*Slice {
	s := &Slice{Ports: []Port{{Protocol: inet.TCP, Port: 1}}}
	for word := range strings.FieldsSeq(spec) {
		n, traits, _ := strings.Cut(word, ":")
		has := func(trait string) bool { return strings.Contains(traits, trait) }
		e := Endpoint{
			Addr: netip.MustParseAddr("10.0.0." + n), Ready: !has("term") && !has("down"), Serving: !has("down"), Terminating: has("term"),
			Local: has("local"), HasNodeHints: has("node"), ForThisNode: has("thisnode"),
		}
		if _, zone, ok := strings.Cut(traits, "zone-"); ok {
			e.Zones = Zones(zone)
		}
		s.Endpoints = append(s.Endpoints, e)
	}
	return []*Slice{s}
}

func (p Policy) describe() string {
	var choices []string
	for _, c := range p {
		var digits []byte
		for _, e := range c.Endpoints {
			digits = append(digits, '0'+e.Addr().As4()[3])
		}
		text := map[Verdicts]string{Reject: "reject", Drop: "drop"}[c.Verdict] + string(digits)
		if c.AtMost != nil {
			text += fmt.Sprint("+", len(c.AtMost)-len(c.Endpoints))
		}
		if c.IgnoresHints {
			text += "!"
		}
		choices = append(choices, text)
	}
	return strings.Join(choices, " or ")
}

func siteOf(minor int, mode Mode) Site {
	return NewSite(inet.IPv4, mode, Facts{Proxy: Proxy{Version: Version{Minor: minor}}, Node: &Node{Zone: "a"}}, nil)
}

func plainService() *Service {
	return &Service{ClusterIPs: inet.PerFamily[netip.Addr]{netip.MustParseAddr("10.96.0.1")}, Ports: []Port{{Protocol: inet.TCP, Port: 80}}}
}

func TestEndpointSelection(t *testing.T) {
	cases := []struct {
		minor      int
		mode       Mode
		local      bool
		from, want string
	}{
		{34, ModeIPTables, false, "", "reject"},
		{34, ModeIPTables, false, "1 2:term 3:down", "1"},
		{34, ModeIPTables, false, "2:term 3:down", "2"},
		{34, ModeIPTables, false, "1:zone-a 2:zone-b", "1 or 12!"},
		{34, ModeIPTables, false, "1:zone-a 2", "12"},
		{34, ModeIPTables, false, "1:zone-c 2:zone-b", "12"},
		{30, ModeIPTables, false, "1:zone-a 2:zone-b", "12"},
		{34, ModeIPTables, false, "1:node,zone-a 2:thisnode,zone-b", "2 or 12!"},
		{33, ModeIPTables, false, "1:node,zone-a 2:thisnode,zone-b", "1 or 12!"},
		{34, ModeIPTables, false, "1 2 2:down", "1+1"},
		{34, ModeIPTables, false, "1 1:down 2:term", "+1 or 2"},
		{34, ModeIPTables, true, "1:local,term 2", "1"},
		{34, ModeIPTables, true, "2:term", "drop"},
		{34, ModeIPTables, true, "2:down", "reject"},
		{34, ModeIPVS, true, "2", "reject"},
	}
	for _, c := range cases {
		s := plainService()
		s.InternalLocal = c.local
		if got := Derive(s, endpoints(c.from), siteOf(c.minor, c.mode)).Claims[0].Want.Inside.describe(); got != c.want {
			t.Errorf("%+v: got %q", c, got)
		}
	}
}

// These are the differences in versions that the lab can't run.
func TestVersionsDecideWhatIsClaimed(t *testing.T) {
	proxied := plainService()
	proxied.Ingress = []Ingress{{Addr: netip.MustParseAddr("203.0.113.1"), Proxied: true}}
	labelled := plainService()
	labelled.HeadlessLabel = true
	cases := []struct {
		service *Service
		minor   int
		want    string
	}{
		{proxied, 28, "ClusterIP LoadBalancer"},
		{proxied, 37, "ClusterIP"},
		{proxied, 0, "ClusterIP LoadBalancer?"},
		{labelled, 35, ""},
		{labelled, 36, "ClusterIP"},
		{labelled, 0, "ClusterIP?"},
	}
	for _, c := range cases {
		var got []string
		for _, claim := range Derive(c.service, endpoints("1"), siteOf(c.minor, ModeNFTables)).Claims {
			got = append(got, claim.Want.Kind.String()+map[bool]string{true: "?"}[claim.Want.Optional])
		}
		if strings.Join(got, " ") != c.want {
			t.Errorf("1.%d claims %v, want %q", c.minor, got, c.want)
		}
	}
}

func TestIPVSTakesNoBroadcastAddressAsAnEndpoint(t *testing.T) {
	broadcast := routing.Route{To: netip.MustParsePrefix("10.0.0.7/32"), Kind: routing.Broadcast}
	host := &network.Host{IPv4: &network.Stack{Routing: &routing.State{Routes: []routing.Route{broadcast}}}}
	for _, c := range []struct {
		mode       Mode
		from, want string
	}{
		{ModeIPTables, "1 7", "17"},
		{ModeIPVS, "1 7", "1"},
		{ModeIPVS, "1 8", "18"},
		{ModeIPVS, "7 2:term", "reject"},
		{ModeIPVS, "7 1 1:down", "+1 or reject"},
	} {
		site := NewSite(inet.IPv4, c.mode, Facts{Host: host}, nil)
		if got := Derive(plainService(), endpoints(c.from), site).Claims[0].Want.Inside.describe(); got != c.want {
			t.Errorf("%+v: got %q", c, got)
		}
	}
}

func TestOpenShiftMayPreferLocalDNS(t *testing.T) {
	s := plainService()
	s.Name = Name{"openshift-dns", "dns-default"}
	if got := Derive(s, endpoints("1 2:local"), siteOf(34, ModeIPTables)).Claims[0].Want.Inside.describe(); got != "12 or 2" {
		t.Errorf("got %q", got)
	}
}
