package nft

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/iptsave"
	"proxyhealth_exporter/internal/read/kernel/nfnl"
)

func TestNativeRules(t *testing.T) {
	cases := []struct{ family, rule, want string }{
		{"ip", "ip daddr 10.96.0.0/16 drop", "AddrIn{10.96.0.0/16 0 false}; Verdict 2"},
		{"ip", "ip saddr != 10.244.0.0/14 reject", "AddrIn{10.244.0.0/14 1 true}; Verdict 3"},
		{"ip6", "ip6 daddr fd00::/56 return", "AddrIn{fd00::/56 0 false}; Verdict 4"},
		{"ip", "ip daddr != 10.0.0.1-10.0.0.9 accept", "AddrBetween{10.0.0.1 10.0.0.9 0 true}; Verdict 1"},
		{"ip", "udp dport 53 dnat to 10.0.0.1:5353", "ProtocolIs{UDP false}; PortIn{53 53 false}; DNAT 10.0.0.1:5353"},
		{"ip6", "meta l4proto tcp dnat to [fd00::1]:80", "ProtocolIs{TCP false}; DNAT [fd00::1]:80"},
		{"inet", "ip6 daddr fd00::1 drop", "FamilyIs{IPv6 false}; AddrIn{fd00::1/128 0 false}; Verdict 2"},
		{"inet", "dnat ip to 10.0.0.1", "FamilyIs{IPv4 false}; DNAT 10.0.0.1:0"},
		{"ip", "ct state new drop", "StateIn{true false false false false false false}; Verdict 2"},
		{"ip", "ct state invalid drop", "StateIn{false false true false false false false}; Verdict 2"},
		{"ip", "ct state established,related accept", "StateIn{false true false false false false false}; Verdict 1"},
		{"ip", "ct status dnat accept", "StateIn{false false false false true false false}; Verdict 1"},
		{"ip", "oif 7 accept", "OnInterface{ 7 false true false}; Verdict 1"},
		{"ip", "iif != lo accept", "OnInterface{lo 0 false false true}; Verdict 1"},
		{"ip", `oifname "eth0" accept`, "OnInterface{eth0 0 false true false}; Verdict 1"},
		{"ip", "dnat to 10.0.0.1-10.0.0.3", "DNATRange {10.0.0.1:0 10.0.0.3:0}"},
		{"ip", "fib saddr type local meta mark set meta mark | 0x4000", "AddrLocal{1 false}; SetMark{4294950911 16384}; <nil> <nil>"},
		{"ip", `iifname "veth*" accept`, "OnInterface{veth 0 true false false}; Verdict 1"},
		{"ip", "meta l4proto tcp dnat ip to numgen random mod 1 map { 0 : 10.0.0.1 . 80 }",
			"ProtocolIs{TCP false}; Pick 1 false 0s [00000000 DNAT 10.0.0.1:80]"},
		{"ip", "numgen random mod 9 vmap { 0-7 : drop }", "Pick 9 true 0s [00000000 Verdict 2 0000000821 <nil> <nil>]"},
		// What the library drops or chokes on must not read as a rule that always matches.
		{"ip", "ip daddr 10.0.0.1 rt classid 5 drop", "AddrIn{10.0.0.1/32 0 false}; Opaque{expression rt}; Verdict 2"},
		{"ip", "ip daddr set 10.0.0.1", "Opaque {a packet rewrite}"},
	}
	for _, c := range cases {
		load(t, fmt.Sprintf("flush ruleset; table %s t { chain c { type nat hook prerouting priority 0; %s; }; }", c.family, c.rule))
		tables, err := readTables(t.Context())
		if err != nil {
			t.Fatal(err)
		}
		if got := describeRule(tables[0].Chains.Get("c").Rules[0]); got != c.want {
			t.Errorf("%s\n got %s\nwant %s", c.rule, got, c.want)
		}
	}
}

const foreignNAT = `-A PREROUTING -p tcp -m multiport --dports 80,8000:9000 -j REDIRECT --to-ports 15001
-A PREROUTING -p udp -m udp ! --dport 1:1023 -m mark ! --mark 0x1/0xf -j RETURN
-A PREROUTING -m iprange --dst-range %[1]s-%[2]s -j DNAT --to-destination %[2]s
-A PREROUTING -i docker0 -m addrtype ! --dst-type LOCAL -j ACCEPT
-A PREROUTING -m statistic --mode nth --every 2 --packet 0 -j LOG
-A PREROUTING -p tcp -j DNAT --to-destination %[3]s
-A PREROUTING -m physdev ! --physdev-is-in -m addrtype --dst-type MULTICAST -j CONNMARK --restore-mark
-A POSTROUTING ! -o cali+ -m conntrack --ctstate ESTABLISHED,SNAT -j MASQUERADE
-A POSTROUTING -m state --state NEW -j ACCEPT
-A OUTPUT -m owner --uid-owner 7 -j RETURN
COMMIT
`

