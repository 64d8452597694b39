package config

import (
	"strings"

	"github.com/alecthomas/kingpin/v2"
	"github.com/prometheus/common/promslog"
	promslogflag "github.com/prometheus/common/promslog/flag"
	"github.com/prometheus/exporter-toolkit/web/kingpinflag"
)

// flags is the command line. Values that need parsing are held as text, since
// kingpin's own errors do not say which flag was wrong.
type flags struct {
	app    *kingpin.Application
	config Config

	jitter, staleAfter, failOn string
	ignore                     []string

	// These belong to the commands.
	output, service, settle, to, from, protocol, file string
	toMode, before, after                             string
	moreRules                                         []string
}

func newFlags() *flags {
	app := kingpin.New("proxyhealth_exporter", "Tells, for each IP family, whether the kernel's Service rules match the Kubernetes API.")
	app.HelpFlag.Short('h')
	f := &flags{app: app}
	c := &f.config

	c.Web = kingpinflag.AddFlags(app, ":19249")
	app.Flag("web.telemetry-path", "Path under which to expose metrics.").
		Default("/metrics").StringVar(&c.TelemetryPath)
	app.Flag("web.status-allow-remote", "Serve /status, which names Services and endpoints, to clients that are not on loopback.").
		BoolVar(&c.StatusAllowRemote)
	app.Flag("kubeconfig", "Path to a kubeconfig. Default: $KUBECONFIG, else the pod's service account, else no API.").
		PlaceHolder("FILE").StringVar(&c.Kubeconfig)
	app.Flag("kubernetes.api-server", "URL of the API server. Set it in a pod, so as not to depend on the rules being watched.").
		PlaceHolder("URL").StringVar(&c.APIServer)
	app.Flag("kubernetes.startup-jitter", "Longest random wait before the first API request, to spread a rollout's load.").
		Default("0s").StringVar(&f.jitter)
	app.Flag("node-name", "Name of this Node. Default: $NODE_NAME, else the host name.").
		PlaceHolder("NAME").StringVar(&c.NodeName)
	app.Flag("health.stale-after", "Age at which a mismatch makes its family stale. Default: 60s, or twice kube-proxy's sync period if that is longer.").
		PlaceHolder("DURATION").StringVar(&f.staleAfter)
	app.Flag("health.ignore-service", "Service whose rules are overridden on purpose. Repeatable.").
		PlaceHolder("NAMESPACE/NAME").StringsVar(&f.ignore)
	app.Flag("health.fail-on", "What makes /healthz answer 503: a list of stale, unknown and blocked. Without blocked, a block passes check and /status too.").
		Default("stale,unknown,blocked").StringVar(&f.failOn)
	app.Flag("kube-proxy.metrics-url", "URL of kube-proxy's metrics. With the default, [::1] is tried too.").
		Default("http://127.0.0.1:10249/metrics").StringVar(&c.KubeProxyURL)
	app.Flag("iptables.lock-dir", "Writable directory for the private lock file of legacy iptables. Default: the temporary directory.").
		PlaceHolder("DIR").StringVar(&c.LockDir)
	app.Flag("collector.conntrack", "Count conntrack entries, recent connections and stale UDP flows.").
		Default("true").BoolVar(&c.Conntrack)
	app.Flag("collector.mismatch-info", "Name the Services with the oldest overdue mismatches in a metric.").
		Default("true").BoolVar(&c.MismatchInfo)
	c.Log = &promslog.Config{}
	promslogflag.AddFlags(app, c.Log)

	for _, flag := range app.Model().Flags {
		if !flag.Hidden && flag.Name != "help" {
			app.GetFlag(flag.Name).Envar(envName(flag.Name))
		}
	}
	f.addCommands()
	return f
}

func envName(flag string) string {
	return "PROXYHEALTH_" + strings.ToUpper(strings.NewReplacer(".", "_", "-", "_").Replace(flag))
}
