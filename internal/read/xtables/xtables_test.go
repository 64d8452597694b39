package xtables_test

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/lab/spell"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/iptsave"
	"proxyhealth_exporter/internal/read/kernel/legacy"
	"proxyhealth_exporter/internal/read/kernel/nft"
	"proxyhealth_exporter/internal/read/xtables"
)

func TestMain(m *testing.M) { lab.Main(m) }

func run(t *testing.T, stdin, program string, args ...string) string {
	t.Helper()
	if !lab.Isolated() {
		t.Fatal("this is the machine's own namespace")
	}
	cmd := exec.CommandContext(t.Context(), lab.Tool(t, program), args...)
	cmd.Stdin = strings.NewReader(stdin)
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%v: %v: %s", cmd, err, &stderr)
	}
	return string(out)
}

type example struct{ chain, rule, want string }

// examples returns the rules of each table. A rule has a chain of its own, unless it names a built-in one.
func examples(t *testing.T) map[ruleset.TableID][]example {
	text, err := os.ReadFile("testdata/rules.txt")
	if err != nil {
		t.Fatal(err)
	}
	all := map[ruleset.TableID][]example{}
	lines := strings.Split(strings.TrimSuffix(string(text), "\n"), "\n")[1:]
	for pair := range slices.Chunk(lines, 2) {
		words := strings.SplitN(pair[0], " ", 3)
		table, chain, _ := strings.Cut(words[1], "/")
		id := ruleset.TableID{Name: table}
		if words[0] == "6" {
			id.Family = inet.IPv6
		}
		chain = cmp.Or(chain, fmt.Sprint("c", len(all[id])))
		all[id] = append(all[id], example{chain, words[2], strings.TrimSpace(pair[1])})
	}
	return all
}

// load writes a table with the real program, and returns what that then prints of it.
func load(t *testing.T, id ruleset.TableID, rules []example) *iptsave.Listing {
	program := inet.PerFamily[string]{"iptables", "ip6tables"}[id.Family]
	program += map[ruleset.Engine]string{ruleset.NFTables: "-nft", ruleset.XTables: "-legacy"}[id.Engine]
	var script strings.Builder
	for _, e := range rules {
		if strings.HasPrefix(e.chain, "c") {
			fmt.Fprintln(&script, "-N", e.chain)
		}
		fmt.Fprintln(&script, "-A", e.chain, e.rule)
	}
	run(t, "*"+id.Name+"\n"+script.String()+"COMMIT\n", program+"-restore")
	listing, err := iptsave.ParseListing(strings.Split(run(t, "", program, "-t", id.Name, "-S"), "\n"))
	if err != nil {
		t.Fatal(err)
	}
	return listing
}

// sorted words a rule without the order of its tests, which differs between the forms.
func sorted(r ruleset.Rule) []string {
	words := []string{spell.Rule(ruleset.Rule{Action: r.Action})}
	for _, t := range r.Terms {
		words = append(words, spell.Rule(ruleset.Rule{Terms: []ruleset.Term{t}}))
	}
	numbers := strings.NewReplacer("addrs", ruleset.IPSetNumber(0), "pairs", ruleset.IPSetNumber(1))
	for i := range words {
		words[i] = numbers.Replace(words[i])
	}
	slices.Sort(words)
	return words
}

func TestEveryFormOfARuleMeansTheSame(t *testing.T) {
	run(t, "create addrs hash:ip counters\ncreate pairs hash:ip,port\n", "ipset", "restore")
	nftables, done, err := nft.NewOnDemand(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	defer done()
	kernel := ruleset.FirstOf{nftables, legacy.NewOnDemand()}
	for id, rules := range examples(t) {
		for _, id.Engine = range []ruleset.Engine{ruleset.XTables, ruleset.NFTables} {
			text := load(t, id, rules).Decoder(id)
			for _, e := range rules {
				fromText, fromKernel := text(e.chain).Rules[0], kernel.Chain(id, e.chain).Rules[0]
				if got := cmp.Or(spell.Rule(fromText), "-"); got != e.want {
					t.Errorf("%s\n got %s\nwant %s", e.rule, got, e.want)
				}
				if !slices.Equal(sorted(fromKernel), sorted(fromText)) {
					t.Errorf("%s in engine %d\nkernel %s\n  text %s",
						e.rule, id.Engine, spell.Rule(fromKernel), spell.Rule(fromText))
				}
			}
		}
	}
}

func FuzzExtension(f *testing.F) {
	const names = "tcp udp sctp statistic conntrack state mark connmark recent multiport iprange addrtype set ipvs " +
		"icmp physdev pkttype owner rpfilter hashlimit connlimit quota length ttl tcpmss helper ipv6header " +
		"DNAT SNAT NETMAP MARK CONNMARK CT SET TTL"
	for name := range strings.FieldsSeq(names) {
		for revision := range uint8(4) {
			f.Add(name, revision, revision%2 == 0, slices.Repeat([]byte{0xff}, 300))
			f.Add(name, revision, revision%2 == 0, []byte{})
		}
	}
	f.Fuzz(func(t *testing.T, name string, revision uint8, is6 bool, payload []byte) {
		var b xtables.Builder
		if is6 {
			b.Family = inet.IPv6
		}
		e := xtables.Extension{Name: []byte(name), Revision: revision, Payload: payload}
		b.Match(e)
		if name == "tcp" && len(payload) < 12 && spell.Rule(b.Rule) != "Opaque{What:match tcp}" {
			t.Errorf("a payload that is cut short gave %s", spell.Rule(b.Rule))
		}
		b.Target(e, "OUTPUT")
	})
}
