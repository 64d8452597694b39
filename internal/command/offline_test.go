package command

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"proxyhealth_exporter/config"
	"proxyhealth_exporter/internal/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

const captures = "../lab/testdata/kube-proxy-1.36/"

func captured(t *testing.T, name string) string {
	text, err := os.ReadFile(captures + name)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func save(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "dump")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

// check returns the exit code, and the output or the error.
func check(t *testing.T, args ...string) (int, string) {
	var out bytes.Buffer
	c, err := config.Parse(append([]string{"check"}, args...), &out)
	if err != nil {
		t.Fatal(err)
	}
	code, err := Run(t.Context(), c, &out)
	if err != nil {
		if out.Len() > 0 {
			t.Errorf("both an error and a verdict: %v\n%s", err, &out)
		}
		return code, err.Error()
	}
	return code, out.String()
}

func expect(t *testing.T, name, rules string, withObjects bool, code int, phrases ...string) {
	t.Helper()
	args := []string{"--rules", save(t, rules)}
	if withObjects {
		args = append(args, "--objects", captures+"objects.json")
	}
	gotCode, got := check(t, args...)
	for _, phrase := range phrases {
		if gotCode != code || !regexp.MustCompile(phrase).MatchString(got) {
			t.Errorf("%s: exit %d, want %d with %q:\n%.1500s", name, gotCode, code, phrase, got)
		}
	}
}

func edit(t *testing.T, text, pattern, replacement string) string {
	t.Helper()
	edited := regexp.MustCompile(pattern).ReplaceAllString(text, replacement)
	if edited == text {
		t.Fatalf("nothing matches %s", pattern)
	}
	return edited
}

func TestCapturesAreHealthyHoweverSaved(t *testing.T) {
	for name, clean := range map[string]string{
		"iptables": captured(t, "ipv6.iptables") + captured(t, "ipv4.iptables"),
		"nftables": captured(t, "nftables.nft"),
	} {
		utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(strings.ReplaceAll(clean, "\n", "\r\n"))
		if err != nil {
			t.Fatal(err)
		}
		for how, text := range map[string]string{
			"clean": clean, "PowerShell": utf16, "BOM": "\ufeff" + clean, "no last newline": strings.TrimSpace(clean),
			"terminal":   "root@node-a:~# dump\n# Warning: iptables-legacy tables present\nDefaulted container \"x\"\n" + clean + "root@node-a:~# ",
			"counters":   strings.ReplaceAll(clean, "\n-A ", "\n[12:720] -A "),
			"no headers": regexp.MustCompile(`(?m)^#.*\n`).ReplaceAllString(clean, ""),
		} {
			expect(t, name+", "+how, text, true, InSync,
				`IPv4 is correct .* 49 of 49 service ports, 50 of 50 endpoints`, `IPv6 is correct .* 54 of 54 service ports, 62 of 62 endpoints`)
		}
		expect(t, name, clean, false, InSync, "only the structure", `default/kubernetes:https ClusterIP 10.96.0.1:443/TCP: sent to 192.0.2.10:6443`)
	}
}

// From 1.36 an endpoint's chain has no rule for hairpins, and kube-proxy writes every chain anew when it starts.
func TestIntactAffinityChainsAreNotCalledDamaged(t *testing.T) {
	text := edit(t, captured(t, "nftables.nft"), `\t\tip saddr @affinity-\S+/zoo-5/.*\n`, "")
	expect(t, "1.36", text, true, Mismatch, `zoo-5 .*\[affinity\]`, `should fix this.*\n +kubectl .* delete pod .*\n\n`)
}

func TestDamagedDumps(t *testing.T) {
	v4, v6, nft := captured(t, "ipv4.iptables"), captured(t, "ipv6.iptables"), captured(t, "nftables.nft")
	unhooked := edit(t, v4, `-A OUTPUT -m comment --comment "kubernetes service portals" -j KUBE-SERVICES\n`, "") + v6
	natOnly := edit(t, v4, `(?s)^.*\*nat`, "*nat") + v6
	cases := []struct {
		name, rules string
		objects     bool
		code        int
		phrase      string
	}{
		{"wrong pod", edit(t, v4, `192.0.2.10:6443\n`, "192.0.2.66:6443\n") + v6, true, Mismatch, `(?s)IPv6 is correct.*kubernetes:https .* sends to 192.0.2.66:6443.*stale_endpoint`},
		{"wrong pod in a map", edit(t, nft, `192.0.2.10 \. 6443`, "192.0.2.66 . 6443"), true, Mismatch, "stale_endpoint"},
		{"a hole in a map", edit(t, nft, `mod 1 map \{ 0 : 192.0.2.10`, "mod 2 map { 0 : 192.0.2.10"), true, Mismatch, "wrong_verdict"},
		{"a reject of what is rejected anyway", edit(t, nft, `10.96.8.2 \. tcp \. 80 `, "10.96.8.2 . tcp . 81 "), true, InSync, "IPv4 is correct"},
		{"a reject at no ClusterIP", edit(t, nft, `10.96.8.2 \. tcp \. 80 `, "10.96.9.2 . tcp . 80 "), true, Mismatch, `\[stale_service\]`},
		{"no affinity", edit(t, nft, `\t\tupdate @affinity.*\n`, ""), true, Mismatch, `\[affinity\]`},
		{"no source ranges", edit(t, nft, `\t\tip6? saddr != \{.* drop\n`, ""), true, Mismatch, `\[source_ranges\]`},
		{"no hook", unhooked, true, Mismatch, `Nothing leads from the output hook .* \(unhooked\)`},
		{"no hook, no objects", unhooked, false, Mismatch, `Nothing leads from the output hook .* \(unhooked\)`},
		{"an emptied chain, no objects", edit(t, v4, `-A KUBE-SVC-NPX46M4PTMTKRN6Y .*\n`, ""), false, Mismatch, "kubernetes:https .* lead to no endpoint"},
		{"an unknown layout", edit(t, nft, `numgen random mod 3`, "jhash th sport mod 3"), true, CantTell, `can't be traced: .* rule 1 of chain`},
		{"one family of two", v4, true, CantTell, "none of the files holds its rules"},
		{"no filter table", natOnly, true, CantTell, "no filter table"},
		{"cut inside a table", v4[:len(v4)/2], true, CantTell, `dump:\d+: .*truncated`},
		{"cut between tables", v4[:strings.LastIndex(v4, "# Generated")], false, CantTell, `dump:\d+: .*no nat table`},
		{"cut at the start", v4[len(v4)/2:], false, CantTell, `dump:\d+: .*start of the dump is missing`},
		{"nft cut short", nft[:len(nft)/3], false, CantTell, `dump:\d+: .*truncated`},
		{"nft syntax", edit(t, nft, `jump firewall-check`, "leap firewall-check"), false, CantTell, `dump:313: nft can't load`},
		{"nft include", edit(t, nft, `jump masquerading`, `include "/dev/null"`), false, CantTell, `dump:351: this is an nft script`},
		{"two nodes", v4 + v4, false, CantTell, `dump:\d+: .*given twice`},
		{"not rules", captured(t, "objects.json"), false, CantTell, `dump:1: not the output of`},
	}
	for _, c := range cases {
		expect(t, c.name, c.rules, c.objects, c.code, c.phrase)
	}
}

func TestServiceAsJSON(t *testing.T) {
	args := []string{"--rules", captures + "nftables.nft", "--objects", captures + "objects.json", "--output=json", "--service"}
	code, out := check(t, append(args, "default/kubernetes")...)
	var got struct {
		Healthy  bool
		Families map[string]struct {
			Routes []struct {
				Frontend string
				Paths    []struct{ Endpoints []string }
			}
		}
	}
	if err := json.Unmarshal([]byte(out), &got); err != nil || code != InSync || !got.Healthy {
		t.Fatalf("exit %d, %v:\n%s", code, err, out)
	}
	if routes := got.Families["IPv4"].Routes; len(routes) != 1 || routes[0].Frontend != "10.96.0.1:443/TCP" || routes[0].Paths[0].Endpoints[0] != "192.0.2.10:6443" {
		t.Errorf("got routes %+v", routes)
	}
	if code, out := check(t, append(args, "default/misspelt")...); code != CantTell || !strings.Contains(out, "default/misspelt") {
		t.Errorf("an unknown Service gave exit %d:\n%s", code, out)
	}
}

func TestNoPrivilegesAreNeeded(t *testing.T) {
	for _, name := range []string{"ipv4.iptables", "nftables.nft"} {
		cmd := unprivileged(t, "check", "--rules", "-")
		cmd.Stdin = strings.NewReader(captured(t, name))
		if out, err := cmd.CombinedOutput(); err != nil || !strings.Contains(string(out), "IPv4 is sound") {
			t.Errorf("%s: %v\n%.500s", name, err, out)
		}
	}
	if out, err := exec.CommandContext(t.Context(), lab.Tool(t, "nft"), "list", "tables").Output(); err != nil || len(out) > 0 {
		t.Errorf("the rules were loaded into the caller's namespace: %v\n%s", err, out)
	}
}
