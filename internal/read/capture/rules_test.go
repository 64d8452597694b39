package capture

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/node/snapshot"
)

func TestMain(m *testing.M) { lab.Main(m) }

func testdata(name string) string { return string(must(os.ReadFile("../../lab/testdata/" + name))) }

func replace(text, pattern, with string) string {
	edited := regexp.MustCompile(pattern).ReplaceAllString(text, with)
	if edited == text {
		panic("nothing matches " + pattern)
	}
	return edited
}

func load(t *testing.T, rules string, objects ...string) (*snapshot.Snapshot, error) {
	files := Files{Rules: []string{save(t, rules)}}
	for _, text := range objects {
		files.Objects = append(files.Objects, save(t, text))
	}
	return Load(t.Context(), files)
}

// printed returns what a script prints in a network namespace of its own.
func printed(t *testing.T, input, script string) string {
	t.Helper()
	var out []byte
	if err := inNewNamespace(func() (err error) {
		cmd := exec.CommandContext(t.Context(), "sh", "-ec", script)
		cmd.Stdin = strings.NewReader(input)
		out, err = cmd.CombinedOutput()
		return err
	}); err != nil {
		t.Fatalf("%s: %v\n%s", script, err, out)
	}
	return string(out)
}

func TestWhatTheToolsPrintIsReadOrNamed(t *testing.T) {
	const partialTable = `only part of kube-proxy's table.*"nft list ruleset"`
	nftRules := replace(testdata("pasted/terse.nft"), `(\t\tcomment "Active ClusterIPs"\n)`, "$1\t\telements = { 10.96.0.1 }\n")
	for args, want := range map[string]string{
		"list ruleset": "", "-a list ruleset": "", "-s -nn list ruleset": "", "list table ip kube-proxy": "",
		"--debug=netlink list ruleset":       "",
		"list tables":                        `"nft list tables"`,
		"list chains":                        partialTable,
		"list sets":                          partialTable,
		"list maps":                          partialTable,
		"list chain ip kube-proxy services":  partialTable,
		"list map ip kube-proxy service-ips": partialTable,
		"-j list ruleset":                    "nft's JSON.*without -j",
		"list ruleset | grep -A3 'chain s'":  "start of the dump is missing",
		"list ruleset | head -40":            `truncated; give the output of "nft list ruleset"`,
		"list ruleset ip6":                   "it is empty",
	} {
		s, err := load(t, printed(t, nftRules, "nft -f -; nft "+args))
		if want == "" && (err != nil || !s.Saved.Given[inet.IPv4] || s.Saved.Partial[inet.IPv4] != "") ||
			!regexp.MustCompile(want).MatchString(fmt.Sprint(err)) {
			t.Errorf("nft %s: got %v, want %q", args, err, want)
		}
	}

	iptables := replace(testdata("pasted/good.iptables"), `-m nfacct --nfacct-name +\S+`, "")
	for command, want := range map[string]string{
		"iptables-nft-save": "", "iptables-nft-save -c": "", "iptables-nft-save -t nat": "",
		"iptables-nft-save -t filter":                          "no nat table.*without -t",
		"iptables-nft-save | grep KUBE":                        "filtered; give",
		"iptables-nft-save -c | grep KUBE-SEP":                 "filtered; give",
		"iptables-nft-save | grep -v '^:[FIOP]'":               `not declared; give`,
		"iptables-nft-save | grep -v ' \\?[FIOP][A-Z]*[DTG] '": "input for iptables-restore",
		"iptables-nft -S":                                      `"iptables -S".*"iptables-save`,
		"iptables-nft -t nat -S KUBE-SERVICES":                 `"iptables -S"`,
		"iptables-nft -nL":                                     `"iptables -L".*"iptables-save`,
		"iptables-nft -t nat -nvL --line-numbers":              `"iptables -L"`,
		"iptables-nft -t nat -nL | grep KUBE-SVC-":             `"iptables -L"`,
		"nft list ruleset":                                     `iptables-nft rules.*"iptables-save`,
	} {
		_, err := load(t, printed(t, iptables, "iptables-nft-restore; "+command))
		if (want == "") != (err == nil) || !regexp.MustCompile(want).MatchString(fmt.Sprint(err)) {
			t.Errorf("%s: got %v, want %q", command, err, want)
		}
	}

	for text, want := range map[string]string{
		"-A -t 10.96.0.1:443 -s rr\n-a -t 10.96.0.1:443 -r 192.0.2.10:6443 -m -w 1\n":                   "ipvsadm.*snapshot",
		"create KUBE-CLUSTER-IP hash:ip,port family inet\n":                                             "ipset.*snapshot",
		"# Warning: ip6tables-legacy tables present, use ip6tables-legacy-save\n":                       `"ip6tables-legacy-save"`,
		"iptables-save v1.8.9 (nf_tables): Could not fetch rule set generation id: Permission denied\n": "as root",
		"sh: 1: nft: not found\n":       "install it",
		testdata("pasted/objects.json"): "--objects",
	} {
		if _, err := load(t, text); !regexp.MustCompile(`:1: .*` + want).MatchString(fmt.Sprint(err)) {
			t.Errorf("%.50q: got %v, want %q", text, err, want)
		}
	}
}

