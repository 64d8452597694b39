package check

import (
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

const pasted = "../testdata/pasted/"

// Each file is checked with good.iptables or objects.json, and again through a snapshot if it can be read.
func TestPastedFiles(t *testing.T) {
	const restart = `(?i)restarting kube-proxy (should|will) (fix|help|repair)|rules are gone|rollout restart|delete pod`
	cases := map[string]struct {
		code        int
		want, never string
	}{
		"good.iptables":            {InSync, `IPv4 is correct .*iptables-nft`, `Note|[Bb]lock`},
		"objects.json":             {InSync, `IPv4 is correct`, `Note`},
		"objects.kyaml":            {InSync, `IPv4 is correct .*2 of 2 service ports`, `Note`},
		"no-header.iptables":       {InSync, `IPv4 is correct`, `iptables-(legacy|nft)`},
		"ipvs-node.iptables":       {CantTell, `IPVS mode.*snapshot`, restart},
		"wrong-backend.iptables":   {CantTell, `"iptables-legacy-save"`, restart},
		"terse.nft":                {CantTell, `every set is empty, as "nft -t" prints them`, restart},
		"objects-one-service.json": {CantTell, `lacks the Service default/kubernetes, so it looks partial`, restart + `|stale_service`},
		"accept-first.iptables":    {Mismatch, `-A PREROUTING -j ACCEPT`, restart},
		"forward-reject.iptables":  {InSync, `(?is)blocked.*-A FORWARD -j REJECT`, restart},
		"no-masquerade.iptables":   {Mismatch, `\[masquerade\]`, `IPv4 is correct`},
		"nat-S.txt":                {CantTell, `nat-S.txt:1: .*"iptables -S".*"iptables-save`, restart},
		"nat-Lnv.txt":              {CantTell, `nat-Lnv.txt:1: .*"iptables -L".*"iptables-save`, restart},
		"script.nft":               {CantTell, `script.nft:1: .*nft script.*"nft list ruleset"`, restart},
		"one-chain.nft":            {CantTell, `one-chain.nft:1: .*only part.*"nft list ruleset"`, restart},
		"ipvsadm-Ln.txt":           {CantTell, `ipvsadm-Ln.txt:1: .*IPVS's listing.*snapshot`, restart},
	}
	for name, c := range cases {
		args := []string{"--rules", pasted + name, "--objects", pasted + "objects.json"}
		if strings.HasPrefix(name, "objects") {
			args = []string{"--rules", pasted + "good.iptables", "--objects", pasted + name}
		}
		code, got := check(t, args...)
		if code != c.code || !regexp.MustCompile(c.want).MatchString(got) || regexp.MustCompile(c.never).MatchString(got) {
			t.Errorf("%s: exit %d, want %d with %q and without %q:\n%s", name, code, c.code, c.want, c.never, got)
		}

		file := filepath.Join(t.TempDir(), "snapshot")
		if err := snapshotOf(t, slices.Concat(args, []string{"--file", file})...); err != nil {
			if err.Error() != got {
				t.Errorf("%s: snapshot says %v, and check says %s", name, err, got)
			}
		} else if againCode, again := check(t, "--snapshot", file); againCode != code || again != got {
			t.Errorf("%s: its snapshot gives exit %d:\n%s\nand the files give exit %d:\n%s", name, againCode, again, code, got)
		}
	}
}

func TestObjectsInSeveralFiles(t *testing.T) {
	lines := strings.SplitAfter(strings.ReplaceAll(captured(t, "../pasted/objects.json"), ",\n", "\n"), "\n")
	var apart []string
	for _, object := range slices.Backward(lines[1 : len(lines)-2]) {
		apart = append(apart, "--objects", save(t, object))
	}
	for _, objects := range [][]string{apart, {"--objects", pasted + "objects.json", "--objects", pasted + "objects.json"}} {
		code, got := check(t, append(objects, "--rules", pasted+"good.iptables")...)
		if code != InSync || !strings.Contains(got, "2 of 2 service ports, 3 of 3 endpoints") {
			t.Errorf("%d files: exit %d:\n%s", len(objects)/2, code, got)
		}
	}
}

func TestAnotherProgramsNFTFirewall(t *testing.T) {
	const firewall = "table inet guard {\n\tchain forward {\n\t\ttype filter hook forward priority filter; policy accept;\n" +
		"\t\tiif \"absent0\" counter packets 0 bytes 0\n\t\treject\n\t}\n}\n"
	expect(t, "firewall", captured(t, "nftables.nft")+firewall, true, InSync, `(?is)blocked.*guard.*reject`)
}
