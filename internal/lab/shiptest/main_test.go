// Package shiptest tests what operators install: the image, the manifests, the
// release archives, the alerts and the dashboard.
//
// The tests with the tag cluster use real kubelets. TestClusterLifecycle installs the previous release's chart,
// upgrades it, rolls a Deployment and kube-proxy with no alert, adds TLS and a password, and uninstalls; and then the
// same for the sidecar. The plugin runs at each stage with the least rights. TestClusterPage wipes IPv6 on one node,
// waits for Prometheus to page, and runs the runbook and the printed remedy until the alert resolves. Their images are
// made of this machine's files, so TestImage is what covers "make image".
package shiptest

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"sigs.k8s.io/yaml"

	"proxyhealth_exporter/internal/lab"
)

const (
	root      = "../../.."
	chart     = root + "/deploy/helm/proxyhealth-exporter"
	rulesFile = root + "/alerts/proxyhealth.yaml"
	// name is that of the container, and of the standalone DaemonSet and its account.
	name = "proxyhealth-exporter"

	wantLabEnv = "SHIPTEST_LAB"
)

func TestMain(m *testing.M) {
	if os.Getenv(wantLabEnv) != "" {
		lab.Isolate()
	}
	os.Exit(m.Run())
}

// rerunInLab runs this test again in isolation, with more environment. The lab
// has no network, so a test first builds what it needs outside.
func rerunInLab(t *testing.T, env ...string) {
	t.Helper()
	cmd := exec.Command(os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$")
	cmd.Env = append(append(os.Environ(), wantLabEnv+"=1"), env...)
	out, err := cmd.CombinedOutput()
	t.Logf("in the lab:\n%s", out)
	must(t, err)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// run returns the standard output of a command that must succeed.
func run(t *testing.T, dir, program string, args ...string) string {
	t.Helper()
	var stderr bytes.Buffer
	cmd := exec.Command(program, args...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", cmd, err, out, &stderr)
	}
	return string(out)
}

func read(t *testing.T, path string) string {
	t.Helper()
	b, err := os.ReadFile(path)
	must(t, err)
	return string(b)
}

func write(t *testing.T, path, content string) string {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	must(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

// parse reads YAML or JSON.
func parse[T any](t *testing.T, text string) (v T) {
	t.Helper()
	must(t, yaml.Unmarshal([]byte(text), &v))
	return v
}

func render(t *testing.T, args ...string) string {
	t.Helper()
	return run(t, ".", lab.Tool(t, "helm"), append([]string{"template", name, chart, "--namespace=kube-system"}, args...)...)
}
