package config

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/alecthomas/kingpin/v2"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/show/report"
)

// parse takes a command line as a shell would, with variables first.
func parse(t *testing.T, line string, stdout io.Writer) (*Config, error) {
	for _, v := range os.Environ() {
		if name, _, _ := strings.Cut(v, "="); strings.HasPrefix(name, "PROXYHEALTH_") || name == "NODE_NAME" {
			t.Setenv(name, "")
		}
	}
	args := strings.Fields(line)
	for len(args) > 0 && args[0][0] >= 'A' && args[0][0] <= 'Z' {
		name, value, _ := strings.Cut(args[0], "=")
		t.Setenv(name, value)
		args = args[1:]
	}
	return Parse(args, stdout)
}

func mustParse(t *testing.T, line string) *Config {
	t.Helper()
	c, err := parse(t, line, io.Discard)
	if err != nil {
		t.Fatalf("%s: %v", line, err)
	}
	return c
}

func TestDefaults(t *testing.T) {
	c := mustParse(t, "PROXYHEALTH_HEALTH_STALE_AFTER= PROXYHEALTH_COLLECTOR_CONNTRACK=")
	host, _ := os.Hostname()
	want := &Config{
		Web: c.Web, Log: c.Log, TelemetryPath: "/metrics", NodeName: strings.ToLower(host), StaleAfter: time.Minute,
		KubeProxyURL: "http://127.0.0.1:10249/metrics", LockDir: os.TempDir(), Conntrack: true, MismatchInfo: true, FailOn: report.DefaultFailOn(),
	}
	if !reflect.DeepEqual(c, want) || fmt.Sprint(*c.Web.WebListenAddresses) != "[:19249]" {
		t.Errorf("got %+v, want %+v", c, want)
	}
}

func TestFlagsAndVariables(t *testing.T) {
	c := mustParse(t, `NODE_NAME=Node-A PROXYHEALTH_HEALTH_STALE_AFTER=60s PROXYHEALTH_COLLECTOR_MISMATCH_INFO=false
		PROXYHEALTH_HEALTH_IGNORE_SERVICE=a/b,c/d PROXYHEALTH_LOG_LEVEL=warn PROXYHEALTH_WEB_LISTEN_ADDRESS=:1
		--no-collector.conntrack --web.listen-address=:2 --web.listen-address=[::1]:3 --kubernetes.startup-jitter 30s`)
	got := fmt.Sprintln(c.NodeName, c.NodeNameSet, c.StaleAfterSet, c.MismatchInfo, c.Conntrack,
		c.IgnoreServices, c.Log.Level, *c.Web.WebListenAddresses, c.StartupJitter)
	if want := "node-a true true false false [a/b c/d] warn [:2 [::1]:3] 30s\n"; got != want {
		t.Errorf("got  %swant %s", got, want)
	}
	if c := mustParse(t, "NODE_NAME=a PROXYHEALTH_NODE_NAME=b"); c.NodeName != "b" {
		t.Errorf("node name %q", c.NodeName)
	}
}

func TestCheck(t *testing.T) {
	for line, want := range map[string]Check{
		"check": {Settle: 5 * time.Second},
		"--node-name n check --output=json --service shop/cart --settle 0s": {JSON: true, Service: service.Name{Namespace: "shop", Name: "cart"}},
		"check --rules a b c --objects o --settle=0":                        {Rules: []string{"a", "b", "c"}, Objects: "o"},
		"check --rules a --rules - --settle=0":                              {Rules: []string{"a", "-"}},
		"PROXYHEALTH_OUTPUT=json check --rules a - --settle=0":              {JSON: true, Rules: []string{"a", "-"}},
	} {
		if got := mustParse(t, line).Check; !reflect.DeepEqual(got, &want) {
			t.Errorf("%s: got %+v, want %+v", line, got, want)
		}
	}
}

