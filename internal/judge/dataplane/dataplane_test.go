package dataplane_test

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/iptsave"
)

func parse(t *testing.T, text string) []*ruleset.Table {
	t.Helper()
	dumps, err := iptsave.ParseDumps(text)
	if err != nil {
		t.Fatal(err)
	}
	return dumps[0].Tables
}

// installed returns the iptables-nft rules that a real kube-proxy wrote, after some replacements.
func installed(t *testing.T, file string, oldNew ...string) dataplane.Installation {
	t.Helper()
	text, err := os.ReadFile("../../lab/testdata/pasted/" + file)
	if err != nil {
		t.Fatal(err)
	}
	return dataplane.Find(dataplane.BackendIPTNFT, inet.IPv4, parse(t, strings.NewReplacer(oldNew...).Replace(string(text))))
}

func TestRoleOf(t *testing.T) {
	nat, own := dataplane.BackendLegacy.Tables(inet.IPv4)[0], dataplane.BackendNFTables.Tables(inet.IPv6)[0]
	mangle, dual := ruleset.TableID{Engine: ruleset.XTables, Name: "mangle"}, own
	dual.Dual = true
	for _, tc := range []struct {
		table ruleset.TableID
		chain string
		want  dataplane.Role
	}{
		{nat, "KUBE-SERVICES", dataplane.Fixed},
		{nat, "KUBE-SEP-A5VCZYUYI6CCYELE", dataplane.PerService},
		{nat, "KUBE-NODE-PORT", dataplane.ForIPVS},
		{nat, "KUBE-ROUTER-FORWARD", dataplane.Foreign},
		{nat, "KUBE-POD-FW-A5VCZYUYI6CCYELE", dataplane.Foreign},
		{nat, "PREROUTING", dataplane.Foreign},
		{mangle, "KUBE-SERVICES", dataplane.Foreign},
		{own, "services", dataplane.Fixed},
		{own, "service-ULMVA6XW-shop/cart/tcp/https", dataplane.PerService},
		{dual, "services", dataplane.Foreign},
	} {
		if got := dataplane.RoleOf(tc.table, tc.chain); got != tc.want {
			t.Errorf("%s of %v has the role %d, want %d", tc.chain, tc.table, got, tc.want)
		}
	}
}

func TestIPVSModesChainsAreNoIPTablesMode(t *testing.T) {
	if in := installed(t, "ipvs-node.iptables"); !in.ServesIPVS() || in.Present() {
		t.Errorf("in IPVS mode: serves IPVS %v, present %v", in.ServesIPVS(), in.Present())
	}
	if in := installed(t, "good.iptables", "*nat\n", "*nat\n:KUBE-NODE-PORT - [0:0]\n"); in.ServesIPVS() || !in.Present() {
		t.Errorf("in iptables mode after IPVS mode: serves IPVS %v, present %v", in.ServesIPVS(), in.Present())
	}
}

func TestWhichBackendIsInUse(t *testing.T) {
	const nft, legacy = dataplane.BackendIPTNFT, dataplane.BackendLegacy
	for name, tc := range map[string]struct {
		mode service.Mode
		// These count right frontends, and are negative for a backend without rules.
		nftables, iptablesNFT, iptablesLegacy int
		current, want                         dataplane.Backend
	}{
		"kube-proxy's word, though leftovers do better": {service.ModeNFTables, 0, 9, -1, nft, dataplane.BackendNFTables},
		"its word, until that backend has rules":        {service.ModeNFTables, -1, 9, -1, nft, nft},
		"the better of the two iptables":                {service.ModeIPTables, 9, 3, 5, nft, legacy},
		"the current one of two equals":                 {service.ModeIPTables, -1, 5, 5, legacy, legacy},
		"the best, where kube-proxy doesn't answer":     {"", 9, 3, 5, nft, dataplane.BackendNFTables},
	} {
		var candidates []dataplane.Candidate
		for i, right := range []int{tc.nftables, tc.iptablesNFT, tc.iptablesLegacy} {
			c := dataplane.Candidate{Right: max(right, 0)}
			if right >= 0 {
				c.Installation = installed(t, "good.iptables")
			}
			c.Backend = dataplane.Backends()[i]
			candidates = append(candidates, c)
		}
		if got := dataplane.InUse(candidates, tc.mode, tc.current); got != tc.want {
			t.Errorf("%s: got %s, want %s", name, got, tc.want)
		}
	}
}