func TestLinesThatWereCutOutAreNamed(t *testing.T) {
	nft, iptables := testdata("kube-proxy-1.36/nftables.nft"), testdata("pasted/good.iptables")
	for _, mark := range []string{"...", "\t\t…", "[...]", "# ...", "... (200 more lines)", "<snip>", "[412 lines omitted]"} {
		for _, text := range []string{
			strings.Replace(nft, "\tchain services {", mark+"\n\tchain services {", 1),
			strings.Replace(iptables, "-A KUBE-SERVICES", mark+"\n-A KUBE-SERVICES", 1),
		} {
			before, _, _ := strings.Cut(text, mark+"\n")
			want := fmt.Sprintf(":%d: lines were cut out here", strings.Count(before, "\n")+1)
			if _, err := load(t, text); !strings.Contains(fmt.Sprint(err), want) {
				t.Errorf("%q: got %v, want %s", mark, err, want)
			}
		}
	}
	if _, err := load(t, strings.Replace(nft, "elements = { ", "elements = { ..., ", 1)); !strings.Contains(fmt.Sprint(err), "cut out") {
		t.Errorf("elements that were cut out give %v", err)
	}
	if _, err := load(t, "...\n"+strings.Replace(iptables, "kubernetes service portals", "and so ... on", 1)+"...\n"); err != nil {
		t.Errorf("dots outside the tables, and in a comment, give %v", err)
	}
}

func TestOnlyAViewThatShowsItIsPartial(t *testing.T) {
	good, empty, nft := testdata("pasted/good.iptables"), testdata("pasted/wrong-backend.iptables"), testdata("kube-proxy-1.36/nftables.nft")
	ipvs := testdata("pasted/ipvs-node.iptables")
	for name, c := range map[string]struct{ rules, want string }{
		"IPVS":                          {ipvs, "IPVS mode"},
		"IPVS after iptables mode":      {replace(ipvs, `\*nat\n`, "$0:KUBE-SVC-NPX46M4PTMTKRN6Y - [0:0]\n"), "IPVS mode"},
		"iptables mode after IPVS":      {replace(good, `\*nat\n`, "$0:KUBE-NODE-PORT - [0:0]\n"), ""},
		"nftables mode after IPVS":      {ipvs + nft, ""},
		"the wrong variant":             {empty, "iptables-legacy-save"},
		"both variants":                 {empty + replace(good, `-nft-save v1.8.9 \(nf_tables\)`, "-save v1.8.9"), ""},
		"empty tables, with no warning": {replace(empty, `# Warning.*`, ""), ""},
		"terse":                         {testdata("pasted/terse.nft"), "nft -t"},
		"one family's sets emptied":     {testdata("pasted/terse.nft") + replace(nft, `(?s)^.*\ntable ip6 `, "table ip6 "), ""},
	} {
		s, err := load(t, c.rules)
		if err != nil {
			t.Fatalf("%s: %v", name, err)
		}
		if got := s.Saved.Partial[inet.IPv4]; !s.Saved.Given[inet.IPv4] || (got == "") != (c.want == "") || !strings.Contains(got, c.want) {
			t.Errorf("%s: got %+v, want %q", name, s.Saved, c.want)
		}
	}
}

func TestTheVariantIsKnownOnlyFromAHeaderThatTellsIt(t *testing.T) {
	for header, known := range map[string]bool{
		"iptables-save v1.8.9 (nf_tables)": true, "iptables-save v1.8.9": true, "iptables-save v1.6.1": true,
		"iptables-legacy-save v1.8.7": true, "iptables-save v1.8.7": false, "iptables-save v1.8.4": false,
	} {
		s := must(load(t, replace(testdata("pasted/good.iptables"), `iptables-nft-save v1.8.9 \(nf_tables\)`, header)))
		if s.Saved.IPTablesVariantUnknown == known {
			t.Errorf("%s: the variant is known: %v, want %v", header, !known, known)
		}
	}
}

func TestPartialObjects(t *testing.T) {
	rules, all := testdata("pasted/good.iptables"), testdata("pasted/objects.json")
	const dns = `{"apiVersion":"v1","kind":"Service","metadata":{"name":"kube-dns","namespace":"kube-system"},` +
		`"spec":{"clusterIP":"10.96.0.10","selector":{"a":"b"},"ports":[{"port":53}]}}`
	for name, c := range map[string]struct {
		rules   string
		objects []string
		want    string
	}{
		"whole":                   {rules, []string{all}, ""},
		"twice":                   {rules, []string{all, all}, ""},
		"one Service":             {rules, []string{testdata("pasted/objects-one-service.json")}, "lacks the Service default/kubernetes"},
		"one namespace":           {replace(rules, "default/web", "kube-system/web"), []string{all}, "only the namespace default"},
		"slices of one namespace": {rules, []string{all, dns}, "EndpointSlices of only"},
	} {
		s := must(load(t, c.rules, c.objects...))
		if s.Saved.PartialObjects != (c.want != "") || !strings.Contains(strings.Join(s.Saved.Notes, "\n"), c.want) {
			t.Errorf("%s: got %+v, want %q", name, s.Saved, c.want)
		}
		if name != "one Service" && len(listed(s)) != 4 {
			t.Errorf("%s: got %d objects, want 4", name, len(listed(s)))
		}
	}
}

func TestEveryTableIsKept(t *testing.T) {
	s := must(load(t, "*raw\n:PREROUTING ACCEPT [0:0]\n-A PREROUTING -j DROP\nCOMMIT\n"+testdata("kube-proxy-1.36/ipv4.iptables")))
	for _, name := range []string{"raw", "mangle", "filter", "nat"} {
		if !slices.ContainsFunc(s.Tables(inet.IPv4), func(t *ruleset.Table) bool { return t.ID.Name == name }) {
			t.Errorf("table %s is missing", name)
		}
	}
}
