package config

import (
	"cmp"
	"fmt"
	"net"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/exporter-toolkit/web"
	"k8s.io/apimachinery/pkg/util/validation"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/show/report"
)

// finish completes the Config from the flags' text, and returns the first mistake.
func (f *flags) finish(command string) error {
	c := &f.config
	c.StaleAfterSet = f.staleAfter != ""
	err := cmp.Or(
		blame("kubernetes.api-server", checkAPIServer(c.APIServer)),
		blame("kubernetes.startup-jitter", parseDuration(&c.StartupJitter, f.jitter, 0)),
		blame("node-name", c.resolveNodeName()),
		blame("health.stale-after", parseDuration(&c.StaleAfter, cmp.Or(f.staleAfter, "60s"), time.Second)),
		blame("health.ignore-service", c.parseIgnored(f.ignore)),
		blame("health.fail-on", c.parseFailOn(f.failOn)),
		blame("kube-proxy.metrics-url", checkURL(c.KubeProxyURL)),
		blame("iptables.lock-dir", c.resolveLockDir()),
	)
	if err != nil {
		return err
	}
	if command != serveCommand {
		return f.finishCommand(command)
	}
	return cmp.Or(
		blame("web.listen-address", checkListenAddresses(*c.Web.WebListenAddresses)),
		blame("web.telemetry-path", checkTelemetryPath(c.TelemetryPath)),
		blame("web.config.file", web.Validate(*c.Web.WebConfigFile)),
	)
}

func (c *Config) parseFailOn(list string) (err error) {
	c.FailOn, err = report.ParseFailOn(list)
	return err
}

func blame(flag string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("--%s: %w", flag, err)
}

func parseDuration(into *time.Duration, text string, least time.Duration) error {
	d, err := time.ParseDuration(text)
	if err != nil {
		return fmt.Errorf("%q is not a duration such as 30s or 2m", text)
	}
	if d < least {
		return fmt.Errorf("%s is less than %s", text, least)
	}
	*into = d
	return nil
}

// resolveNodeName trims the name and lowers its case, as kube-proxy does.
func (c *Config) resolveNodeName() error {
	name := cmp.Or(c.NodeName, os.Getenv("NODE_NAME"))
	c.NodeNameSet = name != ""
	if !c.NodeNameSet {
		var err error
		if name, err = os.Hostname(); err != nil {
			return fmt.Errorf("not set, and the host name is unknown: %w", err)
		}
	}
	c.NodeName = strings.ToLower(strings.TrimSpace(name))
	if c.NodeNameSet && len(validation.IsDNS1123Subdomain(c.NodeName)) > 0 {
		return fmt.Errorf("%q is not a valid Node name", name)
	}
	return nil
}

// parseIgnored also takes lists with commas, which suit an environment variable.
func (c *Config) parseIgnored(values []string) error {
	for _, list := range values {
		for text := range strings.SplitSeq(list, ",") {
			name, err := service.ParseName(strings.TrimSpace(text))
			if err != nil {
				return err
			}
			c.IgnoreServices = append(c.IgnoreServices, name)
		}
	}
	return nil
}

// resolveLockDir leaves the default unchecked: only legacy iptables needs it.
func (c *Config) resolveLockDir() error {
	if c.LockDir == "" {
		c.LockDir = os.TempDir()
		return nil
	}
	info, err := os.Stat(c.LockDir)
	if err == nil && !info.IsDir() {
		return fmt.Errorf("%s is not a directory", c.LockDir)
	}
	return err
}

func checkAPIServer(text string) error {
	if text == "" {
		return nil
	}
	return checkURL(text)
}

func checkURL(text string) error {
	u, err := url.Parse(text)
	if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "" || u.RawQuery != "" || u.Fragment != "" {
		return fmt.Errorf("%q is not a URL of the form http[s]://host[:port][/path]", text)
	}
	if u.Port() != "" {
		return checkPort(u.Port())
	}
	return nil
}

func checkPort(text string) error {
	if _, err := strconv.ParseUint(text, 10, 16); err != nil {
		return fmt.Errorf("%q is not a port number", text)
	}
	return nil
}

func checkListenAddresses(addresses []string) error {
	for _, address := range addresses {
		if strings.HasPrefix(address, "vsock://") {
			continue
		}
		_, port, err := net.SplitHostPort(address)
		if err != nil {
			return fmt.Errorf("%q is not of the form [host]:port", address)
		}
		if err := checkPort(port); err != nil {
			return err
		}
	}
	return nil
}

func checkTelemetryPath(path string) error {
	if !strings.HasPrefix(path, "/") || strings.ContainsAny(path, "?#%<>\" \t\r\n") {
		return fmt.Errorf("%q is not a plain path that starts with /", path)
	}
	if slices.Contains([]string{"/healthz", "/status", "/-/healthy", "/-/ready"}, path) {
		return fmt.Errorf("%s is taken by another route", path)
	}
	return nil
}
