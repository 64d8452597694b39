// Package config turns the command line and the environment into a validated [Config], for serving and for each
// command.
//
// Every setting has a flag and a variable, and the flag wins: --health.stale-after=2m is
// PROXYHEALTH_HEALTH_STALE_AFTER=2m. All checking happens in [Parse], so a mistake ends the process at once, with one
// line that names it. docs/configuration.md lists the settings, and a test keeps it complete.
package config

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/alecthomas/kingpin/v2"
	"github.com/prometheus/common/promslog"
	"github.com/prometheus/common/version"
	"github.com/prometheus/exporter-toolkit/web"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/show/report"
)

// ErrDone is returned when Parse has printed the help or the version, and nothing is left to do.
var ErrDone = errors.New("help or version printed")

// Config is the exporter's settings. docs/configuration.md describes each.
type Config struct {
	Web               *web.FlagConfig
	TelemetryPath     string
	StatusAllowRemote bool
	Log               *promslog.Config

	Kubeconfig    string
	APIServer     string
	StartupJitter time.Duration

	NodeName string
	// NodeNameSet is false when NodeName is only the host name.
	NodeNameSet bool

	StaleAfter time.Duration
	// StaleAfterSet is false when StaleAfter is the default, which kube-proxy's sync period may raise.
	StaleAfterSet  bool
	IgnoreServices []service.Name
	FailOn         report.FailOn

	KubeProxyURL string
	LockDir      string
	Conntrack    bool
	MismatchInfo bool

	// Input is what a command reads in place of this node.
	Input Input
	// Each of these is nil unless its command was given.
	Check     *Check
	Trace     *Trace
	Snapshot  *Snapshot
	Diff      *Diff
	Preflight *Preflight
}

// Serves reports whether the program is to serve, rather than run a command once.
func (c *Config) Serves() bool {
	return c.Check == nil && c.Trace == nil && c.Snapshot == nil && c.Diff == nil && c.Preflight == nil
}

// Input names saved files: rules with any objects, or else a snapshot.
type Input struct {
	Rules, Objects []string
	Snapshot       string
}

// Saved reports whether there are files to read.
func (in Input) Saved() bool { return len(in.Rules) > 0 || in.Snapshot != "" }

// Trace is the settings of the trace command.
type Trace struct {
	To service.Target
	// From is nil for every origin.
	From   *service.Client
	JSON   bool
	Settle time.Duration
}

// Snapshot is the settings of the snapshot command.
type Snapshot struct {
	// File is where to write, or "-" for standard output.
	File string
}

// Diff is the settings of the diff command.
type Diff struct {
	// Before and After name snapshots. One may be "-" for standard input.
	Before, After string
	JSON          bool
}

// Preflight is the settings of the preflight command. The only mode that it can ask about is nftables.
type Preflight struct{ JSON bool }

// Check is the settings of the check command.
type Check struct {
	JSON bool
	// Service is the Service to explain, or the zero name.
	Service service.Name
	// Address is set in its place when --service gives an address.
	Address service.Target
	// Rules and Objects repeat [Config.Input], with only the first file of objects.
	Rules   []string
	Objects string
	Settle  time.Duration
}

// Parse reads the arguments that follow the program's name, and the
// environment. The help and the version go to stdout. An error is one line.
func Parse(args []string, stdout io.Writer) (*Config, error) {
	f := newFlags()
	done := false
	f.app.Version(version.Print(f.app.Name)).UsageWriter(stdout).ErrorWriter(io.Discard)
	f.app.Terminate(func(status int) {
		if !done && status == 0 {
			done = true
			f.app.UsageWriter(io.Discard) // kingpin carries on as if it had exited
		}
	})

	err := checkSwitches(f.app)
	var command string
	if err == nil {
		command, err = f.app.Parse(withCommand(f.app, attachDashes(args)))
	}
	if done {
		return nil, ErrDone
	}
	if err == nil {
		err = f.finish(command)
	}
	if err != nil {
		return nil, errors.New(strings.Join(strings.Fields(err.Error()), " "))
	}
	return &f.config, nil
}

// withCommand supplies the default command. With kingpin's own default, a last
// flag that lacks its value passes unnoticed.
func withCommand(app *kingpin.Application, args []string) []string {
	parsed, err := app.ParseContext(args)
	if err != nil || parsed.SelectedCommand != nil {
		return args
	}
	for _, e := range parsed.Elements {
		if e.Clause == app.HelpFlag {
			return args
		}
	}
	return append([]string{serveCommand}, args...)
}

// standardInput stands for a lone "-" among the diff command's files.
const standardInput = "\x00-"

// attachDashes joins a lone "-" to its flag, since kingpin reads it as an empty word.
func attachDashes(args []string) []string {
	var out []string
	for _, arg := range args {
		switch last := len(out) - 1; {
		case arg != "-":
			out = append(out, arg)
		case last >= 0 && strings.HasPrefix(out[last], "--") && !strings.Contains(out[last], "="):
			out[last] += "=-"
		case slices.Contains(out, diffCommand):
			out = append(out, standardInput)
		default:
			out = append(out, "--rules=-")
		}
	}
	return out
}

// checkSwitches names the variable that holds a bad boolean, which kingpin does not.
func checkSwitches(app *kingpin.Application) error {
	for _, flag := range app.Model().Flags {
		if text := os.Getenv(flag.Envar); flag.IsBoolFlag() && text != "" {
			if _, err := strconv.ParseBool(text); err != nil {
				return fmt.Errorf("%s: %q is neither true nor false", flag.Envar, text)
			}
		}
	}
	return nil
}
