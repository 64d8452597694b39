package shiptest

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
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
	lab.SkipIfQuick(t)
	if !lab.Isolated() {
		if _, err := os.Stat(root + "/.git"); err != nil {
			t.Skip("not a git checkout")
		}
		dir, clone := t.TempDir(), t.TempDir()
		run(t, root, "git", "clone", "--quiet", ".", clone)
		run(t, clone, "env", "CGO_ENABLED=0", "go", "build", "-buildvcs=true", "-trimpath", "-o", dir+"/clone/", ".")
		run(t, clone, "make", "dist", "VERSION="+version, "DIST_DIR="+dir, "DIST_URL=file://"+dir,
			"DIST_ARCHS="+runtime.GOARCH, "DIST_OSES=linux") // Each other platform compiles every dependency again.
		revision := strings.TrimSpace(run(t, clone, "git", "rev-parse", "HEAD"))
		must(t, os.RemoveAll(clone))

		run(t, dir, "sha256sum", "--check", "--strict", "sha256sums.txt")
		run(t, dir, "tar", "-xzf", archive+".tar.gz")
		out := run(t, dir, "sh", "-c", archive+"/proxyhealth_exporter --version 2>&1")
		if !strings.Contains(out, version) || !strings.Contains(out, revision) {
			t.Errorf("want version %s at %s, got %s", version, revision, out)
		}
		if out := run(t, dir, "clone/proxyhealth_exporter", "--version"); !strings.Contains(out, "version v") {
			t.Errorf("want the version that Go recorded, got %s", out)
		}
		run(t, filepath.Join(dir, archive), lab.Tool(t, "kubectl"), "kustomize", "deploy/daemonset")
		checkKrewInstall(t, dir, version)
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

type krewManifest struct {
	Spec struct {
		Version   string
		Platforms []struct {
			Selector         struct{ MatchLabels map[string]string }
			URI, SHA256, Bin string
			Files            []struct{ From string }
		}
	}
}

// checkKrewInstall follows the manifest, as krew does, to a plugin that runs.
func checkKrewInstall(t *testing.T, dist, version string) {
	t.Helper()
	platform := parse[krewManifest](t, read(t, dist+"/proxyhealth.yaml")).Spec.Platforms[0]
	archive, dir := strings.TrimPrefix(platform.URI, "file://"), t.TempDir()
	if sum := fmt.Sprintf("%x", sha256.Sum256([]byte(read(t, archive)))); sum != platform.SHA256 {
		t.Errorf("the manifest has the checksum %s, and the archive %s", platform.SHA256, sum)
	}
	run(t, dir, "tar", "-xzf", archive)
	program := filepath.Join(dir, filepath.Dir(platform.Files[0].From), platform.Bin)
	if out := run(t, dir, program, "--version"); !strings.Contains(out, version) {
		t.Errorf("want version %s, got %s", version, out)
	}
}

func TestKrewManifest(t *testing.T) {
	for version, want := range map[string]string{
		"1.2.3": "v1.2.3", "v1.2.3-4-g0123456": "v1.2.3-4-g0123456", "0123456": "v0.0.0-g0123456",
	} {
		args := []string{version, "https://releases.example/"}
		for _, platform := range []string{"darwin-arm64", "windows-amd64"} {
			args = append(args, write(t, t.TempDir()+"/kubectl-proxyhealth-"+version+"."+platform+".tar.gz", ""))
		}
		spec := parse[krewManifest](t, run(t, root, "deploy/krew/manifest.sh", args...)).Spec
		got := []string{spec.Version}
		for _, p := range spec.Platforms {
			got = append(got, p.Selector.MatchLabels["os"], p.Selector.MatchLabels["arch"], p.Bin)
		}
		wanted := []string{want, "darwin", "arm64", "kubectl-proxyhealth", "windows", "amd64", "kubectl-proxyhealth.exe"}
		if !slices.Equal(got, wanted) {
			t.Errorf("got %q, want %q", got, wanted)
		}
	}
}
