package e2e

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/lab/gen"
	"proxyhealth_exporter/internal/node/inet"
)

// randomTests holds tests of a packet, each in iptables' words and in nft's, after the hooks that it suits.
// Every kind of client that one tells apart has a caller in everyFlow.
const randomTests = `
IF  -s {pods} | {ip} saddr {pods}
IF  ! -s {pods} | {ip} saddr != {pods}
FO  -d {pods} | {ip} daddr {pods}
FO  -d {peer-pods} | {ip} daddr {peer-pods}
FO  -d {server-pod} | {ip} daddr {server-pod}
IF  -s {client-pod} | {ip} saddr {client-pod}
IF  -s {private} | {ip} saddr {private}
IF  -i eth0 | iifname eth0
IF  ! -i eth0 | iifname != eth0
IF  -i {bridge} | iifname {bridge}
F   -o eth1 | oifname eth1
F   -o {bridge} | oifname {bridge}
IFO -p tcp | meta l4proto tcp
IFO -p udp | meta l4proto udp
IFO -p tcp --dport 8080 | tcp dport 8080
I   -p tcp --dport 30000:32767 | tcp dport 30000-32767
IFO -m conntrack --ctstate NEW | ct state new
IFO -m conntrack --ctstate DNAT | ct status dnat
IFO -m conntrack ! --ctstate DNAT | ct status & dnat == 0
IFO -m mark --mark 0x4000/0x4000 | meta mark & 0x4000 != 0
F   -p tcp -m conntrack --ctorigdstport 80 | meta l4proto tcp ct original proto-dst 80`

// randomNAT holds rules for iptables' nat table, without -I or -A.
const randomNAT = `
PREROUTING -d {services} -p tcp --dport 80 -s {pods} -j DNAT --to-destination {stranger}
PREROUTING -m addrtype --dst-type LOCAL -p udp --dport 30102 -j DNAT --to-destination {stranger}
PREROUTING -d {services} -i eth0 -j ACCEPT
PREROUTING -i {bridge} -j MARK --set-xmark 0x80/0x80
OUTPUT -d {services} -p udp -j RETURN
POSTROUTING -s {pods} ! -d {pods} -j MASQUERADE
POSTROUTING -o eth1 -j MASQUERADE
POSTROUTING -d {peer-pods} -j ACCEPT`

// randomFirewall returns a firewall for both families, and its text. Much of it stands behind kube-proxy's accepts.
func randomFirewall(seed uint64) (damage, string) {
	rng := rand.New(rand.NewPCG(seed, 0))
	oneOf := func(all ...string) string { return all[rng.IntN(len(all))] }
	test := func(hook string, dialect int) string {
		for {
			hooks, both, _ := strings.Cut(oneOf(strings.Split(strings.TrimSpace(randomTests), "\n")...), " ")
			if strings.Contains(hooks, hook[:1]) {
				return strings.TrimSpace(strings.Split(both, " | ")[dialect])
			}
		}
	}
	// The lab's own clients of the API server, and of kube-proxy, use loopback.
	filter := []string{"-I INPUT -i lo -m conntrack ! --ctstate DNAT -j ACCEPT", "-I OUTPUT -o lo -m conntrack ! --ctstate DNAT -j ACCEPT"}
	for _, hook := range []string{"FORWARD", "FORWARD", "INPUT", "OUTPUT"} {
		var rules []string
		for range rng.IntN(4) {
			rules = append(rules, fmt.Sprintf("%s %s %s -j %s", oneOf("-A", "-A", "-A", "-I"), hook, test(hook, 0),
				oneOf("ACCEPT", "ACCEPT", "ACCEPT", "DROP", "REJECT")))
		}
		if rng.IntN(2) == 0 {
			rules = append(rules, "-A "+hook+" "+established)
		}
		if hook != "OUTPUT" {
			rules = append(rules, oneOf("", "", "-P "+hook+" DROP", "-A "+hook+" -j REJECT"))
		}
		filter = append(rules, filter...)
	}
	var nat []string
	for range rng.IntN(3) {
		nat = append(nat, oneOf("-A ", "-I ")+oneOf(strings.Split(strings.TrimSpace(randomNAT), "\n")...))
	}
	var native string
	if rng.IntN(3) == 0 {
		native = test("FORWARD", 1) + " " + oneOf("accept", "drop") + "\n" + test("FORWARD", 1) + " drop"
	}
	return func(t *testing.T, n *node, f inet.Family) {
		inFilter(filter...)(t, n, f)
		inTable("nat", strings.ReplaceAll(strings.Join(nat, "\n"), "{stranger}", endpoint(f, stranger).String()))(t, n, f)
		if native != "" {
			forwardChain(native)(t, n, f)
		}
	}, strings.Join(append(append(filter, nat...), native), "\n")
}

// TestRandomMigrations is TestMigrations behind seeded firewalls.
func TestRandomMigrations(t *testing.T) {
	t.Parallel()
	var all []migration
	first, count := gen.Seed(t), uint64(2)
	if lab.Long() {
		count = 40
	}
	for seed := first; seed < first+count; seed++ {
		setup, text := randomFirewall(seed)
		backend := []lab.Backend{lab.IPTablesNFT, lab.IPTablesLegacy}[seed%2]
		all = append(all, migration{
			name: fmt.Sprint("seed ", seed), proxy: lab.ProxyOptions{Backend: backend}, code: -1,
			setup: func(t *testing.T, n *node, f inet.Family) {
				if setup(t, n, f); f == inet.IPv4 {
					t.Cleanup(func() {
						if t.Failed() {
							t.Log(text)
						}
					})
				}
			},
		})
	}
	runMigrations(t, all)
}