func TestSettingsThatShowInTheRules(t *testing.T) {
	const notPods = "! -s 10.244.0.0/14 "
	if got := installed(t, "good.iptables").Settings(); fmt.Sprint(got.ClusterCIDRs, got.NodePortCIDRs, got.MasqueradeAll) != "[10.244.0.0/14] [] false" {
		t.Errorf("by default: %+v", got)
	}
	if got := installed(t, "good.iptables", notPods, "").Settings(); !got.MasqueradeAll {
		t.Errorf("with masqueradeAll: %+v", got)
	}
	if got := installed(t, "good.iptables", notPods, "! -i cali+ ").Settings(); got.DetectLocal != service.DetectInterfacePrefix || got.PodInterface != "cali" {
		t.Errorf("with an interface prefix: %+v", got)
	}
	gates := installed(t, "good.iptables", "-m addrtype --dst-type LOCAL", "-d 192.0.2.10/32").NodePortGates()
	if !slices.Equal(gates, []netip.Addr{netip.MustParseAddr("192.0.2.10")}) {
		t.Errorf("NodePorts are restricted to %v", gates)
	}
}

func TestRulesForSinglePodsAreNotFollowed(t *testing.T) {
	followed := func(rules ...string) (n int) {
		table := parse(t, "*filter\n:FORWARD ACCEPT [0:0]\n:next - [0:0]\n-A FORWARD "+strings.Join(rules, "\n-A FORWARD ")+"\nCOMMIT\n")[0]
		for range dataplane.Followed(table.ID, table.Chains.Get("FORWARD")) {
			n++
		}
		return n
	}
	for rule, want := range map[string]int{
		"-j next": 1, "-i eth0 -j next": 1, "-s 10.244.0.0/16 -j next": 1, "! -i cali+ -j next": 1,
		"-i cali+ -j next": 0, "-s 10.244.0.5/32 -j next": 0, "-m set --match-set pods src -j next": 0,
	} {
		if got := followed(rule); got != want {
			t.Errorf("%s: %d rules are followed, want %d", rule, got, want)
		}
	}
	if zones, pods := followed(slices.Repeat([]string{"-i eth0 -j next"}, 16)...), followed(slices.Repeat([]string{"-i veth1 -j next"}, 17)...); zones != 16 || pods != 0 {
		t.Errorf("followed %d of 16 zones, and %d of 17 pods", zones, pods)
	}
}

func TestNamesLabelAFrontend(t *testing.T) {
	table, addr := &ruleset.Table{}, netip.MustParseAddr("10.96.0.7")
	cart := service.Name{Namespace: "my-shop", Name: "cart"}
	for want, got := range map[service.Owner]service.Owner{
		{Service: cart, PortName: "https"}:                           dataplane.OwnerOf(table, "services", ruleset.Goto("service-ULMVA6XW-my-shop/cart/tcp/https"), "", addr),
		{Service: cart, Kind: service.ExternalIP}:                    dataplane.OwnerOf(table, "services", ruleset.Goto("external-ULMVA6XW-my-shop/cart/tcp/"), "", addr),
		{Service: cart, PortName: "web", Kind: service.LoadBalancer}: dataplane.OwnerOf(table, "KUBE-SERVICES", ruleset.Jump("KUBE-FW-X"), "my-shop/cart:web loadbalancer IP", addr),
		{}: dataplane.OwnerOf(table, "KUBE-SERVICES", ruleset.Drop, "edited by hand", addr),
	} {
		if got != want {
			t.Errorf("got %+v, want %+v", got, want)
		}
	}
	chain, ok := dataplane.ParseNFTChain("endpoint-5OJB2KTY-my-shop/cart/tcp/https__fd00..9/8443")
	if !ok || chain.Service != "my-shop/cart" || chain.Endpoint.String() != "[fd00::9]:8443" {
		t.Errorf("got %+v", chain)
	}
}
