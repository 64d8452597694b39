package lab

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
)

const (
	// ExporterEnv names a prebuilt exporter to use instead of building one.
	ExporterEnv = "LAB_EXPORTER"
	// racingEnv names one that was built with the race detector.
	racingEnv = "LAB_EXPORTER_RACE"
)

// buildExporter runs once for each process.
var buildExporter = sync.OnceValues(func() (string, error) {
	if path := os.Getenv(ExporterEnv); path != "" {
		return exec.LookPath(path)
	}
	root, err := moduleRoot()
	if err != nil {
		return "", err
	}
	path := filepath.Join(scratch, "proxyhealth_exporter")
	cmd := exec.Command("go", "build", "-buildvcs=false", fmt.Sprintf("-race=%t", raceEnabled()), "-o", path, ".")
	cmd.Dir = root
	if out, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("build the exporter (the lab has no network, so run `go mod download` first): %w\n%s",
			err, out)
	}
	return path, nil
})

func raceEnabled() bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

func moduleRoot() (string, error) {
	out, err := exec.Command("go", "list", "-m", "-f", "{{.Dir}}").CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("find the module: %w: %s", err, bytes.TrimSpace(out))
	}
	return strings.TrimSpace(string(out)), nil
}

// Root returns the top directory of the source tree.
func Root(t TB) string {
	t.Helper()
	root, err := moduleRoot()
	must(t, err)
	return root
}

// ExporterBinary returns the exporter named by [ExporterEnv], or else builds
// one, with the race detector if this program has it.
func ExporterBinary(t TB) string {
	t.Helper()
	path, err := buildExporter()
	must(t, err)
	return path
}

// RacingBinary returns the exporter that has the race detector, if there is one, and otherwise [ExporterBinary].
// An exporter that serves is this one by default. It takes ten times the CPU, which is too much for each of the
// tests' hundreds of commands.
func RacingBinary(t TB) string {
	t.Helper()
	if path := os.Getenv(racingEnv); path != "" {
		return path
	}
	return ExporterBinary(t)
}
