package lab

import (
	_ "embed"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

//go:embed tools.txt
var toolList string

// cachedTool is a line of tools.txt whose program lives in the cache.
type cachedTool struct{ pkg, version string }

func cachedTools(program string) []cachedTool {
	var tools []cachedTool
	for line := range strings.Lines(toolList) {
		if f := strings.Fields(line); len(f) == 4 && (f[1] == "conda" || f[1] == "go") && f[3] == program {
			pkg, version, _ := strings.Cut(f[2], "=")
			tools = append(tools, cachedTool{pkg, version})
		}
	}
	return tools
}

// CacheDir returns the directory that scripts/install-tools fills.
func CacheDir(t TB) string {
	t.Helper()
	dir, err := os.UserCacheDir()
	must(t, err)
	return filepath.Join(dir, "proxyhealth")
}

// Tool returns the path of a program: from the cache if tools.txt pins its
// version, else from PATH. A missing program fails the test.
func Tool(t TB, program string) string {
	t.Helper()
	if pinned := cachedTools(program); len(pinned) > 0 {
		return toolVersion(t, program, pinned[0].version)
	}
	return lookPath(t, program)
}

// toolVersion takes a whole version or a leading part of one, such as "1.25".
func toolVersion(t TB, program, version string) string {
	t.Helper()
	for _, tool := range cachedTools(program) {
		if strings.HasPrefix(tool.version+".", version+".") {
			return lookPath(t, filepath.Join(CacheDir(t), tool.pkg+"-"+tool.version, "bin", program))
		}
	}
	t.Fatalf("internal/lab/tools.txt lists no %s %s", program, version)
	return ""
}

func lookPath(t TB, program string) string {
	t.Helper()
	path, err := exec.LookPath(program)
	if err != nil {
		t.Fatalf("%v; `make tools` installs it", err)
	}
	return path
}

// ProxyVersions returns the kube-proxy versions that the lab can run, oldest first.
func ProxyVersions() []string {
	var versions []string
	for _, tool := range cachedTools("kube-proxy") {
		versions = append(versions, tool.version)
	}
	slices.Sort(versions)
	return versions
}
