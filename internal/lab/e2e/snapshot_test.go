package e2e

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/lab/vm"
	"proxyhealth_exporter/internal/node/inet"
)

// takeSnapshot runs the snapshot command beside an exporter, and returns the file.
func takeSnapshot(t *testing.T, c *lab.Cluster, e *lab.Exporter, nodeName string) []byte {
	t.Helper()
	file := filepath.Join(t.TempDir(), "node.tar.gz")
	c.Run(t, lab.ExporterBinary(t), "snapshot", "--file="+file, "--node-name="+nodeName, "--kubeconfig="+e.Kubeconfig,
		"--web.listen-address="+strings.TrimPrefix(e.URL, "http://"))
	data, err := os.ReadFile(file)
	must(t, err)
	return data
}

// checkSaved runs check on a snapshot, as a user with no privileges, no programs and no network.
func checkSaved(t *testing.T, snapshot []byte) (document string) {
	t.Helper()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(t.Context(), lab.ExporterBinary(t), "check", "--snapshot=-", "--output=json")
	cmd.Stdin, cmd.Stderr, cmd.Env = bytes.NewReader(snapshot), &stderr, []string{"PATH="}
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWNET,
		UidMappings: []syscall.SysProcIDMap{{ContainerID: 1000, HostID: os.Getuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{ContainerID: 1000, HostID: os.Getgid(), Size: 1}},
	}
	if vm.Inside() { // its root is a chroot, which rules out a user namespace
		cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET, Credential: &syscall.Credential{Uid: 1000, Gid: 1000}}
	}
	out, err := cmd.Output()
	if len(out) == 0 || stderr.Len() > 0 {
		t.Fatalf("check --snapshot: %v: %s", err, &stderr)
	}
	return string(out)
}

// timeless lists the states, mismatches and blocks in the JSON of /status or check, without their ages.
func timeless(t *testing.T, document string) (findings []string) {
	t.Helper()
	var status struct {
		Families map[string]struct {
			State, Backend string
			Reasons        []string
			Mismatches     []struct {
				Service, Kind, Frontend, Reason string
				Unwanted                        []string `json:"unwanted_endpoints"`
				Missing                         []string `json:"missing_endpoints"`
			}
			Blocks []struct {
				Cause, From string
				Frontends   int
				Rule        map[string]string
			}
		}
	}
	must(t, json.Unmarshal([]byte(document), &status))
	for name, f := range status.Families {
		findings = append(findings, fmt.Sprintln(name, f.State, f.Backend, f.Reasons))
		for _, m := range f.Mismatches {
			findings = append(findings, fmt.Sprintln(name, m))
		}
		for _, b := range f.Blocks {
			findings = append(findings, fmt.Sprintln(name, b))
		}
	}
	slices.Sort(findings)
	return findings
}

// requireSameFromSnapshot holds a snapshot of a node to live, the JSON of its /status or of check.
func requireSameFromSnapshot(t *testing.T, c *lab.Cluster, e *lab.Exporter, nodeName, live string) {
	t.Helper()
	saved := checkSaved(t, takeSnapshot(t, c, e, nodeName))
	if diff := cmp.Diff(timeless(t, live), timeless(t, saved)); diff != "" {
		t.Errorf("the snapshot (+) differs from the node (-):\n%s", diff)
	}
}

// TestFaultsInNode compares a snapshot with check for each fault in the rules. These are the faults around them.
func TestSnapshotOfATroubledNode(t *testing.T) {
	t.Parallel()
	const secret = "hunter2"
	c := lab.New(t)
	app := lab.App("web", 3)
	for _, o := range app {
		o.SetAnnotations(map[string]string{"example.com/password": secret})
	}
	c.Apply(t, app...)
	n := startNode(t, c, lab.ProxyOptions{Backend: lab.NFTables}, lab.ExporterOptions{})
	n.exporter.Await(t, lab.Healthy, lab.Healthy)

	n.proxy.Kill()
	c.Apply(t, lab.Slice("web", inet.IPv6, 7))
	n.exporter.Await(t, lab.Healthy, lab.Stale)
	_, live := n.exporter.Get(t, "/status?format=json")
	requireSameFromSnapshot(t, c, n.exporter, c.Name, live)
	snapshot := takeSnapshot(t, c, n.exporter, c.Name)
	unpacked := c.Pipe(t, string(snapshot), "gzip", "--decompress")
	if strings.Contains(unpacked, secret) || strings.Contains(unpacked, lab.ExporterToken) {
		t.Error("the snapshot holds an annotation or the token")
	}
	if !strings.Contains(unpacked, `"transitions"`) || !strings.Contains(unpacked, `"age_seconds"`) {
		t.Error("the snapshot lacks the exporter's ages and history")
	}

	n.exporter.Relay.Refuse()
	got := timeless(t, checkSaved(t, takeSnapshot(t, c, n.exporter, c.Name)))
	if diff := cmp.Diff([]string{"IPv4 unknown nftables []\n", "IPv6 unknown nftables []\n"}, got); diff != "" {
		t.Errorf("with no API, the snapshot gives (+):\n%s", diff)
	}
}
