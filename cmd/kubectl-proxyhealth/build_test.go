package main

import (
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/lab"
)

func goTool(t *testing.T, goos string, args ...string) string {
	t.Helper()
	cmd := exec.Command("go", args...)
	cmd.Dir, cmd.Env = lab.Root(t), append(os.Environ(), "GOOS="+goos, "CGO_ENABLED=0")
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("GOOS=%s go %v: %v\n%s", goos, args, err, out)
	}
	return string(out)
}

func TestExporterCarriesNoneOfThePlugin(t *testing.T) {
	exporter, plugin := goTool(t, "linux", "list", "-deps", "."), goTool(t, "linux", "list", "-deps", "./cmd/...")
	for _, part := range []string{
		"cmd/kubectl-proxyhealth/internal/fleet", "k8s.io/cli-runtime", "spf13/cobra", "tools/portforward", "tools/remotecommand",
		"gorilla/websocket", "client-go/kubernetes/scheme", "k8s.io/api/apps",
	} {
		if strings.Contains(exporter, part) || !strings.Contains(plugin, part) {
			t.Errorf("%s should be in the plugin alone", part)
		}
	}
}

// The rest of this module is written for Linux, so the plugin must not come to import it.
func TestPluginIsPortable(t *testing.T) {
	for _, goos := range []string{"linux", "darwin", "windows"} {
		own := goTool(t, goos, "list", "-deps", "-f", "{{if and .Module .Module.Main}}{{.Name}}{{end}}", "./cmd/kubectl-proxyhealth")
		want := []string{"buildinfo", "fleet", "main", "shell", "terminal"}
		if !slices.Equal(slices.Sorted(strings.FieldsSeq(own)), want) {
			t.Errorf("on %s it has the packages %q", goos, own)
		}
		if lab.Long() {
			goTool(t, goos, "build", "-buildvcs=false", "-o", os.DevNull, "./cmd/kubectl-proxyhealth")
		}
	}
}
