package command

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"proxyhealth_exporter/config"
	"proxyhealth_exporter/internal/lab"
)

// snapshotOf runs the snapshot command.
func snapshotOf(t *testing.T, args ...string) error {
	var out bytes.Buffer
	c, err := config.Parse(append([]string{"snapshot"}, args...), &out)
	if err != nil {
		t.Fatal(err)
	}
	code, err := Snapshot(t.Context(), c, &out, t.Output())
	if (code == 0) != (err == nil) {
		t.Errorf("exit %d with the error %v", code, err)
	}
	return err
}

// unprivileged returns the exporter's command for a user other than root, who loses every capability at exec.
func unprivileged(t *testing.T, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), lab.ExporterBinary(t), args...)
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER,
		UidMappings: []syscall.SysProcIDMap{{ContainerID: 1000, HostID: os.Getuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{ContainerID: 1000, HostID: os.Getgid(), Size: 1}},
	}
	return cmd
}

func TestASnapshotThroughAPipe(t *testing.T) {
	data, err := unprivileged(t, "snapshot", "--rules", captures+"nftables.nft", "--objects", captures+"objects.json", "--file", "-").Output()
	if err != nil {
		t.Fatal(err)
	}
	cmd := unprivileged(t, "check", "--snapshot", "-")
	cmd.Stdin, cmd.Env = bytes.NewReader(data), []string{"PATH="}
	if out, err := cmd.CombinedOutput(); err != nil || !strings.Contains(string(out), "54 of 54 service ports") {
		t.Errorf("%v:\n%s", err, out)
	}
}

func TestSnapshotLosesNothing(t *testing.T) {
	text := captured(t, "ipv4.iptables")
	rules := save(t, text)
	if err := snapshotOf(t, "--rules", rules, "--file", rules); err == nil || !strings.Contains(err.Error(), "also an input") {
		t.Errorf("writing over an input gave %v", err)
	}
	if err := snapshotOf(t, "--rules", rules, "--file", "/dev/full"); err == nil || !strings.Contains(err.Error(), "no space left") {
		t.Errorf("a full device gave %v", err)
	}
	out, err := unprivileged(t, "snapshot", "--file", rules).CombinedOutput()
	if err == nil || !strings.Contains(string(out), "CAP_NET_ADMIN") || bytes.Count(out, []byte("\n")) != 1 {
		t.Errorf("without privileges: %v:\n%s", err, out)
	}
	left, _ := os.ReadDir(filepath.Dir(rules))
	if now, _ := os.ReadFile(rules); string(now) != text || len(left) != 1 {
		t.Errorf("the file was changed, or another was left: %v", left)
	}
}

func TestVersion1StaysReadable(t *testing.T) {
	const (
		unhooked = `No IPv6 Service works for the node itself: nothing leads from the output hook.*\[stale, BACKEND, 2 of 2 service ports, 5 of 5 endpoints\]`
		blocked  = `(?s)\[blocked, BACKEND, 3 of 3 service ports, 6 of 6 endpoints\].*from pods.*-A FORWARD -j REJECT`
	)
	for backend, phrases := range map[string][]string{
		"nftables": {unhooked, blocked}, "iptables-nft": {unhooked, blocked}, "iptables-legacy": {unhooked, blocked},
		"ipvs": {`IPv4 is correct \[healthy, ipvs, 3 of 3`, `default/web:http .*\[fd00:10:244:1::1\]:8080.*\[missing_endpoint\]`},
	} {
		cmd := unprivileged(t, "check", "--snapshot", "../lab/testdata/snapshots/v1-"+backend+".tar.gz")
		cmd.Env = []string{"PATH="}
		out, _ := cmd.CombinedOutput()
		for _, phrase := range phrases {
			if cmd.ProcessState.ExitCode() != Mismatch || !regexp.MustCompile(strings.ReplaceAll(phrase, "BACKEND", backend)).Match(out) {
				t.Errorf("%s: %v, want exit 1 with %q:\n%s", backend, cmd.ProcessState, phrase, out)
			}
		}
	}
}