// loadCapture loads a family's iptables capture, with other programs' rules added, and returns its text.
func loadCapture(t testing.TB, f inet.Family) string {
	text, err := os.ReadFile("../../../lab/testdata/kube-proxy-1.36/" + strings.ToLower(f.String()) + ".iptables")
	if err != nil {
		t.Fatal(err)
	}
	for _, object := range []string{dataplane.InvalidDropObject, dataplane.LocalhostObject} {
		_, _ = try(t, "", "nfacct", "add", object) // it may exist
	}
	program, extra := "iptables-nft", fmt.Sprintf(foreignNAT, "10.0.0.1", "10.0.0.9", "10.0.0.1-10.0.0.9:80-90")
	if f == inet.IPv6 {
		program, extra = "ip6tables-nft", fmt.Sprintf(foreignNAT, "fd00::1", "fd00::9", "[fd00::1-fd00::9]:80-90")
	}
	must(t, string(text[:strings.LastIndex(string(text), "COMMIT")])+extra, program+"-restore")
	return must(t, "", program+"-save")
}

// Text and the kernel's form are read apart, so each checks the other.
func TestNetlinkAndTextAgree(t *testing.T) {
	for _, f := range inet.Families() {
		load(t, "flush ruleset")
		dumps, err := iptsave.ParseDumps(loadCapture(t, f))
		if err != nil {
			t.Fatal(err)
		}
		tables, err := readTables(t.Context())
		if err != nil {
			t.Fatal(err)
		}
		compared := 0
		for _, table := range tables {
			for _, text := range dumps[0].Tables {
				for name, c := range text.Chains.All() {
					for i := 0; i < len(c.Rules) && text.ID == table.ID; i++ {
						want, got := c.Rules[i], table.Chains.Get(name).Rules[i]
						if compared++; unordered(got) != unordered(want) {
							t.Errorf("%v %s rule %d:\nnetlink %s\n   text %s", f, name, i+1, describeRule(got), describeRule(want))
						}
					}
				}
			}
		}
		if compared < 400 {
			t.Errorf("%v: compared only %d rules", f, compared)
		}
	}
}

func FuzzEvents(f *testing.F) {
	loadNative(f)
	loadCapture(f, inet.IPv4)
	must(f, "", "nft", "-f", "../../../lab/testdata/kube-proxy-1.36/nftables.nft")
	conn, err := nfnl.Dial(f.Context())
	if err != nil {
		f.Fatal(err)
	}
	defer conn.Close()
	// One real message of each length covers the kinds of rule.
	seen := map[[2]int]bool{}
	seed := func(m nfnl.Message) error {
		if key := [2]int{int(m.Type), len(m.Attrs)}; !seen[key] {
			seen[key] = true
			f.Add(m.Type, m.Family, []byte(slices.Clone(m.Attrs)))
			f.Add(m.Type, m.Family, []byte(slices.Clone(m.Attrs[:len(m.Attrs)*2/3])))
		}
		return nil
	}
	elements := nfnl.Attrs{}.AppendString(attrTable, dataplane.ProxyTable).AppendString(unix.NFTA_SET_ELEM_LIST_SET, "firewall-ips")
	for _, r := range []nfnl.Request{
		request(unix.NFT_MSG_GETRULE, 0, nil), request(unix.NFT_MSG_GETCHAIN, 0, nil),
		request(unix.NFT_MSG_GETSET, 0, nil), request(unix.NFT_MSG_GETSETELEM, unix.NFPROTO_IPV4, elements),
	} {
		if err := conn.Dump(r, seed); err != nil {
			f.Fatal(err)
		}
	}

	f.Fuzz(func(t *testing.T, typ, family uint8, attrs []byte) {
		// The message's table and chain are made to exist, so that it is always decoded.
		s := state{tables: map[ruleset.TableID]*table{}, tally: &tally{}}
		m := nfnl.Message{Type: unix.NFT_MSG_NEWTABLE, Flags: netlink.Append, Family: family, Attrs: attrs}
		s.putTable(m)
		if table := s.table(m); table != nil {
			rule := splitRule(attrs)
			table.setChain(&ruleset.Chain{Name: string(rule.chain)})
			for _, keyLen := range []int{4, 12, 24} {
				set := &ruleset.Set{KeyLen: keyLen}
				decoded := table.decoder.decode(table.id, rule, 0, func(string) (*ruleset.Set, bool) { return set, keyLen == 4 })
				if !rule.exprs.Valid() && decoded.Action == nil {
					t.Error("a truncated rule was taken to do nothing")
				}
			}
			table.putSet(string(m.Attrs.Find(unix.NFTA_SET_ELEM_LIST_SET).Text()), ruleset.Set{}, false, true)
		}
		m.Type = typ
		_ = s.event(m) // a gap in generations is a fair answer
		s.seal()
		s.freeze()
	})
}

// unordered describes a rule without the order of its tests, which iptables-save changes.
func unordered(r ruleset.Rule) string {
	parts := strings.Split(describeRule(r), "; ")
	slices.Sort(parts)
	return strings.Join(parts, "; ")
}
