package nftext_test

import (
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kernel/nft"
)

func TestMain(m *testing.M) { lab.Main(m) }

const capture = "../../lab/testdata/kube-proxy-1.36/"

func read(t testing.TB, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func openText(t *testing.T, n *lab.Namespace) (text *nft.Text) {
	t.Helper()
	if err := n.Do(func() (err error) { text, err = nft.NewText(t.Context()); return err }); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(text.Close)
	return text
}

// agree checks that each chain's lines are exactly those that the tool printed for it.
func agree(t *testing.T, n *lab.Namespace, table ruleset.TableID, listed map[string][]string) {
	t.Helper()
	if len(listed) == 0 {
		t.Fatalf("the tool listed no rules for %v", table)
	}
	text := openText(t, n)
	for chain, want := range listed {
		lines, err := text.Chain(t.Context(), table, chain)
		if err != nil {
			t.Fatal(err)
		}
		for _, line := range lines {
			if !slices.Contains(want, line) {
				t.Errorf("%v %s: only we print\n%s", table, chain, line)
			}
		}
		for _, line := range want {
			if !slices.Contains(slices.Collect(maps.Values(lines)), line) {
				t.Errorf("%v %s: only the tool prints\n%s", table, chain, line)
			}
		}
	}
}

func agreeWithNFT(t *testing.T, n *lab.Namespace, family, name string) {
	t.Helper()
	listed, chain := map[string][]string{}, ""
	for line := range strings.Lines(n.Run(t, "nft", "--stateless", "list", "table", family, name)) {
		line = strings.TrimSpace(line)
		switch {
		case strings.HasPrefix(line, "chain "):
			chain = strings.Fields(line)[1]
		case line == "}":
			chain = ""
		case chain != "" && !strings.HasPrefix(line, "type ") && !strings.HasPrefix(line, "comment "):
			listed[chain] = append(listed[chain], line)
		}
	}
	id := ruleset.TableID{Name: name, Dual: family == "inet"}
	if family == "ip6" {
		id.Family = inet.IPv6
	}
	agree(t, n, id, listed)
}

func agreeWithIPTables(t *testing.T, n *lab.Namespace, f inet.Family) {
	t.Helper()
	for _, table := range regexp.MustCompile(`(?ms)^\*(\w+)$(.*?)^COMMIT`).FindAllStringSubmatch(n.Run(t,
		iptables(f)+"-save"), -1) {
		listed := map[string][]string{}
		for _, rule := range regexp.MustCompile(`(?m)^-A (\S+).*`).FindAllStringSubmatch(table[2], -1) {
			listed[rule[1]] = append(listed[rule[1]], rule[0])
		}
		if table[1] != "mangle" { // where kube-proxy has only an empty chain
			agree(t, n, ruleset.TableID{Family: f, Name: table[1]}, listed)
		}
	}
}

func iptables(f inet.Family) string {
	return inet.PerFamily[string]{"iptables-nft", "ip6tables-nft"}[f]
}

func loadNFT(t testing.TB) *lab.Namespace {
	n := lab.NewNamespace(t)
	n.Run(t, "ip", "link", "add", "pod0", "type", "veth", "peer", "pod1")
	n.Pipe(t, read(t, "testdata/rules.nft")+read(t, capture+"nftables.nft"), "nft", "-f", "-")
	return n
}

func loadIPTables(t testing.TB, f inet.Family) *lab.Namespace {
	n := lab.NewNamespace(t)
	n.Run(t, "nfacct", "add", dataplane.InvalidDropObject)
	n.Run(t, "nfacct", "add", dataplane.LocalhostObject)
	n.Run(t, "ipset", "create", "FIRST", "hash:ip")
	n.Run(t, "ipset", "create", "SERVICES", "hash:ip,port,ip", "family", inet.PerFamily[string]{"inet", "inet6"}[f])
	n.Pipe(t, read(t, capture+strings.ToLower(f.String())+".iptables"), iptables(f)+"-restore")
	n.Pipe(t, read(t, "testdata/rules.iptables"), iptables(f)+"-restore", "--noflush")
	return n
}

func TestWordsOfNFT(t *testing.T) {
	n := loadNFT(t)
	for _, table := range [][2]string{
		{"ip", "shapes"}, {"ip6", "shapes"}, {"inet", "shapes"}, {"ip", dataplane.ProxyTable},
		{"ip6", dataplane.ProxyTable},
	} {
		agreeWithNFT(t, n, table[0], table[1])
	}
}

func TestWordsOfIPTables(t *testing.T) {
	for _, f := range inet.Families() {
		agreeWithIPTables(t, loadIPTables(t, f), f)
	}
}

func TestWhatIsNotDecodedIsSaid(t *testing.T) {
	n := lab.NewNamespace(t)
	n.Run(t, "iptables-nft", "-A", "INPUT", "-m", "length", "--length", "99", "-j", "DROP")
	n.Run(t, "iptables-nft", "-N", "NATIVE")
	n.Run(t, "nft", "add rule ip filter NATIVE tcp dport { 1, 2 } counter drop")
	n.Run(t, "nft", "table ip raw { chain early { type filter hook prerouting priority 0; counter drop; }; "+
		"chain unknown { ip daddr 10.0.0.1 rt classid 5 drop; }; }")
	text := openText(t, n)
	for _, c := range []struct{ table, chain, want string }{
		{"filter", "INPUT", `^-A INPUT -m length \[options, not decoded] -j DROP # handle \d+$`},
		{"raw", "unknown", `^ip daddr 10.0.0.1 \[expression rt, not decoded] \[a value.* drop # handle \d+$`},
		// Neither of these is in iptables-save.
		{"filter", "NATIVE", `^tcp dport \{ 1, 2 } counter drop$`},
		{"raw", "early", `^counter drop$`},
	} {
		lines, err := text.Chain(t.Context(), ruleset.TableID{Name: c.table}, c.chain)
		if err != nil || len(lines) != 1 {
			t.Fatalf("%s: %v, %v", c.chain, lines, err)
		}
		for _, line := range lines {
			if !regexp.MustCompile(c.want).MatchString(line) {
				t.Errorf("got %s\nwant %s", line, c.want)
			}
		}
	}
}