func TestMistakes(t *testing.T) {
	webConfig := filepath.Join(t.TempDir(), "web.yml")
	if err := os.WriteFile(webConfig, []byte("tls: 1\nauth: 2\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	for line, want := range map[string]string{
		"--bogus":                                 "unknown long flag '--bogus'",
		"chek":                                    "chek",
		"--node-name":                             "expected argument for flag '--node-name'",
		"--node-name=a,b":                         `--node-name: "a,b" is not a valid Node name`,
		"--log.level=loud":                        "log level loud",
		"--health.stale-after=60":                 `--health.stale-after: "60" is not a duration`,
		"--health.stale-after=0s":                 "--health.stale-after: 0s is less than 1s",
		"--health.ignore-service=cart":            `--health.ignore-service: "cart" is not a Service name`,
		"--kubernetes.startup-jitter=-1s":         "--kubernetes.startup-jitter: -1s is less than 0s",
		"--kubernetes.api-server=https://:":       "--kubernetes.api-server: ",
		"--kube-proxy.metrics-url=127.0.0.1:1":    "--kube-proxy.metrics-url: ",
		"--iptables.lock-dir=" + webConfig:        "is not a directory",
		"--web.listen-address=19249":              `--web.listen-address: "19249" is not of the form`,
		"--web.listen-address=:99999":             `"99999" is not a port number`,
		"--web.telemetry-path=metrics":            "--web.telemetry-path: ",
		"--web.telemetry-path=/healthz":           "taken by another route",
		"--web.config.file=absent.yml":            "--web.config.file: open absent.yml",
		"--web.config.file=" + webConfig:          "field auth not found",
		"PROXYHEALTH_COLLECTOR_CONNTRACK=no":      `PROXYHEALTH_COLLECTOR_CONNTRACK: "no" is neither true nor false`,
		"--rules=a":                               "unknown long flag '--rules'",
		"check --output=xml":                      `--output: "xml" is neither text nor json`,
		"check --service=a/b/c":                   "--service: ",
		"check --objects=o":                       "--objects needs --rules",
		"check dump.txt":                          "must follow --rules",
		"check --rules=- --objects=-":             "only one of the files",
		"PROXYHEALTH_SETTLE=soon check --rules=a": "--settle: ",
	} {
		var stdout strings.Builder
		_, err := parse(t, line, &stdout)
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "\n") || stdout.Len() > 0 {
			t.Errorf("%s: error %q and output %q, want one line with %q", line, err, &stdout, want)
		}
	}
}

func TestHelpAndVersion(t *testing.T) {
	for line, want := range map[string]string{
		"--help": "check [<flags>]", "-h": "$PROXYHEALTH_NODE_NAME", "help": "usage:", "check --help": "--objects", "help check": "--settle",
		"--version": "proxyhealth_exporter, version", "check --version": "go version",
	} {
		var stdout strings.Builder
		if _, err := parse(t, line, &stdout); !errors.Is(err, ErrDone) || strings.Count(stdout.String(), want) != 1 {
			t.Errorf("%s: error %v, want ErrDone and one %q in:\n%s", line, err, want, &stdout)
		}
	}
}

func TestDocumentationIsComplete(t *testing.T) {
	page, err := os.ReadFile("../docs/configuration.md")
	if err != nil {
		t.Fatal(err)
	}
	documented := map[string]string{}
	for _, row := range regexp.MustCompile("(?m)^\\| `--(\\S+)` \\| `(\\S+)` \\| (?:`(\\S+)` )?\\|").FindAllStringSubmatch(string(page), -1) {
		documented[row[1]] = row[2] + "=" + row[3]
	}
	f := newFlags()
	for _, flag := range append(f.app.Model().Flags, commandFlags(f)...) {
		if flag.Hidden || flag.Name == "help" {
			continue
		}
		if want := flag.Envar + "=" + strings.Join(flag.Default, ""); documented[flag.Name] != want {
			t.Errorf("--%s is documented as %q, want %q", flag.Name, documented[flag.Name], want)
		}
		delete(documented, flag.Name)
	}
	if len(documented) > 0 {
		t.Errorf("documented, but not flags: %v", documented)
	}
}

func commandFlags(f *flags) (all []*kingpin.FlagModel) {
	for _, command := range f.app.Model().Commands {
		for _, flag := range command.Flags {
			if !slices.ContainsFunc(all, func(other *kingpin.FlagModel) bool { return other.Name == flag.Name }) {
				all = append(all, flag)
			}
		}
	}
	return all
}
