// Package config turns the command line and the environment into a validated Config.
package config

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/alecthomas/kingpin/v2"
	"github.com/prometheus/common/promslog"
	"github.com/prometheus/common/version"
	"github.com/prometheus/exporter-toolkit/web"

	"proxyhealth_exporter/internal/service"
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

	KubeProxyURL string
	LockDir      string
	Conntrack    bool
	MismatchInfo bool

	// Check is nil unless the check command was given.
	Check *Check
}

// Check is the settings of the check command.
type Check struct {
	JSON bool
	// Service is the Service to explain, or the zero name.
	Service service.Name
	// Rules, when not empty, makes the check an offline one.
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
		err = f.finish(command == f.check.FullCommand())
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
	return append([]string{"serve"}, args...)
}

// attachDashes joins a lone "-" to its flag, since kingpin reads it as an empty word.
func attachDashes(args []string) []string {
	var out []string
	for _, arg := range args {
		switch last := len(out) - 1; {
		case arg != "-":
			out = append(out, arg)
		case last >= 0 && strings.HasPrefix(out[last], "--") && !strings.Contains(out[last], "="):
			out[last] += "=-"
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
