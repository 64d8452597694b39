package shiptest

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/lab"
)

// TestRelease builds what is committed, not the work tree.
func TestRelease(t *testing.T) {
	t.Parallel()
	const (
		dirEnv  = "SHIPTEST_RELEASE"
		version = "9.8.7"
		archive = "proxyhealth_exporter-" + version + ".linux-" + runtime.GOARCH
	)
	if !lab.Isolated() {
		if _, err := os.Stat(root + "/.git"); err != nil {
			t.Skip("not a git checkout")
		}
		dir, clone := t.TempDir(), t.TempDir()
		run(t, root, "git", "clone", "--quiet", ".", clone)
		run(t, clone, "env", "CGO_ENABLED=0", "go", "build", "-trimpath", "-o", dir+"/clone/", ".")
		run(t, clone, "make", "dist", "VERSION="+version, "DIST_ARCHS="+runtime.GOARCH, "DIST_DIR="+dir)
		revision := strings.TrimSpace(run(t, clone, "git", "rev-parse", "HEAD"))
		must(t, os.RemoveAll(clone))

		run(t, dir, "sha256sum", "--check", "--strict", "sha256sums.txt")
		run(t, dir, "tar", "-xzf", archive+".tar.gz")
		out := run(t, dir, "sh", "-c", archive+"/proxyhealth_exporter --version 2>&1")
		if !strings.Contains(out, version) || !strings.Contains(out, revision) {
			t.Errorf("want version %s at %s, got %s", version, revision, out)
		}
		run(t, filepath.Join(dir, archive), lab.Tool(t, "kubectl"), "kustomize", "deploy/daemonset")
		rerunInLab(t, dirEnv+"="+dir)
		return
	}

	c := lab.New(t)
	c.Apply(t, lab.App("web", 2)...)
	c.StartProxy(t, lab.ProxyOptions{Backend: lab.NFTables})
	_, kubeconfig := c.Connect(t, lab.ExporterToken)
	for i, from := range []string{archive, "clone"} {
		addr := fmt.Sprintf("127.0.0.1:%d", 19249+i)
		cmd := c.Command(filepath.Join(os.Getenv(dirEnv), from, "proxyhealth_exporter"),
			"--kubeconfig="+kubeconfig, "--node-name="+c.Name, "--web.listen-address="+addr)
		cmd.Dir = c.Dir
		e := awaitServing(t, c, c.StartCommand(t, cmd), addr)
		e.Await(t, lab.Healthy, lab.Healthy)
		if code, page := e.Get(t, "/status"); code != 200 || !strings.Contains(page, "IPv6") {
			t.Errorf("%s: /status gave HTTP %d: %s", from, code, page)
		}
	}
}
