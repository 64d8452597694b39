package command

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

const snapshots = "../lab/testdata/snapshots/"

// expectRun runs the exporter without privileges, and returns all that it printed.
func expectRun(t *testing.T, args string, code int, patterns ...string) string {
	t.Helper()
	cmd := unprivileged(t, strings.Fields(args)...)
	out, err := cmd.CombinedOutput()
	if _, exited := errors.AsType[*exec.ExitError](err); err != nil && !exited {
		t.Fatal(err)
	}
	for _, pattern := range patterns {
		if cmd.ProcessState.ExitCode() != code || !regexp.MustCompile(pattern).Match(out) {
			t.Errorf("%s: %v, want %d with %q:\n%.2000s", args, cmd.ProcessState, code, pattern, out)
		}
	}
	return string(out)
}

// snapshotOfRules saves the captured objects, with some rules, as a node's snapshot.
func snapshotOfRules(t *testing.T, rules string) string {
	t.Helper()
	file := filepath.Join(t.TempDir(), "node.tar.gz")
	if err := snapshotOf(t, "--rules", save(t, rules), "--objects", captures+"objects.json", "--file", file); err != nil {
		t.Fatal(err)
	}
	return file
}

func withForwardPolicy(t *testing.T, rules string) string {
	return edit(t, rules, `(?s)(\*filter.*?:FORWARD) ACCEPT`, "$1 DROP")
}

func TestPreflightOfSavedRules(t *testing.T) {
	rules := captured(t, "ipv4.iptables") + captured(t, "ipv6.iptables")
	for _, objects := range []string{"", " --objects " + captures + "objects.json"} {
		const preflight = "preflight --to-mode nftables --rules "
		if out := expectRun(t, preflight+save(t, rules)+objects, InSync, "is ready to move from iptables", "saved rules don't show the kernel"); strings.Count(out, "\n") > 6 {
			t.Errorf("want a few lines, got:\n%s", out)
		}
		expectRun(t, preflight+save(t, withForwardPolicy(t, rules))+objects, Mismatch, `Breaks: IPv4 connections from outside .*FORWARD.*\[firewall\]`)
		expectRun(t, preflight+captures+"nftables.nft"+objects, InSync, "in nftables mode already")
	}
}

func TestPreflightOfVersion1Snapshots(t *testing.T) {
	for backend, from := range map[string]string{"iptables-nft": "iptables", "iptables-legacy": "iptables", "ipvs": "ipvs"} {
		out, _ := unprivileged(t, "preflight", "--to-mode=nftables", "--snapshot", snapshots+"v1-"+backend+".tar.gz").Output()
		if !strings.Contains(string(out), "from "+from+" to nftables") || !strings.Contains(string(out), "conntrack was not read") {
			t.Errorf("%s: want the mode, and what such a snapshot lacks:\n%s", backend, out)
		}
	}
}

func TestDiffOfSavedRules(t *testing.T) {
	rules := captured(t, "ipv4.iptables") + captured(t, "ipv6.iptables")
	open, closed := snapshotOfRules(t, rules), snapshotOfRules(t, withForwardPolicy(t, rules))
	expectRun(t, "diff "+open+" "+open, InSync, "no connection's fate differs")
	expectRun(t, "diff "+open+" "+closed, Mismatch, "IPv4 connections from pods .* worked, and are now .*:FORWARD DROP")
	expectRun(t, "diff "+closed+" "+open, Mismatch, "work now, and were .*:FORWARD DROP")
	for _, backend := range []string{"nftables", "iptables-legacy", "ipvs", "calico"} {
		file := snapshots + "v1-" + backend + ".tar.gz"
		expectRun(t, "diff "+file+" "+file, InSync, "no connection's fate differs")
	}
}

func TestWhatIfRefusesBadInput(t *testing.T) {
	good, other := snapshots+"v1-iptables-nft.tar.gz", snapshotOfRules(t, captured(t, "ipv4.iptables"))
	data, err := os.ReadFile(good)
	if err != nil {
		t.Fatal(err)
	}
	cut := save(t, string(data[:len(data)/2]))
	const preflight = "preflight --to-mode nftables --snapshot "
	for args, want := range map[string]string{
		"diff " + good + " " + other:                      "of different nodes",
		"diff " + good + " " + cut:                        "truncated|damaged",
		"diff " + captures + "ipv4.iptables " + good:      "not a snapshot",
		"diff " + good + " absent":                        "absent: no such file",
		"diff " + good:                                    "needs two snapshots",
		"diff - -":                                        "only one",
		preflight + cut:                                   "truncated|damaged",
		preflight + good + " --node-name elsewhere":       `not of "elsewhere"`,
		"preflight --snapshot " + good:                    "needs --to-mode nftables",
		"preflight --to-mode ebpf --snapshot " + good:     `"ebpf" is not nftables`,
		"preflight --to-mode iptables --snapshot " + good: `"iptables" is not nftables`,
	} {
		if out := expectRun(t, args, CantTell, want); strings.Count(out, "\n") != 1 {
			t.Errorf("%s: want one line, got:\n%s", args, out)
		}
	}
}
